"""Channels-last images, on memory that is kept between passes.

The C library returns large blocks to the system as soon as they are free, and taking one again
costs a page fault for every 4 KiB. On large images that is as slow as the convolutions.
"""

import math
import threading
import weakref
from collections import deque
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

_LEAST_BYTES = 1 << 20
_MOST_IDLE_BYTES = 256 << 20

_lock = threading.Lock()
_idle: list[NDArray[Any]] = []  # the most recently used is last
_returned: deque[NDArray[Any]] = deque()  # a finalizer can run at any time, so it takes no lock


def channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def empty_images(like: Tensor, count: int, channels: int, height: int, width: int) -> Tensor:
    """With the float32 or float64 dtype of `like`, and its device."""
    shape, item_bytes = (count, height, width, channels), like.element_size()
    size = math.prod(shape) * item_bytes
    if size < _LEAST_BYTES or size > _MOST_IDLE_BYTES or not like.is_cpu:
        strides = height * width * channels, 1, width * channels, channels
        return like.new_empty_strided((count, channels, height, width), strides)
    block = _take(size)
    array = block[:size].view(f"f{item_bytes}").reshape(shape).transpose(0, 3, 1, 2)
    # The tensor's storage keeps this array alive for exactly as long as it is in use.
    weakref.finalize(array, _give_back, block)
    return torch.from_numpy(array)


def release_idle_memory() -> None:
    with _lock:
        _collect()
        _idle.clear()


def _take(size: int) -> NDArray[Any]:
    with _lock:
        _collect()
        for index in reversed(range(len(_idle))):
            if size <= len(_idle[index]) < 2 * size:
                return _idle.pop(index)
    return torch.empty(size, dtype=torch.uint8, device="cpu").numpy()


def _give_back(block: NDArray[Any]) -> None:
    _returned.append(block)
    if _lock.acquire(blocking=False):
        try:
            _collect()
        finally:
            _lock.release()


def _collect() -> None:
    while _returned:
        _idle.append(_returned.popleft())
    while sum(map(len, _idle)) > _MOST_IDLE_BYTES:
        del _idle[0]
