"""The two passes of a step: their order, their random draws, and what may act between them."""

import copy
import gc
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import metaopt
from metaopt.optim import STORM
from tests import oracles
from tests.helpers import (
    assert_equal,
    assert_same_model,
    closure_for,
    gradients_of,
    normalised_mlp,
    nothing_changes,
    random_batch,
    random_tasks,
    small_mlp,
    step_with_closure,
    step_with_previous,
)

FORMS = pytest.mark.parametrize("step", [step_with_closure, step_with_previous])


def started(model, **options):
    optimizer = STORM(model.parameters(), **{"lr": 0.1} | options)
    param = next(model.parameters())
    step_with_closure(model, optimizer, *random_batch(param.device, param.dtype))
    optimizer.zero_grad()
    return model, optimizer


def backward(model, batch=None):
    x, y = batch or random_batch()
    F.mse_loss(model(x), y).backward()


def test_grad_gains_the_discounted_previous_gradient(device):
    model = small_mlp(device)
    start = oracles.weights_of(model)
    _, optimizer = started(model, gamma=0.25)
    batch = random_batch(device)
    with nothing_changes(model, optimizer), optimizer.previous():
        assert_equal(oracles.weights_of(model), start)
        backward(model, batch)
    _, expected = oracles.gradient_at(model, F.mse_loss, start, *batch)
    assert_equal(gradients_of(model), {k: -0.75 * g for k, g in expected.items()}, 1e-14)


@FORMS
def test_both_points_see_the_same_draws(step, device):
    model, optimizer = started(nn.Sequential(nn.Dropout(), small_mlp()).to(device))
    draws = []
    model[0].register_forward_hook(
        lambda _, __, out: draws.append(
            ((out == 0).tolist(), random.random(), np.random.rand())  # noqa: NPY002
        )
    )
    for _ in range(2):
        step(model, optimizer, *random_batch(device))
    assert draws[0] == draws[1]
    assert draws[2] == draws[3]
    assert all(first != second for first, second in zip(draws[0], draws[2], strict=True))


@FORMS
def test_running_statistics_advance_once_and_from_the_current_point(step, device):
    model, optimizer = started(normalised_mlp(device))
    twin, (x, y) = copy.deepcopy(model), random_batch(device)
    step(model, optimizer, x, y)
    twin(x)
    assert_equal(dict(model.named_buffers()), dict(twin.named_buffers()))
    assert not nn.modules.module._global_forward_pre_hooks


@FORMS
@pytest.mark.filterwarnings("ignore:Using `torch.compile", "ignore::DeprecationWarning")
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # from torch, at any graph break
@pytest.mark.parametrize("how", ["wrapper", "in place", "function"])
def test_a_compiled_model_is_protected_and_compiled_once(step, how):
    model, optimizer = started(normalised_mlp())
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    torch.compiler.reset()
    compiled = model
    if how == "wrapper":
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    elif how == "in place":
        model.compile(backend="aot_eager")
    else:
        compiled = torch.compile(lambda x: model(x) * 1, backend="aot_eager")
    for index in range(4):
        batch = random_batch()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            step(compiled, optimizer, *batch)
        step(twin, twin_optimizer, *batch)
    torch.compiler.reset()
    assert_same_model(model, twin)


class Cached(nn.Linear):
    """Keeps a table that grows with the longest input so far."""

    def __init__(self):
        super().__init__(3, 2, dtype=torch.float64)
        self.build(1)

    def build(self, rows):
        self.rows = rows
        self.register_buffer("table", torch.arange(rows)[:, None] / 9, persistent=False)

    def forward(self, x):
        if len(x) > self.rows:
            self.build(len(x))
        return super().forward(x) + self.table[: len(x)]


@pytest.mark.parametrize("form", ["closure", "learner"])
def test_a_cache_that_the_model_rebuilds_is_left_alone(form):
    model, optimizer = started(Cached(), lr=0)
    x, y = random_batch(rows=9)
    expected = F.mse_loss(copy.deepcopy(model)(x), y)
    learner = metaopt.Reptile(model, F.mse_loss, inner_steps=1)
    tasks = metaopt.Tasks.from_list([(x, y)] * 3)
    closure = learner.closure(tasks) if form == "learner" else closure_for(model, optimizer, x, y)
    assert_equal(optimizer.step(closure), expected, 1e-12)
    assert len(model.table) == model.rows == 9


def no_second_gradient(model, optimizer):
    backward(model)


def wrong_order(model, optimizer):
    backward(model)
    with optimizer.previous():
        backward(model)


def no_current_pass(model, optimizer):
    with optimizer.previous():
        backward(model)


def empty_previous_pass(model, optimizer):
    with optimizer.previous():
        pass
    backward(model)


def unpaired_micro_batch(model, optimizer):
    no_current_pass(model, optimizer)
    backward(model)
    backward(model)


def zeroing(owner, set_to_none):
    def mistake(model, optimizer):
        no_current_pass(model, optimizer)
        {"model": model, "optimizer": optimizer}[owner].zero_grad(set_to_none)
        backward(model)

    return mistake


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (no_second_gradient, "no gradient at the previous weights"),
        (empty_previous_pass, "no gradient at the previous weights"),
        (unpaired_micro_batch, "every micro-batch needs both"),
        (wrong_order, "gradients already"),
        (no_current_pass, "no backward pass at the current weights"),
        (zeroing("optimizer", True), "erased"),
        (zeroing("optimizer", False), "erased"),
        (zeroing("model", True), "zeroed"),
        (zeroing("model", False), "zeroed"),
    ],
)
def test_mistakes_are_refused_with_the_three_forms(mistake, message):
    model, optimizer = started(small_mlp())

    def attempt():
        mistake(model, optimizer)
        optimizer.step()

    forms = r"(?s:.*step\(closure\).*previous\(\).*exact=False)"
    with nothing_changes(model, optimizer), pytest.raises(RuntimeError, match=message + forms):
        attempt()
    step_with_previous(model, optimizer, *random_batch())
    assert optimizer.state[model[0].weight]["step"] == 2


def test_even_the_first_step_needs_a_second_gradient():
    model = small_mlp()
    backward(model)
    with pytest.raises(RuntimeError, match="no gradient at the previous weights"):
        STORM(model.parameters(), 0.1).step()


@FORMS
def test_another_optimizers_parameters_get_the_current_gradient_alone(step):
    model = small_mlp()
    optimizer = STORM(model[0].parameters(), 0.1)
    for _ in range(3):
        x, y = random_batch()
        (expected,) = torch.autograd.grad(F.mse_loss(model(x), y), model[2].weight)
        model[2].zero_grad()
        step(model, optimizer, x, y)
        assert_equal(model[2].weight.grad, expected)


def test_two_optimizers_can_share_one_previous_pass():
    model = small_mlp()
    twin = copy.deepcopy(model)
    first, second, whole = (STORM(m.parameters(), 0.1) for m in (model[0], model[2], twin))
    for _ in range(3):
        batch = random_batch()
        model.zero_grad()
        with first.previous(), second.previous():
            backward(model, batch)
        backward(model, batch)
        first.step()
        second.step()
        step_with_closure(twin, whole, *batch)
    assert_same_model(model, twin)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(3, 2, dtype=torch.float64)
        self.register_buffer("calls", torch.tensor(0.0), persistent=False)

    def forward(self, x):
        self.calls = self.calls + 1
        return super().forward(x)


def test_a_reassigned_buffer_advances_once_a_step():
    model, optimizer = started(Counting())
    step_with_closure(model, optimizer, *random_batch())
    learner = metaopt.Reptile(model, F.mse_loss)
    optimizer.step(learner.closure(random_tasks()))
    learner.predict(random_tasks(count=1))
    assert model.calls == 3


def test_blocks_do_not_nest():
    _, optimizer = started(small_mlp(), exact=False)
    with optimizer.previous(), pytest.raises(RuntimeError, match=r"inside previous\(\)"):
        optimizer.step()
    with optimizer.averaged(), pytest.raises(RuntimeError, match="outside it"):
        optimizer.state_dict()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulated_micro_batches_equal_one_batch(set_to_none, device):
    model, optimizer = started(small_mlp(device))
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    for _ in range(3):
        x, y = random_batch(device, rows=6)
        optimizer.zero_grad(set_to_none)
        for part_x, part_y in zip(x.split(2), y.split(2), strict=True):
            with optimizer.previous():
                (F.mse_loss(model(part_x), part_y) / 3).backward()
            (F.mse_loss(model(part_x), part_y) / 3).backward()
        optimizer.step()
        step_with_closure(twin, twin_optimizer, x, y)
    assert_same_model(model, twin)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("where", ["before the step", "after the forward pass"])
def test_a_closure_may_zero_anywhere(set_to_none, where):
    model, optimizer = started(small_mlp())
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    for _ in range(3):
        x, y = random_batch()

        def closure(x=x, y=y):
            loss = F.mse_loss(model(x), y)
            if where == "after the forward pass":
                model.zero_grad(set_to_none)
            loss.backward()

        if where == "before the step":
            model.zero_grad(set_to_none)
        optimizer.step(closure)
        step_with_closure(twin, twin_optimizer, x, y)
    assert_same_model(model, twin)


def test_a_closure_that_covers_only_the_last_micro_batch_is_refused():
    model, optimizer = started(small_mlp())
    backward(model)
    with nothing_changes(model, optimizer), pytest.raises(RuntimeError, match="To accumulate"):
        optimizer.step(lambda: backward(model))


def test_clipping_acts_on_the_increment_and_descends(device):
    model, optimizer = started(small_mlp(device))
    x, y = random_batch(device, rows=32)
    y = y + 10
    first = F.mse_loss(model(x), y)
    for _ in range(20):
        before = [optimizer.state[p]["estimate"].clone() for p in model.parameters()]
        optimizer.zero_grad()
        with optimizer.previous():
            backward(model, (x, y))
        backward(model, (x, y))
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
        for param, old in zip(model.parameters(), before, strict=True):
            assert_equal(optimizer.state[param]["estimate"], 0.5 * old + param.grad, 1e-14)
    assert F.mse_loss(model(x), y) < 0.8 * first


@FORMS
def test_autocast_does_not_hide_the_change_of_weights(step, device):
    model, optimizer = started(small_mlp(device, torch.float32))
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    batches = [random_batch(device, torch.float32) for _ in range(3)]
    with torch.autocast(device.type, torch.bfloat16):
        for batch in batches:
            model(batch[0])
            step(model, optimizer, *batch)
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
        for batch in batches:
            step(twin, twin_optimizer, *batch)
    assert_same_model(model, twin, 0)


def scaled_step(model, optimizer, scaler, batch, form):
    def scaled_backward():
        scaler.scale(F.mse_loss(model(batch[0]), batch[1])).backward()

    def closure():
        optimizer.zero_grad()
        scaled_backward()

    optimizer.zero_grad()
    if form != "closure":
        with optimizer.previous():
            scaled_backward()
    scaled_backward()
    if form == "unscale":
        scaler.unscale_(optimizer)
    scaler.step(optimizer, *([closure] if form == "closure" else []))
    scaler.update()


@pytest.mark.parametrize("form", ["previous", "unscale", "closure"])
def test_grad_scaler_unscales_and_checks_both_gradients(form, device):
    model, optimizer = started(small_mlp(device, torch.float32))
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    scaler = torch.amp.GradScaler(device.type, growth_interval=2)
    for step in range(5):
        x, y = random_batch(device, torch.float32)
        if step == 2:
            scale = scaler.get_scale()
            with nothing_changes(model, optimizer):
                scaled_step(model, optimizer, scaler, (x, y * 1e36), form)
            assert (optimizer.skipped_steps, scaler.get_scale()) == (1, scale / 2)
        scaled_step(model, optimizer, scaler, (x, y), form)
        step_with_closure(twin, twin_optimizer, x, y)
    assert_same_model(model, twin, 1e-6)


def test_a_closure_after_unscaling_is_refused():
    model, optimizer = started(small_mlp(dtype=torch.float32))
    scaler, (x, y) = torch.amp.GradScaler("cpu"), random_batch(dtype=torch.float32)
    scaler.scale(F.mse_loss(model(x), y)).backward()
    scaler.unscale_(optimizer)
    with nothing_changes(model, optimizer), pytest.raises(RuntimeError, match="stay scaled"):
        scaler.step(optimizer, closure_for(model, optimizer, x, y))
    assert not hasattr(optimizer, "grad_scale")


@FORMS
def test_gradients_that_are_views_of_ddp_buckets(step):
    model, optimizer = started(small_mlp())
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        for _ in range(4):
            batch = random_batch()
            step(wrapped, optimizer, *batch)
            step(twin, twin_optimizer, *batch)
        # If DDP outlives the group, it joins gloo's threads with the GIL held, and can hang.
        del wrapped
        gc.collect()
    finally:
        dist.destroy_process_group()
    assert_same_model(model, twin)
