"""Meta-MinibatchProx."""

from torch import Tensor

from metaopt.data.tasks import Tasks
from metaopt.engines.goals import Aim, known
from metaopt.engines.job import Weights
from metaopt.engines.runs import Method, Runs
from metaopt.learners.proximal import ProximalLearner
from metaopt.ops.mlp import Goal


class MinibatchProx(ProximalLearner):
    """Descends the optimal value of a proximal inner problem (Zhou et al., 2019).

    The inner steps approach u = argmin L_support(u) + lam / 2 |u - w|^2, and the meta-gradient is
    lam (w - u). Tasks need no query set, and a task's loss is the support loss of its last step.

    Args:
        lam: The strength of the pull.

    Example:
        >>> import torch, metaopt
        >>> model = metaopt.models.mlp([1, 40, 40, 1])
        >>> learner = MinibatchProx(model, torch.nn.functional.mse_loss, lam=2.0)
        >>> optimizer = torch.optim.Adam(learner.parameters())
        >>> for tasks in metaopt.data.Sinusoids(batches=3):
        ...     loss = optimizer.step(learner.closure(tasks))
    """

    _LEAST_STEPS = 1

    def meta_gradient(self, runs: Runs) -> tuple[Tensor, Weights]:
        adapted = runs.adapt(average=False)
        gradient = runs.start.copy()
        if len(runs.moving) < len(gradient):
            # At the optimum, what does not adapt has the plain gradient.
            gradient = runs.evaluate_support(adapted.weights).gradient
        for position in runs.moving:
            gradient[position] = self.lam * (runs.start[position] - adapted.weights[position])
        return adapted.loss, gradient

    def _method(self, tasks: Tasks) -> Method:
        return known(self.meta_gradient, MinibatchProx.meta_gradient, Aim(Goal.PULL))
