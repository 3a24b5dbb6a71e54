"""Follows a model's calls of `F.linear`, for the low-rank engine."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from metaopt._trees import tensors_in
from metaopt.engines.job import Unsupported
from metaopt.engines.questions import QUESTIONS
from metaopt.ops.channel_folding import unmapped


class Factors(NamedTuple):
    """One task's change to a weight, which is `-rate * gradients.T @ inputs`."""

    inputs: Tensor
    gradients: Tensor


class LinearCalls(TorchFunctionMode):
    """Records the calls that multiply by one of `weights`, and notices any other use of them.

    Args:
        weights: Their indices in the survey, by their `id`.
        factors: By index. They are applied along with the weight.
        rates: Likewise.
        probes: Zeros to add to each call's outputs in turn, whose gradients are then the outputs'.

    Attributes:
        inputs: Each call's weight index, with its inputs as `[rows, features]`.
        used_otherwise: The indices of weights that something else has read.
    """

    def __init__(
        self,
        weights: Mapping[int, int],
        factors: Mapping[int, Factors],
        rates: Sequence[float | None],
        probes: Sequence[Tensor] | None,
    ) -> None:
        super().__init__()
        self._weights, self._factors, self._probes = weights, factors, probes
        self._rates, self._versions = rates, list[int]()
        self.inputs: list[tuple[int, Tensor]] = []
        self.used_otherwise: set[int] = set()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        others = [*args, *kwargs.values()]
        if func is F.linear and len(args) > 1 and id(args[1]) in self._weights:
            result = self._linear(self._weights[id(others.pop(1))], *args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if func not in QUESTIONS:
            tensors = (
                t for own in others if not isinstance(own, int | float) for t in tensors_in(own)
            )
            self.used_otherwise.update(
                self._weights[id(t)] for t in tensors if id(t) in self._weights
            )
        return result

    def has_overwritten_inputs(self) -> bool:
        return self._versions != [unmapped(rows)._version for _, rows in self.inputs]

    def _linear(self, index: int, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        outputs = F.linear(x, weight, bias)
        rows, shape = x.reshape(-1, x.shape[-1]), outputs.shape
        if index in self._factors:
            (inputs, gradients), rate = self._factors[index], self._rates[index] or 0.0
            outputs = outputs.add((rows @ inputs.mT @ gradients).view(shape), alpha=-rate)
        if self._probes is not None:
            if len(self.inputs) == len(self._probes) or not torch.is_grad_enabled():
                raise Unsupported("the model calls its linear layers differently from pass to pass")
            outputs = outputs + self._probes[len(self.inputs)].view(shape)
        self.inputs.append((index, rows))
        self._versions.append(unmapped(rows)._version)
        return outputs


class DetachedLinearCalls(LinearCalls):
    """Only records, and keeps the weights that it sees multiplied out of autograd's graph."""

    def __init__(self, weights: Mapping[int, int]) -> None:
        super().__init__(weights, {}, (), None)

    def _linear(self, index: int, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return super()._linear(index, x, weight.detach(), bias)
