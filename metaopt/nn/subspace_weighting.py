"""A differentiable choice among subspaces, or among any other candidates for a task."""

import torch
from torch import Tensor, nn

from metaopt.nn._checks import check_floating, check_tensor
from metaopt.ops.library import compute_dtype
from metaopt.ops.subspace_weighting import weighted_loss

_FULL_PRECISION = (torch.float32, torch.float64)


def subspace_weighting(
    support_losses: Tensor, query_losses: Tensor, temperature: float | Tensor
) -> Tensor:
    """The function behind `SubspaceWeighting`."""
    check_floating("support_losses", support_losses)
    check_floating("query_losses", query_losses)
    check_tensor("query_losses", query_losses, support_losses.device)
    shape, dtype = support_losses.shape, support_losses.dtype
    if shape != query_losses.shape or not shape or not shape[-1]:
        raise ValueError(
            "support_losses and query_losses must have one shape, [..., subspaces], with at least "
            f"one subspace, but they have {list(shape)} and {list(query_losses.shape)}"
        )
    if dtype is not query_losses.dtype or dtype not in _FULL_PRECISION:
        dtype = torch.promote_types(dtype, query_losses.dtype)
        wide = (losses.to(compute_dtype(dtype)) for losses in (support_losses, query_losses))
        return subspace_weighting(next(wide), next(wide), temperature).to(dtype)
    _check_temperature(temperature)
    if isinstance(temperature, Tensor):
        temperature = temperature.reshape(()).to(support_losses)
    return weighted_loss(support_losses, query_losses, temperature)


class SubspaceWeighting(nn.Module):
    """Maps support and query losses, both `[..., subspaces]`, to one loss for each task::

        loss = sum_k softmax(-support / temperature)_k * query_k

    Gradients reach both losses, and the temperature if it is a tensor or an `nn.Parameter`. A
    subspace with an infinite or NaN loss gets no weight and a zero gradient. If that is true of all
    of a task's subspaces, its loss is NaN and its gradients are zero.

    Example:
        >>> support, query = torch.tensor([[0.1, 0.1, torch.nan], [1.0, 3.0, torch.inf]])
        >>> SubspaceWeighting(temperature=1e-5)(support, query)
        tensor(2.)

    Reference: Jiang, Kwok and Zhang, "Subspace Learning for Effective Meta-Learning", ICML 2022.
    """

    temperature: float | Tensor

    def __init__(self, temperature: float | Tensor) -> None:
        super().__init__()
        _check_temperature(temperature)
        if isinstance(temperature, Tensor) and not isinstance(temperature, nn.Parameter):
            self.register_buffer("temperature", temperature)
        else:
            self.temperature = temperature

    def forward(self, support_losses: Tensor, query_losses: Tensor) -> Tensor:
        return subspace_weighting(support_losses, query_losses, self.temperature)

    def extra_repr(self) -> str:
        return "" if isinstance(self.temperature, Tensor) else f"temperature={self.temperature}"


def _check_temperature(temperature: float | Tensor) -> None:
    if isinstance(temperature, Tensor):
        if temperature.numel() != 1:
            raise ValueError(f"temperature must be one number, not {list(temperature.shape)}")
        # Where reading it would wait for a device or break a trace, a bad value gives NaN.
        is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
        if is_traced or not temperature.is_cpu:
            return
        temperature = temperature.item()
    if not temperature > 0:
        raise ValueError(f"temperature must be positive, not {temperature!r}")
