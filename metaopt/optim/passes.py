"""Runs the user's own forward and backward code at other weights than the current ones."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from metaopt.engines.module_watch import ModuleWatch
from metaopt.learners.closure import Gradients
from metaopt.ops.multi_tensor import swap_


@contextmanager
def holding(params: list[Tensor], values: Mapping[int, Tensor]) -> Iterator[None]:
    """For a while, the parameters whose `id` is in `values` change places with those tensors.

    The values move, not the storage, so whatever holds a parameter's address (cuDNN, a CUDA graph,
    DDP) stays right.
    """
    moved = [param for param in params if id(param) in values]
    others, is_swapped = [values[id(param)] for param in moved], torch.tensor(False, device="cpu")

    def swap() -> None:
        swap_(moved, others, is_swapped)
        torch.clear_autocast_cache()  # autocast would go on using its casts of the old values

    try:
        if moved:
            swap()
        yield
    finally:
        if is_swapped:
            swap()


def read_gradients(params: list[Tensor]) -> Gradients:
    return {id(param): param.grad for param in params if param.grad is not None}


def take_gradients(params: list[Tensor]) -> Gradients:
    """Removes the gradients from the parameters."""
    taken = read_gradients(params)
    put_gradients(params, {})
    # A view of one of DDP's buckets would be overwritten by the next backward pass.
    return {key: g.clone() if g._is_view() else g for key, g in taken.items()}


def put_gradients(params: list[Tensor], gradients: Gradients) -> None:
    for param in params:
        param.grad = gradients.get(id(param))


class Bystanders(ModuleWatch):
    """Keeps the gradients of its block from the parameters that no optimizer there has claimed.

    Another optimizer's parameters would otherwise get both points' gradients.
    """

    _claimed: ClassVar[set[int]] = set()

    def __init__(self, own: list[Tensor]) -> None:
        super().__init__()
        self._own = set(map(id, own))
        self._params: dict[int, Tensor] = {}
        self._gradients: Gradients = {}

    def meet(self, modules: list[nn.Module]) -> None:
        found = {
            id(param): param
            for module in modules
            for param in module.parameters(recurse=False)
            if param.requires_grad
            and param.is_leaf  # functional_call puts other tensors in their place
            and id(param) not in self._claimed
            and id(param) not in self._params
        }
        self._params |= found
        self._gradients |= take_gradients(list(found.values()))

    def __enter__(self) -> "Bystanders":
        self._claimed.update(self._own)
        return super().__enter__()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        super().__exit__(error_type)
        self._claimed.difference_update(self._own)
        put_gradients(list(self._params.values()), self._gradients)


class GradientWatch:
    """Finds out what happens to the existing gradients before the next backward pass adds to them.

    Attributes:
        are_intact: Whether all the gradients were untouched until then.
        has_residue: With `find_residue`, whether any that was untouched is not zero.
    """

    def __init__(self, params: list[Tensor], *, find_residue: bool = False) -> None:
        self._arrivals: Counter[int] = Counter()
        self.are_intact = self.has_residue = False
        self._find_residue = find_residue
        self._watched = [(p, p.grad, p.grad._version) for p in params if p.grad is not None]
        # A hook goes when its node does. Unlike a tensor's hook, it ignores autograd.grad.
        with torch.enable_grad():
            self._nodes = [get_gradient_edge(p).node for p in params if p.requires_grad]
        self._hooks = [
            node.register_prehook(partial(self._before_accumulating, index))
            for index, node in enumerate(self._nodes)
        ]

    @property
    def passes(self) -> int:
        """How many backward passes have reached the parameters."""
        return max(self._arrivals.values(), default=0)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._nodes.clear()
        if not self._arrivals:
            self._look()

    def are_in_place(self) -> bool:
        return all(param.grad is gradient for param, gradient, _ in self._watched)

    def _before_accumulating(self, index: int, _: object) -> None:
        if not self._arrivals:
            self._look()
        self._arrivals[index] += 1

    def _look(self) -> None:
        untouched = [g for p, g, version in self._watched if _still_holds(p, g, version)]
        self.are_intact = len(untouched) == len(self._watched)
        self.has_residue = self._find_residue and any(gradient.any() for gradient in untouched)


def _still_holds(param: Tensor, gradient: Tensor, version: int) -> bool:
    if param.grad is None or gradient._version != version:
        return False
    # DDP moves the gradients when it rebuilds its buckets.
    return param.grad is gradient or (param.grad._is_view() and torch.equal(param.grad, gradient))
