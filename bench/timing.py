"""Times one call at a time, to its completion on the device."""

import time
from functools import cache

import torch
import torch.nn.functional as F

from bench.memory import peak_bytes


def completed(function, device):
    if device.type == "cpu":
        return function

    def call():
        function()
        torch.accelerator.synchronize(device)

    return call


def seconds(function, prepare=None):
    if prepare is not None:
        prepare()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def first_call(function, device):
    """Its time and its result."""
    results = []
    return seconds(completed(lambda: results.append(function()), device)), results[0]


def record(benchmark, group, name, function, device, *, first, floor, prepare=None, budget=1.0):
    """Times `function`, after an untimed `prepare`, as the row `name` of `group`.

    `first` is the time of its first call, and `floor` the least that the machine's ceiling allows,
    if that is known.
    """
    call = completed(function, device)
    setup = None if prepare is None else completed(prepare, device)
    if setup is not None:
        setup()
    # The call is timed on its own, because the garbage collection before it can take far longer.
    times = []
    memory = peak_bytes(lambda: times.append(seconds(call)), device)
    rounds = 1  # a call that takes seconds varies little
    if times[0] < 2 * budget:
        rounds = max(3, int(budget / min(seconds(call, setup) for _ in range(2))))
    benchmark.group = group
    benchmark.extra_info.update(name=name, first=first, floor=floor, memory=memory)
    benchmark.pedantic(call, setup=setup, rounds=rounds, warmup_rounds=rounds // 10)


@cache
def peak_flops(device):
    """The best float32 rate of a large matrix product and a large convolution."""
    size = 1024 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device)
    trials = [(2 * size**3, lambda: matrix @ matrix)]
    if device.type == "cpu":  # on a GPU, convolutions would use TF32
        images, filters = (
            torch.randn(shape).to(memory_format=torch.channels_last)
            for shape in ((16, 128, 34, 34), (128, 128, 3, 3))
        )
        trials.append((2 * 16 * 32 * 32 * filters.numel(), lambda: F.conv2d(images, filters)))
    return max(
        flops / seconds(completed(call, device)) for flops, call in trials for _ in range(10)
    )


def peak_bandwidth(device):
    """Bytes read plus bytes written in a second, on tensors far larger than any cache."""
    a, b = torch.ones(2, 100_000_000, device=device)
    trials = [(2, lambda: a.copy_(b)), (2, a.neg_), (3, lambda: a.add_(b))]
    return max(
        passes * a.nbytes / seconds(completed(call, device))
        for passes, call in trials
        for _ in range(10)
    )
