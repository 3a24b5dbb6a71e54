"""The CCA layer's objective over all rows, written without the package, and test inputs."""

import torch
from scipy.optimize import minimize

from metaopt.nn.functional import cca_prox


def objective(p, q, x, y, rank, lam, ridge=1e-4):
    n = len(x)
    a, b = p - p.mean(0), q - q.mean(0)

    def whitener(view):
        covariance = view.T @ view / (n - 1) + ridge * torch.eye(view.shape[1], dtype=view.dtype)
        return torch.linalg.inv(torch.linalg.cholesky(covariance))

    correlations = torch.linalg.svdvals(whitener(a) @ a.T @ b @ whitener(b).T / (n - 1))
    return (
        lam / (2 * n) * ((p - x).square().sum() + (q - y).square().sum())
        - correlations[:rank].sum()
    )


def in_solver_units(p, q, x, y, normalize=True):
    p, q, x, y = (t.detach().cpu().double() for t in (p, q, x, y))
    sx, sy = ((float(v.var(0).mean().sqrt()) or 1.0) if normalize else 1.0 for v in (x, y))
    return p / sx, q / sy, x / sx, y / sy


def stationarity(p, q, x, y, rank, lam, normalize=True):
    """The gradient at (p, q), as the relative move that the proximal term would ask for."""
    p, q, x, y = in_solver_units(p, q, x, y, normalize)
    value = objective(p.requires_grad_(), q.requires_grad_(), x, y, rank, lam)
    pairs = zip(torch.autograd.grad(value, [p, q]), (p.detach(), q.detach()), strict=True)
    return max(float(g.norm() / (v - v.mean(0)).norm()) for g, v in pairs) * len(x) / lam


def scipy_minimum(x, y, rank, lam):
    """The objective at which L-BFGS-B, started from (x, y), can go no further."""

    def evaluate(flat):
        flat = torch.tensor(flat, requires_grad=True)
        p, q = flat.split([x.numel(), y.numel()])
        value = objective(p.view_as(x), q.view_as(y), x, y, rank, lam)
        return value.item(), torch.autograd.grad(value, flat)[0].numpy()

    start = torch.cat([x.flatten(), y.flatten()]).numpy()
    options = {"ftol": 1e-15, "gtol": 1e-10}
    return minimize(evaluate, start, jac=True, method="L-BFGS-B", options=options).fun


def related_views(rows, dim_x, dim_y, device="cpu", dtype=torch.float64):
    """Two noisy linear images of three shared factors."""
    shared = torch.randn(rows, 3, dtype=torch.float64)
    views = (
        shared @ torch.randn(3, dim, dtype=torch.float64) + torch.randn(rows, dim).double()
        for dim in (dim_x, dim_y)
    )
    return tuple(view.to(device, dtype) for view in views)


def gradients(x, y, **options):
    """Of a fixed linear function of the outputs, and that function's own."""
    x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
    outputs = cca_prox(x, y, **options)
    upstream = [(torch.arange(v.numel()) ** 2).double().sin().view_as(v).to(v) for v in (x, y)]
    grads = torch.autograd.grad(outputs, [x, y], upstream)
    return outputs, torch.cat(grads, -1), torch.cat(upstream, -1)
