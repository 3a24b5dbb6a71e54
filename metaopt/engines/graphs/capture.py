"""Captures a function as a CUDA graph, with branches that the GPU can run side by side."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Generic, TypeVar
from weakref import WeakSet

import torch

from metaopt.engines.job import Unsupported
from metaopt.ops.counters import postponing_polls

_T = TypeVar("_T")

MOST_BRANCHES = 8  # a GPU has this many hardware queues by default
_free_lanes: ContextVar[Sequence[torch.cuda.Stream]] = ContextVar("free_lanes", default=())


class _Stage:
    """What one device's graphs share. With one pool of memory, they must run one at a time."""

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.RLock()
        # Few programs use streams of high priority, so these are unlikely to be anyone else's.
        self.stream, *self.lanes = (
            torch.cuda.Stream(device, priority=-1) for _ in range(1 + MOST_BRANCHES)
        )
        self.graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self.failed: list[torch.cuda.CUDAGraph] = []  # torch's allocators still point at these
        self.last_turn = torch.cuda.Event()


_stage_of = cache(_Stage)


@contextmanager
def turn(device: torch.device) -> Iterator[None]:
    """For filling a graph's inputs, replaying it and copying its results, on any stream."""
    stage, stream = _stage_of(device), torch.cuda.current_stream(device)
    with stage.lock:
        stage.last_turn.wait(stream)
        try:
            yield
        finally:
            stage.last_turn.record(stream)


class Graph(Generic[_T]):
    """
    Attributes:
        result: Valid from a replay until the end of its `turn`.
        polls: For the faults that its kernels can flag.

    Raises:
        Unsupported: If the capture fails. Nothing has run, and CUDA is as usable as before.
    """

    def __init__(self, function: Callable[[], _T], device: torch.device) -> None:
        stage, self._graph = _stage_of(device), torch.cuda.CUDAGraph()
        other = next(iter(stage.graphs), None)
        pool = torch.cuda.graph_pool_handle() if other is None else other.pool()
        with torch.cuda.device(device):
            torch.cuda.empty_cache()  # the pool cannot use that memory, or free it in a capture
            reserved = torch.cuda.memory_reserved()
            with (
                _on_stream(stage.stream),
                postponing_polls() as self.polls,
                _undisturbed(),
                _lanes(stage.lanes),
            ):
                self.result = self._capture(function, stage, pool)
            if torch.cuda.memory_reserved() - reserved > total_memory(device) // 4:
                raise Unsupported("a graph would hold more than a quarter of the GPU's memory")
        stage.graphs.add(self._graph)

    def replay(self) -> None:
        self._graph.replay()

    def _capture(self, function: Callable[[], _T], stage: _Stage, pool: tuple[int, int]) -> _T:
        self._graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
        try:
            try:
                return function()
            finally:
                self._end(stage, pool)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise Unsupported(f"capturing raises {type(error).__name__}: {reason}") from None

    def _end(self, stage: _Stage, pool: tuple[int, int]) -> None:
        try:
            self._graph.capture_end()
        except Exception:
            stage.failed.append(self._graph)
            stage.graphs.clear()
            recover_from_failed_capture(pool)
            raise


def recover_from_failed_capture(pool: tuple[int, int]) -> None:
    """Torch leaves its allocator and its generator capturing. Call this on a side stream."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device="cuda")
    graph.capture_end()


@cache
def total_memory(device: torch.device) -> int:
    size: int = torch.cuda.get_device_properties(device).total_memory
    return size


@contextmanager
def _on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """A capture begins by writing the seed that other graphs' replays read, so it is ordered."""
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.current_stream().wait_stream(stream)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Collecting another graph would spoil a capture, and cached casts would outlive it."""
    was_collecting = gc.isenabled()
    gc.disable()
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        if was_collecting:
            gc.enable()


@contextmanager
def _lanes(streams: Sequence[torch.cuda.Stream]) -> Iterator[None]:
    token = _free_lanes.set(streams)
    try:
        yield
    finally:
        _free_lanes.reset(token)


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def side_by_side(functions: Sequence[Callable[[], _T]]) -> list[_T]:
    """Calls independent functions in order. In a capture, they become branches of the graph.

    Branches do not branch again: a stream's memory is safe to reuse only after all have joined.
    """
    lanes = _free_lanes.get()[: len(functions)]
    if len(lanes) < 2:
        return [function() for function in functions]
    trunk, results = torch.cuda.current_stream(), []
    for lane in lanes:
        lane.wait_stream(trunk)
    try:
        for index, function in enumerate(functions):
            with torch.cuda.stream(lanes[index % len(lanes)]), _lanes(()):
                results.append(function())
    finally:
        for lane in lanes:
            trunk.wait_stream(lane)
    return results
