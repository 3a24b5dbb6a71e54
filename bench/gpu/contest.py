"""Times a group's implementations on a GPU, one after another, as a training loop would run them.

A round is a run of calls with one wait at its end. Many processes can compile their groups at once:
with `METAOPT_GPU_LOCK` naming a file, each then has the machine to itself while it times.
"""

import fcntl
import os
import time
import traceback
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from bench.timing import first_call

DEVICE = torch.device("cuda")
WARM_UP_CALLS = 5  # compiled and captured steps have settled by then
ROUND_SECONDS, ROUNDS, SETTLING_SECONDS = 0.02, 9, 0.1


class Target(NamedTuple):
    """The least speed-up over a group's best other row, once `rivals` are among them."""

    ratio: float
    rivals: tuple[str, ...]


def clock():
    torch.cuda.synchronize()
    return time.perf_counter()


MARKS = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.benchmark(timer=clock),
]


@cache
def _lock_file():
    return Path(os.environ.get("METAOPT_GPU_LOCK", os.devnull)).open("w")


def share_machine():
    fcntl.flock(_lock_file(), fcntl.LOCK_SH)


def own_machine():
    fcntl.flock(_lock_file(), fcntl.LOCK_EX)


def warmed(step, calls=WARM_UP_CALLS):
    """The time of its first call."""
    first, _ = first_call(step, DEVICE)
    for _ in range(calls - 1):
        step()
    torch.cuda.empty_cache()
    return first


def captured(step):
    """The step as the user's own CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        output = step()

    def replay(keep_alive=step):
        graph.replay()
        return output

    return replay


def attempted(prepare, *arguments):
    """Calls it now, and returns a function that gives its result or fails the row that asks."""
    try:
        result = prepare(*arguments)
    except Exception:
        return partial(pytest.fail, traceback.format_exc(), pytrace=False)
    return lambda: result


def settled_seconds(step):
    """The time of one call. A process that has waited for the machine is slow at first."""
    times = []
    while sum(times) < SETTLING_SECONDS:
        start = clock()
        step()
        times.append(clock() - start)
    return min(times)


def record(benchmark, group, name, step, *, first):
    """Check the result first: whatever is timed goes into the tables."""
    own_machine()
    once = settled_seconds(step)
    benchmark.group = group
    card = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    benchmark.extra_info.update(name=name, first=first, floor=None, card=card)
    rounds = ROUNDS if once < ROUND_SECONDS else 3 if once < 10 * ROUND_SECONDS else 1
    benchmark.pedantic(step, rounds=rounds, iterations=max(1, int(ROUND_SECONDS / once)))
