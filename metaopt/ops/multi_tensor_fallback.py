"""The multi-tensor operators on torch operations, for devices and subclasses without kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor


@torch.no_grad()
def any_nonfinite(tensors: list[Tensor]) -> Tensor:
    return torch.stack([tensor.isfinite().all() for tensor in tensors]).all().logical_not().int()


@torch.no_grad()
def discount_(gradients: list[Tensor], steps: list[Tensor], factor: float) -> None:
    for gradient, step in zip(gradients, steps, strict=True):
        gradient.mul_(factor).mul_(step != 0)


@torch.no_grad()
def swap_(firsts: list[Tensor], seconds: list[Tensor], is_swapped: Tensor) -> None:
    for first, second in zip(firsts, seconds, strict=True):
        held = first.clone()
        first.copy_(second)
        second.copy_(held)
    is_swapped.logical_not_()


@torch.no_grad()
def inner_step_(
    weights: list[Tensor],
    gradients: list[Tensor],
    totals: list[Tensor],
    parked: Sequence[Tensor],
    rates: list[float],
) -> None:
    for index, (weight, gradient) in enumerate(zip(weights, gradients, strict=True)):
        totals[index].add_(gradient)
        stepped = weight.sub(gradient, alpha=rates[index])
        if parked:
            weight.copy_(parked[index])
        (parked[index] if parked else weight).copy_(stepped)


@torch.no_grad()
def outer_step_(
    weights: list[Tensor],
    gradients: list[Tensor],
    previous_gradients: list[Tensor],
    estimates: list[Tensor],
    anchors: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    steps: list[Tensor],
    lookahead_gammas: list[Tensor],
    skip: Tensor,
    device_lr: Tensor | None,
    lr: float,
    gamma: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    eps: float,
    maximize: bool,
) -> None:
    if skip:
        return
    rate = lr if device_lr is None else float(device_lr)
    for index, (weight, estimate) in enumerate(zip(weights, estimates, strict=True)):
        step = int(steps[index].add_(1))
        gradient, iterate = gradients[index], weight.to(estimate.dtype)
        if step == 1:
            estimate.copy_(gradient)
        elif lookahead_gammas:
            estimate.lerp_(gradient.to(estimate.dtype), float(lookahead_gammas[index]))
        else:
            if previous_gradients:
                estimate.sub_(previous_gradients[index])
            estimate.mul_(1 - gamma).add_(gradient)

        direction = estimate
        if exp_avgs:
            mean = exp_avgs[index].lerp_(estimate, 1 - beta1)
            square = exp_avg_sqs[index].lerp_(estimate.square(), 1 - beta2)
            direction = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)

        if lookahead_gammas:
            iterate = iterate - anchors[index]
        change = (rate if maximize else -rate) * direction - rate * weight_decay * iterate
        if lookahead_gammas:
            change = change + anchors[index].copy_((1 - gamma) / gamma * change)
            lookahead_gammas[index].fill_(gamma)
        else:
            anchors[index].copy_(weight)
        weight.copy_(iterate + change)
