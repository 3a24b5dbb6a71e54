"""The precision in which to compute, and the proximal layers' large products."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

# Below this many multiplications, oneDNN's call costs more than it saves.
ONEDNN_PRODUCT = 128**3
_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")


def working_dtype(*tensors: Tensor) -> torch.dtype:
    """float64 if any tensor is, otherwise float32: half types are widened."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def no_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """Turn autocast off on the tensor's device, at no cost where it is off already."""
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()


def has_exact_float32(tensor: Tensor) -> bool:
    """Whether float32 products keep all their digits: users can trade them for TF32 or bfloat16."""
    backend: Any = torch.backends.cuda if tensor.is_cuda else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices, outside autograd.

    torch gives these to MKL, which on AMD processors takes twice as long as oneDNN in float32.
    """
    is_large = a.numel() * b.shape[1] >= ONEDNN_PRODUCT and a.dtype == torch.float32
    if not (is_large and a.is_cpu and _HAS_ONEDNN and torch.backends.mkldnn.enabled):
        return a @ b
    weight = b.T if b.T.is_contiguous() else b.contiguous().T
    result: Tensor = torch.ops.mkldnn._linear_pointwise(a, weight, None, "none", [], "")
    return result
