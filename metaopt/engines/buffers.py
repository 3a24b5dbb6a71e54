"""Keeps a model's buffers, such as running statistics, from leaking between passes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from metaopt.engines.module_watch import ModuleWatch
from metaopt.ops.library import KERNEL_DTYPES, compute_dtype
from metaopt.ops.multi_tensor import any_nonfinite


class BufferSlot(NamedTuple):
    """A buffer and where it is registered."""

    owner: nn.Module
    name: str
    buffer: Tensor
    attributes: dict[str, object]
    """The owner's when the slot was made, if the buffer is not persistent."""

    def read(self) -> Tensor | None:
        buffers = self.owner._buffers  # TorchScript's has no get
        return buffers[self.name] if self.name in buffers else None  # noqa: SIM401

    def write(self, value: Tensor) -> None:
        self.owner._buffers[self.name] = value

    def is_rebuilt(self, held: Tensor, shape: torch.Size) -> bool:
        """Whether a pass has resized or rebuilt what the slot `held`, as a cache does.

        That change must stay, because the module's other attributes go with it.
        """
        now = self.read()
        if now is None or now.shape != shape:
            return True
        current = vars(self.owner)
        return now is not held and any(current.get(k) is not v for k, v in self.attributes.items())


def buffer_slots(modules: Iterable[nn.Module]) -> list[BufferSlot]:
    """Leaves out what a forward pass cannot update: lazy, sparse and expanded buffers."""
    return [
        BufferSlot(
            module,
            name,
            buffer,
            vars(module).copy() if name in module._non_persistent_buffers_set else {},
        )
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
        self._values: dict[Tensor, Tensor] = {}

    def add(self, buffer: Tensor, before: Tensor, after: Tensor, weight: float) -> None:
        """Records the values, `[tasks, ...]`, to which some tasks took `buffer` from `before`."""
        if after.shape[1:] != buffer.shape:
            return
        if not buffer.is_floating_point():
            self._values.setdefault(buffer, after[0].clone())
            return
        # Summing changes, not values, leaves a constant buffer exactly as it is, infinities too.
        self._add_sum(buffer, torch.where(after == before, 0, after - before).sum(0) * weight)

    def replace(self, buffer: Tensor, value: Tensor) -> None:
        """Records a value that does not depend on the task."""
        self._values[buffer] = value.to(buffer)

    def merge(self, other: "BufferChanges") -> None:
        self._values = other._values | self._values
        for buffer, change in other._sums.items():
            self._add_sum(buffer, change)

    def only(self, buffers: Sequence[Tensor]) -> "BufferChanges":
        changes = BufferChanges()
        changes._sums = {own: self._sums[own] for own in buffers if own in self._sums}
        changes._values = {own: self._values[own] for own in buffers if own in self._values}
        return changes

    def scale(self, factor: float) -> None:
        self._sums = {buffer: change * factor for buffer, change in self._sums.items()}

    def increments(self, buffers: Iterable[Tensor], share: float, is_first: bool) -> list[Tensor]:
        """What these tasks, a `share` of their batch, add to the change of each buffer."""

        def increment(buffer: Tensor) -> Tensor:
            if buffer in self._sums:
                return self._sums[buffer] * share
            if is_first and buffer in self._values:
                return self._values[buffer].long() - buffer.long()
            return torch.zeros_like(buffer)

        return list(map(increment, buffers))

    def set_increments(self, buffers: Iterable[Tensor], totals: Iterable[Tensor]) -> None:
        """Makes these the changes of the buffers."""
        for buffer, total in zip(buffers, totals, strict=True):
            if buffer.is_floating_point():
                self._sums[buffer] = total.to(compute_dtype(buffer.dtype))
            else:
                self._values[buffer] = (buffer.long() + total.long()).to(buffer.dtype)

    def commit(self, skip: Tensor | None = None) -> None:
        """Applies the changes, unless the flag `skip` is set or one of them is not finite."""
        if not (self._sums or self._values):
            return
        checked = [*self._sums.values(), *filter(Tensor.is_floating_point, self._values.values())]
        if checked:
            flag = any_nonfinite([t if t.dtype in KERNEL_DTYPES else t.float() for t in checked])
            skip = flag if skip is None else flag.bitwise_or_(skip)
        is_good = torch.tensor(True) if skip is None else skip == 0
        values = self._values.copy()
        if self._sums:
            moved = torch._foreach_add([b.data for b in self._sums], list(self._sums.values()))
            values.update(zip(self._sums, moved, strict=True))
        for buffer, value in values.items():
            stored = buffer.data
            torch.where(is_good, value.detach().to(buffer.dtype), stored, out=stored)

    def tensors(self) -> list[Tensor]:
        return [*self._sums.values(), *self._values.values()]

    def with_tensors(self, tensors: Iterable[Tensor]) -> "BufferChanges":
        """The changes of the same buffers, with these in place of `tensors()`."""
        changes, remaining = BufferChanges(), iter(tensors)
        changes._sums = dict(zip(self._sums, remaining, strict=False))
        changes._values = dict(zip(self._values, remaining, strict=True))
        return changes

    def _add_sum(self, buffer: Tensor, change: Tensor) -> None:
        total = self._sums.get(buffer)
        self._sums[buffer] = change.detach() if total is None else total + change.detach()


class BufferGuard(ModuleWatch):
    """Remembers the buffers of the modules called in its block, and restores them if it raises."""

    def __init__(self) -> None:
        super().__init__()
        self._saved: list[tuple[BufferSlot, Tensor]] = []

    def meet(self, modules: list[nn.Module]) -> None:
        self._saved += [(slot, slot.buffer.detach().clone()) for slot in buffer_slots(modules)]

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        super().__exit__(error_type)
        if error_type is not None:
            self.restore()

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
            # A bystander's old NaN, such as a diverged model's, must not cancel the other changes.
            was_nan = before.isnan()
            start, end = before.masked_fill(was_nan, 0), after.masked_fill(was_nan, 0)
            changes.add(buffer, start, end[None], weight=1)

    def _changes(self) -> Iterator[tuple[BufferSlot, Tensor, Tensor]]:
        for slot, before in self._saved:
            after = slot.read()
            if after is not None and not slot.is_rebuilt(slot.buffer, before.shape):
                yield slot, before, after
