"""Passes with the model's convolutions and batch-norm blocks on faster operators."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from metaopt._trees import Tree, holds_objects
from metaopt.engines.batch_norm import BatchNorm
from metaopt.engines.batched import BatchedPasses
from metaopt.engines.checkpointing import may_run_again
from metaopt.engines.deferred_norm import Deferred, NormCall, computed, pair
from metaopt.engines.job import Job, Unsupported
from metaopt.engines.loop import SinglePasses
from metaopt.engines.passes import Buffers, Passes
from metaopt.ops.channel_folding import is_mapped, requires_grad, unmapped
from metaopt.ops.convolution import Geometry, convolution
from metaopt.ops.images import channels_last
from metaopt.ops.library import has_kernels
from metaopt.ops.norm_block import Block, Running

_DTYPES = (torch.float32, torch.float64)


class _WithFasterBlocks(Passes):
    @cached_property
    def _normalised(self) -> list[nn.Conv2d]:
        """The convolutions that a batch norm follows in their parent module."""
        return [
            layer
            for module in self.job.survey.modules
            for layer, following in pairwise(module._modules.values())
            if isinstance(layer, nn.Conv2d) and isinstance(following, BatchNorm)
        ]

    def _call(self, function: Callable[..., Tree], *data: Tree) -> tuple[Tree, Buffers]:
        def run(*data: Tree) -> Tree:
            filters = {id(layer._parameters.get("weight")) for layer in self._normalised}
            with _FasterBlocks(filters) as mode:
                result = function(*data)
            if holds_objects(result):
                raise Unsupported("the model returns an object that is not a known container")
            result = computed(result)
            mode.finish()
            return result

        return super()._call(run, *data)  # type: ignore[safe-super]


class ConvolutionalPasses(_WithFasterBlocks, SinglePasses):
    """One task from one point."""


class BatchedConvolutionalPasses(_WithFasterBlocks, BatchedPasses):
    """The runs' channels lie side by side, and each convolution has a group for each run."""

    def at_point(self, values: Sequence[Tensor]) -> Tensor:
        spread = super().at_point(values)
        if values[0].dim() != 4:
            return spread
        # Filters that start channels-last stay so, and no pass has to copy them.
        return torch.unflatten(channels_last(spread.flatten(0, 2)), 0, spread.shape[:3])


def check_applies(job: Job) -> None:
    survey = job.survey
    if not any(param.dim() == 4 and param.dtype in _DTYPES for param in survey.params):
        raise Unsupported("the model has no 2-D convolution in float32 or float64")
    if not has_kernels(survey.params):
        raise Unsupported("no kernels were built for these tensors")
    if torch.is_autocast_enabled(survey.params[0].device.type):
        raise Unsupported("autocast is on")


class _FasterBlocks(TorchFunctionMode):
    """Activations become channels-last, which only code that reads their strides can tell."""

    def __init__(self, normalised: set[int]) -> None:
        super().__init__()
        self._normalised = normalised
        self._last_norm: NormCall | None = None
        self._reshaped: list[tuple[Tensor, int]] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        # A block that runs again during backward would do so without this mode.
        if func in _HANDLERS and not may_run_again():
            result = _HANDLERS[func](self, *args, **kwargs)
            if result is not None:
                return result
        if self._last_norm is not None and self._last_norm.is_awaited_by(args):
            self._advance_last_norm()
        result = func(*args, **kwargs)
        if func in _VIEWS_OR_COPIES and args:
            self._watch(computed(args[0]), result)
        return result

    def finish(self) -> None:
        self._advance_last_norm()
        if any(unmapped(tensor)._version != version for tensor, version in self._reshaped):
            raise Unsupported("an activation is reshaped and then changed in place")

    def convolve(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        x = computed(input)
        if padding == "same" and weight.shape[2:] == (3, 3) and pair(stride) == (1, 1):
            padding = dilation
        if isinstance(padding, str) or not _are_plain(x, weight, bias):
            return None
        geometry = Geometry(pair(stride), pair(padding), pair(dilation), groups)
        # On a blank patch, with no bias and no norm, rounding would decide whether a ReLU opens.
        return convolution(
            x, weight, bias, geometry, keeps_zeros=id(weight) not in self._normalised
        )

    def normalise(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor | None:
        self._advance_last_norm()
        z, statistics = computed(input), (running_mean, running_var)
        if not _are_plain(z, weight, bias, *statistics) or eps <= 0:
            return None
        for own in statistics:
            # Statistics that all runs of a vmap share could not advance.
            if own is not None and (requires_grad(own) or (is_mapped() and unmapped(own) is own)):
                return None
        weight = z.new_ones(z.shape[1]) if weight is None else weight
        bias = z.new_zeros(z.shape[1]) if bias is None else bias
        self._last_norm = NormCall(z, weight, bias, Running(*statistics, momentum, eps))
        return Deferred.of(self._last_norm, Block(window=1, slope=1.0, uses_batch=training))

    def view(self, input: Tensor, *shape: Any, **options: Any) -> Tensor | None:
        """A view that the model's own layout would allow becomes a copy."""
        x = computed(input)
        if x.dim() != 4 or options:
            return None
        try:
            view: Tensor = x.view(*shape)
        except RuntimeError:
            view = x.contiguous().view(*shape)
            self._watch(x, view)
        return view

    def refuse(self, *_: Any, **__: Any) -> None:
        raise Unsupported("the model or loss calls as_strided")

    def _watch(self, source: Tensor, result: Tensor) -> None:
        """Whether these two share their memory depends on the layout, and a write would show it."""
        if source.dim() > 1 and source.shape[2:] != (1, 1):
            self._reshaped += [(own, unmapped(own)._version) for own in (source, result)]

    def _advance_last_norm(self) -> None:
        """Running statistics must advance in order, and even if nothing uses the result."""
        if self._last_norm is not None and self._last_norm.latest is not None:
            self._last_norm.latest.compute()


def _are_plain(images: Tensor, *others: Tensor | None) -> bool:
    """Whether these are a batch of images and its operands, of one dtype that has kernels."""
    if images.dim() != 4 or images.dtype not in _DTYPES or not images.numel():
        return False
    for tensor in (images, *others):
        if tensor is not None and (
            type(tensor) not in (Tensor, nn.Parameter) or tensor.dtype is not images.dtype
        ):
            return False
    return not torch.is_autocast_enabled("cpu" if images.is_cpu else "cuda")


_VIEWS_OR_COPIES = frozenset(
    [Tensor.contiguous, Tensor.reshape_as]
    + [
        getattr(owner, name)
        for owner in (torch, Tensor)
        for name in ("reshape", "flatten", "ravel")
    ]
)
_HANDLERS: dict[Any, Callable[..., Tensor | None]] = {
    F.conv2d: _FasterBlocks.convolve,
    F.batch_norm: _FasterBlocks.normalise,
    Tensor.view: _FasterBlocks.view,
    Tensor.as_strided: _FasterBlocks.refuse,
    torch.as_strided: _FasterBlocks.refuse,
}
