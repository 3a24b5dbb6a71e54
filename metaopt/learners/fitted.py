"""The ordinary module that `Learner.adapt` returns."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from metaopt._trees import Tree, index_tensors, map_tensors, replace_tensors, tensors_in
from metaopt.data.tasks import Tasks
from metaopt.engines.batch_norm import pooled
from metaopt.engines.buffer_copies import BufferCopies
from metaopt.engines.environment import chunks, environment
from metaopt.engines.forward import Forward
from metaopt.engines.job import Job, Weights
from metaopt.engines.loop import SinglePasses
from metaopt.engines.randomness import rehearsal
from metaopt.engines.refused_reads import RefusedReads
from metaopt.engines.task_loss import Readout, call_model

_NOT_INDEPENDENT = (
    "adapt cannot copy this model: a function that it holds, such as a lambda, a hook or a wrapped "
    "forward, would go on reading the original's weights. Make that a method or a module, or use "
    "predict"
)


class WithReadout(nn.Module):
    """A model followed by a readout that holds one support set's outputs and targets."""

    def __init__(self, model: nn.Module, readout: Readout, support_outputs: Tree, y: Tree) -> None:
        super().__init__()
        self.model, self.readout = model, readout
        self._support = support_outputs, y
        self._names = [f"support_{index}" for index in range(len(tensors_in(self._support)))]
        for name, tensor in zip(self._names, tensors_in(self._support), strict=True):
            self.register_buffer(name, tensor)
        self.training = model.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs, y = replace_tensors(self._support, [self.get_buffer(n) for n in self._names])
        return self.readout(outputs, y, self.model(*args, **kwargs))


def fitted_copy(job: Job, task: Tasks, adapted: Weights) -> nn.Module:
    """The job's model at one task's `adapted` weights, with that task's batch-norm statistics."""
    survey = job.survey
    moving = [param for param, rate in zip(survey.params, job.rates, strict=True) if rate]
    with environment(job, task), torch.no_grad():
        chunk = next(chunks(job, task))
        copies: dict[int, object] = {
            id(param): nn.Parameter(torch.empty_like(param).copy_(weight[0]))
            for param, weight in zip(moving, adapted, strict=True)
        }
        if survey.readout is not None or job.support_norms:
            passes = SinglePasses(job, chunk)
            params = [survey.params[index] for index in passes.trained]
            weights = tensors_in([copies.get(id(param), param) for param in params])
            with passes.holding([weight.detach() for weight in weights]) as held:
                outputs, statistics = passes.call(Forward(job).support_outputs, held.support_x)
            for norm, calls in statistics.items():
                mean, variance = pooled(calls)
                copies |= {id(norm.running_mean): mean, id(norm.running_var): variance}
        for module in survey.modules:
            # The old weight_norm and spectral_norm leave a result that deepcopy refuses.
            for value in vars(module).values():
                if isinstance(value, Tensor) and not value.is_leaf:
                    copies[id(value)] = value.detach().clone()
        model, readout = copy.deepcopy((survey.model, survey.readout), copies)
        _fit_scripted(survey.model, model, copies)
        _check_reads_none_of(moving, model, index_tensors(chunk.tasks.support_x, 0))
        if readout is None:
            return model
        return WithReadout(model, readout, *map_tensors(Tensor.clone, (outputs, held.support_y)))


def _fit_scripted(original: nn.Module, twin: nn.Module, copies: dict[int, object]) -> None:
    """TorchScript copies itself without looking at what `deepcopy` was told to put in."""
    for source, module in zip(original.modules(), twin.modules(), strict=True):
        if isinstance(module, torch.jit.ScriptModule):
            for name, param in source.named_parameters(recurse=False):
                value = copies.get(id(param), param)
                assert isinstance(value, Tensor)
                getattr(module, name).copy_(value).requires_grad_(param.requires_grad)


def _check_reads_none_of(originals: Weights, twin: nn.Module, x: Tree) -> None:
    """`deepcopy` shares functions, and with them whatever they close over."""
    buffers = BufferCopies(list(twin.modules()))
    buffers.renew()
    refusal = partial(ValueError, _NOT_INDEPENDENT)
    with rehearsal(originals[0].device), RefusedReads(originals, refusal):
        call_model(twin, map_tensors(Tensor.clone, x))
    buffers.withdraw()
