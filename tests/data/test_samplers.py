from functools import partial
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

from metaopt.data import Episodes, Sinusoids, TwoLines, split_classes
from tests.helpers import assert_equal

LABELS = torch.arange(120) % 12 * 3
ROWS = torch.arange(120.0)[:, None]
episodes = partial(Episodes, ways=3, shots=2, queries=4, tasks_per_batch=5, batches=7)


@pytest.fixture(params=[partial(episodes, ROWS, LABELS), partial(Sinusoids, 3, 3, 5, 7)])
def make(request):
    return request.param


def stream(batches):
    return [tasks.support_x for tasks in batches]


def test_a_task_has_distinct_rows_of_distinct_classes():
    seen = set()
    for task in (task for tasks in episodes(ROWS, LABELS) for task in tasks):
        rows = torch.cat([task.support_x, task.query_x], 1).flatten().long()
        y = torch.cat([task.support_y, task.query_y], 1).flatten()
        assert len(rows.unique()) == 18
        assert task.support_y[0].bincount().tolist() == [2, 2, 2]
        pairs = set(zip(y.tolist(), LABELS[rows].tolist(), strict=True))
        assert len(pairs) == len({label for _, label in pairs}) == 3
        seen |= pairs
    assert len(seen) > 30


def test_a_data_set_with_string_labels_gives_the_same_tasks():
    dataset = TensorDataset(ROWS, LABELS)
    dataset.targets = [f"{label:02}" for label in LABELS.tolist()]
    assert_equal(stream(episodes(dataset)), stream(episodes(ROWS, LABELS)))


def test_split_classes_are_disjoint_and_respected():
    parts = split_classes(LABELS, [0.5, 0.25, 0.25])
    assert sorted(label for part in parts for label in part) == LABELS.unique().tolist()
    assert [len(part) for part in split_classes(LABELS, [5, 7])] == [5, 7]
    drawn = LABELS[torch.cat(stream(episodes(ROWS, LABELS, classes=parts[0]))).long()]
    assert drawn.unique().tolist() == parts[0].tolist()


def test_two_line_tasks_follow_their_weights():
    tasks = next(iter(TwoLines(tasks_per_batch=4000)))
    w1, w2 = tasks.features.T
    for x, y in ((tasks.support_x, tasks.support_y), (tasks.query_x, tasks.query_y)):
        noise = y - (0.1 * w1.view(-1, 1, 1) * x).exp() - w2.view(-1, 1, 1) * x.sin().abs()
        assert noise.std() == pytest.approx(0.05, rel=0.03)
    is_rising = w1 > 0.5
    assert is_rising.float().mean() == pytest.approx(0.5, abs=0.03)
    assert_equal(tasks.features[is_rising].mean(0), torch.tensor([3.0, 3.0]), 0.03)
    assert_equal(tasks.features[~is_rising].mean(0), torch.tensor([-1.0, 1.0]), 0.03)
    offsets = torch.where(is_rising, w1 - w2, w1 + w2) / 2**0.5
    assert offsets.std() == pytest.approx(0.1, rel=0.05)


def test_sinusoids_are_sinusoids():
    tasks = next(iter(Sinusoids(tasks_per_batch=500))).to(torch.float64)
    basis = [torch.cat([x.sin(), x.cos()], 2) for x in (tasks.support_x, tasks.query_x)]
    fit = torch.linalg.lstsq(basis[0], tasks.support_y).solution
    assert_equal(basis[1] @ fit, tasks.query_y, 1e-4)
    amplitude = fit.norm(dim=1)
    assert 0.1 <= amplitude.min() < 0.2
    assert 4.9 < amplitude.max() <= 5
    assert (fit[:, 1] > -1e-5).all()


def test_the_seed_and_epoch_select_the_stream(make):
    sampler = make()
    first = torch.stack(stream(sampler))
    assert len(sampler) == len(first) == 7
    assert_equal(torch.stack(stream(sampler)), first)
    sampler.set_epoch(1)
    for other in (sampler, make(seed=1)):
        assert not torch.equal(torch.stack(stream(other)), first)


def test_resuming_continues_the_stream(make):
    sampler, resumed = make(seed=3), make()
    sampler.set_epoch(2)
    start = stream(islice(sampler, 3))
    resumed.load_state_dict(sampler.state_dict())
    resumed.set_epoch(2)
    assert_equal(start + stream(resumed), stream(sampler))
    assert len(stream(resumed)) == 7


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning", "ignore:This DataLoader")
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_share_the_stream(make, persistent):
    sampler = make()
    expected = stream(sampler)
    sampler.seek(1)
    loader = DataLoader(sampler, batch_size=None, num_workers=2, persistent_workers=persistent)
    assert_equal(stream(loader), expected[1:])
    assert_equal(stream(loader), expected)
    for each in (sampler, other := make()):
        each.set_epoch(1)
    assert_equal(stream(loader), stream(other))
    with pytest.raises(RuntimeError, match=r"seek\(batch\)"):
        sampler.state_dict()


def test_ranks_share_each_batch(make, monkeypatch):
    sampler = make()
    whole, shares = stream(sampler), []
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 3)
    for rank in range(3):
        monkeypatch.setattr(dist, "get_rank", lambda rank=rank: rank)
        shares.append(stream(sampler))
    assert_equal([torch.cat(batch) for batch in zip(*shares, strict=True)], whole)


@pytest.mark.parametrize(
    ("make_bad", "message"),
    [
        (lambda: episodes(ROWS, LABELS, ways=13), "only 12 classes"),
        (lambda: episodes(ROWS, LABELS, shots=7), "class 0 has 10 examples"),
        (lambda: episodes(ROWS, LABELS, shots=0), "shots"),
        (lambda: episodes(ROWS, LABELS[1:]), "120 examples"),
        (lambda: episodes(ROWS), "labels are needed"),
        (lambda: episodes(ROWS, LABELS, classes=[0, 1]), "no example has"),
        (lambda: split_classes(LABELS, [0.5, 0.4]), "do not divide"),
        (lambda: split_classes(LABELS, [0.99, 0.01]), "non-empty"),
    ],
)
def test_bad_arguments_name_their_cause(make_bad, message):
    with pytest.raises(ValueError, match=message):
        make_bad()
