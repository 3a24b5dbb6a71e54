"""What every learner offers, given only its rule for the meta-gradient."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from metaopt._checks import check_count, check_positive, check_seed
from metaopt._trees import Tree
from metaopt.data.tasks import Tasks
from metaopt.engines.batch_norm import BatchNorm, modes_restored, norms_with_statistics
from metaopt.engines.job import Job, Outcome, Weights
from metaopt.engines.randomness import is_rehearsal
from metaopt.engines.runner import EngineName, Runner, check_engine
from metaopt.engines.runs import Runs
from metaopt.engines.survey import Survey
from metaopt.engines.task_loss import LossFunction, check_model_and_loss
from metaopt.learners.closure import (
    MetaClosure,
    MetaGradients,
    deliver,
    per_task_losses,
    previous_point,
)


class Learner(nn.Module, ABC):
    """A meta-learning method on an unmodified model. Subclasses implement `meta_gradient`.

    Args:
        model: Any module. Its parameters that require gradients adapt and are meta-learned.
        loss_fn: `loss_fn(output, y)` returns a scalar.
        inner_lr: The size of an inner SGD step.
        inner_steps: The number of inner steps.
        inner_batch_size: Support rows in each inner step. By default, all.
        engine: How the inner loops run. See `explain`.
        seed: Selects the inner mini-batches.
    """

    _LEAST_STEPS = 0

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        inner_lr: float = 0.01,
        inner_steps: int = 5,
        inner_batch_size: int | None = None,
        *,
        engine: EngineName = "auto",
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_model_and_loss(model, loss_fn)
        check_engine(engine)
        self.model = model
        self.loss_fn = loss_fn
        self.inner_lr = inner_lr
        self.inner_steps = inner_steps
        self.inner_batch_size = inner_batch_size
        self.engine = engine
        self.seed = check_seed(seed)
        self._draws = 0
        self._frozen_norms: list[BatchNorm] = []
        self._runner = Runner()
        self._job()

    @abstractmethod
    def meta_gradient(self, runs: Runs) -> tuple[Tensor, Weights]:
        """Each task's loss and meta-gradient, from the primitives of `runs`."""

    def forward(self, tasks: Tasks) -> Tensor:
        """One loss for each task. Backward through any weighting of them gives the meta-gradient.

        This keeps every task's meta-gradient until then. `closure` keeps only their mean.
        """
        job = self._job(per_task=True)
        outcome = self._runner.run(job, self.meta_gradient, tasks, self.engine)
        self._commit(outcome, None)
        return per_task_losses(job, outcome)

    def closure(self, tasks: Tasks) -> MetaClosure:
        """For `optimizer.step`: sets `.grad` to the mean meta-gradient, and returns the mean loss.

        Under `STORM`, the previous and the current weights are evaluated in one pass.
        """
        return MetaClosure(partial(self._mean_gradients, tasks))

    def predict(self, tasks: Tasks, inner_steps: int | None = None) -> Tree:
        """The outputs on each task's queries after adaptation, `[tasks, ...]`.

        Tasks of different sizes give a list. No state changes.
        """
        return self._runner.predict(self._test_job(inner_steps), tasks, self.engine)

    def adapt(self, x: Tree, y: Tree, inner_steps: int | None = None) -> nn.Module:
        """An independent copy of the model, fitted to one task's support set.

        Its batch-norm layers hold that set's statistics, so in eval mode it serves single samples.
        """
        job = self._test_job(inner_steps)
        norms = norms_with_statistics(job.survey.modules)
        if self.training:
            job.support_norms = [norm for norm in norms if norm.training]
        weights, statistics = self._runner.adapt(job, Tasks.from_list([(x, y)]))

        adapting = [param for param in job.survey.params if param.requires_grad]
        with torch.inference_mode(False):
            copies: dict[int, object] = {id(buffer): value for buffer, value in statistics.items()}
            copies |= {id(p): nn.Parameter(w) for p, w in zip(adapting, weights, strict=True)}
            for module in job.survey.modules:
                # The old weight_norm and spectral_norm leave a result that deepcopy refuses.
                for value in vars(module).values():
                    if isinstance(value, Tensor) and not value.is_leaf:
                        copies[id(value)] = value.detach().clone()
            return copy.deepcopy(self.model, copies)

    def explain(self, tasks: Tasks) -> str:
        """Which engine runs these tasks, and why no faster one does. It costs one step."""
        return self._runner.explain(self._job(), self.meta_gradient, tasks, self.engine)

    def train(self, mode: bool = True) -> "Learner":
        # A parent's eval() may have reached the model first. Then the last record stands.
        if self.training and self.model.training:
            self._record_frozen_norms(self.modules())
        return super().train(mode)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode for a while, after which every module is back in its own mode."""
        with modes_restored(list(self.modules())):
            self.eval()
            yield

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.seed, self._draws])

    def set_extra_state(self, state: Tensor) -> None:
        self.seed, self._draws = state.tolist()

    def extra_repr(self) -> str:
        names = "inner_lr", "inner_steps", "inner_batch_size", "engine"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _job(self, per_task: bool = False) -> Job:
        survey = Survey(self.model, self.loss_fn)
        if self.training:
            self._record_frozen_norms(survey.modules)
        rate = check_positive("inner_lr", self.inner_lr)
        batch_size = self.inner_batch_size
        return Job(
            survey,
            rates=[rate if param.requires_grad else None for param in survey.params],
            points=[survey.params],
            steps=check_count("inner_steps", self.inner_steps, self._LEAST_STEPS),
            batch_size=None if batch_size is None else check_count("inner_batch_size", batch_size),
            seed=self.seed,
            draw=self._draws,
            support_norms=() if self.training else self._support_norms(survey),
            per_task=per_task,
        )

    def _record_frozen_norms(self, modules: Iterable[nn.Module]) -> None:
        """Layers that are in eval mode while the learner trains were frozen on purpose."""
        self._frozen_norms[:] = norms_with_statistics([m for m in modules if not m.training])

    def _support_norms(self, survey: Survey) -> list[BatchNorm]:
        return [n for n in norms_with_statistics(survey.modules) if n not in self._frozen_norms]

    def _test_job(self, inner_steps: int | None) -> Job:
        job = self._job()
        job.draw = 0  # a prediction does not depend on how many steps have been trained
        if inner_steps is not None:
            job.steps = check_count("inner_steps", inner_steps, least=0)
        return job

    def _mean_gradients(self, tasks: Tasks, previous: Mapping[int, Tensor]) -> MetaGradients:
        job = self._job()
        if previous:
            job.points.append(previous_point(job.survey.params, previous))
        outcome = self._runner.run(job, self.meta_gradient, tasks, self.engine)
        return deliver(job, outcome, partial(self._commit, outcome))

    def _commit(self, outcome: Outcome, skip: Tensor | None) -> None:
        if self.training and not is_rehearsal():
            vars(self)["_draws"] += 1  # Module.__setattr__ is slow enough to show in a fused step
            outcome.buffers.commit(skip)
