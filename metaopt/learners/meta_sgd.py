"""Meta-SGD."""

import torch
from torch import Tensor

from metaopt.engines.step_rule import scale_elements
from metaopt.learners.preconditioned import PreconditionedMAML


class MetaSGD(PreconditionedMAML):
    """MAML with a learned inner rate for every weight (Li et al., 2017).

    The rates, `factors`, start at `inner_lr`, and a later change of `inner_lr` scales them. Build
    the optimizer on `learner.parameters()`, which includes them.

    Example:
        >>> import torch, metaopt
        >>> model = metaopt.models.mlp([1, 40, 40, 1])
        >>> learner = MetaSGD(model, torch.nn.functional.mse_loss, inner_steps=1)
        >>> optimizer = torch.optim.Adam(learner.parameters())
        >>> for tasks in metaopt.data.Sinusoids(batches=3):
        ...     loss = optimizer.step(learner.closure(tasks))
    """

    _apply_factors = staticmethod(scale_elements)

    @staticmethod
    def _initial_factors(weight: Tensor, rate: float) -> tuple[list[Tensor], float]:
        return [torch.full_like(weight, rate)], rate
