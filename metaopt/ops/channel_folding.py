"""Runs an operator on images under vmap, by laying the runs' channels side by side.

The result stays channels-last, so a chain of such operators copies no activation.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

is_mapped = torch._C._are_functorch_transforms_active


def over_runs(
    operator: Callable[..., Tensor], images: Tensor, *by_channel: Tensor | None, runs: int = 1
) -> Tensor:
    """`operator(runs, images, *by_channel)`, called once for all runs of any enclosing vmap.

    `images` and the result have their channels second, and the other tensors first.
    """
    if not is_mapped():
        return operator(runs, images, *by_channel)
    result: Tensor = _Fold.apply(operator, runs, images, *by_channel)  # type: ignore[no-untyped-call]
    return result


class _Fold(torch.autograd.Function):
    """Only its vmap rule is used. Autograd records what that calls."""

    @staticmethod
    def forward(*_: Any) -> Tensor:
        raise NotImplementedError("no operand differs between the runs of a vmap")

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def vmap(
        info: Any,
        dims: Sequence[int | None],
        operator: Callable[..., Tensor],
        runs: int,
        images: Tensor,
        *by_channel: Tensor | None,
    ) -> tuple[Tensor, int]:
        def fold(tensor: Tensor, dim: int | None, channels: int) -> Tensor:
            if dim is None:
                tensor, dim = tensor.expand(info.batch_size, *tensor.shape), 0
            return tensor.movedim(dim, channels).flatten(channels, channels + 1)

        pairs = zip(by_channel, dims[3:], strict=True)
        others = [None if own is None else fold(own, dim, 0) for own, dim in pairs]
        result = over_runs(operator, fold(images, dims[2], 1), *others, runs=runs * info.batch_size)
        return result.unflatten(1, (info.batch_size, -1)), 1


def unmapped(tensor: Tensor) -> Tensor:
    """The tensor of all runs. Under vmap, only that has a version and a place in the graph."""
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def requires_grad(tensor: Tensor) -> bool:
    """Under vmap too, where the model itself may not ask."""
    with torch._C.DisableTorchFunction():
        return unmapped(tensor).requires_grad
