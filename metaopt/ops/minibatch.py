"""The inner mini-batches that every engine uses."""

import torch
from torch import Tensor

from metaopt.ops.library import without_autograd

_draw_minibatches = without_autograd("draw_minibatches")


@torch.library.register_fake("metaopt::draw_minibatches")
def _(positions: Tensor, steps: int, rows: int, batch_rows: int, seed: int, draw: int) -> Tensor:
    return positions.new_empty(positions.shape[0], steps, batch_rows)


def draw_minibatches(
    positions: Tensor, steps: int, rows: int, batch_rows: int, seed: int, draw: int
) -> Tensor:
    """Row indices, `[tasks, steps, batch_rows]`, for the tasks at `positions` in their batch.

    Steps take consecutive slices of a random permutation of the rows. A new permutation begins
    when too few rows are left for a slice. The tensors are on the CPU.
    """
    picks: Tensor = _draw_minibatches(positions, steps, rows, batch_rows, seed, draw)
    return picks
