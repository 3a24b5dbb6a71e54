"""Plots the paths that MGDA and SIMOL take on two objectives whose Pareto front is known.

The objectives are the halved squared distances to two points, so the Pareto set is the segment
between those. Batch MGDA sees both exactly. A mini-batch holds one objective, drawn at random, or
both, and in either case sees the points through noise, as it would through a sample of data.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

from metaopt.weighting import MGDA, SIMOL, backward

CENTRES = torch.tensor([[-1.0, 0.0], [1.0, 0.0]])
STARTS = torch.tensor([[-2.0, 1.6], [-0.6, 2.0], [0.1, -2.0], [0.7, 1.8], [1.8, -1.6]])
LR, NOISE = 0.02, 0.3


def objectives(points, centres=CENTRES):
    return (points[..., None, :] - centres).square().sum(-1) / 2


def descend(start, weighting, batch_size, steps):
    """The path from `start`. Without a `batch_size`, every step sees both objectives exactly."""
    point = start.clone().requires_grad_()
    optimizer, path = torch.optim.SGD([point], LR), [start]
    for _ in range(steps):
        ids = torch.randperm(2)[:batch_size]
        centres = CENTRES[ids] + (NOISE * torch.randn(batch_size, 2) if batch_size else 0)
        optimizer.zero_grad()
        backward(objectives(point, centres), point, weighting, tasks=ids)
        optimizer.step()
        path.append(point.detach().clone())
    return torch.stack(path)


def report(name, paths, reference):
    """Over the last quarter of the paths: where they lie, against batch MGDA's ends."""
    tails = paths[:, -max(1, paths.shape[1] // 4) :]
    nearest = torch.stack([tails[..., 0].clamp(-1, 1), torch.zeros_like(tails[..., 1])], dim=-1)
    to_set = (tails - nearest).norm(dim=-1).mean()
    to_batch = (tails - reference[:, -1:]).norm(dim=-1).mean()
    print(f"{name}: {to_set:.3f} from the Pareto set, {to_batch:.3f} from batch MGDA's end")


def plot(rows, path):
    figure = Figure(figsize=(10, 6.6), layout="constrained")
    front = objectives(torch.lerp(*CENTRES, torch.linspace(0, 1, 100)[:, None]))
    for row, panels in zip(figure.subplots(2, 3, sharex=True, sharey=True), rows, strict=True):
        for axes, (name, paths) in zip(row, panels.items(), strict=True):
            axes.plot(*front.T, color="0.75", linewidth=6, label="Pareto front")
            for values in objectives(paths):
                (line,) = axes.plot(*values.T, linewidth=0.8)
                axes.plot(*values[0], "o", color=line.get_color(), fillstyle="none")
                axes.plot(*values[-1], "o", color=line.get_color(), mec="black", zorder=3)
            axes.set(title=name, xlabel="objective 1", ylabel="objective 2")
            axes.label_outer()
    figure.axes[0].legend(title="hollow: start, filled: end")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--penalty", type=float, default=1.0, help="SIMOL's")
    parser.add_argument("--plot", type=Path, default=Path("outputs/pareto_paths.png"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    def paths(make_weighting, batch_size):
        torch.manual_seed(0)
        return torch.stack([descend(s, make_weighting(), batch_size, args.steps) for s in STARTS])

    batch = paths(MGDA, None)
    rows = [
        {
            "batch MGDA": batch,
            f"MGDA, mini-batches of {size}": paths(MGDA, size),
            f"SIMOL, mini-batches of {size}": paths(
                lambda: SIMOL(table=2, lr=0.1, penalty=args.penalty), size
            ),
        }
        for size in (1, 2)
    ]
    for name, found in (rows[0] | rows[1]).items():
        report(name, found, batch)
    plot(rows, args.plot)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
