"""Scripted models give what their eager twins do."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from tests.helpers import (
    assert_equal,
    batch_closure,
    closure_for,
    gradients_of,
    normalised_mlp,
    random_batch,
    random_tasks,
    small_mlp,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def twins(model, is_whole):
    scripted = copy.deepcopy(model)
    if is_whole:
        return model, torch.jit.script(scripted)
    return model, nn.Sequential(*map(torch.jit.script, scripted[:-1]), scripted[-1])


LEARNERS = {"MAML": metaopt.MAML, "MUSML": metaopt.MUSML, "ANIL": partial(metaopt.ANIL, head="2")}


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("name", LEARNERS)
def test_training_and_adapting(name, is_whole):
    tasks, results = random_tasks(), []
    for model in twins(small_mlp(), is_whole):
        torch.manual_seed(0)
        learner = LEARNERS[name](model, F.mse_loss, inner_lr=0.1)
        loss = learner.closure(tasks)()
        fitted = learner.adapt(tasks.support_x[0], tasks.support_y[0])
        assert all(param.is_leaf and param.requires_grad for param in fitted.parameters())
        assert_equal(fitted(tasks.query_x[0]), learner.predict(tasks)[0], 1e-12)
        results.append((loss, gradients_of(learner), fitted.state_dict()))
    assert_equal(*results, 1e-12)


@pytest.mark.parametrize("trainer", ["STORM", "VRReptile", "MAML"])
def test_buffers_advance_once_a_step(trainer):
    batch, tasks, states = random_batch(), random_tasks(), []
    for model in twins(normalised_mlp(), is_whole=False):
        storm = metaopt.optim.STORM(model.parameters(), 0.1)
        reptile = metaopt.optim.VRReptile(model.parameters(), 0.1, 0.1, 2)
        step = {
            "STORM": partial(storm.step, closure_for(model, storm, *batch)),
            "VRReptile": partial(reptile.step, batch_closure(model), [[batch] * 2]),
            "MAML": partial(storm.step, metaopt.MAML(model, F.mse_loss).closure(tasks)),
        }[trainer]
        for _ in range(3):
            step()
        states.append(model.state_dict())
    assert_equal(*states, 1e-10)


def decode(h, weight):
    return h @ weight


def test_a_weight_that_a_scripted_function_reads_is_not_factored():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.encoder = nn.Linear(3, 4), nn.Linear(4, 5)

        def forward(self, x):
            return scripted(self.encoder(self.first(x)).tanh(), self.encoder.weight)[:, :2]

    scripted, model, tasks = torch.jit.script(decode), Tied().double(), random_tasks()

    def meta_gradient(engine):
        metaopt.Reptile(model, F.mse_loss, 0.1, 2, engine=engine).closure(tasks)()
        return gradients_of(model)

    assert_equal(meta_gradient("low-rank"), meta_gradient("loop"), 1e-12)
