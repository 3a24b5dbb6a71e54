"""Synthetic task families."""

import numpy as np
import torch

from metaopt._checks import check_count
from metaopt.data.sampler import TaskSampler
from metaopt.data.tasks import Tasks


class Sinusoids(TaskSampler):
    """Regression on y = a sin(x + b), with a in [0.1, 5], b in [0, pi] and x in [-5, 5].

    Inputs and targets have shape `[tasks, rows, 1]`. With `queries=0` there is no query set.

    Example:
        >>> next(iter(Sinusoids(shots=10, tasks_per_batch=25))).support_x.shape
        torch.Size([25, 10, 1])
    """

    def __init__(
        self,
        shots: int = 10,
        queries: int = 10,
        tasks_per_batch: int = 25,
        batches: int = 1000,
        seed: int = 0,
    ) -> None:
        super().__init__(tasks_per_batch, batches, seed)
        self.shots = check_count("shots", shots)
        self.queries = check_count("queries", queries, least=0)

    def draw(self, generator: np.random.Generator, share: slice) -> Tasks:
        count = self.tasks_per_batch
        amplitude = generator.uniform(0.1, 5, (count, 1, 1))
        phase = generator.uniform(0, np.pi, (count, 1, 1))
        sets = []
        for rows in filter(None, (self.shots, self.queries)):
            x = generator.uniform(-5, 5, (count, rows, 1))
            sets += [x[share], (amplitude * np.sin(x + phase))[share]]
        return Tasks(*(torch.from_numpy(array).to(torch.get_default_dtype()) for array in sets))


class TwoLines(TaskSampler):
    """Regression on y = exp(0.1 w1 x) + w2 |sin x|, where a task's w lies near one of two lines.

    Half of the tasks have w = a (1, 1) with a in [1, 5], and half w = a (-1, 1) with a in [0, 2],
    each plus noise of deviation 0.1. x is in [-5, 5], and y has noise of deviation 0.05.

    Inputs and targets have shape `[tasks, rows, 1]`, and `features` holds each task's w.

    Example:
        >>> tasks = next(iter(TwoLines(shots=5, tasks_per_batch=30)))
        >>> tasks.support_x.shape, tasks.features.shape
        (torch.Size([30, 5, 1]), torch.Size([30, 2]))

    Reference: Jiang, Kwok and Zhang, "Subspace Learning for Effective Meta-Learning", ICML 2022.
    """

    def __init__(
        self,
        shots: int = 5,
        queries: int = 15,
        tasks_per_batch: int = 25,
        batches: int = 1000,
        seed: int = 0,
    ) -> None:
        super().__init__(tasks_per_batch, batches, seed)
        self.shots = check_count("shots", shots)
        self.queries = check_count("queries", queries, least=0)

    def draw(self, generator: np.random.Generator, share: slice) -> Tasks:
        count = self.tasks_per_batch
        rising = generator.uniform(1, 5, (count, 1)) * [1, 1]
        falling = generator.uniform(0, 2, (count, 1)) * [-1, 1]
        w = np.where(generator.random((count, 1)) < 0.5, rising, falling)
        w += generator.normal(0, 0.1, w.shape)
        arrays = [w]
        for rows in filter(None, (self.shots, self.queries)):
            x = generator.uniform(-5, 5, (count, rows, 1))
            y = np.exp(0.1 * w[:, :1, None] * x) + w[:, 1:, None] * np.abs(np.sin(x))
            arrays += [x, y + generator.normal(0, 0.05, y.shape)]
        features, *sets = (torch.from_numpy(a[share]).to(torch.get_default_dtype()) for a in arrays)
        return Tasks(*sets, features=features)
