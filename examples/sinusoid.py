"""Meta-trains an MLP on sinusoids with VR-Reptile, and plots how it adapts to unseen ones."""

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

INNER_LR, INNER_STEPS, TEST_STEPS, SHOTS = 0.01, 5, 32, 10


def train(model, steps):
    optimizer = metaopt.optim.VRReptile(model.parameters(), 0.06, INNER_LR, INNER_STEPS)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    task_loss = metaopt.TaskLoss(model, F.mse_loss)
    for tasks in tqdm(Sinusoids(SHOTS, queries=0, batches=steps, seed=0), desc="meta-train"):
        optimizer.step(task_loss, tasks)
        scheduler.step()


def plot_fits(learners, path):
    tasks = next(iter(Sinusoids(SHOTS, queries=400, tasks_per_batch=4, seed=2)))
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    for axes, task in zip(figure.subplots(1, len(tasks), sharey=True), tasks, strict=True):
        x, order = task.query_x.flatten().sort()
        axes.plot(x, task.query_y.flatten()[order], "k--", label="true curve")
        for name, learner in learners.items():
            axes.plot(x, learner.predict(task).flatten()[order], label=name)
        axes.plot(task.support_x.flatten(), task.support_y.flatten(), "ko", label="support set")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(f"Unseen sinusoids after {TEST_STEPS} SGD steps on {SHOTS} points")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--plot", type=Path, default=Path("outputs/sinusoid.png"))
    args = parser.parse_args()

    torch.manual_seed(0)
    model = metaopt.models.mlp([1, 40, 40, 1])
    untrained = copy.deepcopy(model)
    start = time.perf_counter()
    train(model, args.steps)
    print(f"{args.steps} meta-steps of 25 tasks in {time.perf_counter() - start:.1f} s")

    learners = {
        "before meta-training": metaopt.Reptile(untrained, F.mse_loss, INNER_LR, TEST_STEPS),
        "after meta-training": metaopt.Reptile(model, F.mse_loss, INNER_LR, TEST_STEPS),
    }
    unseen = Sinusoids(SHOTS, queries=100, tasks_per_batch=100, batches=10, seed=1)
    for name, learner in learners.items():
        print(f"test MSE {name}: {metaopt.evaluate(learner, unseen, F.mse_loss, progress=False)}")
    plot_fits(learners, args.plot)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
