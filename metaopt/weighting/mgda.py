"""The multiple-gradient descent algorithm."""

from torch import Tensor

from metaopt.ops.weighting import hull_weights
from metaopt.weighting.solver import Solver


class MGDA(Solver):
    """The shortest vector in the convex hull of the gradients (Désidéri, 2012).

    The weights solve::

        minimise |sum_i w_i g_i|   over w >= 0 with sum_i w_i = 1

    That direction conflicts with no task. It is zero if no direction serves them all, and so also
    if one task's gradient is zero.

    Example:
        >>> import torch
        >>> gradients = torch.tensor([[2.0, 0.0], [0.0, 1.0], [3.0, 3.0]])
        >>> MGDA()(gradients @ gradients.T)
        tensor([0.2000, 0.8000, 0.0000])
    """

    def solve(self, grams: Tensor, resolution: float) -> Tensor:
        return hull_weights(grams, None, resolution)
