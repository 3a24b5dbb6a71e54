"""The CCA kernels on every instruction set, against the same steps on torch's operations."""

import pytest
import torch
from torch.testing import assert_close

from metaopt.nn.functional import cca_prox
from metaopt.ops import cca_rows
from metaopt.ops.library import operators


def forward_and_backward(x, y, **options):
    outputs = cca_prox(x, y, **options)
    return outputs, torch.autograd.grad(outputs, [x, y], [x.sin(), y.cos()])


@pytest.mark.parametrize(
    ("shape", "dim_x", "dim_y", "rank"),
    [((1100,), 17, 33, 9), ((3, 2, 50), 8, 7, 7), ((20,), 40, 31, 31), ((300,), 128, 3, 2)],
)
def test_kernels_match_torch(shape, dim_x, dim_y, rank, kernel_device, monkeypatch):
    z = torch.randn(*shape, dim_x + dim_y, dtype=torch.float64, device=kernel_device)
    x, y = z.requires_grad_().split([dim_x, dim_y], -1)
    options = {"rank": rank, "lam": 300.0, "mask": z[..., 0] > -1}
    result = forward_and_backward(x, y, **options)
    monkeypatch.setattr(cca_rows, "KERNEL_WIDTH", {"cpu": 0, "cuda": 0})
    assert_close(result, forward_and_backward(x, y, **options))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("rows", "dim_x", "dim_y"), [(500, 3, 5), (6, 34, 2)])
def test_every_kernel_agrees_with_the_cpu_in_float64(rows, dim_x, dim_y, dtype, device):
    z = torch.randn(2, rows, dim_x + dim_y)
    z[..., 0] = 1  # a singular covariance takes the solve's last branch too
    results = [
        forward_and_backward(
            *copy.requires_grad_().split([dim_x, dim_y], -1),
            rank=1,
            lam=100.0,
            mask=(torch.arange(rows, device=copy.device) > 0).expand(2, rows),
        )
        for copy in (z.to(device, dtype, copy=True), z.double())
    ]
    assert_close(*results, atol=1e-3, rtol=0, check_device=False, check_dtype=False)


def test_the_number_of_threads_changes_nothing():
    x, y = torch.randn(2, 3000, 5, requires_grad=True)
    before, results = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(forward_and_backward(x, y))
    torch.set_num_threads(before)
    assert_close(*results, atol=0, rtol=0)


def test_operands_are_checked_before_any_is_read():
    x, matrix = torch.ones(5, 2), torch.eye(4, dtype=torch.float64)
    rows, settings = matrix.sum(), (2, 2, 10.0, 1e-4, True, 1e-7)
    calls = [
        ("shape", operators.cca_moments, x, x[:4], None, None, None),
        ("dtype", operators.cca_moments, x, x.double(), None, None, None),
        ("dtype", operators.cca_moments, x, x, None, None, x[:, 0]),
        ("1 to 128 columns", operators.cca_moments, x, torch.ones(5, 129), None, None, None),
        ("shape", operators.cca_displace, x, x, matrix[0], matrix[:3], *[None] * 5),
        ("all four", operators.cca_displace, x, x, matrix[0], matrix, x, *[None] * 4),
        ("shape", operators.cca_solve_kernel, matrix[:3], rows, *settings),
        ("rank 3", operators.cca_solve_kernel, matrix, rows, 2, 3, *settings[2:]),
        ("shape", operators.cca_pull_back_kernel, matrix[0], matrix, *settings),
    ]
    for message, operator, *args in calls:
        with pytest.raises(RuntimeError, match=message):
            operator(*args)
