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
