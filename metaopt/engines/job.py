"""What a learner asks of an engine, and what comes back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
from torch import Tensor

from metaopt._trees import tensors_in
from metaopt.data.tasks import Tasks
from metaopt.engines.batch_norm import BatchNorm
from metaopt.engines.buffers import BufferChanges
from metaopt.engines.survey import Survey

if TYPE_CHECKING:
    from metaopt.engines.runs import Runs

Weights: TypeAlias = list[Tensor]
Method: TypeAlias = Callable[["Runs"], tuple[Tensor, Weights]]
"""Composes the primitives of `Runs` into each task's loss and meta-gradient."""


class Unsupported(Exception):
    """An engine cannot run this job exactly. The message says why."""


@dataclass(slots=True)
class Job:
    """Inner loops to run on every task, from every point.

    Attributes:
        survey: The model and its loss.
        rates: The inner rate of each of `survey.params`, or `None` if it does not adapt.
        points: Values for `survey.params` to start from. They share mini-batches and dropout masks.
            The first is the current one, and only its losses and buffers are reported.
        steps: Inner steps.
        batch_size: Rows in an inner step, or `None` for all.
        seed: With `draw` and a task's position, it fixes the mini-batches.
        draw: How many batches of tasks came before.
        support_norms: Batch-norm layers that use the support set's statistics on the queries.
        per_task: Whether to keep each task's loss and meta-gradient instead of the mean.
    """

    survey: Survey
    rates: list[float | None]
    points: list[Weights]
    steps: int
    batch_size: int | None
    seed: int
    draw: int
    support_norms: Sequence[BatchNorm] = ()
    per_task: bool = False

    def batch_rows(self, tasks: Tasks) -> int | None:
        """The size of these tasks' mini-batches, or `None` if a step takes every row."""
        if self.batch_size is None:
            return None
        tensors = tensors_in(tasks.support_x) + tensors_in(tasks.support_y)
        if len({tensor.shape[1:2] for tensor in tensors}) > 1:
            raise ValueError(
                "inner_batch_size needs every support tensor to be [tasks, rows, ...] with the "
                f"same rows, but their shapes are {[tuple(tensor.shape) for tensor in tensors]}"
            )
        return self.batch_size if self.batch_size < tensors[0].shape[1] else None


class Chunk(NamedTuple):
    """Equally sized tasks out of a larger batch."""

    tasks: Tasks
    positions: Tensor | None
    """Their places in the batch, on the CPU; `None` if they are the whole batch, in order."""
    batch_tasks: int

    def places(self) -> Tensor:
        return torch.arange(len(self.tasks)) if self.positions is None else self.positions

    def split(self, size: int) -> Iterable["Chunk"]:
        places = self.places()
        for start in range(0, len(self.tasks), size):
            part = slice(start, start + size)
            yield Chunk(self.tasks[part], places[part], self.batch_tasks)


class Outcome(NamedTuple):
    """A chunk's results.

    Attributes:
        losses: The chunk's share of the batch's mean loss or, with `per_task`, every task's own.
        gradients: Likewise for the meta-gradient, by point and parameter. `None` for a parameter
            that does not adapt or that the loss does not depend on.
        buffers: The chunk's share of the change to the model's buffers, not yet applied.
    """

    losses: Tensor
    gradients: list[list[Tensor | None]]
    buffers: BufferChanges


def combine(job: Job, count: int, parts: Iterable[tuple[Chunk, Outcome]]) -> Outcome:
    """The outcome of a batch of `count` tasks, holding only one part in memory at a time."""

    def add(total: Tensor | None, part: Tensor, chunk: Chunk) -> Tensor:
        if not job.per_task:
            return part if total is None else total.add_(part)
        if total is None:
            total = part.new_zeros(count, *part.shape[1:])
        return total.index_copy_(0, chunk.places().to(part.device, non_blocking=True), part)

    losses, buffers = None, BufferChanges()
    gradients: list[list[Tensor | None]] = [[None] * len(job.rates) for _ in job.points]
    for chunk, outcome in parts:
        losses = add(losses, outcome.losses, chunk)
        buffers.merge(outcome.buffers)
        for totals, point in zip(gradients, outcome.gradients, strict=True):
            for index, gradient in enumerate(point):
                if gradient is not None:
                    totals[index] = add(totals[index], gradient, chunk)
    assert losses is not None
    return Outcome(losses, gradients, buffers)
