"""VFML's estimate of the shared gradient. `test_contract.py` holds its steps to an oracle."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from tests.helpers import assert_equal, gradients_of, random_tasks, small_mlp


@pytest.mark.parametrize("engine", ["auto", "batched", "loop"])
def test_vfml_draws_the_dropout_masks_that_reptile_does(engine, device):
    model = nn.Sequential(small_mlp(device, widths=(3, 7, 9)), nn.Dropout(), nn.Linear(9, 2))
    model, tasks = model.to(device, torch.float64), random_tasks(device)

    def meta_gradient(kind, **options):
        learner = kind(model, F.mse_loss, engine=engine, **options)
        torch.manual_seed(0)
        return learner.closure(tasks)(), gradients_of(model), torch.rand(3, device=device)

    assert_equal(meta_gradient(metaopt.VFML, mix=1 - 1e-12), meta_gradient(metaopt.Reptile), 1e-9)


class ScaledLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, output, y):
        return F.mse_loss(self.scale * output, y)


@pytest.mark.parametrize("inner_lr", [0.05, {"2": 0.05}], ids=["all adapt", "the head adapts"])
def test_on_one_batch_the_estimate_is_the_gradient(inner_lr, device):
    learner = metaopt.VFML(small_mlp(device), ScaledLoss().to(device), inner_lr, gamma=0.1)
    optimizer, tasks = torch.optim.SGD(learner.parameters(), 0.3), random_tasks(device)
    for _ in range(3):
        loss = learner.loss_fn(learner.model(tasks.support_x), tasks.support_y)
        expected = torch.autograd.grad(loss, list(learner.parameters()))
        optimizer.step(learner.closure(tasks))
    found = {key: estimate.value for key, estimate in learner.estimates.items()}
    keys = "/0/weight", "/0/bias", "/2/weight", "/2/bias", "loss_fn/scale"
    assert_equal(found, dict(zip(keys, expected, strict=True)), 1e-12)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.ones((), dtype=torch.float64))
        self.experts = nn.ModuleList([small_mlp(), small_mlp()])

    def forward(self, x):
        return self.gate * self.experts[int(self.gate * x.mean() > 0)](x)


def test_an_unused_parameter_has_a_gradient_of_zero():
    model, tasks = Routed(), random_tasks()
    tasks.support_x.abs_()
    learner = metaopt.VFML(model, F.mse_loss, gamma=0.1)
    estimate = learner.estimates["/experts/1/0/weight"].value
    learner.closure(tasks)()
    first = estimate.clone()
    assert first.any()

    learner.closure(metaopt.Tasks(-tasks.support_x, tasks.support_y))()
    assert_equal(estimate, 0.9 * first, 1e-12)  # unused at both weights

    model.gate.data.neg_()
    learner.closure(tasks)()
    assert_equal(estimate, 0.9 * (0.9 * first - first), 1e-12)  # used only at the last ones


def test_micro_batches_see_the_same_estimates_at_both_points():
    learner, seen = metaopt.VFML(small_mlp(), F.mse_loss), []
    plain, optimizer = copy.deepcopy(learner), metaopt.optim.STORM(learner.parameters(), 0.0)

    def closure():
        optimizer.zero_grad()
        for tasks in micro_batches:
            learner(tasks).mean().backward()
        seen.append(copy.deepcopy(gradients_of(learner)))

    for _ in range(2):
        micro_batches = [random_tasks(), random_tasks()]
        optimizer.step(closure)
        for tasks in micro_batches:
            plain(tasks)
    assert len(seen) == 3
    assert_equal(seen[1], seen[2])
    assert_equal(learner.state_dict(), plain.state_dict())


def test_a_checkpoint_with_estimates_for_the_model_alone_loads():
    saved, tasks = metaopt.VFML(small_mlp(), ScaledLoss()), random_tasks()
    saved.closure(tasks)()
    state = {k: v for k, v in saved.state_dict().items() if "loss_fn/" not in k}
    loaded = metaopt.VFML(small_mlp(), ScaledLoss())
    loaded.load_state_dict(state)
    assert not loaded.estimates["loss_fn/scale"].is_formed
    assert_equal(loaded.closure(tasks)(), saved.closure(tasks)(), 1e-12)
    assert_equal(loaded.state_dict(), saved.state_dict(), 1e-12)
