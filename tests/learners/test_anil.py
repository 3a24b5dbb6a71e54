"""ANIL computes the features once where that is MAML on the head, and only there."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from tests.helpers import assert_equal, gradients_of, random_tasks, small_mlp


class Network(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Softplus())
        self.head, self.finish = nn.Linear(4, 2), finish

    def forward(self, x):
        return self.finish(self, self.body(x))


SPLIT = "head: fused, on features computed once"
FINISHES = {
    SPLIT: lambda model, h: model.head(h),
    "more than its head's output": lambda model, h: model.head(h) + h[:, :2],
    "exactly once": lambda model, h: model.head(model.head(h).repeat(1, 2)),
    "in place": lambda model, h: model.head(h).mul_(2),
    "reads the head's parameters": lambda model, h: model.head(h * model.head.weight[0]),
    "a single tensor": lambda model, h: model.head(input=h),
}


def results(learner, tasks):
    state = {key: value.clone() for key, value in learner.model.state_dict().items()}
    learner.closure(tasks)()
    trained = gradients_of(learner.model), {k: b.clone() for k, b in learner.named_buffers()}
    learner.model.load_state_dict(state)
    with learner.evaluating():
        fitted = learner.adapt(tasks.support_x[0], tasks.support_y[0])
        return trained, learner.predict(tasks), fitted.state_dict()


@pytest.mark.parametrize("verdict", FINISHES)
def test_it_equals_maml_on_the_head(verdict, device):
    model, tasks = Network(FINISHES[verdict]).to(device, torch.float64), random_tasks(device)
    anil = metaopt.ANIL(model, F.mse_loss, model.head, 0.1, 3)
    assert verdict in anil.explain(tasks)
    maml = metaopt.MAML(model, F.mse_loss, {"head": 0.1}, 3, engine="loop")
    assert_equal(results(anil, tasks), results(maml, tasks), 1e-10)


def test_a_loss_that_reads_the_body_is_noticed():
    model, tasks = Network(FINISHES[SPLIT]).double(), random_tasks()

    def loss_fn(output, y):
        return F.mse_loss(output, y) * model.body[0].weight.norm()

    anil = metaopt.ANIL(model, loss_fn, "head", 0.1, 3)
    assert "other than through the head" in anil.explain(tasks)
    maml = metaopt.MAML(model, loss_fn, {"head": 0.1}, 3, engine="loop")
    assert_equal(results(anil, tasks), results(maml, tasks), 1e-10)


@pytest.mark.parametrize("engine", ["loop", "batched", "fused"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_every_engine_agrees_at_both_points_with_mini_batches(engine, is_frozen, device):
    def train(engine):
        torch.manual_seed(1)
        model = Network(FINISHES[SPLIT]).to(device, torch.float64)
        model.body.requires_grad_(not is_frozen)
        learner = metaopt.ANIL(model, F.mse_loss, "head", 0.1, 3, 4, engine=engine)
        optimizer = metaopt.optim.STORM(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.step(learner.closure(random_tasks(device)))
        return model.state_dict()

    assert_equal(train("auto"), train(engine), 1e-10)


def test_the_body_runs_twice_a_task_however_many_steps_there_are():
    model, calls = Network(FINISHES[SPLIT]).double(), []
    model.body.register_forward_hook(lambda *_: calls.append(None))
    metaopt.ANIL(model, F.mse_loss, "head", inner_steps=20).closure(random_tasks(count=4))()
    assert len(calls) == 4 * 2 + 1  # and once to see that the model can be split


def test_a_swapped_head_takes_effect():
    model, tasks = small_mlp(), random_tasks()
    learner = metaopt.ANIL(model, F.mse_loss, model[2])
    learner.closure(tasks)()
    model[2] = nn.Linear(7, 2).double()
    assert_equal(learner(tasks), metaopt.MAML(model, F.mse_loss, {"2": 0.01})(tasks), 1e-12)


@pytest.mark.parametrize(
    ("head", "message"),
    [(nn.Linear(7, 2), "must be a submodule"), ("fc", "no head named"), ("1", "can adapt")],
)
def test_a_bad_head_is_named(head, message):
    with pytest.raises(ValueError, match=message):
        metaopt.ANIL(small_mlp(), F.mse_loss, head)
