"""All tasks' inner loops, from all points, in one native call."""

import torch
from torch import Tensor

from metaopt.data.tasks import Tasks
from metaopt.engines.buffers import BufferChanges
from metaopt.engines.guard import Guard
from metaopt.engines.job import Chunk, Job, Outcome, Unsupported
from metaopt.engines.purity import expecting_purity
from metaopt.engines.survey import Survey
from metaopt.engines.tracing import trace, trace_model
from metaopt.ops.library import KERNEL_DTYPES, has_kernels
from metaopt.ops.mlp import FusedMlp, Goal, Network

_DTYPES = (*KERNEL_DTYPES, torch.int64)
_MOST_PLANS = 32


class FusedEngine:
    """Recognises the model at every call: by a guard if it has one, otherwise by tracing."""

    def __init__(self) -> None:
        self._guard: Guard | None = None
        self._while_guarded: dict[object, FusedMlp] = {}
        self._by_network: dict[object, FusedMlp] = {}

    def plan(self, job: Job, goal: Goal, tasks: Tasks) -> FusedMlp:
        """Raises `Unsupported` unless the kernel computes exactly this job."""
        data, survey = _data(goal, tasks), job.survey
        rows = job.batch_rows(tasks)
        call: list[object] = [goal, rows, *job.rates]
        for tensor in data:
            if not isinstance(tensor, Tensor):
                raise Unsupported("x and y are not single tensors")
            call += tensor.shape[1:], tensor.dtype
        if not has_kernels((*data, *survey.params)):
            raise Unsupported(f"no kernels were built for these tensors on {tasks.device.type}")
        if torch.is_autocast_enabled("cpu" if data[0].is_cpu else "cuda"):
            raise Unsupported("autocast is on")

        if self._guard is not None and not self._guard.holds(survey):
            self._guard = None
            self._while_guarded.clear()
            self._by_network.clear()
        if (plan := self._while_guarded.get(key := tuple(call))) is None:
            plan = self._trace(job, goal, data, rows or data[0].shape[1])
            if self._guard is not None:
                _remember(self._while_guarded, key, plan)
        return plan

    def _trace(self, job: Job, goal: Goal, data: tuple[Tensor, ...], rows: int) -> FusedMlp:
        survey = job.survey
        with expecting_purity(survey, data[0].device):
            key = _recognise(survey, goal, data, rows), tuple(job.rates)
            plan = self._by_network.get(key)
            if plan is None and _recognise(survey, goal, data, rows) != key[0]:
                raise Unsupported("the model or loss changes from call to call")
        if plan is None:
            plan = FusedMlp(*key)
            if not plan.adapting:
                raise Unsupported("the loss depends on no parameter that adapts")
            self._guard = self._guard or Guard.of(survey)
            _remember(self._by_network, key, plan)
        return plan


def _data(goal: Goal, tasks: Tasks) -> tuple[Tensor, ...]:
    """As many of support x, support y, query x and query y as the goal reads."""
    if goal is Goal.INNER_GRADIENT:
        return tasks.support_x, tasks.support_y
    data = tasks.support_x, tasks.support_y, *tasks.queries()
    return data[:3] if goal is Goal.QUERY_OUTPUTS else data


def _recognise(survey: Survey, goal: Goal, data: tuple[Tensor, ...], rows: int) -> Network:
    for tensor in data:
        if tensor.dtype not in _DTYPES:
            raise Unsupported(f"the data have dtype {tensor.dtype}")
    network = trace(survey, data[0], data[1], rows)
    if goal is Goal.INNER_GRADIENT:
        return network
    if goal is Goal.QUERY_OUTPUTS:
        layers, shape = trace_model(survey, data[2])
        network = network._replace(goal=goal, output_shape=tuple(shape))
    else:
        layers, loss = trace(survey, data[2], data[3], data[2].shape[1])[:2]
        if loss._replace(scale=network.loss.scale) != network.loss:
            raise Unsupported("the queries have another loss than the support set")
        network = network._replace(goal=goal, query_loss_scale=loss.scale)
    if layers != network.layers:
        raise Unsupported("the queries pass through other layers than the support set")
    return network


def _remember(plans: dict[object, FusedMlp], key: object, plan: FusedMlp) -> None:
    if len(plans) == _MOST_PLANS:
        plans.clear()
    plans[key] = plan


def outcome(plan: FusedMlp, job: Job, chunk: Chunk) -> Outcome:
    return Outcome(*_run(plan, job, chunk, job.per_task), BufferChanges())


def prediction(plan: FusedMlp, job: Job, chunk: Chunk) -> Tensor:
    return _run(plan, job, chunk, per_task=True)[0].to(chunk.tasks.query_x.dtype)


def _run(
    plan: FusedMlp, job: Job, chunk: Chunk, per_task: bool
) -> tuple[Tensor, list[list[Tensor | None]]]:
    tasks, positions = chunk.tasks, chunk.positions
    x, y, *queries = _data(plan.network.goal, tasks)
    query_x, query_y, *_ = *queries, None, None
    return plan.adapt(
        job.points,
        (x, y),
        (query_x, query_y),
        positions=None if positions is None else positions.to(tasks.device, non_blocking=True),
        steps=job.steps,
        batch_rows=job.batch_rows(tasks) or tasks.support_x.shape[1],
        seed=job.seed,
        draw=job.draw,
        per_task=per_task,
        share=1.0 if per_task else 1 / chunk.batch_tasks,
    )
