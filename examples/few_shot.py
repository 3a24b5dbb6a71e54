"""Meta-trains Conv4 with any learner on few-shot image tasks, and scores it on unseen classes.

    python examples/few_shot.py --data omniglot --rotations --learner MAML --variance-reduction
    python examples/few_shot.py --data photos --learner FOMAML --prototypes cosine --shots 5

`image_data.py` lists the forms that the data may take. Stop a run at any time: the same command
resumes it, and ends with the same weights.
"""

import argparse
import dataclasses
import sys
from pathlib import Path

import torch
from image_data import Split, load_images
from image_learners import RECIPES, Recipe, build_learner, build_optimizer
from resumable import Checkpoint, default_path, train

import metaopt
from metaopt.data import Episodes
from metaopt.metrics import accuracy

GAMMA = 0.5
WEIGHTINGS = ("MGDA", "PCGrad", "CAGrad", "SIMOL")
RUN_OPTIONS = ("checkpoint", "save_every", "device", "split", "test_tasks", "test_steps")


def non_negative(text: str) -> int:
    if (value := int(text)) < 0:
        raise argparse.ArgumentTypeError(f"{value} is negative")
    return value


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{value} is not positive")
    return value


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument_group("tasks").add_argument
    add("--data", type=Path, required=True, help="an .npz file, or a folder of class folders")
    add("--image-size", type=positive, help="by default, the arrays' own size, or 32 for files")
    add("--rotations", action="store_true", help="train on quarter turns as further classes")
    add("--ways", type=positive, default=5)
    add("--shots", type=positive, default=1)
    add("--queries", type=positive, help="of each class, in a training task")
    add("--tasks", type=positive, default=4, help="in each step")

    add = parser.add_argument_group("method", "Each learner has its own defaults.").add_argument
    add("--learner", choices=RECIPES, default="MAML")
    add("--variance-reduction", action="store_true", help="STORMAdam instead of Adam")
    add("--weighting", choices=WEIGHTINGS, help="by default, the tasks' gradients are averaged")
    add("--prototypes", choices=("euclidean", "cosine"), help="a readout instead of a linear head")
    add("--channels", type=positive, default=32)
    add("--steps", type=non_negative, help="with 0, the untrained network is scored")
    add("--lr", type=float)
    add("--inner-lr", type=float)
    add("--inner-steps", type=non_negative)
    add("--seed", type=non_negative, default=0)

    add = parser.add_argument_group("running and scoring").add_argument
    add("--checkpoint", type=Path, help="by default, a file in outputs/ named for the settings")
    add("--save-every", type=float, default=10.0, metavar="SECONDS")
    add("--device", default="cpu")
    add("--split", choices=("valid", "test"), default="test", help="tune on valid")
    add("--test-tasks", type=positive, default=1000)
    add("--test-steps", type=non_negative, help="inner steps on a scored task")
    return parser


def choose_recipe(args: argparse.Namespace) -> Recipe:
    recipe = RECIPES[args.learner]
    if args.variance_reduction:  # two gradients a step, so half the steps fit in the same time
        recipe = dataclasses.replace(recipe, steps=recipe.steps // 2)
    given = {name: value for name, value in vars(args).items() if value is not None}
    if args.inner_steps is not None:  # never score with fewer steps than were trained with
        given.setdefault("test_steps", max(recipe.test_steps, args.inner_steps))
    return dataclasses.replace(recipe, **{k: v for k, v in given.items() if k in vars(recipe)})


def training_settings(args: argparse.Namespace, recipe: Recipe, training: Split) -> dict:
    """What a checkpoint must agree on. The data are known by their contents, not their path."""
    settings = vars(args) | vars(recipe)
    settings |= {"data": training.digest(), "image_size": training.images.shape[-1]}
    return {name: value for name, value in settings.items() if name not in RUN_OPTIONS}


def meta_train(
    learner: metaopt.Learner, args: argparse.Namespace, recipe: Recipe, training: Split
) -> None:
    settings = training_settings(args, recipe, training)
    rows = (args.shots + recipe.queries, 0) if recipe.pools_rows else (args.shots, recipe.queries)
    training.check_class_sizes(sum(rows))
    if args.rotations:
        training = training.with_rotations()
    episodes = Episodes(*training, args.ways, *rows, args.tasks, recipe.steps, args.seed)
    optimizer, schedule = build_optimizer(learner, recipe, GAMMA if args.variance_reduction else 1)
    parts = {"learner": learner, "optimizer": optimizer, "schedule": schedule}
    if args.weighting:
        parts["weighting"] = getattr(metaopt.weighting, args.weighting)()

    def take_step(tasks: metaopt.Tasks) -> None:
        optimizer.step(learner.closure(tasks.to(args.device), weighting=parts.get("weighting")))
        schedule.step()

    path = args.checkpoint or default_path(args.learner, settings)
    train(take_step, episodes, Checkpoint(path, settings, parts), args.save_every)
    print(f"saved {path}")


def run(args: argparse.Namespace) -> None:
    recipe, splits = choose_recipe(args), load_images(args.data, args.ways, args.image_size)
    print("classes:", ", ".join(f"{len(s.classes)} {name}" for name, s in splits.items()))
    unseen = splits[args.split].scored_tasks(args.ways, args.shots, args.test_tasks)

    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = True
    shape = splits["train"].images.shape[1:]
    learner = build_learner(args.learner, recipe, shape, args.ways, args.channels).to(args.device)
    if recipe.steps:
        meta_train(learner, args, recipe, splits["train"])

    score = metaopt.evaluate(
        learner, unseen, accuracy, inner_steps=recipe.test_steps, progress=sys.stderr.isatty()
    )
    print(
        f"{args.split} accuracy {100 * score.mean:.1f} +/- {score.ci95:.1%} over "
        f"{len(score.per_task)} tasks, and {score.worst(0.1):.1%} over the worst 10%"
    )


def main() -> None:
    try:
        run(make_parser().parse_args())
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
