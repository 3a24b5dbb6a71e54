"""The weightings' solvers. They take float64 Gram matrices, stacked as `[problems, tasks, tasks]`.

A matrix that is not finite gives NaN.
"""

import math

import torch
from torch import Tensor

from metaopt.ops import hull
from metaopt.ops.library import has_kernels, without_autograd

_hull_weights = without_autograd("hull_weights")
_project_conflicts = without_autograd("project_conflicts")


@torch.library.register_fake("metaopt::hull_weights")
def _(grams: Tensor, c: float | None, resolution: float) -> Tensor:
    return grams.new_empty(grams.shape[:2])


@torch.library.register_fake("metaopt::project_conflicts")
def _(grams: Tensor, orders: Tensor) -> Tensor:
    return grams.new_empty(grams.shape)


def hull_weights(grams: Tensor, c: float | None, resolution: float) -> Tensor:
    """CAGrad's weights or, without `c`, MGDA's. `resolution` is the matrices' relative error."""
    if not has_kernels([grams]):
        return torch.stack([hull.solve(gram, c, resolution) for gram in grams])
    weights: Tensor = _hull_weights(grams.contiguous(), c, resolution)
    return weights


def project_conflicts(grams: Tensor, orders: Tensor) -> Tensor:
    """Row i holds the weights of gradient i after PCGrad's projections, taken in `orders[i]`."""
    if not has_kernels([grams, orders]):
        return _project_in_torch(grams, orders)
    combinations: Tensor = _project_conflicts(grams.contiguous(), orders.contiguous())
    return combinations


def _project_in_torch(grams: Tensor, orders: Tensor) -> Tensor:
    tasks = torch.arange(len(orders), device=grams.device)
    combinations = torch.diag_embed(torch.ones_like(grams[:, 0]))
    products = grams.clone()
    for others in orders.T:
        product, square = products[:, tasks, others], grams[:, others, others]
        amount = torch.where((product < 0) & (square > 0) & (others != tasks), -product / square, 0)
        combinations[:, tasks, others] += amount
        products += amount[..., None] * grams[:, others]
    return combinations.where(grams.isfinite(), math.nan)
