"""A whole VR-Reptile step, called from Python, against the alternatives."""

import copy
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from bench.reptile_peers import TaskLoop, Vmap
from bench.timing import completed, peak_flops, record, seconds

OPTIONS = {"lr": 1e-4, "inner_lr": 0.01, "steps": 5, "gamma": 0.5}


class Workload(NamedTuple):
    widths: tuple
    activation: type
    loss_fn: object
    tasks: int
    rows: int

    def build(self, device):
        model = metaopt.models.mlp(self.widths, self.activation).to(device)
        x = torch.randn(self.tasks, self.rows, self.widths[0], device=device)
        if self.loss_fn is F.cross_entropy:
            return model, x, torch.randint(self.widths[-1], x.shape[:2], device=device)
        return model, x, torch.rand(*x.shape[:2], self.widths[-1], device=device)

    def flops(self):
        """Three products a layer, less the first layer's product for its input's gradient."""
        sizes = [inputs * outputs for inputs, outputs in pairwise(self.widths)]
        return 2 * (3 * sum(sizes) - sizes[0]) * self.rows * OPTIONS["steps"] * self.tasks * 2


WORKLOADS = {
    "sine": Workload((1, 40, 40, 1), nn.ReLU, F.mse_loss, 25, 10),
    "head": Workload((640, 5), nn.ReLU, F.cross_entropy, 32, 25),
    "deep": Workload((8, 24, 24, 24, 24, 3), nn.Tanh, F.mse_loss, 16, 20),
    "classifier": Workload((50, 100, 10), nn.GELU, F.cross_entropy, 12, 30),
    "binary": Workload((13, 64, 32, 1), nn.SiLU, F.binary_cross_entropy_with_logits, 64, 8),
    "wide": Workload((768, 512, 512, 5), nn.ReLU, F.cross_entropy, 16, 5),
}


class OwnModule(nn.Module):
    """The same network as a user's own class, which has to be traced."""

    def __init__(self, sequential):
        super().__init__()
        self.layers = nn.ModuleList(sequential[::2])
        self.activation = sequential[1] if len(sequential) > 1 else None

    def forward(self, x):
        *hidden, head = self.layers
        for layer in hidden:
            x = self.activation(layer(x))
        return head(x)


class Ours:
    def __init__(self, model, loss_fn, lr, inner_lr, steps, gamma):
        self.weights = list(model.parameters())
        self.task_loss = metaopt.TaskLoss(model, loss_fn)
        self.optimizer = metaopt.optim.VRReptile(self.weights, lr, inner_lr, steps, gamma)

    def step(self, xs, ys):
        return self.optimizer.step(self.task_loss, metaopt.Tasks(xs, ys))


class OurLearner:
    def __init__(self, model, loss_fn, lr, inner_lr, steps, gamma):
        self.weights = list(model.parameters())
        self.learner = metaopt.Reptile(model, loss_fn, inner_lr, steps)
        self.optimizer = metaopt.optim.STORM(self.weights, lr, gamma)

    def step(self, xs, ys):
        return self.optimizer.step(self.learner.closure(metaopt.Tasks(xs, ys)))


IMPLEMENTATIONS = {
    "task loop": TaskLoop,
    "vmap": Vmap,
    # On a GPU this mode adds CUDA graphs.
    "vmap compiled": partial(Vmap, compile_options={"mode": "reduce-overhead"}),
    "metaopt VRReptile": Ours,
    "metaopt VRReptile, own module": lambda model, *a, **k: Ours(OwnModule(model), *a, **k),
    "metaopt Reptile + STORM": OurLearner,
}


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
@pytest.mark.parametrize("group", WORKLOADS)
def test_step(benchmark, group, name, device):
    workload = WORKLOADS[group]
    floor = workload.flops() / peak_flops(device)
    model, x, y = workload.build(device)
    start = [p.detach().clone() for p in model.parameters()]
    reference = TaskLoop(copy.deepcopy(model).double(), workload.loss_fn, **OPTIONS)
    subject = IMPLEMENTATIONS[name](model, workload.loss_fn, **OPTIONS)

    first = seconds(completed(lambda: subject.step(x, y), device))
    subject.step(x, y)
    for _ in range(2):
        reference.step(x.double(), y.double() if y.is_floating_point() else y)
    moved, expected = (
        torch.cat([(new - old).flatten() for new, old in zip(run.weights, start, strict=True)])
        for run in (subject, reference)
    )
    assert (moved - expected).norm() < 0.02 * expected.norm()
    record(benchmark, group, name, lambda: subject.step(x, y), device, first=first, floor=floor)
