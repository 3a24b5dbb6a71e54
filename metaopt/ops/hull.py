"""MGDA's and CAGrad's weights on torch operations; `csrc/core/hull.h` is the same as a kernel.

Both choose a point `g_w` of the gradients' convex hull. MGDA minimises `|g_w|`. CAGrad, with `g_0`
the mean and `R = c |g_0|`, minimises `g_w . g_0 + R |g_w|`. Wolfe's method (1976) keeps a set of
members, and moves towards the best point of their *affine* hull. A member leaves when its weight
reaches zero, and on arrival the task that gains least from the direction enters.

That point has a closed form. Let `p` be the affine hull's point nearest to the origin, and `q` the
projection of `g_0` on the hull's directions. MGDA takes `p`, and CAGrad takes::

    p - pull q,   pull = |p| / sqrt(R^2 - |q|^2),   with the direction g_0 + g_w / pull

If `|q| >= R`, its objective falls without end along `-q`. The weights of `p` and `q` solve linear
systems in the members' Gram matrix plus a constant, `lift`. The constant changes neither, and makes
the matrix regular even if the hull holds the origin.

If CAGrad's minimum lies at the origin, `g_w` has no direction. A second search then runs over the
gradients' cone, for the point that takes `g_0` nearest to the origin. Their sum is the direction
nearest to `g_0` that conflicts with no task.
"""

import math

import torch
from torch import Tensor

ZERO = 1e-200
"""A squared norm below this share of the largest counts as zero."""


def solve(gram: Tensor, c: float | None, resolution: float) -> Tensor:
    """One problem of `metaopt.ops.weighting.hull_weights`, in float64."""
    squares = gram.diagonal()
    mean = torch.full_like(squares, 1 / len(gram))
    if not gram.isfinite().all() or squares.min() < 0:
        return mean * math.nan
    is_zero = ~(squares / squares.max() > ZERO)
    if is_zero.all() or (c is None and is_zero.any()):
        return is_zero.to(gram) / is_zero.sum()

    gram = gram / squares.max()
    shortest = int(squares.masked_fill(is_zero, math.inf).argmin())
    radius_square = 0.0
    if c is not None:
        if c == 0 or gram.mean() <= resolution * gram.diagonal().sqrt().mean() ** 2:
            return mean
        radius_square = c * c * float(gram.mean())
    search = _Search(gram, resolution, radius_square, shortest)
    point = search.run(tolerance=resolution)
    if c is None:
        return point

    blur = 2 * math.sqrt(resolution)
    if not math.sqrt(search.distance_square) <= blur * (point @ search.norms):
        return mean + point / search.pull
    point = _Search(gram, resolution, radius_square, None).run(tolerance=blur)
    return mean + point / (-(point @ search.agreement) / radius_square).clamp(min=1).sqrt()


class _Search:
    """Over the hull from the task `first` or, without one, over the cone from the origin."""

    def __init__(
        self, gram: Tensor, resolution: float, radius_square: float, first: int | None
    ) -> None:
        self.resolution, self.radius_square = resolution, radius_square
        self.is_conic = first is None
        self.lift, self.pull = (0.0, 1.0) if first is None else (float(gram[first, first]), 0.0)
        self.lifted, self.agreement = gram + self.lift, gram.mean(0)
        self.norms = gram.diagonal().sqrt().where(gram.diagonal() > ZERO, 0)
        self.distance_square = 0.0
        self.point = torch.zeros_like(self.norms)
        self.is_member = torch.zeros_like(self.norms, dtype=torch.bool)
        self.factor = gram[:0]  # M, where M^T M is the inverse of the members' block of `lifted`
        if first is not None:
            self.point[first] = 1
            self._add(first)

    def run(self, tolerance: float) -> Tensor:
        """The best point's weights, or NaN if the search fails."""
        while tolerance < 1:
            if (leaving := self._advance(*self._aim())) is not None:
                self._remove(leaving)
            elif (entering := self._most_neglected(tolerance)) is not None:
                self._add(entering)
            else:
                return self.point
            tolerance *= 1 + 0.25 / len(self.point)  # this ends any cycle that rounding makes
        return self.point * math.nan

    def _aim(self) -> tuple[Tensor, float]:
        """A move towards the members' best combination, and how many such moves lead there."""
        projected = self.factor @ self.agreement @ self.factor
        if self.is_conic:
            return -projected - self.point, 1
        nearest = self.factor.sum(1) @ self.factor
        self.distance_square = max(float(1 / nearest.sum()) - self.lift, 0)
        nearest /= nearest.sum()
        projected = (projected - projected.sum() * nearest) * (len(self.factor) > 1)
        if self.radius_square:
            if not (slack := self.radius_square - float(projected @ self.agreement)) > 0:
                return -projected, math.inf
            distance = math.sqrt(self.distance_square + self.resolution * self.lift)
            self.pull = distance / math.sqrt(slack)
        return nearest - self.pull * projected - self.point, 1

    def _advance(self, move: Tensor, moves: float) -> int | None:
        """Returns the member whose weight reaches zero on the way, if one does."""
        room = torch.where(self.is_member & (move < 0), self.point / -move, math.inf)
        leaving = _lowest(room, moves)
        self.point.add_(move if leaving is None else room[leaving] * move).clamp_(min=0)
        if leaving is not None:
            self.point[leaving] = 0
        return leaving

    def _most_neglected(self, tolerance: float) -> int | None:
        gains = self.lifted @ self.point + self.pull * self.agreement
        level, extent = (0, 0) if self.is_conic else (self.point @ gains, self.point @ self.norms)
        scores = (gains - level) / (
            (extent + self.pull * self.norms.mean()) * (self.norms + extent)
        )
        return _lowest(scores.masked_fill(self.is_member | (self.norms == 0), 0), -tolerance)

    def _add(self, task: int) -> None:
        coordinates, square = self.factor @ self.lifted[task], self.lifted[task, task]
        row = -coordinates @ self.factor
        row[task] = 1
        row /= (square - coordinates @ coordinates).maximum(self.resolution * square).sqrt()
        self.factor = torch.cat([self.factor, row[None]])
        self.is_member[task] = True

    def _remove(self, task: int) -> None:
        """A Householder reflection gathers the task's column in one row, which then goes."""
        pivot = int(self.factor[:, task].abs().argmax())
        normal = self.factor[:, task] / self.factor[pivot, task]
        normal[pivot] += normal.norm()
        reflected = self.factor - normal.outer(normal @ self.factor) * (2 / (normal @ normal))
        self.factor = torch.cat([reflected[:pivot], reflected[pivot + 1 :]])
        self.factor[:, task] = 0
        self.is_member[task] = False


def _lowest(scores: Tensor, bound: float) -> int | None:
    score, place = scores.min(0)
    return int(place) if score < bound else None
