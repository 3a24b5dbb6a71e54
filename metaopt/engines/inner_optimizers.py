"""Inner optimizers as differentiable functions of a gradient and a state."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from metaopt._checks import check_positive


def _check_decay(name: str, value: float) -> None:
    if not 0 <= value < 1:
        raise ValueError(f"{name} must be in [0, 1), not {value!r}")


class InnerOptimizer(ABC):
    """Turns one tensor's gradient into the direction that the inner rate multiplies."""

    state_size: int
    """How many tensors like the gradient it carries from step to step. They start as zeros."""

    @abstractmethod
    def direction(
        self, gradient: Tensor, state: list[Tensor], step: int
    ) -> tuple[Tensor, list[Tensor]]:
        """The direction of step 0, 1, ... and the next state. It must work element by element."""


@dataclass(frozen=True)
class InnerMomentum(InnerOptimizer):
    """Inner steps like those of `torch.optim.SGD` with this momentum."""

    momentum: float = 0.9
    state_size = 1

    def __post_init__(self) -> None:
        _check_decay("momentum", self.momentum)

    def direction(
        self, gradient: Tensor, state: list[Tensor], step: int
    ) -> tuple[Tensor, list[Tensor]]:
        velocity = gradient.add(state[0], alpha=self.momentum)
        return velocity, [velocity]


@dataclass(frozen=True)
class InnerAdam(InnerOptimizer):
    """Inner steps like those of `torch.optim.Adam`, with a finite derivative at zero gradients."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    state_size = 2

    def __post_init__(self) -> None:
        for beta in self.betas:
            _check_decay("each of betas", beta)
        check_positive("eps", self.eps)

    def direction(
        self, gradient: Tensor, state: list[Tensor], step: int
    ) -> tuple[Tensor, list[Tensor]]:
        first, second = self.betas
        mean, square = state[0].lerp(gradient, 1 - first), state[1].lerp(gradient**2, 1 - second)
        is_zero = square == 0  # where the root has no derivative
        root = torch.where(is_zero, 0, torch.where(is_zero, 1, square).sqrt())
        spread = root / (1 - second ** (step + 1)) ** 0.5 + self.eps
        return mean / (1 - first ** (step + 1)) / spread, [mean, square]


InnerOptimizerChoice: TypeAlias = Literal["sgd", "momentum", "adam"] | InnerOptimizer
_BY_NAME = {"sgd": None, "momentum": InnerMomentum(), "adam": InnerAdam()}


def inner_optimizer_of(choice: InnerOptimizerChoice) -> InnerOptimizer | None:
    """`None` stands for plain SGD."""
    if isinstance(choice, str) and choice in _BY_NAME:
        return _BY_NAME[choice]
    if not isinstance(choice, InnerOptimizer):
        raise ValueError(
            f"inner_optimizer must be one of {tuple(_BY_NAME)}, an InnerMomentum or an InnerAdam, "
            f"not {choice!r}"
        )
    return choice
