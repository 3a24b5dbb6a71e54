"""Follows a model's calls of `F.linear`, for the low-rank engine."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from metaopt._trees import tensors_in
from metaopt.engines.job import Unsupported

_QUESTIONS = frozenset(
    [Tensor.dim, Tensor.size, Tensor.numel]
    + [getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")]
)


class Factors(NamedTuple):
    """One task's change to a weight, which is `changes.T @ inputs`."""

    inputs: Tensor
    changes: Tensor


class LinearCalls(TorchFunctionMode):
    """Records the calls that multiply by one of `weights`, and notices any other use of them.

    Args:
        weights: Their indices in the survey, by their `id`.
        factors: By index. They are applied along with the weight.
        probes: Zeros to add to each call's outputs in turn, whose gradients are then the outputs'.

    Attributes:
        inputs: Each call's weight index, with its inputs as `[rows, features]`.
        used_otherwise: The indices of weights that something else has read.
    """

    def __init__(
        self,
        weights: Mapping[int, int],
        factors: Mapping[int, Factors],
        probes: Sequence[Tensor] | None,
    ) -> None:
        super().__init__()
        self._weights, self._factors, self._probes = weights, factors, probes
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
        result, others = func(*args, **kwargs), [*args, *kwargs.values()]
        if func is F.linear and len(args) > 1 and id(args[1]) in self._weights:
            result = self._corrected(args[0], self._weights[id(others.pop(1))], result)
        if func not in _QUESTIONS:
            tensors = (
                t for own in others if not isinstance(own, int | float) for t in tensors_in(own)
            )
            self.used_otherwise.update(
                self._weights[id(t)] for t in tensors if id(t) in self._weights
            )
        return result

    def _corrected(self, x: Tensor, index: int, outputs: Tensor) -> Tensor:
        rows, shape = x.reshape(-1, x.shape[-1]), outputs.shape
        if index in self._factors:
            inputs, changes = self._factors[index]
            outputs = outputs + (rows @ inputs.mT @ changes).view(shape)
        if self._probes is not None:
            if len(self.inputs) == len(self._probes) or not torch.is_grad_enabled():
                raise Unsupported("the model calls its linear layers differently from pass to pass")
            outputs = outputs + self._probes[len(self.inputs)].view(shape)
            # The model may go on to overwrite its inputs.
            rows = rows.clone()
        self.inputs.append((index, rows))
        return outputs
