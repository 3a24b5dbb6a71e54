import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from metaopt.ops.minibatch import draw_minibatches


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 2**63 - 1))
def test_an_epoch_takes_each_row_at_most_once(rows, batch_rows, seed):
    batch_rows = min(rows, batch_rows)
    per_epoch = rows // batch_rows
    picks = draw_minibatches(torch.arange(2), 2 * per_epoch, rows, batch_rows, seed, 0)
    for epoch in picks.view(4, -1).tolist():
        assert len(set(epoch)) == len(epoch)
        assert set(epoch) <= set(range(rows))


@pytest.mark.parametrize("rows", [3, 10, 16, 17, 50])
def test_pairs_of_rows_are_close_to_uniform(rows):
    first, second = draw_minibatches(torch.arange(100_000), 1, rows, 2, 0, 0)[:, 0].T
    assert scipy.stats.chisquare(first.bincount()).pvalue > 1e-3
    gaps = ((second - first) % rows).bincount()[1:].double()
    assert (gaps / gaps.mean() - 1).abs().max() < 0.1


def test_the_draw_depends_on_the_seed_step_and_position_alone():
    def draw(positions=(4,), seed=0, step=0):
        return draw_minibatches(torch.tensor(positions), 3, 40, 5, seed, step)[-1].tolist()

    assert draw() == draw(positions=(9, 2, 4))
    assert draw() not in (draw(positions=(5,)), draw(seed=1), draw(step=1))
