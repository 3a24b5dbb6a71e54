"""The reduced CCA objective's Hessian and its preconditioner; see `csrc/core/cca_curvature.h`."""

import torch
from torch import Tensor

from metaopt.ops.cca_objective import Point, cholesky

# Gaps between correlations that are smaller than this are rounding error.
MIN_GAP = 1e-14


class Curvature:
    """The second-order model at one point.

    Its products are most of a wide solve's time, so they run in float32 where that is enough: at a
    loose tolerance, unless a small gap across the rank or a wide range of scales would magnify
    their rounding.
    """

    def __init__(self, point: Point) -> None:
        self.problem = problem = point.problem
        k, self.width = problem.rank, max(len(point.u), len(point.v))
        sigma = self._pad(point.sigma)
        top = sigma[:k, None]
        gaps = (top - sigma[k:]).clamp_min(MIN_GAP)
        scales = point.b.norm(dim=0).max() * max(point.u.abs().max(), point.v.abs().max())
        is_loose = problem.tolerance >= 1e-7 and scales < 300 and (gaps > 1e-3).all()
        self.dtype = torch.float32 if is_loose else torch.float64

        self.u, self.v, self.top, self.gaps = self._cast(point.u, point.v, top, gaps)
        self.sums, self.variates = self._cast(
            (top + sigma).clamp_min(MIN_GAP), torch.cat([point.pu, point.qv], 1)
        )
        index = torch.arange(k, device=sigma.device)
        self.top_columns = torch.cat([index, index + problem.split])
        self.absorbed, self.stiff, self.woodbury = self._cast(*self._stiffness(point, sigma))

    def _cast(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor.to(self.dtype) for tensor in tensors]

    def _pad(self, matrix: Tensor) -> Tensor:
        """The narrower view counts as padded with columns that correlate with nothing."""
        missing = self.width - matrix.shape[-1]
        return torch.nn.functional.pad(matrix, (0, missing)) if missing else matrix

    def hessian(self, step: Tensor) -> Tensor:
        """`mu step + step A + B dA[step^T B + B^T step]`."""
        is_low_rank = 2 * self.problem.rank < self.width
        multiply = self._through_top_pairs if is_low_rank else self._through_all_pairs
        views = multiply(*self.problem.views(step.to(self.dtype)))
        return torch.cat(views, 1).double().add_(step, alpha=self.problem.mu)

    def _through_all_pairs(self, dp: Tensor, dq: Tensor) -> tuple[Tensor, Tensor]:
        top, moved = self.top_columns, torch.cat([dp @ self.u, dq @ self.v], 1)
        half = self.variates.T @ moved
        y = torch.zeros_like(half)
        y[top] = torch.cat(self._response(*self.problem.views((half + half.T)[top])), 1)
        result = (self.variates @ (y + y.T)).index_add_(1, top, self._times_a(moved[:, top]))
        on_x, on_y = self.problem.views(result)
        return on_x @ self.u.T, on_y @ self.v.T

    def _through_top_pairs(self, dp: Tensor, dq: Tensor) -> tuple[Tensor, Tensor]:
        """The same, with the rank as one dimension of every product."""
        k, u, v, (pu, qv) = self.problem.rank, self.u, self.v, self.problem.views(self.variates)
        top = self.variates[:, self.top_columns]
        moved = torch.cat([dp @ u[:, :k], dq @ v[:, :k]], 1)
        on_x, on_y = self._response(top.T @ dp @ u + moved.T @ pu, top.T @ dq @ v + moved.T @ qv)
        along = pu @ on_x.T + qv @ on_y.T + self._times_a(moved)
        return (
            torch.addmm(top @ (on_x @ u.T), along[:, :k], u[:, :k].T),
            torch.addmm(top @ (on_y @ v.T), along[:, k:], v[:, :k].T),
        )

    def _times_a(self, moved: Tensor) -> Tensor:
        """In canonical coordinates, `A` is `[[sigma, -1], [-1, sigma]]` on each top pair."""
        return moved * self.top.T.repeat(1, 2) - moved.roll(self.problem.rank, 1)

    def _response(self, on_x: Tensor, on_y: Tensor) -> tuple[Tensor, Tensor]:
        """The top rows of `Y`, where `dA = Y + Y^T`, from those of `dC`; each view's columns.

        This is second-order perturbation theory for the eigenvalues `+-sigma`, in canonical
        coordinates. Two top pairs never divide by their gap, so ties among them are harmless.
        """
        k, top = self.problem.rank, self.top
        (xx, yx), (xy, yy) = self._pad(on_x).chunk(2), self._pad(on_y).chunk(2)
        within, across = (xx + yy) / 4, (xy + yx) / 4
        outside = 2 * (across[:, k:] - top * within[:, k:]) / self.gaps
        inside = self.sums[:, :k] * within[:, :k] - across[:, :k]
        plus_across = torch.cat([-within[:, :k], outside], 1)
        plus_within = torch.cat([inside, -top * outside], 1)
        minus_across = (yx - xy - top * (xx - yy)) / (2 * self.sums)
        minus_within = -top * minus_across
        return (
            torch.cat([-plus_within - minus_within, -minus_across - plus_across])[:, : len(self.u)],
            torch.cat([minus_across - plus_across, minus_within - plus_within])[:, : len(self.v)],
        )

    def _stiffness(self, point: Point, sigma: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        k, pu, qv = self.problem.rank, self._pad(point.pu), self._pad(point.qv)
        sums = (pu + qv) * (2 + 2 * sigma).rsqrt()
        differences = (pu - qv)[:, k:] * (2 - 2 * sigma[k:]).clamp_min(MIN_GAP).rsqrt()
        absorbed = torch.cat([sums, differences], 1).to(self.dtype)
        n = torch.cat([point.u[:, :k], -point.v[:, :k]]) * sigma[:k].sqrt()
        return (
            absorbed @ absorbed.T,
            n,
            torch.cholesky_solve(n.T, cholesky(n.T @ n, self.problem.mu)),
        )

    def precondition(self, gradient: Tensor) -> Tensor:
        """Divide by `mu I + Pi (x) N N^T`, a positive model of the Hessian.

        What is stiff is a change in the difference of the top variates, `B N` with
        `N = [U; -V] sqrt(sigma)`. `Pi` leaves out the rows that a change of `U` and `V`
        would absorb.
        """
        stiff = gradient.to(self.dtype) @ self.stiff
        relief = torch.addmm(stiff, self.absorbed, stiff, alpha=-1) @ self.woodbury
        return (gradient - relief).div_(self.problem.mu)
