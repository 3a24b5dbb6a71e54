"""The CCA layer's running moments, and the fixed map that eval mode takes from them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from metaopt.ops.batching import batch_first, define
from metaopt.ops.cca import SETTINGS
from metaopt.ops.cca_newton import ACCEPTABLE_RESIDUAL
from metaopt.ops.cca_objective import cholesky
from metaopt.ops.cca_solver import Settings


def _track(
    running_mean: Tensor,
    running_covariance: Tensor,
    batches: Tensor,
    last_report: Tensor,
    mean: Tensor,
    covariance: Tensor,
    report: Tensor,
    momentum: float,
) -> None:
    """Move the running moments towards the batch's, averaged over its separate problems."""
    outer = batches.dim()
    if mean.dim() > outer + 1:
        if not mean.numel():
            return
        mean, covariance = mean.flatten(outer, -2), covariance.flatten(outer, -3)
        mean, covariance = mean.mean(outer), covariance.mean(outer)
        report = report.flatten(outer, -2).amax(outer)
    last_report.copy_(report)
    # The first batches are averaged evenly, so the initial values leave no trace.
    weight = (1 / (batches + 1).to(mean.dtype)).clamp_min_(momentum).unsqueeze(-1)
    if mean.is_cpu:
        batches.add_(1)
    else:  # A failure on the device has not been raised, so it must be masked here.
        solved = report[..., 1] <= ACCEPTABLE_RESIDUAL
        mean = torch.where(solved[..., None], mean, running_mean)
        covariance = torch.where(solved[..., None, None], covariance, running_covariance)
        batches.add_(solved)
    running_mean.lerp_(mean, weight)
    running_covariance.lerp_(covariance, weight.unsqueeze(-1))
    torch.autograd.graph.increment_version(running_covariance)


def _track_mapped(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[None, None]:
    buffers, mapped = list(args[:4]), [dim is not None for dim in dims[:4]]
    batch = batch_first(info.batch_size, dims[4:], args[4:])
    if all(mapped):
        buffers = batch_first(info.batch_size, dims[:4], buffers)
    elif any(mapped):
        raise RuntimeError("vmap must map all of CCAProx's buffers, or none")
    else:  # Shared buffers take the average, as they do over any other leading dimension.
        batch[:3] = [tensor.movedim(0, buffers[2].dim()) for tensor in batch[:3]]
    torch.ops.metaopt.cca_track(*buffers, *batch)
    return None, None


define(
    "cca_track(Tensor(a!) running_mean, Tensor(b!) running_covariance, Tensor(c!) batches, "
    "Tensor(d!) last_report, Tensor mean, Tensor covariance, Tensor report, float momentum) -> ()",
    _track,
    lambda *_: None,
    _track_mapped,
)


def _regression(covariance: Tensor, given: slice, missing: slice, ridge: float) -> Tensor:
    """The matrix that predicts one centred view from the other."""
    block = covariance[..., given, given]
    variance = block.diagonal(0, -2, -1).mean(-1)[..., None, None]
    variance = torch.where(variance > 0, variance, 1)
    factor = cholesky(block / variance, ridge)
    return torch.cholesky_solve(covariance[..., given, missing] / variance, factor)


def _solve_population(covariance: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    rows = covariance.new_full(covariance.shape[:-2], math.inf)
    shift = torch.ops.metaopt.cca_solve(covariance, rows, *settings)[0]
    x, y = slice(settings.split), slice(settings.split, None)
    fill = torch.zeros_like(shift)
    fill[..., x, y] = _regression(covariance, x, y, settings.ridge)
    fill[..., y, x] = _regression(covariance, y, x, settings.ridge)
    return shift, fill


# For each running covariance: what its maps were made from, and the maps.
_solved = WeakIdKeyDictionary()


def _fixed_maps(covariance: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    """``M - I`` for an endless batch, and the regressions of each view on the other."""
    key, copy, maps = _solved.get(covariance, (None, None, None))
    version = None if covariance.is_inference() else covariance._version
    current = settings, covariance.data_ptr(), version
    # Only the values show a write through ``.data``, but reading them would wait for a GPU.
    by_value = covariance.is_cpu or version is None
    if key != current or (by_value and not torch.equal(copy, covariance)):
        maps = _solve_population(covariance, Settings(*settings))
        _solved[covariance] = current, covariance.clone(), maps
    return maps[0].clone(), maps[1].clone()


def _fake_fixed_maps(covariance: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return covariance.new_empty(covariance.shape), covariance.new_empty(covariance.shape)


define(
    f"cca_fixed_maps(Tensor covariance, {SETTINGS}) -> (Tensor, Tensor)",
    _fixed_maps,
    _fake_fixed_maps,
)

track = torch.ops.metaopt.cca_track.default


def fixed_maps(covariance: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """Eval mode's two matrices, solved for again only when the arguments have changed."""
    shift, fill = torch.ops.metaopt.cca_fixed_maps.default(covariance, *settings)
    return shift, fill
