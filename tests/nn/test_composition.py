"""Every proximal layer, inside what PyTorch wraps around a model."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.functional import mse_loss
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from metaopt import Learner, Reptile, Tasks
from metaopt.nn import CCAProx, GroupLassoProx, L1Prox, LaplacianProx, Prox
from metaopt.nn.functional import canonical_correlation
from metaopt.ops import laplacian

# torch's own compiler warns about its own use of torch.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


class Quartic(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_weight = nn.Parameter(torch.zeros(6))

    def forward(self, x):
        return (self.log_weight.exp() * x**4).sum() / 4


class TwoViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = CCAProx(3, 3, rank=2)

    def forward(self, z):
        return torch.cat(self.layer(*z.chunk(2, -1)), -1)


class LearnedGraph(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = LaplacianProx()

    def forward(self, z):
        return self.layer(z, (z @ z.mT).sigmoid())


LAYERS = {
    "cca": TwoViews,
    "prox": lambda: Prox(Quartic(), project=torch.relu),
    "neighbors": lambda: LaplacianProx(neighbors=3),
    "neighbors, iterated": lambda: LaplacianProx(neighbors=3),
    "dense graph": LearnedGraph,
    "l1": lambda: L1Prox(4.0),
    "group lasso": lambda: GroupLassoProx(2.0, 2),
}


@pytest.fixture
def model_around(monkeypatch):
    def build(name):
        if name.endswith("iterated"):
            monkeypatch.setattr(laplacian, "DENSE_ENTRIES", -1)
        return nn.Sequential(nn.Linear(8, 6), LAYERS[name](), nn.Linear(6, 2))

    return build


@pytest.fixture(params=LAYERS)
def model(request, model_around, device):
    return model_around(request.param).to(device)


def output_and_gradients(model, x):
    output = model(x)
    return output, torch.autograd.grad(output.square().sum(), list(model.parameters()))


def test_compiles_into_one_graph(model, device):
    torch.compiler.reset()
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    for rows, training in [(12, True), (15, True), (12, False)]:
        x = torch.randn(rows, 8, device=device)
        expected = output_and_gradients(model.train(training), x)
        assert_close(output_and_gradients(compiled.train(training), x), expected)
    assert_close(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["cca", "prox", "neighbors", "l1"])
def test_a_compiled_layer_follows_lam(name):
    torch.compiler.reset()
    layer, z = LAYERS[name](), torch.randn(12, 6)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for lam in (5.0, 3.0, 2.0):
        getattr(layer, "layer", layer).lam = lam
        assert_close(compiled(z), layer(z))


def test_compiled_prox_refuses_to_lose_a_gradient():
    weight = torch.ones(3, requires_grad=True)
    layer = Prox(lambda x: (weight * x * x).sum())
    with pytest.raises(RuntimeError, match="one of its parameters"):
        torch.compile(layer, fullgraph=True, backend="aot_eager")(torch.ones(3))


@pytest.mark.usefixtures("cca_backend")
@pytest.mark.parametrize("training", [True, False])
def test_autocast_does_not_lower_the_precision_inside(model, training, device):
    layer, z = model[1], torch.randn(12, 6, device=device).bfloat16().requires_grad_()
    if isinstance(layer, LearnedGraph):
        layer = layer.layer
    layer(z)
    layer.train(training)
    expected = layer(z)
    with torch.autocast(device.type, torch.bfloat16):
        result = layer(z)
        assert model(torch.randn(12, 8, device=device)).dtype == torch.bfloat16
    grad = torch.autograd.grad(result, z, z)
    assert_close((result, grad), (expected, torch.autograd.grad(expected, z, z)), atol=0, rtol=0)


def test_activation_checkpointing_and_offloading(model, device):
    x = torch.randn(12, 8, device=device)
    expected = output_and_gradients(model, x)
    output = checkpoint(model, x, use_reentrant=False)
    grads = torch.autograd.grad(output.square().sum(), list(model.parameters()))
    assert_close((output, grads), expected)
    with torch.autograd.graph.save_on_cpu():
        assert_close(output_and_gradients(model, x), expected)


def test_state_dict_round_trip(model, device):
    x, file = torch.randn(12, 8, device=device), io.BytesIO()
    restored = copy.deepcopy(model).eval()
    model(x).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    torch.save(model.state_dict(), file)
    file.seek(0)
    restored.load_state_dict(torch.load(file, weights_only=True))
    with torch.inference_mode():
        assert_close(restored(x), model.eval()(x), atol=0, rtol=0)


@pytest.mark.parametrize("inside", [False, True], ids=["autograd outside", "func.grad inside"])
def test_vmap_over_weights_and_data_matches_a_loop(model, inside, device):
    model.double()
    x = torch.randn(3, 12, 8, dtype=torch.float64, device=device)
    weights = {
        name: (p + 0.1 * torch.randn(3, *p.shape, device=device)).detach().requires_grad_()
        for name, p in model.named_parameters()
    }

    def loss(weights, x):
        return functional_call(model, weights, x).square().sum()

    looped = sum(loss({name: w[i] for name, w in weights.items()}, x[i]) for i in range(3))
    expected = torch.autograd.grad(looped, list(weights.values()))
    if inside:
        result = torch.vmap(torch.func.grad(loss))(weights, x).values()
    else:
        result = torch.autograd.grad(torch.vmap(loss)(weights, x).sum(), list(weights.values()))
    assert_close(tuple(result), expected)


class SecondOrder(Learner):
    @staticmethod
    def meta_gradient(runs):
        adapted = runs.adapt(keep_path=True)
        loss, gradient = runs.evaluate(adapted.weights)
        return loss, runs.pull_back(adapted, gradient)


def random_tasks(device):
    shapes = [(2, 12, 8), (2, 12, 2)] * 2
    return Tasks(*(torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes))


def test_reptile_gives_the_same_on_the_batched_engine_as_task_by_task(model, device):
    tasks, results = random_tasks(device), []
    for engine in ("loop", "batched"):
        learner = Reptile(copy.deepcopy(model).double(), mse_loss, 0.1, 2, engine=engine)
        torch.optim.SGD(learner.parameters(), lr=0.1).step(learner.closure(tasks))
        results.append((learner.model.state_dict(), learner.eval().predict(tasks)))
    assert_close(*results)
    assert not torch.allclose(learner.model[0].weight.float(), model[0].weight)


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "cca"])
def test_second_order_meta_gradients_match_finite_differences(name, engine, model_around, device):
    model, tasks = model_around(name).to(device, torch.float64), random_tasks(device)
    learner = SecondOrder(model, mse_loss, 0.3, 1, engine=engine)
    parameters = list(model.parameters())
    step = [1e-6 * torch.randn_like(p) for p in parameters]
    grads = torch.autograd.grad(learner(tasks).sum(), parameters)
    losses = []
    with torch.no_grad():
        for scale in (1, -2):
            torch._foreach_add_(parameters, step, alpha=scale)
            losses.append(mse_loss(learner.predict(tasks), tasks.query_y) * len(tasks))
    slope = sum((grad * part).sum() for grad, part in zip(grads, step, strict=True))
    assert_close(slope, (losses[0] - losses[1]) / 2, atol=0, rtol=1e-5)


def test_a_second_order_learner_refuses_the_cca_layer(model_around, device):
    learner = SecondOrder(model_around("cca").to(device, torch.float64), mse_loss)
    with pytest.raises(RuntimeError, match="no second derivative"):
        learner(random_tasks(device))


def test_vmap_advances_shared_running_moments_once(device):
    mapped, stacked = TwoViews().to(device), TwoViews().to(device)
    z = torch.randn(3, 12, 6, device=device)
    assert_close(torch.vmap(mapped)(z), stacked(z))
    assert_close(mapped.state_dict(), stacked.state_dict())
    assert mapped.layer.num_batches_tracked == 1


def test_correlation_compiles_and_maps(device):
    x, y = torch.randn(2, 4, 12, 3, device=device)
    compiled = torch.compile(canonical_correlation, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, y), torch.vmap(canonical_correlation)(x, y))


def test_correlation_is_a_loss_on_the_batched_engine(device):
    model, tasks = nn.Linear(8, 3).to(device, torch.float64), random_tasks(device)

    def meta_gradient(engine):
        learner = SecondOrder(model, canonical_correlation, engine=engine)
        return torch.autograd.grad(learner(tasks).sum(), model.weight)

    assert_close(meta_gradient("batched"), meta_gradient("loop"))


def test_every_operator_passes_opcheck(device):
    ops, settings = torch.ops.metaopt, (3, 2, 10.0, 1e-4, True, 1e-7)
    x, y = torch.randn(2, 9, 3, device=device), torch.randn(2, 9, 2, device=device)
    mask, edges = x[..., 0] > -1, torch.randint(9, (2, 2, 5), device=device)
    rows, mean, _, covariance = ops.cca_moments(x, y, None, None, mask)
    shift, state, report = ops.cca_solve(covariance, rows, *settings)
    *buffers, counter, last_report = CCAProx(3, 2).to(device).buffers()
    layer = Prox(Quartic()).to(device)
    z = torch.randn(2, 6, device=device, requires_grad=True)
    calls = [
        (ops.cca_moments, x, y, x, y, mask),
        (ops.cca_displace, x, y, mean, shift, x, y, mean, shift.mT, mask),
        (ops.cca_solve, covariance, rows, *settings),
        (ops.cca_pull_back, state, covariance, *settings),
        (ops.cca_track, *buffers, last_report, counter, mean, covariance, report, 0.1),
        (ops.cca_fixed_maps, torch.empty(0), covariance[0], *settings),
        (ops.nearest_neighbors, x, 2),
        (ops.laplacian_solve, x, edges, torch.rand(2, 5, device=device), 1.0),
        (ops.laplacian_factor, edges, torch.rand(2, 5, device=device), 9, 1.0),
        (ops.laplacian_factor, None, torch.rand(2, 9, 9, device=device), 9, 1.0),
        (ops.prox, z, list(layer.parameters()), id(layer), 1.0),
    ]
    for operator, *args in calls:
        assert set(torch.library.opcheck(operator, tuple(args)).values()) == {"SUCCESS"}
