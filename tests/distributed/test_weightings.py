"""Weightings on several ranks against the same weightings in one process."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from metaopt.distributed import RankError
from metaopt.optim import STORM
from metaopt.weighting import MGDA, SIMOL, CAGrad, PCGrad, backward
from tests.distributed.pool import on_ranks
from tests.distributed.problems import (
    SHARES,
    TASKS,
    TOLERANCE,
    assert_matches,
    assert_same_on_all_ranks,
    batch,
    learner_of,
    own_rows,
    share,
    steps,
    twins,
)
from tests.helpers import assert_equal, from_torchjd, small_mlp

WEIGHTINGS = {
    "MGDA": MGDA,
    "PCGrad": PCGrad,
    "CAGrad": CAGrad,
    "SIMOL": lambda: SIMOL(lr=0.05).double(),
    "SIMOL's table": lambda: SIMOL(table=TASKS, lr=0.05).double(),
    "TorchJD's": partial(from_torchjd, "RandomWeighting"),
    "a function": lambda: lambda gram: gram.sum(0).softmax(0),
}


def assert_same_weighting(shared, alone):
    if isinstance(shared, SIMOL):
        assert shared.steps > 0
        assert_equal(shared.state_dict(), alone.state_dict(), TOLERANCE)
        assert_same_on_all_ranks(shared.state_dict())


def check_closure(name):
    learners = twins(partial(learner_of, "MAML", "normalised"))
    weightings = twins(lambda process_group: WEIGHTINGS[name]())
    optimizers = [STORM(learner.parameters(), lr=0.05) for learner in learners]
    for step, (whole, own) in enumerate(steps()):
        losses = []
        for side, (tasks, seed) in enumerate([(own, dist.get_rank()), (whole, 0)]):
            torch.manual_seed(10 * step + seed)
            losses.append(optimizers[side].step(learners[side].closure(tasks, weightings[side])))
        assert_equal(*losses, TOLERANCE)
        assert_matches(*learners)
        assert_same_weighting(*weightings)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [(name, 2) for name in ("MGDA", "SIMOL", "TorchJD's")]
    + [(name, 3) for name in WEIGHTINGS if name != "TorchJD's"],
)
def test_a_weighted_closure_matches_one_process(name, ranks):
    if name == "TorchJD's":
        pytest.importorskip("torchjd")
    on_ranks(ranks, check_closure, name)


def check_random_network():
    torch.manual_seed(dist.get_rank())
    learner = learner_of("MAML")
    simol = SIMOL(nn.Sequential(nn.Linear(16, 8), nn.Dropout(), nn.Linear(8, 1)))
    for _, own in steps():
        learner.closure(own, simol)()
    assert_same_on_all_ranks(simol.state_dict())
    return simol.steps.item(), torch.rand(()).item()


def test_a_network_with_dropout_stays_the_same_on_all_ranks():
    first, second = on_ranks(2, check_random_network)
    assert first[0] == 4
    assert first[1] != second[1]


def check_lost_task():
    shared, alone = twins(partial(learner_of, "MUSML"))
    tasks = batch(0)
    tasks.support_x[0] = torch.nan
    shared.closure(share(tasks, (1, 0, 5)), MGDA())()
    alone.closure(tasks, MGDA())()
    assert_matches(shared, alone)
    assert shared.factor.grad.any()


def test_a_task_that_loses_every_subspace_does_not_stall_mgda():
    on_ranks(3, check_lost_task)


def check_skipping(name):
    learner, weighting = learner_of("MAML"), WEIGHTINGS[name]()
    optimizer, tasks = STORM(learner.parameters(), lr=0.05), share(batch(0), (2, 4))
    optimizer.step(learner.closure(tasks, weighting))
    state = nn.ModuleList([learner.model, *[weighting] * isinstance(weighting, nn.Module)])
    before = copy.deepcopy(state.state_dict())
    tasks.query_x[0] /= 1 - dist.get_rank()
    optimizer.step(learner.closure(tasks, weighting))
    assert_equal(state.state_dict(), before)
    return optimizer.skipped_steps


@pytest.mark.parametrize("name", ["MGDA", "SIMOL", "a function"])
def test_a_non_finite_gradient_on_one_rank_skips_the_step_on_all(name):
    assert on_ranks(2, check_skipping, name) == [1, 1]


class MultiTask(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = small_mlp()
        self.heads = nn.ModuleList(nn.Linear(2, 1).double() for _ in range(TASKS))

    def forward(self, x, tasks):
        """The last task is one that this batch lacks."""
        features = self.body(x)
        losses = [(head(features) - 1).square().mean() for head in self.heads[:-1]]
        return [*losses, x.new_zeros(())][tasks]


def check_backward(name, split):
    models = MultiTask(), MultiTask()
    models[0].load_state_dict(models[1].state_dict())
    weightings = twins(lambda process_group: WEIGHTINGS[name]())
    # DDP must neither be needed nor get in the way.
    shared = DistributedDataParallel(models[0]) if split == "data" else models[0]
    for step, counts in enumerate(SHARES[3]):
        x = batch(step).support_x[0]
        own = (
            (x.chunk(3)[dist.get_rank()], slice(None)) if split == "data" else (x, own_rows(counts))
        )
        sides = (shared(*own), dist.get_rank(), None), (models[1](x, slice(None)), 0, "local")
        weights = []
        for model, weighting, (losses, seed, group) in zip(models, weightings, sides, strict=True):
            torch.manual_seed(10 * step + seed)
            options = {"heads": model.heads.parameters(), "split": split, "process_group": group}
            weights.append(backward(losses, model.body.parameters(), weighting, **options))
        assert_equal(*weights, TOLERANCE)
        assert_matches(*models)
        assert_same_weighting(*weightings)


@pytest.mark.parametrize("split", ["tasks", "data"])
@pytest.mark.parametrize("name", ["MGDA", "PCGrad", "SIMOL's table", "a function"])
def test_backward_matches_one_process(name, split):
    on_ranks(3, check_backward, name, split)


def check_backward_under_storm():
    models = small_mlp(), small_mlp()
    models[0].load_state_dict(models[1].state_dict())
    optimizers = [STORM(model.parameters(), lr=0.05) for model in models]
    for seed in range(3):
        x = batch(seed).support_x[0]
        sides = (x.chunk(2)[dist.get_rank()], None), (x, "local")
        for model, optimizer, (rows, group) in zip(models, optimizers, sides, strict=True):
            optimizer.zero_grad()
            for point in (optimizer.previous, nullcontext):
                with point():
                    losses = (model(rows) - 1).square().mean(0)
                    backward(losses, model.parameters(), MGDA(), split="data", process_group=group)
            optimizer.step()
        assert_matches(*models)


def test_backward_serves_both_of_storm_s_points():
    on_ranks(2, check_backward_under_storm)


def check_backward_refusals():
    model, x, rank = MultiTask(), batch(0).support_x[0], dist.get_rank()
    params, losses = list(model.parameters()), model(x, slice(2))
    with pytest.raises(ValueError, match='split="data" if each has the same tasks'):
        backward(losses, params, MGDA())
    with pytest.raises(ValueError, match=r"depend on 4 tensors .* heads="):
        backward(losses, model.body.parameters(), MGDA(), split="data")
    with pytest.raises(RankError, match=r"needs the same tasks everywhere, not \[2, 1\]"):
        backward(losses[rank:], params, MGDA(), split="data")
    learner = learner_of("MAML")
    with pytest.raises(ValueError, match=r"learner\.closure\(tasks, weighting\)"):
        backward(learner(batch(rank)), learner.parameters(), MGDA(), split="tasks")
    weight = torch.full((2,), float(rank), requires_grad=True)
    with pytest.raises(RankError, match="parameter 0 differs between ranks 0 and 1"):
        backward(weight.square(), weight, MGDA(), process_group=dist.group.WORLD)
    assert all(param.grad is None for param in (weight, *params))


def test_backward_refuses_what_would_let_the_ranks_diverge():
    on_ranks(2, check_backward_refusals)
