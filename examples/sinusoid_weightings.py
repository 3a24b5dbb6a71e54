"""Compares the mean loss, MGDA, CAGrad and SIMOL under MAML on sinusoids, as Yu et al. (2023) do.

Every method is tuned in the same way on validation tasks, one setting after another, and is then
trained from fresh seeds and scored on test tasks.
"""

import argparse
import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from tqdm import tqdm

import metaopt
from metaopt.data import Sinusoids
from metaopt.weighting import MGDA, SIMOL, CAGrad

TASKS, QUERIES, INNER_STEPS = 100, 10, 5
LONGEST_GRADIENT = 10.0  # unclipped, a rare exploding inner loop decides the comparison
TUNING_SEED, VALIDATION_SEED, TEST_SEED = 1000, 1001, 1002

# The first value of each setting is where the search starts.
SHARED = {"lr": (0.01, 0.003, 0.03, 0.1), "inner_lr": (0.002, 0.001, 0.004, 0.01)}
METHODS = {
    "mean": (lambda: None, {}),
    "MGDA": (MGDA, {}),
    "CAGrad": (CAGrad, {"c": (0.5, 0.1, 0.9)}),
    "SIMOL": (lambda network_lr: SIMOL(lr=network_lr), {"network_lr": (1e-3, 1e-4, 1e-2)}),
}
# By shots: the MSE of all tasks, and of the worst 10%.
PUBLISHED = {
    5: {"mean": (0.43, 2.13), "MGDA": (0.60, 2.62), "CAGrad": (1.90, 8.18), "SIMOL": (0.34, 1.69)},
    2: {"mean": (1.70, 7.75), "MGDA": (1.73, 7.04), "CAGrad": (1.82, 8.23), "SIMOL": (1.24, 5.66)},
}


@lru_cache(maxsize=2)
def batches(*arguments):
    return list(Sinusoids(*arguments))


def train(method, shots, steps, seed, lr, inner_lr, **own):
    torch.manual_seed(seed)
    learner = metaopt.MAML(metaopt.models.mlp([1, 40, 40, 1]), F.mse_loss, inner_lr, INNER_STEPS)
    weighting = METHODS[method][0](**own)
    params = list(learner.parameters())
    optimizer = torch.optim.Adam(params, lr, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for tasks in batches(shots, QUERIES, TASKS, steps, seed):
        learner.closure(tasks, weighting=weighting)()
        torch.nn.utils.clip_grad_norm_(params, LONGEST_GRADIENT, foreach=True)
        optimizer.step()
        scheduler.step()
    return learner


def score(learner, shots, tasks, seed):
    """The MSE of all tasks and of the worst 10%, which is infinite if training diverged."""
    result = metaopt.evaluate(
        learner, batches(shots, 100, tasks, 1, seed), F.mse_loss, progress=False
    )
    return (result.mean, result.worst(0.1)) if math.isfinite(result.mean) else (math.inf,) * 2


def tune(method, shots, args):
    def error(settings):
        learner = train(method, shots, args.steps, TUNING_SEED, **settings)
        return score(learner, shots, args.test_tasks, VALIDATION_SEED)[0]

    choices = SHARED | METHODS[method][1]
    best = {name: values[0] for name, values in choices.items()}
    least = error(best)
    for name, values in tqdm(choices.items(), desc=f"tune {method}, {shots} shots", leave=False):
        for value in values[1:]:
            if (found := error(best | {name: value})) < least:
                best, least = best | {name: value}, found
    return best


def cell(values, published):
    spread = f" ± {values.std() / math.sqrt(len(values)):.3f}" if len(values) > 1 else ""
    return f"{values.mean():.3f}{spread} ({published:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shots", type=int, nargs="+", choices=PUBLISHED, default=[5, 2])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--test-tasks", type=int, default=3000)
    args = parser.parse_args()
    if min(args.steps, args.seeds, args.test_tasks) < 1:
        parser.error("--steps, --seeds and --test-tasks must be at least 1")

    print("Test MSE ± its standard error over the seeds, with the published figure in brackets\n")
    print("| Shots | Method | All tasks | Worst 10% | Settings |\n|---|---|---|---|---|")
    for shots in args.shots:
        for method in args.methods:
            settings = tune(method, shots, args)
            seeds = tqdm(range(args.seeds), desc=f"train {method}, {shots} shots", leave=False)
            learners = [train(method, shots, args.steps, seed, **settings) for seed in seeds]
            scores = torch.tensor(
                [score(each, shots, args.test_tasks, TEST_SEED) for each in learners]
            )
            chosen = ", ".join(f"{name}={value}" for name, value in settings.items())
            cells = " | ".join(map(cell, scores.T, PUBLISHED[shots][method]))
            print(f"| {shots} | {method} | {cells} | {chosen} |", flush=True)


if __name__ == "__main__":
    main()
