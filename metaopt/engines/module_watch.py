"""Finds the modules that user code calls. An optimizer knows none, so this takes a global hook."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.nn.modules.module import _global_forward_pre_hooks

_Watch = TypeVar("_Watch", bound="ModuleWatch")


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.watches: list[ModuleWatch] = []


_thread = _ThreadState()
_watched: set[int] = set()  # the ids of modules, in a form that compiled code can read


class ModuleWatch(ABC):
    """Inside its block, meets every module that this thread calls, once and before it runs."""

    def __init__(self) -> None:
        self._seen: set[nn.Module] = set()

    @abstractmethod
    def meet(self, modules: list[nn.Module]) -> None: ...

    def __enter__(self: _Watch) -> _Watch:
        _thread.watches.append(self)
        _set_hook(True)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        _thread.watches.remove(self)
        _set_hook(is_watched())
        if not is_watched():
            _watched.difference_update(map(id, self._seen))


@_disable_dynamo  # unlike torch.compiler.disable, this does not import the compiler
def _introduce(module: nn.Module) -> None:
    for watch in _thread.watches:
        if module not in watch._seen:
            unseen = [each for each in module.modules() if each not in watch._seen]
            watch._seen.update(unseen)
            _watched.update(map(id, unseen))
            watch.meet(unseen)


def _before_forward(module: nn.Module, _: object) -> None:
    # This breaks a compiled graph, so there it is left to new modules that have buffers.
    if not torch.compiler.is_compiling() or (module._buffers and id(module) not in _watched):
        _introduce(module)


def _set_hook(is_on: bool) -> None:
    # torch.compile guards on a hook's key, and registering would give it a new one at every step.
    key = -threading.get_ident()
    if is_on:
        _global_forward_pre_hooks[key] = _before_forward
    else:
        _global_forward_pre_hooks.pop(key, None)


def is_watched() -> bool:
    return bool(_thread.watches)


@contextmanager
def watches_paused() -> Iterator[None]:
    """For the engines, which work on copies of the buffers and treat any hook as an obstacle."""
    _set_hook(False)
    try:
        yield
    finally:
        _set_hook(is_watched())
