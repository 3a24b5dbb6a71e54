"""The reduced CCA objective and its derivatives, on torch's linear algebra.

``csrc/core/cca_objective.h`` is the same for views that are narrow enough for one kernel.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

# Gaps between correlations that are smaller than this are rounding error.
MIN_GAP = 1e-14


@dataclass(frozen=True)
class Problem:
    """Minimise ``(mu/2) |B - root|^2 - corr_rank(B^T B)``, whose views part at column ``split``."""

    root: Tensor
    split: int
    rank: int
    mu: float
    ridge: float

    def views(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        return matrix[:, : self.split], matrix[:, self.split :]


def cholesky(covariance: Tensor, ridge: float) -> Tensor:
    """The lower factor of ``covariance + ridge I``."""
    eye = torch.eye(covariance.shape[-1], dtype=covariance.dtype, device=covariance.device)
    factor: Tensor = torch.linalg.cholesky(covariance + ridge * eye)
    return factor


def whiten(xx: Tensor, yy: Tensor, xy: Tensor, ridge: float) -> tuple[Tensor, Tensor, Tensor]:
    """The cross-covariance of the whitened views, and the two factors that whiten them."""
    solve = torch.linalg.solve_triangular
    left, right = cholesky(xx, ridge), cholesky(yy, ridge)
    return solve(right.mT, solve(left, xy, upper=False), upper=True, left=False), left, right


def canonical_directions(p: Tensor, q: Tensor, ridge: float) -> tuple[Tensor, Tensor, Tensor]:
    """Full bases ``U``, ``V`` that whiten the views and make ``U^T P^T Q V`` diagonal."""
    solve = torch.linalg.solve_triangular
    whitened, left, right = whiten(p.T @ p, q.T @ q, p.T @ q, ridge)
    u, sigma, vt = torch.linalg.svd(whitened)
    return solve(left.T, u, upper=True), sigma, solve(right.T, vt.T, upper=True)


def inner(a: Tensor, b: Tensor) -> float:
    return float(a.flatten() @ b.flatten())


class Point:
    """The objective around ``b``: value, gradient, Hessian and preconditioner."""

    def __init__(self, problem: Problem, b: Tensor) -> None:
        self.problem, self.b = problem, b
        p, q = problem.views(b)
        self.u, sigma, self.v = canonical_directions(p, q, problem.ridge)
        self.pu, self.qv = p @ self.u, q @ self.v
        # The narrower view counts as padded with columns that correlate with nothing.
        self.width = max(p.shape[1], q.shape[1])
        self.sigma = self._pad(sigma)

        k, moved = problem.rank, b - problem.root
        self.value = problem.mu / 2 * inner(moved, moved) - float(sigma[:k].sum())
        self.gradient = problem.mu * moved + self._times_a(self.pu[:, :k], self.qv[:, :k])
        ratios = self.gradient.square().sum(0) / (b.square().sum(0) + problem.ridge)
        self.residual = float(ratios.mean().sqrt()) / problem.mu

    def _pad(self, matrix: Tensor) -> Tensor:
        missing = self.width - matrix.shape[-1]
        return torch.nn.functional.pad(matrix, (0, missing)) if missing else matrix

    def top_variates(self, matrix: Tensor) -> Tensor:
        """``[X U, Y V]`` for the top directions."""
        (x, y), k = self.problem.views(matrix), self.problem.rank
        return torch.cat([x @ self.u[:, :k], y @ self.v[:, :k]], 1)

    def _times_a(self, xu: Tensor, yv: Tensor) -> Tensor:
        """``[X Y] A``, given ``X U`` and ``Y V`` for the top directions."""
        k = self.problem.rank
        sigma, u, v = self.sigma[:k], self.u[:, :k], self.v[:, :k]
        return torch.cat([(xu * sigma - yv) @ u.T, (yv * sigma - xu) @ v.T], 1)

    def a(self) -> Tensor:
        """``A``: twice the gradient of ``-corr`` in the covariance."""
        u, v = self.u[:, : self.problem.rank], self.v[:, : self.problem.rank]
        return self._times_a(
            torch.cat([u, torch.zeros_like(v)]), torch.cat([torch.zeros_like(u), v])
        )

    @cached_property
    def _gaps(self) -> tuple[Tensor, Tensor, Tensor]:
        top = self.sigma[: self.problem.rank, None]
        return top, (top + self.sigma).clamp_min(MIN_GAP), (top - self.sigma).clamp_min(MIN_GAP)

    def _response(self, xx: Tensor, yy: Tensor, xy: Tensor, yx: Tensor) -> tuple[Tensor, ...]:
        """``Y`` with ``dA = Y + Y^T``, from the top rows of ``dC``; all in canonical coordinates.

        This is second-order perturbation theory for the eigenvalues ``+-sigma``. Two top pairs
        never divide by their gap, so ties among them are harmless.
        """
        k, (top, sums, differences) = self.problem.rank, self._gaps
        xx, yy, xy, yx = map(self._pad, (xx, yy, xy, yx))
        within, across = (xx + yy) / 4, (xy + yx) / 4
        plus_across = 2 * (across - top * within) / differences
        plus_within = -top * plus_across
        plus_across[:, :k] = -within[:, :k]
        plus_within[:, :k] = sums[:, :k] * within[:, :k] - across[:, :k]
        minus_across = (yx - xy - top * (xx - yy)) / (2 * sums)
        minus_within = -top * minus_across
        dx, dy = len(self.u), len(self.v)
        return (
            (-plus_within - minus_within)[:, :dx],
            (minus_within - plus_within)[:, :dy],
            (minus_across - plus_across)[:, :dy],
            (-minus_across - plus_across)[:, :dx],
        )

    def hessian(self, step: Tensor) -> Tensor:
        """``mu step + step A + B dA[step^T B + B^T step]``, in O(rank) matrix-vector products."""
        k, u, v = self.problem.rank, self.u, self.v
        dp, dq = self.problem.views(step)
        top = torch.cat([self.pu[:, :k], self.qv[:, :k]], 1)
        d_top = self.top_variates(step)
        on_x = top.T @ dp @ u + d_top.T @ self.pu
        on_y = top.T @ dq @ v + d_top.T @ self.qv
        xx, yy, xy, yx = self._response(on_x[:k], on_y[k:], on_y[:k], on_x[k:])
        on_x, on_y = torch.cat([xx, yx]), torch.cat([xy, yy])

        along = self.pu @ on_x.T + self.qv @ on_y.T
        along += d_top * self.sigma[:k].repeat(2) - d_top.roll(k, 1)
        result_x = torch.addmm(top @ (on_x @ u.T), along[:, :k], u[:, :k].T)
        result_y = torch.addmm(top @ (on_y @ v.T), along[:, k:], v[:, :k].T)
        return torch.cat([result_x, result_y], 1).add_(step, alpha=self.problem.mu)

    @cached_property
    def _stiff(self) -> tuple[Tensor, Tensor, Tensor]:
        k, sigma = self.problem.rank, self.sigma
        pu, qv = self._pad(self.pu), self._pad(self.qv)
        sums = (pu + qv) * (2 + 2 * sigma).rsqrt()
        differences = (pu - qv)[:, k:] * (2 - 2 * sigma[k:]).clamp_min(MIN_GAP).rsqrt()
        absorbed = torch.cat([sums, differences], 1)
        n = torch.cat([self.u[:, :k], -self.v[:, :k]]) * sigma[:k].sqrt()
        woodbury = torch.cholesky_solve(n.T, cholesky(n.T @ n, self.problem.mu))
        return absorbed @ absorbed.T, n, woodbury

    def precondition(self, gradient: Tensor) -> Tensor:
        """Divide by ``mu I + Pi (x) N N^T``, a positive model of the Hessian.

        What is stiff is a change in the difference of the top variates, ``B N`` with
        ``N = [U; -V] sqrt(sigma)``. ``Pi`` leaves out the rows that a change of ``U`` and ``V``
        would absorb.
        """
        absorbed, n, woodbury = self._stiff
        stiff = gradient @ n
        return torch.addmm(gradient, absorbed @ stiff - stiff, woodbury).div_(self.problem.mu)
