"""Conv4 under each learner, with settings that suit 5-way 1-shot tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

import metaopt
from metaopt.nn import PrototypeHead
from metaopt.optim import STORMAdam


@dataclass(frozen=True)
class Recipe:
    steps: int
    """Meta-steps. Those below give each learner about the same time on Omniglot."""
    lr: float = 3e-3
    inner_lr: float = 0.1
    inner_steps: int = 1
    test_steps: int = 3
    queries: int = 2
    pools_rows: bool = False
    """Whether training takes mini-batches of the support and query rows together, like Reptile."""
    prototypes: str | None = None
    """The metric of the prototype readout. Without one, Conv4 ends in a linear head."""
    options: dict[str, Any] = field(default_factory=dict)


RECIPES = {
    "Reptile": Recipe(4800, inner_steps=5, test_steps=10, queries=9, pools_rows=True),
    "FOMAML": Recipe(12_000),
    "MAML": Recipe(4200),
    "BMG": Recipe(3000, options={"target_steps": 2}),
    "ANIL": Recipe(10_400, inner_lr=0.4, inner_steps=3, test_steps=10),
    "ProtoNet": Recipe(11_600, inner_steps=0, test_steps=0, prototypes="euclidean"),
    "MetaSGD": Recipe(4200, test_steps=1),
    "MetaCurvature": Recipe(4200, test_steps=1),
    "IMAML": Recipe(1500, inner_steps=5, test_steps=10, options={"cg_steps": 2}),
    "MinibatchProx": Recipe(4800, inner_steps=5, test_steps=10, queries=9, pools_rows=True),
    "VFML": Recipe(3400, inner_steps=5, test_steps=10, queries=9, pools_rows=True),
    "MUSML": Recipe(1000, inner_lr=0.01, prototypes="cosine", options={"subspaces": 3, "dim": 2}),
}


def build_learner(
    name: str, recipe: Recipe, image_shape: Sequence[int], ways: int, channels: int
) -> metaopt.Learner:
    colours, size, _ = image_shape
    model = metaopt.models.conv4(colours, channels, None if recipe.prototypes else ways, size)
    model.to(memory_format=torch.channels_last)
    options = {"inner_lr": recipe.inner_lr, **recipe.options}
    if recipe.prototypes:
        options["readout"] = PrototypeHead(recipe.prototypes, ways=ways)
    if recipe.pools_rows:
        options["inner_batch_size"] = 2 * ways
    if name == "ProtoNet":
        if recipe.inner_steps:
            raise ValueError("ProtoNet takes no inner steps: use MAML or FOMAML with prototypes")
        return metaopt.ProtoNet(model, **options)
    if name == "ANIL":
        options["head"] = _last_layer_with_weights(model)
    if name == "MUSML":
        options["anneal_steps"] = recipe.steps or None
    return getattr(metaopt, name)(model, F.cross_entropy, inner_steps=recipe.inner_steps, **options)


def _last_layer_with_weights(model: nn.Sequential) -> nn.Module:
    """The linear head or, before a prototype readout, the last batch norm."""
    return next(layer for layer in reversed(model) if hasattr(layer, "weight"))


def build_optimizer(
    learner: metaopt.Learner, recipe: Recipe, gamma: float = 1.0
) -> tuple[STORMAdam, CosineAnnealingLR]:
    """Adam on STORM's estimate, which at `gamma=1` is plain Adam, at a rate that falls to zero."""
    optimizer = STORMAdam(learner.parameters(), recipe.lr, gamma)
    return optimizer, CosineAnnealingLR(optimizer, recipe.steps)
