"""A learner's closure under a weighting of the tasks."""

from collections.abc import Callable

from torch import Tensor

from metaopt.data.tasks import Tasks
from metaopt.engines.job import Job, Outcome
from metaopt.learners.closure import MetaGradients, check_has_gradient, deliver
from metaopt.weighting.combination import Weighting, combine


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
    directions, learn = combine(weighting, tasks, outcome.gradients, may_learn)

    def commit_both(skip: Tensor | None) -> None:
        learn(skip)
        commit(skip)

    combined = outcome._replace(losses=outcome.losses.mean(), gradients=directions)
    return deliver(job, combined, commit_both)
