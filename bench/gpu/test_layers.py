"""The CCA layer and the subspace weighting, each with its backward pass."""

from functools import partial

import pytest
import torch

from bench import cca_lean, test_cca, test_musml
from bench.gpu import cca_batched
from bench.gpu.contest import DEVICE, MARKS, Target, captured, record, warmed
from metaopt.ops import cca_rows

pytestmark = MARKS

CCA_SHAPES = [*test_cca.SHAPES, (256, *test_cca.SHAPES[0])]
WEIGHTING_SHAPES = [(32, 4), (4096, 16)]
CCA_GROUP, WEIGHTING_GROUP = "CCA layer {}", "100 subspace weightings {}, in a graph"
GENERAL, LEAN = "torch.linalg", "torch.linalg, lean"
TARGETS = {
    **{
        CCA_GROUP.format(shape): Target(
            10 if shape == (100, 20, 20) else 2, (LEAN if shape[-1] == shape[-2] else GENERAL,)
        )
        for shape in CCA_SHAPES
    },
    **{WEIGHTING_GROUP.format(shape): Target(2, ("eager",)) for shape in WEIGHTING_SHAPES},
}


@pytest.mark.parametrize("name", ["metaopt", GENERAL, LEAN])
@pytest.mark.parametrize("shape", CCA_SHAPES, ids=str)
def test_cca_layer(benchmark, monkeypatch, shape, name):
    *problems, rows, width, rank = shape
    if (name == LEAN and rank < width) or (name == GENERAL and problems):
        pytest.skip("the lean form needs full rank, and the general one has no batches")
    tensors = test_cca.problem("standard", rows, width, DEVICE)
    if problems:
        each = (
            test_cca.problem("standard", rows, width, DEVICE, seed) for seed in range(*problems)
        )
        tensors = list(map(torch.stack, zip(*each, strict=True)))
    exact = test_cca.layer_step(*(tensor.double() for tensor in tensors), rank)()

    step = test_cca.layer_step(*tensors, rank)
    if name == GENERAL:
        monkeypatch.setitem(cca_rows.KERNEL_WIDTH, DEVICE.type, 0)
    elif name == LEAN:
        step = partial(
            (cca_batched if problems else cca_lean).forward_and_backward, *tensors, test_cca.LAM
        )
    first = warmed(step, 2)
    for found, expected in zip(step(), exact, strict=True):
        found, expected = torch.cat(found, -1), torch.cat(expected, -1)
        assert (found - expected).norm() < 1e-3 * expected.norm()
    record(benchmark, CCA_GROUP.format(shape), name, step, first=first)


@pytest.mark.parametrize("name", test_musml.WEIGHTINGS)
@pytest.mark.parametrize("shape", WEIGHTING_SHAPES, ids=str)
def test_subspace_weighting(benchmark, shape, name):
    """Many to a graph, because one takes less time than a replay does."""
    upstream, *losses = torch.rand(shape[0], device=DEVICE), *torch.rand(2, *shape, device=DEVICE)

    def step(weighting=test_musml.WEIGHTINGS[name]):
        leaves = [own.detach().requires_grad_() for own in losses]
        return torch.autograd.grad(weighting(*leaves, test_musml.TEMPERATURE), leaves, upstream)

    first = warmed(step)
    torch.testing.assert_close(step(), step(test_musml.plain_weighting))
    replay = captured(lambda: [step() for _ in range(100)])
    record(benchmark, WEIGHTING_GROUP.format(shape), name, replay, first=first)
