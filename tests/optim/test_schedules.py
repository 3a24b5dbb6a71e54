import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.optim.lr_scheduler import ConstantLR, SequentialLR

import metaopt
from metaopt.optim import STORM, AdaptiveSchedule, PolynomialSchedule
from tests import oracles
from tests.helpers import (
    assert_same_model,
    random_batch,
    random_tasks,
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


@pytest.mark.parametrize("kind", [PolynomialSchedule, AdaptiveSchedule])
def test_after_a_warm_up_a_schedule_starts_from_its_beginning(kind):
    def settings(warm_up):
        weight = torch.zeros(2, requires_grad=True)
        optimizer, used = STORM([weight], 0.1), []
        if warm_up:
            stages = [ConstantLR(optimizer, 0.01, warm_up), kind(optimizer)]
        schedule = SequentialLR(optimizer, stages, [warm_up]) if warm_up else kind(optimizer)
        for _ in range(warm_up + 3):
            optimizer.step(lambda: (optimizer.zero_grad(), weight.sum().backward()))
            used.append([optimizer.param_groups[0][key] for key in ("lr", "gamma")])
            schedule.step()
        return torch.tensor(used)

    alone, warmed = settings(0), settings(2)
    torch.testing.assert_close(warmed[:2, 0], torch.full((2,), 1e-3))
    torch.testing.assert_close(warmed[2:], alone)


def test_the_adaptive_rate_counts_only_the_optimizers_gradients():
    model = small_mlp()
    optimizer = STORM(model[0].parameters(), 0.1)
    schedule = AdaptiveSchedule(optimizer)
    optimizer.step(metaopt.MAML(model, F.mse_loss).closure(random_tasks()))
    expected = sum(float(param.grad.square().sum()) for param in model[0].parameters())
    assert schedule.squared_norms == pytest.approx(expected)
