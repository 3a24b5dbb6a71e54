"""A step's memory does not grow with the number of tasks, and hardly with the inner steps.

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
MORE_STEPS = 200

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's accounting")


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


def growth_with_steps(form, device):
    name, engine = form.split()
    model = metaopt.models.mlp([1, 100, 100, 1]).to(device)
    # One step's activations are twenty times the weights.
    tasks = next(iter(metaopt.data.Sinusoids(500, tasks_per_batch=1))).to(device)
    peaks = []
    for steps in (2, 2, 2 + MORE_STEPS):
        make = getattr(metaopt, name)
        make(model, F.mse_loss, 1e-4, steps, graph_memory=0, engine=engine).closure(tasks)()
        peaks.append(peak_bytes(device))
    return peaks[-1] - peaks[-2]


def copies_gained(function, form, device):
    # A fixed threshold makes malloc return freed tensors to the system.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "32768", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, function.__name__, form, device.type]
    return int(subprocess.check_output(command, env=environment)) / WEIGHT_BYTES


@pytest.mark.parametrize("form", ["loop", "batched", "fused", "every task's gradient"])
def test_peak_memory_is_the_same_for_1000_tasks_as_for_100(form, device):
    copies = copies_gained(growth, form, device)
    # Keeping anything like the weights for each task would add 900 copies, as the last form shows.
    assert copies > 800 if form == "every task's gradient" else copies < 45


@pytest.mark.parametrize("form", ["FOMAML loop", "FOMAML fused", "MAML batched", "MAML fused"])
def test_an_inner_step_keeps_one_copy_of_the_weights_if_it_is_differentiated(form, device):
    copies = copies_gained(growth_with_steps, form, device) / MORE_STEPS
    assert copies < 0.2 if form.startswith("FOMAML") else 0.5 < copies < 2


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
