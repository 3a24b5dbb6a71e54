"""Counters that live on a device, and that the host reads without waiting for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from metaopt._capture import is_captured

Polls: TypeAlias = dict[object, Callable[[], None]]
"""Functions that raise if word of a fault has reached the host."""

_postponed: ContextVar[Polls | None] = ContextVar("postponed", default=None)


class HostMirror:
    """Follows a small tensor from the host. On a GPU it lags by at least one call."""

    def __init__(self) -> None:
        self._copy: Tensor | None = None

    def read(self, tensor: Tensor) -> list[int] | None:
        """The newest values of `tensor` that have reached the host, or at first zeros."""
        if not tensor.is_cuda:
            return tensor.tolist()
        if is_captured(tensor.device):
            return None
        if self._copy is None:
            with torch.inference_mode(False):
                self._copy = torch.zeros_like(tensor, device="cpu", pin_memory=True)
        arrived = self._copy.tolist()
        self._copy.copy_(tensor, non_blocking=True)
        return arrived


class FaultMonitor:
    """Raises for a kernel's fault flags: at once on the CPU, at a later call on a GPU."""

    def __init__(self) -> None:
        self._pending: dict[torch.device, tuple[Tensor, HostMirror]] = {}

    def check(self, flag: Tensor, error: Callable[[], Exception]) -> None:
        if flag.is_cpu:
            if flag:
                raise error()
            return
        device = flag.device
        if device not in self._pending:
            with torch.inference_mode(False):  # later calls write to it from outside that mode
                self._pending[device] = flag.new_zeros(2), HostMirror()
        # This only ever writes 1, so one branch of a graph cannot erase another's fault.
        self._pending[device][0].scatter_(0, flag.view(1), 1)
        poll({(self, device): partial(self._raise_if_seen, device, error)})

    def _raise_if_seen(self, device: torch.device, error: Callable[[], Exception]) -> None:
        seen, mirror = self._pending[device]
        if (arrived := mirror.read(seen)) and arrived[1]:
            self._pending[device] = seen.zero_(), HostMirror()
            raise error()


def poll(polls: Polls) -> None:
    """Calls them, now or at the end of the block that postpones them."""
    if (postponed := _postponed.get()) is not None:
        postponed.update(polls)
        return
    for raise_if_seen in polls.values():
        raise_if_seen()


@contextmanager
def postponing_polls() -> Iterator[Polls]:
    """Collects the polls of a block in which an earlier call's fault would be misread, or lost."""
    polls: Polls = {}
    token = _postponed.set(polls)
    try:
        yield polls
    finally:
        _postponed.reset(token)
