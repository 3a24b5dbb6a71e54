"""A linear layer whose weights need no gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from metaopt.ops.precision import product


class FrozenLinear(nn.Linear):
    """Like `nn.Linear`, but float32 products on a CPU take the faster library, in backward too."""

    def forward(self, input: Tensor) -> Tensor:
        is_plain = not (
            torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active()
        )
        if not (is_plain and input.is_cpu and input.dtype is torch.float32):
            return F.linear(input, self.weight, self.bias)
        rows = _times(input.reshape(-1, self.in_features), self.weight.T)
        if self.bias is not None:
            rows += self.bias
        return rows.view(*input.shape[:-1], -1)


class _Product(torch.autograd.Function):
    """`rows @ constant`. Its backward is itself, so it has derivatives of every order."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, constant: Tensor) -> Tensor:
        ctx.save_for_backward(constant)
        return product(rows, constant)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _times(gradient, ctx.saved_tensors[0].T), None


def _times(rows: Tensor, constant: Tensor) -> Tensor:
    result: Tensor = _Product.apply(rows, constant)  # type: ignore[no-untyped-call]
    return result
