"""Keeps a model's buffers, such as running statistics, from leaking between passes."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle


class BufferSlot(NamedTuple):
    """A buffer and where it is registered."""

    owner: nn.Module
    name: str
    buffer: Tensor

    def read(self) -> Tensor | None:
        return self.owner._buffers[self.name]

    def write(self, value: Tensor) -> None:
        self.owner._buffers[self.name] = value


def buffer_slots(modules: Iterable[nn.Module]) -> list[BufferSlot]:
    """Leaves out what a forward pass cannot update: lazy, sparse and expanded buffers."""
    return [
        BufferSlot(module, name, buffer)
        for module in modules
        for name, buffer in module._buffers.items()
        if buffer is not None
        and not nn.parameter.is_lazy(buffer)
        and buffer.layout is torch.strided
        and not buffer.is_inference()
        and 0 not in buffer.stride()
    ]


class BufferChanges:
    """One advance of some buffers, by the mean over tasks. Counters follow the first task."""

    def __init__(self) -> None:
        self._sums: dict[Tensor, Tensor] = {}
        self._counters: dict[Tensor, Tensor] = {}

    def add(self, buffer: Tensor, before: Tensor, after: Tensor, weight: float) -> None:
        """Records the values, `[tasks, ...]`, to which some tasks took `buffer` from `before`."""
        if after.shape[1:] != buffer.shape:
            return
        if not buffer.is_floating_point():
            self._counters.setdefault(buffer, after[0].clone())
            return
        # Summing changes, not values, leaves a constant buffer exactly as it is, infinities too.
        self._add_sum(buffer, torch.where(after == before, 0, after - before).sum(0) * weight)

    def merge(self, other: "BufferChanges") -> None:
        self._counters = other._counters | self._counters
        for buffer, change in other._sums.items():
            self._add_sum(buffer, change)

    def scale(self, factor: float) -> None:
        self._sums = {buffer: change * factor for buffer, change in self._sums.items()}

    def commit(self, skip: Tensor | None = None) -> None:
        """Applies the changes, unless the flag `skip` is set or one of them is not finite."""
        if not (self._sums or self._counters):
            return
        values = self._counters | {buffer: buffer + change for buffer, change in self._sums.items()}
        verdicts = [change.isfinite().all() for change in self._sums.values()]
        if skip is not None:
            verdicts.append(skip == 0)
        is_good = torch.stack(verdicts).all() if verdicts else torch.tensor(True)
        for buffer, value in values.items():
            buffer.data.copy_(torch.where(is_good, value, buffer))

    def _add_sum(self, buffer: Tensor, change: Tensor) -> None:
        total = self._sums.get(buffer)
        self._sums[buffer] = change.detach() if total is None else total + change.detach()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.guards: list[BufferGuard] = []


_thread = _ThreadState()


class BufferGuard:
    """Remembers the buffers of every module that this thread calls, so they can be put back.

    An optimizer knows no modules, so the guard finds them through a temporary global hook. If its
    block raises, it restores the buffers.
    """

    def __init__(self) -> None:
        self._seen: set[nn.Module] = set()
        self._saved: list[tuple[BufferSlot, Tensor]] = []
        self._hook: RemovableHandle | None = None

    def __enter__(self) -> "BufferGuard":
        _thread.guards.append(self)
        self._attach()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._detach()
        _thread.guards.remove(self)
        if error_type is not None:
            self.restore()

    def restore(self) -> None:
        for slot, value in self._saved:
            slot.write(slot.buffer)
            slot.buffer.data.copy_(value)

    def restore_if(self, flag: Tensor | None) -> None:
        """Restores the values if `flag` is set, without reading it on the host."""
        if flag is None:
            return
        for slot, before in self._saved:
            if (after := slot.read()) is not None and after.shape == before.shape:
                after.data.copy_(torch.where(flag.to(after.device) != 0, before, after))

    def collect(self, changes: BufferChanges) -> None:
        """Adds what has happened to the buffers since they were saved to `changes`."""
        for slot, before in {slot.buffer: (slot, value) for slot, value in self._saved}.values():
            if (after := slot.read()) is not None:
                changes.add(slot.buffer, before, after[None], weight=1)

    def _attach(self) -> None:
        self._hook = register_module_forward_pre_hook(self._save)

    def _detach(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def _save(self, module: nn.Module, _: object) -> None:
        # A compiled graph would bake the saving in; the module that wraps it has been seen already.
        if torch.compiler.is_compiling() or module in self._seen or self not in _thread.guards:
            return
        unseen = [each for each in module.modules() if each not in self._seen]
        self._seen.update(unseen)
        self._saved += [(slot, slot.buffer.detach().clone()) for slot in buffer_slots(unseen)]


def has_guards() -> bool:
    return bool(_thread.guards)


@contextmanager
def guards_paused() -> Iterator[None]:
    """For the engines, which work on copies of the buffers and treat any hook as an obstacle."""
    for guard in _thread.guards:
        guard._detach()
    try:
        yield
    finally:
        for guard in _thread.guards:
            guard._attach()
