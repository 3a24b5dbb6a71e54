"""One task's forward passes, at whatever weights the model holds."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from metaopt._trees import Tree, map_tensors
from metaopt.engines.batch_norm import (
    Statistics,
    norms_with_statistics,
    recording_statistics,
    using_statistics,
)
from metaopt.engines.checkpointing import WithoutRecomputation
from metaopt.engines.job import Job
from metaopt.engines.task_loss import call_model, checked_loss


class Forward:
    """Joins a job's model, readout and loss, and gives the queries their batch-norm statistics."""

    def __init__(self, job: Job) -> None:
        survey = job.survey
        self._model, self._readout, self._loss_fn = survey.model, survey.readout, survey.loss_fn
        self._modules, self._support_norms = survey.modules, job.support_norms

    def support_loss(self, x: Tree, y: Tree) -> Tensor:
        outputs = self._outputs(x)
        if self._readout is not None:
            outputs = self._readout(outputs, _copy(y), outputs)
        return self.loss(outputs, y)

    def query_loss(self, support_x: Tree, support_y: Tree, x: Tree, y: Tree) -> Tensor:
        return self.loss(self.predictions(support_x, support_y, x), y)

    def loss(self, predictions: Any, y: Tree) -> Tensor:
        return checked_loss(self._loss_fn, predictions, _copy(y))

    def predictions(self, support_x: Tree, support_y: Tree, x: Tree) -> Any:
        if self._readout is None and not self._support_norms:
            return self._outputs(x)
        support_outputs, statistics = self.support_outputs(support_x)
        outputs = self.query_outputs(x, statistics)
        if self._readout is None:
            return outputs
        return self._readout(support_outputs, _copy(support_y), outputs)

    def support_outputs(self, x: Tree) -> tuple[Any, Statistics]:
        with recording_statistics(self._support_norms) as statistics, self._once():
            return self._outputs(x), statistics

    def query_outputs(self, x: Tree, statistics: Statistics) -> Any:
        """The pass that follows `support_outputs`."""
        with using_statistics(norms_with_statistics(self._modules), statistics), self._once():
            return self._outputs(x)

    def _outputs(self, x: Tree) -> Any:
        return call_model(self._model, _copy(x))

    def _once(self) -> AbstractContextManager[object]:
        """The two passes normalise differently, which a later run of a block would not know."""
        is_needed = self._support_norms and torch.is_grad_enabled()
        return WithoutRecomputation() if is_needed else nullcontext()


def _copy(data: Tree) -> Tree:
    """The user's code may work in place, as in `x /= 255`, and every pass reads the same data."""
    return map_tensors(Tensor.clone, data)
