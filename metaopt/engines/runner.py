"""Gives each job to the fastest engine that is exact for it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor

from metaopt._trees import Tree, index_tensors, join_trees, signature, tensors_in
from metaopt.data.tasks import Tasks
from metaopt.engines import batched, costs, fused, loop
from metaopt.engines.goals import goal_of
from metaopt.engines.job import Chunk, Job, Method, Outcome, Unsupported, Weights, combine
from metaopt.engines.module_watch import is_watched, watches_paused
from metaopt.engines.randomness import rehearsal
from metaopt.engines.runs import Buffers
from metaopt.ops.mlp import FusedMlp, Goal

EngineName = Literal["auto", "fused", "batched", "loop"]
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
        is_differentiated = torch.is_grad_enabled()
        with _environment(job, tasks, engine):
            if is_differentiated and any(x.requires_grad for x in tensors_in(tasks.support_x)):
                raise ValueError(
                    "the tasks' inputs require gradients, but none would reach what made them: "
                    "make that a part of the model, or detach them"
                )
            # The common case goes without the generators below.
            if not tasks.is_ragged and (plan := self._fused_plan(job, method, tasks, engine)):
                return fused.outcome(plan, job, Chunk(tasks, None, len(tasks)))
            return combine(job, len(tasks), self._outcomes(job, method, tasks, engine))

    def predict(self, job: Job, tasks: Tasks, engine: EngineName) -> Tree:
        """The query outputs after adaptation: stacked, or a list if the tasks differ in size."""
        parts: list[tuple[Chunk, Tree]] = []
        together, alone = partial(batched.prediction, job), partial(loop.predictions, job)
        with _environment(job, tasks, engine):
            for chunk in _chunks(tasks):
                if plan := self._fused_plan(job, None, chunk.tasks, engine):
                    parts.append((chunk, fused.prediction(plan, job, chunk)))
                else:
                    parts += self._general(job, chunk, engine, together, alone)
        if not tasks.is_ragged:
            return join_trees(torch.cat, [outputs for _, outputs in parts])
        by_place = {
            place: index_tensors(outputs, index)
            for chunk, outputs in parts
            for index, place in enumerate(chunk.places().tolist())
        }
        return [by_place[place] for place in range(len(tasks))]

    def adapt(self, job: Job, task: Tasks) -> tuple[Weights, Buffers]:
        """One task's adapted weights and support statistics."""
        with _environment(job, task, "loop"):
            run = loop.SingleRun(job, next(_chunks(task)))
            weights = run.adapt().weights
            return weights, run.support_statistics(weights)

    def explain(self, job: Job, method: Method, tasks: Tasks, engine: EngineName) -> str:
        """Runs the job without keeping anything, and reports which engines took it."""
        reports = []
        for positions, group in tasks.groups():
            self._verdicts = {}
            with rehearsal(tasks.device):
                self.run(job, method, group, engine)
            chosen = next((name for name, why in self._verdicts.items() if why is None), "loop")
            scope = "" if positions is None else f" for tasks {positions.tolist()}"
            reports.append(f"engine: {chosen}{scope}" + ("" if engine == "auto" else " (as asked)"))
            reports += [f"  not {name}: {why}" for name, why in self._verdicts.items() if why]
        return "\n".join(reports)

    def _outcomes(
        self, job: Job, method: Method, tasks: Tasks, engine: EngineName
    ) -> Iterator[tuple[Chunk, Outcome]]:
        together, alone = partial(batched.outcome, job, method), partial(loop.outcomes, job, method)
        for chunk in _chunks(tasks):
            if tasks.is_ragged and (plan := self._fused_plan(job, method, chunk.tasks, engine)):
                yield chunk, fused.outcome(plan, job, chunk)
            else:
                yield from self._general(job, chunk, engine, together, alone)

    def _fused_plan(
        self, job: Job, method: Method | None, tasks: Tasks, engine: EngineName
    ) -> FusedMlp | None:
        """For `method` or, without one, for predictions."""
        if engine not in ("auto", "fused"):
            return None
        try:
            _check_no_obstacle(job)
            goal = Goal.QUERY_OUTPUTS if method is None else goal_of(method)
            plan = self._fused.plan(job, goal, tasks)
            if engine == "auto":
                costs.check_fusing_pays(job, tasks, plan)
        except Unsupported as refusal:
            self._decline("fused", refusal, engine)
            return None
        self._verdicts["fused"] = None
        return plan

    def _general(
        self,
        job: Job,
        chunk: Chunk,
        engine: EngineName,
        together: Callable[[Chunk], _Result],
        alone: Callable[[Chunk], Iterator[tuple[Chunk, _Result]]],
    ) -> Iterator[tuple[Chunk, _Result]]:
        """Batched for as long as that works, then task by task."""
        done = 0
        if engine != "loop":
            try:
                for part in chunk.split(self._batch_size(job, chunk, engine)):
                    yield part, together(part)
                    done += len(part.tasks)
                self._verdicts["batched"] = None
                return
            except Unsupported as refusal:
                self._decline("batched", refusal, engine)
        yield from alone(Chunk(chunk.tasks[done:], chunk.places()[done:], chunk.batch_tasks))

    def _batch_size(self, job: Job, chunk: Chunk, engine: EngineName) -> int:
        _check_no_obstacle(job)
        if engine == "auto":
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
        if engine == "auto":
            costs.check_footprint_pays(chunk, self._footprints[key])
        return costs.chunk_size(job, chunk, self._footprints[key])

    def _decline(self, name: str, refusal: Unsupported, engine: EngineName) -> None:
        if engine == name:
            raise ValueError(f'engine="{name}" cannot run this: {refusal}') from refusal.__cause__
        self._verdicts[name] = str(refusal)


def _check_no_obstacle(job: Job) -> None:
    if obstacle := job.survey.find_obstacle():
        raise Unsupported(obstacle)


def _chunks(tasks: Tasks) -> Iterator[Chunk]:
    for positions, group in tasks.groups():
        if any(t.requires_grad or t.is_inference() for t in _data(group)):
            # Autograd cannot save a tensor that was made in inference mode.
            group = group.map(lambda t: t.clone() if t.is_inference() else t.detach())
        yield Chunk(group, positions, len(tasks))


def _data(tasks: Tasks) -> list[Tensor]:
    return tensors_in((tasks.support_x, tasks.support_y, tasks.query_x, tasks.query_y))


def _environment(job: Job, tasks: Tasks, engine: str) -> AbstractContextManager[Any]:
    """Checks the job, and sets up what inner loops need wherever they are called from."""
    check_engine(engine)
    if not isinstance(tasks, Tasks):
        raise TypeError(f"tasks must be a metaopt.Tasks, not {type(tasks).__name__}")
    if job.rates.count(None) == len(job.rates):
        raise ValueError("no parameter of the model can adapt: all are frozen or not optimized")
    for param in job.survey.params:
        if param.device != tasks.device:
            raise ValueError(
                f"the tasks are on device {tasks.device}, but the model has a parameter on "
                f"{param.device}: move them to one device"
            )
    survey = job.survey
    is_recording = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    if is_recording and not (is_watched() or survey.is_compiled or survey.is_recurrent):
        return nullcontext()
    stack = ExitStack()
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())
    stack.enter_context(watches_paused())
    if survey.is_compiled:
        # A compiled graph can be neither traced, nor batched, nor differentiated twice.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
    if survey.is_recurrent:
        # cuDNN's recurrent layers need their weights in one block, and have no backward in eval
        # mode and no double backward.
        stack.callback(torch._C._set_cudnn_enabled, torch.backends.cudnn.enabled)
        torch._C._set_cudnn_enabled(False)
    return stack
