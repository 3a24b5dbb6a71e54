"""Keeps a model's buffers, such as running statistics, from leaking between passes."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn.modules.module import _global_forward_pre_hooks


class BufferSlot(NamedTuple):
    """A buffer and where it is registered."""

    owner: nn.Module
    name: str
    buffer: Tensor

    def read(self) -> Tensor | None:
        return self.owner._buffers.get(self.name)

    def write(self, value: Tensor) -> None:
        self.owner._buffers[self.name] = value

    def is_rebuilt(self, held: Tensor, shape: torch.Size) -> bool:
        """Whether a pass has resized or rebuilt what the slot `held`, as a cache does.

        That change must stay, because the module's other attributes go with it.
        """
        now = self.read()
        if now is None or now.shape != shape:
            return True
        return now is not held and self.name in self.owner._non_persistent_buffers_set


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
_guarded: set[int] = set()  # the ids of modules, in a form that compiled code can read


class BufferGuard:
    """Remembers the buffers of every module that this thread calls, so they can be put back.

    An optimizer knows no modules, so the guard finds them through a temporary global hook. If its
    block raises, it restores the buffers.
    """

    def __init__(self) -> None:
        self._seen: set[nn.Module] = set()
        self._saved: list[tuple[BufferSlot, Tensor]] = []

    def __enter__(self) -> "BufferGuard":
        _thread.guards.append(self)
        _set_hook(True)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        _thread.guards.remove(self)
        _set_hook(has_guards())
        _guarded.difference_update(map(id, self._seen))
        if error_type is not None:
            self.restore()

    def save(self, module: nn.Module) -> None:
        if module not in self._seen:
            unseen = [each for each in module.modules() if each not in self._seen]
            self._seen.update(unseen)
            _guarded.update(map(id, unseen))
            self._saved += [(slot, slot.buffer.detach().clone()) for slot in buffer_slots(unseen)]

    def restore(self) -> None:
        for slot, before, _ in self._changes():
            slot.write(slot.buffer)
            slot.buffer.data.copy_(before)

    def restore_if(self, flag: Tensor | None) -> None:
        """Restores the values if `flag` is set, without reading it on the host."""
        if flag is not None:
            for _, before, after in self._changes():
                after.data.copy_(torch.where(flag.to(after.device) != 0, before, after))

    def collect(self, changes: BufferChanges) -> None:
        """Adds what has happened to the buffers since they were saved to `changes`."""
        distinct = {slot.buffer: (before, after) for slot, before, after in self._changes()}
        for buffer, (before, after) in distinct.items():
            changes.add(buffer, before, after[None], weight=1)

    def _changes(self) -> Iterator[tuple[BufferSlot, Tensor, Tensor]]:
        for slot, before in self._saved:
            after = slot.read()
            if after is not None and not slot.is_rebuilt(slot.buffer, before.shape):
                yield slot, before, after


@_disable_dynamo  # unlike torch.compiler.disable, this does not import the compiler
def _save(module: nn.Module) -> None:
    for guard in _thread.guards:
        guard.save(module)


def _before_forward(module: nn.Module, _: object) -> None:
    # Saving breaks a compiled graph, so there it is left to modules that have unsaved buffers.
    if not torch.compiler.is_compiling() or (module._buffers and id(module) not in _guarded):
        _save(module)


def _set_hook(is_on: bool) -> None:
    # torch.compile guards on a hook's key, and registering would give it a new one at every step.
    key = -threading.get_ident()
    if is_on:
        _global_forward_pre_hooks[key] = _before_forward
    else:
        _global_forward_pre_hooks.pop(key, None)


def has_guards() -> bool:
    return bool(_thread.guards)


@contextmanager
def guards_paused() -> Iterator[None]:
    """For the engines, which work on copies of the buffers and treat any hook as an obstacle."""
    _set_hook(False)
    try:
        yield
    finally:
        _set_hook(has_guards())
