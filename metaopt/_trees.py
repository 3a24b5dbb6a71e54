"""Inputs, targets and outputs: a tensor, or tensors nested in containers beside other values."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor
from torch.utils import _pytree as pytree

Tree: TypeAlias = Any


class Unstacked(list[Tree]):
    """One tree for each task, where they differ in size."""


def tensors_in(tree: Tree) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if tree is None:
        return []
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    if isinstance(tree, Tensor):
        return function(tree)
    return None if tree is None else pytree.tree_map_only(Tensor, function, tree)


def index_tensors(tree: Tree, index: Any) -> Tree:
    return map_tensors(lambda tensor: tensor[index], tree)


def replace_tensors(tree: Tree, tensors: Sequence[Tensor]) -> Tree:
    """The inverse of `tensors_in`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)


def join_trees(join: Callable[[list[Tensor]], Tensor], trees: Sequence[Tree]) -> Tree:
    """Stacks or concatenates the corresponding tensors of trees that have one structure."""
    columns = zip(*map(tensors_in, trees), strict=True)
    return replace_tensors(trees[0], [join(list(column)) for column in columns])


def signature(tree: Tree) -> str:
    """Equal for trees that can be stacked."""
    leaves, structure = pytree.tree_flatten(tree)
    described = [
        (leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else leaf
        for leaf in leaves
    ]
    return repr((described, structure))
