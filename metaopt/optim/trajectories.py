"""VR-Reptile's two trajectories, driven by the user's closure."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metaopt.engines.buffers import BufferChanges, BufferGuard
from metaopt.engines.randomness import rehearsal
from metaopt.learners.closure import Gradients
from metaopt.ops.library import compute_dtype
from metaopt.ops.multi_tensor import inner_step_
from metaopt.optim.passes import Bystanders, put_gradients, read_gradients


class Paths(NamedTuple):
    """The means over some tasks, which may be none, at the current and the previous weights."""

    tasks: int
    loss: Any
    current: Gradients
    previous: Gradients | None
    changes: BufferChanges


class _Trajectory:
    """The sum of the inner gradients along one path, over all tasks."""

    def __init__(self, params: list[Tensor], rates: list[float]) -> None:
        self._params, self._rates = params, rates
        self._totals = [torch.zeros_like(p, dtype=compute_dtype(p.dtype)) for p in params]
        self._reached: set[int] = set()

    def step(self, closure: Callable[[Any], Any], batch: Any, parked: list[Tensor]) -> Any:
        """Steps from the weights that the parameters hold, then swaps them with `parked`."""
        put_gradients(self._params, {})
        with torch.enable_grad():
            loss = closure(batch)
        if not (found := read_gradients(self._params)):
            raise RuntimeError("the closure left no gradient: it must call backward() on its loss")
        self._reached.update(found)
        gradients = [
            found[id(p)].to_dense() if id(p) in found else torch.zeros_like(p) for p in self._params
        ]
        inner_step_(self._params, gradients, self._totals, self._rates, parked)
        torch.clear_autocast_cache()
        return loss.detach() if isinstance(loss, Tensor) else loss

    def mean(self, count: int) -> Gradients:
        return {
            id(param): total.div_(count).to(param.dtype)
            for param, total in zip(self._params, self._totals, strict=True)
            if id(param) in self._reached
        }


def run_trajectories(
    closure: Callable[[Any], Any],
    tasks: Iterable[Iterable[Any]],
    params: list[Tensor],
    rates: list[float],
    steps: int,
    previous: Mapping[int, Tensor],
) -> Paths:
    """Takes `steps` inner steps on each task from the current weights, and from `previous` if any.

    The paths alternate, so that each batch is drawn once and none is kept.
    """
    current_path = _Trajectory(params, rates)
    previous_path = _Trajectory(params, rates) if previous else None
    changes, count, total_loss = BufferChanges(), 0, None
    with _weights_restored(params) as start, BufferGuard() as buffers:
        first = [previous.get(id(p), weight) for p, weight in zip(params, start, strict=True)]
        parked = [torch.empty_like(weight) for weight in start] if previous else []
        for task in tasks:
            _assign(params, first)
            _assign(parked, start)
            taken = 0
            for batch in islice(task, steps):
                if previous_path is not None:
                    with rehearsal(params[0].device), Bystanders(params):
                        previous_path.step(closure, batch, parked)
                    buffers.restore()
                loss = current_path.step(closure, batch, parked)
                if taken == 0:
                    buffers.collect(changes)
                buffers.restore()
                taken += 1
            if taken < steps:
                raise ValueError(f"task {count} gave {taken} batches, but inner_steps is {steps}")
            total_loss = loss if total_loss is None else total_loss + loss
            count += 1
    changes.scale(1 / max(count, 1))
    return Paths(
        count,
        None if total_loss is None else total_loss / count,
        current_path.mean(count * steps),
        None if previous_path is None else previous_path.mean(count * steps),
        changes,
    )


def _assign(params: list[Tensor], values: list[Tensor]) -> None:
    if params:
        with torch.no_grad():
            torch._foreach_copy_(params, values)
    torch.clear_autocast_cache()


@contextmanager
def _weights_restored(params: list[Tensor]) -> Iterator[list[Tensor]]:
    """Gives copies of the parameters, and writes them back however the block ends."""
    saved = [param.detach().clone() for param in params]
    try:
        yield saved
    finally:
        _assign(params, saved)
