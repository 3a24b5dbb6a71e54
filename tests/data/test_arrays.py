"""Tasks take NumPy arrays wherever they take tensors."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import metaopt
from tests.helpers import assert_equal, assert_same_model, small_mlp

X, Y = np.random.default_rng(0).normal(size=(2, 2, 5, 3))


@pytest.mark.parametrize(
    "array",
    [X, X[:, ::-1], np.broadcast_to(X[0], X.shape), X.astype(">f8"), X.astype("f4"), X > 0],
    ids=["plain", "reversed", "read-only", "big-endian", "float32", "bool"],
)
def test_arrays_become_tensors_of_their_dtype(array):
    expected = torch.tensor(array.tolist(), dtype=getattr(torch, array.dtype.name))
    tasks = metaopt.Tasks({"x": array}, array, (array, array), array, features=array)
    fields = tasks.support_x["x"], tasks.support_y, *tasks.query_x, tasks.query_y, tasks.features
    assert_equal(fields, (expected,) * 6)
    ragged = metaopt.Tasks.from_list([(array[0], array[0]), (array[1, :2], array[1, :2])])
    assert_equal(ragged.support_x, [expected[0], expected[1, :2]])


def test_a_learner_adapts_to_arrays():
    learner = metaopt.MAML(small_mlp(widths=(3, 4, 3)), F.mse_loss)
    expected = learner.adapt(torch.tensor(X[0]), torch.tensor(Y[0]))
    assert_same_model(learner.adapt(X[0], Y[0]), expected, 0)


@pytest.mark.parametrize("row", [(0.5, 1.5), [0.5, 1.5, 2.5]])
def test_rows_of_python_numbers_are_refused(row):
    with pytest.raises(TypeError, match=r"torch\.tensor\(x\)"):
        metaopt.data.Episodes([row] * 20, [0, 1] * 10, ways=2, shots=1, queries=1)


def test_classes_may_be_a_set():
    episodes = metaopt.data.Episodes(torch.ones(20, 1), np.arange(20) % 5, 2, 1, 1, classes={1, 3})
    assert set(next(iter(episodes)).classes[0]) == {1, 3}
