"""The reduced CCA objective's Hessian and its preconditioner; see `csrc/core/cca_curvature.h`."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from metaopt.ops.cca_objective import Point
from metaopt.ops.precision import has_exact_float32

# Gaps between correlations that are smaller than this are rounding error.
MIN_GAP = 1e-14


class Curvature(ABC):
    """The second-order model at one point, for conjugate gradients to run on.

    The Hessian is `step -> mu step + step A + B dA[step^T B + B^T step]`. The preconditioner
    divides by `mu I + Pi (x) N N^T`, a positive model of it. What is stiff is a change in the
    difference of the top variates, `B N` with `N = [U; -V] sqrt(sigma)`. `Pi` leaves out the rows
    that a change of `U` and `V` would absorb.

    A subclass chooses the coordinates of residuals and directions. Its products are most of a wide
    solve's time, so they run in float32 where that is enough: at a loose tolerance, unless a small
    gap across the rank or a wide range of scales would magnify their rounding.
    """

    def __init__(self, point: Point) -> None:
        self.problem = problem = point.problem
        k, self.width = problem.rank, max(len(point.u), len(point.v))
        self.sigma = sigma = self._pad(point.sigma)
        top = sigma[:k, None]
        gaps = (top - sigma[k:]).clamp_min(MIN_GAP)
        size = float(point.b.square().sum(0).max().sqrt())
        spread = size * max(point.u.abs().max(), point.v.abs().max())
        is_in_range = size < 1e6 and 1e-6 < problem.mu < 1e6 and has_exact_float32(sigma)
        is_loose = problem.tolerance >= 1e-7 and spread < 300 and (gaps > 1e-3).all()
        self.dtype = torch.float32 if is_loose and is_in_range else torch.float64

        self.u, self.v, self.top, self.gaps = self._cast(point.u, point.v, top, gaps)
        (self.sums,) = self._cast((top + sigma).clamp_min(MIN_GAP))
        self.variates = torch.cat(self._cast(point.pu, point.qv), 1)
        self.tops = slice(k), slice(problem.split, problem.split + k)

    @abstractmethod
    def to_residual(self, gradient: Tensor) -> Tensor:
        """A new tensor that stands for a gradient in `B`."""

    @abstractmethod
    def to_step(self, direction: Tensor) -> Tensor:
        """The change of `B` that a direction stands for."""

    @abstractmethod
    def inner(self, residual: Tensor, direction: Tensor) -> float:
        """The inner product of what the two stand for."""

    @abstractmethod
    def hessian(self, direction: Tensor, damping: float) -> Tensor:
        """`(H + damping) direction`, as a residual."""

    @abstractmethod
    def precondition(self, residual: Tensor) -> Tensor:
        """A direction."""

    def _cast(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor.to(self.dtype) for tensor in tensors]

    def _pad(self, matrix: Tensor) -> Tensor:
        """The narrower view counts as padded with columns that correlate with nothing."""
        missing = self.width - matrix.shape[-1]
        return torch.nn.functional.pad(matrix, (0, missing)) if missing else matrix

    def _add_times_a(self, result: Tensor, moved: Tensor, tops: tuple[slice, slice]) -> Tensor:
        """In canonical coordinates, `A` is `[[sigma, -1], [-1, sigma]]` on each top pair."""
        for own, other in (tops, tops[::-1]):
            result[:, own].addcmul_(moved[:, own], self.top.T).sub_(moved[:, other])
        return result

    def _da(self, half: Tensor) -> Tensor:
        """All of `dA` in canonical coordinates, for `dC = half + half^T`."""
        dc = _plus_transpose(half)
        rows = torch.cat([dc[top] for top in self.tops])
        y = dc.zero_()
        for view, response in zip(
            self.problem.views(y), self._response(*self.problem.views(rows)), strict=True
        ):
            view[self.tops[0]], view[self.tops[1]] = response.chunk(2)
        return _plus_transpose(y)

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


def _plus_transpose(matrix: Tensor) -> Tensor:
    # A transposing copy works in blocks that fit the cache, and a strided sum does not.
    return matrix.T.clone(memory_format=torch.contiguous_format).add_(matrix)
