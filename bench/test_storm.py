"""STORM's own work on 25 M weights in 160 tensors, with the user's passes left out.

"update" is `step()` after `previous()`: the finite check, the estimate and the weights. "whole
step" is `step(closure)` with a closure that only hands over a gradient, so it adds the visit to
the previous weights and a second gradient to check.
"""

import pytest
import torch
from torch import nn

from bench.timing import completed, peak_bandwidth, record, seconds
from metaopt.optim import STORM

TENSORS, SIZE = 160, 156_250
LR, GAMMA = 1e-3, 0.5


def foreach_update(weights, previous, estimates, gradients, old_gradients):
    # GradScaler's check, the fastest that torch has.
    found, one = weights[0].new_zeros(()), weights[0].new_ones(())
    torch._amp_foreach_non_finite_check_and_unscale_(gradients + old_gradients, found, one)
    if not found:
        if old_gradients:
            torch._foreach_sub_(estimates, old_gradients)
        torch._foreach_mul_(estimates, 1 - GAMMA)
        torch._foreach_add_(estimates, gradients)
        torch._foreach_copy_(previous, weights)
        torch._foreach_add_(weights, estimates, alpha=-LR)


def is_finite(gradients):
    return torch.stack([(gradient * 0).sum() for gradient in gradients]).sum() == 0


def pointwise_update(weights, previous, estimates, gradients, old_gradients):
    for index, (weight, estimate) in enumerate(zip(weights, estimates, strict=True)):
        drift = estimate - old_gradients[index] if old_gradients else estimate
        estimate.copy_(gradients[index] + (1 - GAMMA) * drift)
        previous[index].copy_(weight)
        weight.sub_(LR * estimate)


def compiled_update():
    torch.compiler.reset()
    check, update = (torch.compile(f, fullgraph=True) for f in (is_finite, pointwise_update))
    return lambda *lists: check(lists[3] + lists[4]) and update(*lists)


def accumulate(increments, gradients):
    """Stands in for backward. It is not timed, but leaves everyone the same caches."""
    for increment, gradient in zip(increments, gradients, strict=True):
        increment.add_(gradient)


def peer(update, weights, gradients, old_gradients):
    previous, estimates = ([t.clone() for t in source] for source in (weights, gradients))
    spare = [weight.clone() for weight in weights]

    def step():
        for destination, source in ((spare, weights), (weights, previous), (weights, spare)):
            torch._foreach_copy_(destination, source)
        update(weights, previous, estimates, gradients, old_gradients)

    if old_gradients:
        return step, None
    increments = spare

    def passes():
        accumulate([increment.zero_() for increment in increments], gradients)

    return lambda: update(weights, previous, estimates, increments, []), passes


def ours(weights, gradients, old_gradients):
    params = [nn.Parameter(weight) for weight in weights]
    optimizer = STORM(params, 0.0, GAMMA)

    def hand_over(values):
        for param, value in zip(params, values, strict=True):
            param.grad = value

    optimizer.step(lambda: hand_over(gradients))
    optimizer.param_groups[0]["lr"] = LR
    if old_gradients:

        def whole_step():
            passes = iter([old_gradients, gradients])
            optimizer.zero_grad()
            optimizer.step(lambda: hand_over(next(passes)))

        return whole_step, None

    increments = [torch.empty_like(gradient) for gradient in gradients]

    def passes():
        optimizer.zero_grad()
        with optimizer.previous():
            hand_over([increment.zero_() for increment in increments])
        accumulate(increments, gradients)

    return optimizer.step, passes


IMPLEMENTATIONS = {
    "_foreach": lambda *tensors: peer(foreach_update, *tensors),
    "compiled": lambda *tensors: peer(compiled_update(), *tensors),
    "metaopt STORM": ours,
}
# Passes over memory. The check reads each gradient; the update reads the gradients, the estimate
# and the weights, and writes three tensors; visiting the previous weights takes three copies.
PASSES = {"update": 1 + 6, "whole step": 2 + 7 + 6}


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
@pytest.mark.parametrize("scope", PASSES)
@pytest.mark.parametrize("turn", range(3))  # on a shared machine, bandwidth drifts over seconds
def test_storm(benchmark, turn, scope, name, device):
    floor = PASSES[scope] * TENSORS * SIZE * 4 / peak_bandwidth(device)
    weights, gradients, old_gradients = (
        [torch.randn(SIZE, device=device) for _ in range(count)]
        for count in (TENSORS, TENSORS, TENSORS if scope == "whole step" else 0)
    )
    drift = gradients[-1] - old_gradients[-1] if old_gradients else gradients[-1]
    expected = weights[-1] - LR * (gradients[-1] + (1 - GAMMA) * drift)
    step, prepare = IMPLEMENTATIONS[name](weights, gradients, old_gradients)

    first = seconds(completed(step, device), completed(prepare, device) if prepare else None)
    torch.testing.assert_close(weights[-1], expected)
    record(
        benchmark, f"STORM {scope}", name, step, device, first=first, floor=floor, prepare=prepare
    )
