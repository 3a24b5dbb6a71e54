import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call
from torch.testing import assert_close

from metaopt.nn import Prox
from metaopt.nn.functional import prox


class Softplus(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, 4)

    def forward(self, x):
        return nn.functional.softplus(2 * self.linear(x)).sum()


def box(x):
    return x.clamp(-0.5, 0.5)


def sphere(x):
    return x / x.norm(dim=-1, keepdim=True)


@pytest.mark.parametrize("lam", [0.05, 1.0, 100.0])
@pytest.mark.parametrize("project", [None, box])
def test_matches_scipy(lam, project, device):
    regularizer = Softplus(5).double()
    z = torch.randn(5, dtype=torch.float64)

    def objective(x):
        x = torch.tensor(x, requires_grad=True)
        value = lam / 2 * (x - z).square().sum() + regularizer(x)
        return value.item(), torch.autograd.grad(value, x)[0].numpy()

    bounds = [(-0.5, 0.5)] * 5 if project else None
    found = minimize(objective, np.zeros(5), jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-15)
    result = Prox(regularizer, lam, project).to(device)(z.to(device))
    assert_close(result.cpu(), torch.tensor(found.x), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float64, 1e-10)])
def test_a_stiff_quadratic_has_its_closed_form(dtype, tolerance, device):
    curvature = torch.logspace(-1, 3, 200, dtype=dtype, device=device)
    z = torch.randn_like(curvature, requires_grad=True)
    x = prox(z, lambda x: (curvature * x * x).sum() / 2)
    assert_close(x, z / (1 + curvature), atol=tolerance, rtol=0)
    assert_close(torch.autograd.grad(x.sum(), z)[0], 1 / (1 + curvature), atol=tolerance, rtol=0)


@pytest.mark.parametrize("curvature", [0.01, 0.3, 3.0])
def test_a_well_conditioned_problem_takes_few_gradients(curvature, device):
    calls, z = [], torch.randn(20, 8, device=device)

    def regularizer(x):
        calls.append(x)
        return curvature / 2 * x.square().sum() + x.logsumexp(1).sum() / 10

    x = prox(z, regularizer)
    assert_close(z - x, curvature * x + x.softmax(1) / 10)
    assert len(calls) <= 12


def test_a_constant_projection_has_a_gradient_of_zero(device):
    z = torch.randn(3, device=device, requires_grad=True)
    assert not torch.autograd.grad(prox(z, torch.sum, project=torch.ones_like), z, z)[0].any()


@pytest.mark.parametrize("project", [None, box, sphere])
def test_first_and_second_derivatives_reach_parameters(project, device):
    layer = Prox(Softplus(3), 2.0, project).to(device, torch.float64)
    z = torch.randn(2, 3, dtype=torch.float64, device=device, requires_grad=True)
    weight = torch.randn(4, 3, dtype=torch.float64, device=device, requires_grad=True)

    def call(z, weight):  # The layer has its own weight back by the time of the backward pass.
        return functional_call(layer, {"regularizer.linear.weight": weight}, z)

    assert gradcheck(call, (z, weight), fast_mode=True)
    assert gradgradcheck(call, (z, weight), fast_mode=True)


def test_derivatives_reach_what_closures_read(device):
    def call(z, strength, radius):
        weight = strength.exp()
        return prox(z, lambda x: (weight * x**4).sum(), 1.0, lambda x: radius * sphere(x))

    inputs = [
        torch.tensor(value, dtype=torch.float64, device=device, requires_grad=True)
        for value in ([1.0, -2.0, 0.5], [0.1, -1.0, 0.3], 0.8)
    ]
    assert gradcheck(call, inputs)
    assert gradgradcheck(call, inputs, fast_mode=True)


def simplex(x):
    sums = x.sort(descending=True).values.cumsum(-1) - 1
    counts = torch.arange(1, x.shape[-1] + 1, device=x.device)
    return (x - (sums / counts).amax(-1, keepdim=True)).relu()


def test_rounding_in_the_users_functions_does_not_stop_the_solver(device):
    z = 1e-3 * torch.randn(32, 8, dtype=torch.float64, device=device)
    assert_close(prox(z, torch.sum, 0.3, simplex), simplex(z))
    x = prox(z, lambda x: (1 + x * x).log().sum(), 0.3)
    assert_close(0.3 * (z - x), 2 * x / (1 + x * x), atol=1e-14, rtol=0)


def test_a_barrier_keeps_the_solver_inside_its_domain(device):
    z = torch.tensor([0.01, 1.0, 30.0], dtype=torch.float64, device=device)
    assert_close(prox(z, lambda x: -x.log().sum()), (z + (z * z + 4).sqrt()) / 2)


def test_an_infinite_gradient_passes_through_for_the_scaler(device):
    z = torch.randn(3, device=device, requires_grad=True)
    prox(z, lambda x: x.pow(4).sum()).backward(torch.full_like(z, torch.inf))
    assert not z.grad.isfinite().any()


@pytest.mark.parametrize(
    ("layer", "error", "message"),
    [
        (Prox(lambda x: x.abs().sum()), RuntimeError, "must be smooth"),
        (Prox(lambda x: x.pow(4).sum(), max_iterations=2), RuntimeError, "did not converge"),
        (Prox(lambda x: x.square()), ValueError, "scalar"),
        (Prox(lambda x: x.log().sum()), ValueError, "not finite"),
        (Prox(torch.sum, project=torch.sum), ValueError, "its input's shape"),
    ],
)
def test_failures_are_never_silent(layer, error, message):
    with pytest.raises(error, match=message):
        layer(torch.tensor([0.3, -2.0, 5.0]))


def test_a_problem_without_a_minimum_raises(device):
    with pytest.raises(RuntimeError, match="did not converge"):
        prox(torch.randn(50, 4, device=device), lambda x: -x.square().sum())


def test_a_tiny_input_is_not_taken_for_its_own_solution(device):
    z = torch.randn(8, device=device)
    assert_close(prox(z * 2.0**-83, lambda x: x.square().sum() / 2) * 2.0**83, z / 2)


@pytest.mark.parametrize("transformed", [False, True])
@pytest.mark.parametrize("below", [0.1, None])
def test_a_branch_that_only_the_solution_takes(below, transformed, device):
    z, above = torch.tensor([0.0, 5.0], dtype=torch.float64, device=device)
    below = below and torch.full_like(above, below)

    def solution(above):
        def regularizer(x):
            weight = above if x > 1 else 0 if below is None else below
            return (x - 3).square() + weight * (x - 1).square()

        return prox(z, regularizer)

    if transformed:
        slope, x = torch.func.grad_and_value(solution)(above)
    else:
        x = solution(above.requires_grad_())
        (slope,) = torch.autograd.grad(x, above)
    assert_close((x.item(), slope.item()), (16 / 13, -6 / 169))


def test_a_projection_that_reads_its_radius_only_outside_the_ball(device):
    def call(z, radius):
        def ball(x):
            return x if x.norm() <= 1 else radius * sphere(x)

        return prox(z, lambda x: (x - 3).square().sum(), 1.0, ball)

    z = torch.tensor([0.1, -0.2], dtype=torch.float64, device=device, requires_grad=True)
    assert gradcheck(call, (z, z.new_ones((), requires_grad=True)))


def test_functions_may_work_in_place(device):
    def call(z, in_place):
        relu, elu = nn.ReLU(in_place), nn.ELU(inplace=in_place)
        x = prox(z, lambda x: elu(x).diff().square().sum(), 1.0, relu)
        return x, torch.autograd.grad(x.square().sum(), z)

    z = torch.tensor([-3.0, 1.0, 2.0], dtype=torch.float64, device=device, requires_grad=True)
    assert_close(call(z, in_place=True), call(z, in_place=False))
    assert z.tolist() == [-3, 1, 2]


class Scale(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, weight):
        return weight * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return weight * grad, (x * grad).sum()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("is_optimised", [False, True])
def test_a_gradient_is_refused_rather_than_lost(is_optimised):
    z, weight = torch.randn(2, 3), torch.ones((), requires_grad=True)
    scripted = torch.jit.script(Softplus(3))
    for regularizer, project in [
        (scripted, None),
        (lambda x: 2 * scripted(x), None),
        (torch.sum, lambda x: Scale.apply(x, weight)),
    ]:
        with torch.jit.optimized_execution(is_optimised):
            with pytest.raises(ValueError, match="TorchScript"):
                prox(z, regularizer, 1.0, project)
            with torch.no_grad():
                prox(z, regularizer, 1.0, project)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_frozen_torchscript_is_refused_rather_than_taken_for_linear():
    z = torch.randn(2, 3, requires_grad=True)
    scripted = torch.jit.script(Softplus(3).requires_grad_(False))
    for _ in range(3):  # by then TorchScript has optimised it
        scripted(z)
    with pytest.raises(ValueError, match="through TorchScript"):
        prox(z, scripted).sum().backward()


@pytest.mark.parametrize(
    "functions",
    [
        lambda w: (lambda x: Scale.apply(x, w).square().sum(), None),
        lambda w: (lambda x: torch.vmap(lambda row, w: w * row @ row, (0, None))(x, w).sum(), None),
        lambda w: (torch.sum, lambda x: Scale.apply(sphere(x), w.clone())),
    ],
    ids=["Function", "vmap", "cloned"],
)
def test_gradients_pass_through_functions_and_transforms(functions, device):
    def call(z, weight):
        regularizer, project = functions(weight)
        return prox(z, regularizer, 1.0, project)

    z = torch.randn(2, 3, dtype=torch.float64, device=device, requires_grad=True)
    assert gradcheck(call, (z, z.new_full((), 0.7, requires_grad=True)), fast_mode=True)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("changed", ["weight", "bound"])
def test_a_function_that_changed_before_the_backward_pass_is_refused(changed, create_graph, device):
    z = torch.tensor([1.0, 9.0], device=device, requires_grad=True)
    settings = {"weight": 1.0, "bound": 2.0}
    layer = Prox(
        lambda x: settings["weight"] * x.square().sum(),
        1.0,
        lambda x: x.clamp(max=settings["bound"]),
    )
    x = layer(z).sum()
    assert_close(torch.autograd.grad(x, z, retain_graph=True)[0], z.new_tensor([1 / 3, 0]))
    settings[changed] *= 1.01
    with pytest.raises(RuntimeError, match="they have changed"):
        torch.autograd.grad(x, z, create_graph=create_graph)


def test_a_tensor_that_is_cached_at_its_first_use_keeps_its_graph(device):
    z = torch.randn(5, 4, device=device)
    probabilities = torch.rand(4, device=device, requires_grad=True)

    def gradient(is_cached):
        prior = torch.distributions.Categorical(probs=probabilities)
        if is_cached:
            assert prior.logits.requires_grad
        x = prox(z, lambda x: -(x.softmax(1) * prior.logits).sum())
        return torch.autograd.grad(x.square().sum() + prior.logits[0], probabilities)

    assert_close(gradient(is_cached=False), gradient(is_cached=True))


def test_activations_may_be_saved_in_a_lower_precision(device):
    z = torch.randn(5, 4, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
        x = prox(z, lambda x: x.square().sum())
    assert_close(torch.autograd.grad(x.sum(), z)[0], torch.full_like(z, 1 / 3), atol=1e-2, rtol=0)
