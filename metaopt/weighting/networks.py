"""The networks that score tasks for SIMOL. Both start by giving every task zero."""

import math

import torch
from torch import Tensor, nn


class SummaryNetwork(nn.Module):
    """A two-layer MLP on standardised inputs, whose scores stay within `bound` of zero."""

    moments: Tensor
    count: Tensor

    def __init__(self, inputs: int, hidden: int = 32, bound: float = 1.0) -> None:
        super().__init__()
        self.bound = bound
        self.hidden = nn.Linear(inputs, hidden)
        self.output = nn.Linear(hidden, 1)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        self.register_buffer("moments", torch.zeros(2, inputs))  # running means of x and of x^2
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, summary: Tensor) -> Tensor:
        with torch.no_grad():
            batch = torch.stack([summary, summary * summary]).mean(1)
            if self.training:
                self.moments.lerp_(batch, averaging_rate(self.count.add_(1), batch))
            mean, square = self.moments
            # The slack keeps the rounding of a constant column from passing for a signal.
            variance = square.addcmul(mean, mean, value=-0.999).clamp(min=1e-30)
            standardised = ((summary - mean) * variance.rsqrt()).clamp(-4, 4)
        scores: Tensor = self.output(self.hidden(standardised).tanh())
        return self.bound * (scores / self.bound).tanh()


class Table(nn.Module):
    """A free score for each task id."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.scores = nn.Parameter(torch.zeros(size))

    def forward(self, ids: Tensor) -> Tensor:
        is_known = (ids >= 0) & (ids < len(self.scores))
        if ids.is_cpu and not is_known.all():
            raise IndexError(
                f"SIMOL's table holds the ids 0 to {len(self.scores) - 1}, "
                f"but a task has the id {ids[~is_known][0].item()}"
            )
        # A GPU is not waited for. There the step's gradient becomes NaN.
        return self.scores[ids * is_known].where(is_known, math.nan)


def averaging_rate(count: Tensor, like: Tensor) -> Tensor:
    """The newest of `count` values' share: a plain mean at first, then one of the last hundred."""
    return count.clamp(max=100).to(like.dtype).reciprocal()
