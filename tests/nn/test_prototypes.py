import pytest
import torch
import torch.nn.functional as F

import metaopt
from metaopt.nn import PrototypeHead
from tests.helpers import GENERAL_ENGINES, assert_equal, small_mlp

LABELS = torch.tensor([2, 0, 0, 1, 2, 2])


def class_means(support):
    return torch.stack([support[c == LABELS].mean(0) for c in range(3)])


def test_the_logits_are_scaled_distances_or_cosines(device):
    support, queries = torch.randn(6, 2, 3).double(), torch.randn(4, 2, 3).double()
    means, flat = class_means(support).flatten(1), queries.flatten(1)
    arguments = [tensor.to(device) for tensor in (support, LABELS, queries)]
    assert_equal(
        PrototypeHead(scale=2)(*arguments).cpu(), -2 * torch.cdist(flat, means) ** 2, 1e-12
    )
    cosines = F.cosine_similarity(flat[:, None], means, dim=2)
    assert_equal(PrototypeHead("cosine")(*arguments).cpu(), 10 * cosines, 1e-12)


def test_a_large_common_offset_costs_no_digits():
    support, queries = torch.randn(6, 8) + 1000, torch.randn(4, 8) + 1000
    expected = -(torch.cdist(queries.double(), class_means(support.double())) ** 2)
    assert_equal(PrototypeHead()(support, LABELS, queries).double(), expected, 1e-3)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_absent_classes_and_zero_features_have_finite_second_derivatives(metric):
    features = torch.randn(4, 3).index_fill(0, torch.tensor([1]), 0).requires_grad_()
    labels = torch.tensor([0, 2, -100, 0])
    logits = PrototypeHead(metric, ways=4)(features, labels, features)
    assert logits.isneginf().all(0).tolist() == [False, True, False, True]
    (gradient,) = torch.autograd.grad(F.cross_entropy(logits, labels), features, create_graph=True)
    assert torch.autograd.grad(gradient.square().sum(), features)[0].isfinite().all()


@pytest.mark.parametrize("padding", [1e4, torch.nan])
@pytest.mark.parametrize("learn_scale", [False, True], ids=["kernel", "torch"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_rows_without_a_class_change_nothing(metric, learn_scale, padding, device):
    head = PrototypeHead(metric, learn_scale=learn_scale).to(device)
    inputs = [torch.randn(rows, 7, device=device, requires_grad=True) for rows in (6, 4)]
    support, queries = inputs

    def passes(extra):
        labels = F.pad(torch.arange(6, device=device) % 3, (0, extra), value=-100)
        logits = head(F.pad(support, (0, 0, 0, extra), value=padding), labels, queries)
        return logits, torch.autograd.grad(logits.sin().sum(), inputs)

    torch.testing.assert_close(passes(2), passes(0), atol=1e-4, rtol=1e-4)


def test_a_label_past_the_last_class_is_named():
    with pytest.raises(IndexError, match="label is out of bounds for ways=2"):
        PrototypeHead(ways=2)(torch.ones(3, 1), torch.arange(3), torch.ones(1, 1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_holds_only_torch_s_operators():
    arguments = torch.randn(6, 3), LABELS, torch.randn(2, 3)
    graph = str(torch.jit.trace(PrototypeHead(ways=3), arguments).graph)
    assert "aten::matmul" in graph
    assert "PythonOp" not in graph


def test_tasks_may_differ_in_their_classes():
    x, y = torch.randn(4, 6, 3).double(), torch.stack([LABELS, LABELS % 2] * 2)
    learner, tasks = metaopt.ProtoNet(small_mlp()), metaopt.Tasks(x, y, x, y)
    assert [logits.shape[1] for logits in learner.predict(tasks)] == [3, 2, 3, 2]
    scores = metaopt.evaluate(learner, tasks, F.cross_entropy, progress=False)
    assert_equal(scores.per_task, learner(tasks).detach(), 1e-12)


@pytest.mark.parametrize("engine", GENERAL_ENGINES)
def test_with_conv4_each_query_is_independent_and_statistics_advance_once(engine, device):
    model = metaopt.models.conv4(1, 3, image_size=16).to(device, torch.float64)
    x, y = torch.randn(2, 2, 6, 1, 16, 16).double(), LABELS.repeat(2, 1)
    learner = metaopt.ProtoNet(model, engine=engine)
    tasks = metaopt.Tasks(x[0], y, x[1], y).to(device)
    learner.closure(tasks)()
    assert model[1].num_batches_tracked == 1
    fitted = learner.eval().adapt(tasks.support_x[0], tasks.support_y[0])
    singly = torch.cat([fitted(image[None]) for image in tasks.query_x[0]])
    assert_equal(learner.predict(tasks)[0], singly, 1e-10)


@pytest.mark.parametrize(
    ("labels", "options", "error"),
    [
        (LABELS.float(), {}, ValueError),
        (LABELS[:5], {}, ValueError),
        (None, {}, ValueError),
        (LABELS, {"ways": 2}, IndexError),
        (LABELS, {"metric": "manhattan"}, ValueError),
    ],
)
def test_bad_input_is_refused(labels, options, error):
    with pytest.raises(error):
        PrototypeHead(**options)(torch.randn(6, 3), labels, torch.randn(2, 3))
