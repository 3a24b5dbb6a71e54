"""Replays random draws, so that two passes see the same dropout masks and augmentations."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from metaopt._capture import is_captured

_is_rehearsal = ContextVar("is_rehearsal", default=False)
_rewinds: ContextVar[list[None] | None] = ContextVar("rewinds", default=None)


class RandomState:
    """The global generators of torch (on the CPU and on `device`), Python and NumPy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._torch = torch.get_rng_state()
        self._accelerator = None
        if device.type != "cpu" and not is_captured(device):
            self._accelerator = torch.get_device_module(device).get_rng_state(device)
        self._python = random.getstate()
        self._numpy = np.random.get_state()  # noqa: NPY002

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        if self._accelerator is not None:
            module, rewinds = torch.get_device_module(self._device), _rewinds.get()
            if rewinds == [] and not torch.equal(
                module.get_rng_state(self._device), self._accelerator
            ):
                rewinds.append(None)
            module.set_rng_state(self._accelerator, self._device)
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
        with refusing_captured_draws(device):
            yield
    finally:
        _is_rehearsal.reset(token)
        state.restore()


def is_rehearsal() -> bool:
    return _is_rehearsal.get()


@contextmanager
def noting_rewinds() -> Iterator[list[None]]:
    """The list stays empty unless the block takes back a draw of the GPU's generator."""
    rewinds: list[None] = []
    token = _rewinds.set(rewinds)
    try:
        yield rewinds
    finally:
        _rewinds.reset(token)


def refusing_captured_draws(device: torch.device) -> AbstractContextManager[object]:
    """In the user's own capture, two passes would silently get different draws."""
    return _RefuseDraws() if is_captured(device) and _rewinds.get() is None else nullcontext()  # type: ignore[no-untyped-call]


class _RefuseDraws(TorchDispatchMode):
    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            names = [argument.name for argument in func._schema.arguments]
            given = {**dict(zip(names, args, strict=False)), **kwargs}
            if "dropout_p" not in names or given.get("dropout_p"):
                raise RuntimeError(
                    f"{func} draws random numbers, which metaopt cannot repeat inside a CUDA "
                    "graph: call the step outside torch.cuda.graph"
                )
        return func(*args, **kwargs)
