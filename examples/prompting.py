"""MetaPrompter on 5-way 5-shot text classification, against its untrained pool and a pool of one.

The data is JSON lines, gzipped or not, with the fields "text", "label" and "split". Classes of the
split "train" are trained on. Label words are optional, in a JSON file of this form, whose lists are
indexed by label: {"<data file's name up to its first dot>": {"label_names": [...], "label_words":
[["word", ...], ...]}}.
"""

import argparse
import gzip
import json
import time
from collections import defaultdict
from itertools import islice
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoModelForMaskedLM, AutoTokenizer

import metaopt
from metaopt.data import Episodes

WAYS, SHOTS, TEXTS_PER_CLASS = 5, 5, 20


def read_splits(path):
    """Each split's texts and labels."""
    splits = defaultdict(lambda: ([], []))
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as lines:
        for row in map(json.loads, filter(str.strip, lines)):
            texts, labels = splits[row["split"]]
            texts.append(row["text"])
            labels.append(row["label"])
    return dict(splits)


class Experiment:
    def __init__(self, args):
        self.args = args
        splits = read_splits(args.data)
        self.training, self.test = splits["train"], splits[args.test_split]
        if shared := set(self.training[1]) & set(self.test[1]):
            raise ValueError(f"{len(shared)} test classes are training classes too: split by class")
        most_steps = max(args.steps, args.single_steps)
        self.training_tasks = Episodes(*self.training, WAYS, SHOTS, args.queries, 1, most_steps)
        self.test_tasks = Episodes(*self.test, WAYS, SHOTS, args.test_queries, 1, args.test_tasks)
        self.names = self.label_words = self.prompt_words = None
        if args.classes:
            classes = json.loads(args.classes.read_bytes())[args.data.name.split(".")[0]]
            self.names, self.label_words = classes["label_names"], classes["label_words"]
            if not {*self.training[1], *self.test[1]} <= set(range(len(self.label_words))):
                raise ValueError("with label words, the labels must be their indices, from 0")
            # The words of unseen classes stay out of the pool's starting point.
            self.prompt_words = [w for c in set(self.training[1]) for w in self.label_words[c]]
        self.tokenizer = AutoTokenizer.from_pretrained(args.model)
        self.masked_lm = AutoModelForMaskedLM.from_pretrained(args.model, dtype=args.dtype)

    def build(self, pool_size):
        torch.manual_seed(0)
        learner = metaopt.MetaPrompter(
            self.masked_lm,
            self.tokenizer,
            self.label_words,
            pool_size,
            inner_lr=self.args.inner_lr,
            inner_steps=self.args.inner_steps,
            method=self.args.method,
            prompt_words=self.prompt_words,
        )
        return learner.to(self.args.device)

    def trained(self, pool_size, steps):
        learner, path = self.build(pool_size), self.args.pools / f"pool_of_{pool_size}.pt"
        if self.args.load:
            saved = torch.load(path, "cpu", weights_only=True)
            if saved["model"] != self.args.model:
                raise SystemExit(f"{path} was trained for {saved['model']}, not {self.args.model}")
            learner.load_state_dict(saved["learner"])
            return learner
        optimizer = torch.optim.Adam(learner.parameters(), self.args.lr)
        start = time.process_time()
        for tasks in tqdm(islice(self.training_tasks, steps), f"pool of {pool_size}", steps):
            optimizer.step(learner.closure(tasks.to(learner.device)))
        count = sum(param.numel() for param in learner.parameters())
        print(f"trained {count:,} parameters in {time.process_time() - start:.0f} s of CPU time")
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"model": self.args.model, "learner": learner.state_dict()}, path)
        return learner

    def accuracy(self, learner, hard_weight):
        """Each test task's, in per cent. Every learner meets the same tasks."""
        learner.hard_weight = hard_weight
        metric, steps = metaopt.metrics.accuracy, self.args.test_steps
        return 100 * metaopt.evaluate(learner, self.test_tasks, metric, inner_steps=steps).per_task

    def compare(self, learners, hard_weight):
        print(f"\nTested with hard_weight={hard_weight}")
        first = None
        for name, learner in learners.items():
            scores = self.accuracy(learner, hard_weight)
            print(f"{name}: accuracy {metaopt.Evaluation(scores, True)}")
            if first is None:
                first = scores
            else:
                print(f"  the first gains {metaopt.Evaluation(first - scores, True)}, paired")

    def describe(self, learner):
        print("\nEach prompt's nearest tokens")
        for number, tokens in enumerate(learner.nearest_tokens()):
            print(f"{number:3}  {' '.join(tokens)}")
        print("\nEach prompt's share of an unseen class's texts, in per cent")
        print("".join(f"{number:4}" for number in range(learner.pool.pool_size)))
        by_class = defaultdict(list)
        for text, label in zip(*self.test, strict=True):
            by_class[label].append(text)
        for label, texts in sorted(by_class.items()):
            shares = 100 * learner.prompt_weights(texts[:TEXTS_PER_CLASS]).mean(0)
            name = self.names[label] if self.names else label
            print("".join(f"{share:4.0f}" for share in shares.tolist()), name, sep="  ")


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--classes", type=Path, help="the label words")
    parser.add_argument("--model", default="google-bert/bert-base-uncased", help="name or folder")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--method", choices=["fomaml", "maml", "bmg"], default="fomaml")
    # On HWU64, longer runs overfit the training classes. Choose these with --test-split valid.
    parser.add_argument("--steps", type=int, default=40, help="training tasks, one a step")
    parser.add_argument("--single-steps", type=int, default=80, help="those of the pool of one")
    parser.add_argument("--queries", type=int, default=5, help="for each class, in training")
    parser.add_argument("--test-queries", type=int, default=15)
    parser.add_argument("--lr", type=float, default=5e-3)
    parser.add_argument("--inner-lr", type=float, default=0.3)
    parser.add_argument("--inner-steps", type=int, default=1, help="in training")
    parser.add_argument("--test-steps", type=int, default=5, help="inner steps in testing")
    parser.add_argument("--test-tasks", type=int, default=100)
    parser.add_argument("--test-split", default="test")
    parser.add_argument("--pools", type=Path, default=Path("outputs"), help="where they are saved")
    parser.add_argument("--load", action="store_true", help="test the saved pools")
    return parser.parse_args(arguments)


def main(arguments=None):
    args = parse(arguments)
    try:
        experiment = Experiment(args)
    except KeyError as error:
        raise SystemExit(f"the data or the label words have no {error}") from error
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot load the data or the model: {error}") from error

    learners = {
        "trained pool of 8": experiment.trained(8, args.steps),
        "untrained pool of 8": experiment.build(pool_size=8),
        "trained pool of 1": experiment.trained(1, args.single_steps),
    }
    for hard_weight in (0.5, 0) if experiment.label_words else (0,):
        experiment.compare(learners, hard_weight)
    experiment.describe(learners["trained pool of 8"])


if __name__ == "__main__":
    main()
