"""A group of one rank takes every distributed path, so one GPU can check them under NCCL."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import metaopt
from metaopt.optim import STORM, VRReptile
from metaopt.weighting import MGDA, SIMOL, PCGrad, backward
from tests.distributed.problems import TOLERANCE, batch, learner_of, traffic
from tests.helpers import assert_equal, gradients_of, never_waiting, normalised_mlp


@pytest.fixture
def group(device, tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path}/store", world_size=1, rank=0)
    yield dist.group.WORLD
    dist.destroy_process_group()


def train_alike(device, shared, alone, step):
    """Steps 2 to 7 include a comparison of the replicas."""
    for seed in range(8):
        tasks = batch(seed, device=device)
        torch.manual_seed(seed)
        expected = step(*alone, tasks)
        torch.manual_seed(seed)
        is_warm_gpu = device.type == "cuda" and seed > 1
        with traffic() as log, never_waiting() if is_warm_gpu else nullcontext():
            found = step(*shared, tasks)
        assert "all_reduce" in dict(log)
        assert_equal(found, expected, TOLERANCE)
    assert_equal(shared[0].state_dict(), alone[0].state_dict(), TOLERANCE)


def by_closure(learner, optimizer, weighting, tasks):
    return optimizer.step(learner.closure(tasks, weighting))


def by_backward(learner, optimizer, weighting, tasks):
    learner.zero_grad()
    learner(tasks).mean().backward()
    return gradients_of(learner)


@pytest.mark.parametrize(
    ("name", "model", "make_weighting", "step"),
    [
        ("MAML", "plain", None, by_closure),
        ("MAML", "plain", None, by_backward),
        ("MAML", "normalised", None, by_closure),
        ("VFML", "plain", None, by_closure),
        ("MUSML", "plain", MGDA, by_closure),
        ("FOMAML", "plain", PCGrad, by_closure),
        ("FOMAML", "plain", SIMOL, by_closure),
    ],
)
def test_a_learner_s_step_never_waits_for_the_gpu(group, device, name, model, make_weighting, step):
    sides = []
    for choice in (group, "local"):
        torch.manual_seed(0)
        learner = learner_of(name, model, inner_batch_size=4, process_group=choice).to(device)
        weighting = make_weighting and make_weighting().to(device, torch.float64)
        sides.append((learner, STORM(learner.parameters(), lr=0.05), weighting))
    train_alike(device, *sides, step)
    results = [metaopt.evaluate(own[0], batch(9), F.cross_entropy, progress=False) for own in sides]
    assert_equal(*(result.per_task for result in results), TOLERANCE)


def by_task_loss(model, optimizer, tasks):
    return optimizer.step(metaopt.TaskLoss(model, F.cross_entropy), tasks)


def by_inner_closure(model, optimizer, tasks):
    def closure():
        loss = F.cross_entropy(model(tasks.support_x[0]), tasks.support_y[0])
        loss.backward()
        return loss

    return optimizer.step(closure)


def by_weighting(model, optimizer, tasks):
    model.zero_grad()
    losses = model(tasks.support_x[0]).square().mean(0)
    backward(losses, model.parameters(), MGDA(), process_group=optimizer.process_group)
    return gradients_of(model)


@pytest.mark.parametrize("step", [by_task_loss, by_inner_closure, by_weighting])
def test_other_steps_never_wait_for_the_gpu(group, device, step):
    model = normalised_mlp(device)
    pairs = (model, group), (copy.deepcopy(model), "local")
    sides = [(m, VRReptile(m.parameters(), 0.05, 0.1, 2, process_group=g)) for m, g in pairs]
    train_alike(device, *sides, step)


def test_gather_takes_rows_from_any_device(group, device):
    for rows in (torch.randn(3, 2), torch.arange(5, device=device) > 2):
        assert_equal(metaopt.distributed.gather(rows, group), rows)
