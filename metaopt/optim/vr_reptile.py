"""Variance-reduced Reptile."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import repeat
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from metaopt._checks import check_count, check_positive, check_seed
from metaopt._eager import eager
from metaopt.data.tasks import Tasks
from metaopt.distributed.ranks import GroupChoice
from metaopt.distributed.replica import Replica, check_self_contained
from metaopt.engines.job import Job, Outcome
from metaopt.engines.runner import EngineName, Runner, check_engine
from metaopt.engines.survey import Survey
from metaopt.engines.task_loss import TaskLoss
from metaopt.learners.closure import MetaClosure, MetaGradients, deliver, previous_point
from metaopt.learners.reptile import Reptile
from metaopt.learners.shared_batch import SharedBatch
from metaopt.optim.base import VarianceReduced
from metaopt.optim.joint_trajectories import JointTrajectories
from metaopt.optim.passes import put_gradients, read_gradients
from metaopt.optim.scaling import LossScaling
from metaopt.optim.state import Group
from metaopt.optim.trajectories import run_trajectories


class VRReptile(VarianceReduced):
    """Reptile under STORM (Yang and Kwok, 2022).

    On each task, the current and the previous weights both take K SGD steps on the same
    mini-batches. With G(w) the mean over tasks of (w - adapted w) / (K inner_lr)::

        c = G(w) + (1 - gamma) (c - G(w_previous))
        w = w - lr (c + weight_decay w)

    Args:
        params: Parameters or groups, on one device. Only these adapt.
        lr: The outer rate. Reptile's interpolation rate is `lr / (inner_steps * inner_lr)`.
        inner_lr: The size of an inner step. Groups may have their own.
        inner_steps: K. With 1, this is `STORM`.
        gamma: In (0, 1]. With 1 this is Reptile, and the second path is skipped.
        weight_decay: The L2 penalty of the outer step.
        maximize: Whether both loops ascend.
        inner_batch_size: With a `TaskLoss`, the support rows in each inner step. By default, all.
        engine: With a `TaskLoss`, how the inner loops run.
        seed: Selects the inner mini-batches.
        process_group: The ranks that share each step's tasks. By default, all those of
            `torch.distributed`, if it is initialised. With "local", this process works alone.

    Example:
        >>> import torch, metaopt
        >>> model = metaopt.models.mlp([1, 40, 40, 1])
        >>> task_loss = metaopt.TaskLoss(model, torch.nn.functional.mse_loss)
        >>> optimizer = VRReptile(model.parameters(), lr=0.03, inner_lr=0.01, inner_steps=5)
        >>> for tasks in metaopt.data.Sinusoids(batches=10):
        ...     loss = optimizer.step(task_loss, tasks)
    """

    _SHARED_OPTIONS = ("exact", "inner_steps", "inner_batch_size", "seed")
    _replica = Replica("local")  # for pickles that have none

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        inner_lr: float,
        inner_steps: int,
        gamma: float = 0.5,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        inner_batch_size: int | None = None,
        engine: EngineName = "auto",
        seed: int = 0,
        process_group: GroupChoice = None,
    ) -> None:
        check_engine(engine)
        options: Group = {"lr": lr, "inner_lr": inner_lr, "inner_steps": inner_steps}
        options |= {"gamma": gamma, "weight_decay": weight_decay, "maximize": maximize}
        options |= {"inner_batch_size": inner_batch_size, "seed": check_seed(seed), "exact": True}
        super().__init__(params, options)
        self.param_groups[0]["draws"] = 0
        self.engine = engine
        self.process_group = process_group
        self._runner = Runner()

    @property
    def process_group(self) -> GroupChoice:
        """As it was given. It can be set at any time, on all ranks together."""
        return self._replica.choice

    @process_group.setter
    def process_group(self, choice: GroupChoice) -> None:
        self._replica, self._joint = Replica(choice), JointTrajectories()

    @eager
    def step(
        self,
        closure: Callable[..., Any] | None = None,
        tasks: Tasks | Iterable[Iterable[Any]] | None = None,
    ) -> Any:
        """Takes one meta-step, and returns the mean loss of the tasks' last inner steps.

        Afterwards `.grad` holds G(w). There are three forms:

        - `step(TaskLoss(model, loss_fn), tasks)` with a `Tasks`: all tasks and both paths run
          together, on the fastest engine.
        - `step(closure, tasks)`: each task is an iterable that gives at least `inner_steps`
          batches, and `closure(batch)` computes a loss, calls backward and returns the loss.
        - `step(closure)`: `closure()` does the same for a single task.

        Across ranks, each passes its own tasks, and the means are over all of them. One that has
        none passes `None` with a `TaskLoss`, and `[]` with a closure.
        """
        with LossScaling(self) as scaling:
            params = self._prepare()
            if closure is None:
                if self._answer_checkpoint_probe():
                    return None
                raise RuntimeError(
                    "VRReptile runs inner loops, so it needs step(TaskLoss(...), tasks), "
                    "step(closure, tasks) or step(closure)"
                )
            if isinstance(closure, TaskLoss):
                scaling.check_scaler_can_update()
                result = self._run_engine(closure, tasks)
            else:
                result = self._run_closure(closure, tasks, params, scaling)
            result.commit(self._update(result.current, result.previous))
            return result.loss

    def explain(self, task_loss: TaskLoss, tasks: Tasks) -> str:
        """Which engine runs these tasks, and why no faster one does. It costs one step."""
        self._prepare()
        return self._runner.explain(partial(self._run, self._job(task_loss)), tasks, self.engine)

    def __getstate__(self) -> dict[str, Any]:
        own = "engine", "_runner", "_replica", "_joint"
        return super().__getstate__() | {
            name: vars(self)[name] for name in own if name in vars(self)
        }

    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        check_positive("inner_lr", group["inner_lr"])
        check_count("inner_steps", group["inner_steps"])
        if group["inner_batch_size"] is not None:
            check_count("inner_batch_size", group["inner_batch_size"])

    def _inner_rates(self) -> dict[int, float]:
        return {
            id(param): float(-group["inner_lr"] if group["maximize"] else group["inner_lr"])
            for group in self.param_groups
            for param in group["params"]
            if param.requires_grad
        }

    def _job(self, task_loss: TaskLoss) -> Job:
        survey = Survey(task_loss.model, task_loss.loss_fn)
        unclaimed, options = self._inner_rates(), self.param_groups[0]
        rates = [unclaimed.pop(id(param), None) for param in survey.params]
        if unclaimed:
            raise ValueError(
                f"{len(unclaimed)} of the optimizer's parameters belong to neither the model nor a "
                "loss module of this TaskLoss, so they would never be trained"
            )
        points = [survey.params]
        if previous := self._previous_weights():
            points.append(previous_point(survey.params, previous))
        return Job(
            survey,
            rates,
            points,
            options["inner_steps"],
            options["inner_batch_size"],
            options["seed"],
            options["draws"],
        )

    def _run(self, job: Job, tasks: Tasks) -> Outcome:
        return self._runner.run(job, Reptile.meta_gradient, tasks, self.engine)

    def _run_engine(self, task_loss: TaskLoss, tasks: Any) -> MetaGradients:
        if (ranks := self._replica.ranks()) is None:
            job = self._job(task_loss)
            outcome = self._run(job, tasks)
        else:
            with ranks.reporting_failure():
                check_self_contained(task_loss.modules())
                job, batch = self._job(task_loss), SharedBatch(ranks, tasks, task_loss)
            self._replica.align(ranks, task_loss)
            outcome = batch.run(job, self._run)
        own = self._parameter_ids()
        others = [param for param in job.survey.params if id(param) not in own]
        kept = read_gradients(others)
        result = deliver(job, outcome, outcome.buffers.commit)
        put_gradients(others, kept)
        self.param_groups[0]["draws"] += 1
        return result

    def _run_closure(
        self,
        closure: Callable[..., Any],
        tasks: Tasks | Iterable[Iterable[Any]] | None,
        params: list[Tensor],
        scaling: LossScaling,
    ) -> MetaGradients:
        if isinstance(closure, MetaClosure):
            raise TypeError("a learner runs its own inner loops: pair it with STORM, not VRReptile")
        if isinstance(tasks, Tasks):
            raise TypeError(
                "a Tasks goes with metaopt.TaskLoss(model, loss_fn), not with a closure. "
                "Lightning wraps every closure: there, use a metaopt.Reptile learner under STORM, "
                "which takes the same steps"
            )
        if self.param_groups[0]["inner_batch_size"] is not None:
            raise ValueError("inner_batch_size needs a TaskLoss: a closure is given its batches")
        scaling.check_closure_can_run()
        self._notice_compilation(params)
        alone = self._without_accumulation(closure, params) if tasks is None else None
        rates, previous = self._inner_rates(), self._previous_weights()

        def scaled_pass(batch: Any) -> Any:
            loss = closure(batch) if alone is None else alone()
            scaling.unscale(read_gradients(params))
            return loss

        # A newly frozen parameter is still part of the previous point.
        moving = [param for param in params if id(param) in rates or id(param) in previous]
        inner_rates = [rates.get(id(param), 0.0) for param in moving]
        steps = self.param_groups[0]["inner_steps"]
        follow = partial(
            run_trajectories,
            scaled_pass,
            tasks if tasks is not None else [repeat(None)],
            moving,
            inner_rates,
            steps,
            previous,
        )
        if (ranks := self._replica.ranks()) is None:
            paths = follow()
        else:
            self._replica.align(ranks, params)
            paths = self._joint.run(ranks, moving, follow, (inner_rates, steps))
        if not paths.tasks:
            raise ValueError("tasks is empty")
        put_gradients(moving, paths.current)
        return MetaGradients(paths.loss, paths.current, paths.previous, paths.changes.commit)
