"""The canonical correlation of two views, as a differentiable score."""

import torch
from torch import Tensor

from metaopt._checks import check_non_negative
from metaopt.nn._checks import check_views
from metaopt.ops.cca_objective import whiten
from metaopt.ops.precision import working_dtype


def canonical_correlation(
    x: Tensor, y: Tensor, rank: int | None = None, ridge: float = 1e-4
) -> Tensor:
    """The sum of the `rank` largest canonical correlations, whose negative is deep CCA's loss.

    These are the singular values of `(Cxx + ridge I)^(-1/2) Cxy (Cyy + ridge I)^(-1/2)`, for
    centred covariances divided by `n - 1`. `x` and `y` have shape `[..., n, d]` and the
    result `[...]`, in float32 at least. Ties among the top correlations do the gradient no harm.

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
    degrees = x.shape[-2] - 1
    try:
        whitened, _, _ = whiten(a.mT @ a / degrees, b.mT @ b / degrees, a.mT @ b / degrees, ridge)
    except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
        raise ValueError(
            f"x or y contains NaN or infinity, or its covariance is singular at ridge={ridge}"
        ) from error
    correlations: Tensor = torch.linalg.svdvals(whitened)
    return correlations[..., :rank].sum(-1).to(working_dtype(x, y))
