"""Gives each pass its own copies of a model's buffers."""

from collections.abc import Sequence
from operator import is_

from torch import Tensor, nn

from metaopt.engines.buffers import BufferSlot, buffer_slots


class BufferCopies:
    """Stand in for the modules' buffers from `renew` until `withdraw`."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules, self._registries = modules, [module._buffers for module in modules]
        self._slots: list[BufferSlot] = []
        self._copies: dict[int, Tensor] = {}  # by the id of the buffer
        self._installed: list[Tensor | None] | None = None

    def renew(self) -> None:
        if not (self._slots or any(self._registries)):
            return
        if not self._can_reuse_slots():
            self.withdraw()
            self._slots = buffer_slots(self._modules)
        self._copies = {id(slot.buffer): slot.buffer.clone() for slot in self._slots}
        for slot in self._slots:
            slot.write(self._copies[id(slot.buffer)])
        self._installed = self._registered()

    def withdraw(self) -> None:
        for slot in self._kept_slots():
            slot.write(slot.buffer)
        self._slots, self._installed = [], None

    def values(self) -> dict[Tensor, Tensor]:
        """What the passes since `renew` have made of each buffer."""
        values = {slot.buffer: slot.read() for slot in self._kept_slots()}
        return {buffer: value for buffer, value in values.items() if value is not None}

    def _kept_slots(self) -> list[BufferSlot]:
        copies = self._copies
        return [s for s in self._slots if not s.is_rebuilt(copies[id(s.buffer)], s.buffer.shape)]

    def _registered(self) -> list[Tensor | None]:
        return [buffer for registry in self._registries for buffer in registry.values()]

    def _can_reuse_slots(self) -> bool:
        """Whether the last pass did no more than update the copies in place, as batch norm does."""
        now, before = self._registered(), self._installed
        if before is None or len(now) != len(before) or not all(map(is_, now, before)):
            return False
        return not any(
            slot.attributes or self._copies[id(slot.buffer)].shape != slot.buffer.shape
            for slot in self._slots
        )
