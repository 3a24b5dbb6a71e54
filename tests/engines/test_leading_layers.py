"""Layers in front of all that adapts run once for each task, where that changes nothing."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from tests.helpers import assert_equal, gradients_of, random_tasks, small_mlp

ONCE = "head: fused, on features computed once"


def backbone():
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Softplus()).requires_grad_(False)


class Classifier(nn.Module):
    def __init__(self, exits_early=False):
        super().__init__()
        self.body, self.head, self.exits_early = (
            backbone(),
            small_mlp(widths=(5, 4, 2)),
            exits_early,
        )

    def forward(self, x):
        features = self.body(x)
        if self.exits_early and x[0, 0] > 5:
            return self.head(features) + features[:, :2]
        return self.head(features)


MODELS = {
    "own class": Classifier,
    "tail": lambda: nn.Sequential(backbone(), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 2)),
    "branching": lambda: Classifier(exits_early=True),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("make", [metaopt.Reptile, metaopt.MAML, metaopt.BMG, metaopt.IMAML])
def test_the_results_are_the_loops(make, name, device):
    model, tasks = MODELS[name]().to(device, torch.float64), random_tasks(device)
    tasks.support_x[2, 0, 0] = 6

    def results(engine):
        learner = make(copy.deepcopy(model), F.mse_loss, 0.1, 3, engine=engine)
        assert (ONCE in learner.explain(tasks)) == (engine == "auto")
        optimizer = metaopt.optim.STORM(learner.parameters(), 0.1)
        losses = [optimizer.step(learner.closure(tasks)) for _ in range(2)]
        return losses, gradients_of(learner), learner.state_dict(), learner.eval().predict(tasks)

    assert_equal(results("auto"), results("loop"), 1e-10)


@pytest.mark.parametrize("make", [metaopt.Reptile, metaopt.FOMAML, metaopt.MinibatchProx])
def test_a_body_that_is_learned_but_does_not_adapt(make):
    model, tasks = Classifier().double().requires_grad_(), random_tasks()
    found, expected = (
        (
            make(model, F.mse_loss, {"head": 0.1}, engine=engine).closure(tasks)(),
            gradients_of(model),
        )
        for engine in ("auto", "loop")
    )
    assert_equal(found, expected, 1e-10)


def test_dropout_and_mini_batches_give_every_step_features_of_its_own():
    model, tasks = Classifier().double(), random_tasks()
    assert ONCE not in metaopt.MAML(model, F.mse_loss, inner_batch_size=4).explain(tasks)
    model.body.append(nn.Dropout())
    assert "draws random numbers" in metaopt.MAML(model, F.mse_loss).explain(tasks)


class Awkward(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.layers, self.compute = small_mlp(widths=(3, 4, 4, 2))[::2], forward
        self.normalised = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))

    def forward(self, x):
        return self.compute(self, x.sin())


def calls_layers_itself(net, x):
    first, second, third = net.layers
    return third(second(first(x).relu()).relu())


def leaves_weights_for_the_loss(net, x):
    net.row_weights = x[:, :1].sigmoid()
    return net.layers(x)


def differentiates_itself(net, x):
    output = net.layers(x.requires_grad_())
    return output + torch.autograd.grad(output.sum(), x, create_graph=True)[0][:, :2]


AWKWARD = {
    "outside the head": lambda net, x: net.layers(x / net.layers[-1].weight.detach().norm()),
    "with its head split off it raises": differentiates_itself,
    "by itself": calls_layers_itself,
    "sets Awkward.row_weights": leaves_weights_for_the_loss,
    "changes a buffer": lambda net, x: net.layers(net.normalised(x)),
    "autocast": lambda net, x: torch.autocast("cpu")(net.layers)(x),
}


@pytest.mark.parametrize("reason", AWKWARD)
def test_what_the_head_alone_would_not_repeat_is_run_whole(reason):
    model, tasks = Awkward(AWKWARD[reason]).double(), random_tasks()

    def results(engine):
        own = copy.deepcopy(model)

        def loss_fn(output, y):
            return (getattr(own, "row_weights", 1) * (output - y) ** 2).mean()

        learner = metaopt.MAML(own, loss_fn, {"layers.[24]": 0.1}, 2, engine=engine)
        assert engine == "loop" or reason in learner.explain(tasks)
        return learner.closure(tasks)(), gradients_of(own)

    assert_equal(results("auto"), results("loop"), 1e-10)


def test_the_queries_alone_may_read_the_heads_weights():
    def forward(net, x):
        return net.layers(x if len(x) == 6 else x * net.layers[-1].weight.detach().norm())

    model, tasks = Awkward(forward).double(), random_tasks()
    tasks = metaopt.Tasks(tasks.support_x, tasks.support_y, tasks.query_x[:, :3])
    found, expected = (
        metaopt.MAML(model, F.mse_loss, {"layers.[24]": 0.1}, engine=engine).predict(tasks)
        for engine in ("auto", "loop")
    )
    assert_equal(found, expected, 1e-10)
