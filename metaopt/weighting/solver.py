"""What the weightings that solve for the weights from a Gram matrix share."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

# Summing a long gradient's products leaves a float64 Gram matrix with errors of up to about this.
_FINEST_RESOLUTION = 1e-14


class Solver(nn.Module, ABC):
    """A weighting without state, which solves in float64 on the Gram matrix's device."""

    def forward(self, gram: Tensor) -> Tensor:
        """`[..., T]` weights from `[..., T, T]` inner products, or NaN if any is not finite."""
        check_gram(gram)
        resolution = max(torch.finfo(gram.dtype).eps, _FINEST_RESOLUTION)
        return unstacked(self.solve(stacked(gram), resolution), like=gram)

    @abstractmethod
    def solve(self, grams: Tensor, resolution: float) -> Tensor:
        """The weights for a stack of matrices, whose relative error is `resolution`."""


def check_gram(gram: Tensor) -> None:
    if not isinstance(gram, Tensor) or not gram.is_floating_point():
        found = gram.dtype if isinstance(gram, Tensor) else type(gram).__name__
        raise TypeError(f"the Gram matrix must be a floating-point tensor, not {found}")
    if gram.ndim < 2 or gram.shape[-1] != gram.shape[-2] or not gram.numel():
        raise ValueError(
            "a weighting takes the [tasks, tasks] Gram matrix `gradients @ gradients.T` of at "
            f"least one task, not a tensor of shape {tuple(gram.shape)}"
        )


def stacked(gram: Tensor) -> Tensor:
    grams = gram.detach().reshape(-1, *gram.shape[-2:])
    return (grams.cpu() if grams.is_mps else grams).double()  # MPS has no float64


def unstacked(weights: Tensor, like: Tensor) -> Tensor:
    return weights.to(like).view(like.shape[:-1])
