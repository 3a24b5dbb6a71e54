"""Projecting conflicting gradients."""

import torch
from torch import Tensor

from metaopt.ops.weighting import project_conflicts
from metaopt.weighting.solver import Solver, check_gram, stacked, unstacked


class PCGrad(Solver):
    """Removes from each gradient what opposes the others (Yu et al., 2020).

    Each gradient v = g_i meets the others in an order of its own, drawn from torch's generator::

        v = v - min(0, v . g_j) g_j / |g_j|^2

    The direction is the mean of the results. The paper takes their sum, but the mean lets a
    learning rate carry over from the mean loss.

    Example:
        >>> gradients = torch.tensor([[1.0, 0.0], [-1.0, 1.0]])
        >>> PCGrad()(gradients @ gradients.T) @ gradients
        tensor([0.2500, 0.7500])
    """

    def forward(self, gram: Tensor, order: Tensor | None = None) -> Tensor:
        """The weights. Stacked Gram matrices share their orders.

        Args:
            gram: The gradients' inner products, `[..., T, T]`.
            order: A permutation of the tasks to use for all of them, or one for each.
        """
        if order is None:
            return super().forward(gram)
        check_gram(gram)
        grams, order, tasks = stacked(gram), torch.as_tensor(order), gram.shape[-1]
        fits = order.shape in ((tasks,), (tasks, tasks))
        if not (fits and (order.sort().values.cpu() == torch.arange(tasks)).all()):
            raise ValueError(f"order must be a permutation of range({tasks}), or one for each task")
        orders = order.to(grams.device, torch.int64).expand(tasks, tasks)
        return unstacked(project_conflicts(grams, orders).mean(1), like=gram)

    def solve(self, grams: Tensor, resolution: float) -> Tensor:
        keys = torch.rand(grams.shape[1:], dtype=torch.float32, device=grams.device)
        return project_conflicts(grams, keys.argsort()).mean(1)
