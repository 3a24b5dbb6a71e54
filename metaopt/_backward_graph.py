"""Walks the graph that autograd has recorded."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes_behind(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each node that a backward pass from these tensors could reach, once."""
    nodes: list[Any] = list(dict.fromkeys(t.grad_fn for t in tensors if t.grad_fn is not None))
    seen = {None, *nodes}
    for node in nodes:
        yield node
        for source, _ in node.next_functions:
            if source not in seen:
                seen.add(source)
                nodes.append(source)
