"""Replays random draws, so that two passes see the same dropout masks and augmentations."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch

_is_rehearsal = ContextVar("is_rehearsal", default=False)


class RandomState:
    """The global generators of torch (on the CPU and on `device`), Python and NumPy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._torch = torch.get_rng_state()
        self._accelerator = None
        if device.type != "cpu":
            self._accelerator = torch.get_device_module(device).get_rng_state(device)
        self._python = random.getstate()
        self._numpy = np.random.get_state()  # noqa: NPY002

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        if self._accelerator is not None:
            torch.get_device_module(self._device).set_rng_state(self._accelerator, self._device)
        random.setstate(self._python)
        np.random.set_state(self._numpy)  # noqa: NPY002

    def has_drawn(self) -> bool:
        now = RandomState(self._device)
        pairs = (now._torch, self._torch), (now._accelerator, self._accelerator)
        return self.has_host_drawn() or not all(a is b or torch.equal(a, b) for a, b in pairs)  # type: ignore[arg-type]

    def has_host_drawn(self) -> bool:
        """Whether Python's or NumPy's generator has moved. vmap cannot vary their draws."""
        now = np.random.get_state()  # noqa: NPY002
        return random.getstate() != self._python or not all(map(_same, now, self._numpy))


def _same(a: object, b: object) -> bool:
    return bool((a == b).all()) if isinstance(a, np.ndarray) else a == b


@contextmanager
def rehearsal(device: torch.device) -> Iterator[None]:
    """A pass whose random draws the next one repeats. Learners advance no state during it."""
    state = RandomState(device)
    if device.type == "cuda":
        state.restore()  # this reseeds cuDNN's dropout, as it will for the pass that follows
    token = _is_rehearsal.set(True)
    try:
        yield
    finally:
        _is_rehearsal.reset(token)
        state.restore()


def is_rehearsal() -> bool:
    return _is_rehearsal.get()
