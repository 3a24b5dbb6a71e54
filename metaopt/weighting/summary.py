"""Describes any task by a few numbers that do not depend on the order of its rows."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from metaopt._trees import Tree, tensors_in
from metaopt.data.tasks import Tasks
from metaopt.ops.precision import no_autocast

SUMMARY_WIDTH = 16
"""The number of columns that `summarize` gives."""

_MOST_COLUMNS = 64  # wider rows are averaged down to this, and labels are folded into it
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


def summarize(tasks: Tasks) -> Tensor:
    """`[tasks, SUMMARY_WIDTH]` float32 numbers: eight for the support set, eight for the queries.

    They are the logarithm of the number of rows; the mean, the root mean square and the spread
    between rows of x, and likewise of y; and the correlation between the two. Integer targets count
    as one-hot vectors, so the last then says how well the classes separate, whatever their numbers.
    Of several tensors in an x or a y, the first is read. What a task lacks is zero.

    Example:
        >>> summarize(Tasks(torch.randn(8, 10, 3), torch.randint(5, (8, 10)))).shape
        torch.Size([8, 16])
    """
    summary = torch.zeros(len(tasks), SUMMARY_WIDTH, dtype=torch.float32, device=tasks.device)
    with torch.no_grad(), no_autocast(summary):
        for positions, group in tasks.groups():
            sets = (group.support_x, group.support_y), (group.query_x, group.query_y)
            columns = [column for x, y in sets if x is not None for column in _describe(x, y)]
            places = (
                slice(None)
                if positions is None
                else positions.to(summary.device, non_blocking=True)
            )
            summary[places, : len(columns)] = torch.stack(columns, dim=1)
    return summary


def describe_ids(ids: Tensor) -> Tensor:
    """Stands in for the summary of tasks that have only numbers: waves that never repeat."""
    waves = torch.arange(1, SUMMARY_WIDTH + 1, dtype=torch.float32, device=ids.device)
    return torch.cos((ids[:, None] + 0.5) * waves * _GOLDEN_ANGLE)


def _describe(x: Tree, y: Tree) -> list[Tensor]:
    first = tensors_in(x)[0]
    inputs, x_moments = _centred(_rows(first))
    size = inputs.new_full(inputs.shape[:1], math.log(inputs.shape[1]))
    targets = [tensor for tensor in tensors_in(y) if tensor.shape[:2] == first.shape[:2]]
    if not targets:
        return [size, *x_moments, *[torch.zeros_like(size)] * 4]
    outputs, y_moments = _centred(_rows(_one_hot(targets[0])))
    covariance = _root_mean_square(inputs.mT @ outputs) / inputs.shape[1]
    correlation = covariance / (x_moments[-1] * y_moments[-1]).clamp(min=1e-30)
    return [size, *x_moments, *y_moments, correlation]


def _one_hot(y: Tensor) -> Tensor:
    if y.is_floating_point() or y.shape[2:].numel() != 1:
        return y
    labels = y.reshape(*y.shape[:2], 1).long() % _MOST_COLUMNS
    return labels == torch.arange(_MOST_COLUMNS, device=y.device)


def _rows(tensor: Tensor) -> Tensor:
    rows = (tensor.abs() if tensor.is_complex() else tensor).reshape(*tensor.shape[:2], -1).float()
    # A model may well mask its missing values.
    rows = rows.nan_to_num(0, 0, 0)
    return F.adaptive_avg_pool1d(rows, _MOST_COLUMNS) if rows.shape[2] > _MOST_COLUMNS else rows


def _centred(rows: Tensor) -> tuple[Tensor, list[Tensor]]:
    centred = rows - rows.mean(1, keepdim=True)
    return centred, [rows.mean((1, 2)), _root_mean_square(rows), _root_mean_square(centred)]


def _root_mean_square(matrices: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(matrices, dim=(1, 2))
    return norm / math.sqrt(matrices.shape[1:].numel())
