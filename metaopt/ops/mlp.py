"""The fused inner loop of an MLP."""

import enum
from collections.abc import Sequence
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metaopt.ops.counters import FaultMonitor
from metaopt.ops.library import compute_dtype, without_autograd

_mlp_adapt = without_autograd("mlp_adapt")
_ABSENT, _FIXED, _ADAPTING = range(3)


class Activation(enum.IntEnum):
    IDENTITY = 0
    RELU = 1
    LEAKY_RELU = 2
    TANH = 3
    SIGMOID = 4
    SILU = 5
    GELU = 6
    GELU_TANH = 7


class LossKind(enum.IntEnum):
    SQUARED_ERROR = 0
    CROSS_ENTROPY = 1
    BINARY_WITH_LOGITS = 2
    BINARY = 3


class Goal(enum.IntEnum):
    """What is wanted of each inner loop."""

    INNER_GRADIENT = 0
    """The last support loss, and the mean of the inner gradients."""
    QUERY_GRADIENT = 1
    """The query loss, and its gradient at the adapted weights."""
    META_GRADIENT = 2
    """The query loss, and its gradient at the start, through the inner steps."""
    QUERY_OUTPUTS = 3


class Layer(NamedTuple):
    """A linear map and its activation. `weight` and `bias` index a point's tensors."""

    inputs: int
    outputs: int
    is_input_major: bool
    weight: int
    bias: int | None = None
    activation: Activation = Activation.IDENTITY
    negative_slope: float = 0.0


class Loss(NamedTuple):
    kind: LossKind
    is_mean: bool
    scale: float = 1.0
    ignore_index: int = -100


class Network(NamedTuple):
    layers: tuple[Layer, ...]
    loss: Loss
    goal: Goal = Goal.INNER_GRADIENT
    query_loss_scale: float = 1.0
    output_shape: tuple[int, ...] = ()
    """Of the model's outputs on one task's queries."""


class FusedMlp:
    """A network with its inner rates, encoded once for the kernel.

    Attributes:
        tensors: The indices of the tensors that the network reads.
        adapting: Those that have a rate.
        weight_count: The number of values in the weight matrices.
        unit_count: The number of inputs and activations in one row.
    """

    def __init__(self, network: Network, rates: Sequence[float | None]) -> None:
        self.network = network
        self._faults = FaultMonitor()
        self.tensors: list[int] = []
        self._codes: list[int] = []
        self._constants: list[float] = []
        for layer in network.layers:
            self._codes += [layer.inputs, layer.outputs, int(layer.activation)]
            self._codes.append(int(layer.is_input_major))
            self._constants.append(layer.negative_slope)
            for index in (layer.weight, layer.bias):
                rate = None if index is None else rates[index]
                self._constants.append(rate or 0.0)
                if index is None:
                    self._codes.append(_ABSENT)
                else:
                    self._codes.append(_FIXED if rate is None else _ADAPTING)
                    self.tensors.append(index)
        self.adapting = [index for index in self.tensors if rates[index] is not None]
        self.weight_count = sum(layer.inputs * layer.outputs for layer in network.layers)
        self.unit_count = network.layers[0].inputs + sum(layer.outputs for layer in network.layers)

    def adapt(
        self,
        points: Sequence[Sequence[Tensor]],
        support: tuple[Tensor, Tensor],
        query: tuple[Tensor | None, Tensor | None],
        *,
        positions: Tensor | None,
        steps: int,
        batch_rows: int,
        seed: int,
        draw: int,
        per_task: bool,
        share: float,
    ) -> tuple[Tensor, list[list[Tensor | None]]]:
        """Takes `steps` SGD steps on every task from every point.

        Returns:
            The first point's loss, and the gradient of each tensor of each point. All are
            multiplied by `share`, and summed over the tasks unless `per_task`. For
            `Goal.QUERY_OUTPUTS`, the outputs and no gradients.
        """
        _, (kind, is_mean, loss_scale, ignore_index), goal, query_scale, _ = self.network
        values, flat, fault = _mlp_adapt(
            [point[index] for point in points for index in self.tensors],
            *(self._codes, self._constants, *support, *query, positions, int(goal)),
            *(int(kind), is_mean, loss_scale, ignore_index, query_scale),
            *(steps, batch_rows, seed, draw, per_task, share),
        )
        if kind in (LossKind.CROSS_ENTROPY, LossKind.BINARY) and self._faults.has_fault(fault):
            when = (
                "" if fault.is_cpu else " in this or an earlier step, whose gradient was made NaN"
            )
            if kind is LossKind.BINARY:
                raise ValueError(f"a binary cross-entropy target is not between 0 and 1{when}")
            classes = self.network.layers[-1].outputs
            raise IndexError(f"a target label is out of bounds for {classes} classes{when}")
        if goal is Goal.QUERY_OUTPUTS:
            return values.view(-1, *self.network.output_shape), []
        remaining = iter(flat)
        gradients: list[list[Tensor | None]] = [[None] * len(point) for point in points]
        for gradient in gradients:
            for index in self.adapting:
                gradient[index] = next(remaining)
        return values, gradients


@torch.library.register_fake("metaopt::mlp_adapt")
def _(
    starts: list[Tensor], codes: list[int], constants: list[float], x: Tensor, *options: Any
) -> tuple[Tensor, list[Tensor], Tensor]:
    _, query_x, _, _, goal, *_, per_task, _ = options
    fault = x.new_empty((), dtype=torch.int32)
    roles = [role for layer in zip(codes[4::6], codes[5::6], strict=True) for role in layer if role]
    losses = x.new_empty(x.shape[:1] if per_task else (), dtype=compute_dtype(starts[0].dtype))
    if goal == Goal.QUERY_OUTPUTS:
        return losses.new_empty(*query_x.shape[:2], codes[-5]), [], fault
    adapting = [start for start, role in zip(starts, cycle(roles)) if role == _ADAPTING]
    gradients = [losses.new_empty(*losses.shape, *start.shape) for start in adapting]
    return losses, gradients, fault
