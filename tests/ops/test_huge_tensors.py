"""Each multi-tensor kernel reaches the far end of a tensor of more than 2^31 elements.

A test takes up to 40 GiB, so they run only with METAOPT_HUGE=1, which `make gpu-check` sets.
"""

import os

import pytest
import torch

from metaopt.ops import multi_tensor
from metaopt.ops.weighting import weigh_gradients
from metaopt.optim import STORM, STORMAdam

pytestmark = pytest.mark.skipif(not os.environ.get("METAOPT_HUGE"), reason="needs METAOPT_HUGE=1")


def huge(value, last, device, dtype=torch.bfloat16):
    tensor = torch.full((2**31 + 5,), value, dtype=dtype, device=device)
    tensor[-1] = last
    return tensor


def assert_holds(tensor, value, last):
    assert (*tensor.detach()[:-1].aminmax(), tensor[-1]) == (value, value, last)


@pytest.mark.parametrize(("kind", "last"), [(STORM, 1.5), (STORMAdam, 0.5)])
def test_outer_step(kind, last, device):
    weights = huge(0, 0, device).requires_grad_()
    weights.grad = huge(1, -3, device)
    kind([weights], 0.5, gamma=1).step()
    assert_holds(weights, -0.5, last)


def test_inner_step(device):
    weights, totals = huge(0, 1, device), huge(1, 2, device, torch.float32)
    multi_tensor.inner_step_([weights], [huge(1, 3, device)], [totals], [0.5])
    assert_holds(weights, -0.5, -0.5)
    assert_holds(totals, 2, 5)


def test_swap(device):
    first, second = huge(1, 2, device), huge(3, 4, device)
    multi_tensor.swap_([first], [second], torch.tensor(False))
    assert_holds(first, 3, 4)
    assert_holds(second, 1, 2)


def test_discount(device):
    gradient = huge(1, 3, device)
    multi_tensor.discount_([gradient], [torch.tensor(1, device=device)], -0.5)
    assert_holds(gradient, -0.5, -1.5)


@pytest.mark.parametrize("last", [1, torch.inf])
def test_the_finite_check(last, device):
    assert multi_tensor.any_nonfinite([huge(1, last, device)]) == (last == torch.inf)


def test_weighted_sum(device):
    gradients, weights = huge(1, 3, device, torch.float32)[None], torch.tensor([2.0], device=device)
    (total,), _ = weigh_gradients([gradients], weights, has_products=False)
    assert_holds(total, 2, 6)
