"""MUSML and MAML on regression tasks whose weights lie near two lines, with a plot of the lines."""

import argparse
import math
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import metaopt
from metaopt.data import TwoLines

INNER_LR, INNER_STEPS, TEST_STEPS, TEMPERATURE = 0.05, 5, 20, 0.5
TRUE_LINES = torch.tensor([[1.0, 1.0], [-1.0, 1.0]])
FOUND_WITHIN_DEGREES = 15

# Each method's settings, and the rate of Adam that did best on validation tasks.
METHODS = {
    "maml": (None, 0.05),
    "musml-as-printed": ({"safeguard_training": False}, 0.0125),
    "musml": ({}, 0.025),
}


class Curve(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(2))

    def forward(self, x):
        return torch.exp(0.1 * self.w[0] * x) + self.w[1] * x.sin().abs()


def train(method, seed, steps, tasks_per_batch, lr=None):
    """Returns the learner, and the number of steps whose loss was not finite."""
    torch.manual_seed(seed)
    options, tuned_lr = METHODS[method]
    if options is None:
        learner = metaopt.MAML(Curve(), F.mse_loss, INNER_LR, INNER_STEPS)
    else:
        settings = INNER_LR, INNER_STEPS, TEMPERATURE
        learner = metaopt.MUSML(Curve(), F.mse_loss, 2, 1, *settings, anneal_steps=steps, **options)
    optimizer = torch.optim.Adam(learner.parameters(), lr or tuned_lr)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, math.ceil(steps / 6), 0.5)
    batches, bad_steps = TwoLines(tasks_per_batch=tasks_per_batch, batches=steps, seed=seed), 0
    for tasks in tqdm(batches, desc=f"{method}, seed {seed}", leave=False):
        bad_steps += not optimizer.step(learner.closure(tasks)).isfinite()
        scheduler.step()
    return learner, bad_steps


def lines_of(learner):
    return learner.bases["/w"].detach()[:, 0]


def degrees_off(learner):
    """The angle between each true line and the nearest subspace."""
    cosines = F.cosine_similarity(TRUE_LINES[:, None], lines_of(learner), dim=-1)
    return cosines.abs().amax(1).clamp(max=1).acos().rad2deg()


def plot_subspaces(learner, tasks, path):
    figure = Figure(figsize=(6, 4.4), layout="constrained")
    axes, chosen = figure.subplots(), learner.assign(tasks, TEST_STEPS)
    for k, direction in enumerate(lines_of(learner).tolist()):
        label = f"tasks that choose subspace {k}"
        axes.scatter(*tasks.features[chosen == k].T, s=8, color=f"C{k}", alpha=0.5, label=label)
        axes.axline((0, 0), direction, color=f"C{k}", label=f"subspace {k}")
    axes.set(xlabel="$w_1$", ylabel="$w_2$", xlim=(-3, 6), ylim=(-0.5, 5.5), aspect="equal")
    axes.set_title("The learned subspaces over unseen tasks' true weights")
    axes.legend(loc="upper left")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--tasks-per-batch", type=int, default=30)
    parser.add_argument("--lr", type=float, help="by default, each method's own")
    parser.add_argument("--test-seed", type=int, default=1000)
    parser.add_argument("--plot", type=Path, default=Path("outputs/two_lines.png"))
    args = parser.parse_args()

    unseen = TwoLines(queries=100, tasks_per_batch=500, batches=4, seed=args.test_seed)
    plotted = None
    for method in args.methods:
        errors, found = [], 0
        for seed in args.seeds:
            learner, bad_steps = train(method, seed, args.steps, args.tasks_per_batch, args.lr)
            result = metaopt.evaluate(
                learner, unseen, F.mse_loss, inner_steps=TEST_STEPS, safeguard=True, progress=False
            )
            errors.append(result.mean)
            report = f"{method}, seed {seed}: MSE {result.mean:.4f}, {bad_steps} steps not finite"
            if isinstance(learner, metaopt.MUSML):
                plotted, angles = learner, degrees_off(learner)
                found += bool(angles.max() < FOUND_WITHIN_DEGREES)
                report += f", lines off by {angles[0]:.1f} and {angles[1]:.1f} degrees"
                report += f", usage {learner.usage[0]:.2f} and {learner.usage[1]:.2f}"
            print(report, flush=True)
        lines = (
            f", both lines in {found} of {len(errors)}" if METHODS[method][0] is not None else ""
        )
        print(f"{method}: mean test MSE {fmean(errors):.4f}{lines}", flush=True)
    if plotted is not None:
        plot_subspaces(plotted, next(iter(unseen)), args.plot)
        print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
