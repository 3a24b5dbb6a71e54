import numpy as np
import pytest
import scipy.linalg
import torch
from torch.autograd import gradcheck
from torch.testing import assert_close

from metaopt.nn.functional import canonical_correlation
from tests.nn.cca_oracle import related_views


@pytest.mark.parametrize(("rank", "ridge"), [(None, 1e-4), (2, 0.5), (1, 0.0)])
def test_matches_a_generalised_eigenproblem(rank, ridge, device):
    x, y = related_views(50, 6, 4)
    covariance = np.cov(torch.cat([x, y], 1).numpy().T)
    within = scipy.linalg.block_diag(covariance[:6, :6], covariance[6:, 6:])
    values = scipy.linalg.eigvalsh(covariance - within, within + ridge * np.eye(10))
    result = canonical_correlation(x.to(device) + 1e4, y.to(device), rank, ridge)
    assert result.item() == pytest.approx(values[-(rank or 4) :].sum(), abs=1e-10)


def test_gradient_at_tied_correlations(device):
    x = torch.randn(12, 3, dtype=torch.float64, device=device)
    x = torch.linalg.qr(x - x.mean(0)).Q
    assert gradcheck(canonical_correlation, (x.clone().requires_grad_(), x.requires_grad_()))


def test_leading_dimensions_and_half_precision(device):
    x, y = (view.view(3, 20, -1) for view in related_views(60, 4, 3, device, torch.bfloat16))
    expected = [canonical_correlation(a.double(), b.double()) for a, b in zip(x, y, strict=True)]
    assert_close(canonical_correlation(x, y), torch.stack(expected).float())


def test_nan_is_named():
    x, y = related_views(10, 2, 2)
    x[0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        canonical_correlation(x, y)
