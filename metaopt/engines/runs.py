"""The three primitives in which learners and engines meet: adapt, evaluate and pull back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from metaopt._trees import Tree, map_tensors, tensors_in
from metaopt.engines.batch_norm import in_mode, recording_statistics
from metaopt.engines.buffers import BufferChanges, buffer_slots
from metaopt.engines.job import Chunk, Job, Method, Outcome, Weights
from metaopt.engines.randomness import RandomState, rehearsal
from metaopt.engines.task_loss import call_model, task_loss
from metaopt.ops.library import compute_dtype
from metaopt.ops.minibatch import draw_minibatches
from metaopt.ops.multi_tensor import inner_step_

Buffers = dict[Tensor, Tensor]
"""Values for the model's buffers."""


class Step(NamedTuple):
    """What it takes to repeat one inner step."""

    weights: Weights
    random_state: RandomState


class Adapted(NamedTuple):
    weights: Weights
    loss: Tensor
    """The support loss of the last inner step, taken before that step."""
    mean_gradient: Weights
    """The mean of the inner gradients: `(start - weights) / (steps * rate)`, with less rounding."""
    path: list[Step] | None


class Evaluated(NamedTuple):
    loss: Tensor
    gradient: Weights


class Runs(ABC):
    """Inner loops that run side by side.

    Weights are lists of the parameters that adapt. An engine may put leading dimensions, `shape`,
    in front of every weight and loss, so a method must treat the entries of those independently.

    Attributes:
        shape: `()` for one run, or `(tasks, points)`.
        start: The weights that the inner loops start from. They must not be written to.
    """

    shape: tuple[int, ...]
    start: Weights

    def __init__(self, job: Job, chunk: Chunk) -> None:
        self.job, self.chunk = job, chunk
        self._adapting = [index for index, rate in enumerate(job.rates) if rate is not None]
        self._rates = [rate for rate in job.rates if rate is not None]
        self._slots = buffer_slots(job.survey.modules)
        self._is_used = [False] * len(self._adapting)
        self._advanced: Buffers | None = None
        self._loss = partial(task_loss, job.survey.model, job.survey.loss_fn)

        self._picks = None
        if (batch_rows := job.batch_rows(chunk.tasks)) is not None:
            rows = tensors_in(chunk.tasks.support_x)[0].shape[1]
            picks = draw_minibatches(
                chunk.places(), job.steps, rows, batch_rows, job.seed, job.draw
            )
            self._picks = picks.to(chunk.tasks.device, non_blocking=True)

    def adapt(self, *, keep_path: bool = False) -> Adapted:
        """Takes the inner SGD steps on the support set. `pull_back` needs `keep_path`."""
        weights = [weight.clone() for weight in self.start]
        totals = [torch.zeros_like(w, dtype=compute_dtype(w.dtype)) for w in weights]
        loss, path = totals[0].new_full(self.shape, torch.nan), []
        for step in range(self.job.steps):
            if keep_path:
                path.append(Step([w.clone() for w in weights], RandomState(weights[0].device)))
            with in_mode(self.job.support_norms, training=True):
                loss, gradient = self._differentiate(weights, self._support_batch(step), {})
            inner_step_(weights, gradient, totals, self._rates)
        torch._foreach_div_(totals, max(1, self.job.steps))
        return Adapted(weights, loss, totals, path if keep_path else None)

    def evaluate(self, weights: Weights) -> Evaluated:
        """The query loss and its gradient at `weights`."""
        statistics = self.support_statistics(weights)
        with in_mode(self.job.support_norms, training=False):
            return self._differentiate(weights, self.chunk.tasks.queries(), statistics)

    def pull_back(self, adapted: Adapted, vector: Weights) -> Weights:
        """Carries a gradient at the adapted weights back through the inner steps to `start`.

        Each step costs one Hessian-vector product, so only its weights have to be kept.
        """
        if adapted.path is None:
            raise ValueError("pull_back needs the result of adapt(keep_path=True)")
        with rehearsal(vector[0].device), in_mode(self.job.support_norms, training=True):
            for index, (weights, random_state) in reversed(list(enumerate(adapted.path))):
                random_state.restore()
                scaled = list(torch._foreach_mul(vector, self._rates))
                _, product = self._differentiate(weights, self._support_batch(index), {}, scaled)
                vector = list(torch._foreach_sub(vector, product))
        return vector

    def predict(self, weights: Weights) -> Tree:
        """The model's outputs on the query set at `weights`."""
        statistics = self.support_statistics(weights)
        with in_mode(self.job.support_norms, training=False):
            return self._outputs(weights, self.chunk.tasks.queries()[0], statistics)[0]

    def support_statistics(self, weights: Weights) -> Buffers:
        """The statistics of `job.support_norms` on the whole support set, at `weights`."""
        norms = self.job.support_norms
        if not norms:
            return {}
        with recording_statistics(norms):
            _, buffers = self._outputs(weights, self.chunk.tasks.support_x, {})
        statistics = [s for norm in norms for s in (norm.running_mean, norm.running_var)]
        return {buffer: buffers[buffer] for buffer in statistics if buffer is not None}

    def outcome(self, method: Method) -> Outcome:
        """Runs `method`, and reduces its results over the tasks."""
        loss, weights = method(self)
        share = 1 / self.chunk.batch_tasks

        def by_point(result: Tensor) -> list[Tensor]:
            points = self._by_task_and_point(result).to(compute_dtype(result.dtype)).unbind(1)
            return [own if self.job.per_task else own.sum(0).mul_(share) for own in points]

        losses = by_point(loss)
        gradients: list[list[Tensor | None]] = [[None] * len(self.job.rates) for _ in losses]
        for index, weight, is_used in zip(self._adapting, weights, self._is_used, strict=True):
            if is_used:
                for point, gradient in zip(gradients, by_point(weight), strict=True):
                    point[index] = gradient
        changes = BufferChanges()
        for buffer, value in (self._advanced or {}).items():
            changes.add(buffer, buffer, self._by_task_and_point(value)[:, 0], share)
        return Outcome(losses[0], gradients, changes)

    @abstractmethod
    def _holding(self, weights: Weights, buffers: Buffers) -> AbstractContextManager[Weights]:
        """Prepares for `_call`, and gives the leaves whose gradients are those of `weights`."""

    @abstractmethod
    def _call(self, function: Callable[..., Tree], *data: Tree) -> tuple[Tree, Buffers]:
        """`function` on each task's `data`, and the buffers as that pass left them."""

    def _by_task_and_point(self, tensor: Tensor) -> Tensor:
        return tensor if self.shape else tensor[None, None]

    def _support_batch(self, step: int) -> tuple[Tree, Tree]:
        tasks = self.chunk.tasks
        if self._picks is None:
            return tasks.support_x, tasks.support_y
        rows = torch.arange(len(tasks), device=tasks.device)[:, None], self._picks[:, step]
        x, y = (map_tensors(lambda t: t[rows], tree) for tree in (tasks.support_x, tasks.support_y))
        return x, y

    def _outputs(self, weights: Weights, x: Tree, buffers: Buffers) -> tuple[Tree, Buffers]:
        with torch.no_grad(), self._holding(weights, buffers):
            return self._call(partial(call_model, self.job.survey.model), x)

    def _differentiate(
        self,
        weights: Weights,
        batch: tuple[Tree, Tree],
        buffers: Buffers,
        vector: Weights | None = None,
    ) -> Evaluated:
        """The loss with its gradient or, given `vector`, with its Hessian-vector product."""
        # Fused attention has no double backward.
        backends = nullcontext() if vector is None else sdpa_kernel(SDPBackend.MATH)
        with backends, self._holding(weights, buffers) as leaves:
            loss, advanced = self._call(self._loss, *batch)
            if self._advanced is None:
                self._advanced = {key: value.detach().clone() for key, value in advanced.items()}
            gradient = self._gradient(loss.sum(), leaves, create_graph=vector is not None)
            if vector is not None:
                slope = sum((g * v).sum() for g, v in zip(gradient, vector, strict=True))
                gradient = self._gradient(torch.as_tensor(slope), leaves, create_graph=False)
        return Evaluated(loss.detach(), gradient)

    def _gradient(self, scalar: Tensor, leaves: Weights, create_graph: bool) -> Weights:
        if not scalar.requires_grad:
            return [torch.zeros_like(leaf) for leaf in leaves]
        found = torch.autograd.grad(scalar, leaves, allow_unused=True, create_graph=create_graph)
        self._is_used = [was or g is not None for was, g in zip(self._is_used, found, strict=False)]
        return [
            torch.zeros_like(leaf) if g is None else g.to_dense()
            for g, leaf in zip(found, leaves, strict=True)
        ]
