"""Reptile against VR-Reptile on 5-way 5-shot Omniglot, with Conv4 and with an MLP."""

import argparse
import copy
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from image_data import load_images
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import metaopt
from metaopt.data import Episodes

WAYS, SHOTS, TRAINING_SHOTS, TASKS = 5, 5, 10, 4
INNER_STEPS, INNER_BATCH, TEST_STEPS = 5, 10, 20
CHECKPOINTS = 6
GAMMAS = {"Reptile": 1.0, "VR-Reptile": 0.5}


@dataclass
class Recipe:
    build: Callable[[], nn.Module]
    inner_lr: float
    lr: float
    steps: int
    probes: int
    """Batches of tasks that estimate the expected gradient at each checkpoint."""


RECIPES = {
    "conv4": Recipe(
        lambda: metaopt.models.conv4(outputs=WAYS).to(memory_format=torch.channels_last),
        inner_lr=0.02,
        lr=0.1,
        steps=1500,
        probes=64,
    ),
    "mlp": Recipe(
        lambda: nn.Sequential(nn.Flatten(), *metaopt.models.mlp([784, 128, WAYS])),
        inner_lr=0.3,
        lr=3.0,
        steps=12_000,
        probes=500,
    ),
}


class Experiment:
    def __init__(self, splits, test_tasks, device):
        self.device = device
        if splits["train"].images.shape[1] != 1:
            raise ValueError("these images are in colour, so they are not Omniglot's")
        queries = {"ways": WAYS, "shots": SHOTS, "queries": 5, "tasks_per_batch": 10}
        self.validation = Episodes(*splits["valid"], **queries, batches=max(1, test_tasks // 80))
        self.test = Episodes(*splits["test"], **queries, batches=max(1, test_tasks // 10))
        images, self.labels = splits["train"].with_rotations()
        self.images = images.to(device)

    def training_tasks(self, batches, seed):
        return Episodes(self.images, self.labels, WAYS, TRAINING_SHOTS, 0, TASKS, batches, seed)

    def accuracy(self, model, recipe, episodes):
        learner = metaopt.Reptile(model, F.cross_entropy, recipe.inner_lr, TEST_STEPS, INNER_BATCH)
        return metaopt.evaluate(learner, episodes, metaopt.metrics.accuracy, progress=False)

    def relative_variance(self, model, recipe, update, seed):
        """|update - G|^2 / |G|^2, where G is the expected Reptile gradient at the model's weights.

        Products of independent samples estimate |G|^2 without the bias that their noise would add.
        """
        learner = metaopt.Reptile(model, F.cross_entropy, recipe.inner_lr, INNER_STEPS, INNER_BATCH)
        count, total, squares = recipe.probes, 0, 0
        for tasks in self.training_tasks(count, seed):
            learner.closure(tasks)()
            sample = flatten(param.grad for param in model.parameters())
            total, squares = total + sample, squares + sample @ sample
        squared_mean = (total @ total - squares) / (count * (count - 1))
        error = update @ update - 2 * update @ total / count + squared_mean
        return (error / squared_mean).item() if squared_mean > 0 else torch.nan

    def train(self, model, recipe, method, steps):
        """Returns the curves to plot, and the seconds spent in the optimizer."""
        optimizer = metaopt.optim.VRReptile(
            model.parameters(),
            recipe.lr,
            recipe.inner_lr,
            INNER_STEPS,
            GAMMAS[method],
            inner_batch_size=INNER_BATCH,
        )
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
        task_loss, episodes = (
            metaopt.TaskLoss(model, F.cross_entropy),
            self.training_tasks(steps, 0),
        )
        print(optimizer.explain(task_loss, next(iter(episodes))).splitlines()[0])
        paths = 1 if GAMMAS[method] == 1 else 2
        checkpoints = {steps * (index + 1) // CHECKPOINTS for index in range(CHECKPOINTS)}
        curves, seconds = defaultdict(list), 0
        for step, tasks in enumerate(tqdm(episodes, desc=method), start=1):
            before = copy.deepcopy(model) if step in checkpoints else None
            start = time.perf_counter()
            optimizer.step(task_loss, tasks)
            seconds += time.perf_counter() - start
            scheduler.step()
            if before is not None:
                update = flatten(optimizer.state[param]["estimate"] for param in model.parameters())
                curves["step"].append(step)
                curves["gradients"].append(step * paths * TASKS * INNER_STEPS)
                curves["accuracy"].append(self.accuracy(model, recipe, self.validation).mean)
                curves["variance"].append(self.relative_variance(before, recipe, update, step))
        return curves, seconds


def flatten(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).double()


def plot(results, path):
    panels = [
        ("step", "accuracy", "meta-steps", "validation accuracy"),
        ("gradients", "accuracy", "gradient evaluations", "validation accuracy"),
        ("step", "variance", "meta-steps", "update's variance / squared mean"),
    ]
    figure = Figure(figsize=(12, 3.4 * len(results)), layout="constrained")
    grid = figure.subplots(len(results), len(panels), squeeze=False)
    for row, (network, methods) in zip(grid, results.items(), strict=True):
        for axes, (x, y, x_label, y_label) in zip(row, panels, strict=True):
            for method, curves in methods.items():
                axes.plot(curves[x], curves[y], "o-", label=method)
            axes.set(xlabel=x_label, ylabel=y_label, title=network)
            axes.locator_params("x", nbins=5)
        row[0].legend()
        row[2].set_yscale("log")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="Omniglot's folder, or an .npz")
    parser.add_argument("--networks", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--steps", type=int, help="meta-steps; by default, each network's own")
    parser.add_argument("--test-tasks", type=int, default=400)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--plot", type=Path, default=Path("outputs/omniglot.png"))
    args = parser.parse_args()
    try:
        experiment = Experiment(load_images(args.data, WAYS, 28), args.test_tasks, args.device)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    results = defaultdict(dict)
    for network in args.networks:
        recipe = RECIPES[network]
        torch.manual_seed(0)
        untrained = recipe.build().to(args.device)
        score = experiment.accuracy(untrained, recipe, experiment.test)
        print(f"{network}, untrained: test accuracy {score}")
        for method in GAMMAS:
            model = copy.deepcopy(untrained)
            curves, seconds = experiment.train(model, recipe, method, args.steps or recipe.steps)
            results[network][method] = curves
            score = experiment.accuracy(model, recipe, experiment.test)
            print(f"{network}, {method}: test accuracy {score}, {seconds:.0f} s of training")
    plot(results, args.plot)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
