"""A small training step for each learner, engine and weighting, and each layer that never waits.

Each builder takes a device and a dtype, and returns what trains and its step.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from metaopt.ops.library import KERNEL_DTYPES
from metaopt.optim import STORM, STORMAdam, VRReptile
from metaopt.weighting import MGDA, SIMOL, CAGrad, PCGrad
from tests.helpers import (
    batch_closure,
    normalised_mlp,
    random_batch,
    random_tasks,
    small_mlp,
    step_with_closure,
    step_with_previous,
)
from tests.language_models import tiny


def regression(device, dtype, model=small_mlp, count=4):
    return model(device).to(dtype), F.mse_loss, random_tasks(device, dtype, count)


def images(device, dtype):
    model = metaopt.models.conv4(1, 8, 3, 16).to(device, dtype)
    x, y = torch.randn(4, 6, 1, 16, 16).to(device, dtype), torch.randint(3, (4, 6), device=device)
    return model, F.cross_entropy, metaopt.Tasks(x, y, x, y)


normalised = partial(regression, model=normalised_mlp)
wide = partial(regression, model=partial(small_mlp, widths=(3, 256, 256, 2)))


def vr_reptile(device, dtype, problem=regression, **options):
    model, loss_fn, tasks = problem(device, dtype)
    optimizer = VRReptile(model.parameters(), 0.1, 0.01, 3, **options)
    return model, partial(optimizer.step, metaopt.TaskLoss(model, loss_fn), tasks)


def vr_reptile_on_closures(device, dtype):
    model = small_mlp(device, dtype)
    optimizer = VRReptile(model.parameters(), 0.1, 0.1, 2)
    tasks = [[random_batch(device, dtype)] * 2 for _ in range(2)]
    return model, partial(optimizer.step, batch_closure(model), tasks)


def learning(make, device, dtype, problem=regression, weighting=None, **options):
    model, loss_fn, tasks = problem(device, dtype)
    learner = make(model, loss_fn, inner_steps=2, **options)
    optimizer, weighting = STORMAdam(learner.parameters()), weighting and weighting()
    return learner, lambda: optimizer.step(learner.closure(tasks, weighting))


def protonet(device, dtype):
    learner = metaopt.ProtoNet(normalised_mlp(device).to(dtype), ways=3)
    x, y = random_tasks(device, dtype).support_x, torch.arange(3, device=device).repeat(4, 2)
    optimizer = STORM(learner.parameters(), 0.1)
    return learner, lambda: optimizer.step(learner.closure(metaopt.Tasks(x, y, x, y)))


def prompter(device, dtype):
    masked_lm, tokenizer = tiny(dtype=dtype)
    learner = metaopt.MetaPrompter(masked_lm.to(device), tokenizer, ["rain", "music"], 2, 2, 0.1, 2)
    texts, labels = ["rain", "the weather", "play music", "play me"], [0, 0, 1, 1]
    tasks = next(iter(metaopt.data.Episodes(texts, labels, 2, 1, 1, 4))).to(device)
    optimizer = STORMAdam(learner.parameters())
    return learner, lambda: optimizer.step(learner.closure(tasks))


def storm(form, device, dtype):
    model = normalised_mlp(device).to(dtype)
    optimizer = STORM(model.parameters(), 0.1)
    return model, partial(form, model, optimizer, *random_batch(device, dtype))


def with_layer(make, apply, device, dtype):
    """`apply(layer, a, b)` gives values to average, from two views of 40 rows and 4 columns."""
    encoder, layer = model = nn.ModuleList([nn.Linear(6, 8), make()]).to(device, dtype)
    optimizer = STORM(model.parameters(), 0.1, gamma=1)
    x = torch.randn(40, 6).to(device, dtype)

    def step():
        optimizer.zero_grad()
        apply(layer, *encoder(x).tanh().chunk(2, 1)).mean().backward()
        optimizer.step()

    return model, step


def _on_first_view(layer, a, _):
    return layer(a).square()


def _as_readout(layer, a, b):
    return layer(a, torch.arange(len(a), device=a.device) % 3, b)


LAYERS = {
    "CCAProx": (partial(metaopt.nn.CCAProx, 4, 4), lambda layer, a, b: torch.mul(*layer(a, b))),
    "SubspaceWeighting": (partial(metaopt.nn.SubspaceWeighting, 0.5), nn.Module.__call__),
    "L1Prox": (partial(metaopt.nn.L1Prox, 10.0), _on_first_view),
    "GroupLassoProx": (partial(metaopt.nn.GroupLassoProx, 10.0, 2), _on_first_view),
    "PromptPool": (partial(metaopt.nn.PromptPool, 4), _on_first_view),
    "PrototypeHead": (partial(metaopt.nn.PrototypeHead, ways=3), _as_readout),
    "RepVerbalizer": (partial(metaopt.nn.RepVerbalizer, ways=3), _as_readout),
}
LEARNERS = ["Reptile", "FOMAML", "MAML", "BMG", "MetaSGD", "MetaCurvature", "IMAML"]
LEARNERS += ["MinibatchProx", "VFML", "MUSML"]
METHODS = {
    "VRReptile": vr_reptile,
    "MAML": partial(learning, metaopt.MAML),
    "MUSML": partial(learning, metaopt.MUSML),
}
ENGINES = {"batched": regression, "loop": regression, "low-rank": wide, "convolutional": images}

TRAINERS = {
    "VRReptile": partial(vr_reptile, problem=partial(regression, count=2500), engine="fused"),
    "VRReptile, closures": vr_reptile_on_closures,
    **{name: partial(learning, getattr(metaopt, name)) for name in LEARNERS},
    **{
        f"{name}, {engine}": partial(method, problem=problem, engine=engine)
        for name, method in METHODS.items()
        for engine, problem in ENGINES.items()
    },
    **{f"{name}, Conv4": partial(method, problem=images) for name, method in METHODS.items()},
    **{
        f"{name}, batch norm": partial(learning, getattr(metaopt, name), problem=normalised)
        for name in ("MAML", "IMAML", "MUSML")
    },
    "ANIL": partial(learning, metaopt.ANIL, problem=normalised, head="3"),
    "ProtoNet": protonet,
    "MetaPrompter": prompter,
    **{
        weighting.__name__: partial(learning, metaopt.FOMAML, weighting=weighting)
        for weighting in (MGDA, PCGrad, CAGrad, SIMOL)
    },
    "STORM, closure": partial(storm, step_with_closure),
    "STORM, previous": partial(storm, step_with_previous),
    **{name: partial(with_layer, *layer) for name, layer in LAYERS.items()},
}
each_trainer = pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype)
        for name in TRAINERS
        for dtype in KERNEL_DTYPES
        if dtype.itemsize >= 4 or not name.endswith(("low-rank", "convolutional"))  # no half types
    ],
    ids=str,
)


def trainer(name, device, dtype):
    torch.manual_seed(0)
    return TRAINERS[name](device, dtype)


def trained(name, device, dtype, steps):
    model, step = trainer(name, device, dtype)
    for _ in range(steps):
        step()
    return list(model.parameters())
