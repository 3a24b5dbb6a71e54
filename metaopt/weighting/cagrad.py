"""Conflict-averse gradient descent."""

from torch import Tensor

from metaopt._checks import check_non_negative
from metaopt.ops.weighting import hull_weights
from metaopt.weighting.solver import Solver


class CAGrad(Solver):
    """The direction near the mean gradient that helps the worst-off task most (Liu et al., 2021).

    With g_0 the mean and g_w a point of the gradients' convex hull::

        minimise g_w . g_0 + c |g_0| |g_w|,   direction = g_0 + c |g_0| g_w / |g_w|

    The formula fails if the minimum lies at g_w = 0. The direction is then the nearest to g_0 that
    conflicts with no task, which still solves the paper's primal problem.

    Args:
        c: How far the direction may lie from g_0, in units of |g_0|. With 0 it is the mean, and
            below 1 it always descends the mean loss.

    Example:
        >>> import torch
        >>> gradients = torch.tensor([[6.0, 0.0], [0.0, 8.0]])
        >>> CAGrad(c=0.2)(gradients @ gradients.T) @ gradients
        tensor([4., 4.])
    """

    def __init__(self, c: float = 0.5) -> None:
        super().__init__()
        self.c = check_non_negative("c", c)

    def solve(self, grams: Tensor, resolution: float) -> Tensor:
        return hull_weights(grams, check_non_negative("c", self.c), resolution)

    def extra_repr(self) -> str:
        return f"c={self.c}"
