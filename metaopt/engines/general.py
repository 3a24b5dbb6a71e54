"""The engines that call the model itself, tried in order of speed."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from metaopt._trees import index_tensors, signature
from metaopt.engines import batched, convolutional, costs, loop, low_rank
from metaopt.engines.job import Chunk, Job, Unsupported
from metaopt.engines.runs import Runs
from metaopt.engines.verdicts import Verdicts, check_no_obstacle
from metaopt.ops.mlp import Goal

Parts: TypeAlias = Iterator[tuple[Chunk, Any]]
_MOST_FOOTPRINTS = 256


class Work(NamedTuple):
    """
    Attributes:
        compute: A method, whose results become an `Outcome`, or what to read from each task's runs.
        goal: What that amounts to, if it is known.
    """

    job: Job
    compute: Callable[[Runs], Any]
    is_method: bool
    goal: Goal | None


class GeneralEngines:
    def __init__(self) -> None:
        self._footprints: dict[object, costs.Footprint] = {}

    def run(self, work: Work, chunk: Chunk, engine: str, verdicts: Verdicts) -> Parts:
        """Each engine goes on for as long as it can, and the loop takes what is left."""
        done = 0
        for name, run in (
            ("low-rank", self._low_rank),
            ("batched", self._batched),
            ("convolutional", _convolutional),
        ):
            if engine not in ("auto", name):
                continue
            try:
                check_no_obstacle(work.job)
                for part, result in run(work, chunk.after(done), engine == name):
                    yield part, result
                    done += len(part.tasks)
            except Unsupported as refusal:
                verdicts.decline(name, refusal, is_required=engine == name)
            else:
                verdicts.accept(name)
                return
        yield from _one_by_one(work, chunk.after(done), loop.SinglePasses)

    def _low_rank(self, work: Work, chunk: Chunk, is_required: bool) -> Parts:
        job = work.job
        goal = low_rank.check_applies(job, work.goal)
        if not is_required:
            costs.check_batching_pays(job, chunk)
            costs.check_factoring_pays(job, chunk)
        plan = low_rank.plan(job, goal, chunk, (lambda *_: True) if is_required else costs.is_wide)
        if not is_required:
            costs.check_factoring_pays(job, chunk, plan.factored)
        footprint = costs.factored(job, self._footprint(job, chunk), plan.factored)
        run = low_rank.outcome if work.is_method else low_rank.predictions
        for part in chunk.split(costs.chunk_size(job, chunk, footprint)):
            yield part, run(job, plan, part)

    def _batched(self, work: Work, chunk: Chunk, is_required: bool) -> Parts:
        job = work.job
        if not is_required:
            costs.check_batching_pays(job, chunk)
            costs.check_footprint_pays(chunk, self._footprint(job, chunk))
        run = batched.outcome if work.is_method else batched.result
        for part in chunk.split(costs.chunk_size(job, chunk, self._footprint(job, chunk))):
            yield part, run(job, work.compute, part)

    def _footprint(self, job: Job, chunk: Chunk) -> costs.Footprint:
        sizes = tuple(
            (param.nbytes, rate is None)
            for param, rate in zip(job.survey.params, job.rates, strict=True)
        )
        key = signature(index_tensors(chunk.tasks.support_x, 0)), job.batch_size, sizes
        if key not in self._footprints:
            if len(self._footprints) == _MOST_FOOTPRINTS:
                self._footprints.clear()
            self._footprints[key] = costs.measure(job, chunk)
        return self._footprints[key]


def _convolutional(work: Work, chunk: Chunk, is_required: bool) -> Parts:
    convolutional.check_applies(work.job)
    for part in chunk.split(1):
        with convolutional.attempt(work.job, part):
            (result,) = _one_by_one(work, part, convolutional.ConvolutionalPasses)
        yield result


def _one_by_one(work: Work, chunk: Chunk, kind: type[loop.SinglePasses]) -> Parts:
    return (loop.outcomes if work.is_method else loop.results)(work.job, work.compute, chunk, kind)
