"""The low-rank engine against the loop. tests/learners/test_contract.py holds it to the oracle."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from tests.helpers import assert_equal, assert_gradient_is_the_slope, gradients_of, random_tasks


class Network(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.square, self.last = nn.Linear(3, 6), nn.Linear(6, 6), nn.Linear(6, 2)
        self.norm, self.batch_norm, self.middle = nn.LayerNorm(6), nn.BatchNorm1d(6), middle

    def forward(self, x):
        return self.last(self.middle(self, self.first(x).tanh()))


MIDDLES = {
    "residual": lambda net, h: net.norm(h + net.square(h)),
    "called twice": lambda net, h: net.square(net.square(h).sin()),
    "tied": lambda net, h: net.square(h) @ net.square.weight,
    "read without gradient": lambda net, h: net.square(h) / net.square.weight.detach().norm(),
    "tokens": lambda net, h: net.square(torch.stack([h, h * h], 1)).relu_().mean(1),
    "batch norm": lambda net, h: net.batch_norm(net.square(h)).softmax(1),
    "result unused": lambda net, h: [net.square(h), h][1],
}


def results(make, model, tasks, engine):
    learner = make(copy.deepcopy(model), F.mse_loss, 0.1, 3, 4, engine=engine)
    optimizer = metaopt.optim.STORM(learner.parameters(), 0.1)
    losses = [optimizer.step(learner.closure(tasks)) for _ in range(2)]
    return losses, gradients_of(learner), learner.state_dict(), learner.eval().predict(tasks)


@pytest.mark.parametrize("name", MIDDLES)
@pytest.mark.parametrize("make", [metaopt.Reptile, metaopt.FOMAML, metaopt.MAML])
def test_it_gives_what_the_loop_does(make, name, device):
    model, tasks = Network(MIDDLES[name]).to(device, torch.float64), random_tasks(device)
    found, expected = (results(make, model, tasks, engine) for engine in ("low-rank", "loop"))
    assert_equal(found, expected, 1e-10)


def test_dropout_is_differentiated(device):
    model = Network(lambda net, h: F.dropout(net.square(h))).to(device, torch.float64)
    learner = metaopt.MAML(model, F.mse_loss, 0.1, 3, engine="low-rank")
    assert_gradient_is_the_slope(lambda: learner, model, random_tasks(device))


def test_a_weight_that_the_loss_closes_over_is_noticed():
    model = Network(MIDDLES["residual"]).double()
    weight = model.square.weight

    def loss_fn(output, y):
        return F.mse_loss(output, y) + weight.square().sum()

    with pytest.raises(ValueError, match="outside its module"):
        metaopt.MAML(model, loss_fn, engine="low-rank").closure(random_tasks())()


@pytest.mark.parametrize(("rows", "is_chosen"), [(5, True), (200, False)])
def test_auto_takes_wide_layers_with_few_rows(rows, is_chosen):
    model = nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.Linear(256, 2))
    tasks = metaopt.Tasks(torch.randn(4, rows, 256), torch.randn(4, rows, 2))
    text = metaopt.Reptile(model, F.mse_loss).explain(tasks)
    assert text.startswith("engine: low-rank") == is_chosen
