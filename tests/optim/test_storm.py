"""STORM and STORMAdam compute what their equations say, in every form."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from metaopt.optim import STORM, STORMAdam
from tests import oracles
from tests.helpers import (
    ENGINES,
    assert_equal,
    assert_same_model,
    random_batch,
    random_tasks,
    small_mlp,
    step_with_closure,
    step_with_previous,
)

OPTIONS = {"lr": 0.05, "weight_decay": 0.1}
PAIRS = pytest.mark.parametrize(
    ("ours", "stock"), [(STORM, torch.optim.SGD), (STORMAdam, torch.optim.AdamW)]
)
FORMS = pytest.mark.parametrize("step", [step_with_closure, step_with_previous])


def plain_step(model, optimizer, x, y):
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    optimizer.step()


@PAIRS
@FORMS
@pytest.mark.parametrize("maximize", [False, True])
def test_matches_the_transcription(ours, stock, step, maximize, kernel_device):
    model = small_mlp(kernel_device, widths=(3, 1, 37, 2))
    reference = oracles.Storm(model, partial(stock, **OPTIONS, maximize=maximize), gamma=0.3)
    optimizer = ours(model.parameters(), **OPTIONS, gamma=0.3, maximize=maximize)
    for _ in range(6):
        x, y = random_batch(kernel_device)
        loss = step(model, optimizer, x, y)
        gradient_of = partial(oracles.gradient_at, reference.model, F.mse_loss, x=x, y=y)
        assert_equal(loss, reference.step(gradient_of), 1e-9)
    assert_same_model(model, reference.model)


@PAIRS
@pytest.mark.parametrize("step", [step_with_closure, step_with_previous, plain_step])
@pytest.mark.parametrize("exact", [True, False])
def test_gamma_one_is_the_stock_optimizer(ours, stock, step, exact, device):
    model = small_mlp(device)
    twin = copy.deepcopy(model)
    optimizer = ours(model.parameters(), **OPTIONS, gamma=1, exact=exact)
    reference = stock(twin.parameters(), **OPTIONS)
    for _ in range(5):
        batch = random_batch(device)
        step(model, optimizer, *batch)
        plain_step(twin, reference, *batch)
    assert_same_model(model, twin, 1e-12)


@pytest.mark.parametrize(("options", "calls"), [({}, 5), ({"gamma": 1}, 3), ({"exact": False}, 3)])
def test_a_second_gradient_is_taken_only_when_needed(options, calls):
    model, seen = small_mlp(), []
    model.register_forward_hook(lambda *_: seen.append(1))
    optimizer = STORM(model.parameters(), 0.1, **options)
    for _ in range(3):
        step_with_closure(model, optimizer, *random_batch())
    assert len(seen) == calls


@PAIRS
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("form", ["learner", "closure", "previous"])
def test_a_learner_under_storm_is_variance_reduced(ours, stock, engine, form, device):
    model = small_mlp(device)
    reference = oracles.Storm(model, partial(stock, **OPTIONS), gamma=0.4)
    learner = metaopt.Reptile(model, F.mse_loss, 0.1, 3, engine=engine)
    optimizer = ours(learner.parameters(), **OPTIONS, gamma=0.4)
    for _ in range(4):
        tasks = random_tasks(device)
        if form == "previous":
            optimizer.zero_grad()
            with optimizer.previous():
                learner(tasks).mean().backward()
            learner(tasks).mean().backward()
            optimizer.step()
        else:
            closure = learner.closure(tasks)
            optimizer.step(closure if form == "learner" else closure.__call__)
        sets = list(zip(tasks.support_x, tasks.support_y, strict=True))
        reference.step(
            lambda w, sets=sets: oracles.mean_of(
                oracles.reptile(reference.model, F.mse_loss, w, [batch] * 3, 0.1) for batch in sets
            )
        )
    assert_same_model(model, reference.model)


@pytest.mark.parametrize("ours", [STORM, STORMAdam])
def test_one_gradient_form_is_exact_on_least_squares(ours, kernel_device):
    model = nn.Linear(3, 2).to(kernel_device, torch.float64)
    twin = copy.deepcopy(model)
    optimizer = ours(model.parameters(), **OPTIONS, gamma=0.2, exact=False)
    exact = ours(twin.parameters(), **OPTIONS, gamma=0.2)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.9) for o in (optimizer, exact)]
    for step in range(8):
        batch = random_batch(kernel_device)
        # The lookahead is made a step early, so a change of gamma acts a step later.
        exact.param_groups[0]["gamma"] = optimizer.param_groups[0]["gamma"]
        optimizer.param_groups[0]["gamma"] = 0.2 + step / 20
        plain_step(model, optimizer, *batch)
        step_with_closure(twin, exact, *batch)
        for scheduler in schedulers:
            scheduler.step()
    ahead = copy.deepcopy(model)
    with optimizer.averaged():
        assert_same_model(model, twin)
    assert_same_model(model, ahead, 0)
    assert not torch.allclose(model.weight, twin.weight)


@pytest.mark.parametrize(
    "construct",
    [partial(STORM, lr=0.2, exact=False), partial(STORMAdam, lr=0.02, exact=False)],
    ids=["sgd", "adamw"],
)
def test_an_ordinary_script_trains_with_only_its_constructor_changed(construct, device):
    x = torch.randn(512, 2, device=device)
    y = (x[:, 0] * x[:, 1] > 0).long()
    model = metaopt.models.mlp([2, 32, 2]).to(device)
    optimizer = construct(model.parameters(), weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)
    for _ in range(400):
        rows = torch.randint(512, (32,))
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    assert metaopt.metrics.accuracy(model(x), y) > 0.95


@PAIRS
@FORMS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_lower_precisions_follow_float64(ours, stock, step, dtype, kernel_device):
    model = small_mlp(kernel_device, dtype)
    reference = oracles.Storm(copy.deepcopy(model).double(), partial(stock, **OPTIONS), gamma=0.5)
    optimizer = ours(model.parameters(), **OPTIONS)
    for _ in range(3):
        x, y = random_batch(kernel_device, dtype, rows=64)
        step(model, optimizer, x, y + 3)
        data = {"x": x.double(), "y": (y + 3).double()}
        reference.step(partial(oracles.gradient_at, reference.model, F.mse_loss, **data))
    assert_same_model(model.double(), reference.model, 5 * torch.finfo(dtype).eps)
    assert {state["estimate"].dtype for state in optimizer.state.values()} == {torch.float32}


def test_the_estimate_has_less_variance_than_the_gradient():
    def error(gamma):
        torch.manual_seed(1)
        weight = nn.Parameter(torch.ones(200))
        optimizer, total = STORM([weight], lr=0.01, gamma=gamma), 0
        for _ in range(100):
            noise, truth = torch.randn(200), weight.detach().clone()

            def closure(noise=noise):
                optimizer.zero_grad()
                ((weight - noise).square().sum() / 2).backward()

            optimizer.step(closure)
            total += (optimizer.state[weight]["estimate"] - truth).square().mean()
        return total

    # For this noise the ratio is gamma / (2 - gamma).
    assert error(0.5) / error(1) == pytest.approx(1 / 3, rel=0.1)
