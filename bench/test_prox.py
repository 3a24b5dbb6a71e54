"""The graph layer and the general layer, forward and backward."""

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import cg

from metaopt.nn import LaplacianProx, Prox

NODES, DEGREE, COLUMNS = 50_000, 10, 16


@pytest.mark.parametrize("method", ["metaopt", "scipy"])
def test_sparse_graph(benchmark, method):
    torch.manual_seed(0)
    edges, weights = torch.randint(NODES, (2, NODES * DEGREE)), torch.rand(NODES * DEGREE)
    z, upstream = torch.randn(NODES, COLUMNS, requires_grad=True), torch.randn(NODES, COLUMNS)

    def ours():
        x = LaplacianProx()(z, (edges, weights))
        return x.detach().numpy(), torch.autograd.grad(x, z, upstream)[0].numpy()

    def peer():
        w = scipy.sparse.csr_array((weights.numpy(), edges.numpy()), (NODES, NODES))
        system = (scipy.sparse.identity(NODES, np.float32) + laplacian((w + w.T) / 2)).tocsr()
        jacobi = scipy.sparse.diags_array(1 / system.diagonal())
        return [
            np.stack([cg(system, column, rtol=1e-7, M=jacobi)[0] for column in rhs.numpy().T], 1)
            for rhs in (z.detach(), upstream)
        ]

    benchmark.group = "LaplacianProx, 50,000 nodes, 500,000 edges"
    result = benchmark(ours if method == "metaopt" else peer)
    assert np.allclose(result, peer() if method == "metaopt" else ours(), atol=1e-5)


@pytest.mark.parametrize("rows", [256, NODES])
def test_nearest_neighbor_graph(benchmark, rows):
    z = torch.randn(rows, COLUMNS, requires_grad=True)
    benchmark.group = "LaplacianProx, 10 nearest neighbours"
    benchmark.pedantic(
        lambda: torch.autograd.grad(LaplacianProx()(z), z, z), rounds=1 if rows == NODES else 50
    )


def test_general_regularizer(benchmark):
    z = torch.randn(256, 64, requires_grad=True)
    layer = Prox(lambda x: torch.logsumexp(x, 1).sum(), project=torch.relu)
    benchmark.group = "Prox, 256 x 64"
    benchmark(lambda: torch.autograd.grad(layer(z), z, z))
