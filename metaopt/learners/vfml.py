"""Variance-reduced first-order meta-learning."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from metaopt.data.tasks import Tasks
from metaopt.engines.job import Job, Outcome
from metaopt.engines.step_rule import PLAIN_SGD, Drift
from metaopt.engines.task_loss import LossFunction
from metaopt.learners.base import Options
from metaopt.learners.rates import InnerRates, key_of, named_parameters
from metaopt.learners.reptile import Reptile
from metaopt.learners.shared_batch import SharedBatch
from metaopt.ops.library import compute_dtype

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Estimate(nn.Module):
    """One parameter's s, the weights at which it was formed, and whether it has been."""

    value: Tensor
    weights: Tensor
    is_formed: Tensor

    def __init__(self, param: Tensor) -> None:
        super().__init__()
        self.register_buffer("value", torch.zeros_like(param, dtype=compute_dtype(param.dtype)))
        self.register_buffer("weights", param.detach().clone())
        self.register_buffer("is_formed", param.new_zeros((), dtype=torch.bool))


class VFML(Reptile):
    """Reptile whose inner steps lean on the gradient that tasks share (Wang et al., 2021).

    With g(w) the mean over this batch's tasks of the support gradient, each training call forms::

        s = g(w) + (1 - gamma) (s - g(w of the last call))

    and an inner step goes along `mix * gradient + (1 - mix) * s`. The meta-gradient is the mean of
    those directions. `predict` and `adapt` use the last s. A parameter that is unfrozen or reshaped
    after the learner is built takes plain steps.

    Args:
        mix: The share of a task's own gradient, in (0, 1]. With 1 this is Reptile.
        gamma: How fast s forgets, in (0, 1].

    Example:
        >>> import torch, metaopt
        >>> model = metaopt.models.mlp([1, 40, 40, 1])
        >>> learner = VFML(model, torch.nn.functional.mse_loss, mix=0.5)
        >>> optimizer = torch.optim.Adam(learner.parameters())
        >>> for tasks in metaopt.data.Sinusoids(batches=3):
        ...     loss = optimizer.step(learner.closure(tasks))
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        inner_lr: InnerRates = 0.01,
        inner_steps: int = 5,
        inner_batch_size: int | None = None,
        *,
        mix: float = 0.5,
        gamma: float = 0.5,
        **options: "Unpack[Options]",
    ) -> None:
        super().__init__(model, loss_fn, inner_lr, inner_steps, inner_batch_size, **options)
        self.mix, self.gamma = mix, gamma
        distinct = {param: name for name, param in reversed(named_parameters(model))}
        self.estimates = nn.ModuleDict(
            {key_of(name): _Estimate(p) for p, name in distinct.items() if p.requires_grad}
        )
        self._job()

    def _job(self) -> Job:
        for name, value in (("mix", self.mix), ("gamma", self.gamma)):
            if not 0 < value <= 1:
                raise ValueError(f"{name} must be in (0, 1], not {value!r}")
        return super()._job()

    def _run(self, job: Job, batch: Tasks | SharedBatch) -> Outcome:
        estimates = self._estimates(job)
        if self.mix == 1 or not estimates:
            return super()._run(job, batch)
        vectors = self._advanced(job, batch, estimates)
        outcome = super()._run(
            replace(job, rule=job.rule._replace(drift=Drift(self.mix, vectors))), batch
        )
        for index, estimate in estimates.items():
            outcome.buffers.replace(estimate.value, vectors[index][0])
            outcome.buffers.replace(estimate.weights, job.points[0][index].detach().clone())
            outcome.buffers.replace(estimate.is_formed, torch.ones_like(estimate.is_formed))
        return outcome

    def _test_job(self, inner_steps: int | None, safeguard: bool | None = None) -> Job:
        # Plain steps would be longer than those the model was trained for, and may diverge.
        job = super()._test_job(inner_steps, safeguard)
        vectors = {index: [estimate.value] for index, estimate in self._estimates(job).items()}
        if self.mix < 1 and vectors:
            job.rule = job.rule._replace(drift=Drift(self.mix, vectors))
        return job

    def _estimates(self, job: Job) -> dict[int, _Estimate]:
        """By the indices of the parameters that adapt."""
        indices = {id(param): index for index, param in enumerate(job.survey.params)}
        found, by_key = {}, self.estimates._modules
        for name, param in named_parameters(self.model):
            estimate, index = by_key.get(key_of(name)), indices[id(param)]
            if not (isinstance(estimate, _Estimate) and job.rates[index]):
                continue
            if estimate.value.shape == param.shape:
                found[index] = estimate
        return found

    def _advanced(
        self, job: Job, batch: Tasks | SharedBatch, estimates: dict[int, _Estimate]
    ) -> dict[int, list[Tensor]]:
        """The new s at each of the job's points."""
        last = job.points[0].copy()
        for index, estimate in estimates.items():
            last[index] = estimate.weights.to(last[index])
        points = [*job.points, last]
        first_step = replace(
            job, points=points, steps=1, rule=PLAIN_SGD, per_task=False, reaches_inputs=False
        )

        def run(job: Job, tasks: Tasks) -> Outcome:
            return self._runner.run(job, Reptile.meta_gradient, tasks, self.engine, rehearses=True)

        if isinstance(batch, SharedBatch):
            found = batch.run(first_step, run)
        else:
            found = run(first_step, batch)
        *now, before = found.gradients
        vectors = {}
        for index, estimate in estimates.items():
            if (old := before[index]) is None:
                vectors[index] = [torch.zeros_like(estimate.value) for _ in now]
                continue
            kept, is_formed = estimate.value.to(old) - old, estimate.is_formed.to(old)
            vectors[index] = [
                own.addcmul(kept, is_formed, value=1 - self.gamma)
                for point in now
                if (own := point[index]) is not None
            ]
        return vectors
