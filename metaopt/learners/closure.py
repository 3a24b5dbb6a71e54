"""How a learner's meta-gradients reach `.grad`: through a closure, or through autograd."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from metaopt.engines.job import Job, Outcome, Weights
from metaopt.ops.precision import no_autocast

Gradients: TypeAlias = dict[int, Tensor]
"""Gradients by the `id` of their parameter. Parameters that have none are left out."""


class MetaGradients(NamedTuple):
    """The mean loss and meta-gradients of one batch of tasks."""

    loss: Any
    current: Gradients
    previous: Gradients | None
    commit: Callable[[Tensor | None], None]
    """Advances the model's buffers, unless the given flag says that the step was skipped."""


def previous_point(params: Weights, previous: Mapping[int, Tensor]) -> Weights:
    return [previous.get(id(param), param) for param in params]


def deliver(job: Job, outcome: Outcome, commit: Callable[[Tensor | None], None]) -> MetaGradients:
    """Sets `.grad` to the current point's mean meta-gradient."""
    params = job.survey.params
    current = _by_parameter(params, outcome.gradients[0])
    if not current:
        raise ValueError("the loss does not depend on any parameter that adapts")
    for param in params:
        param.grad = current.get(id(param))
    previous = _by_parameter(params, outcome.gradients[1]) if len(job.points) > 1 else None
    return MetaGradients(outcome.losses, current, previous, commit)


def _by_parameter(params: Weights, gradients: Sequence[Tensor | None]) -> Gradients:
    """Gives each gradient its parameter's dtype and, as fused optimizers assume, its layout."""
    return {
        id(param): gradient
        if gradient.dtype is param.dtype and param.is_contiguous() and gradient.is_contiguous()
        else torch.empty_like(param).copy_(gradient)
        for param, gradient in zip(params, gradients, strict=True)
        if gradient is not None
    }


class MetaClosure:
    """A closure that can also evaluate the previous weights in the same pass, as STORM asks."""

    def __init__(self, run: Callable[[Mapping[int, Tensor]], MetaGradients]) -> None:
        self.at_both_points = run

    def __call__(self) -> Tensor:
        result = self.at_both_points({})
        result.commit(None)
        loss: Tensor = result.loss
        return loss


def per_task_losses(job: Job, outcome: Outcome) -> Tensor:
    """Losses whose backward weights the tasks' meta-gradients, which are already known."""
    losses: Tensor = _PerTaskLosses.apply(  # type: ignore[no-untyped-call]
        outcome.losses, outcome.gradients[0], *job.survey.params
    )
    return losses


class _PerTaskLosses(torch.autograd.Function):
    @staticmethod
    def forward(losses: Tensor, gradients: Sequence[Tensor | None], *params: Tensor) -> Tensor:
        return losses.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        with no_autocast(weights):
            return (
                None,
                None,
                *(
                    None if per_task is None else torch.tensordot(weights.to(per_task), per_task, 1)
                    for per_task in ctx.saved_tensors
                ),
            )
