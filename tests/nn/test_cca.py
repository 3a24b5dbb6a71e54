"""The CCA map and its gradient, on the kernel and on torch's linear algebra."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import gradcheck
from torch.testing import assert_close

from metaopt.nn.functional import cca_prox
from tests.nn.cca_oracle import (
    gradients,
    in_solver_units,
    objective,
    related_views,
    scipy_minimum,
    stationarity,
)

pytestmark = pytest.mark.usefixtures("cca_backend")


def whitened(z):
    return torch.linalg.qr(z - z.mean(0)).Q * (len(z) - 1) ** 0.5


def with_correlations(*correlations):
    c = torch.tensor(correlations, dtype=torch.float64)
    x, noise = whitened(torch.randn(40, 2 * len(c), dtype=torch.float64)).chunk(2, 1)
    return x, x * c + noise * (1 - c * c).sqrt()


def with_columns(dead_x=0, dead_y=0, duplicate=False):
    x, y = related_views(40, 5, 4)
    x[:, :dead_x], y[:, :dead_y] = 0.1, 0
    if duplicate:
        x[:, 1], y[:, 1] = x[:, 0], y[:, 0]
    return x, y


def scaled(scale_x, scale_y, offset=0.0):
    x, y = related_views(40, 5, 4)
    return x * scale_x + offset, y * scale_y - offset


def fresh_encoders(rows, width):
    def encode(view):
        layers = nn.Linear(view.shape[1], 64), nn.Sigmoid(), nn.Linear(64, width)
        return nn.Sequential(*layers).double()(view).detach()

    return tuple(encode(view) for view in related_views(rows, 12, 9))


SMOOTH = {
    "plain": (lambda: related_views(40, 5, 4), {}),
    "low rank": (lambda: related_views(40, 3, 6), {"rank": 2}),
    "one column": (lambda: related_views(40, 1, 3), {}),
    "small lam": (lambda: related_views(40, 4, 4), {"lam": 0.1}),
    "ties inside the rank": (lambda: with_correlations(0.8, 0.8, 0.8, 0.2), {"rank": 3}),
    "whitened": (lambda: tuple(map(whitened, related_views(40, 5, 4))), {}),
    "identical": (lambda: related_views(40, 4, 4)[:1] * 2, {}),
    "identical and whitened": (lambda: with_correlations(1, 1, 1), {}),
    "fewer rows than both views' columns": (lambda: related_views(7, 5, 4), {}),
    "fewer rows than the rank": (lambda: related_views(4, 6, 5), {}),
    "two rows": (lambda: related_views(2, 3, 3), {}),
    "large mean": (lambda: scaled(1, 1, offset=1e3), {}),
    "mixed scales": (lambda: scaled(1e-3, 1e3), {}),
    "small, not normalized": (lambda: scaled(1e-3, 1e-3), {"normalize": False}),
    "large, not normalized": (lambda: scaled(1e3, 1e3), {"normalize": False}),
    "mixed, not normalized": (lambda: scaled(1e3, 1e-3), {"normalize": False}),
    "fresh encoders": (lambda: fresh_encoders(60, 8), {}),
}
KINKED = {
    "one constant column": (lambda: with_columns(0, 1), {}),
    "constant columns in both": (lambda: with_columns(3, 2), {}),
    "constant columns, low rank": (lambda: with_columns(2, 2), {"rank": 2}),
    "a constant view": (lambda: with_columns(0, 4), {}),
    "duplicate columns": (lambda: with_columns(duplicate=True), {}),
    "a tie across the rank": (lambda: with_correlations(0.8, 0.8, 0.8, 0.2), {"rank": 2}),
    "identical, tied across the rank": (lambda: with_correlations(1, 1, 1), {"rank": 1}),
    "uncorrelated": (lambda: with_correlations(0, 0, 0, 0), {"lam": 0.1}),
}


def assert_stationary(outputs, x, y, tolerance, rank=None, lam=10.0, normalize=True):
    rank = rank or min(x.shape[1], y.shape[1])
    assert stationarity(*outputs, x, y, rank, lam, normalize) < tolerance


@pytest.mark.parametrize("case", SMOOTH)
def test_stationary_with_the_gradient_of_finite_differences(case, device):
    make, options = SMOOTH[case]
    x, y = (view.to(device) for view in make())
    outputs, grad, upstream = gradients(x, y, **options)
    assert_stationary(outputs, x, y, 1e-9, **options)

    z = torch.cat([x, y], 1)
    for _ in range(2):
        step = 1e-6 * torch.randn_like(z) * z.std(0)
        ahead, behind = (
            torch.cat(cca_prox(*(z + d).tensor_split([x.shape[1]], 1), **options), 1)
            for d in (step, -step)
        )
        error = ((ahead - behind) / 2 * upstream).sum() - (grad * step).sum()
        assert error.abs() < 1e-5 * (grad * step).norm()


@pytest.mark.parametrize("case", SMOOTH)
def test_float32_gradients_are_close_to_float64(case, device):
    make, options = SMOOTH[case]
    x, y = (view.to(device, torch.float32) for view in make())
    _, single, _ = gradients(x, y, **options)
    _, double, _ = gradients(x.double(), y.double(), **options)
    assert (single - double).norm() < 1e-3 * double.norm()


@pytest.mark.parametrize("case", KINKED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_without_a_derivative_it_is_stationary_repeatable_and_bounded(case, dtype, device):
    make, options = KINKED[case]
    x, y = (view.to(device, dtype) for view in make())
    outputs, grad, upstream = gradients(x, y, **options)
    assert_stationary(outputs, x, y, 1e-4 if dtype == torch.float32 else 1e-6, **options)
    assert grad.norm() < 1e3 * upstream.norm()
    assert_close(gradients(x, y, **options)[:2], (outputs, grad), atol=0, rtol=0)


def test_constant_views_pass_through(device):
    x, y = (view.to(device) for view in with_columns(5, 4))
    outputs, grad, upstream = gradients(x, y)
    assert_close((*outputs, grad), (x, y, upstream))


@pytest.mark.parametrize("lam", [0.1, 1.0, 10.0, 1000.0])
def test_scipy_finds_nothing_lower(lam, device):
    x, y = related_views(20, 4, 3, device)
    p, q, x, y = in_solver_units(*cca_prox(x, y, lam=lam), x, y)
    assert objective(p, q, x, y, 3, lam) < scipy_minimum(x, y, 3, lam) + 1e-6


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.integers(2, 30), st.integers(1, 9), st.integers(1, 9), st.integers(1, 9), st.floats(0, 3))
def test_any_shape_gives_a_stationary_point_below_the_start(rows, dim_x, dim_y, rank, log_lam):
    torch.manual_seed(rows)
    rank, lam = min(rank, dim_x, dim_y), 10**log_lam
    x, y = related_views(rows, dim_x, dim_y)
    outputs = cca_prox(x, y, rank, lam)
    assert_stationary(outputs, x, y, 1e-7, rank, lam)
    assert_close([view.mean(0) for view in outputs], [x.mean(0), y.mean(0)])
    p, q, x, y = in_solver_units(*outputs, x, y)
    assert objective(p, q, x, y, rank, lam) <= objective(x, y, x, y, rank, lam) + 1e-12


@pytest.mark.parametrize("normalize", [True, False])
def test_gradcheck_with_leading_dimensions_and_a_mask(normalize, device):
    x, y = (v.view(2, 7, -1).requires_grad_() for v in related_views(14, 3, 2, device))
    mask = torch.arange(7, device=device) < torch.tensor([[7], [5]], device=device)
    assert gradcheck(
        lambda *v: cca_prox(*v, normalize=normalize, mask=mask), (x, y), fast_mode=True
    )


def test_padded_problems_match_separate_ones(device):
    x, y = (view.view(2, 150, -1) for view in related_views(300, 5, 3, device))
    mask = torch.rand(2, 150, device=device) < 0.6
    x[~mask] = torch.nan
    (p, q), grad, upstream = gradients(x, y, mask=mask)
    for i, real in enumerate(mask):
        inputs = x[i, real].requires_grad_(), y[i, real].requires_grad_()
        outputs = cca_prox(*inputs)
        assert_close((p[i, real], q[i, real]), outputs)
        expected = torch.autograd.grad(torch.cat(outputs, 1), inputs, upstream[i, real])
        assert_close(grad[i, real], torch.cat(expected, 1))
    assert_close((q[~mask], grad[~mask]), (y[~mask], upstream[~mask]))


def test_no_problems_at_all(device):
    outputs, grad, _ = gradients(*torch.ones(2, 0, 5, 3, device=device))
    assert (outputs[0].shape, grad.shape) == ((0, 5, 3), (0, 5, 6))


def test_strided_views_and_an_unused_output(device):
    z = torch.cat(related_views(30, 4, 4, device), 1).T.contiguous().T.requires_grad_()
    assert gradcheck(lambda z: cca_prox(z[:, ::2], z[:, 1::2])[1].square().sum(), z, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_only_rounds_the_result(dtype, device):
    x, y = (100 * view for view in related_views(40, 5, 4, device, dtype))
    outputs, grad, _ = gradients(x, y)
    assert_close(outputs, [view.to(dtype) for view in cca_prox(x.double(), y.double())])
    assert_close(grad, gradients(x.double(), y.double())[1].to(dtype), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_the_gradient_scales_with_the_loss(scale, device):
    x, y = related_views(40, 5, 4, device, torch.float32)
    p, _ = cca_prox(x.requires_grad_(), y)
    upstream = torch.randn_like(p)
    plain, scaled = (torch.autograd.grad(p, x, s * upstream, True)[0] for s in (1, scale))
    assert_close(scaled / scale, plain)


def test_an_infinite_gradient_passes_through_for_the_scaler(device):
    x, y = related_views(20, 3, 3, device)
    (cca_prox(x.requires_grad_(), y)[0].sum() * torch.inf).backward()
    assert not x.grad.isfinite().any()


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_second_and_forward_derivatives_raise(device):
    x, y = related_views(20, 3, 3, device)
    weights = torch.randn_like(x)
    loss = (cca_prox(x.requires_grad_(), y)[0] * weights).sum() + x.pow(3).sum()
    (grad,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(grad.sum(), x, allow_unused=True)
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(lambda x: cca_prox(x, y), (x,), (weights,))


def test_what_is_saved_does_not_depend_on_the_iterations(device):
    def saved_elements(lam):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            cca_prox(x, y, lam=lam)
        return sum(sizes)

    x, y = (view.requires_grad_() for view in related_views(40, 5, 4, device))
    assert 0 < saved_elements(0.1) == saved_elements(1000.0)
