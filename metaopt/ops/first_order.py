"""Makes a second derivative through a hand-written backward pass raise."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from metaopt._trees import replace_tensors, tensors_in

_Gradients = TypeVar("_Gradients")


def first_order_only(message: str, gradients: _Gradients, sources: Sequence[Tensor]) -> _Gradients:
    """Ties `gradients` to all they depend on, so that no second derivative can skip the error.

    `once_differentiable` does not: `autograd.grad` passes it by and returns a wrong result.
    """
    if not torch.is_grad_enabled():
        return gradients
    tensors = tensors_in(gradients)
    tied = _Tie.apply(message, len(tensors), *tensors, *sources)  # type: ignore[no-untyped-call]
    result: _Gradients = replace_tensors(gradients, tied)
    return result


class _Tie(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.clone() for tensor in tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.message = inputs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(ctx.message)
