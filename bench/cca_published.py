"""The CCA layer as Li, Ma and Zhang compute it, and the inputs that the benchmarks share."""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import nn


def objective(flat, x, y, rank, lam, ridge=1e-4):
    """The objective over all rows, and its analytic gradient."""
    n = len(x)
    p, q = flat[: x.size].reshape(x.shape), flat[x.size :].reshape(y.shape)
    a, b = p - p.mean(0), q - q.mean(0)
    left, right = (
        np.linalg.inv(np.linalg.cholesky(view.T @ view / (n - 1) + ridge * np.eye(view.shape[1])))
        for view in (a, b)
    )
    u, sigma, vt = np.linalg.svd(left @ (a.T @ b / (n - 1)) @ right.T)
    u, v, sigma = left.T @ u[:, :rank], right.T @ vt[:rank].T, sigma[:rank]
    au, bv, dp, dq = a @ u, b @ v, p - x, q - y
    grad_p = lam / n * dp + (au * sigma - bv) @ (u.T / (n - 1))
    grad_q = lam / n * dq + (bv * sigma - au) @ (v.T / (n - 1))
    value = lam / (2 * n) * (np.vdot(dp, dp) + np.vdot(dq, dq)) - sigma.sum()
    return value, flatten(grad_p, grad_q)


def flatten(x, y):
    return np.concatenate([np.ravel(x), np.ravel(y)])


def solve(x, y, rank, lam, **options):
    arguments = x, y, rank, lam
    return minimize(objective, flatten(x, y), arguments, "L-BFGS-B", True, options=options)


def forward_and_backward(x, y, grad_p, grad_q, rank, lam):
    """One solve, and two more for a finite difference along the upstream gradient."""
    step = 1e-2 * x.std() / grad_p.std()
    ahead, behind = (solve(x + h * grad_p, y + h * grad_q, rank, lam).x for h in (step, -step))
    return solve(x, y, rank, lam).x, (ahead - behind) / (2 * step)


def make_views(kind, rows, width, seed=0):
    """Two views that share half their factors.

    "standard" views are well conditioned. "fresh" ones are the outputs of two untrained encoders,
    scaled to a mean variance of 1 as the layer does by default. "raw" ones are not scaled.
    "narrow" ones come from untrained encoders of only 8 inputs, and so are close to singular.
    """
    torch.manual_seed(seed)
    inputs = {"standard": width, "narrow": 8}.get(kind, max(64, 2 * width))
    shared = torch.randn(rows, inputs // 2)
    views = []
    for _ in range(2):
        view = shared @ torch.randn(inputs // 2, inputs) / (inputs // 2) ** 0.5
        view += torch.randn(rows, inputs)
        if kind != "standard":
            hidden = max(128, 2 * width)
            layers = [nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()]
            view = nn.Sequential(*layers, nn.Linear(hidden, width))(view).detach()
        views.append(view if kind == "raw" else view / view.var(0).mean().sqrt())
    return views
