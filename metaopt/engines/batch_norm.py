"""Batch norm with the statistics of a task's support set."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import TypeAlias

import torch
from torch import Tensor, nn

from metaopt._trees import map_tensors

BatchNorm: TypeAlias = nn.modules.batchnorm._BatchNorm
Statistics: TypeAlias = dict[BatchNorm, list[tuple[Tensor, Tensor]]]
"""For each of some layers, a mean and a variance for each of its calls in a pass."""


def norms_with_statistics(modules: Iterable[nn.Module]) -> list[BatchNorm]:
    return [m for m in modules if isinstance(m, BatchNorm) and m.running_mean is not None]


@contextmanager
def modes_restored(modules: Sequence[nn.Module]) -> Iterator[None]:
    before = [module.training for module in modules]
    try:
        yield
    finally:
        for module, mode in zip(modules, before, strict=True):
            module.training = mode


@contextmanager
def in_mode(modules: Sequence[nn.Module], training: bool) -> Iterator[None]:
    """Sets these modules' mode, and not their children's, for a while."""
    with modes_restored(modules):
        for module in modules:
            module.training = training
        yield


@contextmanager
def recording_statistics(norms: Sequence[BatchNorm]) -> Iterator[Statistics]:
    """Gives the mean and variance of the batch that passes through each layer.

    The variance is the biased one, so that eval mode then reproduces that pass exactly.
    """
    statistics: Statistics = {}

    def record(norm: BatchNorm, inputs: tuple[Tensor, ...]) -> None:
        assert norm.running_mean is not None
        x = inputs[0].to(norm.running_mean.dtype)
        mean = x.mean(dims := [0, *range(2, x.dim())], keepdim=True)
        # var_mean is several times slower on a CPU.
        statistics.setdefault(norm, []).append((mean.flatten(), (x - mean).square().mean(dims)))

    with in_mode(norms, training=True), ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(record))
        yield statistics


@contextmanager
def using_statistics(norms: Sequence[BatchNorm], statistics: Statistics) -> Iterator[None]:
    """Layers that have `statistics` use them, differentiably. None of `norms` advances."""

    turns = {norm: cycle(calls) for norm, calls in statistics.items()}

    def use_next(norm: BatchNorm, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        (x, *others), own = inputs, next(turns[norm])
        norm.running_mean, norm.running_var = (statistic.detach() for statistic in own)
        if not torch.is_grad_enabled():
            return inputs
        # torch treats running statistics as constants. This map is the identity, and has the
        # derivative that is missing.
        mean, variance = (statistic.view(-1, *[1] * (x.dim() - 2)) for statistic in own)
        scale = ((variance.detach() + norm.eps) / (variance + norm.eps)).sqrt()
        return torch.addcmul((mean.detach() - mean * scale).to(x), x, scale.to(x)), *others

    with in_mode(list(statistics), training=False), ExitStack() as stack:
        for norm in norms:
            stack.callback(norm._buffers.update, norm._buffers.copy())
            if norm in statistics:
                stack.enter_context(norm.register_forward_pre_hook(use_next))
            elif norm.training:
                norm._buffers.update(map_tensors(Tensor.clone, dict(norm._buffers)))
        yield


def pooled(calls: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """One mean and variance for a layer's calls, as its running statistics would come to be."""
    means, variances = zip(*calls, strict=True)
    return torch.stack(means).mean(0), torch.stack(variances).mean(0)
