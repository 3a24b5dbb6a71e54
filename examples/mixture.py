"""MUSML against MAML and ProtoNet on tasks from several image sets, at an equal budget.

    python examples/mixture.py --data omniglot28.npz cifarfs32.npz birds32.npz
    python examples/mixture.py --data omniglot28.npz cifarfs32.npz --unseen birds32.npz

Each task comes from one set, and no learner is told which. All three train the same narrow Conv4
under cosine prototypes, on the same stream of tasks. The plot shows which of MUSML's subspaces each
set's tasks choose. `image_data.py` lists the forms that a set may take. A stopped run resumes.
"""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from few_shot import positive
from image_data import Split, load_images
from image_learners import Recipe, build_learner, build_optimizer
from matplotlib.figure import Figure
from resumable import Checkpoint, default_path, train

import metaopt
from metaopt.data import Episodes, TaskSampler
from metaopt.metrics import accuracy

WAYS, QUERIES, TASKS, SIZE, SUBSPACES = 5, 3, 2, 32, 3
COMMON = {"queries": QUERIES, "prototypes": "cosine"}
RECIPES = {  # each of these step counts takes about 40 s on two cores
    "ProtoNet": Recipe(4000, inner_steps=0, test_steps=0, **COMMON),
    "MAML": Recipe(1600, **COMMON),
    "MUSML": Recipe(420, inner_lr=0.01, options={"subspaces": SUBSPACES, "dim": 2}, **COMMON),
}


class Mixture(TaskSampler):
    """Tasks that each come from one of the sets, chosen at random."""

    def __init__(self, sets: Sequence[Split], shots: int, batches: int, seed: int) -> None:
        super().__init__(TASKS, batches, seed)
        for split in sets:
            split.check_class_sizes(shots + QUERIES)
        self.sources = [Episodes(*split, WAYS, shots, QUERIES, 1) for split in sets]

    def draw(self, generator: np.random.Generator, share: slice) -> metaopt.Tasks:
        chosen = generator.integers(len(self.sources), size=self.tasks_per_batch)
        tasks = [self.sources[index].draw(generator, slice(None)) for index in chosen][share]
        fields = ((t.support_x, t.support_y, t.query_x, t.query_y) for t in tasks)
        return metaopt.Tasks(*map(torch.cat, zip(*fields, strict=True)))


def load_in_colour(path: Path) -> dict[str, Split]:
    return {
        name: Split(images.expand(-1, 3, -1, -1), labels)
        for name, (images, labels) in load_images(path, WAYS, SIZE).items()
    }


def meta_train(
    name: str, recipe: Recipe, sets: Sequence[Split], args: argparse.Namespace
) -> metaopt.Learner:
    torch.manual_seed(args.seed)
    learner = build_learner(name, recipe, (3, SIZE, SIZE), WAYS, args.channels).to(args.device)
    optimizer, schedule = build_optimizer(learner, recipe)

    def take_step(tasks: metaopt.Tasks) -> None:
        optimizer.step(learner.closure(tasks.to(args.device)))
        schedule.step()

    settings = vars(recipe) | {key: vars(args)[key] for key in ("shots", "channels", "seed")}
    settings["data"] = [split.digest() for split in sets]
    parts = {"learner": learner, "optimizer": optimizer, "schedule": schedule}
    checkpoint = Checkpoint(default_path(f"mixture-{name}", settings), settings, parts)
    train(take_step, Mixture(sets, args.shots, recipe.steps, args.seed), checkpoint)
    return learner


def subspace_shares(learner: metaopt.MUSML, episodes: Episodes, steps: int) -> np.ndarray:
    with learner.evaluating():
        chosen = torch.cat([learner.assign(tasks.to(learner.device), steps) for tasks in episodes])
    return chosen.bincount(minlength=SUBSPACES).cpu().numpy() / len(chosen)


def plot(shares: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(7, 1.3 + 0.5 * len(shares)), layout="constrained")
    axes, percents = figure.subplots(), 100 * np.stack(list(shares.values()))
    starts = percents.cumsum(1) - percents
    for index, (widths, lefts) in enumerate(zip(percents.T, starts.T, strict=True)):
        bars = axes.barh(list(shares), widths, left=lefts, label=f"subspace {index + 1}")
        texts = [f"{width:.0f}" if width >= 4 else "" for width in widths]
        axes.bar_label(bars, texts, label_type="center", color="white")
    axes.set(xlabel="share of tasks, %", xlim=(0, 100))
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=SUBSPACES)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def run(args: argparse.Namespace) -> None:
    names = [path.stem for path in args.data] + [f"{path.stem} (unseen)" for path in args.unseen]
    if len({path.stem for path in args.data + args.unseen}) < len(names):
        raise ValueError(f"each set must be given once, under a name of its own, not {names}")
    sets = [load_in_colour(path) for path in args.data + args.unseen]
    training = [splits["train"] for splits in sets[: len(args.data)]]
    scored = {
        name: splits[args.split].scored_tasks(WAYS, args.shots, args.test_tasks)
        for name, splits in zip(names, sets, strict=True)
    }

    torch.backends.cudnn.deterministic = True
    rows = [["learner", "steps", *names]]
    for name, recipe in RECIPES.items():
        recipe = dataclasses.replace(recipe, steps=args.steps or recipe.steps)
        learner, steps = meta_train(name, recipe, training, args), recipe.test_steps
        scores = [
            metaopt.evaluate(learner, episodes, accuracy, inner_steps=steps, progress=False)
            for episodes in scored.values()
        ]
        cells = [f"{100 * score.mean:.1f} +/- {100 * score.ci95:.1f}" for score in scores]
        rows.append([name, str(recipe.steps), *cells])
        if isinstance(learner, metaopt.MUSML):
            shares = {key: subspace_shares(learner, tasks, steps) for key, tasks in scored.items()}
            plot(shares, args.plot)
    for row in rows:
        print("|", " | ".join(row), "|")
    print(f"saved {args.plot}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", type=Path, nargs="+", required=True, help="the sets to train and test on")
    add("--unseen", type=Path, nargs="+", default=[], help="further sets, only to test on")
    add("--steps", type=positive, help="the same for all; by default, what takes each equally long")
    add("--shots", type=positive, default=5)
    add("--channels", type=positive, default=16)
    add("--seed", type=int, default=0)
    add("--split", choices=("valid", "test"), default="test", help="tune on valid")
    add("--test-tasks", type=positive, default=200)
    add("--device", default="cpu")
    add("--plot", type=Path, default=Path("outputs/mixture.png"))
    try:
        run(parser.parse_args())
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
