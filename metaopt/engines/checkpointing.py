"""Activation checkpointing runs a block again during backward, outside whatever surrounded it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def may_run_again() -> bool:
    """Whether hooks take the tensors that autograd saves, as they do in a checkpointed block."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


class WithoutRecomputation(TorchFunctionMode):
    """Keeps the activations of checkpointed blocks, for a pass that could not be repeated."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if not may_run_again():
            return func(*args, **(kwargs or {}))
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            return func(*args, **(kwargs or {}))
