"""Tasks of raw strings, and the original classes of a task's labels."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from metaopt import Tasks
from metaopt.data import Episodes

LABELS = [name for name in ("cat", "dog", "eel", "fox") for _ in range(6)]
TEXTS = [f"{label} {row}" for row, label in enumerate(LABELS)]


def listed(*sizes):
    tasks = [([f"s{task}"] * n, [0] * n, [f"q{task}"], [task]) for task, n in enumerate(sizes)]
    return Tasks.from_list(tasks, classes=[[f"c{task}"] for task in range(len(sizes))])


@pytest.mark.parametrize(
    ("index", "chosen"),
    [
        (slice(1, 3), [1, 2]),
        (-1, [2]),
        ([2, 0], [2, 0]),
        (torch.tensor([1]), [1]),
        (torch.tensor([True, False, True]), [0, 2]),
    ],
)
@pytest.mark.parametrize("sizes", [(2, 2, 2), (2, 3, 2)])
def test_texts_and_classes_follow_their_task(sizes, index, chosen):
    tasks = listed(*sizes)
    assert tasks.is_ragged == (len(set(sizes)) > 1)
    part = pickle.loads(pickle.dumps(tasks.to("cpu")[index]))
    assert part.is_text
    assert part.support_x == [[f"s{task}"] * sizes[task] for task in chosen]
    assert part.query_x == [[f"q{task}"] for task in chosen]
    assert [y.item() for y in part.query_y] == chosen
    assert part.classes == [[f"c{task}"] for task in chosen]


@pytest.mark.parametrize(
    "x", [TEXTS, tuple(TEXTS), np.array(TEXTS), list(zip(TEXTS, LABELS, strict=True))]
)
def test_episodes_of_strings_name_their_classes(x):
    episodes = Episodes(x, LABELS, ways=3, shots=2, queries=3, tasks_per_batch=4, batches=2)
    for tasks in DataLoader(episodes, batch_size=None):
        for task, classes in enumerate(tasks.classes):
            texts = tasks.support_x[task] + tasks.query_x[task]
            labels = tasks.support_y[task].tolist() + tasks.query_y[task].tolist()
            assert [text.split()[0] for text in texts] == [classes[label] for label in labels]
            assert len(set(texts)) == 15


def test_episodes_of_tensors_name_their_classes():
    labels = torch.arange(40) % 8 * 10
    tasks = next(iter(Episodes(labels[:, None], labels, 3, 2, 0, classes=[10, 30, 50, 70])))
    assert torch.equal(
        torch.tensor(tasks.classes).gather(1, tasks.support_y), tasks.support_x[..., 0]
    )


def test_a_string_among_a_models_arguments_is_not_text():
    assert not Tasks((torch.ones(2, 3), "mode"), None).is_text
    assert not Tasks(({"x": torch.ones(2, 3)}, "mode"), None).is_text


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Tasks(["a", "b"], [0, 1]), r"support_x\[0\] must be a list of strings"),
        (lambda: Tasks([["a", float("nan")]], [[0, 1]]), "row 1 is nan"),
        (lambda: Tasks([["a"], ["b", "c"]], [[0], [1]]), "use Tasks.from_list"),
        (lambda: Tasks([["a", "b"]], [[0]]), "same tasks and rows"),
        (lambda: Tasks([["a"]], [["cat"]]), "give their names as classes="),
        (lambda: Tasks([["a"]], None), "support_y must be numbers"),
        (lambda: Tasks([["a"]], [[0]], [["b"], ["c"]]), "holds 1 tasks, query_x 2"),
        (lambda: Tasks([["a"]], [[0]], torch.ones(1, 1)), "must be a list of strings"),
        (lambda: Tasks([["a"]], [[0]], classes=["cat"]), "a list of classes for each"),
        (lambda: Tasks.from_list([("a text", [0])]), "must be a list of strings"),
        (lambda: Tasks.from_list([(["a"], [0]), (torch.ones(1), None)]), "some tasks hold strings"),
    ],
)
def test_bad_text_tasks_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
