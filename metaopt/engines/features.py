"""When only a model's head adapts, runs the rest once and the inner loops on its features."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from metaopt._trees import Tree, Unstacked, holds_objects, map_tensors, replace_tensors, tensors_in
from metaopt.data.tasks import Tasks
from metaopt.engines.batch_norm import BatchNorm
from metaopt.engines.forward import Forward
from metaopt.engines.heads import Tail
from metaopt.engines.job import Chunk, Job, Outcome, Unsupported, Weights
from metaopt.engines.loop import SinglePasses
from metaopt.engines.passes import Held, Passes, reaches
from metaopt.engines.purity import attempting
from metaopt.engines.randomness import RandomState, rehearsal
from metaopt.engines.refused_reads import RefusedReads
from metaopt.engines.runs import Runs
from metaopt.engines.survey import Survey


class _Call(NamedTuple):
    features: Tensor
    output: Tensor


@contextmanager
def _watching(model: nn.Module, head: nn.Module, device: torch.device) -> Iterator[list[_Call]]:
    """Records the head's calls, and cuts the graph in front of it."""
    features: list[Tensor] = []
    calls: list[_Call] = []
    versions: list[tuple[Tensor, int]] = []
    entries: list[None] = []  # into a tail's own nn.Sequential, and not yet out of its last layer
    is_autocast = torch.is_autocast_enabled(device.type)
    # Features that are computed once cannot follow the head's weights, even detached ones.
    refusal = partial(Unsupported, "the model reads the head's parameters outside the head")
    reads = RefusedReads(head.parameters(), refusal)
    reads.is_on = False

    def switch(is_on: bool, *_: object) -> None:
        reads.is_on = is_on

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            raise Unsupported("the head is not called on a single tensor")
        if isinstance(head, Tail) and not entries:
            raise Unsupported("the model calls the layers of an nn.Sequential by itself")
        if torch.is_autocast_enabled(device.type) != is_autocast:
            raise Unsupported("the model switches autocast on or off")
        switch(False)
        features.append(args[0])
        versions.append((args[0], args[0]._version))
        return (args[0].detach(),), kwargs

    def after(_: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not isinstance(output, Tensor):
            raise Unsupported("the head does not return a single tensor")
        if len(features) != 1:
            raise Unsupported("a forward pass does not call the head exactly once")
        calls.append(_Call(features.pop(), output))
        entries.clear()
        switch(True)
        versions.append((output, output._version))

    whole, first, last = (head.whole, head[0], head[-1]) if isinstance(head, Tail) else [head] * 3
    with (
        whole.register_forward_pre_hook(lambda *_: entries.append(None)),
        first.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
        last.register_forward_hook(after),
        model.register_forward_pre_hook(partial(switch, True), prepend=True),
        model.register_forward_hook(partial(switch, False)),
        reads,
    ):
        yield calls
    if any(tensor._version != version for tensor, version in versions):
        raise Unsupported("the head's input or output is changed in place")


def _features(calls: list[_Call], x: Tree, outputs: Tree) -> Tensor:
    """The input of the one call that has just made `outputs`."""
    if len(calls) != 1:
        raise Unsupported("a forward pass does not call the head exactly once")
    features, output = calls.pop()
    if list(map(id, tensors_in(outputs))) != [id(output)] or holds_objects(outputs):
        raise Unsupported("the model returns more than its head's output")
    if features.shape[:1] != tensors_in(x)[0].shape[:1]:
        raise Unsupported("the head's input does not have one row for each of the model's")
    return features


def _buffer_versions(survey: Survey) -> list[tuple[int, int]]:
    """Batch norm's are left out, because no pass reads what another has written to them."""
    modules = (module for module in survey.modules if not isinstance(module, BatchNorm))
    buffers = [buffer for module in modules for buffer in module.buffers(recurse=False)]
    return [(id(buffer), buffer._version) for buffer in buffers if not buffer.is_inference()]


class _Packaged(nn.Module):
    """A head whose output goes into the container that the model returns."""

    def __init__(self, head: nn.Module, container: Tree) -> None:
        super().__init__()
        self.head, self.container = head, container

    def forward(self, features: Tensor) -> Tree:
        return replace_tensors(self.container, [self.head(features)])


class HeadSplit:
    """A job's model as a body, whose features are computed once, and a head with jobs of its own.

    Args:
        reads_queries: Whether the queries' features are needed.

    Raises:
        Unsupported: If a pass over the first task shows that the model cannot be split so.
    """

    def __init__(self, job: Job, head: nn.Module, chunk: Chunk, reads_queries: bool) -> None:
        self._job, self._head, self._forward = job, head, Forward(job)
        self._reads_queries = reads_queries
        self._indices = {id(param): index for index, param in enumerate(job.survey.params)}
        with attempting("with its head split off", job.survey, chunk.tasks.device):
            self._survey = self._probe(SinglePasses(job, chunk.first()))
        self._own = [self._indices[id(param)] for param in self._survey.params]

    def meta_gradient(
        self, run: Callable[[Job, Tasks], Outcome], runs: Runs
    ) -> tuple[Tensor, Weights]:
        """`run` takes the head's job, and its gradients by the features go back into the body."""
        passes = runs.passes
        with runs.holding(runs.start) as held:
            features = self._features(passes, held)
            outcomes: list[Outcome] = []
            for column in reversed(range(len(passes.points))):
                with rehearsal(features[0].device) if column else nullcontext():
                    outcomes.insert(0, run(*self._head_job(passes, features, column)))

            def by_run(columns: list[Tensor]) -> Tensor:
                return torch.stack(columns, 1) if passes.shape else columns[0][0]

            def by_features(outcome: Outcome, slot: int) -> Tensor:
                return torch.cat([part.gradient for part in outcome.inputs[slot :: len(reached)]])

            reached = [own for own in features if own.requires_grad]
            upstream = [by_run([by_features(o, i) for o in outcomes]) for i in range(len(reached))]
            weights = passes.gradient(reached, held.leaves, upstream)
        for own, index in enumerate(self._own):
            found = tensors_in([outcome.gradients[0][own] for outcome in outcomes])
            if found:
                position = passes.trained.index(index)
                weights[position] = by_run(found)
                passes.mark_used(position)
        return by_run([outcome.losses for outcome in outcomes]), weights

    def predictions(self, predict: Callable[[Job, Tasks], Tree], runs: Runs) -> Tree:
        predictions = self._on_features(predict, runs)
        if isinstance(predictions, Unstacked):
            raise Unsupported("the tasks' predictions differ in size")
        return runs.passes.spread(predictions)

    def adapted_weights(self, adapt: Callable[[Job, Tasks], Weights], runs: Runs) -> Weights:
        adapted: Weights = runs.passes.spread(self._on_features(adapt, runs))
        moving = [index for index in self._own if self._job.rates[index]]
        return [adapted[moving.index(index)] for index in sorted(moving)]

    def _on_features(self, function: Callable[[Job, Tasks], Tree], runs: Runs) -> Tree:
        with torch.no_grad(), runs.holding(runs.start) as held:
            features = self._features(runs.passes, held)
        return function(*self._head_job(runs.passes, features, 0))

    def _features(self, passes: Passes, held: Held) -> list[Tensor]:
        """Those of the support set and, if there is one, of the query set."""

        def compute(support_x: Tree, query_x: Tree) -> list[Tensor]:
            with _watching(self._job.survey.model, self._head, passes.chunk.tasks.device) as calls:
                outputs, statistics = self._forward.support_outputs(support_x)
                features = [_features(calls, support_x, outputs)]
                if query_x is not None:
                    outputs = self._forward.query_outputs(query_x, statistics)
                    features.append(_features(calls, query_x, outputs))
            return features

        query_x = held.query_x if self._reads_queries else None
        features: list[Tensor] = passes.call(compute, held.support_x, query_x)
        return features

    def _head_job(self, passes: Passes, features: list[Tensor], column: int) -> tuple[Job, Tasks]:
        job, chunk = self._job, passes.chunk
        support, query, *_ = [
            passes.by_task_and_point(own)[:, column].detach().requires_grad_(own.requires_grad)
            for own in features
        ] + [None]
        query_y = None if query is None else chunk.tasks.query_y
        tasks = Tasks(support, chunk.tasks.support_y, query, query_y)
        point = job.points[passes.points[column]]
        head_job = replace(
            job,
            survey=self._survey,
            rates=[job.rates[index] for index in self._own],
            points=[[point[index].detach() for index in self._own]],
            support_norms=[norm for norm in job.support_norms if norm in self._survey.modules],
            per_task=True,
            reaches_inputs=True,
            numbers=job.numbers_of(chunk),
            head=None,
        )
        return head_job, tasks

    def _probe(self, passes: SinglePasses) -> Survey:
        """The survey of the head with the readout and the loss."""
        survey = self._job.survey
        if any(isinstance(module, torch.jit.ScriptModule) for module in survey.modules):
            raise Unsupported("TorchScript hides the head's calls")
        returned: list[Tree] = []
        device = passes.chunk.tasks.device
        with rehearsal(device), Runs(passes).holding(passes.start()) as held:
            random_state, buffers = RandomState(device), _buffer_versions(survey)
            with (
                _watching(survey.model, self._head, device) as calls,
                survey.model.register_forward_hook(lambda *call: returned.append(call[-1])),
            ):
                loss = self._forward.support_loss(held.support_x, held.support_y)
            features = _features(calls, held.support_x, returned[0])
            # ANIL is defined by features that are computed once. Others only gain speed from them.
            if self._job.head is None and random_state.has_drawn():
                raise Unsupported("a pass draws random numbers")
            if self._job.head is None and buffers != _buffer_versions(survey):
                raise Unsupported("a pass changes a buffer")

            head = self._head
            if not isinstance(returned[0], Tensor):
                head = _Packaged(head, map_tensors(Tensor.detach, returned[0]))
            tail = Survey(head, survey.loss_fn, survey.readout)
            own = set(map(id, tail.params))
            if reaches(features, [leaf for leaf in held.leaves if id(leaf) in own]):
                raise Unsupported("the features depend on the head's parameters")
            if reaches(loss, [leaf for leaf in held.leaves if id(leaf) not in own]):
                raise Unsupported("the loss depends on the body other than through the head")
        return tail
