"""From a covariance to the CCA layer's map, and back; see `csrc/core/cca.h`.

With `R^T R` the covariance of the batch `Z`, the layer's problem over all rows has the same
solution as the one over a matrix `B` of `R`'s size: the output is `Z M`, where `R M = B`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from metaopt.ops.cca_newton import (
    ACCEPTABLE_RESIDUAL,
    DAMPINGS,
    MAX_SENSITIVITY,
    minimize,
    solve_hessian,
)
from metaopt.ops.cca_objective import Point, Problem

# A column is constant below this share of its view's mean variance, and a combination of
# standardised columns is constant below this variance. What is left there is rounding error.
CONSTANT_COLUMN = 1e-16
DEPENDENT_COLUMN = 1e-11
# How far the start lies from the input, to step off ties and zero correlations repeatably.
NUDGE = 1e-6


class Settings(NamedTuple):
    """The operators' scalar arguments. The views part at column `split`."""

    split: int
    rank: int
    lam: float
    ridge: float
    normalize: bool
    tolerance: float

    def mu(self, count: float) -> float:
        return self.lam * (1 - 1 / count)


def state_size(width: int) -> int:
    """How many numbers a solve keeps for its backward pass."""
    return 5 * width * width + 5


def view_means(values: Tensor, split: int) -> Tensor:
    """Each entry replaced by the mean over its view."""
    return torch.cat([view.mean().expand_as(view) for view in values.tensor_split([split])])


def _factor(covariance: Tensor, split: int) -> tuple[Tensor, Tensor]:
    """`R` of full row rank, and the transpose of a right inverse."""
    variance = covariance.diagonal()
    live = variance > CONSTANT_COLUMN * view_means(variance, split)
    deviation, inverse = variance.sqrt() * live, torch.where(live, variance.rsqrt(), 0)
    correlation = covariance * inverse * inverse[:, None]
    values, vectors = torch.linalg.eigh(correlation)
    kept = values > DEPENDENT_COLUMN
    roots, rows = values[kept, None].sqrt(), vectors.T[kept]
    return rows * roots * deviation, rows / roots * inverse


def _nudge(spread: Tensor) -> Tensor:
    """A fixed matrix without structure, in the units of columns with this spread."""
    index = torch.arange(len(spread), device=spread.device)
    code = (index[:, None] * 7919 + index * 104729 + 1).remainder(65521).square().remainder(65521)
    return NUDGE * (code.double() / 65521 - 0.5) * spread / spread[:, None]


def _damped_inverse(matrix: Tensor) -> Tensor:
    """The inverse, damped only as far as it takes to be positive and of bounded size."""
    eye = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    for damping in DAMPINGS:
        factor, failed = torch.linalg.cholesky_ex(matrix + damping * eye)
        if not failed and (inverse := torch.cholesky_inverse(factor)).max() < MAX_SENSITIVITY:
            return inverse
    return torch.zeros_like(matrix)


def solve(covariance: Tensor, count: float, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """`M - I`, the state for the backward pass, and (steps, residual). A failure gives NaN."""
    width = len(covariance)
    shift = covariance.new_full((width, width), math.nan)
    state = covariance.new_full((state_size(width),), math.nan)
    if count < 2 or not covariance.isfinite().all():
        return shift, state, covariance.new_tensor([0, math.nan])

    spread = view_means(covariance.diagonal(), settings.split).sqrt()
    spread = torch.where(spread > 0, spread, 1)
    scale = spread if settings.normalize else torch.ones_like(spread)
    root, inverse = _factor(covariance / scale / scale[:, None], settings.split)
    rank = min(settings.rank, len(root))
    problem = Problem(
        root, settings.split, rank, settings.mu(count), settings.ridge, settings.tolerance
    )
    try:
        point, steps = minimize(problem, root + root @ _nudge(spread / scale))
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return shift, state, covariance.new_tensor([0, math.nan])  # The ridge is lost in rounding.
    report = covariance.new_tensor([steps, point.residual])
    if not point.residual <= ACCEPTABLE_RESIDUAL:
        return shift, state, report

    m = eye = torch.eye(width, dtype=root.dtype, device=root.device)
    if len(root) < min(width, count - 1):
        # R M = B leaves M open where other rows could go, and stationarity settles it there.
        m = _damped_inverse(eye + point.a() / problem.mu)
    m = m + inverse.T @ (point.b - root @ m)

    scalars = [len(root), rank, problem.mu, float(scale[0]), float(scale[-1])]
    parts = [root.new_tensor(scalars), m, root, inverse, point.b]
    kept = torch.cat([part.flatten() for part in parts])
    state.zero_()[: len(kept)] = kept
    return (m - eye) * scale / scale[:, None], state, report


def pull_back(state: Tensor, moment: Tensor, settings: Settings) -> Tensor:
    """`K` such that the input's gradient is `G M^T + Z K`, given `Z^T G / (n - 1)`."""
    width, split = len(moment), settings.split
    rows, rank, mu, scale_x, scale_y = state[:5].tolist()
    if math.isnan(mu) or not moment.isfinite().all():
        return torch.full_like(moment, math.nan)
    matrices = state[5:].view(-1, width)[: width + 3 * int(rows)]
    m, root, inverse, b = matrices.split([width, *[int(rows)] * 3])
    scale = state.new_tensor([scale_x] * split + [scale_y] * (width - split))

    point = Point(Problem(root, split, int(rank), mu, settings.ridge, settings.tolerance), b)
    upstream = inverse @ (moment * scale / scale[:, None])
    downstream = mu * solve_hessian(point, upstream, 100 * settings.tolerance)
    k: Tensor = inverse.T @ (downstream - upstream @ m.T)
    if settings.normalize:
        k.diagonal().add_(view_means((b * upstream - root * downstream).sum(0), split))
    return k / scale / scale[:, None]
