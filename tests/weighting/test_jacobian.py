"""The products with the tasks' gradients."""

import pytest
import torch
import torch.nn.functional as F

import metaopt
from metaopt.ops import weighting as operators
from metaopt.ops.library import operators as native
from metaopt.weighting.jacobian import gram, weigh
from tests.helpers import assert_equal, gradients_of, small_mlp


def parts(tasks, device, dtype):
    shapes = [(), (3, 700), (0,), (17,), (5000,)]
    found = [torch.randn(tasks, *shape, device=device, dtype=dtype) for shape in shapes]
    return [*found, None, found[1].mT]


def flat(tensors, *leading):
    return torch.cat([t.reshape(*leading, -1) for t in tensors if t is not None], dim=-1).double()


@pytest.mark.sanitize
@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
def test_weighing(dtype, tolerance, has_kernels, kernel_device, monkeypatch):
    monkeypatch.setattr(operators, "has_kernels", lambda _: has_kernels)
    for tasks in (1, 4, 11):
        jacobian = parts(tasks, kernel_device, dtype)
        weights = torch.rand(tasks, device=kernel_device, dtype=dtype) + 0.5
        matrix, (totals, products) = flat(jacobian, tasks), weigh(jacobian, weights, True)
        assert [getattr(t, "shape", None) for t in totals] == [
            None if part is None else part.shape[1:] for part in jacobian
        ]
        assert_equal(flat(totals), weights.double() @ matrix, tolerance)
        assert_equal(products.double(), matrix @ flat(totals), tolerance)
        assert_equal(weigh(jacobian, weights), (totals, None))


def test_the_gram_matrix_of_float32_gradients_has_float64_precision(device):
    jacobian = parts(70, device, torch.float32)
    matrix = flat(jacobian, 70)
    assert_equal(gram(jacobian), matrix @ matrix.T, 1e-11)


@pytest.mark.parametrize("widths", [(37, 50, 3), (1024, 300, 2)])
def test_the_fused_engine_keeps_wide_layers_gradients_by_task(widths, kernel_device):
    x = torch.randn(3, 4, widths[0], dtype=torch.float64, device=kernel_device)
    tasks, model = metaopt.Tasks(x, x[..., : widths[-1]]), small_mlp(kernel_device, widths=widths)
    found = []
    for engine in ("fused", "loop"):
        learner = metaopt.Reptile(model, F.mse_loss, inner_steps=1, engine=engine)
        learner.closure(tasks, metaopt.weighting.MGDA())()
        found.append(gradients_of(model))
    assert_equal(*found, 1e-10)


def test_the_operator_checks_its_operands(device):
    part, weights = torch.ones(3, 70, device=device), torch.ones(3, device=device).double()
    for gradients in ([], [part[:2]], [part.half()], [part.long()], [part[0, 0]]):
        with pytest.raises(RuntimeError, match="gradients"):
            native.weigh_gradients(gradients, weights, True)
    for bad in (weights.float(), weights[None], weights[:0]):
        with pytest.raises(RuntimeError, match=r"weights|tasks"):
            native.weigh_gradients([part], bad, True)
    torch.library.opcheck(
        native.weigh_gradients.default,
        ([part, part.repeat(1, 20)], weights, True),
        test_utils=("test_schema", "test_faketensor"),
    )
