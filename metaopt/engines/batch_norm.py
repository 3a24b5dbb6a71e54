"""Batch norm with the statistics of a task's support set."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

import torch
from torch import Tensor, nn

BatchNorm: TypeAlias = nn.modules.batchnorm._BatchNorm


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
def recording_statistics(norms: Sequence[BatchNorm]) -> Iterator[None]:
    """Replaces the layers' running statistics with those of the batch that passes through.

    The variance is the biased one, so that eval mode then reproduces that pass exactly.
    """

    def record(norm: BatchNorm, inputs: tuple[Tensor, ...], _: Tensor) -> None:
        assert norm.running_mean is not None
        x = inputs[0].detach().to(norm.running_mean.dtype)
        norm.running_var, norm.running_mean = torch.var_mean(
            x, [0, *range(2, x.dim())], correction=0
        )

    with in_mode(norms, training=True), ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_hook(record))
        yield
