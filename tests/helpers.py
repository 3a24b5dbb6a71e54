"""Small models, data and assertions that several test files use."""

import copy
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt

ENGINES = ["loop", "batched", "fused"]
GENERAL_ENGINES = ENGINES[:2]


def small_mlp(device="cpu", dtype=torch.float64, widths=(3, 7, 2)):
    return metaopt.models.mlp(widths, nn.Tanh).to(device, dtype)


def normalised_mlp(device="cpu"):
    layers = nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2)
    return nn.Sequential(*layers).to(device, torch.float64)


def random_batch(device="cpu", dtype=torch.float64, rows=5):
    return tuple(torch.randn(rows, width, device=device, dtype=dtype) for width in (3, 2))


def random_tasks(device="cpu", dtype=torch.float64, count=4, rows=6):
    shapes = [(count, rows, 3), (count, rows, 2), (count, 4, 3), (count, 4, 2)]
    return metaopt.Tasks(*(torch.randn(shape, device=device, dtype=dtype) for shape in shapes))


def from_torchjd(name):
    return getattr(pytest.importorskip("torchjd.aggregation"), name)()


def closure_for(model, optimizer, x, y):
    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        return loss

    return closure


def batch_closure(model, loss_fn=F.mse_loss):
    """For `VRReptile.step(closure, tasks)`."""

    def closure(batch):
        loss = loss_fn(model(batch[0]), batch[1])
        loss.backward()
        return loss

    return closure


def step_with_closure(model, optimizer, x, y):
    return optimizer.step(closure_for(model, optimizer, x, y))


def step_with_previous(model, optimizer, x, y):
    optimizer.zero_grad()
    with optimizer.previous():
        F.mse_loss(model(x), y).backward()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


def assert_equal(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_model(actual, expected, tolerance=1e-9):
    assert_equal(actual.state_dict(), expected.state_dict(), tolerance)


def assert_gradient_is_the_slope(make_learner, model, tasks):
    """Along a random direction, by central differences at fixed random draws."""
    params = [param for param in model.parameters() if param.requires_grad]
    direction, start = list(map(torch.randn_like, params)), copy.deepcopy(model.state_dict())

    def loss(shift):
        model.load_state_dict(start)
        torch._foreach_add_([param.data for param in params], direction, alpha=shift)
        torch.manual_seed(3)
        return make_learner().closure(tasks)()

    slope = (loss(1e-7) - loss(-1e-7)) / 2e-7
    loss(0)
    pairs = zip(params, direction, strict=True)
    assert_equal(sum((p.grad * d).sum() for p, d in pairs if p.grad is not None), slope, 1e-6)
    assert slope.abs() > 1e-3


def gradients_of(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@contextmanager
def never_waiting():
    """In this block, anything that waits for the GPU raises."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")  # said once a process
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def nothing_changes(model, optimizer=None):
    def snapshot():
        state = {} if optimizer is None else optimizer.state_dict()["state"]
        return copy.deepcopy((model.state_dict(), state))

    before = snapshot()
    yield
    assert_equal(snapshot(), before)
