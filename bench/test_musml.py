"""A MUSML step with 4 subspaces of dimension 2, and the subspace weighting with its backward."""

from functools import partial

import pytest
import torch
from torch.func import functional_call, grad, grad_and_value, vmap

import metaopt
from bench.timing import completed, peak_flops, record, seconds
from bench.workloads import WORKLOADS
from metaopt.nn.functional import subspace_weighting

SETTINGS = SUBSPACES, DIM, INNER_LR, STEPS, TEMPERATURE = 4, 2, 0.01, 5, 0.8


def plain_weighting(support, query, temperature):
    return ((support / -temperature).softmax(-1) * query).sum(-1)


def masked_weighting(support, query, temperature):
    """With our duty of leaving out the subspaces that diverged."""
    is_lost = ~(support + query).isfinite()
    return plain_weighting(
        support.masked_fill(is_lost, torch.inf), query.masked_fill(is_lost, 0), temperature
    )


def vmapped(learner, *data, compile_mode=None, chunk_tasks=None):
    """The method as printed, with no guard against divergence.

    One vmap over tasks times subspaces, with S v as a product and a sum, compiles to far faster
    code than nested vmaps with a matrix product. `chunk_tasks` must divide the number of tasks.
    """
    torch.func.replace_all_batch_norm_modules_(learner.model)

    def loss_at(v, basis, x, y):
        weights = {name: sum(v[j] * own[j] for j in range(DIM)) for name, own in basis.items()}
        return learner.loss_fn(functional_call(learner.model, weights, x), y)

    def final_losses(basis, x, y, query_x, query_y):
        v = torch.full((DIM,), 1 / DIM, device=x.device)
        for _ in range(STEPS):
            v = v - INNER_LR * grad(loss_at)(v, basis, x, y)
        return loss_at(v, basis, x, y), loss_at(v, basis, query_x, query_y)

    tasks = chunk_tasks or len(data[0])
    parts = (own.repeat_interleave(SUBSPACES, 0).split(tasks * SUBSPACES) for own in data)
    chunks = list(zip(*parts, strict=True))

    def mean_loss(bases, chunk):
        by_run = {name: own.expand(tasks, *own.shape).flatten(0, 1) for name, own in bases.items()}
        losses = (own.view(tasks, SUBSPACES) for own in vmap(final_losses)(by_run, *chunk))
        return plain_weighting(*losses, TEMPERATURE).mean()

    step = grad_and_value(mean_loss)
    if compile_mode is not None:
        step = torch.compile(step, fullgraph=True, dynamic=False, mode=compile_mode)
    bases = {name: basis.detach() for name, basis in named_bases(learner).items()}

    def gradient_on(chunk):
        return list(step(bases, chunk)[0].values())

    def accumulated():
        total = [torch.zeros_like(basis) for basis in bases.values()]
        for chunk in chunks:
            torch._foreach_add_(total, gradient_on(chunk), alpha=1 / len(chunks))
        return total

    return accumulated if len(chunks) > 1 else partial(gradient_on, *chunks)


def named_bases(learner):
    return {key[1:].replace("/", "."): basis for key, basis in learner.bases.items()}


def task_loop(learner, *data):
    bases = named_bases(learner)

    def final_losses(k, x, y, query_x, query_y):
        def loss_at(v, x, y):
            weights = {name: torch.tensordot(v, own[k], 1) for name, own in bases.items()}
            return learner.loss_fn(functional_call(learner.model, weights, x), y)

        v = torch.full((DIM,), 1 / DIM, device=x.device, requires_grad=True)
        for _ in range(STEPS):
            v = v - INNER_LR * torch.autograd.grad(loss_at(v, x, y), v, create_graph=True)[0]
        return torch.stack([loss_at(v, x, y), loss_at(v, query_x, query_y)])

    def meta_gradient():
        learner.zero_grad()
        for task in zip(*data, strict=True):
            losses = torch.stack([final_losses(k, *task) for k in range(SUBSPACES)], 1)
            (plain_weighting(*losses, TEMPERATURE) / len(data[0])).backward()
        return [basis.grad for basis in bases.values()]

    return meta_gradient


def ours(learner, *data, engine="auto"):
    learner.engine, bases = engine, list(learner.bases.values())

    def meta_gradient():
        learner.closure(metaopt.Tasks(*data))()
        return [basis.grad for basis in bases]

    return meta_gradient


IMPLEMENTATIONS = {
    "vmap": vmapped,
    "vmap compiled": partial(vmapped, compile_mode="reduce-overhead"),
    "metaopt MUSML": ours,
    "metaopt MUSML, batched engine": partial(ours, engine="batched"),
}
WEIGHTINGS = {
    "eager": plain_weighting,
    "eager, masking divergence": masked_weighting,
    "metaopt": subspace_weighting,
}


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
@pytest.mark.parametrize("group", ["sine", "head"])
def test_meta_gradient(benchmark, group, name, device):
    workload = WORKLOADS[group]
    model, *support = workload.build(device)
    learner = metaopt.MUSML(model, workload.loss_fn, *SETTINGS)
    problem = learner, *support, *workload.build(device)[1:]
    expected = torch.cat([gradient.flatten() for gradient in vmapped(*problem)()])
    torch.compiler.reset()
    step = IMPLEMENTATIONS[name](*problem)

    first = seconds(completed(step, device))
    found = torch.cat([gradient.flatten() for gradient in step()])
    assert (found - expected).norm() < 1e-2 * expected.norm()
    # As for MAML in every subspace, with one more pass for the final support loss.
    flops = SUBSPACES * (STEPS * workload.flops(9, 4) + 2 * workload.flops(3, 2))
    floor = flops / peak_flops(device)
    record(benchmark, f"MUSML {group}", name, step, device, first=first, floor=floor)


@pytest.mark.parametrize("name", WEIGHTINGS)
@pytest.mark.parametrize("turn", range(3))
@pytest.mark.parametrize(("tasks", "subspaces"), [(32, 4), (4096, 16)])
def test_weighting(benchmark, tasks, subspaces, turn, name, device):
    losses = [torch.rand(tasks, subspaces, device=device, requires_grad=True) for _ in range(2)]
    upstream = torch.rand(tasks, device=device)

    def step(weighting=WEIGHTINGS[name]):
        return torch.autograd.grad(weighting(*losses, TEMPERATURE), losses, upstream)

    def copy_both():
        return [own.detach().clone() for own in losses]

    first = seconds(completed(step, device))
    torch.testing.assert_close(step(), step(plain_weighting))
    floor = min(seconds(completed(copy_both, device)) for _ in range(50))
    group = f"weighting {tasks} x {subspaces}"
    record(benchmark, group, name, step, device, first=first, floor=floor, budget=0.1)
