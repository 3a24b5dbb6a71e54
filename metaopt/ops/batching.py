"""Registration of operators that take leading batch dimensions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from metaopt.ops.library import operators

Kernel = Callable[..., Any]

_LIBRARY = torch.library.Library("metaopt", "FRAGMENT")


def batch_first(size: int, dims: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """The arguments, with the mapped dimension in front of every tensor."""

    def lead(arg: Any, dim: Any) -> Any:
        if not isinstance(arg, Tensor):
            return arg
        return arg.expand(size, *arg.shape) if dim is None else arg.movedim(dim, 0)

    return [lead(arg, dim) for arg, dim in zip(args, dims, strict=True)]


def register(name: str, fake: Kernel, vmap: Kernel | None = None) -> None:
    """Let `torch.compile` trace an operator, and `vmap` give it one more leading dimension."""

    def add_dimension(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, int]:
        return getattr(operators, name)(*batch_first(info.batch_size, dims, args)), 0

    torch.library.register_fake(f"metaopt::{name}", fake, lib=_LIBRARY)
    torch.library.register_vmap(f"metaopt::{name}", vmap or add_dimension, lib=_LIBRARY)


def define(schema: str, kernel: Kernel, fake: Kernel, vmap: Kernel | None = None) -> None:
    """Make a Python function an operator, which `torch.compile` and `vmap` do not look into.

    It may then loop and raise on its data. A call costs a fraction of `custom_op`'s.
    """
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    register(name, fake, vmap)
