"""All tasks' inner loops, from all points, in one native call."""

from types import SimpleNamespace
from typing import cast

import torch
from torch import Tensor

from metaopt.engines.buffers import BufferChanges
from metaopt.engines.guard import Guard
from metaopt.engines.job import Chunk, Job, Method, Outcome, Unsupported
from metaopt.engines.purity import expecting_purity
from metaopt.engines.runs import Runs
from metaopt.engines.tracing import trace
from metaopt.ops.library import has_kernels
from metaopt.ops.mlp import FusedMlp

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_MOST_PLANS = 32

# Stand-ins for the primitives' results, which show how a method composes them.
_ADAPTED = SimpleNamespace(loss=object(), mean_gradient=object())
_SYMBOLIC_RUNS = cast(Runs, SimpleNamespace(adapt=lambda: _ADAPTED))


def _check_method(method: Method) -> None:
    try:
        loss, gradient = method(_SYMBOLIC_RUNS)
    except Exception:
        raise Unsupported("the learner needs more than the inner gradients") from None
    if loss is not _ADAPTED.loss or gradient is not _ADAPTED.mean_gradient:
        raise Unsupported("the learner needs more than the inner gradients")


class FusedEngine:
    """Recognises the model at every call: by a guard if it has one, otherwise by tracing."""

    def __init__(self) -> None:
        self._guard: Guard | None = None
        self._while_guarded: dict[object, FusedMlp] = {}
        self._by_network: dict[object, FusedMlp] = {}

    def plan(self, job: Job, method: Method, chunk: Chunk) -> FusedMlp:
        """Raises `Unsupported` unless the kernel computes exactly this job."""
        x, y, survey = chunk.tasks.support_x, chunk.tasks.support_y, job.survey
        if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
            raise Unsupported("x and y are not single tensors")
        if x.dtype not in _DTYPES or not (y.dtype in _DTYPES or y.dtype is torch.int64):
            raise Unsupported(f"the data have dtypes {x.dtype} and {y.dtype}")
        if not has_kernels((x, y, *survey.params)):
            raise Unsupported(f"no kernels were built for these tensors on {x.device.type}")
        if torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda"):
            raise Unsupported("autocast is on")
        _check_method(method)

        rows = job.batch_rows(chunk.tasks) or x.shape[1]
        if self._guard is not None and not self._guard.holds(survey):
            self._guard = None
            self._while_guarded.clear()
            self._by_network.clear()
        call = rows, x.shape[2:], x.dtype, y.shape[2:], y.dtype, *job.rates
        if (plan := self._while_guarded.get(call)) is None:
            plan = self._trace(job, x, y, rows)
            if self._guard is not None:
                _remember(self._while_guarded, call, plan)
        return plan

    def _trace(self, job: Job, x: Tensor, y: Tensor, rows: int) -> FusedMlp:
        survey = job.survey
        key = trace(survey, x, y, rows), tuple(job.rates)
        if (plan := self._by_network.get(key)) is None:
            with expecting_purity(survey, x.device):
                if trace(survey, x, y, rows, serial=1 << 20) != key[0]:
                    raise Unsupported("the model or loss changes from call to call")
            plan = FusedMlp(*key)
            if not plan.adapting:
                raise Unsupported("the loss depends on no parameter that adapts")
            self._guard = self._guard or Guard.of(survey)
            _remember(self._by_network, key, plan)
        return plan


def _remember(plans: dict[object, FusedMlp], key: object, plan: FusedMlp) -> None:
    if len(plans) == _MOST_PLANS:
        plans.clear()
    plans[key] = plan


def outcome(plan: FusedMlp, job: Job, chunk: Chunk) -> Outcome:
    x, positions = chunk.tasks.support_x, chunk.positions
    losses, gradients = plan.adapt(
        job.points,
        x,
        chunk.tasks.support_y,
        positions=None if positions is None else positions.to(x.device, non_blocking=True),
        steps=job.steps,
        batch_rows=job.batch_rows(chunk.tasks) or x.shape[1],
        seed=job.seed,
        draw=job.draw,
        per_task=job.per_task,
        share=1.0 if job.per_task else 1 / chunk.batch_tasks,
    )
    return Outcome(losses, gradients, BufferChanges())
