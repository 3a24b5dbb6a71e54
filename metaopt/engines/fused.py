"""All tasks' inner loops, from all points, in one native call."""

from types import SimpleNamespace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from metaopt.engines.buffers import BufferChanges
from metaopt.engines.fingerprint import fingerprint
from metaopt.engines.job import Chunk, Job, Method, Outcome, Unsupported
from metaopt.engines.purity import expecting_purity
from metaopt.engines.runs import Runs
from metaopt.engines.survey import Survey
from metaopt.engines.tracing import trace
from metaopt.ops.library import has_kernels
from metaopt.ops.mlp import FusedMlp, Network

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


class _Recognised(NamedTuple):
    key: object
    survey: Survey  # keeps alive the objects that the fingerprint names
    plan: FusedMlp


class FusedEngine:
    """Recognises the model at every call: by its fingerprint if it has one, else by tracing."""

    def __init__(self) -> None:
        self._plans: dict[tuple[Network, tuple[float | None, ...]], FusedMlp] = {}
        self._last: _Recognised | None = None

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
        key = (parts := fingerprint(survey, x, y)), rows, job.rates
        if parts is None or self._last is None or self._last.key != key:
            self._last = _Recognised(key, survey, self._trace(job, x, y, rows))
        return self._last.plan

    def _trace(self, job: Job, x: Tensor, y: Tensor, rows: int) -> FusedMlp:
        survey = job.survey
        key = trace(survey, x, y, rows), tuple(job.rates)
        if (plan := self._plans.get(key)) is None:
            with expecting_purity(survey, x.device):
                if trace(survey, x, y, rows, serial=1 << 20) != key[0]:
                    raise Unsupported("the model or loss changes from call to call")
            if len(self._plans) == _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = FusedMlp(*key)
        if not plan.adapting:
            raise Unsupported("the loss depends on no parameter that adapts")
        return plan


def outcome(plan: FusedMlp, job: Job, chunk: Chunk) -> Outcome:
    x, positions = chunk.tasks.support_x, chunk.positions
    losses, flat = plan.adapt(
        job.points,
        x,
        chunk.tasks.support_y,
        positions=None if positions is None else positions.to(x.device, non_blocking=True),
        steps=job.steps,
        batch_rows=job.batch_rows(chunk.tasks) or x.shape[1],
        seed=job.seed,
        draw=job.draw,
        per_task=job.per_task,
        scale=1 / job.steps / (1 if job.per_task else chunk.batch_tasks),
    )
    params = [job.survey.params[index] for index in plan.adapting]
    if job.per_task:
        sizes = [param.numel() for param in params]
        pieces = [
            piece.view(-1, *param.shape)
            for point in flat
            for piece, param in zip(point.split(sizes, dim=1), params, strict=True)
        ]
    else:
        pieces = torch._C._nn.unflatten_dense_tensors(flat.view(-1), params * len(job.points))
    remaining = iter(pieces)
    gradients: list[list[Tensor | None]] = [[None] * len(job.rates) for _ in job.points]
    for point in gradients:
        for index in plan.adapting:
            point[index] = next(remaining)
    return Outcome(losses[0], gradients, BufferChanges())
