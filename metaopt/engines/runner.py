"""Gives each job to the fastest engine that is exact for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Literal, get_args

import torch
from torch import Tensor

from metaopt._trees import Tree, Unstacked, index_tensors, join_tasks, join_trees, tensors_in
from metaopt.data.tasks import Tasks
from metaopt.engines import costs, fused
from metaopt.engines.environment import check_no_gradient_is_lost, chunks, environment
from metaopt.engines.features import HeadSplit
from metaopt.engines.general import GeneralEngines, Parts, Work
from metaopt.engines.goals import Aim, aim_of
from metaopt.engines.graphs.capture import can_capture
from metaopt.engines.graphs.keys import key_of
from metaopt.engines.graphs.probes import probe
from metaopt.engines.graphs.recording import Compute
from metaopt.engines.graphs.replays import Replays
from metaopt.engines.heads import find_head
from metaopt.engines.job import Chunk, Job, Outcome, Unsupported, Weights, combine
from metaopt.engines.randomness import rehearsal
from metaopt.engines.runs import Method, Runs
from metaopt.engines.safeguard import adapt_safely
from metaopt.engines.subspaces import Contest, weights_at
from metaopt.engines.verdicts import Verdicts, check_no_obstacle
from metaopt.ops.counters import poll, postponing_polls
from metaopt.ops.mlp import FusedMlp, Goal

EngineName = Literal["auto", "fused", "low-rank", "batched", "convolutional", "loop"]


def check_engine(engine: str) -> None:
    if engine not in get_args(EngineName):
        raise ValueError(f"engine must be one of {get_args(EngineName)}, not {engine!r}")


class Runner:
    """Runs jobs. What it remembers between them affects only their speed, and is not saved."""

    def __init__(self, may_capture: bool = True) -> None:
        self._fused = fused.FusedEngine()
        self._general = GeneralEngines()
        self._replays, self._may_capture = Replays(), may_capture
        self._verdicts = Verdicts()
        self._failed_guess: tuple[object, str] = None, ""

    def __reduce__(self) -> tuple[type["Runner"], tuple[()]]:
        return Runner, ()

    def run(
        self, job: Job, method: Method, tasks: Tasks, engine: EngineName, *, rehearses: bool = False
    ) -> Outcome:
        """Every task's loss and the meta-gradients. The model is left as it was.

        If it `rehearses`, the results are constants, and the generators are left as they were.
        """
        check_engine(engine)
        is_differentiated = torch.is_grad_enabled() and not rehearses
        with environment(job, tasks):
            if is_differentiated:
                check_no_gradient_is_lost(job, tasks)
            # The common case draws nothing, and goes without the generators below.
            is_whole = not (tasks.is_ragged or job.reaches_inputs or self._replays.has_graphs)
            if is_whole and (plan := self._fused_plan(job, method, tasks, engine)):
                return fused.outcome(plan, job, Chunk(tasks, None, len(tasks)))
            general = partial(self._outcomes, method, engine)
            with _polling_afterwards(), rehearsal(tasks.device) if rehearses else nullcontext():
                parts = self._parts(job, method, tasks, engine, general, may_fuse=not is_whole)
                return combine(job, len(tasks), parts)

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
            self._verdicts, self._head_runner._verdicts = Verdicts(), Verdicts()
            may_capture, self._may_capture = self._may_capture, False
            try:
                with rehearsal(tasks.device):
                    run(group)
            finally:
                self._may_capture = may_capture
            scope = "" if positions is None else f" for tasks {positions.tolist()}"
            reports += self._verdicts.report(
                "engine", scope + ("" if engine == "auto" else " (as asked)")
            )
            if self._head_runner._verdicts.reasons:
                reports += self._head_runner._verdicts.report("head", ", on features computed once")
        return "\n".join([*reports, *filter(None, [self._replays.report])])

    @cached_property
    def _head_runner(self) -> "Runner":
        return Runner(may_capture=False)  # its work is a part of this one's graphs

    def _each_task(self, job: Job, tasks: Tasks, goal: Goal, engine: EngineName) -> Tree:
        check_engine(engine)
        with environment(job, tasks), _polling_afterwards():
            general = partial(self._results, goal, engine)
            parts = list(self._parts(job, Aim(goal), tasks, engine, general))
        return _in_order(parts, tasks)

    def _parts(
        self,
        job: Job,
        wanted: Method | Aim,
        tasks: Tasks,
        engine: EngineName,
        general: Compute,
        may_fuse: bool = True,
    ) -> Parts:
        """From a graph, from the fused engine, or else from `general`."""
        replays = self._replays
        for chunk in chunks(job, tasks):
            key = self._graph_key(job, wanted, chunk, engine) if replays.has_graphs else None
            if key and (known := replays.find(key, job)):
                yield from replays.replay(known, job, chunk, general)
            elif may_fuse and (plan := self._fused_plan(job, wanted, chunk.tasks, engine)):
                run = fused.result if isinstance(wanted, Aim) else fused.outcome
                yield chunk, run(plan, job, chunk)
            elif key := key or self._graph_key(job, wanted, chunk, engine):
                yield from replays.run(key, job, _aim(wanted), chunk, general)
            else:
                yield from general(job, chunk)

    def _outcomes(self, method: Method, engine: EngineName, job: Job, chunk: Chunk) -> Parts:
        def run_head(head_job: Job, features: Tasks) -> Outcome:
            return self._head_runner.run(head_job, method, features, _for_head(engine))

        goal = _goal_of(method)
        if split := self._head_split(job, goal, chunk, engine):
            work = Work(job, _or_whole(partial(split.meta_gradient, run_head), method), True, None)
            return self._general.run(work, chunk, _for_body(engine), self._verdicts)
        return self._general.run(Work(job, method, True, goal), chunk, engine, self._verdicts)

    def _results(self, goal: Goal, engine: EngineName, job: Job, chunk: Chunk) -> Parts:
        read = _predictions if goal is Goal.QUERY_OUTPUTS else _adapted_weights
        if split := self._head_split(job, goal, chunk, engine):
            on_head = partial(self._head_runner._each_task, goal=goal, engine=_for_head(engine))
            through = split.predictions if read is _predictions else split.adapted_weights
            work = Work(job, _or_whole(partial(through, on_head), read), False, None)
            return self._general.run(work, chunk, _for_body(engine), self._verdicts)
        return self._general.run(Work(job, read, False, goal), chunk, engine, self._verdicts)

    def _graph_key(
        self, job: Job, wanted: Method | Aim, chunk: Chunk, engine: EngineName
    ) -> object:
        if not (self._may_capture and can_capture(chunk.tasks.device)) or engine == "loop":
            return None
        try:
            return engine, key_of(job, _aim(wanted), chunk)
        except Unsupported as refusal:
            self._replays.decline(refusal)
            return None

    def _fused_plan(
        self, job: Job, wanted: Method | Aim, tasks: Tasks, engine: EngineName
    ) -> FusedMlp | None:
        if engine not in ("auto", "fused"):
            return None
        try:
            check_no_obstacle(job)
            aim = _aim(wanted)
            if engine == "auto":
                costs.check_tracing_pays(job)
            plan = self._fused.plan(job, aim, tasks)
            if engine == "auto":
                costs.check_fusing_pays(job, tasks, plan)
        except Unsupported as refusal:
            # The head alone may still be fused.
            self._verdicts.decline("fused", refusal, engine == "fused" and job.head is None)
            return None
        self._verdicts.accept("fused")
        return plan

    def _head_split(
        self, job: Job, goal: Goal | None, chunk: Chunk, engine: EngineName
    ) -> HeadSplit | None:
        head = job.head
        if head is None and engine == "auto" and _may_split(job, goal, chunk.tasks):
            head = find_head(job)
        if head is None:
            return None
        # A probe costs a pass, so one that was only a guess is not repeated on the same model.
        guess = job.survey.identity(), job.rates
        try:
            if job.head is None and guess == self._failed_guess[0]:
                raise Unsupported(self._failed_guess[1])
            reads_queries = goal is None or goal.reads_queries
            return probe("head", job, partial(HeadSplit, job, head, chunk, reads_queries))
        except Unsupported as refusal:
            if engine == "fused":
                self._verdicts.decline("fused", refusal, is_required=True)
            self._verdicts.decline("on features computed once", refusal)
            self._failed_guess = guess, str(refusal)
            return None


@contextmanager
def _polling_afterwards() -> Iterator[None]:
    """Inside an engine, an earlier step's fault would pass for that engine's failure."""
    with postponing_polls() as polls:
        yield
    poll(polls)


def _aim(wanted: Method | Aim) -> Aim:
    return wanted if isinstance(wanted, Aim) else aim_of(wanted)


def _goal_of(method: Method) -> Goal | None:
    try:
        return aim_of(method).goal
    except Unsupported:
        return None


def _may_split(job: Job, goal: Goal | None, tasks: Tasks) -> bool:
    """Whether every step gives the body the same rows, and the head can take the job's rule."""
    is_plain = job.subspaces is None and not (job.rule.preconditioner or job.rule.drift)
    is_repeated = job.steps > 0 and job.batch_rows(tasks) is None
    return goal is not None and is_plain and is_repeated and not job.survey.find_obstacle()


def _or_whole(
    split: Callable[[Runs], Tree], whole: Callable[[Runs], Tree]
) -> Callable[[Runs], Tree]:
    """A model that branches on its data may pass the probe, and still not split on a later task."""

    def compute(runs: Runs) -> Tree:
        try:
            return split(runs)
        except Unsupported:
            if runs.shape:
                raise
            return whole(runs)

    return compute


def _for_head(engine: EngineName) -> EngineName:
    return "auto" if engine == "convolutional" else engine


def _for_body(engine: EngineName) -> EngineName:
    return "auto" if engine == "fused" else engine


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
    # A readout may give each task its own number of classes.
    shapes = {tuple(tensor.shape[1:] for tensor in tensors_in(result)) for result in results}
    if not tasks.is_ragged and len(shapes) == 1:
        return (
            results[0]
            if isinstance(results[0], Tensor) and len(results) == 1
            else join_tasks(results)
        )
    by_place = {
        place: index_tensors(result, index)
        for chunk, result in parts
        for index, place in enumerate(chunk.places().tolist())
    }
    return Unstacked(by_place[place] for place in range(len(tasks)))
