"""VRReptile's three forms on several ranks against one process."""

from functools import partial

import pytest
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import metaopt
from metaopt.distributed import RankError
from metaopt.optim import VRReptile
from tests.distributed.pool import on_ranks
from tests.distributed.problems import MODELS, TOLERANCE, assert_matches, batch, share, steps, twins
from tests.helpers import assert_equal, batch_closure, normalised_mlp, nothing_changes


def trainer(make_model, **options):
    model = make_model()
    return model, VRReptile(model.parameters(), lr=0.05, inner_lr=0.1, inner_steps=2, **options)


closure_of = partial(batch_closure, loss_fn=F.cross_entropy)


def by_task_loss(model, optimizer, tasks):
    return optimizer.step(metaopt.TaskLoss(model, F.cross_entropy), tasks)


def by_closure(model, optimizer, tasks):
    streams = [
        [(t.support_x[0], t.support_y[0]), (t.query_x[0], t.query_y[0])] for t in tasks or ()
    ]
    return optimizer.step(closure_of(model), streams)


def check_form(step, model, options):
    shared, alone = twins(lambda **group: trainer(MODELS[model], **options, **group))
    for whole, own in steps():
        assert_equal(step(*shared, own), step(*alone, whole), TOLERANCE)
        assert_matches(shared[0], alone[0])


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    ("step", "model", "options"),
    [
        (by_task_loss, "plain", {"inner_batch_size": 4}),
        (by_task_loss, "normalised", {}),
        (by_closure, "plain", {"gamma": 1.0}),
        (by_closure, "normalised", {}),
    ],
)
def test_each_form_matches_one_process(step, model, options, ranks):
    on_ranks(ranks, check_form, step, model, options)


def check_one_task_each():
    (model, optimizer), alone = twins(lambda **group: trainer(normalised_mlp, **group))
    for seed in range(3):
        tasks, closure = batch(seed, count=3), closure_of(model)
        own = tasks.support_x[dist.get_rank()], tasks.support_y[dist.get_rank()]
        loss = optimizer.step(lambda closure=closure, own=own: closure(own))
        assert_equal(loss, by_task_loss(*alone, tasks), TOLERANCE)
        assert_matches(model, alone[0])


def test_a_closure_is_one_task_of_a_batch_that_the_ranks_make_up():
    on_ranks(3, check_one_task_each)


def check_order_of_calls():
    def heads():
        return nn.ModuleList([normalised_mlp(), normalised_mlp()])

    shared, alone = twins(lambda **group: trainer(heads, **group))
    tasks = batch(0, count=4)
    rows = [
        [(x, y, head)] * 2
        for x, y, head in zip(tasks.support_x, tasks.support_y, (0, 1, 1, 0), strict=True)
    ]
    for (model, optimizer), own in (shared, rows[2 * dist.get_rank() :][:2]), (alone, rows):
        optimizer.step(lambda task, model=model: closure_of(model[task[2]])(task), own)
    assert_matches(shared[0], alone[0])


def test_buffers_are_matched_whatever_the_order_of_the_calls():
    on_ranks(2, check_order_of_calls)


def check_skipping(step):
    (model, optimizer), tasks = trainer(normalised_mlp), share(batch(0), (2, 4))
    step(model, optimizer, tasks)
    tasks.support_x[0] /= 1 - dist.get_rank()
    with nothing_changes(model, optimizer):
        step(model, optimizer, tasks)
    return optimizer.skipped_steps


@pytest.mark.parametrize("step", [by_task_loss, by_closure])
def test_a_non_finite_gradient_on_one_rank_skips_the_step_on_all(step):
    assert on_ranks(2, check_skipping, step) == [1, 1]


def check_refusals():
    model, optimizer = trainer(normalised_mlp)
    with nothing_changes(model, optimizer):
        for step in (by_task_loss, by_closure):
            with pytest.raises(TypeError, match=r"DistributedDataParallel .* the module inside it"):
                step(DistributedDataParallel(model), optimizer, batch(0))
            with pytest.raises(ValueError, match="no rank has any tasks"):
                step(model, optimizer, None)
        with pytest.raises(RankError, match="a TaskLoss or a learner knows them all"):
            by_closure(model, optimizer, share(batch(0), (6, 0)))
        rows = batch(0).support_x[0], batch(0).support_y[0]
        with pytest.raises((ValueError, RankError), match="task 0 gave 1 batches"):
            optimizer.step(closure_of(model), [[rows] * (2 - dist.get_rank())])


def test_what_cannot_be_right_is_refused_on_every_rank():
    on_ranks(2, check_refusals)
