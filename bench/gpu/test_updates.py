"""The multi-tensor kernels on 100 M weights, against a copy that moves as many bytes."""

from functools import partial

import pytest
import torch

from bench.gpu.contest import DEVICE, MARKS, Target, record, warmed
from metaopt.ops import multi_tensor
from metaopt.optim import STORM, STORMAdam

pytestmark = MARKS

WEIGHTS, TENSORS, COPY = 100_000_000, (1, 160), "copying as many bytes"


def one_gradient(kind, draw):
    params = draw()
    for param, gradient in zip(params, draw(), strict=True):
        param.requires_grad_().grad = gradient
    return kind(params, lr=1e-3, exact=False).step


def counters(tensors):
    return [tensor.new_ones((), dtype=torch.int64) for tensor in tensors]


def two_gradients(draw):
    lists = [draw() for _ in range(5)]
    operands = multi_tensor.OuterOperands(*lists, [], [], counters(lists[0]), [])
    options = {"lr": 1e-3, "gamma": 0.5, "weight_decay": 0, "betas": (0, 0), "eps": 0}
    skip = torch.zeros((), dtype=torch.int32, device=DEVICE)
    return partial(multi_tensor.outer_step_, operands, skip, maximize=False, **options)


def inner_step(draw):
    weights = draw()
    return partial(multi_tensor.inner_step_, weights, draw(), draw(), [1e-3] * len(weights))


def swap(draw):
    return partial(multi_tensor.swap_, draw(), draw(), torch.tensor(False))


def discount(draw):
    gradients = draw()
    return partial(multi_tensor.discount_, gradients, counters(gradients), -1.0)


# How many lists of tensors each one must read plus write, and how to make its step. An optimizer
# reads the gradient twice, once for the finite check.
UPDATES = {
    "STORM update": (2 + 2 * 3, partial(one_gradient, STORM)),
    "STORMAdam update": (2 + 2 * 5, partial(one_gradient, STORMAdam)),
    "Two-gradient update": (4 + 3, two_gradients),
    "Inner step": (3 + 2, inner_step),
    "Swap": (2 + 2, swap),
    "Discount": (1 + 1, discount),
}
GROUP = "{}, 100 M weights in {}"
TARGETS = {
    GROUP.format(name, count): Target(0.85, (COPY,)) for name in UPDATES for count in TENSORS
}


@pytest.mark.parametrize("name", ["metaopt", COPY])
@pytest.mark.parametrize("tensors", TENSORS)
@pytest.mark.parametrize("update", UPDATES)
def test_update(benchmark, update, tensors, name):
    passes, build = UPDATES[update]
    if name == COPY:
        source, copy = torch.randn(2, passes * WEIGHTS // 2, device=DEVICE)
        step = partial(copy.copy_, source)
    else:
        size = WEIGHTS // tensors
        step = build(lambda: [torch.randn(size, device=DEVICE) for _ in range(tensors)])
    record(benchmark, GROUP.format(update, tensors), name, step, first=warmed(step))
