"""A whole VR-Reptile step, called from Python, against the alternatives."""

import copy
from functools import partial

import pytest
import torch

import metaopt
from bench.reptile_peers import TaskLoop, Vmap
from bench.timing import completed, peak_flops, record, seconds
from bench.workloads import WORKLOADS, OwnModule

OPTIONS = {"lr": 1e-4, "inner_lr": 0.01, "steps": 5, "gamma": 0.5}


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
    floor = 2 * OPTIONS["steps"] * workload.flops(3, 2) / peak_flops(device)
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
