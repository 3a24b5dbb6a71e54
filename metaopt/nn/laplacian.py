"""The proximal layer that smooths rows along a graph."""

import torch
from torch import Tensor, nn

from metaopt._checks import check_count
from metaopt.nn._checks import check_floating, check_lam, check_tensor
from metaopt.ops.laplacian import nearest_neighbors, smooth
from metaopt.ops.precision import working_dtype

Graph = Tensor | tuple[Tensor, Tensor]


def laplacian_prox(
    z: Tensor, adjacency: Graph | None = None, lam: float = 1.0, neighbors: int = 10
) -> Tensor:
    """The function behind `LaplacianProx`."""
    check_floating("z", z, min_dims=2)
    check_lam(lam)
    check_count("neighbors", neighbors)
    wide = z.to(working_dtype(z))
    if adjacency is None:
        edges, weights = _neighbor_graph(wide.detach(), neighbors)
    else:
        edges, weights = _given_graph(adjacency, wide)
    return smooth(wide, edges, weights, lam).to(z.dtype)


def _neighbor_graph(z: Tensor, neighbors: int) -> tuple[Tensor | None, Tensor]:
    rows = z.shape[-2]
    targets = nearest_neighbors(z, max(0, min(neighbors, rows - 1)))
    sources = torch.arange(rows, device=z.device).unsqueeze(-1).expand_as(targets)
    edges = torch.stack([sources.flatten(-2), targets.flatten(-2)], -2)
    return edges, torch.ones_like(edges[..., 0, :], dtype=z.dtype)


def _check_weights(name: str, weights: Tensor, z: Tensor) -> None:
    check_tensor(name, weights, z.device)
    if weights.is_complex():
        raise TypeError(f"{name} must be real, not {weights.dtype}")


def _given_graph(graph: Graph, z: Tensor) -> tuple[Tensor | None, Tensor]:
    """The graph as `smooth` takes it, with one copy for every problem in `z`."""
    leading, rows = z.shape[:-2], z.shape[-2]
    if isinstance(graph, Tensor):
        _check_weights("adjacency", graph, z)
        if graph.shape not in ((rows, rows), (*leading, rows, rows)):
            raise ValueError(
                f"adjacency must have shape [{rows}, {rows}], with z's leading dimensions or "
                f"none, not {list(graph.shape)}"
            )
        if graph.layout == torch.strided:
            return None, graph.to(z.dtype).expand(*leading, rows, rows)
        if graph.dim() > 2:
            raise ValueError("a sparse adjacency must be one matrix; pass (edges, weights) instead")
        coalesced = graph.to_sparse_coo().coalesce()
        graph = coalesced.indices(), coalesced.values()
    if not isinstance(graph, tuple | list) or len(graph) != 2:
        raise TypeError(
            f"adjacency must be a tensor or a pair (edges, weights), not {type(graph).__name__}"
        )
    edges, weights = graph
    check_tensor("edges", edges, z.device)
    _check_weights("weights", weights, z)
    if edges.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"edges must hold node indices, not {edges.dtype}")
    count = edges.shape[-1] if edges.dim() else 0
    if edges.shape not in ((2, count), (*leading, 2, count)):
        raise ValueError(f"edges must have shape [2, edges], not {list(edges.shape)}")
    if weights.shape not in ((count,), (*leading, count)):
        raise ValueError(f"{count} edges need as many weights, not {list(weights.shape)}")
    return edges.long().expand(*leading, 2, count), weights.to(z.dtype).expand(*leading, count)


class LaplacianProx(nn.Module):
    """Graph smoothing: `argmin_x (lam/2) |x - z|^2 + tr(x^T L x) / 2 = (I + L/lam)^-1 z`.

    The rows of `z`, of shape `[..., n, d]`, are the nodes. `L` is the Laplacian of
    `(W + W^T) / 2`, and `adjacency` gives the weights `W >= 0` as

    - a dense `[..., n, n]` tensor, or a sparse `[n, n]` one;
    - a pair of `edges`, `[..., 2, m]`, and `weights`, `[..., m]`;
    - or `None`: weight 1 from each row to its `neighbors` nearest, in eval mode too.

    Gradients of any order reach `z` and the weights.

    Example:
        >>> LaplacianProx(lam=2.0)(torch.tensor([[0.0], [4.0]]), torch.tensor([[0, 1], [1, 0]]))
        tensor([[1.],
                [3.]])

    Reference: Li, Ma and Zhang, "Meta-Learning of Structured Representation by Proximal Mapping".
    """

    def __init__(self, lam: float = 1.0, neighbors: int = 10) -> None:
        super().__init__()
        check_lam(lam)
        check_count("neighbors", neighbors)
        self.lam = lam
        self.neighbors = neighbors

    def forward(self, z: Tensor, adjacency: Graph | None = None) -> Tensor:
        return laplacian_prox(z, adjacency, self.lam, self.neighbors)

    def extra_repr(self) -> str:
        return f"lam={self.lam}, neighbors={self.neighbors}"
