"""Almost no inner loop."""

from typing import TYPE_CHECKING

from torch import nn

from metaopt.engines.job import Job
from metaopt.engines.task_loss import LossFunction
from metaopt.learners.base import Options
from metaopt.learners.maml import MAML
from metaopt.learners.rates import InnerRates

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ANIL(MAML):
    """MAML in which only the head adapts (Raghu et al., 2020). The body is still meta-learned.

    If the model returns its head's output, alone or in a container, the body runs once on each
    task's support set and once on its queries. So its dropout draws once, and its batch norm sees
    the whole support set. Any other model runs whole at every step; `explain` says which holds.

    Args:
        head: A submodule of `model`, or its name. It is found again by name at every call.

    Example:
        >>> import torch, metaopt
        >>> model = metaopt.models.mlp([1, 40, 40, 1])
        >>> learner = ANIL(model, torch.nn.functional.mse_loss, head=model[-1])
        >>> optimizer = torch.optim.Adam(learner.parameters())
        >>> for tasks in metaopt.data.Sinusoids(batches=3):
        ...     loss = optimizer.step(learner.closure(tasks))
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        head: nn.Module | str,
        inner_lr: InnerRates = 0.01,
        inner_steps: int = 5,
        inner_batch_size: int | None = None,
        **options: "Unpack[Options]",
    ) -> None:
        super().__init__(model, loss_fn, inner_lr, inner_steps, inner_batch_size, **options)
        names = {module: name for name, module in model.named_modules()}
        if not isinstance(head, str) and head not in names:
            raise ValueError(f"head must be a submodule of the model or its name, not {head!r}")
        self.head = head if isinstance(head, str) else names[head]
        self._job()

    def _job(self) -> Job:
        job = super()._job()
        try:  # TorchScript has no get_submodule
            job.head = nn.Module.get_submodule(self.model, self.head)
        except AttributeError as error:
            raise ValueError(f"the model has no head named {self.head!r}") from error
        own = {id(param) for param in job.head.parameters()}
        job.rates = [
            rate if rate is None or id(param) in own else 0.0
            for param, rate in zip(job.survey.params, job.rates, strict=True)
        ]
        if not any(job.rates):
            raise ValueError("no parameter of the head can adapt: it has none, or all are frozen")
        return job
