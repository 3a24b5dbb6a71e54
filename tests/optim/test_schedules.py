import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from metaopt.optim import STORM, AdaptiveSchedule, PolynomialSchedule
from tests import oracles
from tests.helpers import (
    assert_same_model,
    random_batch,
    small_mlp,
    step_with_closure,
    step_with_previous,
)


def train(model, optimizer, scheduler, batches):
    for batch in batches:
        step_with_closure(model, optimizer, *batch)
        scheduler.step()


def test_polynomial_schedule_follows_its_formula():
    model = small_mlp()
    optimizer = STORM(model.parameters(), lr=0.1, gamma=0.8)
    train(model, optimizer, PolynomialSchedule(optimizer, offset=2), [random_batch()] * 14)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1 / 2)
    assert optimizer.param_groups[0]["gamma"] == pytest.approx(0.8 / 4)


def test_adaptive_schedule_is_the_papers(device):
    model, batches = small_mlp(device), [random_batch(device) for _ in range(6)]
    reference, total = oracles.Storm(model, torch.optim.SGD, gamma=1), 0.2
    for x, y in batches:
        gradient_of = partial(oracles.gradient_at, reference.model, F.mse_loss, x=x, y=y)
        _, gradient = gradient_of(oracles.weights_of(reference.model))
        total += sum(g.square().sum().item() for g in gradient.values())
        lr = reference.optimizer.param_groups[0]["lr"] = 0.3 / total ** (1 / 3)
        reference.step(gradient_of)
        reference.gamma = min(1, 5 * lr**2)
    optimizer = STORM(model.parameters(), lr=1)
    train(model, optimizer, AdaptiveSchedule(optimizer, k=0.3, w=0.2, c=5), batches)
    assert reference.gamma < 1
    assert_same_model(model, reference.model)


@pytest.mark.parametrize("schedule", [PolynomialSchedule, partial(AdaptiveSchedule, c=10)])
@pytest.mark.parametrize("how", ["deepcopy", "scheduler first", "optimizer first"])
def test_schedules_resume(schedule, how):
    model, batches = small_mlp(), [random_batch() for _ in range(3)]
    optimizer = STORM(model.parameters(), lr=0.1)
    scheduler = schedule(optimizer)
    train(model, optimizer, scheduler, batches)
    twin, twin_optimizer, twin_scheduler = copy.deepcopy((model, optimizer, scheduler))
    if how != "deepcopy":
        twin_optimizer = STORM(twin.parameters(), lr=0.1)
        if how == "scheduler first":
            twin_scheduler = schedule(twin_optimizer)
        twin_optimizer.load_state_dict(optimizer.state_dict())
        if how == "optimizer first":
            twin_scheduler = schedule(twin_optimizer)
        twin_scheduler.load_state_dict(scheduler.state_dict())
    train(model, optimizer, scheduler, batches)
    train(twin, twin_optimizer, twin_scheduler, batches)
    assert_same_model(twin, model, 0)


def test_misuse_is_refused():
    model = small_mlp()
    with pytest.raises(TypeError, match="SGD has no gamma"):
        PolynomialSchedule(torch.optim.SGD(model.parameters()))
    optimizer = STORM(model.parameters(), lr=0.1)
    AdaptiveSchedule(optimizer)
    with pytest.raises(RuntimeError, match=r"use step\(closure\)"):
        step_with_previous(model, optimizer, *random_batch())
