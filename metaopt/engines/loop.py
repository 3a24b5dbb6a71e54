"""One task at a time, through ordinary calls of the model. This engine defines the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from metaopt._trees import Tree, index_tensors
from metaopt.engines.buffers import BufferSlot, buffer_slots
from metaopt.engines.job import Chunk, Job, Method, Outcome, Weights
from metaopt.engines.randomness import rehearsal
from metaopt.engines.runs import Buffers, Runs


class SingleRun(Runs):
    """One task from one point."""

    shape = ()

    def __init__(self, job: Job, chunk: Chunk, point: int = 0) -> None:
        super().__init__(job, chunk)
        self._point = [value.detach() for value in job.points[point]]
        self.start = [self._point[index] for index in self._adapting]

    @contextmanager
    def _holding(self, weights: Weights, buffers: Buffers) -> Iterator[Weights]:
        # The parameters keep their identity, so references to them outside the modules, and a
        # checkpointed block that runs again during backward, all see the adapted values.
        params = self.job.survey.params
        values = dict(enumerate(self._point)) | dict(zip(self._adapting, weights, strict=True))
        originals = [param.data for param in params]
        self._slots = buffer_slots(self.job.survey.modules)
        self._copies = {s.buffer: buffers.get(s.buffer, s.buffer).clone() for s in self._slots}
        try:
            for index, value in values.items():
                params[index].data = value
            for slot in self._slots:
                slot.write(self._copies[slot.buffer])
            torch.clear_autocast_cache()
            yield [params[index] for index in self._adapting]
        finally:
            for param, original in zip(params, originals, strict=True):
                param.data = original
            for slot in self._kept_slots():
                slot.write(slot.buffer)
            torch.clear_autocast_cache()

    def _call(self, function: Callable[..., Tree], *data: Tree) -> tuple[Tree, Buffers]:
        result = function(*(index_tensors(tree, 0) for tree in data))
        values = {slot.buffer: slot.read() for slot in self._kept_slots()}
        return result, {buffer: value for buffer, value in values.items() if value is not None}

    def _kept_slots(self) -> list[BufferSlot]:
        return [s for s in self._slots if not s.is_rebuilt(self._copies[s.buffer], s.buffer.shape)]


def outcomes(job: Job, method: Method, chunk: Chunk) -> Iterator[tuple[Chunk, Outcome]]:
    for single in chunk.split(1):
        others = []
        for point in range(1, len(job.points)):
            with rehearsal(chunk.tasks.device):
                others += SingleRun(job, single, point).outcome(method).gradients
        outcome = SingleRun(job, single).outcome(method)
        outcome.gradients.extend(others)
        yield single, outcome


def predictions(job: Job, chunk: Chunk) -> Iterator[tuple[Chunk, Tree]]:
    for single in chunk.split(1):
        run = SingleRun(job, single)
        yield single, index_tensors(run.predict(run.adapt().weights), None)
