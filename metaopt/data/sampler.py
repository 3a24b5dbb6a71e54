"""What all task samplers share: seeding, sharding and resuming."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from metaopt._checks import check_count, check_seed
from metaopt.data.tasks import Tasks

_MOST_WORKERS = 1024


class TaskSampler(IterableDataset[Tasks], ABC):
    """A stream of `Tasks` in which each batch depends only on the seed, the epoch and its index.

    A `DataLoader` takes it with `batch_size=None`, and yields the same stream with any number of
    workers. Under `torch.distributed`, each rank gets its share of every batch's tasks.
    Subclasses implement `draw`.
    """

    def __init__(self, tasks_per_batch: int, batches: int, seed: int) -> None:
        self.tasks_per_batch = check_count("tasks_per_batch", tasks_per_batch)
        self.batches = check_count("batches", batches)
        is_distributed = dist.is_available() and dist.is_initialized()
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1)
        if tasks_per_batch < ranks:
            raise ValueError(f"tasks_per_batch={tasks_per_batch} cannot feed {ranks} ranks")
        self._share = slice(rank * tasks_per_batch // ranks, (rank + 1) * tasks_per_batch // ranks)
        self._position = 0  # of the iteration under way
        # DataLoader workers hold copies of the sampler, and see changes only through shared memory.
        self._stream = torch.tensor([check_seed(seed), 0, 0], device="cpu")  # seed, epoch, start
        self._has_started = torch.zeros(_MOST_WORKERS, dtype=torch.bool, device="cpu")
        self._is_read_by_workers = torch.tensor(False, device="cpu")
        self._share_memory()

    @abstractmethod
    def draw(self, generator: np.random.Generator, share: slice) -> Tasks:
        """Draws `tasks_per_batch` tasks, and returns the given share of them."""

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[Tasks]:
        worker = get_worker_info()
        offset, stride = (0, 1) if worker is None else (worker.id, worker.num_workers)
        self._is_read_by_workers.fill_(worker is not None)
        seed, epoch, start = self._stream.tolist()
        if self._has_started[offset]:
            start = 0  # seek() applies to one iteration
        self._has_started[offset::stride] = True
        for index in range(start + offset, self.batches, stride):
            tasks = self.draw(np.random.default_rng([seed, epoch, index]), self._share)
            self._position = index + 1
            yield tasks
        self._position = 0

    def set_epoch(self, epoch: int) -> None:
        """Switches to another stream. Without this, every iteration repeats the same batches."""
        if check_count("epoch", epoch, least=0) != self._stream[1]:
            self._stream[1] = epoch
            self.seek(0)

    def seek(self, batch: int) -> None:
        """Makes the next iteration start at this batch."""
        self._stream[2] = self._position = check_count("batch", batch, least=0)
        self._has_started.zero_()
        self._is_read_by_workers.zero_()

    def state_dict(self) -> dict[str, int]:
        if self._is_read_by_workers:
            raise RuntimeError(
                "DataLoader workers read copies of this sampler, so it does not know its position: "
                "save the number of batches you have used, and resume with seek(batch)"
            )
        seed, epoch, _ = self._stream.tolist()
        return {"seed": seed, "epoch": epoch, "position": self._position}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        seed_and_epoch = torch.tensor([state["seed"], state["epoch"]])
        self.seek(state["position"])
        self._stream[:2] = seed_and_epoch

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._share_memory()

    def _share_memory(self) -> None:
        for tensor in (self._stream, self._has_started, self._is_read_by_workers):
            tensor.share_memory_()
