"""The forward solver of the general proximal layer."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Map = Callable[[Tensor], Tensor]

_ROUNDINGS = 64  # by which two evaluations of one step may differ


class Solution(NamedTuple):
    """A minimum `x`. A gradient step of size `step` takes it to `target`, and projecting that
    brings it back to within `slack`."""

    x: Tensor
    target: Tensor
    step: Tensor
    slack: Tensor


def _norm(x: Tensor) -> float:
    # In float32 the squares can overflow or vanish, and either would pass for convergence.
    return float(torch.linalg.vector_norm(x, dtype=torch.float64))


def _inner(a: Tensor, b: Tensor) -> float:
    return float((a * b).sum())


def descend(regularizer: Map, project: Map, z: Tensor, lam: float, max_iterations: int) -> Solution:
    """Minimise `(lam/2) |x - z|^2 + regularizer(x)` over the set that `project` maps to.

    Accelerated projected gradient with backtracking and adaptive restarts (O'Donoghue and Candes,
    2015), run to the precision of `z`.

    Momentum only slows a well-conditioned problem, and costs a second gradient a step. So the first
    steps are plain, and sized by the last curvature seen, for as long as each halves the move.
    """
    eps, tiny = torch.finfo(z.dtype).eps, torch.finfo(z.dtype).tiny

    def evaluate(x: Tensor) -> tuple[float, Tensor]:
        """The objective, or NaN outside its domain, and its gradient."""
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            penalty = regularizer(leaf)
            slope: Tensor | int = 0
            if penalty.requires_grad:
                (slope,) = torch.autograd.grad(penalty, leaf, materialize_grads=True)
        offset = x - z
        value = lam / 2 * _inner(offset, offset) + float(penalty.detach())
        gradient = torch.add(slope, offset, alpha=lam)
        return value if math.isfinite(value + float(gradient.sum())) else math.nan, gradient

    x = ahead = project(z)
    value, gradient = evaluate(x)
    if math.isnan(value):
        raise ValueError("the input, or the regularizer or its gradient there, is not finite")

    step, run, input_size = 1 / lam, 0, _norm(z)
    is_plain, last_length = True, math.inf
    for _ in range(max_iterations):
        target = ahead.sub(gradient, alpha=step)
        trial = project(target)
        move = trial - ahead
        length, size = _norm(move), _norm(trial)
        rounding = eps * (size + _norm(target) + 2 * step * lam * input_size)
        if length <= rounding:
            if step * lam < eps ** (2 / 3):  # The steps have become too short to prove anything.
                break
            target = trial.sub(evaluate(trial)[1], alpha=step)
            slack = 2 * _norm(project(target) - trial) + _ROUNDINGS * rounding + tiny
            return Solution(trial, target, *z.new_tensor([step, slack]))
        trial_value, trial_gradient = evaluate(trial)
        bend = step * _norm(trial_gradient - gradient) / length
        if length < 1e-2 * size:  # The values drown in rounding error: only the gradients can tell.
            ceiling = math.inf
        else:
            ceiling = value + (0 if is_plain else _inner(gradient, move) + length**2 / (2 * step))
        if not (bend <= (1.5 if is_plain else 1.01) and trial_value <= ceiling):
            step /= 2
            continue
        is_plain, last_length = is_plain and length < last_length / 2, length
        if is_plain:
            step = min(1 / lam, step / max(bend, 0.5))
        else:
            step = min(1 / lam, 1.1 * step) if bend < 0.1 else step
            run = 0 if _inner(move, trial - x) < 0 else run + 1
        if run > 1:
            ahead = trial.lerp(x, (1 - run) / (run + 2))
            value, gradient = evaluate(ahead)
            run = 0 if math.isnan(value) else run  # Momentum left the domain.
        if run <= 1:
            ahead, value, gradient = trial, trial_value, trial_gradient
        x = trial
    raise RuntimeError(
        "Prox did not converge. The regularizer must be smooth and deterministic; if it is, "
        f"raise lam ({lam}) or max_iterations ({max_iterations}), or use float64."
    )
