"""Watches every Python value that a simple forward pass can read, so it need not be traced again.

The names in the code's instructions bound what it can read. If all of them lead to submodules,
parameters, immutable values, traced torch functions or more code of this kind, the same values give
the same trace. Any other code gets no guard, and is traced at every call.
"""

import dis
from collections.abc import Iterator
from inspect import getattr_static
from itertools import chain, repeat
from operator import is_, methodcaller
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from metaopt.engines.survey import Survey
from metaopt.engines.tracing import TRACED_FUNCTIONS, TRACED_NAMES

_NAMESPACES = (torch, nn, nn.functional)
_BUILTINS = {"enumerate", "len", "range", "zip"}
_REGISTRIES = ("_modules", "_parameters", "_buffers")
_HARMLESS_SPECIAL_METHODS = {"__init__", "__repr__", "__annotate__", "__annotate_func__"}
_ABSENT = object()
_VALUES = methodcaller("values")


class _Opaque(Exception):
    """The code may read something that cannot be watched."""


class Guard:
    """Says whether everything that a model and its loss can read is as it was."""

    @staticmethod
    def of(survey: Survey) -> "Guard | None":
        try:
            return Guard(survey)
        except (_Opaque, ValueError):  # the second is from an empty closure cell
            return None

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._entries: dict[tuple[int, str], dict[str, Any]] = {}
        self._attributes: dict[tuple[int, str], object] = {}
        self._followed: set[object] = set()
        for module in survey.modules:
            _check_special_methods(type(module))
            self._watch_attribute(module, "__class__")
            # These two keep plain values as attributes, and read them by key.
            is_keyed = isinstance(module, nn.ParameterDict | nn.ParameterList)
            for name in vars(module) if is_keyed else _REGISTRIES:
                self._watch_entry(vars(module), name)
        self._follow_attribute("forward")
        if not isinstance(survey.loss_fn, nn.Module):
            self._follow_value(survey.loss_fn)

        self._registries = [vars(module)[name] for module in survey.modules for name in _REGISTRIES]
        self._dicts, self._keys = list(self._entries.values()), [key for _, key in self._entries]
        self._owners = list(self._attributes.values())
        self._names = [name for _, name in self._attributes]
        self._values, self._types = self._read(), self._read_types()

    def holds(self, survey: Survey) -> bool:
        if survey.model is not self._survey.model or survey.loss_fn is not self._survey.loss_fn:
            return False
        values = self._read()
        return (
            len(values) == len(self._values)
            and all(map(is_, values, self._values))
            and self._read_types() == self._types
        )

    def _read(self) -> list[object]:
        return [
            *map(dict.get, self._dicts, self._keys, repeat(_ABSENT)),
            *map(getattr, self._owners, self._names, repeat(_ABSENT)),
            *chain.from_iterable(filter(None, self._registries)),
            *chain.from_iterable(map(_VALUES, filter(None, self._registries))),
        ]

    def _read_types(self) -> list[tuple[torch.Size, torch.dtype]]:
        return [(param.shape, param.dtype) for param in self._survey.params]

    def _watch_entry(self, entries: dict[str, Any], key: str) -> object:
        self._entries[id(entries), key] = entries
        return entries.get(key, _ABSENT)

    def _watch_attribute(self, owner: object, name: str) -> object:
        self._attributes[id(owner), name] = owner
        return getattr(owner, name, _ABSENT)

    def _follow_value(self, value: object) -> None:
        if isinstance(value, tuple):
            for item in value:
                self._follow_value(item)
        elif not (
            value is None
            or isinstance(value, int | float | str | torch.dtype)
            or any(value is known for known in chain(_NAMESPACES, TRACED_FUNCTIONS))
        ):
            if not isinstance(value, FunctionType):
                raise _Opaque
            self._follow_function(value)

    def _follow_function(self, function: FunctionType) -> None:
        if function in self._followed:
            return
        self._followed.add(function)
        if function.__kwdefaults__ or vars(function):
            raise _Opaque
        self._watch_attribute(function, "__code__")  # reloading replaces it in place
        self._follow_value(self._watch_attribute(function, "__defaults__"))
        for cell in function.__closure__ or ():
            self._follow_value(self._watch_attribute(cell, "cell_contents"))
        for instruction in _instructions(function.__code__):
            name = instruction.argval
            if instruction.opname == "LOAD_GLOBAL":
                value = self._watch_entry(function.__globals__, name)
                if value is not _ABSENT or name not in _BUILTINS:
                    self._follow_value(value)
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                self._follow_attribute(name)
            elif (
                instruction.opcode in dis.hasname
                or instruction.opname in ("STORE_SUBSCR", "DELETE_SUBSCR")
                or (instruction.opname == "STORE_DEREF" and name in function.__code__.co_freevars)
            ):
                raise _Opaque

    def _follow_attribute(self, name: str) -> None:
        """The instruction does not say whose attribute it is, so every module's is followed."""
        if name in self._followed:
            return
        self._followed.add(name)
        is_known = name in TRACED_NAMES or name in ("nn", "functional")
        for namespace in _NAMESPACES:
            if name in vars(namespace):
                self._watch_entry(vars(namespace), name)
        for module in self._survey.modules:
            is_known |= any(name in vars(module)[registry] for registry in _REGISTRIES)
            value = getattr_static(module, name, _ABSENT)
            if value is _ABSENT:
                continue
            self._watch_entry(vars(module), name)
            self._watch_attribute(type(module), name)
            if value is not vars(nn.Module).get(name, _ABSENT):
                is_known = True
                self._follow_value(value)
        if not is_known:
            raise _Opaque


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _check_special_methods(kind: type) -> None:
    """Those of torch's containers read only their registries. A user's could read anything."""
    for base in kind.__mro__:
        if base.__module__.startswith("torch.nn.modules.") or base is object:
            continue
        for name, value in vars(base).items():
            is_special = name.startswith("__") and isinstance(value, FunctionType)
            if is_special and name not in _HARMLESS_SPECIAL_METHODS:
                raise _Opaque
