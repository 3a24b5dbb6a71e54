"""Scores of one task, for `evaluate`. Each says which direction is better."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Metric:
    """A function from one task's outputs and targets to a number, with its better direction."""

    score: Callable[[Any, Any], Tensor | float]
    higher_is_better: bool

    def __call__(self, output: Any, y: Any) -> Tensor | float:
        return self.score(output, y)


def _check_shapes(prediction: Tensor, y: Tensor) -> None:
    if prediction.shape != y.shape:
        raise ValueError(
            f"predictions have shape {tuple(prediction.shape)}, but targets {tuple(y.shape)}"
        )


def _accuracy(logits: Tensor, y: Tensor) -> Tensor:
    if logits.dim() < 2 or logits.shape[1] < 2:
        raise ValueError(f"accuracy needs [rows, classes] logits, not {tuple(logits.shape)}")
    predicted = logits.argmax(1)
    _check_shapes(predicted, y)
    is_labelled = y >= 0
    hits = (predicted == y).float().masked_fill(logits.isnan().any(1) & is_labelled, math.nan)
    return hits.sum() / is_labelled.sum()


def _mse(output: Tensor, y: Tensor) -> Tensor:
    _check_shapes(output, y)
    return (output - y).square().mean()


accuracy = Metric(_accuracy, higher_is_better=True)
"""The share of rows whose largest logit is their label's.

Rows with a negative label, such as -100, do not count. NaN logits give NaN, not chance.
"""

mse = Metric(_mse, higher_is_better=False)
"""The mean squared error."""
