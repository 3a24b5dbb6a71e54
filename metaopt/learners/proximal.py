"""What the learners with a proximal inner problem share."""

from typing import TYPE_CHECKING

from torch import nn

from metaopt._checks import check_positive
from metaopt.engines.job import Job
from metaopt.engines.task_loss import LossFunction
from metaopt.learners.base import Learner, Options
from metaopt.learners.rates import InnerRates

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ProximalLearner(Learner):
    """The inner loss gains `lam / 2 * |u - w|^2`, in `predict` and `adapt` too."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        inner_lr: InnerRates = 0.01,
        inner_steps: int = 5,
        inner_batch_size: int | None = None,
        *,
        lam: float = 2.0,
        **options: "Unpack[Options]",
    ) -> None:
        super().__init__(model, loss_fn, inner_lr, inner_steps, inner_batch_size, **options)
        self.lam = check_positive("lam", lam)

    def _job(self) -> Job:
        job = super()._job()
        job.rule = job.rule._replace(pull=check_positive("lam", self.lam))
        return job
