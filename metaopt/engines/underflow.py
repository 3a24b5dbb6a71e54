"""Keeps inner backward passes out of float16 autocast, where no `GradScaler` can reach them."""

from typing import Any

import torch
from torch import Tensor

from metaopt._backward_graph import nodes_behind
from metaopt._trees import Tree, tensors_in


def autocasts_to_float16(device: torch.device) -> bool:
    if not torch._C._is_any_autocast_enabled():
        return False
    kind = device.type
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) is torch.float16


def check_for_float16(params: list[Tensor], result: Tree) -> bool:
    """Refuses autocast that could not be switched off from outside. It shows only in the graph.

    A model that is stored in float16 is its user's choice, and passes. Returns whether `result` had
    a graph to check.
    """
    nodes = list(nodes_behind(tensors_in(result)))
    casts = list(filter(_casts_to_float16, nodes))
    if casts and (any(map(_reads_a_wider_leaf, casts)) or _has_only_wider_frozen_weights(params)):
        raise RuntimeError(
            "the model casts its weights to float16, as autocast does. No GradScaler can reach "
            "the inner backward passes, so small gradients would be lost: use bfloat16, or keep "
            "the model in float32 with autocast outside the learner. In Accelerate and Fabric, "
            "prepare the learner, not its model"
        )
    return bool(nodes)


def _casts_to_float16(node: Any) -> bool:
    return bool(node.name() == "ToCopyBackward0") and node._input_metadata[0].dtype is torch.float16


def _reads_a_wider_leaf(node: Any) -> bool:
    while node is not None and len(node.next_functions) == 1:  # such as the views of vmap
        node = node.next_functions[0][0]
    return hasattr(node, "variable") and node.variable.dtype is not torch.float16


def _has_only_wider_frozen_weights(params: list[Tensor]) -> bool:
    """The casts of frozen weights are in no graph."""
    is_any_frozen = not all(param.requires_grad for param in params)
    return is_any_frozen and all(param.dtype is not torch.float16 for param in params)
