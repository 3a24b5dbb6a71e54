"""SIMOL's update, its state, and the summary that it reads."""

import copy
import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from metaopt import Tasks
from metaopt.weighting import SIMOL, SUMMARY_WIDTH, backward, summarize
from tests.helpers import assert_equal, assert_same_model, nothing_changes, random_tasks, small_mlp
from tests.weighting import oracles


def teach(simol, tasks, gradients):
    proposal = simol.propose(tasks)
    proposal.learn(gradients @ (proposal.weights @ gradients))


def test_the_update_is_adam_on_the_objective(device):
    network = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1))
    network[0].bias.requires_grad_(False)
    twin = copy.deepcopy(network.to(device, torch.float64))
    simol, adam = SIMOL(network, lr=0.02, penalty=3.0), torch.optim.Adam(twin.parameters(), 0.02)
    learner, sizes = metaopt.Reptile(small_mlp(device), F.mse_loss), []
    for _ in range(4):
        tasks = random_tasks(device)
        tasks.features = torch.randn(4, 3, dtype=torch.float64, device=device)
        params = list(learner.parameters())
        rows = [torch.autograd.grad(loss, params, retain_graph=True) for loss in learner(tasks)]
        gradients = torch.stack([torch.cat([g.flatten() for g in row]) for row in rows])
        r = F.softplus(twin(tasks.features) + math.log(math.e - 1))
        mean = (r * gradients).mean(0)
        sizes.append((gradients @ mean).abs().mean().item())
        adam.zero_grad()
        (mean @ mean / (2 * sum(sizes) / len(sizes)) + 3.0 * (r.mean() - 1) ** 2 / 2).backward()
        adam.step()
        learner.closure(tasks, simol)()
        assert_same_model(network, twin)
    assert all(param.grad is None for param in network.parameters())


@pytest.mark.parametrize("seed", range(2))
def test_a_table_on_a_full_batch_converges_to_mgda(seed):
    torch.manual_seed(seed)
    gradients, ids = torch.randn(6, 5, dtype=torch.float64) + 0.7, torch.arange(6)
    expected = torch.from_numpy(oracles.nearest_in_hull(gradients.numpy()))
    assert 1 < expected.count_nonzero() < 6
    simol = SIMOL(table=6, lr=0.3).double()
    for _ in range(1000):
        teach(simol, ids, gradients)
    product = simol.penalty * simol.scale
    shrinkage = product / (product + (expected @ gradients).square().sum())
    assert_equal(simol(ids) / 6, shrinkage * expected, 2e-3)


def train(simol, scale=1.0, steps=150):
    """The weights of the last batch. The inner rate and Adam undo the scale for the model."""
    torch.manual_seed(0)
    model = metaopt.models.mlp([1, 20, 1])
    learner = metaopt.MAML(model, lambda out, y: scale * F.mse_loss(out, y), 0.01 / scale, 1)
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-8 * scale)
    for tasks in metaopt.data.Sinusoids(5, 5, 32, steps):
        optimizer.step(learner.closure(tasks, simol))
    return simol(tasks)


def test_defaults_do_not_depend_on_the_scale_of_the_loss():
    start = SIMOL()
    r, *scaled = (train(copy.deepcopy(start), scale) for scale in (1, 1e-3, 1e3))
    assert_equal(scaled, [r, r], 1e-3)
    assert 0.8 < r.mean() < 1.1
    assert r.min() > 0.3
    assert r.std() > 0.05


def test_r_starts_at_one(device):
    tasks = random_tasks(device)
    tasks.ids = torch.tensor([3, 0, 9, 3], device=device)
    for simol in (SIMOL(), SIMOL(table=10)):
        assert_equal(simol(tasks), torch.ones(4, device=device), 1e-6)


@pytest.mark.parametrize("options", [{}, {"table": 4}])
def test_resuming_is_exact(options, device):
    batches = [random_tasks(device, torch.float32) for _ in range(6)]
    learner = metaopt.Reptile(small_mlp(device, torch.float32), F.mse_loss)

    def run(simol, part):
        for tasks in part:
            tasks.ids = torch.arange(4, device=device)
            learner.closure(tasks, simol)()
        return simol

    simol, file = run(SIMOL(**options), batches[:3]), io.BytesIO()
    torch.save(simol.state_dict(), file)
    loaded, copied = SIMOL(**options), copy.deepcopy(simol)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (run(loaded, batches[3:]), run(copied, batches[3:])):
        assert other.steps == 6
    run(simol, batches[3:])
    assert_same_model(loaded, simol, 0)
    assert_same_model(copied, simol, 0)


def test_looking_and_eval_mode_change_nothing():
    simol, tasks, gradients = SIMOL(), random_tasks(), torch.randn(4, 3)
    teach(simol, tasks, gradients)
    with nothing_changes(simol):
        r = simol(tasks)
        with torch.inference_mode():
            assert_equal(simol(tasks.map(torch.clone)), r)
        teach(simol.eval(), tasks, gradients)


def test_zero_gradients_and_a_cast_to_half_do_no_harm():
    simol, tasks = SIMOL().bfloat16(), random_tasks(count=1, rows=1)
    for gradients in (torch.zeros(1, 3), torch.ones(1, 3)):
        teach(simol, tasks, gradients)
    assert simol.steps == 2
    assert 0.9 < simol(tasks) < 1


def test_a_network_reads_the_summary_unless_there_are_features():
    tasks, network = random_tasks(), nn.Linear(SUMMARY_WIDTH, 1)
    expected = F.softplus(network(summarize(tasks)).flatten() + math.log(math.e - 1))
    assert_equal(SIMOL(network)(tasks), expected.detach(), 1e-6)


def test_bad_arguments_are_named():
    w, ids = torch.ones(2, requires_grad=True), torch.tensor([0, 2])
    cases = [
        (lambda: SIMOL(nn.Linear(1, 1), table=3), "not both"),
        (lambda: SIMOL(torch.sum), "nn.Module"),
        (lambda: SIMOL(nn.Tanh()), "no parameters"),
        (lambda: SIMOL(nn.LazyLinear(1)), "lazy"),
        (lambda: SIMOL(table=0), "table must"),
        (lambda: SIMOL(lr=-1), "lr must"),
        (lambda: SIMOL(penalty=0), "penalty must"),
        (lambda: SIMOL(table=2)(ids), "has the id 2"),
        (lambda: SIMOL(table=2)(-ids), "has the id -2"),
        (lambda: SIMOL(table=2)(random_tasks()), "ids="),
        (lambda: SIMOL(nn.Linear(SUMMARY_WIDTH, 2))(random_tasks()), "one score for each of 4"),
        (lambda: SIMOL()(torch.eye(3)), "a network of your own"),
        (lambda: backward(2 * w, w, SIMOL(), tasks=random_tasks()), "2 losses, but 4 tasks"),
    ]
    for call, message in cases:
        with pytest.raises((ValueError, TypeError, IndexError), match=message):
            call()


class TestSummary:
    def test_ignores_the_order_of_rows_and_the_numbering_of_classes(self, device):
        x, y = torch.randn(3, 12, 2, 9, 9, device=device), torch.randint(4, (3, 12), device=device)
        rows, numbers = torch.randperm(12), torch.tensor([2, 0, 3, 1], device=device)
        shuffled = Tasks(x[:, rows], numbers[y[:, rows]], x, y)
        assert_equal(summarize(shuffled), summarize(Tasks(x, y, x, y)), 1e-5)

    def test_gives_the_moments_and_the_correlation(self):
        x, y = torch.randn(2, 1, 9, 1)
        expected = [torch.tensor(9).log()]
        for values in (x, y):
            expected += [values.mean(), values.square().mean().sqrt(), values.std(correction=0)]
        expected.append(torch.corrcoef(torch.cat([x, y])[..., 0])[0, 1].abs())
        assert_equal(summarize(Tasks(x, y))[0], F.pad(torch.stack(expected), (0, 8)), 1e-5)

    def test_tells_separate_classes_from_mixed_ones(self):
        y = torch.arange(20).repeat(2, 1) % 2
        x = torch.randn(2, 20, 5) + y[..., None] * torch.tensor([0, 5])[:, None, None]
        mixed, separate = summarize(Tasks(x, y))[:, 7]
        assert separate > 2 * mixed

    def test_of_a_task_does_not_depend_on_its_batch(self):
        items = [(torch.randn(rows, 3), torch.randn(rows)) for rows in (2, 5, 2)]
        alone = torch.cat([summarize(Tasks.from_list([item])) for item in items])
        assert_equal(summarize(Tasks.from_list(items)), alone, 1e-6)

    def test_takes_any_task(self):
        tokens, x = torch.randint(900, (2, 3, 7)), torch.randn(2, 3, 4)
        for tasks in (
            Tasks({"input_ids": tokens, "mask": tokens > 0}, tokens),
            Tasks((x.bfloat16(), x), None),
            Tasks(x[..., 0], torch.full((2, 3), -100)),
            Tasks(x.where(x > 0, torch.nan), {"weight": torch.ones(2), "y": x > 0}),
        ):
            assert summarize(tasks).isfinite().all()


@pytest.mark.parametrize("spike_at", [0, 20])
def test_one_spike_does_not_stop_the_learning(spike_at):
    simol, gradients = SIMOL(table=2), torch.tensor([[3.0], [1.0]])
    for step in range(500):
        teach(simol, torch.arange(2), gradients * (1e5 if step == spike_at else 1))
    assert simol(torch.arange(2))[0] < 0.5
