"""The canonical correlation of two views, as a differentiable score."""

from functools import partial

import torch
from torch import Tensor

from metaopt._checks import check_non_negative
from metaopt.nn._by_hand import by_hand
from metaopt.nn._checks import check_views
from metaopt.ops.cca_objective import whiten
from metaopt.ops.precision import working_dtype
from metaopt.ops.transforms import is_transformed


def canonical_correlation(
    x: Tensor, y: Tensor, rank: int | None = None, ridge: float = 1e-4
) -> Tensor:
    """The sum of the `rank` largest canonical correlations, whose negative is deep CCA's loss.

    These are the singular values of `(Cxx + ridge I)^(-1/2) Cxy (Cyy + ridge I)^(-1/2)`, for
    centred covariances divided by `n - 1`. `x` and `y` have shape `[..., n, d]` and the
    result `[...]`, in float32 at least. Ties among the top correlations do the gradient no harm,
    but any tie, such as two constant columns make, can turn a second derivative into NaN.

    Example:
        >>> x = torch.tensor([[1.0], [2.0], [4.0]])
        >>> canonical_correlation(x, -2 * x)
        tensor(1.0000)

    Reference: Andrew, Arora, Bilmes and Livescu, "Deep Canonical Correlation Analysis", 2013.
    """
    rank = check_views(x, y, rank)
    if x.shape[-2] < 2:
        raise ValueError(f"a correlation needs at least 2 rows, not {x.shape[-2]}")
    check_non_negative("ridge", ridge)
    a, b = (view - view.mean(-2, keepdim=True) for view in (x.double(), y.double()))
    total = by_hand(partial(_correlation, rank, ridge), _pull_back, a, b)
    return total.to(working_dtype(x, y))


def _correlation(rank: int, ridge: float, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    degrees = a.shape[-2] - 1
    xx, yy, xy = a.mT @ a / degrees, b.mT @ b / degrees, a.mT @ b / degrees
    try:
        whitened, left, right = whiten(xx, yy, xy, ridge)
    except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
        raise ValueError(
            f"x or y contains NaN or infinity, or its covariance is singular at ridge={ridge}"
        ) from error
    if is_transformed() or not (a.requires_grad or b.requires_grad):
        return (torch.linalg.svdvals(whitened)[..., :rank].sum(-1),)
    u, sigma, vt = torch.linalg.svd(whitened, full_matrices=False)
    u, sigma, v = u[..., :rank], sigma[..., :rank], vt.mT[..., :rank]
    return sigma.sum(-1), a, b, left, right, u, sigma, v


def _pull_back(grad: Tensor, *kept: Tensor) -> tuple[Tensor, Tensor]:
    """With canonical directions `U`, `V`, the gradient in `a` is `(b V - a U S) U^T / (n - 1)`."""
    a, b, left, right, u, sigma, v = kept
    u = torch.linalg.solve_triangular(left.mT, u, upper=True)
    v = torch.linalg.solve_triangular(right.mT, v, upper=True)
    sigma, weight = sigma.unsqueeze(-2), grad[..., None, None] / (a.shape[-2] - 1)
    au, bv = a @ u, b @ v
    return (
        torch.addcmul(bv, au, sigma, value=-1) @ (weight * u.mT),
        torch.addcmul(au, bv, sigma, value=-1) @ (weight * v.mT),
    )
