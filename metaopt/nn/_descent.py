"""The forward solver of the general proximal layer."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Map = Callable[[Tensor], Tensor]


def _norm(x: Tensor) -> float:
    # In float32 the squares can overflow or vanish, and either would pass for convergence.
    return float(torch.linalg.vector_norm(x, dtype=torch.float64))


def descend(
    regularizer: Map, project: Map, z: Tensor, lam: float, max_iterations: int
) -> tuple[Tensor, float]:
    """Minimise `(lam/2) |x - z|^2 + regularizer(x)` over the set that `project` maps to.

    Accelerated projected gradient with backtracking and adaptive restarts (O'Donoghue and Candes,
    2015), run to the precision of `z`. Returns the solution and a step size that is stable there.
    """
    eps = torch.finfo(z.dtype).eps

    def evaluate(x: Tensor) -> tuple[float, Tensor]:
        """The objective, or NaN outside its domain, and its gradient."""
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            penalty = regularizer(leaf)
            slope = torch.autograd.grad(penalty, leaf)[0] if penalty.requires_grad else 0
        value = lam / 2 * float((x - z).square().sum()) + float(penalty.detach())
        gradient = lam * (x - z) + slope
        return value if math.isfinite(value + float(gradient.sum())) else math.nan, gradient

    x = ahead = project(z)
    value, gradient = evaluate(x)
    if math.isnan(value):
        raise ValueError("the input, or the regularizer or its gradient there, is not finite")

    step, run, input_size = 1 / lam, 0, _norm(z)
    for _ in range(max_iterations):
        target = ahead - step * gradient
        trial = project(target)
        move = trial - ahead
        length, size = _norm(move), _norm(trial)
        if length <= eps * (size + _norm(target) + 2 * step * lam * input_size):
            if step * lam < eps ** (2 / 3):  # The steps have become too short to prove anything.
                break
            return trial, step
        trial_value, trial_gradient = evaluate(trial)
        bend = step * _norm(trial_gradient - gradient) / length
        # Over a short move the values drown in rounding error, and only the gradients can tell.
        slack = math.inf if length < 1e-2 * size else length**2 / (2 * step)
        if not (bend <= 1.01 and trial_value <= value + float((gradient * move).sum()) + slack):
            step /= 2
            continue
        if bend < 0.1:
            step = min(1 / lam, 1.1 * step)
        run = 0 if float((move * (trial - x)).sum()) < 0 else run + 1
        x, ahead = trial, trial + (trial - x) * (max(run - 1, 0) / (run + 2))
        value, gradient = evaluate(ahead)
        if math.isnan(value):  # Momentum left the domain.
            ahead, run, value, gradient = x, 0, trial_value, trial_gradient
    raise RuntimeError(
        "Prox did not converge. The regularizer must be smooth and deterministic; if it is, "
        f"raise lam ({lam}) or max_iterations ({max_iterations}), or use float64."
    )
