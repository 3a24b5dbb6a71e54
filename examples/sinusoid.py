"""Meta-trains an MLP on sinusoids with any learner, and plots how it adapts to unseen ones."""

import argparse
import copy
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from tqdm import tqdm

import metaopt
from metaopt.data import Sinusoids

INNER_LR, INNER_STEPS, SHOTS = 0.01, 5, 10
LEARNERS = (
    "Reptile",
    "FOMAML",
    "MAML",
    "ANIL",
    "BMG",
    "MetaSGD",
    "MetaCurvature",
    "IMAML",
    "MinibatchProx",
    "VFML",
)


def train_vr_reptile(learner, steps):
    optimizer = metaopt.optim.VRReptile(learner.parameters(), 0.06, INNER_LR, INNER_STEPS)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    task_loss = metaopt.TaskLoss(learner.model, F.mse_loss)
    for tasks in tqdm(Sinusoids(SHOTS, queries=0, batches=steps, seed=0), desc="meta-train"):
        optimizer.step(task_loss, tasks)
        scheduler.step()


def train_with_adam(learner, steps):
    optimizer = metaopt.optim.STORMAdam(learner.parameters(), 1e-3, gamma=1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for tasks in tqdm(Sinusoids(SHOTS, queries=SHOTS, batches=steps, seed=0), desc="meta-train"):
        optimizer.step(learner.closure(tasks))
        scheduler.step()


def plot_fits(learners, steps, path):
    tasks = next(iter(Sinusoids(SHOTS, queries=400, tasks_per_batch=4, seed=2)))
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    for axes, task in zip(figure.subplots(1, len(tasks), sharey=True), tasks, strict=True):
        x, order = task.query_x.flatten().sort()
        axes.plot(x, task.query_y.flatten()[order], "k--", label="true curve")
        for name, learner in learners.items():
            axes.plot(x, learner.predict(task, steps).flatten()[order], label=name)
        axes.plot(task.support_x.flatten(), task.support_y.flatten(), "ko", label="support set")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(f"Unseen sinusoids after {steps} inner steps on {SHOTS} points")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learner", choices=LEARNERS, help="under Adam; by default, VR-Reptile")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--test-steps", type=int, default=32, help="inner steps on unseen curves")
    parser.add_argument("--plot", type=Path, default=Path("outputs/sinusoid.png"))
    args = parser.parse_args()

    torch.manual_seed(0)
    model = metaopt.models.mlp([1, 40, 40, 1])
    options = {"head": model[-1]} if args.learner == "ANIL" else {}
    make = getattr(metaopt, args.learner or "Reptile")
    learner = make(model, F.mse_loss, inner_lr=INNER_LR, inner_steps=INNER_STEPS, **options)
    learners = {"before meta-training": copy.deepcopy(learner), "after meta-training": learner}
    start = time.perf_counter()
    (train_with_adam if args.learner else train_vr_reptile)(learner, args.steps)
    print(f"{args.steps} meta-steps of 25 tasks in {time.perf_counter() - start:.1f} s")

    unseen = Sinusoids(SHOTS, queries=100, tasks_per_batch=100, batches=10, seed=1)
    for name, own in learners.items():
        error = metaopt.evaluate(
            own, unseen, F.mse_loss, inner_steps=args.test_steps, progress=False
        )
        print(f"test MSE {name}: {error}")
    plot_fits(learners, args.test_steps, args.plot)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
