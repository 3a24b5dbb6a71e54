"""The logits of queries against class means: one kernel each way, and the same in torch operations.

Both take `[..., rows, width]` features in float32 or float64, and int64 labels, `[..., rows]`. A
row whose label is no class joins none.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from metaopt.ops.library import has_kernels, without_autograd
from metaopt.ops.precision import no_autocast
from metaopt.ops.transforms import is_mapped_gradient, is_transformed, pull_back_through

_forward = without_autograd("prototype_logits")
_backward = without_autograd("prototype_logits_backward")

_MOST_MULTIPLICATIONS = 1 << 22  # for one task, which gets one thread where BLAS has them all


def logits(
    support: Tensor,
    labels: Tensor,
    features: Tensor,
    ways: int,
    is_cosine: bool,
    scale: float | Tensor,
) -> Tensor:
    """`[..., queries, ways]`, by the kernels wherever plain reverse-mode autograd is at work."""
    tensors = support, labels, features
    (rows, width), queries = support.shape[-2:], features.shape[-2]
    if (
        is_transformed()
        or isinstance(scale, Tensor)
        or has_torch_function(tensors)
        or not has_kernels(tensors)
        or not (rows and queries and 0 < (rows + queries) * width * ways <= _MOST_MULTIPLICATIONS)
    ):
        return logits_in_torch(*tensors, ways, is_cosine, scale)
    result: Tensor
    if torch.is_grad_enabled() and (support.requires_grad or features.requires_grad):
        # A constant, such as a bank of features, may change before the backward pass.
        kept = [own if own.requires_grad else own.clone() for own in tensors]
        result = _Logits.apply(*kept, ways, is_cosine, scale)  # type: ignore[no-untyped-call]
    else:
        result = _forward(*tensors, ways, is_cosine, scale)
    return result


def logits_in_torch(
    support: Tensor,
    labels: Tensor,
    features: Tensor,
    ways: int,
    is_cosine: bool,
    scale: float | Tensor,
) -> Tensor:
    """Differentiable to any order."""
    with no_autocast(features):
        classes = torch.arange(ways, device=labels.device)
        is_member = classes[:, None] == labels.unsqueeze(-2)
        support = support.where(is_member.any(-2).unsqueeze(-1), 0)  # padding may be NaN
        members = is_member.to(support.dtype)
        counts = members.sum(-1, keepdim=True)
        means = (members / counts.clamp(min=1)) @ support
        if is_cosine:
            scores = (means * _inverse_norms(means)) @ features.mT * _inverse_norms(features).mT
        else:
            # Centring keeps the digits that expanding the square would cancel.
            centre = support.detach().sum(-2, True) / counts.sum(-2, True).clamp(min=1)
            features, means = (features - centre).mT, means - centre
            lengths = (means * means).sum(-1, True) + (features * features).sum(-2, True)
            scores = torch.sub(means @ features, lengths, alpha=0.5)
            scale = 2 * scale
        return (scale * scores).masked_fill(counts == 0, -torch.inf).mT


def _inverse_norms(rows: Tensor) -> Tensor:
    """Zero for a zero row, with zero derivatives of every order."""
    squares = (rows * rows).sum(-1, keepdim=True)
    return squares.masked_fill(squares < 1e-24, torch.inf).rsqrt()


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, support: Tensor, labels: Tensor, features: Tensor, *rule: Any) -> Tensor:
        ctx.save_for_backward(support, labels, features)
        ctx.rule = rule
        result: Tensor = _forward(support, labels, features, *rule)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        support, labels, features = ctx.saved_tensors

        def formula(support: Tensor, features: Tensor) -> Tensor:
            return logits_in_torch(support, labels, features, *ctx.rule)

        if torch.is_grad_enabled() or is_mapped_gradient(upstream):
            gradients = pull_back_through(formula, (support, features), upstream)
        else:
            gradients = _backward(upstream, support, labels, features, *ctx.rule[1:])
        return gradients[0], None, gradients[1], None, None, None


@torch.library.register_fake("metaopt::prototype_logits")
def _(support: Tensor, labels: Tensor, features: Tensor, ways: int, *_: Any) -> Tensor:
    return features.new_empty(*features.shape[:-1], ways)


@torch.library.register_fake("metaopt::prototype_logits_backward")
def _(upstream: Tensor, support: Tensor, labels: Tensor, features: Tensor, *_: Any) -> list[Tensor]:
    return [own.new_empty(own.shape) for own in (support, features)]
