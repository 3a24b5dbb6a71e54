"""Variance-reduced first-order meta-learning."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from metaopt.data.tasks import Tasks
from metaopt.engines.buffers import BufferChanges
from metaopt.engines.job import Job, Outcome
from metaopt.engines.randomness import is_rehearsal
from metaopt.engines.rollback import undo_after_previous_pass
from metaopt.engines.step_rule import PLAIN_SGD, Drift, StepRule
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
        distinct = {param: key for key, param in reversed(self._keyed_parameters())}
        self.estimates = nn.ModuleDict(
            {key: _Estimate(param) for param, key in distinct.items() if param.requires_grad}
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
        outcome = super()._run(replace(job, rule=self._rule(job, vectors)), batch)
        for index, estimate in estimates.items():
            outcome.buffers.replace(estimate.value, vectors[index][0])
            outcome.buffers.replace(estimate.weights, job.points[0][index].detach().clone())
            outcome.buffers.replace(estimate.is_formed, torch.ones_like(estimate.is_formed))
        return outcome

    def _commit(self, outcome: Outcome, skip: Tensor | None) -> None:
        super()._commit(outcome, skip)
        if self.training and is_rehearsal():
            # A second micro-batch leans on the first one's s, at the previous weights too.
            own, saved = list(self.estimates.buffers()), BufferChanges()
            for buffer in own:
                saved.replace(buffer, buffer.clone())
            if undo_after_previous_pass(saved.commit):
                outcome.buffers.only(own).commit(skip)

    def _test_job(self, inner_steps: int | None, safeguard: bool | None = None) -> Job:
        # Plain steps would be longer than those the model was trained for, and may diverge.
        job = super()._test_job(inner_steps, safeguard)
        vectors = {index: [estimate.value] for index, estimate in self._estimates(job).items()}
        job.rule = self._rule(job, vectors)
        return job

    def _rule(self, job: Job, vectors: dict[int, list[Tensor]]) -> StepRule:
        adapting = {index: own for index, own in vectors.items() if job.rates[index]}
        if self.mix == 1 or not adapting:
            return job.rule
        return job.rule._replace(drift=Drift(self.mix, adapting))

    def _keyed_parameters(self) -> list[tuple[str, nn.Parameter]]:
        owners = {"": self.model, "loss_fn": self.loss_fn, "readout": self.readout}
        return [
            (prefix + key_of(name), param)
            for prefix, owner in owners.items()
            if isinstance(owner, nn.Module)
            for name, param in named_parameters(owner)
        ]

    def _estimates(self, job: Job) -> dict[int, _Estimate]:
        """By the indices of the parameters that are trained. Those that do not adapt move g too."""
        indices = {id(param): index for index, param in enumerate(job.survey.params)}
        found, by_key = {}, self.estimates._modules
        for key, param in self._keyed_parameters():
            estimate, index = by_key.get(key), indices[id(param)]
            if not isinstance(estimate, _Estimate) or job.rates[index] is None:
                continue
            if estimate.value.shape == param.shape:
                found[index] = estimate
        return found

    def _advanced(
        self, job: Job, batch: Tasks | SharedBatch, estimates: dict[int, _Estimate]
    ) -> dict[int, list[Tensor]]:
        """The new s at each of the job's points."""
        last, is_formed = job.points[0].copy(), {}
        for index, estimate in estimates.items():
            now = last[index].detach()
            is_formed[index] = estimate.is_formed.to(now.device)
            last[index] = estimate.weights.to(now).where(is_formed[index], now)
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
        vectors = {}
        for index, estimate in estimates.items():
            value = estimate.value.to(last[index].device, compute_dtype(last[index].dtype))
            # A parameter that no task has used has a gradient of zero.
            *gradients, old = (
                torch.zeros_like(value) if (own := point[index]) is None else own
                for point in found.gradients
            )
            kept = value - old
            vectors[index] = [
                own.addcmul(kept, is_formed[index], value=1 - self.gamma) for own in gradients
            ]
        return vectors

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # Some checkpoints have estimates for the model alone. The others then start afresh.
        if any(key.startswith(f"{prefix}estimates./") for key in state):
            for key, estimate in self.estimates.items():
                if not key.startswith("/"):
                    for name, buffer in estimate.named_buffers(f"{prefix}estimates.{key}"):
                        state.setdefault(name, torch.zeros_like(buffer))
        super()._load_from_state_dict(state, prefix, *args)
