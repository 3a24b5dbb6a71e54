"""First-order MAML."""

from torch import Tensor

from metaopt.engines.job import Weights
from metaopt.engines.runs import Runs
from metaopt.learners.base import Learner


class FOMAML(Learner):
    """The query gradient at the adapted weights: MAML without its Hessians (Finn et al., 2017).

    Memory does not grow with the inner steps. With `inner_steps=0` it is joint training, after
    which `predict(tasks, inner_steps=...)` fine-tunes. Under `STORM` it is VR-FOMAML.

    Example:
        >>> import torch, metaopt
        >>> learner = FOMAML(metaopt.models.mlp([1, 40, 40, 1]), torch.nn.functional.mse_loss)
        >>> learner(next(iter(metaopt.data.Sinusoids(tasks_per_batch=4)))).shape
        torch.Size([4])
    """

    @staticmethod
    def meta_gradient(runs: Runs) -> tuple[Tensor, Weights]:
        return runs.evaluate(runs.adapt(average=False).weights)
