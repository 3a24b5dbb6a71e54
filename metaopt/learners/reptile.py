"""Reptile."""

from torch import Tensor

from metaopt.engines.job import Weights
from metaopt.engines.runs import Runs
from metaopt.learners.base import Learner


class Reptile(Learner):
    """Moves the weights towards each task's adapted weights (Nichol, Achiam and Schulman, 2018).

    After K inner steps of size alpha take w to u, the meta-gradient is (w - u) / (K alpha). SGD at
    rate lr is therefore the usual interpolation with epsilon = lr / (K alpha). Tasks need no query
    set, and a task's loss is the support loss of its last inner step.

    Example:
        >>> import torch, metaopt
        >>> model = metaopt.models.mlp([1, 40, 40, 1])
        >>> learner = Reptile(model, torch.nn.functional.mse_loss, inner_lr=0.01, inner_steps=5)
        >>> optimizer = torch.optim.Adam(learner.parameters())
        >>> for tasks in metaopt.data.Sinusoids(batches=10):
        ...     loss = optimizer.step(learner.closure(tasks))
    """

    _LEAST_STEPS = 1

    @staticmethod
    def meta_gradient(runs: Runs) -> tuple[Tensor, Weights]:
        adapted = runs.adapt()
        return adapted.loss, adapted.mean_gradient
