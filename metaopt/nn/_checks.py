"""Argument checks that the proximal layers share."""

import torch
from torch import Tensor

from metaopt._checks import check_count, check_positive


def check_lam(lam: float) -> float:
    if isinstance(lam, Tensor) and lam.requires_grad:
        raise TypeError("lam is not learnable: pass a number")
    return check_positive("lam", lam)


def check_momentum(momentum: float) -> float:
    if momentum is None or not 0 <= momentum <= 1:
        raise ValueError(f"momentum must be a number between 0 and 1, not {momentum!r}")
    return momentum


def check_tensor(name: str, tensor: object, device: torch.device | None = None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device}, not on {tensor.device}")


def check_floating(name: str, tensor: Tensor, min_dims: int = 0) -> None:
    check_tensor(name, tensor)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, not {tensor.dtype}")
    if tensor.dim() < min_dims:
        layout = "[..., rows, columns]" if min_dims == 2 else "[..., columns]"
        raise ValueError(f"{name} must have shape {layout}, not {list(tensor.shape)}")


def check_mask(mask: Tensor | None, view: Tensor) -> None:
    if mask is None:
        return
    check_tensor("mask", mask, view.device)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be boolean, with True for the real rows, not {mask.dtype}")
    if mask.shape != (rows := view.shape[:-1]):
        raise ValueError(f"mask must have shape {list(rows)}, not {list(mask.shape)}")


def check_rank(rank: int | None, dim_x: int, dim_y: int) -> int:
    """The rank to use: the narrower width, unless one is given."""
    narrower = min(dim_x, dim_y)
    if narrower < 1:
        raise ValueError("each view needs at least one column")
    if rank is None:
        return narrower
    check_count("rank", rank)
    if rank > narrower:
        raise ValueError(f"rank {rank} is larger than the narrower view's {narrower} columns")
    return rank


def check_same_rows(x: Tensor, y: Tensor) -> None:
    if x.shape[:-1] != y.shape[:-1]:
        raise ValueError(
            f"x and y must have the same rows, but their shapes are {list(x.shape)} and "
            f"{list(y.shape)}"
        )
    check_tensor("y", y, x.device)


def check_views(x: Tensor, y: Tensor, rank: int | None) -> int:
    """Check that two views describe the same samples, and return the rank to use."""
    check_floating("x", x, min_dims=2)
    check_floating("y", y, min_dims=2)
    check_same_rows(x, y)
    return check_rank(rank, x.shape[-1], y.shape[-1])
