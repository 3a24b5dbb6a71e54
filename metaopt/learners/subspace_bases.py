"""Where MUSML's subspaces start: around the model's own weights, and apart from each other."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from metaopt.ops.library import compute_dtype

_OFFSET = 0.1  # of a subspace's start from the model, relative to its columns' deviations
_NORM_OF_ZEROS = 0.1  # stands in for the norm of a tensor of zeros


def initial_bases(weights: Sequence[Tensor], count: int, dim: int, spread: float) -> list[Tensor]:
    """For each weight, `[count, dim, *shape]`. A subspace's start is the mean of its columns.

    Every column is the weights plus a random deviation, `spread` times as large tensor by tensor.
    A subspace's deviations nearly cancel, so it starts near the model, and differs from the others
    in where it can go.

    A line has no such room, so with `dim=1` the starts themselves are that far apart: two lines are
    at right angles at `spread=1`. They also start short. A long line is slow to turn, and one that
    points away from its tasks cannot pass through zero, where its inner steps vanish.
    """
    wide = [weight.to(compute_dtype(weight.dtype)) for weight in weights]
    if is_zero := not any(weight.any() for weight in wide):
        # Opposite deviations from zero would span the same line.
        wide = [own[0] for own in _deviations(wide, 2)]
    offsets, length = [own.unsqueeze(1) for own in _deviations(wide, count)], 1.0
    if dim > 1:
        turns = zip(*(_deviations(wide, dim) for _ in range(count)), strict=True)
        offsets = [_OFFSET * own + torch.stack(t) for own, t in zip(offsets, turns, strict=True)]
    elif count > 1 and not is_zero:
        length = 1 / (1 + 15 * spread**2)
    return [
        (length * (centre + spread * offset)).to(weight.dtype).contiguous()
        for weight, centre, offset in zip(weights, wide, offsets, strict=True)
    ]


def keep_padding_rows(model: nn.Module, params: Sequence[Tensor], bases: Sequence[Tensor]) -> None:
    """An embedding's padding row gets no gradient, so training would never undo its deviations."""
    by_id = {id(param): basis for param, basis in zip(params, bases, strict=True)}
    for module in model.modules():
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            continue
        if (row := module.padding_idx) is not None and id(module.weight) in by_id:
            by_id[id(module.weight)][:, :, row] = module.weight.detach()[row]


def _deviations(weights: Sequence[Tensor], count: int) -> list[Tensor]:
    """`count` random vectors as large as the weights, at right angles to them, with mean zero."""
    if count == 1:
        return [torch.zeros_like(weight).unsqueeze(0) for weight in weights]
    flat = [weight.flatten() for weight in weights]
    norms = [own.norm().item() or _NORM_OF_ZEROS for own in flat]
    noise = [own.new_empty(count, len(own)).normal_() for own in flat]
    noise = [
        (own - own.mean(0)) * norm / max(1, own.shape[1]) ** 0.5
        for own, norm in zip(noise, norms, strict=True)
    ]
    square = sum(own.square().sum().item() for own in flat)
    if square > 0 and sum(map(len, flat)) > 1:
        pairs = list(zip(noise, flat, strict=True))
        along = sum((own * weight).sum(1, keepdim=True) for own, weight in pairs) / square
        noise = [own - along * weight for own, weight in pairs]
    wanted = count * (square or sum(norm**2 for norm in norms))
    scale = (wanted / sum(own.square().sum().item() for own in noise)) ** 0.5
    return [(own * scale).view(count, *w.shape) for own, w in zip(noise, weights, strict=True)]
