"""Times engine="auto" on configurations drawn at random, against eager peers and our own engines.

Run it as `python -m bench.random_draw --seed N`. It prints the table of docs/performance.md.
"""

import argparse
import copy
import math
import random
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import metaopt
from bench import maml_peers, report
from bench.networks import Recurrent, resnet12, transformer
from bench.reptile_peers import TaskLoop, Vmap
from bench.timing import seconds
from bench.workloads import channels_last

WAYS, RATE = 5, 0.01
ENGINES = {"fused", "low-rank", "batched", "convolutional", "loop"}
MOST_SECONDS = 0.3  # for one step of a plain loop, which bounds the tasks that are drawn


def spread(draw, low, high):
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


def draw_model(draw):
    """A description, a model and the shape of one input."""
    kind = draw.choice(["MLP", "MLP + LayerNorm", "Conv4"])
    if kind == "Conv4":
        colours, channels, size = draw.choice([1, 3]), spread(draw, 8, 96), draw.randint(16, 64)
        model = metaopt.models.conv4(colours, channels, WAYS, size)
        return f"Conv4-{channels}, {colours} x {size}²", model, (colours, size, size)
    widths = [spread(draw, 8, 1024) for _ in range(draw.randint(2, 4))]
    model = metaopt.models.mlp([*widths, WAYS])
    if kind != "MLP":
        model.insert(1, nn.LayerNorm(widths[1]))
    return f"{kind} {'-'.join(map(str, widths))}", model, (widths[0],)


def peers(method, model, steps, data):
    def reptile(kind, model, x, y, *_):
        peer = kind(model, F.cross_entropy, 1e-6, RATE, steps, 0.5)
        peer.step(x, y)
        return partial(peer.step, x, y)

    def maml(build, model, *data):
        # Fused attention has no second derivative.
        return sdpa_kernel(SDPBackend.MATH)(build(model, F.cross_entropy, RATE, steps, *data))

    loop, batched = (partial(reptile, kind) for kind in (TaskLoop, Vmap))
    if method == "MAML":
        loop, batched = (
            partial(maml, build) for build in (maml_peers.task_loop, maml_peers.vmapped)
        )
    found = {"task loop": loop(copy.deepcopy(model), *data)}
    if data[0].dim() == 5:
        found["channels-last loop"] = loop(*channels_last(copy.deepcopy(model), *data))
    elif data[0].dim() == 3:
        found["vmap"] = batched(copy.deepcopy(model), *data)
    return found


def ours(method, model, steps, data, engine):
    learner = getattr(metaopt, method.removeprefix("VR-"))(
        copy.deepcopy(model), F.cross_entropy, RATE, steps, engine=engine
    )
    closure = learner.closure(metaopt.Tasks(*data))
    if method == "MAML":
        return learner, closure
    optimizer = metaopt.optim.STORM(learner.parameters(), 1e-6)
    optimizer.step(closure)
    return learner, partial(optimizer.step, closure)


def contest(method, model, steps, data):
    """The engine that auto takes, and the best of four interleaved times of everyone."""
    learner, call = ours(method, model, steps, data, "auto")
    chosen = learner.explain(metaopt.Tasks(*data)).split()[1]
    calls = {"auto": call, **peers(method, model, steps, data)}
    for engine in ENGINES - {chosen}:
        with suppress(ValueError):  # it cannot run this model
            _, call = ours(method, model, steps, data, engine)
            call()
            calls[engine] = call
    times = {name: seconds(call) for name, call in calls.items()}
    for _ in range(3):
        for name, call in calls.items():
            if name == "auto" or times[name] < 1.5 * min(
                t for n, t in times.items() if n != "auto"
            ):
                times[name] = min(times[name], seconds(call))
    return chosen, times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=10)
    parser.add_argument(
        "--only-drawn", action="store_true", help="leave out the three named models"
    )
    args = parser.parse_args()
    draw = random.Random(args.seed)
    torch.manual_seed(args.seed)

    cases = [
        (
            *draw_model(draw),
            draw.choice(["VR-Reptile", "MAML"]),
            spread(draw, 1, 256),
            spread(draw, 1, 20),
            spread(draw, 1, 20),
        )
        for _ in range(args.count)
    ]
    for method in () if args.only_drawn else ("VR-Reptile", "MAML"):
        cases += [
            ("ResNet-12, 3 x 32²", resnet12(WAYS), (3, 32, 32), method, 1, 1, 2),
            ("LSTM-64, 20 tokens", Recurrent(32, 64, WAYS), (20, 32), method, 8, 5, 3),
            ("Transformer 2 x 64, 16 tokens", transformer(64, 16, WAYS), (16, 64), method, 4, 5, 3),
        ]
    print(
        *report.table(
            [
                "Model",
                "Method",
                "Tasks, shots, steps",
                "Engine",
                "ms",
                "Against the best peer",
                "Against our next engine",
            ],
            [],
        ),
        sep="\n",
    )
    for name, model, shape, method, tasks, shots, steps in cases:
        x = torch.randn(WAYS * shots, *shape)
        one_pass = min(seconds(lambda: model(x).sum().backward()) for _ in range(2))  # noqa: B023
        tasks = max(1, min(tasks, int(MOST_SECONDS / (3 * steps * one_pass))))
        xs, ys = torch.randn(2, tasks, *x.shape), torch.randint(WAYS, (2, tasks, len(x)))
        chosen, times = contest(method, model, steps, (xs[0], ys[0], xs[1], ys[1]))
        own = times.pop("auto")
        peer = min((name for name in times if name not in ENGINES), key=times.get)
        engines = [name for name in times if name in ENGINES]
        other = min(engines, key=times.get, default=None)
        cells = [name, method, f"{tasks}, {shots}, {steps}", chosen, report.milliseconds(own)]
        cells += [f"{times[rival] / own:.2f}x {rival}" if rival else "" for rival in (peer, other)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
