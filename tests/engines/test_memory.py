"""A step's memory does not grow with the number of tasks."""

from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import metaopt
from metaopt.optim import VRReptile
from tests.helpers import ENGINES


def peak_bytes(step, device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as run:
        step()
    events = [e for e in run.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.parametrize("engine", ENGINES)
def test_peak_memory_is_the_same_for_1000_tasks_as_for_100(engine, device):
    model = metaopt.models.mlp([1, 40, 40, 1]).to(device)
    optimizer = VRReptile(model.parameters(), 0.01, 0.01, 1, inner_batch_size=5, engine=engine)
    task_loss, peaks = metaopt.TaskLoss(model, F.mse_loss), []
    for count in (100, 1000):
        tasks = next(iter(metaopt.data.Sinusoids(tasks_per_batch=count))).to(device)
        for _ in range(2):
            optimizer.step(task_loss, tasks[:5])
        optimizer.zero_grad()
        peaks.append(peak_bytes(lambda tasks=tasks: optimizer.step(task_loss, tasks), device))
    # A task adds its loss and its position, against 7,044 bytes for a copy of the weights. A second
    # chunk adds the running totals, once.
    assert 0 < peaks[1] <= peaks[0] + 900 * 16 + 4 * 7044
