"""Model-agnostic meta-learning."""

from torch import Tensor

from metaopt.engines.job import Weights
from metaopt.engines.runs import Runs
from metaopt.learners.base import Learner


class MAML(Learner):
    """The query loss after the inner steps, differentiated through them (Finn et al., 2017).

    With H_k the support Hessian at step k, the meta-gradient is::

        (I - alpha H_1) ... (I - alpha H_K) grad L_query(adapted weights)

    Beyond `graph_memory`, an inner step keeps only a copy of the weights that adapt. Under `STORM`
    it is VR-MAML.

    Example:
        >>> import torch, metaopt
        >>> learner = MAML(metaopt.models.mlp([1, 40, 40, 1]), torch.nn.functional.mse_loss)
        >>> optimizer = torch.optim.Adam(learner.parameters())
        >>> for tasks in metaopt.data.Sinusoids(batches=10):
        ...     loss = optimizer.step(learner.closure(tasks))
    """

    @staticmethod
    def meta_gradient(runs: Runs) -> tuple[Tensor, Weights]:
        adapted = runs.adapt(keep_path=True, average=False)
        loss, gradient = runs.evaluate(adapted.weights)
        return loss, runs.pull_back(adapted, gradient)
