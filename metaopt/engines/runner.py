"""Gives each job to the fastest engine that is exact for it."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Literal, TypeVar, get_args

import torch

from metaopt._trees import Tree, Unstacked, index_tensors, join_trees, signature, tensors_in
from metaopt.data.tasks import Tasks
from metaopt.engines import batched, convolutional, costs, fused, loop
from metaopt.engines.environment import chunks, environment
from metaopt.engines.features import HeadSplit
from metaopt.engines.goals import Aim, aim_of
from metaopt.engines.job import Chunk, Job, Outcome, Unsupported, Weights, combine
from metaopt.engines.randomness import rehearsal
from metaopt.engines.runs import Method, Runs
from metaopt.engines.safeguard import adapt_safely
from metaopt.engines.subspaces import Contest, weights_at
from metaopt.ops.mlp import FusedMlp, Goal

EngineName = Literal["auto", "fused", "batched", "convolutional", "loop"]
_Result = TypeVar("_Result")
_MOST_FOOTPRINTS = 256


def check_engine(engine: str) -> None:
    if engine not in get_args(EngineName):
        raise ValueError(f"engine must be one of {get_args(EngineName)}, not {engine!r}")


class Runner:
    """Runs jobs. What it remembers between them affects only their speed, and is not saved."""

    def __init__(self) -> None:
        self._fused = fused.FusedEngine()
        self._footprints: dict[object, costs.Footprint] = {}
        self._verdicts: dict[str, str | None] = {}  # why each engine declined the last chunk

    def __reduce__(self) -> tuple[type["Runner"], tuple[()]]:
        return Runner, ()

    def run(self, job: Job, method: Method, tasks: Tasks, engine: EngineName) -> Outcome:
        """Every task's loss and the meta-gradients. The model is left as it was."""
        check_engine(engine)
        is_differentiated = torch.is_grad_enabled()
        with environment(job, tasks):
            if is_differentiated and not job.reaches_inputs:
                _check_inputs_are_constant(tasks)
            # The common case goes without the generators below.
            is_whole = not (tasks.is_ragged or job.reaches_inputs)
            if is_whole and (plan := self._fused_plan(job, method, tasks, engine)):
                return fused.outcome(plan, job, Chunk(tasks, None, len(tasks)))
            return combine(job, len(tasks), self._outcomes(job, method, tasks, engine, is_whole))

    def predict(self, job: Job, tasks: Tasks, engine: EngineName) -> Tree:
        """The predictions after adaptation: stacked, or a list if the tasks' differ in size."""
        return self._each_task(job, tasks, Goal.QUERY_OUTPUTS, engine)

    def adapt(self, job: Job, tasks: Tasks, engine: EngineName) -> Weights:
        """The adapted values of the parameters that adapt, each `[tasks, ...]`."""
        if job.subspaces is not None:
            return weights_at(job, *self.choose(job, tasks, engine))
        weights: Weights = self._each_task(job, tasks, Goal.ADAPTED_WEIGHTS, engine)
        return weights

    def choose(self, job: Job, tasks: Tasks, engine: EngineName) -> Weights:
        """Each task's best subspace, `[tasks]`, and its coordinates in that, `[tasks, dim]`."""
        found = self._each_task(job, tasks, Goal.ADAPTED_WEIGHTS, engine)
        choice: Weights = join_trees(torch.stack, found) if tasks.is_ragged else found
        return choice

    def explain(self, run: Callable[[Tasks], object], tasks: Tasks, engine: EngineName) -> str:
        """Calls `run` on each group of tasks, and reports which engines took its last job."""
        reports = []
        for positions, group in tasks.groups():
            self._verdicts, self._head_runner._verdicts = {}, {}
            with rehearsal(tasks.device):
                run(group)
            scope = "" if positions is None else f" for tasks {positions.tolist()}"
            reports += self._report("engine", scope + ("" if engine == "auto" else " (as asked)"))
            if self._head_runner._verdicts:
                reports += self._head_runner._report("head", ", on features computed once")
        return "\n".join(reports)

    def _report(self, subject: str, remark: str) -> list[str]:
        chosen = next((name for name, why in self._verdicts.items() if why is None), "loop")
        refusals = [f"  not {name}: {why}" for name, why in self._verdicts.items() if why]
        return [f"{subject}: {chosen}{remark}", *refusals]

    @cached_property
    def _head_runner(self) -> "Runner":
        return Runner()

    def _outcomes(
        self, job: Job, method: Method, tasks: Tasks, engine: EngineName, has_tried_fusing: bool
    ) -> Iterator[tuple[Chunk, Outcome]]:
        def run_head(head_job: Job, features: Tasks) -> Outcome:
            return self._head_runner.run(head_job, method, features, engine)

        for chunk in chunks(job, tasks):
            if not has_tried_fusing and (
                plan := self._fused_plan(job, method, chunk.tasks, engine)
            ):
                yield chunk, fused.outcome(plan, job, chunk)
                continue
            rule = method
            if split := self._head_split(job, chunk, engine):
                rule = partial(split.meta_gradient, run_head)
            together, alone = partial(batched.outcome, job, rule), partial(loop.outcomes, job, rule)
            yield from self._general(job, chunk, engine, together, alone)

    def _each_task(self, job: Job, tasks: Tasks, goal: Goal, engine: EngineName) -> Tree:
        check_engine(engine)
        parts: list[tuple[Chunk, Tree]] = []
        with environment(job, tasks):
            for chunk in chunks(job, tasks):
                if plan := self._fused_plan(job, Aim(goal), chunk.tasks, engine):
                    parts.append((chunk, fused.result(plan, job, chunk)))
                    continue
                read = _predictions if goal is Goal.QUERY_OUTPUTS else _adapted_weights
                if split := self._head_split(job, chunk, engine):
                    on_head = partial(self._head_runner._each_task, goal=goal, engine=engine)
                    through = split.predictions if read is _predictions else split.adapted_weights
                    read = partial(through, on_head)
                together, alone = (
                    partial(batched.result, job, read),
                    partial(loop.results, job, read),
                )
                parts += self._general(job, chunk, engine, together, alone)
        return _in_order(parts, tasks)

    def _fused_plan(
        self, job: Job, wanted: Method | Aim, tasks: Tasks, engine: EngineName
    ) -> FusedMlp | None:
        if engine not in ("auto", "fused"):
            return None
        try:
            _check_no_obstacle(job)
            aim = wanted if isinstance(wanted, Aim) else aim_of(wanted)
            plan = self._fused.plan(job, aim, tasks)
            if engine == "auto":
                costs.check_fusing_pays(job, tasks, plan)
        except Unsupported as refusal:
            # The head alone may still be fused.
            self._decline("fused", refusal, is_required=engine == "fused" and job.head is None)
            return None
        self._verdicts["fused"] = None
        return plan

    def _head_split(self, job: Job, chunk: Chunk, engine: EngineName) -> HeadSplit | None:
        if job.head is None:
            return None
        try:
            return HeadSplit(job, chunk)
        except Unsupported as refusal:
            if engine == "fused":
                self._decline("fused", refusal, is_required=True)
            self._verdicts["on features computed once"] = str(refusal)
            return None

    def _general(
        self,
        job: Job,
        chunk: Chunk,
        engine: EngineName,
        together: Callable[[Chunk], _Result],
        alone: Callable[[Chunk, type[loop.SinglePasses]], Iterator[tuple[Chunk, _Result]]],
    ) -> Iterator[tuple[Chunk, _Result]]:
        """Batched for as long as that works, then task by task."""
        done = 0
        if engine not in ("convolutional", "loop"):
            try:
                for part in chunk.split(self._batch_size(job, chunk, engine == "batched")):
                    yield part, together(part)
                    done += len(part.tasks)
                self._verdicts["batched"] = None
                return
            except Unsupported as refusal:
                self._decline("batched", refusal, is_required=engine == "batched")
        if engine != "loop":
            try:
                _check_no_obstacle(job)
                convolutional.check_applies(job)
                for part in chunk.after(done).split(1):
                    with convolutional.attempt(job, part):
                        (result,) = alone(part, convolutional.ConvolutionalPasses)
                    yield result
                    done += 1
                self._verdicts["convolutional"] = None
                return
            except Unsupported as refusal:
                self._decline("convolutional", refusal, is_required=engine == "convolutional")
        yield from alone(chunk.after(done), loop.SinglePasses)

    def _batch_size(self, job: Job, chunk: Chunk, is_required: bool) -> int:
        _check_no_obstacle(job)
        if not is_required:
            costs.check_batching_pays(job, chunk)
        sizes = tuple(
            (param.nbytes, rate is None)
            for param, rate in zip(job.survey.params, job.rates, strict=True)
        )
        key = signature(index_tensors(chunk.tasks.support_x, 0)), job.batch_size, sizes
        if key not in self._footprints:
            if len(self._footprints) == _MOST_FOOTPRINTS:
                self._footprints.clear()
            self._footprints[key] = costs.measure(job, chunk)
        if not is_required:
            costs.check_footprint_pays(chunk, self._footprints[key])
        return costs.chunk_size(job, chunk, self._footprints[key])

    def _decline(self, name: str, refusal: Unsupported, is_required: bool) -> None:
        if is_required:
            raise ValueError(f'engine="{name}" cannot run this: {refusal}') from refusal.__cause__
        self._verdicts[name] = str(refusal)


def _predictions(runs: Runs) -> Tree:
    return runs.predict(_fit(runs))


def _adapted_weights(runs: Runs) -> Tree:
    if runs.job.subspaces is not None:
        return Contest(runs).choose()  # a few numbers a task, from which the weights follow
    weights = _fit(runs)
    return [weights[position] for position in runs.moving]


def _fit(runs: Runs) -> Weights:
    if runs.job.subspaces is not None:
        return Contest(runs).best_weights()
    return adapt_safely(runs) if runs.job.safeguard else runs.adapt(average=False).weights


def _in_order(parts: list[tuple[Chunk, Tree]], tasks: Tasks) -> Tree:
    results = [result for _, result in parts]
    if not tasks.is_ragged:
        if len(results) == 1:
            return results[0]
        # A readout may give each task its own number of classes.
        if len({tuple(t.shape[1:] for t in tensors_in(result)) for result in results}) == 1:
            return join_trees(torch.cat, results)
    by_place = {
        place: index_tensors(result, index)
        for chunk, result in parts
        for index, place in enumerate(chunk.places().tolist())
    }
    return Unstacked(by_place[place] for place in range(len(tasks)))


def _check_no_obstacle(job: Job) -> None:
    if obstacle := job.survey.find_obstacle():
        raise Unsupported(obstacle)


def _check_inputs_are_constant(tasks: Tasks) -> None:
    inputs = tensors_in(tasks.support_x) + tensors_in(tasks.query_x)
    if any(x.requires_grad for x in inputs):
        raise ValueError(
            "the tasks' inputs require gradients, but none would reach what made them: make that a "
            "part of the model, detach them, or use learner(tasks).mean().backward()"
        )
