"""Schedules that move the learning rate and gamma together."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from metaopt._checks import check_positive
from metaopt.optim.base import VarianceReduced
from metaopt.optim.shards import whole


def _checked(optimizer: Optimizer) -> VarianceReduced:
    if not isinstance(optimizer, VarianceReduced):
        raise TypeError(f"{type(optimizer).__name__} has no gamma to schedule")
    return optimizer


class PolynomialSchedule(LRScheduler):
    """The decay behind STORM's T^(-2/3) rate, from the optimizer's own `lr` and `gamma`.

    After t steps, with r = 1 + t / offset, they are `lr * r**(-1/3)` and `gamma * r**(-2/3)`.
    """

    def __init__(self, optimizer: Optimizer, offset: float = 100.0, last_epoch: int = -1) -> None:
        self.offset = check_positive("offset", offset)
        self.base_gammas = [float(group["gamma"]) for group in _checked(optimizer).param_groups]
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | Tensor]:
        # Relative to the last step, so that it chains with other schedulers.
        time = self.offset + self.last_epoch
        decay = 1.0 if self._step_count <= 1 else ((time - 1) / time) ** (1 / 3)
        for group in self.optimizer.param_groups:
            group["gamma"] *= decay**2
        return [group["lr"] * decay for group in self.optimizer.param_groups]

    def _get_closed_form_lr(self) -> list[float | Tensor]:
        # SequentialLR starts a schedule through this, whatever rate the last one has left.
        decay = (1 + self.last_epoch / self.offset) ** (-1 / 3)
        for group, gamma in zip(self.optimizer.param_groups, self.base_gammas, strict=True):
            group["gamma"] = gamma * decay**2
        return [lr * decay for lr in self.base_lrs]


class AdaptiveSchedule(LRScheduler):
    """STORM's own schedule (Cutkosky and Orabona, 2019), which replaces `lr` and `gamma`::

        lr_t = k / (w + sum over i <= t of |g_i|^2)^(1/3)
        gamma_(t+1) = min(1, c lr_t^2)

    The rate depends on the step's own gradient, so the optimizer's step sets it, and on a GPU waits
    for the norm. Call `step()` after that as for any scheduler. It does not work with `previous()`.
    """

    optimizer: VarianceReduced

    def __init__(
        self, optimizer: Optimizer, k: float = 0.1, w: float = 0.1, c: float = 100.0
    ) -> None:
        self.k, self.w, self.c = map(check_positive, "kwc", (k, w, c))
        self.squared_norms = 0.0
        super().__init__(_checked(optimizer))
        self.optimizer._gradient_observer = self._observe

    def get_lr(self) -> list[float | Tensor]:
        if self._step_count > 1:
            for group in self.optimizer.param_groups:
                group["gamma"] = min(1.0, self.c * self._rate() ** 2)
        return [self._rate()] * len(self.optimizer.param_groups)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.optimizer._gradient_observer = self._observe

    def _rate(self) -> float:
        return float(self.k / (self.w + self.squared_norms) ** (1 / 3))

    def _observe(self, gradients: list[Tensor]) -> None:
        if self.last_epoch < 0:  # a SequentialLR has not come to this schedule yet
            return
        norms = torch._foreach_norm(gradients, dtype=torch.float64)
        self.squared_norms += torch.stack(list(map(whole, norms))).square().sum().item()
        for group in self.optimizer.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(self._rate())
            else:
                group["lr"] = self._rate()
