"""A step's memory does not grow with the number of tasks.

Run as a script, this prints the growth of its own peak, which nothing earlier has raised.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import metaopt

WEIGHT_BYTES = 4 * 10_401


def peak_bytes(device):
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def growth(form, device):
    model = metaopt.models.mlp([1, 100, 100, 1]).to(device)
    # A GPU runs up to four tasks for each multiprocessor at once, so it levels off later.
    few = 100 if device == "cpu" else 1000
    tasks = next(iter(metaopt.data.Sinusoids(tasks_per_batch=few + 900))).to(device)
    optimizer = metaopt.optim.VRReptile(model.parameters(), 1e-3, 1e-3, 2, inner_batch_size=5)
    peaks = []
    for count in (few, few, few + 900):
        if form == "every task's gradient":
            metaopt.Reptile(model, F.mse_loss)(tasks[:count])
        else:
            optimizer.engine = form
            optimizer.step(metaopt.TaskLoss(model, F.mse_loss), tasks[:count])
        peaks.append(peak_bytes(device))
    return peaks[-1] - peaks[-2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads glibc's and Linux's accounting")
@pytest.mark.parametrize("form", ["loop", "batched", "fused", "every task's gradient"])
def test_peak_memory_is_the_same_for_1000_tasks_as_for_100(form, device):
    # A fixed threshold makes malloc return freed tensors to the system.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "32768", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, form, device.type]
    copies = int(subprocess.check_output(command, env=environment)) / WEIGHT_BYTES
    # Keeping anything like the weights for each task would add 900 copies, as the last form shows.
    assert copies > 800 if form == "every task's gradient" else copies < 45


if __name__ == "__main__":
    print(growth(*sys.argv[1:]))
