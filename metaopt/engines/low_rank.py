"""Many tasks at once, without forming their weights in wide linear layers.

After some SGD steps, such a layer's weight is W - rate * sum of (output gradients)^T (inputs). All
tasks share one large product with W, and each adds a small correction from its own factors. What
else adapts is batched as usual. The steps are unrolled, so autograd gives the second order.
With no steps, as in ProtoNet, every weight is shared.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from metaopt._backward_graph import nodes_behind
from metaopt._trees import Tree, index_tensors
from metaopt.engines import direct_calls
from metaopt.engines.batched import BatchedPasses, attempt
from metaopt.engines.forward import Forward
from metaopt.engines.job import Chunk, Job, Outcome, Unsupported, Weights
from metaopt.engines.linear_calls import DetachedLinearCalls, Factors, LinearCalls
from metaopt.engines.loop import SinglePasses, point_by_point
from metaopt.engines.randomness import rehearsal
from metaopt.engines.runs import Runs
from metaopt.engines.step_rule import PLAIN_SGD
from metaopt.engines.subspaces import model_job
from metaopt.ops.mlp import Goal

_GOALS = (Goal.INNER_GRADIENT, Goal.QUERY_GRADIENT, Goal.META_GRADIENT, Goal.QUERY_OUTPUTS)
_SUBSPACE_GOALS = (Goal.META_GRADIENT, Goal.QUERY_OUTPUTS, Goal.ADAPTED_WEIGHTS)


class Plan(NamedTuple):
    """
    Attributes:
        calls: The weight's index and the rows of each call that an inner step makes to a factored
            layer.
    """

    goal: Goal
    calls: list[tuple[int, int]]

    @property
    def factored(self) -> set[int]:
        return {index for index, _ in self.calls}


def check_applies(job: Job, goal: Goal | None) -> Goal:
    if goal is None or goal not in (_GOALS if job.subspaces is None else _SUBSPACE_GOALS):
        raise Unsupported("it does not know this learner's rule")
    if job.subspaces is None and (job.rule != PLAIN_SGD or job.safeguard):
        raise Unsupported("it needs inner steps of plain SGD")
    if job.per_task and goal not in (Goal.QUERY_OUTPUTS, Goal.ADAPTED_WEIGHTS):
        raise Unsupported("it never forms a single task's meta-gradient")
    if any(param.element_size() < 4 for param in job.survey.params if param.requires_grad):
        raise Unsupported("its sums over the tasks need float32 or float64")
    if torch.is_autocast_enabled(job.survey.params[0].device.type):
        raise Unsupported("autocast is on")
    return goal


def plan(job: Job, goal: Goal, chunk: Chunk, pays: Callable[[Tensor, int], bool]) -> Plan:
    """Factors each weight that only linear layers read, if that `pays` for so many rows in all."""
    if job.subspaces is not None:
        job = replace(model_job(job), steps=max(1, job.steps))
    if not job.steps:
        return Plan(goal, [])
    params = job.survey.params
    matrices = {id(p): i for i, p in enumerate(params) if job.rates[i] and p.dim() == 2}
    with attempt(job, chunk), rehearsal(chunk.tasks.device):
        runs = Runs(SinglePasses(job, chunk.first()))
        with (
            runs.holding(runs.start) as held,
            DetachedLinearCalls(matrices) as seen,
        ):
            loss = runs.passes.call(Forward(job).support_loss, *runs.support_batch(held, 0))
    # The mode sees nothing of TorchScript, but what that reads is in the graph.
    in_graph = {id(getattr(node, "variable", None)) for node in nodes_behind([loss])}
    seen.used_otherwise.update(matrices[key] for key in in_graph & matrices.keys())
    calls = [(index, len(rows)) for index, rows in seen.inputs if index not in seen.used_otherwise]
    totals: Counter[int] = Counter()
    for index, rows in calls:
        totals[index] += rows * job.steps
    calls = [(index, rows) for index, rows in calls if pays(params[index], totals[index])]
    if not calls:
        raise Unsupported("no linear layer is wide enough for so many rows and steps")
    return Plan(goal, calls)


class _UnrolledPasses(BatchedPasses):
    """One point. Only what adapts and is not factored differs between the runs."""

    def __init__(self, job: Job, point: int, chunk: Chunk, factored: set[int]) -> None:
        rates = [
            rate if rate and job.steps and index not in factored else None
            for index, rate in enumerate(job.rates)
        ]
        super().__init__(replace(job, rates=rates, points=[job.points[point]]), chunk)
        self.common = {
            index: self._shared[param].requires_grad_()
            for index, param in enumerate(job.survey.params)
            if rates[index] is None and job.rates[index] is not None
        }
        self._trained_params = [job.survey.params[index] for index in (*self.trained, *self.common)]

    def _as_leaves(self, weights: Weights) -> Weights:
        return weights


class _Trajectories:
    """Every task's inner loop from one point."""

    def __init__(self, job: Job, plan: Plan, chunk: Chunk, point: int) -> None:
        self._job, self._plan, self._forward = job, plan, Forward(job)
        self._passes = passes = _UnrolledPasses(job, point, chunk, plan.factored)
        self._runs = Runs(passes)
        self._start = [weight.detach().requires_grad_() for weight in self._runs.start]
        self._weights, self._factors = self._start, dict[int, Factors]()
        self._watched = {id(passes.common[index]): index for index in plan.factored}
        self._common = passes.common
        if plan.goal is Goal.INNER_GRADIENT:  # the factors hold these weights' gradients already
            self._common = {i: own for i, own in passes.common.items() if i not in plan.factored}
        self._totals: list[Tensor | None] = [None] * (len(self._start) + len(self._common))
        self._zeros = {index: passes.common[index].new_zeros(()) for index in plan.factored}

    def outcome(self) -> Outcome:
        goal, passes = self._plan.goal, self._passes
        losses = [self._step(step) for step in range(self._job.steps)]
        if goal is Goal.INNER_GRADIENT:
            loss = losses[-1]
        else:
            loss = self._on_queries(self._forward.query_loss, 4)
            dense = self._start if goal is Goal.META_GRADIENT else self._weights
            self._totals = self._gradient(loss, [*dense, *self._common.values()])
        scale = 1 / self._job.steps if goal is Goal.INNER_GRADIENT else 1.0

        means = []
        for position, (start, total) in enumerate(zip(self._start, self._totals, strict=False)):
            means.append(torch.zeros_like(start) if total is None else total * scale)
            if total is not None:
                passes.mark_used(position)
        outcome = passes.outcome(loss.detach(), means)
        totals = dict(zip(self._common, self._totals[len(means) :], strict=True))
        if goal is Goal.INNER_GRADIENT:
            for index, (inputs, gradients) in self._factors.items():
                totals[index] = gradients.flatten(0, -2).mT @ inputs.flatten(0, -2)
        for index, total in totals.items():
            if total is not None:
                outcome.gradients[0][index] = total.to_dense() * (scale / passes.chunk.batch_tasks)
        return outcome

    def predictions(self) -> Tree:
        for step in range(self._job.steps):
            self._step(step)
        with torch.no_grad():
            return index_tensors(self._on_queries(self._forward.predictions, 3), (slice(None), 0))

    def _step(self, step: int) -> Tensor:
        passes, params, goal = self._passes, self._job.survey.params, self._plan.goal
        probes = [
            self._zeros[index].expand(*passes.shape, rows, len(params[index])).requires_grad_()
            for index, rows in self._plan.calls
        ]
        with self._runs.holding(self._weights) as held:
            batch = self._runs.support_batch(held, step)
            loss, inputs = self._call(self._forward.support_loss, probes, *batch)

        is_unrolled, is_summed = goal is Goal.META_GRADIENT, goal is Goal.INNER_GRADIENT
        common = list(self._common.values()) if is_summed else []
        found = self._gradient(loss, [*probes, *self._weights, *common], is_unrolled)
        by_outputs, by_weights = found[: len(probes)], found[len(probes) :]
        if is_summed:
            self._totals = list(map(_add, self._totals, by_weights))
        with torch.set_grad_enabled(is_unrolled):
            self._weights = [
                weight if gradient is None else weight.add(gradient, alpha=-self._rate(index))
                for index, weight, gradient in zip(
                    passes.trained, self._weights, by_weights, strict=False
                )
            ]
            for (index, _), rows, gradient in zip(
                self._plan.calls, inputs, by_outputs, strict=True
            ):
                if gradient is not None:
                    self._extend(index, rows if is_unrolled else rows.detach(), gradient)
        self._weights = [weight.requires_grad_() for weight in self._weights]
        value: Tensor = loss.detach()
        return value

    def _rate(self, index: int) -> float:
        return self._job.rates[index] or 0.0

    def _extend(self, index: int, *new: Tensor) -> None:
        if index in self._factors:
            new = tuple(torch.cat(both, -2) for both in zip(self._factors[index], new, strict=True))
        self._factors[index] = Factors(*new)

    def _on_queries(self, function: Callable[..., Tree], arguments: int) -> Tree:
        self._runs.tasks.queries()
        with self._runs.holding(self._weights) as held:
            return self._call(function, None, *held[1 : 1 + arguments])[0]

    def _call(
        self, function: Callable[..., Tree], probes: Weights | None, *data: Tree
    ) -> tuple[Tree, Weights]:
        """The result and, with probes, the inputs of each call that has one."""

        def run(factors: dict[int, Factors], probes: Weights | None, *data: Tree) -> Tree:
            with LinearCalls(self._watched, factors, self._job.rates, probes) as seen:
                result = function(*data)
            calls = [(index, len(rows)) for index, rows in seen.inputs]
            if seen.used_otherwise or (probes is not None and calls != self._plan.calls):
                raise Unsupported("the model uses its linear layers differently from pass to pass")
            if probes is not None and seen.has_overwritten_inputs():
                raise Unsupported("the model overwrites a linear layer's inputs")
            return result, [rows for _, rows in seen.inputs if probes is not None]

        result, inputs = self._passes.call(run, self._factors, probes, *data)
        return result, inputs

    def _gradient(
        self, loss: Tensor, leaves: Weights, create_graph: bool = False
    ) -> list[Tensor | None]:
        if not loss.requires_grad:
            return [None] * len(leaves)
        self._passes.check_nothing_escapes(loss)
        upstream = [torch.ones_like(loss)]
        return list(direct_calls.grad([loss], leaves, upstream, create_graph=create_graph))


def _add(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    return total if part is None else part.clone() if total is None else total.add_(part)


def outcome(job: Job, plan: Plan, chunk: Chunk) -> Outcome:
    with attempt(job, chunk):
        return point_by_point(
            job, chunk, lambda own: _Trajectories(job, plan, chunk, own).outcome()
        )


def predictions(job: Job, plan: Plan, chunk: Chunk) -> Tree:
    with attempt(job, chunk):
        return _Trajectories(job, plan, chunk, 0).predictions()
