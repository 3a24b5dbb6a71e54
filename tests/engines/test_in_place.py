"""Models and losses that write to their arguments."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from tests.helpers import assert_equal, gradients_of, random_tasks, small_mlp


class Halving(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place

    def forward(self, x):
        return x.div_(2) if self.in_place else x / 2


@pytest.mark.parametrize("engine", ["auto", "low-rank", "batched", "loop"])
@pytest.mark.parametrize("kind", [metaopt.Reptile, metaopt.MAML])
def test_the_tasks_stay_as_they_were(kind, engine, device):
    body, tasks = small_mlp(device), random_tasks(device)
    original = tasks.map(torch.clone)

    def results(in_place):
        halve = Halving(in_place)
        model = nn.Sequential(halve, copy.deepcopy(body))
        learner = kind(model, lambda out, y: F.mse_loss(out, halve(y)), 0.1, engine=engine)
        loss = learner.closure(tasks)()
        return loss, gradients_of(model), learner.predict(tasks)

    expected = results(in_place=False)
    assert_equal(results(in_place=True), expected, 1e-12)
    for field in ("support_x", "support_y", "query_x", "query_y"):
        assert_equal(getattr(tasks, field), getattr(original, field))
