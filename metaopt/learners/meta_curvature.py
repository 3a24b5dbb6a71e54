"""Meta-Curvature."""

import torch
from torch import Tensor

from metaopt.engines.step_rule import multiply_modes
from metaopt.learners.preconditioned import PreconditionedMAML

_LARGEST_MATRIX = 2048


class MetaCurvature(PreconditionedMAML):
    """MAML with a learned matrix for each mode of each tensor's gradient (Park and Oliva, 2019).

    A tensor's modes are its outputs, its inputs and, in a convolution, the filter's positions
    together. The matrices, `factors`, start as identities. A mode of more than 2,048 entries, such
    as a vocabulary, learns only a diagonal (our choice). Build the optimizer on
    `learner.parameters()`, which includes them.

    Example:
        >>> import torch, metaopt
        >>> model = metaopt.models.mlp([1, 40, 40, 1])
        >>> learner = MetaCurvature(model, torch.nn.functional.mse_loss, inner_steps=1)
        >>> optimizer = torch.optim.Adam(learner.parameters())
        >>> for tasks in metaopt.data.Sinusoids(batches=3):
        ...     loss = optimizer.step(learner.closure(tasks))
    """

    _apply_factors = staticmethod(multiply_modes)

    @staticmethod
    def _initial_factors(weight: Tensor) -> list[Tensor]:
        sizes = weight.flatten(2).shape if weight.dim() > 2 else torch.atleast_1d(weight).shape
        diagonals = [weight.new_ones(size) for size in sizes]
        return [own if len(own) > _LARGEST_MATRIX else own.diag() for own in diagonals]
