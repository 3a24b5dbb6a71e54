"""Element-wise updates over lists of tensors, each in one launch.

Tensors may differ in dtype and layout, but share a device. Totals, estimates and moments have the
compute dtype of their weights. Tensors that have no kernels go to `multi_tensor_fallback`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from metaopt.ops import multi_tensor_fallback as fallback
from metaopt.ops.library import has_kernels, without_autograd

_any_nonfinite = without_autograd("any_nonfinite")
_discount = without_autograd("discount_")
_swap = without_autograd("swap_")
_inner_step = without_autograd("inner_step_")
_outer_step = without_autograd("outer_step_")


@torch.library.register_fake("metaopt::any_nonfinite")
def _(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0].new_empty((), dtype=torch.int32)


def any_nonfinite(tensors: list[Tensor]) -> Tensor:
    """An int32 flag on the tensors' device: 1 if any value is infinite or NaN."""
    flag: Tensor = (_any_nonfinite if has_kernels(tensors) else fallback.any_nonfinite)(tensors)
    return flag


def discount_(gradients: list[Tensor], steps: list[Tensor], factor: float) -> None:
    """Multiplies each gradient by `factor`, or by zero if its count of steps is zero."""
    (_discount if has_kernels(gradients) else fallback.discount_)(gradients, steps, factor)
    increment_version(gradients)


def swap_(firsts: list[Tensor], seconds: list[Tensor], is_swapped: Tensor) -> None:
    """Exchanges the values, and flips the CPU flag `is_swapped`. No interrupt falls in between."""
    (_swap if has_kernels(firsts) else fallback.swap_)(firsts, seconds, is_swapped)
    increment_version(firsts)


def inner_step_(
    weights: list[Tensor],
    gradients: list[Tensor],
    totals: list[Tensor],
    rates: list[float],
    parked: Sequence[Tensor] = (),
) -> None:
    """`weight -= rate * gradient` and `total += gradient`; then swaps `weights` with `parked`."""
    step = _inner_step if has_kernels(weights) else fallback.inner_step_
    step(weights, gradients, totals, parked, rates)
    increment_version(weights)


class OuterOperands(NamedTuple):
    """One entry for each weight in each list, except that an unused list is empty."""

    weights: list[Tensor]
    gradients: list[Tensor]
    previous_gradients: list[Tensor]
    """Empty if `gradients` already has them discounted, and in the one-gradient form."""
    estimates: list[Tensor]
    anchors: list[Tensor]
    """The previous weights; in the one-gradient form, how far the weights look ahead."""
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    steps: list[Tensor]
    lookahead_gammas: list[Tensor]
    """The gamma that made each lookahead. It selects the one-gradient form."""


def outer_step_(
    operands: OuterOperands,
    skip: Tensor,
    *,
    lr: float | Tensor,
    gamma: float,
    weight_decay: float,
    betas: tuple[float, float],
    eps: float,
    maximize: bool,
) -> None:
    """Updates STORM's estimates and steps the weights along them, unless `skip` is set."""
    step = _outer_step if has_kernels(operands.weights) else fallback.outer_step_
    device_lr = None
    if isinstance(lr, Tensor) and not lr.is_cpu:
        device_lr, lr = lr.detach().to(skip.device, torch.float64).reshape(()), 0.0
    step(*operands, skip, device_lr, float(lr), gamma, weight_decay, *betas, eps, maximize)
    increment_version(operands.weights)
