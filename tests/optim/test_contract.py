"""Every optimizer, in every form of its step, keeps the conventions of torch.optim."""

import copy
import io
import pickle
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import lr_scheduler

import metaopt
from metaopt.optim import STORM, STORMAdam, VRReptile
from tests.helpers import (
    assert_equal,
    assert_same_model,
    normalised_mlp,
    nothing_changes,
    random_batch,
    small_mlp,
    step_with_closure,
    step_with_previous,
)


def step_with_task_loss(model, optimizer, x, y):
    tasks = metaopt.Tasks(torch.stack([x, -x]), torch.stack([y, y]))
    return optimizer.step(metaopt.TaskLoss(model, F.mse_loss), tasks)


@dataclass
class Form:
    construct: partial
    step: object

    def __call__(self, params, **options):
        return self.construct(params, **{"lr": 0.05} | options)

    def train(self, model, optimizer, steps=3, seed=1):
        param = next(model.parameters())
        torch.manual_seed(seed)
        for _ in range(steps):
            self.step(model, optimizer, *random_batch(param.device, param.dtype))
        return model

    def trained(self, model, **options):
        optimizer = self(model.parameters(), **options)
        return self.train(model, optimizer, seed=2), optimizer


reptile = partial(VRReptile, inner_lr=0.1, inner_steps=2)
FORMS = {
    "storm": Form(partial(STORM), step_with_closure),
    "adam-previous": Form(partial(STORMAdam), step_with_previous),
    "adam-inexact": Form(partial(STORMAdam, exact=False), step_with_closure),
    "reptile-closure": Form(reptile, step_with_closure),
    "reptile-tasks": Form(partial(reptile, inner_batch_size=3), step_with_task_loss),
}


@pytest.fixture(params=FORMS)
def form(request):
    return FORMS[request.param]


def twins(device="cpu"):
    model = small_mlp(device)
    return model, copy.deepcopy(model)


def test_groups_named_parameters_and_tensor_lr(form, device):
    model, twin = twins(device)
    named = list(model.named_parameters())
    optimizer = form([{"params": named[:1]}], lr=torch.tensor(0.0625, device=device))
    optimizer.add_param_group({"params": named[1:], "lr": 0.0625})
    assert_same_model(
        form.train(model, optimizer), form.train(twin, form(twin.parameters(), lr=0.0625)), 1e-12
    )


def test_each_group_has_its_own_options(form):
    model, start = twins()
    groups = [{"params": model[0].parameters(), "lr": 0}, {"params": model[2].parameters()}]
    form.train(model, form(groups))
    assert_same_model(model[0], start[0], 0)
    assert not torch.equal(model[2].weight, start[2].weight)


def test_a_group_added_later_starts_from_its_own_gradient():
    model = small_mlp()
    optimizer = STORM(model[0].parameters(), 0.1)
    step_with_previous(model, optimizer, *random_batch())
    optimizer.add_param_group({"params": model[2].parameters()})
    x, y = random_batch()
    (expected,) = torch.autograd.grad(F.mse_loss(model(x), y), model[2].weight)
    step_with_previous(model, optimizer, x, y)
    assert_equal(optimizer.state[model[2].weight]["estimate"], expected, 1e-14)


def test_step_hooks_run_once(form):
    model, calls = small_mlp(), []
    optimizer = form(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    form.train(model, optimizer, steps=2)
    assert calls == ["pre", "post"] * 2


def test_frozen_and_unused_parameters_stay(form, device):
    model = small_mlp(device)
    model.unused = nn.Parameter(torch.ones(2, device=device, dtype=torch.float64))
    model.codes = nn.Parameter(torch.ones(2, device=device, dtype=torch.int8), requires_grad=False)
    model[0].bias.requires_grad_(False)
    start = copy.deepcopy(model)
    _, optimizer = form.trained(model, weight_decay=0.5)
    assert_equal((model.unused, model[0].bias), (start.unused, start[0].bias))
    assert set(optimizer.state) == {model[0].weight, *model[2].parameters()}


@pytest.mark.parametrize("layout", ["transposed", "strided"])
def test_parameters_of_any_layout(form, layout, device):
    model, twin = twins(device)
    weight = model[0].weight.detach()
    storage = (
        weight.t().contiguous().t()
        if layout == "transposed"
        else weight.repeat_interleave(2, 1)[:, ::2]
    )
    model[0].weight = nn.Parameter(storage)
    assert_same_model(form.trained(model)[0], form.trained(twin)[0], 1e-12)
    assert not model[0].weight.is_contiguous()


@pytest.mark.parametrize(
    "schedule",
    [
        partial(lr_scheduler.StepLR, step_size=1),
        partial(lr_scheduler.MultiStepLR, milestones=[1]),
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: step / 4),
        partial(lr_scheduler.MultiplicativeLR, lr_lambda=lambda _: 0.5),
        partial(lr_scheduler.ExponentialLR, gamma=0.5),
        partial(lr_scheduler.CosineAnnealingLR, T_max=4),
        partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=2),
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=5),
        partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=2),
        partial(lr_scheduler.ReduceLROnPlateau, patience=0),
        partial(lr_scheduler.LinearLR),
        partial(lr_scheduler.ConstantLR),
        partial(lr_scheduler.PolynomialLR),
    ],
    ids=lambda schedule: schedule.func.__name__,
)
@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (STORM, torch.optim.SGD),
        (STORMAdam, torch.optim.AdamW),
        (partial(VRReptile, inner_lr=0.1, inner_steps=1), torch.optim.SGD),
    ],
)
def test_stock_schedulers(schedule, ours, stock):
    model, twin = twins()
    for network, construct in ((model, partial(ours, gamma=1)), (twin, stock)):
        optimizer = construct(network.parameters(), lr=0.1, weight_decay=0)
        cycles = schedule.func in (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
        no_momentum = {"cycle_momentum": False} if cycles and stock is torch.optim.SGD else {}
        scheduler = schedule(optimizer, **no_momentum)
        torch.manual_seed(1)
        for _ in range(4):
            step_with_closure(network, optimizer, *random_batch())
            scheduler.step(*([1.0] if schedule.func is lr_scheduler.ReduceLROnPlateau else []))
    assert_same_model(model, twin, 1e-12)


def through_state_dict(form, model, optimizer):
    file = io.BytesIO()
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    file.seek(0)
    weights, state = torch.load(file, weights_only=True, map_location="cpu")
    resumed = copy.deepcopy(model)
    resumed.load_state_dict(weights)
    resumed_optimizer = form(resumed.parameters(), lr=1.0)
    resumed_optimizer.load_state_dict(state)
    return resumed, resumed_optimizer


def through_distributed_checkpoint(form, model, optimizer):
    weights, state = copy.deepcopy(get_state_dict(model, optimizer))
    resumed = copy.deepcopy(model)
    resumed_optimizer = form(resumed.parameters(), lr=1.0)
    set_state_dict(resumed, resumed_optimizer, model_state_dict=weights, optim_state_dict=state)
    return resumed, resumed_optimizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "resume",
    [
        through_state_dict,
        through_distributed_checkpoint,
        lambda _, *both: copy.deepcopy(both),
        lambda _, *both: pickle.loads(pickle.dumps(both)),
    ],
    ids=["state_dict", "distributed", "deepcopy", "pickle"],
)
def test_resuming_is_bit_exact(form, resume, dtype, device):
    model, optimizer = form.trained(small_mlp(device, dtype))
    x, y = random_batch(device, dtype)
    form.step(model, optimizer, x, y * torch.nan)
    resumed, resumed_optimizer = resume(form, model, optimizer)
    assert_same_model(form.train(resumed, resumed_optimizer), form.train(model, optimizer), 0)
    assert_equal(resumed_optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    assert resumed_optimizer.skipped_steps == 1


def test_another_optimizers_state_is_refused(form):
    model, optimizer = form.trained(small_mlp())
    _, wider = form.trained(small_mlp(widths=(3, 8, 2)))
    with nothing_changes(model, optimizer):
        with pytest.raises(ValueError, match="was not saved by"):
            optimizer.load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())
        with pytest.raises(ValueError, match="has shape"):
            optimizer.load_state_dict(wider.state_dict())


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_call", [0, 1])
def test_an_exception_in_the_model_changes_nothing(form, error, failing_call, device):
    is_inexact = form is FORMS["adam-inexact"]
    model, optimizer = form.trained(small_mlp(device))
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    calls = iter(range(100))

    def fail(*_):
        if next(calls) == failing_call or is_inexact:
            raise error

    with model.register_forward_hook(fail), nothing_changes(model, optimizer), pytest.raises(error):
        form.train(model, optimizer, steps=1)
    assert_same_model(form.train(model, optimizer), form.train(twin, twin_optimizer), 0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_non_finite_step_is_as_if_it_never_was(form, bad, steps_before, device):
    options = {"inner_batch_size": None} if form is FORMS["reptile-tasks"] else {}
    model, twin = twins(device)
    optimizer, twin_optimizer = (form(m.parameters(), **options) for m in (model, twin))
    form.train(model, optimizer, steps_before)
    form.train(twin, twin_optimizer, steps_before)
    x, y = random_batch(device)
    with nothing_changes(model):
        form.step(model, optimizer, x, y * bad)
    assert optimizer.skipped_steps == 1
    assert_same_model(form.train(model, optimizer), form.train(twin, twin_optimizer), 0)


@pytest.mark.parametrize("name", ["storm", "reptile-closure", "reptile-tasks"])
@pytest.mark.parametrize("spoiled", [0, 1])
def test_a_skipped_step_keeps_the_running_statistics(name, spoiled, device):
    model, optimizer = FORMS[name].trained(normalised_mlp(device))
    batch = random_batch(device)
    batch[spoiled].fill_(torch.nan)
    with nothing_changes(model, optimizer):
        FORMS[name].step(model, optimizer, *batch)


def test_a_run_of_skipped_steps_is_reported(form):
    model, optimizer = form.trained(small_mlp())
    x, y = random_batch()
    for target in [*[y * torch.nan] * 9, y, *[y * torch.nan] * 9]:
        form.step(model, optimizer, x, target)
    with pytest.warns(RuntimeWarning, match="last 10 optimizer steps were skipped"):
        form.step(model, optimizer, x, y * torch.nan)
    assert optimizer.skipped_steps == 19


@pytest.mark.parametrize("change", ["clamp", "freeze"])
def test_the_previous_point_is_where_the_estimate_was_formed(change):
    model, optimizer = FORMS["storm"].trained(small_mlp())
    for _ in range(2):
        formed_at = copy.deepcopy(model)
        FORMS["storm"].train(model, optimizer, steps=1)
        with torch.no_grad():
            model[0].weight.clamp_(-0.1, 0.1)
        model[0].requires_grad_(change != "freeze")
        optimizer.zero_grad()
        with optimizer.previous():
            assert_same_model(model, formed_at, 0)


def test_loaded_weights_are_kept(form):
    model, optimizer = form.trained(small_mlp(), lr=1e-9)
    other = small_mlp()
    model.load_state_dict(other.state_dict())
    assert_same_model(form.train(model, optimizer), other, 1e-6)


def test_the_state_follows_the_model_to_another_dtype(form):
    model, optimizer = form.trained(small_mlp())
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    x, y = random_batch()
    form.step(model.float(), optimizer, x.float(), y.float())
    form.step(twin, twin_optimizer, x, y)
    assert_same_model(model.double(), twin, 1e-6)


def test_a_step_invalidates_graphs_that_saved_the_weights(form):
    model, optimizer = form.trained(small_mlp(), gamma=1)
    stale = model[0].weight.square().sum()
    form.train(model, optimizer, steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize(
    "option",
    [
        {"lr": -1},
        {"lr": torch.nan},
        {"lr": torch.ones(2)},
        {"gamma": 0},
        {"gamma": 1.1},
        {"weight_decay": -1},
    ],
)
def test_bad_hyperparameters_are_named(form, option):
    (name,) = option
    model, optimizer = form.trained(small_mlp())
    with pytest.raises(ValueError, match=name):
        form(model.parameters(), **option)
    with pytest.raises(ValueError, match=name):
        optimizer.add_param_group({"params": small_mlp().parameters(), **option})
    assert len(optimizer.param_groups) == 1
    optimizer.param_groups[0].update(option)
    with nothing_changes(model, optimizer), pytest.raises(ValueError, match=name):
        form.train(model, optimizer)


@pytest.mark.parametrize(
    ("construct", "option"),
    [
        (STORMAdam, {"betas": (0.9, 1.0)}),
        (STORMAdam, {"eps": -1}),
        (reptile, {"inner_lr": 0}),
        (reptile, {"inner_steps": 0}),
        (reptile, {"inner_steps": 2.5}),
        (reptile, {"inner_batch_size": 0}),
        (reptile, {"engine": "fast"}),
    ],
)
def test_bad_specific_hyperparameters_are_named(construct, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        construct(small_mlp().parameters(), lr=0.1, **option)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_is_refused(form):
    with pytest.raises(ValueError, match="listed twice"):
        form([nn.Parameter(torch.ones(2))] * 2)


def test_complex_parameters_and_mixed_devices_are_refused(form):
    with pytest.raises(ValueError, match="complex"):
        form([nn.Parameter(torch.ones(2, dtype=torch.complex64))])
    model = small_mlp()
    optimizer = form([*model.parameters(), nn.Parameter(torch.ones(2, device="meta"))])
    with nothing_changes(model), pytest.raises(ValueError, match="several devices"):
        form.train(model, optimizer)


@pytest.mark.parametrize("step", [step_with_closure, step_with_previous])
def test_sparse_gradients_are_refused(step):
    model = nn.Embedding(5, 2, sparse=True)
    optimizer = STORM(model.parameters(), 0.1)
    with nothing_changes(model, optimizer), pytest.raises(ValueError, match="sparse"):
        step(model, optimizer, torch.tensor([1, 3]), torch.ones(2, 2))
