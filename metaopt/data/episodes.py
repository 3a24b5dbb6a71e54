"""Few-shot classification tasks drawn from a labelled data set."""

from collections.abc import Sequence, Set
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from metaopt._checks import check_count, check_seed
from metaopt._trees import Tree, map_tensors, tensors_in
from metaopt.data.sampler import TaskSampler
from metaopt.data.tasks import Tasks


class Episodes(TaskSampler):
    """N-way K-shot tasks, with labels renumbered from 0 in each task.

    `Tasks.classes` holds the original labels.

    Args:
        x: A tensor with one row for each example, a list of strings, or a map-style data set whose
            items are inputs or `(input, label)` pairs, such as `ImageFolder`.
        labels: Each example's class, as a number or a string. By default, `x.targets`.
        ways: Classes in a task.
        shots: Support examples of each class.
        queries: Query examples of each class. With 0 there is no query set.
        tasks_per_batch: Tasks in a batch, over all ranks.
        batches: Batches in an iteration.
        seed: Selects the stream of batches.
        classes: The labels to draw from, such as one part from `split_classes`. By default, all.

    Example:
        >>> x, labels = torch.randn(200, 16), torch.arange(200) % 10
        >>> tasks = next(iter(Episodes(x, labels, ways=5, shots=1, queries=15)))
        >>> tasks.support_x.shape, tasks.query_y.shape
        (torch.Size([8, 5, 16]), torch.Size([8, 75]))
    """

    def __init__(
        self,
        x: Tensor | Dataset[Any] | Sequence[Any],
        labels: ArrayLike | None = None,
        ways: int = 5,
        shots: int = 5,
        queries: int = 15,
        tasks_per_batch: int = 8,
        batches: int = 1000,
        seed: int = 0,
        *,
        classes: ArrayLike | Set[Any] | None = None,
    ) -> None:
        super().__init__(tasks_per_batch, batches, seed)
        # A pandas column would look rows up by its index, but labels go by position.
        self.x = x.tolist() if hasattr(x, "iloc") else x  # type: ignore[union-attr]
        if isinstance(self.x, list | tuple) and self.x and _are_numbers(self.x[0]):
            raise TypeError("x's rows are lists or tuples of numbers: pass torch.tensor(x)")
        self.ways = check_count("ways", ways)
        self.shots = check_count("shots", shots)
        self.queries = check_count("queries", queries, least=0)
        if labels is None and (labels := getattr(x, "targets", None)) is None:
            raise ValueError("labels are needed, because x has no `targets` attribute")
        examples = len(x)  # type: ignore[arg-type]
        if (labels := _as_array(labels)).shape != (examples,):
            raise ValueError(f"x has {examples} examples, but labels has shape {labels.shape}")

        members = _members_by_class(labels, classes)
        if len(members) < ways:
            raise ValueError(f"ways={ways}, but there are only {len(members)} classes")
        for label, rows in members.items():
            if len(rows) < shots + queries:
                raise ValueError(
                    f"class {label!r} has {len(rows)} examples, fewer than shots + queries = "
                    f"{shots + queries}: lower those, or leave it out with classes="
                )
        self._classes, self._members = list(members), list(members.values())

    def draw(self, generator: np.random.Generator, share: slice) -> Tasks:
        size, rows, classes = self.shots + self.queries, [], []
        for _ in range(self.tasks_per_batch):
            chosen = generator.choice(len(self._members), self.ways, replace=False)
            rows.append([generator.choice(self._members[c], size, replace=False) for c in chosen])
            classes.append([self._classes[c] for c in chosen])
        support, query = np.split(np.array(rows)[share], [self.shots], axis=2)
        query_set = self._gather(query) if self.queries else ()
        return Tasks(*self._gather(support), *query_set, classes=classes[share])

    def _gather(self, rows: NDArray[np.int64]) -> tuple[Tree, Tensor]:
        x = self._inputs(rows.reshape(len(rows), -1))
        tasks, ways, per_class = rows.shape
        device = next((tensor.device for tensor in tensors_in(x)), None)
        return x, torch.arange(ways, device=device).repeat_interleave(per_class).repeat(tasks, 1)

    def _inputs(self, rows: NDArray[np.int64]) -> Tree:
        if isinstance(self.x, Tensor):
            flat = self.x.index_select(0, torch.from_numpy(rows.ravel()).to(self.x.device))
        else:
            items = (self.x[row] for row in rows.ravel().tolist())
            inputs = [item[0] if isinstance(item, tuple) else item for item in items]
            if any(isinstance(own, str) for own in inputs):
                return np.array(inputs, dtype=object).reshape(rows.shape)
            flat = default_collate(inputs)
        return map_tensors(lambda tensor: tensor.unflatten(0, rows.shape), flat)


def split_classes(labels: ArrayLike, sizes: Sequence[float], seed: int = 0) -> list[NDArray[Any]]:
    """Splits the distinct labels at random into disjoint parts, for `Episodes(classes=...)`.

    Args:
        labels: Each example's class.
        sizes: The number of classes in each part, or fractions that sum to 1.
        seed: Selects the split.

    Example:
        >>> [len(part) for part in split_classes(torch.arange(500) % 100, [0.8, 0.2])]
        [80, 20]
    """
    distinct = np.unique(_as_array(labels))
    ends = np.cumsum(sizes)
    if np.isclose(ends[-1], 1):
        ends = np.round(ends * len(distinct))
    if ends[-1] != len(distinct) or np.any(ends % 1) or np.any(np.diff(ends, prepend=0) <= 0):
        raise ValueError(
            f"sizes {sizes} do not divide {len(distinct)} classes into non-empty parts"
        )
    shuffled = np.random.default_rng(check_seed(seed)).permutation(distinct)
    return [np.sort(part) for part in np.split(shuffled, ends[:-1].astype(int))]


def _are_numbers(row: object) -> bool:
    return isinstance(row, list | tuple) and all(isinstance(own, Number) for own in row)


def _as_array(values: ArrayLike) -> NDArray[Any]:
    return np.asarray(values.cpu() if isinstance(values, Tensor) else values)


def _members_by_class(
    labels: NDArray[Any], classes: ArrayLike | Set[Any] | None
) -> dict[Any, NDArray[np.intp]]:
    if labels.dtype.kind == "f" and np.isnan(labels).any():
        raise ValueError(f"{np.isnan(labels).sum()} labels are NaN: leave those examples out")
    order = np.argsort(labels, kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    members = dict(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))
    if classes is None:
        return members
    chosen = np.unique(_as_array(list(classes) if isinstance(classes, Set) else classes)).tolist()
    if unknown := [label for label in chosen if label not in members]:
        raise ValueError(f"classes names labels that no example has: {unknown[:5]}")
    return {label: members[label] for label in chosen}
