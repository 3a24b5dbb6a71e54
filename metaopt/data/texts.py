"""Raw strings as the inputs of tasks. They stay in lists, on the host."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from metaopt._trees import tensors_in


def holds_text(x: Any) -> bool:
    """Whether `x` is strings in lists, and not a model's arguments, of which one is a tensor."""
    if isinstance(x, np.ndarray):
        return x.dtype.kind in "OUT" and holds_text(x.tolist())
    if isinstance(x, list | tuple):
        return any(map(holds_text, x)) and not tensors_in(x)
    return isinstance(x, str) or (hasattr(x, "iloc") and holds_text(np.asarray(x)))  # pandas


def checked_texts(name: str, texts: Any) -> list[str]:
    """One set's texts, as a list."""
    if isinstance(texts, str | Tensor) or not hasattr(texts, "__len__"):
        raise TypeError(f"{name} must be a list of strings, not {type(texts).__name__}")
    if not len(texts):
        raise ValueError(f"{name} is empty")
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"{name} must hold only strings, but row {row} is {text!r}")
    return list(map(str, texts))


def as_labels(name: str, y: Any) -> Tensor:
    try:
        labels = torch.as_tensor(y.to_numpy(copy=True) if hasattr(y, "iloc") else y)  # pandas
    except (RuntimeError, TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be numbers, as a tensor or in lists. Number each task's classes from 0, "
            "and give their names as classes="
        ) from error
    return labels if labels.is_floating_point() else labels.long()


def checked_text_set(name: str, x: Any, y: Any) -> tuple[list[list[str]], Tensor | None]:
    """The `[tasks][rows]` strings and the targets of a support or a query set."""
    if isinstance(x, str):
        raise TypeError(f"{name}_x must be [tasks][rows] strings, not one string")
    texts = [checked_texts(f"{name}_x[{task}]", own) for task, own in enumerate(x)]
    if len(sizes := set(map(len, texts))) > 1:
        raise ValueError(f"the tasks of {name}_x differ in size: use Tasks.from_list")
    if y is None and name == "query":
        return texts, None
    y = as_labels(f"{name}_y", y)
    if y.shape[:2] != (shape := (len(texts), sizes.pop())):
        raise ValueError(
            f"{name}_x and {name}_y must have the same tasks and rows, "
            f"but their shapes are {shape} and {tuple(y.shape)}"
        )
    return texts, y
