"""`backward` in an ordinary multi-task loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from metaopt.weighting import MGDA, SIMOL, CAGrad, PCGrad, backward
from tests.helpers import assert_equal, nothing_changes


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(7, 4, sparse=True), nn.Tanh(), nn.Linear(4, 4))
        self.heads = nn.ModuleList(nn.Linear(4, 1) for _ in range(4))  # the last is unused
        self.body[2].bias.requires_grad_(False)

    def forward(self):
        features = self.body(torch.arange(7, device=self.body[0].weight.device))
        return [F.softplus(head(features)).mean() for head in self.heads[:3]]


def gradients(model):
    return {name: p.grad.to_dense() for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("weighting", [MGDA(), CAGrad(), PCGrad()], ids=repr)
@pytest.mark.parametrize("pack", [list, torch.stack])
def test_the_shared_parameters_set_the_weights_and_all_get_gradients(weighting, pack, device):
    model = Heads().to(device, torch.float64)
    shared = [model.body[0].weight, model.body[2].weight]
    rows = [torch.autograd.grad(loss, shared, retain_graph=True) for loss in model()]
    jacobian = torch.stack([torch.cat([g.to_dense().flatten() for g in row]) for row in rows])
    torch.manual_seed(0)
    weights = weighting(jacobian @ jacobian.T)
    (weights @ torch.stack(model())).backward()
    once = {name: gradient.clone() for name, gradient in gradients(model).items()}

    torch.manual_seed(0)
    assert_equal(backward(pack(model()), model.body.parameters(), weighting), weights, 1e-12)
    assert_equal(gradients(model), {name: 2 * value for name, value in once.items()}, 1e-12)
    assert model.heads[3].weight.grad is None


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_float32_gradients_whose_squares_leave_its_range(scale):
    w = torch.zeros(2, requires_grad=True)
    assert_equal(
        backward([2 * scale * w[0], scale * w[1]], w, MGDA()), torch.tensor([0.2, 0.8]), 1e-6
    )


def test_complex_parameters_count_as_pairs():
    w = torch.zeros(1, dtype=torch.complex64, requires_grad=True)
    assert_equal(backward([2 * w.real, w.imag], w, MGDA()), torch.tensor([0.2, 0.8]), 1e-6)


@pytest.mark.parametrize("options", [{}, {"table": 2}])
def test_simol_knows_tasks_by_their_place(options):
    w, simol = torch.zeros(2, requires_grad=True), SIMOL(lr=0.03, **options)
    for _ in range(60):
        w.grad = None
        weights = backward([2 * w[0], w[1]], w, simol)
    assert_equal(w.grad, weights * torch.tensor([2, 1]))
    assert weights[1] > 1.5 * weights[0]


def test_the_graph_is_freed_unless_it_is_to_be_kept():
    w = torch.ones(2, requires_grad=True)
    losses = w.exp()
    backward(losses, w, MGDA(), retain_graph=True)
    backward(losses, w, MGDA())
    with pytest.raises(RuntimeError, match="second time"):
        losses.sum().backward()


@pytest.mark.parametrize("weighting", [MGDA(), SIMOL()], ids=["MGDA", "SIMOL"])
def test_an_overflow_reaches_the_grad_scaler(weighting):
    w = torch.ones(2, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([w], lr=0.1), torch.amp.GradScaler("cpu", 2.0**100)
    with nothing_changes(weighting):
        backward(scaler.scale(w * 2.0**100), w, weighting)
    scaler.step(optimizer)
    assert_equal(w.detach(), torch.ones(2))


@pytest.mark.parametrize("weighting", [MGDA(), SIMOL()], ids=["MGDA", "SIMOL"])
def test_bad_input_is_named_and_changes_nothing(weighting):
    w, other = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    cases = [
        ((2 * w).sum(), [w], "one entry for each task"),
        ([], [w], "empty"),
        ([2 * w], [w], r"losses\[0\]"),
        ([w[0], 1.0], [w], r"losses\[1\]"),
        (2 * w, iter([]), "generator"),
        (2 * w, [other], "no loss depends"),
        (w.detach(), [w], "no loss depends"),
    ]
    with nothing_changes(weighting):
        for losses, params, message in cases:
            with pytest.raises(ValueError, match=message):
                backward(losses, params, weighting)
        with pytest.raises(TypeError, match="hold tensors"):
            backward(2 * w, [("w", w)], weighting)
    assert w.grad is None


def test_a_task_that_the_batch_lacks_is_left_out():
    w = torch.zeros(2, requires_grad=True)
    weights = backward([2 * w[0], torch.zeros(()), w[1]], [w], MGDA())
    assert_equal((weights, w.grad), (torch.tensor([0.2, 0, 0.8]), torch.tensor([0.4, 0.8])), 1e-6)


def test_a_constant_is_left_out_of_stacked_losses():
    w = torch.zeros(2, requires_grad=True)
    weights = backward(torch.stack([2 * w[0], torch.tensor(0.0), w[1]]), [w], MGDA())
    assert_equal((weights, w.grad), (torch.tensor([0.2, 0, 0.8]), torch.tensor([0.4, 0.8])), 1e-6)
