"""What the multi-view and cross-lingual examples share: encoders and linear CCA."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class TwoEncoders(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.first(x), self.second(y)


def _linear(matrix: Tensor, origin: Tensor) -> nn.Linear:
    """The map from `x` to `(x - origin) @ matrix`."""
    layer = nn.Linear(*matrix.shape).requires_grad_(False)
    layer.weight.copy_(matrix.T)
    layer.bias.copy_(-origin @ matrix)
    return layer


def _whitener(centred: Tensor, ridge: float) -> Tensor:
    """The ridge is relative to the mean variance."""
    covariance = centred.T.cov()
    covariance += ridge * covariance.diag().mean() * torch.eye(len(covariance))
    return torch.linalg.inv(torch.linalg.cholesky(covariance)).T


class LinearCCA(TwoEncoders):
    """A copy of the encoders, followed by projections onto their top canonical directions.

    With `weighted`, each variate is scaled by its correlation, so that weak ones count less.
    """

    def __init__(
        self, encoders: TwoEncoders, x: Tensor, y: Tensor, rank: int, ridge: float, weighted: bool
    ) -> None:
        p, q = (code.detach().double() for code in encoders(x, y))
        left, right = (_whitener(code - code.mean(0), ridge) for code in (p, q))
        cross = (p - p.mean(0)).T @ (q - q.mean(0)) / (len(p) - 1)
        u, sigma, vt = torch.linalg.svd(left.T @ cross @ right)
        scale = sigma[:rank] if weighted else 1
        first, second = copy.deepcopy((encoders.first, encoders.second))
        super().__init__(
            nn.Sequential(first, _linear(left @ u[:, :rank] * scale, p.mean(0))),
            nn.Sequential(second, _linear(right @ vt[:rank].T * scale, q.mean(0))),
        )


def regression(p: Tensor, q: Tensor, ridge: float = 1e-4) -> Callable[[Tensor], Tensor]:
    """The ridge regression of `q` on `p`."""
    centred = (p - p.mean(0)).double()
    whitener = _whitener(centred, ridge)
    predict = _linear(
        whitener @ whitener.T @ centred.T @ q.double() / (len(p) - 1), p.double().mean(0)
    )
    return lambda given: predict(given) + q.mean(0)
