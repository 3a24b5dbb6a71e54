"""The kernels against their torch transcription, which also serves devices without kernels."""

import copy
import random

import pytest
import torch

from metaopt.ops import multi_tensor, multi_tensor_fallback
from metaopt.ops.library import compute_dtype, operators
from metaopt.optim import STORM
from tests.helpers import assert_equal

pytestmark = pytest.mark.sanitize

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
SHAPES = [(), (0, 3), (1,), (17,), (3, 1, 5), (2, 3, 4, 5), (16384,), (129, 257)]


def operands(draw, device, count, dtype_of=lambda dtype: dtype):
    """Lists of tensors of every shape and dtype, each with a layout of its own."""

    def tensor(shape, dtype):
        values = torch.rand(shape, device=device).add(0.5).to(dtype_of(dtype))
        layout = draw.choice(["contiguous", "permuted", "strided", "offset"])
        if layout == "permuted" and len(shape) > 1:
            return values.movedim(0, -1).contiguous().movedim(-1, 0)
        if layout == "strided":
            return torch.stack([values, values], -1)[..., 0]
        return torch.stack([values, values])[1] if layout == "offset" else values

    return [[tensor(shape, dtype) for shape in SHAPES for dtype in DTYPES] for _ in range(count)]


def check_against_fallback(name, *arguments):
    expected = copy.deepcopy(arguments)
    getattr(operators, name)(*arguments)
    getattr(multi_tensor_fallback, name)(*expected)
    for ours, theirs in zip(arguments, expected, strict=True):
        for a, b in zip(ours, theirs, strict=True) if isinstance(ours, list) else ():
            if isinstance(a, torch.Tensor):
                assert_equal(a, b, 8 * torch.finfo(a.dtype).eps if a.is_floating_point() else 0)


def counters(count, device):
    return [torch.tensor(index % 3, device=device) for index in range(count)]


@pytest.mark.parametrize("swaps", [False, True])
def test_inner_step(swaps, kernel_device):
    draw = random.Random(swaps)
    weights, gradients, parked = operands(draw, kernel_device, 3)
    (totals,) = operands(draw, kernel_device, 1, compute_dtype)
    rates = [draw.random() for _ in weights]
    check_against_fallback("inner_step_", weights, gradients, totals, parked * swaps, rates)


def test_swap(kernel_device):
    firsts, seconds = operands(random.Random(0), kernel_device, 2)
    expected, is_swapped = copy.deepcopy((seconds, firsts)), torch.tensor(False)
    multi_tensor.swap_(firsts, seconds, is_swapped)
    assert_equal((firsts, seconds), expected)
    assert is_swapped


def test_discount(kernel_device):
    (gradients,) = operands(random.Random(0), kernel_device, 1)
    check_against_fallback("discount_", gradients, counters(len(gradients), kernel_device), -0.3)


@pytest.mark.parametrize("form", ["two gradients", "increment", "one gradient"])
@pytest.mark.parametrize("is_adam", [False, True])
@pytest.mark.parametrize("skips", [False, True])
def test_outer_step(form, is_adam, skips, kernel_device):
    draw, is_exact = random.Random(form), form != "one gradient"
    weights, gradients, old, previous = operands(draw, kernel_device, 4)
    estimates, lookaheads, means, squares = operands(draw, kernel_device, 4, compute_dtype)
    gammas = [torch.tensor(0.7, dtype=torch.float64, device=kernel_device) for _ in weights]
    check_against_fallback(
        "outer_step_",
        *(weights, gradients, old * (form == "two gradients"), estimates),
        *(previous if is_exact else lookaheads, means * is_adam, squares * is_adam),
        *(counters(len(weights), kernel_device), gammas * (not is_exact)),
        torch.tensor(int(skips), dtype=torch.int32, device=kernel_device),
        torch.tensor(0.2, dtype=torch.float64, device=kernel_device) if is_adam else None,
        *(0.1, 0.4, 0.01, 0.9, 0.99, 1e-8, is_adam),
    )


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_one_bad_value_anywhere_is_found(bad, kernel_device):
    draw = random.Random(0)
    (tensors,) = operands(draw, kernel_device, 1)
    for tensor in tensors:
        tensor.fill_(torch.finfo(tensor.dtype).max)
    for tensor in filter(torch.numel, tensors):
        assert not multi_tensor.any_nonfinite(tensors)
        place = tuple(draw.choice([0, size - 1, size // 2]) for size in tensor.shape)
        tensor[place] = bad
        assert multi_tensor.any_nonfinite(tensors)
        tensor[place] = 0


def test_a_tensor_subclass_trains_through_the_fallback():
    class Tagged(torch.Tensor):
        pass

    plain = torch.randn(5, requires_grad=True)
    tagged = plain.detach().clone().as_subclass(Tagged).requires_grad_()
    for weight in (plain, tagged):
        optimizer = STORM([weight], 0.1)
        for scale in (1, 2, torch.nan, 3):
            optimizer.zero_grad()
            optimizer.step(lambda w=weight, scale=scale: (scale * w.sin()).sum().backward())
        assert optimizer.skipped_steps == 1
    assert_equal(tagged.as_subclass(torch.Tensor), plain, 1e-6)


@pytest.mark.parametrize(
    ("spoiled", "message"),
    [
        ({"gradients": []}, "has 0 tensors"),
        ({"gradients": [torch.ones(4)]}, "wrong shape"),
        ({"gradients": [torch.ones(3, dtype=torch.float64)]}, "must have dtype"),
        ({"totals": [torch.ones(1).expand(3)]}, "expanded"),
        ({"weights": [torch.ones(3, dtype=torch.int32)]}, "must be float32"),
        ({"rates": []}, "one entry for each"),
    ],
)
def test_operands_are_checked_before_anything_is_written(spoiled, message):
    good = {name: [torch.ones(3)] for name in ("weights", "gradients", "totals")}
    with pytest.raises(RuntimeError, match=message):
        operators.inner_step_(**good | {"parked": [], "rates": [0.1]} | spoiled)
    assert_equal(good["weights"], [torch.ones(3)])
