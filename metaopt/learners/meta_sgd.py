"""Meta-SGD."""

import torch
from torch import Tensor

from metaopt.engines.step_rule import scale_elements
from metaopt.learners.preconditioned import PreconditionedMAML


class MetaSGD(PreconditionedMAML):
    """MAML with a learned inner rate for every weight (Li et al., 2017).

    A weight's rate is `inner_lr` times its entry in `factors`, which starts at 1. The paper learns
    the rates themselves, but Adam's usual steps are then a tenth of a rate, and inner loops of
    several steps diverge. Build the optimizer on `learner.parameters()`, which includes them.

    Example:
        >>> import torch, metaopt
        >>> model = metaopt.models.mlp([1, 40, 40, 1])
        >>> learner = MetaSGD(model, torch.nn.functional.mse_loss)
        >>> optimizer = torch.optim.Adam(learner.parameters())
        >>> for tasks in metaopt.data.Sinusoids(batches=3):
        ...     loss = optimizer.step(learner.closure(tasks))
    """

    _apply_factors = staticmethod(scale_elements)

    @staticmethod
    def _initial_factors(weight: Tensor) -> list[Tensor]:
        return [torch.ones_like(weight)]
