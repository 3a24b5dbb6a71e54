"""Second-order MAML's mean meta-gradient, with as many queries as support rows."""

from functools import partial

import pytest
import torch
from torch.func import functional_call, grad, grad_and_value, vmap

import metaopt
from bench.timing import completed, peak_flops, record, seconds
from bench.workloads import WORKLOADS

INNER_LR, STEPS = 0.01, 5


def task_loop(model, loss_fn, *data):
    def meta_gradient():
        model.zero_grad()
        for x, y, query_x, query_y in zip(*data, strict=True):
            weights = dict(model.named_parameters())
            for _ in range(STEPS):
                loss = loss_fn(functional_call(model, weights, x), y)
                gradient = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
                pairs = zip(weights.items(), gradient, strict=True)
                weights = {name: w.add(g, alpha=-INNER_LR) for (name, w), g in pairs}
            (loss_fn(functional_call(model, weights, query_x), query_y) / len(data[0])).backward()
        return [param.grad for param in model.parameters()]

    return meta_gradient


def vmapped(model, loss_fn, *data, is_compiled=False):
    def loss_at(weights, x, y):
        return loss_fn(functional_call(model, weights, x), y)

    def query_loss(weights, x, y, query_x, query_y):
        for _ in range(STEPS):
            gradient = grad(loss_at)(weights, x, y)
            weights = {name: w - INNER_LR * gradient[name] for name, w in weights.items()}
        return loss_at(weights, query_x, query_y)

    step = grad_and_value(lambda weights: vmap(partial(query_loss, weights))(*data).mean())
    if is_compiled:
        torch.compiler.reset()
        step = torch.compile(step, fullgraph=True, dynamic=False, mode="reduce-overhead")
    weights = {name: param.detach() for name, param in model.named_parameters()}
    return lambda: list(step(weights)[0].values())


def ours(model, loss_fn, *data):
    learner, params = metaopt.MAML(model, loss_fn, INNER_LR, STEPS), list(model.parameters())

    def meta_gradient():
        learner.closure(metaopt.Tasks(*data))()
        return [param.grad for param in params]

    return meta_gradient


IMPLEMENTATIONS = {
    "task loop": task_loop,
    "vmap": vmapped,
    "vmap compiled": partial(vmapped, is_compiled=True),
    "metaopt MAML": ours,
}


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
@pytest.mark.parametrize("group", ["sine", "head", "wide"])
def test_meta_gradient(benchmark, group, name, device):
    workload = WORKLOADS[group]
    model, *support = workload.build(device)
    problem = model, workload.loss_fn, *support, *workload.build(device)[1:]
    expected = torch.cat([gradient.flatten() for gradient in task_loop(*problem)()])
    step = IMPLEMENTATIONS[name](*problem)

    first = seconds(completed(step, device))
    found = torch.cat([gradient.flatten() for gradient in step()])
    assert (found - expected).norm() < 1e-2 * expected.norm()
    # Each step is taken and then differentiated, and the queries take one more pass.
    floor = (STEPS * workload.flops(9, 4) + workload.flops(3, 2)) / peak_flops(device)
    record(benchmark, f"MAML {group}", name, step, device, first=first, floor=floor)
