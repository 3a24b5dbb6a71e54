"""Classifies two-view digits with and without a CCA layer, with few labels and with many.

    python examples/multiview.py --data mfeat.npz

The file holds the UCI Multiple Features data (van Breukelen, Duin, Tax and den Hartog, 1998): one
array for each view, with aligned rows, and `label`. Every method sees both views of all training
rows. Each picks its settings and its stopping point on validation rows, for every seed.
"""

import argparse
import copy
import itertools
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from tqdm import tqdm
from two_views import LinearCCA, TwoEncoders, mlp, regression

from metaopt.nn import CCAProx
from metaopt.nn.functional import canonical_correlation

WIDTH, HIDDEN, BATCH, SMALL_BATCH, CHECKS = 20, 128, 100, 16, 4
CONDITIONS = ("both views", "second view missing")


class Rows(NamedTuple):
    x: Tensor
    y: Tensor
    label: Tensor

    def take(self, index: Tensor | slice) -> "Rows":
        return Rows(*(part[index] for part in self))

    def sample(self, count: int) -> "Rows":
        return self.take(torch.randperm(len(self.x))[:count])


class Split(NamedTuple):
    labelled: Rows
    train: Rows
    valid: Rows
    test: Rows


def make_split(rows: Rows, per_class: int | None, seed: int) -> Split:
    """Half the rows train, a fifth validate and the rest test."""
    torch.manual_seed(seed)
    n, rows = len(rows.x), rows.sample(len(rows.x))
    x, y = ((v - v[: n // 2].mean(0)) / v[: n // 2].std(0).clamp_min(1e-6) for v in rows[:2])
    parts = torch.arange(n).tensor_split([n // 2, n * 7 // 10])
    train, valid, test = (Rows(x, y, rows.label).take(part) for part in parts)
    known = [(train.label == c).nonzero()[:per_class, 0] for c in train.label.unique()]
    return Split(train.take(torch.cat(known)), train, valid, test)


class Classifier(nn.Module):
    """A linear head on both views' codes, after the layer if there is one."""

    def __init__(self, encoders: TwoEncoders, classes: int, layer: CCAProx | None = None) -> None:
        super().__init__()
        self.encoders, self.layer, self.head = encoders, layer, nn.Linear(2 * WIDTH, classes)

    def classify(self, p: Tensor, q: Tensor | None) -> Tensor:
        return self.head(torch.cat(self.layer(p, q) if self.layer else (p, q), 1))

    @torch.no_grad()
    def accuracies(self, rows: Rows, train: Rows) -> np.ndarray:
        """In each condition. Models without the layer get its remedy for a missing view too."""
        p, q = self.eval().encoders(rows.x, rows.y)
        guess = None if self.layer else regression(*self.encoders(train.x, train.y))(p)
        return np.array([accuracy(self.classify(p, code), rows) for code in (q, guess)])


def accuracy(logits: Tensor, rows: Rows) -> float:
    return 100 * (logits.argmax(1) == rows.label).float().mean().item()


def new_encoders(rows: Rows) -> TwoEncoders:
    return TwoEncoders(*(mlp(view.shape[1], HIDDEN, WIDTH) for view in rows[:2]))


def train(model, loss, steps, lr=3e-3, weight_decay=0.0):
    """Trains the model, and pauses a few times for the caller to look at it."""
    optimizer = torch.optim.Adam(model.parameters(), lr, weight_decay=weight_decay, fused=True)
    for _ in range(CHECKS):
        model.train()
        for _ in range(steps // CHECKS):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        yield


def supervised(split, steps, weight_decay, lam=None, pull=0.0, batch=BATCH):
    """End to end, through the layer if `lam` is given. `pull` weighs the codes' correlation."""
    layer = CCAProx(WIDTH, WIDTH, lam=lam) if lam else None
    model = Classifier(new_encoders(split.train), int(split.train.label.max()) + 1, layer)
    half = batch // 2 if len(split.labelled.x) < len(split.train.x) else 0

    def loss():
        known, unknown = split.labelled.sample(batch - half), split.train.sample(half)
        codes = model.encoders(torch.cat([known.x, unknown.x]), torch.cat([known.y, unknown.y]))
        value = cross_entropy(model.classify(*codes)[: len(known.x)], known.label)
        return value - pull * canonical_correlation(*codes) / WIDTH if pull else value

    for _ in train(model, loss, steps, weight_decay=weight_decay):
        yield model


def deep_cca(rows, steps, weight_decay, reconstruction=0.0):
    """Encoders trained without labels. With `reconstruction` they are DCCAE's."""
    encoders = new_encoders(rows)
    decoders = TwoEncoders(*(mlp(WIDTH, HIDDEN, view.shape[1]) for view in rows[:2]))

    def loss():
        x, y, _ = rows.sample(4 * BATCH)
        codes = encoders(x, y)
        value = -canonical_correlation(*codes) / WIDTH
        if reconstruction:
            value = value + reconstruction * sum(map(mse_loss, decoders(*codes), (x, y)))
        return value

    for _ in train(nn.ModuleList([encoders, decoders]), loss, steps, weight_decay=weight_decay):
        yield encoders


def probes(split, encoders, ridge=1e-4):
    """Logistic regressions on the canonical variates of fixed codes, at several strengths."""
    with torch.no_grad():
        projected = LinearCCA(encoders, split.train.x, split.train.y, WIDTH, ridge, weighted=True)
        codes = torch.cat(projected(split.labelled.x, split.labelled.y), 1)
    model = Classifier(projected, int(split.train.label.max()) + 1)
    for strength in (1e-1, 1e-2, 1e-3):
        optimizer = torch.optim.LBFGS(model.head.parameters(), line_search_fn="strong_wolfe")

        def closure(strength=strength):
            model.head.zero_grad()
            value = cross_entropy(model.head(codes), split.labelled.label)
            (value := value + strength * model.head.weight.square().sum() / 2).backward()
            return value.detach()

        optimizer.step(closure)
        yield model


def candidates(method, split, steps):
    """Every model that validation chooses among. Each method gets six settings."""
    decays, finer_decays = (1e-4, 1e-3, 1e-2), (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
    if method == "linear CCA":
        for ridge in (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0):
            yield from probes(split, TwoEncoders(nn.Identity(), nn.Identity()), ridge)
    elif method in ("DCCA", "DCCAE"):
        grid = (decays, (0.1, 1.0)) if method == "DCCAE" else (finer_decays, (0,))
        for decay, reconstruction in itertools.product(*grid):
            for encoders in deep_cca(split.train, steps, decay, reconstruction):
                yield from probes(split, encoders)
    else:
        grid = (finer_decays, (0,)) if method == "no layer" else (decays, (1.0, 5.0))
        for decay, pull in itertools.product(*grid):
            yield from supervised(split, steps, decay, 10.0 if method == "MetaProx" else None, pull)


def select(models, split):
    """For each condition, the model that does best on the validation rows."""
    best = [(-1.0, None)] * len(CONDITIONS)
    for model in models:
        for i, score in enumerate(model.accuracies(split.valid, split.train)):
            if score > best[i][0]:
                best[i] = score, copy.deepcopy(model)
    return [model for _, model in best]


@torch.no_grad()
def eval_and_solver(model, split, batch):
    """Test accuracy in eval mode, and with the solver run on test batches of the training size."""
    solving, test = copy.deepcopy(model).train(), split.test
    batches = torch.arange(len(test.x)).tensor_split(len(test.x) // batch)
    logits = torch.cat([solving.classify(*model.encoders(test.x[i], test.y[i])) for i in batches])
    return model.accuracies(test, split.train)[0], accuracy(logits, test)


def plot(results, regimes, methods, path):
    figure, axes = plt.subplots(2, 2, figsize=(8, 4.5), sharey=True, layout="constrained")
    for axis, key in zip(axes.flat, itertools.product(regimes, CONDITIONS), strict=True):
        scores = np.array([results[(method, *key)] for method in methods])
        axis.plot(scores, methods, ".", color="silver")
        axis.errorbar(scores.mean(1), methods, xerr=scores.std(1), fmt="o", capsize=3)
        axis.set_title(", ".join(key), fontsize=10)
    axes[0, 0].invert_yaxis()
    figure.supxlabel("test accuracy (%): each seed, and the mean with its standard deviation")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--views", nargs=2, default=["fou", "zer"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", type=Path, default=Path("outputs/multiview.png"))
    args = parser.parse_args()
    with np.load(args.data) as file:
        views = (torch.tensor(file[name], dtype=torch.float32) for name in args.views)
        rows = Rows(*views, torch.tensor(file["label"], dtype=torch.long))

    regimes = {"5 labels a class": 5, "all labels": None}
    methods = ["no layer", "no layer, CCA loss", "linear CCA", "DCCA", "DCCAE", "MetaProx"]
    results, agreement = defaultdict(list), defaultdict(list)
    for seed, regime in tqdm(list(itertools.product(range(args.seeds), regimes)), disable=None):
        split = make_split(rows, regimes[regime], seed)
        for method in methods:
            chosen = select(candidates(method, split, args.steps), split)
            for i, model in enumerate(chosen):
                score = model.accuracies(split.test, split.train)[i]
                results[method, regime, CONDITIONS[i]].append(score)
            if method == "MetaProx":
                agreement[regime, BATCH].append(eval_and_solver(chosen[0], split, BATCH))
        *_, model = supervised(split, args.steps, 1e-3, lam=10.0, pull=1.0, batch=SMALL_BATCH)
        agreement[regime, SMALL_BATCH].append(eval_and_solver(model, split, SMALL_BATCH))

    columns = list(itertools.product(regimes, CONDITIONS))
    print("| method |", *(f"{', '.join(key)} |" for key in columns))
    for method in methods:
        scores = (results[(method, *key)] for key in columns)
        print(f"| {method} |", *(f"{np.mean(s):.1f} ± {np.std(s):.1f} |" for s in scores))
    for (regime, batch), pairs in agreement.items():
        running, solved = np.mean(pairs, 0)
        print(f"{regime}, batches of {batch}: eval mode {running:.1f}, solver {solved:.1f}")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    plot(results, regimes, methods, args.output)


if __name__ == "__main__":
    main()
