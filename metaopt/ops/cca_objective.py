"""The reduced CCA objective and its gradient, on torch's linear algebra.

`csrc/core/cca_objective.h` is the same for views that are narrow enough for one kernel.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

# `eigh` of the whitened cross-covariance's square pays from this width on. Its singular vectors are
# off by float64's rounding over the least squared correlation.
EIGH_WIDTH = 64
LEAST_SQUARE = 1e-7


@dataclass(frozen=True)
class Problem:
    """Minimise `(mu/2) |B - root|^2 - corr_rank(B^T B)`, whose views part at column `split`."""

    root: Tensor
    split: int
    rank: int
    mu: float
    ridge: float
    tolerance: float

    def views(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        return matrix[:, : self.split], matrix[:, self.split :]


def cholesky(covariance: Tensor, ridge: float, check: bool = True) -> Tensor:
    """The lower factor of `covariance + ridge I`. The check for a failure waits for the device."""
    eye = torch.eye(covariance.shape[-1], dtype=covariance.dtype, device=covariance.device)
    factor: Tensor = torch.linalg.cholesky_ex(covariance + ridge * eye, check_errors=check).L
    return factor


def whiten(xx: Tensor, yy: Tensor, xy: Tensor, ridge: float) -> tuple[Tensor, Tensor, Tensor]:
    """The cross-covariance of the whitened views, and the two factors that whiten them."""
    solve = torch.linalg.solve_triangular
    left, right = cholesky(xx, ridge), cholesky(yy, ridge)
    return solve(right.mT, solve(left, xy, upper=False), upper=True, left=False), left, right


def _svd(whitened: Tensor, problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """By the faster `eigh` where the tolerance can spare the digits that squaring loses.

    Only at full rank is it worth trying: there the descent pushes every correlation off zero.
    """
    if problem.tolerance >= 1e-7 and problem.rank == max(whitened.shape) >= EIGH_WIDTH:
        squares, u = torch.linalg.eigh(whitened @ whitened.T)
        if squares[0] > LEAST_SQUARE:
            u, sigma = u.flip(1), squares.flip(0).sqrt()
            return u, sigma, u.T @ whitened / sigma[:, None]
    u, sigma, vt = torch.linalg.svd(whitened)
    return u, sigma, vt


def canonical_directions(problem: Problem, p: Tensor, q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Full bases `U`, `V` that whiten the views and make `U^T P^T Q V` diagonal."""
    solve = torch.linalg.solve_triangular
    whitened, left, right = whiten(p.T @ p, q.T @ q, p.T @ q, problem.ridge)
    u, sigma, vt = _svd(whitened, problem)
    return solve(left.T, u, upper=True), sigma, solve(right.T, vt.T, upper=True)


def inner(a: Tensor, b: Tensor) -> float:
    return float(a.flatten() @ b.flatten())


class Point:
    """The objective around `b`: its value, its gradient and the canonical directions."""

    def __init__(self, problem: Problem, b: Tensor) -> None:
        self.problem, self.b = problem, b
        p, q = problem.views(b)
        self.u, sigma, self.v = canonical_directions(problem, p, q)
        self.pu, self.qv = p @ self.u, q @ self.v
        self.sigma = sigma

        k, moved = problem.rank, b - problem.root
        self.value = problem.mu / 2 * inner(moved, moved) - float(sigma[:k].sum())
        self.gradient = problem.mu * moved + self._times_a(self.pu[:, :k], self.qv[:, :k])
        ratios = self.gradient.square().sum(0) / (b.square().sum(0) + problem.ridge)
        self.residual = float(ratios.mean().sqrt()) / problem.mu

    def top_variates(self, matrix: Tensor) -> Tensor:
        """`[X U, Y V]` for the top directions."""
        (x, y), k = self.problem.views(matrix), self.problem.rank
        return torch.cat([x @ self.u[:, :k], y @ self.v[:, :k]], 1)

    def _times_a(self, xu: Tensor, yv: Tensor) -> Tensor:
        """`[X Y] A`, given `X U` and `Y V` for the top directions."""
        k = self.problem.rank
        sigma, u, v = self.sigma[:k], self.u[:, :k], self.v[:, :k]
        return torch.cat([(xu * sigma - yv) @ u.T, (yv * sigma - xu) @ v.T], 1)

    def a(self) -> Tensor:
        """`A`: twice the gradient of `-corr` in the covariance."""
        u, v = self.u[:, : self.problem.rank], self.v[:, : self.problem.rank]
        return self._times_a(
            torch.cat([u, torch.zeros_like(v)]), torch.cat([torch.zeros_like(u), v])
        )
