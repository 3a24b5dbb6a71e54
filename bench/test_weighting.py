"""The solvers against TorchJD's, and a weighted step of 100 tasks against the plain one."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F

import metaopt
from bench.timing import completed, record, seconds
from bench.workloads import WORKLOADS
from metaopt.weighting import MGDA, SIMOL, CAGrad, PCGrad

SOLVERS = {"MGDA": MGDA(), "PCGrad": PCGrad(), "CAGrad": CAGrad(c=0.5)}
STEP_TASKS = 100


@cache
def gram_of(source, tasks):
    """Sinusoids' meta-gradients nearly share a few directions, and random ones share none."""
    torch.manual_seed(0)
    if source == "random":
        gradients = torch.randn(tasks, 2000)
    else:
        learner = metaopt.MAML(metaopt.models.mlp([1, 40, 40, 1]), F.mse_loss, inner_steps=1)
        losses = learner(next(iter(metaopt.data.Sinusoids(5, tasks_per_batch=tasks))))
        params = list(learner.parameters())
        rows = [torch.autograd.grad(loss, params, retain_graph=True) for loss in losses]
        gradients = torch.stack([torch.cat([g.flatten() for g in row]) for row in rows])
    return gradients @ gradients.T


def assert_no_worse(method, gram, peer):
    """TorchJD's MGDA and CAGrad stop short of the optimum, and its PCGrad sums."""
    ours, exact = SOLVERS[method], gram.double()
    torch.manual_seed(0)
    theirs = peer(gram).double()
    if method == "PCGrad":
        torch.manual_seed(0)
        order = torch.stack([torch.randperm(len(gram)) for _ in gram])
        difference = ours(gram, order).double() - theirs / len(gram)
        assert difference @ exact @ difference < 1e-9 * exact.max()
        return
    weights = ours(gram).double()
    if method == "MGDA":
        assert weights @ exact @ weights < theirs @ exact @ theirs + 1e-6 * exact.max()
    else:
        assert (exact @ weights).min() > (exact @ theirs).min() - 1e-6 * exact.max()


@pytest.mark.parametrize("name", ["TorchJD", "metaopt"])
@pytest.mark.parametrize("source", ["sine", "random"])
@pytest.mark.parametrize("tasks", [32, 100])
@pytest.mark.parametrize("method", SOLVERS)
def test_solver(benchmark, method, tasks, source, name, device):
    kind = getattr(pytest.importorskip("torchjd.aggregation"), f"{method}Weighting")
    peer = kind(c=0.5) if method == "CAGrad" else kind()
    gram, solver = gram_of(source, tasks).to(device), peer if name == "TorchJD" else SOLVERS[method]
    first = seconds(completed(lambda: solver(gram), device))
    assert_no_worse(method, gram, peer)
    group = f"{method}, {tasks} {source} tasks"
    record(benchmark, group, name, lambda: solver(gram), device, first=first, floor=0, budget=0.2)


def learner_and_tasks(group, device):
    method, network = group.split()
    if network == "Conv4":  # 5-way 1-shot, with one query of each class and one inner step
        model = metaopt.models.conv4(channels=32, outputs=5).to(device)
        x = torch.randn(2, STEP_TASKS, 5, 1, 28, 28, device=device)
        y = torch.arange(5, device=device).repeat(STEP_TASKS, 1)
        learner = getattr(metaopt, method)(model, F.cross_entropy, inner_steps=1)
        return learner, metaopt.Tasks(x[0], y, x[1], y)
    workload = WORKLOADS[network]._replace(tasks=STEP_TASKS)
    model, *support = workload.build(device)
    tasks = metaopt.Tasks(*support, *workload.build(device)[1:])
    return getattr(metaopt, method)(model, workload.loss_fn), tasks


@pytest.mark.parametrize("name", ["mean", "metaopt SIMOL"])
@pytest.mark.parametrize("turn", range(3))  # the memory's speed drifts
@pytest.mark.parametrize("group", ["MAML sine", "MAML wide", "Reptile wide", "MAML Conv4"])
def test_step(benchmark, group, turn, name, device):
    learner, tasks = learner_and_tasks(group, device)
    optimizer = torch.optim.Adam(learner.parameters(), lr=1e-5, fused=True)
    weighting = None if name == "mean" else SIMOL()

    def step():
        return optimizer.step(learner.closure(tasks, weighting))

    first = seconds(completed(step, device))
    title = f"{group}, {STEP_TASKS} tasks"
    record(benchmark, title, name, step, device, first=first, floor=0, budget=0.3)
    assert step().isfinite()
    assert weighting is None or weighting.steps > 2
