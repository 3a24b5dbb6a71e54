"""Counters that live on a device, and that the host reads without waiting for it."""

import torch
from torch import Tensor


class HostMirror:
    """Follows a small tensor from the host. On a GPU it lags by at least one call."""

    def __init__(self) -> None:
        self._in_flight: tuple[Tensor, torch.cuda.Event] | None = None

    def read(self, tensor: Tensor) -> list[int] | None:
        """The newest values of `tensor` that have reached the host, if any have since last time."""
        if not tensor.is_cuda:
            return tensor.tolist()
        with torch.cuda.device(tensor.device):
            if torch.cuda.is_current_stream_capturing():
                return None
            if self._in_flight is not None and not self._in_flight[1].query():
                return None
            arrived = None if self._in_flight is None else self._in_flight[0].tolist()
            copy = tensor.to("cpu", non_blocking=True)
            self._in_flight = copy, torch.cuda.current_stream().record_event()
        return arrived


class FaultMonitor:
    """Collects a kernel's fault flags: at once on the CPU, at a later call on a GPU."""

    def __init__(self) -> None:
        self._pending: dict[torch.device, tuple[Tensor, HostMirror]] = {}

    def has_fault(self, flag: Tensor) -> bool:
        if flag.is_cpu:
            return bool(flag)
        if flag.device not in self._pending:
            with torch.inference_mode(False):  # later calls write to it from outside that mode
                self._pending[flag.device] = flag.new_zeros(1), HostMirror()
        seen, mirror = self._pending[flag.device]
        if mirror.read(seen.bitwise_or_(flag)) != [1]:
            return False
        self._pending[flag.device] = seen.zero_(), HostMirror()
        return True
