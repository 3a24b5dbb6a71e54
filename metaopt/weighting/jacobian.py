"""Products with the matrix that has one row for each task's gradient."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from metaopt.ops.weighting import weigh_gradients

Jacobian: TypeAlias = Sequence[Tensor | None]
"""For each parameter, the tasks' gradients as `[tasks, ...]`, or `None` if it has none."""

_BLOCK = 1 << 18  # values widened at a time on a CPU, so that they stay in its cache
_ACCELERATOR_BLOCK = 1 << 25


def first_part(jacobian: Jacobian) -> Tensor:
    return next(part for part in jacobian if part is not None)


def gram(jacobian: Jacobian) -> Tensor:
    """The inner products, in float64: float32 would overflow, and lose a short MGDA direction."""
    matrices = [part.reshape(len(part), -1) for part in jacobian if part is not None]
    first = matrices[0]
    if first.is_mps:  # it has no float64
        return gram([matrix.cpu() for matrix in matrices])
    total = first.new_zeros(len(first), len(first), dtype=torch.float64)
    columns = max(256, (_BLOCK if first.is_cpu else _ACCELERATOR_BLOCK) // len(first))
    for matrix in matrices:
        for block in matrix.split(columns, dim=1):
            widened = block.double()
            total.addmm_(widened, widened.T)
    return total


def weigh(
    jacobian: Jacobian, weights: Tensor, has_products: bool = False
) -> tuple[list[Tensor | None], Tensor | None]:
    """The weighted sum of the tasks' gradients, and perhaps each one's inner product with it."""
    parts = [part for part in jacobian if part is not None]
    totals, products = weigh_gradients(parts, weights, has_products)
    remaining = iter(totals)
    return [None if part is None else next(remaining) for part in jacobian], products
