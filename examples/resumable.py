"""A meta-training loop that continues, bit for bit, from wherever it was stopped."""

import hashlib
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from metaopt import Tasks
from metaopt.data import TaskSampler


class Checkpoint:
    """One file with the state of a run's parts, and the settings that they were made with.

    Args:
        path: The file.
        settings: Everything that affects training, as plain Python values.
        parts: Whatever changes during training. Each has `state_dict` and `load_state_dict`.
    """

    def __init__(self, path: Path, settings: Mapping[str, Any], parts: Mapping[str, Any]) -> None:
        self.path, self.settings, self.parts = path, dict(settings), parts

    def save(self, step: int) -> None:
        """Replaces the file in one move, so that a crash leaves the old one or the new one."""
        uses_cuda = torch.cuda.is_initialized()
        state = {
            "settings": self.settings,
            "step": step,
            "parts": {name: part.state_dict() for name, part in self.parts.items()},
            "generator": torch.get_rng_state(),
            "cuda_generators": torch.cuda.get_rng_state_all() if uses_cuda else [],
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(f"{self.path.name}.partial")
        with draft.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)

    def restore(self) -> int:
        """Loads the file if there is one, and returns the number of steps already taken."""
        if not self.path.exists():
            return 0
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception as error:  # the unpickler fails in many ways
            raise ValueError(f"{self.path} is damaged, or is not a checkpoint") from error
        if not isinstance(state, dict) or "settings" not in state:
            raise ValueError(f"{self.path} is not a checkpoint of this example")
        saved = state["settings"]
        if changes := [
            f"{name} was {saved.get(name)}, not {self.settings.get(name)}"
            for name in sorted(saved | self.settings)
            if saved.get(name) != self.settings.get(name)
        ]:
            raise ValueError(f"{self.path} was made with other settings: {'; '.join(changes)}")
        for name, part in self.parts.items():
            part.load_state_dict(state["parts"][name])
        torch.set_rng_state(state["generator"])
        torch.cuda.set_rng_state_all(state["cuda_generators"][: torch.cuda.device_count()])
        return int(state["step"])


def default_path(name: str, settings: Mapping[str, Any]) -> Path:
    """A file for these settings alone, so that runs which differ never meet."""
    digest = hashlib.sha256(repr(sorted(settings.items())).encode()).hexdigest()
    return Path("outputs") / f"{name}-{digest[:8]}.pt"


def train(
    take_step: Callable[[Tasks], None],
    sampler: TaskSampler,
    checkpoint: Checkpoint,
    save_every: float = 10.0,
) -> None:
    """Takes the steps that the checkpoint lacks, and saves it every `save_every` seconds."""
    if done := checkpoint.restore():
        print(f"resuming {checkpoint.path} after step {done} of {len(sampler)}")
    sampler.seek(done)  # a batch depends only on the seed and its index
    saved_at = time.monotonic()
    batches = tqdm(sampler, desc="meta-train", initial=done, disable=None)
    try:
        for step, tasks in enumerate(batches, start=done + 1):
            take_step(tasks)
            if step == len(sampler) or time.monotonic() - saved_at >= save_every:
                checkpoint.save(step)
                saved_at = time.monotonic()
    except KeyboardInterrupt:
        # The step under way may be half applied, so the last save stands.
        raise SystemExit("interrupted: run the same command again to resume") from None
