"""The forward solver of the general proximal layer."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Map = Callable[[Tensor], Tensor]


def descend(
    regularizer: Map, project: Map, z: Tensor, lam: float, max_iterations: int
) -> tuple[Tensor, float]:
    """Minimise `(lam/2) |x - z|^2 + regularizer(x)` over the set that `project` maps to.

    Accelerated projected gradient with backtracking and adaptive restarts (O'Donoghue and Candes,
    2015), run to the precision of `z`. Returns the solution and a step size that is stable there.
    """
    eps = torch.finfo(z.dtype).eps

    def evaluate(x: Tensor) -> tuple[float, float, Tensor]:
        """The objective, its rounding error and its gradient."""
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            penalty = regularizer(leaf)
            slope = torch.autograd.grad(penalty, leaf)[0] if penalty.requires_grad else 0
        distance, value = lam / 2 * float((x - z).square().sum()), float(penalty.detach())
        noise = 1e3 * eps * (distance + abs(value) + lam * float(x.square().sum()))
        return distance + value, noise, lam * (x - z) + slope

    x = ahead = project(z)
    value, noise, gradient = evaluate(x)
    if not math.isfinite(value + float(gradient.sum())):
        raise ValueError("the input, or the regularizer or its gradient there, is not finite")

    step, run, size = 1 / lam, 0, float(z.norm())
    for _ in range(max_iterations):
        trial = project(ahead - step * gradient)
        move = trial - ahead
        length = float(move.norm())
        if length <= 2 * eps * (float(trial.norm()) + step * lam * size):
            if step * lam < eps ** (2 / 3):  # The steps have become too short to prove anything.
                break
            return trial, step
        trial_value, _, trial_gradient = evaluate(trial)
        bound = value + float((gradient * move).sum()) + length**2 / (2 * step)
        # Near the solution the values drown in rounding error, and only gradients can tell.
        bend = step * float((trial_gradient - gradient).norm()) / length
        if not (bend <= 1.01 and trial_value <= bound + noise):
            step /= 2
            continue
        if bend < 0.1:
            step = min(1 / lam, 1.1 * step)
        run = 0 if float((move * (trial - x)).sum()) < 0 else run + 1
        x, ahead = trial, trial + (trial - x) * (max(run - 1, 0) / (run + 2))
        value, noise, gradient = evaluate(ahead)
        if not math.isfinite(value + float(gradient.sum())):  # Momentum left the domain.
            ahead, run = x, 0
            value, noise, gradient = evaluate(x)
    raise RuntimeError(
        "Prox did not converge. The regularizer must be smooth and deterministic; if it is, "
        f"raise lam ({lam}) or max_iterations ({max_iterations}), or use float64."
    )
