"""Shows that a model would still make the calls that a graph was captured from.

Whatever Python values a forward pass reads, they reach the GPU only as the torch functions that it
calls and their arguments. A script lists those. To check it, the pass runs again while every call
is answered from the list, so nothing is computed.
"""

import gc
import weakref
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from metaopt._backward_graph import nodes_behind
from metaopt._trees import Tree, index_tensors, map_tensors, replace_tensors, tensors_in
from metaopt.data.tasks import Tasks
from metaopt.engines.batch_norm import in_mode
from metaopt.engines.forward import Forward
from metaopt.engines.graphs.calls import Prompter, Recorder
from metaopt.engines.graphs.harmless import harmlessly
from metaopt.engines.guard import Guard
from metaopt.engines.job import Job, Unsupported
from metaopt.engines.purity import attempting, expecting_purity
from metaopt.engines.randomness import RandomState
from metaopt.ops.mlp import Goal


class Script:
    """The calls of one task's passes.

    Raises:
        Unsupported: If the passes depend on more than those calls show.
    """

    def __init__(self, job: Job, goal: Goal, tasks: Tasks) -> None:
        self._goal, self._device = goal, tasks.device
        self._guard = None if job.survey.readout is not None else Guard.of(job.survey)
        made = self._record(job, _first_task(job, goal, tasks))
        if any(own() is not None for own in made):
            gc.collect()
        if any(own() is not None for own in made):
            raise Unsupported("the model or loss keeps a tensor after the pass")

    def holds(self, job: Job) -> bool:
        # Where the code is simple enough to have a guard, that is several times quicker.
        if self._guard is not None and job.survey.readout is None and self._guard.holds(job.survey):
            return True
        protect = partial(harmlessly, job, self._device, list(self._inputs.values()))
        prompter = Prompter(self._device, self._calls, self._stand_ins, self._inputs, protect)
        try:
            with expecting_purity(job.survey, self._device), prompter.protection, prompter:
                results = self._run(job, self._data)
            return prompter.has_finished() and prompter.describe(results) == self._results
        except Exception:  # if the fault is the user's, an engine shows it
            return False

    def _record(self, job: Job, data: Tree) -> list[weakref.ref[Tensor]]:
        """Returns the tensors that the passes were given and made."""
        inputs, random_state = tensors_in(data), RandomState(torch.device("cpu"))
        recorder = Recorder(self._device, inputs)
        self._data = replace_tensors(data, recorder.stand_ins.copy())
        self._inputs = {id(a): b.clone() for a, b in zip(recorder.stand_ins, inputs, strict=True)}
        with attempting("on one task", job.survey, self._device):
            with harmlessly(job, self._device, inputs):
                with recorder:
                    results = self._run(job, data)
                if random_state.has_drawn():
                    raise Unsupported("the model or loss draws random numbers on the CPU")
            if recorder.refusal is not None:
                raise Unsupported(recorder.refusal)
            _check_no_custom_backward(results)
            self._calls, self._results = recorder.calls, recorder.describe(results)
        self._stand_ins = {id(own): own for own in recorder.stand_ins}
        return recorder.forget()

    def _run(self, job: Job, data: Sequence[Tree]) -> list[Tensor]:
        forward, (batch, whole, queries) = Forward(job), data
        results = []
        with in_mode(job.support_norms, training=True), torch.enable_grad():
            if job.steps or job.subspaces is not None or self._goal is Goal.IMPLICIT_GRADIENT:
                results += [forward.support_loss(*own) for own in (batch, whole) if own]
            if self._goal in (Goal.QUERY_OUTPUTS, Goal.MATCH_OUTPUTS):
                with torch.no_grad():
                    results += tensors_in(forward.predictions(whole[0], whole[1], queries[0]))
            if self._goal.reads_queries and self._goal is not Goal.QUERY_OUTPUTS:
                results.append(forward.query_loss(*whole, *queries))
        return results


def _first_task(job: Job, goal: Goal, tasks: Tasks) -> tuple[Tree, Tree, Tree]:
    """Copies of a mini-batch, if there are any, of the support set, and of the queries."""
    queries = tasks.queries() if goal.reads_queries else None
    whole, queries = index_tensors(((tasks.support_x, tasks.support_y), queries), 0)
    rows = job.batch_rows(tasks)
    batch = None if rows is None else index_tensors(whole, slice(rows))
    copies: tuple[Tree, Tree, Tree] = map_tensors(Tensor.clone, (batch, whole, queries))
    return copies


def _check_no_custom_backward(results: list[Tensor]) -> None:
    """Such a function can read Python values that no call of the forward pass shows."""
    if any(isinstance(node, BackwardCFunction) for node in nodes_behind(results)):
        raise Unsupported("the model or loss has an autograd.Function of its own")
