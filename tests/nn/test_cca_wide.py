"""Views wide enough for the faster products, against the kernel and against float64."""

import pytest
import torch
from torch.testing import assert_close

from metaopt.ops import cca_coordinates, cca_rows
from metaopt.ops.cca_coordinates import InRows, InVariates, curvature
from metaopt.ops.cca_objective import Point, Problem
from metaopt.ops.precision import product
from tests.nn.cca_oracle import gradients, related_views


def point_at(x, y, rank, tolerance=1e-12):
    root = torch.linalg.qr(torch.cat([x, y], 1) / len(x) ** 0.5).R
    return Point(Problem(root, x.shape[1], rank, 10.0, 1e-2, tolerance), root)


@pytest.mark.parametrize(("dim_x", "dim_y", "rank"), [(5, 5, 5), (6, 4, 4), (4, 7, 2)])
def test_both_coordinates_hold_the_same_model(dim_x, dim_y, rank, device):
    point = point_at(*related_views(40, dim_x, dim_y, device), rank)
    gradient, other = torch.randn(2, *point.b.shape).to(point.b)

    def observe(model):
        direction = model.precondition(model.to_residual(gradient))
        bent = model.precondition(model.hessian(direction, 0.3))
        return (
            model.to_step(direction),
            model.to_step(bent),
            model.inner(model.to_residual(other), bent),
        )

    assert_close(observe(InVariates(point)), observe(InRows(point)), atol=1e-10, rtol=1e-10)


def test_variates_serve_as_a_basis_only_where_they_are_one(device):
    x, y = related_views(500, 160, 160, device)
    assert isinstance(curvature(point_at(x, y, 160)), InVariates)
    assert isinstance(curvature(point_at(x, x, 160)), InRows)
    assert isinstance(curvature(point_at(x[:150], y[:150], 160)), InRows)


@pytest.mark.parametrize(
    ("rows", "dim_y", "rank"), [(600, 128, 128), (600, 96, 70), (200, 128, 128)]
)
def test_float32_on_torch_matches_the_kernel_in_float64(rows, dim_y, rank, device, monkeypatch):
    x, y = related_views(rows, 128, dim_y, dtype=torch.float32)
    expected, expected_grad, _ = gradients(x.double(), y.double(), rank=rank, lam=30.0)
    monkeypatch.setattr(cca_rows, "KERNEL_WIDTH", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(cca_coordinates, "VARIATES_WIDTH", 0)
    outputs, grad, _ = gradients(x.to(device), y.to(device), rank=rank, lam=30.0)
    expected = torch.cat(expected, 1)
    assert (torch.cat(outputs, 1).cpu() - expected).norm() < 1e-5 * expected.norm()
    assert (grad.cpu() - expected_grad).norm() < 1e-3 * expected_grad.norm()


def test_rounded_float32_products_are_not_used(device):
    point = point_at(*related_views(40, 4, 4, device), 4, tolerance=1e-7)
    assert curvature(point).dtype == torch.float32
    torch.set_float32_matmul_precision("high")
    try:
        assert curvature(point).dtype == torch.float64
    finally:
        torch.set_float32_matmul_precision("highest")


def test_large_products_take_any_layout(device):
    matrix = torch.randn(300, 300, device=device)
    operands = matrix[:150], matrix.T[:150], matrix[::2], matrix[:, :150].T.contiguous()
    for a in operands:
        for b in operands:
            assert_close(product(a, b.T), (a.double() @ b.double().T).float(), atol=1e-3, rtol=0)
