"""The CCA layer's passes over the rows: all of its work that grows with the batch.

A pair of views `(x, y)` stands for the matrix `[x y]`.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from metaopt.ops.batching import register
from metaopt.ops.library import has_kernels, operators
from metaopt.ops.precision import no_autocast

Views = tuple[Tensor, Tensor]

# The widest view that the kernels get. One thread block solves a whole problem, so on a GPU the
# limit is lower.
KERNEL_WIDTH = {"cpu": 128, "cuda": 64}


class Moments(NamedTuple):
    """Of two matrices `A` and `B` with the same rows, in float64."""

    rows: Tensor
    mean_a: Tensor
    mean_b: Tensor
    covariance: Tensor


class Term(NamedTuple):
    """`([x y] - mean) @ matrix`."""

    views: Views
    mean: Tensor
    matrix: Tensor


def uses_kernels(tensor: Tensor, dim_x: int, dim_y: int) -> bool:
    return has_kernels([tensor]) and max(dim_x, dim_y) <= KERNEL_WIDTH[tensor.device.type]


def _fake_moments(x: Tensor, y: Tensor, *_: Any) -> tuple[Tensor, ...]:
    width = x.shape[-1] + y.shape[-1]
    shapes = (), (width,), (width,), (width, width)
    return tuple(x.new_empty((*x.shape[:-2], *shape), dtype=torch.float64) for shape in shapes)


register("cca_moments", _fake_moments)
register("cca_displace", lambda x, y, *_: (x.new_empty(x.shape), y.new_empty(y.shape)))


def _masked(matrix: Tensor, mask: Tensor | None) -> Tensor:
    # Padding may hold NaN, which a product with zero would keep.
    return matrix if mask is None else torch.where(mask.unsqueeze(-1), matrix, 0)


def _centre(views: Views, mask: Tensor | None, rows: Tensor) -> tuple[Tensor, Tensor]:
    matrix, divisor = _masked(torch.cat(views, -1).double(), mask), rows.clamp_min(1)[..., None]
    mean = matrix.sum(-2) / divisor
    if views[0].dtype == torch.float64:  # A second pass leaves constant columns exactly zero.
        mean = mean + _masked(matrix - mean.unsqueeze(-2), mask).sum(-2) / divisor
    return mean, _masked(matrix - mean.unsqueeze(-2), mask)


def moments(a: Views, b: Views | None, mask: Tensor | None) -> Moments:
    """The means and the cross-covariance of the unmasked rows. Without `b`, `B` is `A`."""
    x, y = a
    if uses_kernels(x, x.shape[-1], y.shape[-1]):
        return Moments(*operators.cca_moments.default(x, y, *(b or (None, None)), mask))
    if mask is None:
        rows = x.new_full(x.shape[:-2], x.shape[-2], dtype=torch.float64)
    else:
        rows = mask.sum(-1, dtype=torch.float64)
    mean_a, centred_a = _centre(a, mask, rows)
    mean_b, centred_b = (mean_a, centred_a) if b is None else _centre(b, mask, rows)
    degrees = (rows - 1).clamp_min(1)[..., None, None]
    return Moments(rows, mean_a, mean_b, centred_a.mT @ centred_b / degrees)


def pool(local: Moments, group: "dist.ProcessGroup") -> Moments:
    """The moments of all ranks' rows together, from one collective."""
    width, leading = local.mean_a.shape[-1], local.rows.shape
    packed = torch.cat([part.reshape(*leading, -1) for part in local], -1)
    gathered = [torch.empty_like(packed) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, packed, group=group)
    rows, a, b, covariance = torch.stack(gathered).split([1, width, width, width * width], -1)
    total = rows.sum(0)
    # Averaging around the fullest rank's mean leaves constant columns exactly constant.
    fullest = rows.argmax(0, keepdim=True).expand(1, *a.shape[1:])
    mean_a, mean_b = (
        (origin := means.gather(0, fullest)[0])
        + (rows * (means - origin)).sum(0) / total.clamp_min(1)
        for means in (a, b)
    )
    between = ((a - mean_a).unsqueeze(-1) * (b - mean_b).unsqueeze(-2)).flatten(-2)
    scatter = ((rows - 1).clamp_min(1) * covariance + rows * between).sum(0)
    covariance = (scatter / (total - 1).clamp_min(1)).unflatten(-1, (width, width))
    return Moments(total.squeeze(-1), mean_a, mean_b, covariance)


def displace(first: Term, second: Term | None, mask: Tensor | None) -> Views:
    """`first.views` plus both terms. Masked rows stay as they are."""
    x, y = first.views
    if uses_kernels(x, x.shape[-1], y.shape[-1]):
        other = [None] * 4 if second is None else [*second.views, second.mean, second.matrix]
        p, q = operators.cca_displace.default(x, y, first.mean, first.matrix, *other, mask)
        return p, q

    def evaluate(term: Term) -> Tensor:
        centred = torch.cat(term.views, -1) - term.mean.unsqueeze(-2)
        return _masked(centred.to(x.dtype) @ term.matrix.to(x.dtype), mask)

    with no_autocast(x):
        move = evaluate(first) if second is None else evaluate(first) + evaluate(second)
    return x + move[..., : x.shape[-1]], y + move[..., x.shape[-1] :]
