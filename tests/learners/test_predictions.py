"""Predictions from models that are called, or that answer, in unusual ways."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from tests.helpers import GENERAL_ENGINES, assert_equal, normalised_mlp, random_tasks, small_mlp


class Gaussian(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.mean, self.wrap = small_mlp(), wrap

    def forward(self, x):
        return self.wrap(torch.distributions.Normal(self.mean(x), 1.0, validate_args=False))


@pytest.mark.parametrize("engine", ["auto", "loop"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_every_task_has_its_own_output_object(is_nested, engine):
    def loss_fn(output, y):
        return -(output["belief"] if is_nested else output).log_prob(y).mean()

    model = Gaussian(lambda own: {"belief": own, "mean": own.mean} if is_nested else own)
    learner, tasks = metaopt.MAML(model, loss_fn, engine=engine), random_tasks()
    scores = metaopt.evaluate(learner, tasks, loss_fn, progress=False)
    assert_equal(scores.per_task, learner(tasks).detach(), 1e-12)


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = normalised_mlp()

    def forward(self, x):
        return self.encoder(x) * self.encoder(2 * x + 3)


@pytest.mark.parametrize("engine", GENERAL_ENGINES)
def test_each_call_of_a_batch_norm_has_its_own_support_statistics(engine):
    learner, tasks = metaopt.MAML(Siamese(), F.mse_loss, engine=engine), random_tasks()
    own_rows = metaopt.Tasks(*[tasks.support_x, tasks.support_y] * 2)
    assert_equal(learner.predict(own_rows), learner.eval().predict(own_rows), 1e-10)


def test_predicting_does_not_change_which_norms_count_as_frozen():
    learner, tasks = metaopt.MAML(normalised_mlp(), F.mse_loss), random_tasks()
    learner.closure(tasks)()
    learner.model.eval()
    before = metaopt.evaluate(learner, tasks, F.mse_loss, progress=False).per_task
    learner.predict(tasks)
    assert_equal(metaopt.evaluate(learner, tasks, F.mse_loss, progress=False).per_task, before)


def test_what_would_get_no_gradient_is_refused():
    tasks = random_tasks()
    with pytest.raises(ValueError, match="MetaSGD learns rates"):
        metaopt.MAML(small_mlp(), F.mse_loss, nn.Parameter(torch.tensor(0.1)))
    with pytest.raises(ValueError, match="complex"):
        metaopt.MAML(nn.Linear(3, 2, dtype=torch.complex128), F.mse_loss)(tasks)
    tasks.support_y.requires_grad_()
    with pytest.raises(ValueError, match="targets require gradients"):
        metaopt.MAML(small_mlp(), F.mse_loss)(tasks)


def test_adapt_refuses_a_copy_that_would_read_the_original():
    model, tasks = small_mlp(), random_tasks()
    model.forward = torch.autocast("cpu", enabled=False)(model.forward)
    with pytest.raises(ValueError, match="reading the original's weights"):
        metaopt.MAML(model, F.mse_loss).adapt(tasks.support_x[0], tasks.support_y[0])
