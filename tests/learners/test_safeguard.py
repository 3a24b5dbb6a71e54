"""The step-rejecting safeguard of the learners other than MUSML."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import metaopt
from tests.helpers import GENERAL_ENGINES, assert_equal, nothing_changes, random_tasks, small_mlp

RATE, STEPS = 2.0, 6
LEARNERS = {
    "MAML": (metaopt.MAML, 0.0, ""),
    "MetaSGD": (metaopt.MetaSGD, 0.0, ""),
    "ANIL": (partial(metaopt.ANIL, head="2"), 0.0, "2"),
    "IMAML": (partial(metaopt.IMAML, lam=0.7), 0.7, ""),
}


def safely_adapted(model, x, y, pull, prefix):
    start = {n: p.detach() for n, p in model.named_parameters() if n.startswith(prefix)}

    def objective(weights):
        distance = sum((weights[name] - start[name]).square().sum() for name in start)
        return F.mse_loss(functional_call(model, weights, x), y) + pull / 2 * distance

    weights, rate = start, RATE
    for _ in range(STEPS):
        gradient = torch.func.grad(objective)(weights)
        trial = {name: weights[name] - rate * gradient[name] for name in weights}
        if objective(trial) <= objective(weights):
            weights = trial
        else:
            rate /= 2
    assert RATE / 2**STEPS < rate < RATE, "some steps must be dropped, and some kept"
    return weights


@pytest.mark.parametrize("engine", ["auto", *GENERAL_ENGINES])
@pytest.mark.parametrize("name", LEARNERS)
def test_steps_that_raise_the_loss_are_dropped(name, engine, device):
    make, pull, prefix = LEARNERS[name]
    model, tasks = small_mlp(device), random_tasks(device, count=3)
    learner = make(model, F.mse_loss, inner_lr=RATE, inner_steps=STEPS, engine=engine)
    expected = torch.stack(
        [
            functional_call(model, safely_adapted(model, x, y, pull, prefix), query_x)
            for x, y, query_x in zip(tasks.support_x, tasks.support_y, tasks.query_x, strict=True)
        ]
    )
    with nothing_changes(learner):
        assert_equal(learner.predict(tasks, safeguard=True), expected, 1e-10)
        fitted = learner.adapt(tasks.support_x[1], tasks.support_y[1], safeguard=True)
    assert_equal(fitted(tasks.query_x[1]), expected[1], 1e-10)

    evaluate = partial(metaopt.evaluate, learner, tasks, F.mse_loss, progress=False)
    assert evaluate(safeguard=True).mean == pytest.approx(
        F.mse_loss(expected, tasks.query_y).item()
    )
    assert evaluate().mean == evaluate(safeguard=False).mean > 10 * evaluate(safeguard=True).mean


@pytest.mark.sanitize
def test_the_kernel_judges_mini_batches_as_the_loop_does(kernel_device):
    model, tasks = small_mlp(kernel_device), random_tasks(kernel_device)
    learners = [
        metaopt.MAML(model, F.mse_loss, RATE, STEPS, 3, engine=e) for e in ("fused", "loop")
    ]
    assert_equal(*(learner.predict(tasks, safeguard=True) for learner in learners), 1e-10)


@pytest.mark.parametrize("engine", GENERAL_ENGINES)
def test_a_step_is_judged_on_its_own_rows_and_dropout_masks(engine):
    model = nn.Sequential(nn.Linear(3, 16), nn.Dropout(), nn.Linear(16, 2)).double()
    learner = metaopt.MAML(model, F.mse_loss, 1e-3, 8, inner_batch_size=2, engine=engine)
    tasks, predictions = random_tasks(), []
    for safeguard in (False, True):
        torch.manual_seed(1)
        predictions.append(learner.predict(tasks, safeguard=safeguard))
    assert_equal(*predictions, 1e-12)
