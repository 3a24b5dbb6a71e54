"""The result of a batch norm, put off until it is known whether a ReLU and a pooling follow."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from metaopt._trees import Tree, tensors_in
from metaopt.engines.checkpointing import may_run_again
from metaopt.engines.job import Unsupported
from metaopt.engines.questions import QUESTIONS
from metaopt.ops.channel_folding import requires_grad, unmapped
from metaopt.ops.norm_block import Block, Running, norm_block


class NormCall:
    """One call of `F.batch_norm`. However many results come of it, its statistics advance once.

    Attributes:
        latest: Its newest result, until one is computed.
    """

    def __init__(self, z: Tensor, weight: Tensor, bias: Tensor, running: Running) -> None:
        self.operands, self._running = (z, weight, bias), running
        self._versions = [unmapped(operand)._version for operand in self.operands]
        self.has_gradients = torch.is_grad_enabled()
        self.is_recorded = self.has_gradients and any(map(requires_grad, self.operands))
        self.latest: Deferred | None = None
        self.has_run = False

    def is_awaited_by(self, arguments: Tree) -> bool:
        """Whether they hold a running statistic that has yet to advance."""
        if self.latest is None:
            return False
        mean, variance = self._running[:2]
        return any(own is mean or own is variance for own in tensors_in(arguments))

    def run(self, block: Block) -> Tensor:
        if self._versions != [unmapped(operand)._version for operand in self.operands]:
            raise Unsupported("a batch norm's input is changed in place")
        running = self._running
        if self.has_run and block.uses_batch:
            running = running._replace(mean=None, variance=None)
        self.has_run, self.latest = True, None
        with torch.set_grad_enabled(self.has_gradients):
            return norm_block(*self.operands, running, block)


class Deferred(Tensor):
    """Has a shape but no storage. Any use, other than to extend the block, computes its value."""

    call: NormCall
    block: Block
    value: Tensor | None

    @staticmethod
    def of(call: NormCall, block: Block) -> "Deferred":
        z = call.operands[0]
        count, channels, height, width = z.shape
        shape = count, channels, height // block.window, width // block.window
        deferred: Deferred = Tensor._make_wrapper_subclass(
            Deferred, shape, dtype=z.dtype, device=z.device
        )
        deferred.call, deferred.block, deferred.value = call, block, None
        call.latest = None if call.has_run else deferred
        return deferred

    def compute(self) -> Tensor:
        # A custom autograd.Function has taken this tensor for a constant, and cut the graph.
        if self.call.is_recorded and not torch.is_grad_enabled():
            raise Unsupported("a batch norm's result is used where gradients are off")
        if self.value is None:
            if self.call.is_recorded and may_run_again():
                raise Unsupported("a batch norm's result goes straight into a checkpointed block")
            self.value = self.call.run(self.block)
        return self.value

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in QUESTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        extends = func in _EXTENSIONS and args and type(args[0]) is Deferred and args[0].is_open()
        if extends and (extended := _EXTENSIONS[func](*args, **kwargs)) is not None:
            return extended
        return func(*map(computed, args), **{key: computed(own) for key, own in kwargs.items()})

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise Unsupported(f"a batch norm's result reaches {func} past Python")

    def is_open(self) -> bool:
        is_same_mode = torch.is_grad_enabled() == self.call.has_gradients
        return self.value is None and is_same_mode and not may_run_again()


def computed(tree: Tree) -> Tree:
    """The tree with values in place of its deferred tensors."""
    if isinstance(tree, Tensor | int | float | None):
        return tree.compute() if type(tree) is Deferred else tree
    return pytree.tree_map_only(Deferred, Deferred.compute, tree)


def _activate(x: Deferred, negative_slope: float = 0.01, inplace: bool = False) -> Deferred | None:
    if x.block.slope != 1 or negative_slope < 0:
        return None
    block = x.block._replace(slope=float(negative_slope))
    if not inplace:
        return Deferred.of(x.call, block)
    x.block = block
    return x


def _pool(
    x: Deferred,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Deferred | None:
    height, width = x.call.operands[0].shape[2:]
    settings = [pair(own) for own in (kernel_size, stride or kernel_size, padding, dilation)]
    is_halving = settings == [(2, 2), (2, 2), (0, 0), (1, 1)] and min(height, width) > 1
    rounds_up = ceil_mode and (height % 2 or width % 2)
    if x.block.window != 1 or not is_halving or rounds_up or return_indices:
        return None
    return Deferred.of(x.call, x.block._replace(window=2))


def pair(setting: int | Sequence[int]) -> tuple[int, int]:
    return (setting[0], setting[-1]) if isinstance(setting, Sequence) else (setting, setting)


_EXTENSIONS: dict[Any, Callable[..., Deferred | None]] = {
    F.relu: lambda x, inplace=False: _activate(x, 0, inplace),
    **dict.fromkeys((torch.relu, Tensor.relu), lambda x: _activate(x, 0)),
    **dict.fromkeys((torch.relu_, Tensor.relu_), lambda x: _activate(x, 0, inplace=True)),
    F.leaky_relu: _activate,
    **dict.fromkeys((F.max_pool2d, torch.max_pool2d), _pool),
}
