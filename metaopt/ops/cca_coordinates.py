"""Two sets of coordinates for the CCA objective's curvature, which give the same steps."""

import torch
from torch import Tensor

from metaopt.ops.cca_curvature import MIN_GAP, Curvature
from metaopt.ops.cca_objective import Point, cholesky, inner
from metaopt.ops.precision import product

# From this width on, the products that `InVariates` saves outweigh its setup.
VARIATES_WIDTH = 112
# Variates serve as a basis only while their covariance's inverse, which magnifies rounding, is
# smaller than this.
MAX_INVERSE = 1e4


def curvature(point: Point) -> Curvature:
    """The model at `point`, in the coordinates that are cheapest there."""
    rows, columns = point.b.shape
    width = max(len(point.u), len(point.v))
    if rows == columns and VARIATES_WIDTH <= width <= 2 * point.problem.rank:
        try:
            return InVariates(point)
        except _NoBasisError:
            pass
    return InRows(point)


class InRows(Curvature):
    """Residuals and directions are matrices like `B`."""

    def __init__(self, point: Point) -> None:
        super().__init__(point)
        k, sigma, pu, qv = self.problem.rank, self.sigma, self._pad(point.pu), self._pad(point.qv)
        sums = (pu + qv) * (2 + 2 * sigma).rsqrt()
        differences = (pu - qv)[:, k:] * (2 - 2 * sigma[k:]).clamp_min(MIN_GAP).rsqrt()
        absorbed = torch.cat(self._cast(sums, differences), 1)
        self.absorbed = product(absorbed, absorbed.T)
        n = torch.cat([point.u[:, :k], -point.v[:, :k]]) * sigma[:k].sqrt()
        woodbury = torch.cholesky_solve(n.T, cholesky(n.T @ n, self.problem.mu))
        self.stiff, self.woodbury = self._cast(n, woodbury)

    def to_residual(self, gradient: Tensor) -> Tensor:
        return gradient.to(self.dtype, copy=True)

    def to_step(self, direction: Tensor) -> Tensor:
        return direction.double()

    def inner(self, residual: Tensor, direction: Tensor) -> float:
        return inner(residual, direction)

    def hessian(self, direction: Tensor, damping: float) -> Tensor:
        is_low_rank = 2 * self.problem.rank < self.width
        multiply = self._through_top_pairs if is_low_rank else self._through_all_pairs
        views = multiply(*self.problem.views(direction))
        return torch.cat(views, 1).add_(direction, alpha=self.problem.mu + damping)

    def _through_all_pairs(self, dp: Tensor, dq: Tensor) -> tuple[Tensor, Tensor]:
        moved = torch.cat([product(dp, self.u), product(dq, self.v)], 1)
        result = product(self.variates, self._da(product(self.variates.T, moved)))
        on_x, on_y = self.problem.views(self._add_times_a(result, moved, self.tops))
        return product(on_x, self.u.T), product(on_y, self.v.T)

    def _through_top_pairs(self, dp: Tensor, dq: Tensor) -> tuple[Tensor, Tensor]:
        """The same, with the rank as one dimension of every product."""
        k, u, v = self.problem.rank, self.u, self.v
        top = torch.cat([self.variates[:, columns] for columns in self.tops], 1)
        moved = torch.cat([dp @ u[:, :k], dq @ v[:, :k]], 1)
        from_x, from_y = self.problem.views(product(moved.T, self.variates))
        on_x, on_y = self._response(
            product(product(top.T, dp), u) + from_x, product(product(top.T, dq), v) + from_y
        )
        along = product(self.variates, torch.cat([on_x, on_y], 1).T)
        self._add_times_a(along, moved, (slice(k), slice(k, None)))
        return (
            product(top, product(on_x, u.T)).addmm_(along[:, :k], u[:, :k].T),
            product(top, product(on_y, v.T)).addmm_(along[:, k:], v[:, :k].T),
        )

    def precondition(self, residual: Tensor) -> Tensor:
        stiff = product(residual, self.stiff)
        relief = product(product(self.absorbed, stiff).sub_(stiff), self.woodbury)
        return relief.add_(residual).div_(self.problem.mu)


class _NoBasisError(Exception):
    """The variates are too close to dependent."""


def _bounded_inverse(matrix: Tensor) -> Tensor:
    """`(matrix + I)^-1`, for a block of the variates' covariance."""
    matrix.diagonal().add_(1)
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if failed or not (inverse := torch.cholesky_inverse(factor)).norm() < MAX_INVERSE:
        raise _NoBasisError
    return inverse


class InVariates(Curvature):
    """Coordinates in the variates `T = B W`, where `W = diag(U, V)`.

    A residual `R` stands for `T R W^T`. A direction stands for `T S W^-1`, and is the stack of
    `S E^-1`, `S` and `T^T T S`, where `E = W^T W`. As `T^T T` is `[[I, sigma], [sigma, I]]` less
    `ridge E`, the only dense factor is the block-diagonal `E`. The Hessian then takes no product,
    and a whole iteration 14 of a view's size instead of 36.
    """

    def __init__(self, point: Point) -> None:
        super().__init__(point)
        k, split, pairs = self.problem.rank, self.problem.split, len(point.sigma)
        self.pairs = slice(pairs), slice(split, split + pairs)
        (self.correlations,) = self._cast(point.sigma[:, None])
        self.metrics = [product(basis.T, basis) for basis in (self.u, self.v)]
        # `T^T T` is inverted through its first block and that block's Schur complement.
        first, second = (-self.problem.ridge * metric for metric in self.metrics)
        self.first = _bounded_inverse(first)
        second[:pairs, :pairs] -= (
            self.first[:pairs, :pairs] * self.correlations * self.correlations.T
        )
        self.schur = _bounded_inverse(second)
        views = zip(*map(self.problem.views, (*self._cast(point.b), self.variates)), strict=True)
        self.inverse_bases = [  # transposed; a basis whitens its view's covariance
            product(view.T, variates).add_(basis, alpha=self.problem.ridge)
            for (view, variates), basis in zip(views, (self.u, self.v), strict=True)
        ]

        self.roots = self.top.T.sqrt()
        stiff = torch.cat([self.metrics[0][:, :k], -self.metrics[1][:, :k]]) * self.roots
        core = (stiff[self.tops[0]] - stiff[self.tops[1]]) * self.roots.T
        self.woodbury = product(stiff, torch.cholesky_inverse(cholesky(core, self.problem.mu)))

    def to_residual(self, gradient: Tensor) -> Tensor:
        overlaps = self.problem.views(product(self.variates.T, gradient.to(self.dtype)))
        x, y = torch.cat(list(map(product, overlaps, self.inverse_bases)), 1).tensor_split(
            [self.problem.split]
        )
        pairs = self.pairs[0]
        y[pairs] -= self.correlations * product(self.first[pairs], x)
        y = product(self.schur, y)
        x[pairs] -= self.correlations * y[pairs]
        return torch.cat([product(self.first, x), y])

    def to_step(self, direction: Tensor) -> Tensor:
        on_x, on_y = self.problem.views(product(self.variates, direction[0]))
        return torch.cat([product(on_x, self.u.T), product(on_y, self.v.T)], 1).double()

    def inner(self, residual: Tensor, direction: Tensor) -> float:
        return inner(residual, direction[2])

    def hessian(self, direction: Tensor, damping: float) -> Tensor:
        result = self._da(direction[2]).add_(direction[0], alpha=self.problem.mu + damping)
        return self._add_times_a(result, direction[1], self.tops)

    def precondition(self, residual: Tensor) -> Tensor:
        stiff = product(residual, self.woodbury)
        stiff -= self._absorb(self._times_gram(stiff, torch.empty_like(stiff)))
        direction = residual.new_empty(3, *residual.shape)
        relieved, step, half = direction
        torch.div(residual, self.problem.mu, out=relieved)
        for sign, top in zip((-1, 1), self.tops, strict=True):
            relieved[:, top].addcmul_(stiff, self.roots, value=sign / self.problem.mu)
        torch.cat(list(map(product, self.problem.views(relieved), self.metrics)), 1, out=step)
        self._times_gram(step, half)
        return direction

    def _times_gram(self, matrix: Tensor, out: Tensor) -> Tensor:
        split = self.problem.split
        for rows, metric in zip((slice(split), slice(split, None)), self.metrics, strict=True):
            shrunk = product(metric, matrix[rows])
            torch.sub(matrix[rows], shrunk, alpha=self.problem.ridge, out=out[rows])
        for own, other in (self.pairs, self.pairs[::-1]):
            out[own].addcmul_(matrix[other], self.correlations)
        return out

    def _absorb(self, overlaps: Tensor) -> Tensor:
        """In place, from overlaps with the variates to what their sums and differences absorb."""
        k, sigma = self.problem.rank, self.correlations
        x, y = (overlaps[rows] for rows in self.pairs)
        sums = (x + y) / (2 + 2 * sigma)
        differences = (x[k:] - y[k:]) / (2 - 2 * sigma[k:])
        x.copy_(sums)[k:] += differences
        y.copy_(sums)[k:] -= differences
        return overlaps
