"""The CCA layer's running moments, and the fixed map that eval mode takes from them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from metaopt._capture import is_captured
from metaopt.ops.batching import batch_first, define
from metaopt.ops.cca import SETTINGS, check, solve_unchecked
from metaopt.ops.cca_newton import ACCEPTABLE_RESIDUAL
from metaopt.ops.cca_objective import cholesky
from metaopt.ops.cca_solver import Settings
from metaopt.ops.library import operators


def _track(
    running_mean: Tensor,
    running_covariance: Tensor,
    last_report: Tensor,
    batches: Tensor,
    mean: Tensor,
    covariance: Tensor,
    report: Tensor,
    momentum: float,
) -> None:
    """Move the running moments towards the batch's, averaged over its separate problems."""
    outer = running_mean.dim() - 1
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
        batches.add_(solved if batches.dim() else solved.all())
    running_mean.lerp_(mean, weight)
    running_covariance.lerp_(covariance, weight.unsqueeze(-1))


def _track_mapped(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[None, None]:
    """The counter may be shared by buffers that are mapped."""
    buffers, mapped = list(args[:4]), [dim is not None for dim in dims[:4]]
    batch = batch_first(info.batch_size, dims[4:], args[4:])
    if all(mapped[:3]):
        count = sum(mapped)
        buffers[:count] = batch_first(info.batch_size, dims[:count], buffers[:count])
    elif any(mapped):
        raise RuntimeError("vmap must map all of CCAProx's floating-point buffers, or none")
    else:  # Shared buffers take the average, as they do over any other leading dimension.
        batch[:3] = [tensor.movedim(0, buffers[0].dim() - 1) for tensor in batch[:3]]
    operators.cca_track(*buffers, *batch)
    return None, None


define(
    "cca_track(Tensor(a!) running_mean, Tensor(b!) running_covariance, "
    "Tensor(c!) last_report, Tensor(d!) batches, Tensor mean, Tensor covariance, Tensor report, "
    "float momentum) -> ()",
    _track,
    lambda *_: None,
    _track_mapped,
)


def _regression(covariance: Tensor, given: slice, missing: slice, ridge: float) -> Tensor:
    """The matrix that predicts one centred view from the other."""
    block = covariance[..., given, given]
    variance = block.diagonal(0, -2, -1).mean(-1)[..., None, None]
    variance = torch.where(variance > 0, variance, 1)
    factor = cholesky(block / variance, ridge, check=not is_captured(covariance.device))
    return torch.cholesky_solve(covariance[..., given, missing] / variance, factor)


def _solve_population(covariance: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    rows = covariance.new_full(covariance.shape[:-2], math.inf)
    shift, _, report = solve_unchecked(covariance, rows, *settings)
    if not is_captured(covariance.device):  # The maps are kept, so no later solve would raise.
        check(covariance, rows, report)
    x, y = slice(settings.split), slice(settings.split, None)
    fill = torch.zeros_like(shift)
    fill[..., x, y] = _regression(covariance, x, y, settings.ridge)
    fill[..., y, x] = _regression(covariance, y, x, settings.ridge)
    return shift, fill


# For each owner: the settings and covariance that it asked about last, and their maps.
_solved = WeakIdKeyDictionary()


def _fixed_maps(owner: Tensor, covariance: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    """`M - I` for an endless batch, and the regressions of each view on the other."""
    if is_captured(covariance.device):
        return _solve_population(covariance, Settings(*settings))
    # Values are compared, because buffers get copied, and written through `.data`.
    shape, first = covariance.shape, covariance[(0,) * (covariance.dim() - 2)]
    if covariance.dim() > 2 and (covariance == first).all():
        covariance = first
    key, copy, maps = _solved.get(owner, (None, None, None))
    if key != (settings, covariance.device) or not torch.equal(copy, covariance):
        maps = _solve_population(covariance, Settings(*settings))
        _solved[owner] = (settings, covariance.device), covariance.clone(), maps
    shift, fill = (m.expand(shape).clone(memory_format=torch.contiguous_format) for m in maps)
    return shift, fill


def _fake_fixed_maps(owner: Tensor, covariance: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return covariance.new_empty(covariance.shape), covariance.new_empty(covariance.shape)


def _fixed_maps_mapped(
    info: Any, dims: Sequence[int], owner: Tensor, *args: Any
) -> tuple[Any, int]:
    return operators.cca_fixed_maps(owner, *batch_first(info.batch_size, dims[1:], args)), 0


define(
    f"cca_fixed_maps(Tensor owner, Tensor covariance, {SETTINGS}) -> (Tensor, Tensor)",
    _fixed_maps,
    _fake_fixed_maps,
    _fixed_maps_mapped,
)

track = operators.cca_track.default


def fixed_maps(owner: Tensor, covariance: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """Eval mode's two matrices. They are kept for as long as `owner`, any tensor, lives."""
    shift, fill = operators.cca_fixed_maps.default(owner, covariance, *settings)
    return shift, fill
