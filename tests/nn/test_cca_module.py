"""What `CCAProx` adds to the map: running moments, eval mode, errors and ranks."""

import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from metaopt.nn import CCAProx
from metaopt.nn.functional import cca_prox
from metaopt.ops import cca, cca_running
from metaopt.ops.counters import FaultMonitor
from tests.helpers import never_waiting
from tests.nn.cca_oracle import related_views


@pytest.fixture
def trained(device):
    layer, (x, y) = CCAProx(5, 4).to(device), related_views(200, 5, 4, device)
    layer(x + 3, y)
    return layer.eval(), x + 3, y


def test_running_moments_average_evenly_and_then_by_momentum(device):
    layer = CCAProx(3, 2, momentum=0.4).to(device)
    batches = torch.randn(3, 20, 5, dtype=torch.float64)
    for batch in batches.to(device):
        layer(batch[:, :3], batch[:, 3:])
    weights = [0.3, 0.3, 0.4]
    covariance = np.average([np.cov(batch.numpy().T) for batch in batches], 0, weights)
    assert np.allclose(layer.running_covariance.cpu().numpy(), covariance)
    assert np.allclose(layer.running_mean.cpu().numpy(), np.average(batches.mean(1), 0, weights))
    assert layer.num_batches_tracked == 3


@pytest.mark.usefixtures("cca_backend")
def test_eval_mode_is_the_solver_on_an_endless_batch(trained):
    layer, x, y = trained
    assert_close(layer(x, y), cca_prox(x, y, lam=10 * 200 / 199))


@pytest.mark.usefixtures("cca_backend")
def test_eval_mode_is_the_identity_until_trained(trained):
    layer, x, y = trained
    layer.reset_running_stats()
    assert_close(layer(x, y), (x, y))


def test_eval_rows_do_not_depend_on_each_other(trained):
    layer, x, y = trained
    state = copy.deepcopy(layer.state_dict())
    p, q = layer(x, y)
    assert_close(layer(x[7:8], y[7:8]), (p[7:8], q[7:8]))
    assert_close(layer(x[7], y[7]), (p[7], q[7]))
    mask = x[:, 0] > 3
    assert_close(layer(x, y, mask)[0], torch.where(mask[:, None], p, x))
    assert_close(layer.state_dict(), state)


def test_a_missing_view_is_its_least_squares_prediction(trained):
    layer, x, y = trained

    def predict(given, missing):
        design = torch.nn.functional.pad(given, (0, 1), value=1)
        return design @ torch.linalg.lstsq(design, missing).solution

    assert_close(layer(x, None), layer(x, predict(x, y)), atol=5e-3, rtol=0)
    assert_close(layer(None, y), layer(predict(y, x), y), atol=5e-3, rtol=0)


@pytest.mark.parametrize("change", ["lam", "train", "data", "load"])
def test_the_eval_map_never_goes_stale(change, trained):
    layer, x, y = trained
    before = layer(x, y)
    if change == "lam":
        layer.lam = 2.0
    elif change == "train":
        layer.train()(x, y.flip(0))
    elif change == "data":
        layer.running_covariance.data.diagonal().mul_(2)
    else:
        layer.load_state_dict(CCAProx(5, 4).state_dict())
    after = layer.eval()(x, y)
    assert not torch.allclose(after[0], before[0])
    assert_close(after, copy.deepcopy(layer)(x, y))


def test_the_eval_map_is_solved_for_once(trained, monkeypatch):
    layer, x, y = trained
    expected = layer(x, y)
    monkeypatch.delattr(cca_running, "_solve_population")
    copies = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    assert_close(torch.func.functional_call(layer, copies, (x, y)), expected)


def test_lam_takes_effect_and_the_solve_is_reported(device):
    layer, (x, y) = CCAProx(5, 4, lam=1000.0).to(device), related_views(50, 5, 4, device)
    layer(x, y)
    easy, layer.lam = layer.last_solve, 0.5
    assert_close(layer(x, y), cca_prox(x, y, lam=0.5))
    assert 0 < easy.iterations < layer.last_solve.iterations
    assert 0 < layer.last_solve.residual < 1e-10


def test_casting_the_module_keeps_the_moments(trained):
    layer, _, _ = trained
    assert_close(copy.deepcopy(layer).half().state_dict(), layer.state_dict(), atol=0, rtol=0)


def test_assigning_a_float32_checkpoint_to_a_layer_on_the_meta_device(trained):
    layer, x, y = trained
    with torch.device("meta"):
        loaded = CCAProx(5, 4)
    state = {k: v.float() if v.dim() else v.clone() for k, v in layer.state_dict().items()}
    loaded.load_state_dict(state, assign=True)
    assert_close(loaded(x, y), layer.train()(x, y))
    assert loaded.last_solve == layer.last_solve
    assert_close(loaded.state_dict(), layer.state_dict(), atol=1e-6, rtol=0)


def test_cast_buffers_are_refused_before_anything_changes(trained):
    layer, x, y = trained
    layer.running_covariance.data = layer.running_covariance.bfloat16()
    with pytest.raises(TypeError, match="must stay float64"):
        layer.train()(x, y)
    assert layer.num_batches_tracked == 1


def test_state_dict_keys_are_stable():
    assert list(CCAProx(2, 2).state_dict()) == [
        "running_mean",
        "running_covariance",
        "num_batches_tracked",
    ]


def poisoned(x, value):
    return x.index_fill(0, torch.tensor([3], device=x.device), value)


@pytest.mark.usefixtures("cca_backend")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, x, y: layer(poisoned(x, torch.nan), y), "NaN"),
        (lambda layer, x, y: layer(x, poisoned(y, torch.inf)), "infinity"),
        (lambda layer, x, y: layer(x[:1], y[:1]), "at least 2 rows"),
        (lambda layer, x, y: layer(x, y, torch.arange(200) == 0), "at least 2 rows"),
        (lambda layer, x, y: layer(x, y[:5]), "same rows"),
        (lambda layer, x, y: layer(y, x), "x must have 5 columns"),
        (lambda layer, x, y: layer(x, None), "both views"),
        (lambda layer, x, y: layer(x, y, torch.ones(3, dtype=torch.bool)), "mask must have shape"),
        (lambda layer, x, y: setattr(layer, "lam", 0.0) or layer(x, y), "lam must be positive"),
        (lambda layer, x, y: setattr(layer, "rank", 5) or layer(x, y), "rank 5 is larger"),
        (lambda layer, x, y: setattr(layer, "momentum", torch.nan) or layer(x, y), "momentum"),
        (lambda layer, x, y: layer(x, y, (x[:, 0] > 0).to("meta")), "mask must be on cpu"),
        (lambda layer, x, y: layer(x.to("meta"), y.to("meta")), "x must be on cpu"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    layer, (x, y) = CCAProx(5, 4), related_views(200, 5, 4)
    layer(x, y)
    state = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=message):
        call(layer, x, y)
    assert_close(layer.state_dict(), state, atol=0, rtol=0)


@pytest.mark.usefixtures("cca_backend")
def test_an_unconverged_solve_raises():
    layer, (x, y) = CCAProx(3, 3, lam=1e-30), related_views(20, 3, 3)
    with pytest.raises(RuntimeError, match="did not converge"):
        layer(x, y)
    assert layer.num_batches_tracked == 0


@pytest.mark.usefixtures("cca_backend")
def test_a_ridge_that_is_lost_in_rounding_raises():
    x, y = (1e9 * view for view in related_views(6, 16, 16))
    with pytest.raises(RuntimeError, match="raise lam or ridge, or use normalize=True"):
        cca_prox(x, y, normalize=False)


def test_a_failed_eval_solve_raises_every_time(trained):
    layer, x, y = trained
    layer.lam = 1e-30
    for _ in range(2):
        with pytest.raises(RuntimeError, match="did not converge"):
            layer(x, y)


@pytest.mark.parametrize("residual", [torch.nan, 1e-3])
def test_the_check_that_a_gpu_gets_flags_any_failed_problem(residual):
    report = torch.tensor([[4, 1e-8], [1000, residual]])
    cca.check_without_waiting(report[:1])
    with pytest.raises(RuntimeError, match="an earlier call of the CCA layer failed"):
        cca.check_without_waiting(report)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nan_on_a_gpu_changes_nothing_and_raises_later(monkeypatch):
    monkeypatch.setattr(cca, "_faults", FaultMonitor())
    layer, (x, y) = CCAProx(5, 4).cuda(), related_views(20, 5, 4, "cuda")
    layer(x, y)
    state = copy.deepcopy(layer.state_dict())
    with never_waiting():
        p, _ = layer((x * torch.nan).requires_grad_(), y)
        p.sum().backward()
    assert p.isnan().all()
    assert_close(layer.state_dict(), state, atol=0, rtol=0)

    def train_on():
        for _ in range(2):
            torch.cuda.synchronize()
            layer(x, y)

    with pytest.raises(RuntimeError, match="an earlier call"):
        train_on()
    train_on()
