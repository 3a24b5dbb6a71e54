"""VRReptile's three forms of step."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from metaopt.optim import STORM, VRReptile
from tests import oracles
from tests.helpers import (
    ENGINES,
    GENERAL_ENGINES,
    assert_equal,
    assert_same_model,
    batch_closure,
    normalised_mlp,
    nothing_changes,
    random_batch,
    random_tasks,
    small_mlp,
    step_with_closure,
)

FORMS = ["closure", *ENGINES]


def full_batches(tasks, steps):
    return [[batch] * steps for batch in zip(tasks.support_x, tasks.support_y, strict=True)]


def step(form, model, optimizer, tasks):
    if form == "closure":
        return optimizer.step(batch_closure(model), full_batches(tasks, 9))
    optimizer.engine = form
    return optimizer.step(metaopt.TaskLoss(model, F.mse_loss), tasks)


def reference_step(reference, tasks, inner_lr):
    adapt = partial(oracles.reptile, reference.model, F.mse_loss)
    return reference.step(lambda w: oracles.mean_of(adapt(w, task, inner_lr) for task in tasks))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("gamma", [0.3, 1])
def test_matches_the_transcription(form, gamma, kernel_device):
    model = small_mlp(kernel_device, widths=(3, 19, 1, 2))
    reference = oracles.Storm(model, partial(torch.optim.SGD, lr=0.2, weight_decay=0.1), gamma)
    optimizer = VRReptile(model.parameters(), 0.2, 0.1, 3, gamma, weight_decay=0.1)
    for _ in range(4):
        tasks = random_tasks(kernel_device)
        expected = reference_step(reference, full_batches(tasks, 3), 0.1)
        assert_equal(step(form, model, optimizer, tasks), expected, 1e-9)
    assert_same_model(model, reference.model)


def test_a_closure_without_tasks_is_one_task(kernel_device):
    model = small_mlp(kernel_device)
    reference = oracles.Storm(model, partial(torch.optim.SGD, lr=0.2), 0.5)
    optimizer = VRReptile(model.parameters(), 0.2, 0.1, 3)
    for _ in range(4):
        batch = random_batch(kernel_device)
        expected = reference_step(reference, [[batch] * 3], 0.1)
        assert_equal(step_with_closure(model, optimizer, *batch), expected, 1e-9)
    assert_same_model(model, reference.model)


def test_each_batch_is_drawn_once_and_serves_both_paths(device):
    model = small_mlp(device)
    reference = oracles.Storm(model, partial(torch.optim.SGD, lr=0.2), 0.5)
    optimizer = VRReptile(model.parameters(), 0.2, 0.1, 3)
    reused = random_batch(device)

    def endless(drawn):
        while True:
            drawn.append(random_batch(device))
            yield [buffer.copy_(new) for buffer, new in zip(reused, drawn[-1], strict=True)]

    for _ in range(3):
        tasks = [[], []]
        optimizer.step(batch_closure(model), map(endless, tasks))
        assert list(map(len, tasks)) == [3, 3]
        reference_step(reference, tasks, 0.1)
    assert_same_model(model, reference.model)


@pytest.mark.parametrize("form", FORMS)
def test_gamma_one_is_reptiles_interpolation(form, device):
    model, tasks = small_mlp(device), random_tasks(device)
    adapted = []
    for batches in full_batches(tasks, 4):
        adapted.append(copy.deepcopy(model))
        inner = torch.optim.SGD(adapted[-1].parameters(), lr=0.05)
        for batch in batches:
            step_with_closure(adapted[-1], inner, *batch)
    expected = {
        name: weight.lerp(torch.stack([m.state_dict()[name] for m in adapted]).mean(0), 0.3)
        for name, weight in model.state_dict().items()
    }
    step(form, model, VRReptile(model.parameters(), 0.3 * 4 * 0.05, 0.05, 4, gamma=1), tasks)
    assert_equal(dict(model.state_dict()), expected, 1e-12)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("maximize", [False, True])
def test_one_inner_step_is_storm(form, maximize, device):
    model = small_mlp(device)
    twin = copy.deepcopy(model)
    optimizer = VRReptile(model.parameters(), 0.1, 0.7, 1, maximize=maximize)
    storm = STORM(twin.parameters(), 0.1, maximize=maximize)
    for _ in range(4):
        tasks = random_tasks(device)
        step(form, model, optimizer, tasks)
        step_with_closure(twin, storm, tasks.support_x, tasks.support_y)
    assert_same_model(model, twin, 1e-12)


@pytest.mark.parametrize("engine", ENGINES)
def test_groups_freezing_and_ascent_agree_with_the_closure_form(engine, device):
    start, results = small_mlp(device, widths=(3, 5, 4, 2)), []
    for form in ("closure", engine):
        model = copy.deepcopy(start)
        groups = [
            {"params": model[0].parameters(), "inner_lr": 0.3, "gamma": 1},
            {"params": [model[2].bias, *model[4].parameters()], "maximize": True},
        ]
        optimizer = VRReptile(groups, 0.1, 0.05, 3)
        torch.manual_seed(1)
        for index in range(5):
            model[4].requires_grad_(index not in (2, 3))
            step(form, model, optimizer, random_tasks(device))
        results.append(model)
    assert_same_model(*results)
    assert_equal(model[2].weight, start[2].weight)


@pytest.mark.parametrize("form", ["closure", *GENERAL_ENGINES])
def test_running_statistics_advance_once_by_the_mean_over_tasks(form, device):
    model = normalised_mlp(device)
    optimizer = VRReptile(model.parameters(), 0.1, 0.1, 3)
    for index in range(3):
        tasks = random_tasks(device)
        copies = [copy.deepcopy(model) for _ in tasks]
        for twin, x in zip(copies, tasks.support_x, strict=True):
            twin(x)
        step(form, model, optimizer, tasks)
        for name in ("running_mean", "running_var"):
            expected = torch.stack([getattr(twin[1], name) for twin in copies]).mean(0)
            assert_equal(getattr(model[1], name), expected, 1e-12)
        assert model[1].num_batches_tracked == index + 1


@pytest.mark.parametrize("form", ["closure", *GENERAL_ENGINES])
def test_both_paths_see_the_same_dropout(form, device):
    # At lr 0 the two points coincide, so equal masks make their gradients cancel exactly.
    model = nn.Sequential(nn.Dropout(), small_mlp()).to(device)
    optimizer = VRReptile(model.parameters(), 0.0, 0.1, 3, gamma=0.25)
    weight, tasks = model[1][0].weight, random_tasks(device)
    step(form, model, optimizer, tasks)
    first = weight.grad.clone()
    step(form, model, optimizer, tasks)
    assert not torch.allclose(weight.grad, first)
    assert_equal(optimizer.state[weight]["estimate"], first.lerp(weight.grad, 0.25), 1e-12)


def test_a_closure_under_grad_scaler_is_unscaled(device):
    model = small_mlp(device, torch.float32)
    twin, scaler = copy.deepcopy(model), torch.amp.GradScaler(device.type)
    optimizer, twin_optimizer = (VRReptile(m.parameters(), 0.1, 0.1, 3) for m in (model, twin))
    x, y = random_batch(device, torch.float32)

    def closure():
        scaler.scale(F.mse_loss(model(x), y)).backward()

    for _ in range(3):
        closure()
        scaler.step(optimizer, closure)
        scaler.update()
        step_with_closure(twin, twin_optimizer, x, y)
    assert_same_model(model, twin, 1e-6)


def test_autocast_sees_every_inner_step(device):
    start, tasks = small_mlp(device, torch.float32), random_tasks(device, torch.float32)
    for form in ("closure", *GENERAL_ENGINES):
        models = [copy.deepcopy(start), copy.deepcopy(start)]
        for model, cache in zip(models, (True, False), strict=True):
            optimizer = VRReptile(model.parameters(), 0.1, 0.3, 3)
            with torch.autocast(device.type, torch.bfloat16, cache_enabled=cache):
                for _ in range(2):
                    model(tasks.support_x)
                    step(form, model, optimizer, tasks)
        assert_same_model(*models, 0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda m: (), RuntimeError, "TaskLoss"),
        (lambda m: (batch_closure(m), []), ValueError, "tasks is empty"),
        (lambda m: (batch_closure(m), [[random_batch()]]), ValueError, "gave 1 batches"),
        (lambda m: (batch_closure(m), random_tasks()), TypeError, "goes with metaopt.TaskLoss"),
        (lambda m: (lambda: m(random_batch()[0]),), RuntimeError, "must call backward"),
        (lambda m: (metaopt.TaskLoss(m, F.mse_loss),), TypeError, "must be a metaopt.Tasks"),
        (
            lambda m: (metaopt.TaskLoss(m, F.mse_loss), random_tasks("meta")),
            ValueError,
            "tasks are on device meta",
        ),
        (
            lambda m: (metaopt.TaskLoss(small_mlp(), F.mse_loss), random_tasks()),
            ValueError,
            "never be trained",
        ),
        (
            lambda m: (metaopt.Reptile(m, F.mse_loss).closure(random_tasks()),),
            TypeError,
            "pair it with STORM",
        ),
    ],
)
def test_bad_calls_name_their_cause(arguments, error, message):
    model = normalised_mlp()
    optimizer = VRReptile(model.parameters(), 0.1, 0.1, 2)
    step("closure", model, optimizer, random_tasks())
    with nothing_changes(model, optimizer), pytest.raises(error, match=message):
        optimizer.step(*arguments(model))


def test_another_optimizers_parameters_get_the_current_paths_gradient_alone():
    model, (x, y) = small_mlp(), random_batch()
    optimizer, other = VRReptile(model[0].parameters(), 0.1, 0.1, 1), model[2].bias
    for _ in range(2):
        (expected,) = torch.autograd.grad(F.mse_loss(model(x), y), other)
        other.grad = None
        optimizer.step(lambda: F.mse_loss(model(x), y).backward())
        assert_equal(other.grad, expected)
    optimizer.step(metaopt.TaskLoss(model, F.mse_loss), random_tasks())
    assert_equal(other.grad, expected)
