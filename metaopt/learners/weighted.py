"""A learner's closure under a weighting of the tasks."""

from collections.abc import Callable

import torch
from torch import Tensor

from metaopt.data.tasks import Tasks
from metaopt.engines.job import Job, Outcome
from metaopt.learners.closure import MetaGradients, check_has_gradient, deliver
from metaopt.weighting.combination import Weighting, combine
from metaopt.weighting.simol import SIMOL


def deliver_weighted(
    job: Job,
    outcome: Outcome,
    commit: Callable[[Tensor | None], None],
    weighting: Weighting,
    tasks: Tasks,
    may_learn: bool,
) -> MetaGradients:
    """Like `deliver`, from an outcome that has every task's meta-gradient."""
    check_has_gradient(outcome)
    jacobians = outcome.gradients
    if job.subspaces is not None and not isinstance(weighting, SIMOL):
        jacobians = _without_lost_tasks(outcome)
    directions, learn = combine(weighting, tasks, jacobians, may_learn)

    def commit_both(skip: Tensor | None) -> None:
        learn(skip)
        commit(skip)

    combined = outcome._replace(losses=outcome.losses.mean(), gradients=directions)
    return deliver(job, combined, commit_both)


def _without_lost_tasks(outcome: Outcome) -> list[list[Tensor | None]]:
    """A task that lost every subspace has a zero gradient, on which MGDA would put all its weight.

    It takes another task's gradient, which a GPU can do without waiting.
    """
    is_finite = outcome.losses.isfinite()
    if is_finite.is_cpu and is_finite.all():
        return outcome.gradients
    own = torch.arange(len(is_finite), device=is_finite.device)
    rows = torch.where(is_finite, own, is_finite.byte().argmax())
    return [[None if part is None else part[rows] for part in point] for point in outcome.gradients]
