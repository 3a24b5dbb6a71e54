"""MGDA, CAGrad and PCGrad against SciPy and transcriptions, on kernels and on torch operations."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import minimize

from metaopt.ops import weighting as operators
from metaopt.ops.library import operators as native
from metaopt.weighting import MGDA, CAGrad, PCGrad
from tests.helpers import assert_equal
from tests.weighting import oracles

SOLVERS = [MGDA(), CAGrad(), PCGrad()]
FAMILIES = {
    "independent": lambda g, _: g,
    "aligned": lambda g, rng: g + rng.standard_normal(g.shape[1]),
    "few dimensions": lambda g, _: g[:, :3] + 0.5,
    "ill-conditioned": lambda g, _: (g + 0.5) * np.logspace(0, -8, g.shape[1]),
    "one zero": lambda g, _: np.vstack([0 * g[:1], g[1:] + 0.3]),
    "all zero": lambda g, _: 0 * g,
    "duplicates": lambda g, rng: (g + 0.3)[rng.integers(len(g) // 2 + 1, size=len(g))],
    "near duplicates": lambda g, rng: g[rng.integers(len(g) // 2 + 1, size=len(g))] + 1e-7 * g,
    "opposite": lambda g, _: np.vstack([g[:-1] + 1, -(g[:1] + 1)]),
    "opposite up to rounding": lambda g, _: np.vstack([g[:-1], np.float32(-0.3 * g[:1])]),
    "collinear": lambda g, _: np.outer(g[:, 0] + 1, g[0]),
    "tiny": lambda g, _: (g + 0.3) * 1e-140,
    "huge": lambda g, _: (g + 0.3) * 1e140,
    "tiny and huge": lambda g, rng: (g + 0.3) * 10 ** rng.uniform(-6, 6, (len(g), 1)),
}
COUNTS = [1, 2, 3, 8, 33, 100, 256]


@cache
def problem(family, count, c=0.5):
    """Gradients, the same in units of the longest, and the two minima in those units."""
    rng = np.random.default_rng(count)
    gradients = FAMILIES[family](rng.standard_normal((count, min(count + 5, 70))), rng)
    unit = gradients / (np.linalg.norm(gradients, axis=1).max() or 1)
    nearest = oracles.nearest_in_hull(unit) @ unit
    return gradients, unit, nearest @ nearest, oracles.cagrad_minimum(unit, c)


def solve(solver, gradients, device="cpu", dtype=torch.float64, **options):
    rows = torch.from_numpy(gradients).to(device, dtype)
    weights = solver(rows @ rows.T, **options)
    assert (weights.dtype, weights.device) == (dtype, rows.device)
    return weights.double().cpu().numpy()


def assert_is_mgda(weights, gradients, minimum, tolerance=1e-12):
    direction, norms = weights @ gradients, np.linalg.norm(gradients, axis=1)
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1, abs=tolerance)
    assert direction @ direction == pytest.approx(minimum, abs=tolerance)
    # No task gains less than the direction's squared norm, so none is in conflict with it.
    extent = weights @ norms
    shortfall = direction @ direction - gradients @ direction
    assert (shortfall <= tolerance * extent * (norms + extent)).all()


def assert_is_cagrad(weights, gradients, minimum, c=0.5, tolerance=2e-7):
    """The direction is feasible, and its worst task's gain meets the dual's minimum."""
    direction, mean = weights @ gradients, gradients.mean(0)
    assert np.linalg.norm(direction - mean) <= c * np.linalg.norm(mean) + tolerance
    assert (gradients @ direction).min() == pytest.approx(minimum, abs=tolerance)


def check_all(family, count, device):
    gradients, unit, mgda, cagrad = problem(family, count)
    assert_is_mgda(solve(MGDA(), gradients, device), unit, mgda)
    assert_is_cagrad(solve(CAGrad(), gradients, device), unit, cagrad)
    if count <= 33:
        order = torch.rand(count, count).argsort()
        found = solve(PCGrad(), gradients, device, order=order) @ unit
        np.testing.assert_allclose(found, oracles.pcgrad(unit, order.tolist()), atol=1e-12)


@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_match_the_oracles(family, kernel_device):
    for count in COUNTS:
        check_all(family, count, kernel_device)


@pytest.mark.parametrize("family", FAMILIES)
def test_torch_operations_match_the_oracles(family, device, monkeypatch):
    monkeypatch.setattr(operators, "has_kernels", lambda _: False)
    for count in COUNTS[:5]:
        check_all(family, count, device)


@pytest.mark.sanitize
@pytest.mark.parametrize("count", [5, 100, 256])
def test_every_task_can_be_a_member(count, device):
    gradients = np.random.default_rng(0).standard_normal((count, 8 * count)) / np.sqrt(8 * count)
    nearest = oracles.nearest_in_hull(gradients) @ gradients
    weights = solve(MGDA(), gradients, device)
    assert_is_mgda(weights, gradients, nearest @ nearest)
    assert weights.all()
    order = torch.randperm(count)
    found = solve(PCGrad(), gradients, device, order=order) @ gradients
    np.testing.assert_allclose(found, oracles.pcgrad(gradients, [order.tolist()] * count))


@pytest.mark.parametrize("c", [0.1, 0.5, 1.0, 3.0])
def test_cagrad_is_the_papers_formula(c):
    gradients = problem("aligned", 8)[1]
    mean = gradients.mean(0)
    radius = c * np.linalg.norm(mean)
    best = minimize(
        lambda w: w @ gradients @ mean + radius * np.linalg.norm(w @ gradients),
        np.full(8, 1 / 8),
        bounds=[(0, 1)] * 8,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-14,
    ).x
    expected = mean + radius * best @ gradients / np.linalg.norm(best @ gradients)
    np.testing.assert_allclose(solve(CAGrad(c), gradients) @ gradients, expected, atol=1e-6)


def test_cagrad_moves_between_opposite_tasks_with_small_weights():
    gradients = np.array([[1.0, 0.0], [-1.0, 0.0], [0.3, 3.0]])
    weights = solve(CAGrad(), gradients)
    np.testing.assert_allclose(weights @ gradients, [0, 1], atol=1e-12)
    assert abs(weights).max() < 1


def test_cagrad_without_a_radius_is_the_mean():
    assert_equal(CAGrad(0)(torch.eye(4)), torch.full((4,), 0.25))


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("tiny", "huge")])
def test_float32_matrices_are_solved_to_their_own_precision(family):
    for count in COUNTS:
        gradients, unit, mgda, cagrad = problem(family, count)
        assert_is_mgda(solve(MGDA(), gradients, dtype=torch.float32), unit, mgda, 1e-6)
        # CAGrad's objective holds a square root, which is steep where the hull holds the origin.
        weights = solve(CAGrad(), gradients, dtype=torch.float32)
        assert_is_cagrad(weights, unit, cagrad, tolerance=1e-6 if mgda > 1e-4 else 1e-3)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    arrays(np.int8, st.tuples(st.integers(1, 9), st.integers(1, 4)), elements=st.integers(-2, 2)),
    st.sampled_from([0.2, 0.5, 1.0, 2.0]),
)
def test_lattice_points_with_their_many_ties(points, c):
    gradients = points / 4
    nearest = oracles.nearest_in_hull(gradients) @ gradients
    assert_is_mgda(solve(MGDA(), gradients), gradients, nearest @ nearest)
    minimum = oracles.cagrad_minimum(gradients, c)
    assert_is_cagrad(solve(CAGrad(c), gradients), gradients, minimum, c, tolerance=1e-6)


@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
class TestEverySolver:
    def test_ignores_the_scale(self, solver, device):
        rows = torch.randn(9, 12, device=device)
        results = []
        for scale in (1, 2.0**-100, 2.0**100):
            torch.manual_seed(0)
            results.append(solver(rows @ rows.T * scale))
        assert_equal(results[1:], [results[0]] * 2)

    def test_solves_a_stack_with_the_same_draws(self, solver, device):
        rows = torch.randn(2, 3, 6, 4, device=device, dtype=torch.float64)
        grams = (rows @ rows.mT).mT
        torch.manual_seed(1)
        together = solver(grams)
        torch.manual_seed(1)
        assert_equal(together[1, 2], solver(grams[1, 2]), 1e-14)

    @pytest.mark.parametrize("has_kernels", [True, False])
    @pytest.mark.parametrize("value", [torch.nan, torch.inf])
    def test_passes_on_what_is_not_finite(self, solver, value, has_kernels, device, monkeypatch):
        monkeypatch.setattr(operators, "has_kernels", lambda _: has_kernels)
        rows = torch.randn(4, 3, device=device)
        rows[2, 1] = value
        assert solver(rows @ rows.T).isnan().all()

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_takes_half_types(self, solver, dtype):
        rows = torch.randn(20, 5) + 1
        weights = solver((rows @ rows.T).to(dtype))
        assert weights.dtype == dtype
        assert 0.9 < weights.sum() < 3

    def test_names_bad_input(self, solver):
        for shape in [(3,), (3, 4), (0, 0)]:
            with pytest.raises(ValueError, match="Gram matrix"):
                solver(torch.ones(shape))
        with pytest.raises(TypeError, match="floating-point"):
            solver(torch.ones(2, 2, dtype=torch.int64))


def test_pcgrad_draws_a_fresh_order_for_every_task():
    gradients = problem("few dimensions", 8)[1]
    state = torch.get_rng_state()
    first, second = (solve(PCGrad(), gradients) @ gradients for _ in range(2))
    torch.set_rng_state(state)
    np.testing.assert_allclose(
        first, oracles.pcgrad(gradients, torch.rand(8, 8).argsort().tolist())
    )
    assert not np.allclose(first, second)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="c must"):
        CAGrad(-1)
    for order in ([0, 1], [0, 1, 1], [0, 1, 3]):
        with pytest.raises(ValueError, match="permutation"):
            PCGrad()(torch.eye(3), order)


def test_the_operators_check_their_operands(device):
    grams = torch.eye(3, dtype=torch.float64, device=device)[None]
    orders = torch.arange(3, device=device).repeat(3, 1)
    for bad in (grams[0], grams.float(), grams[:, :2], grams[:, :0, :0], grams.expand(2, 3, 3)):
        with pytest.raises(RuntimeError, match=r"grams|tasks"):
            native.hull_weights(bad, None, 1e-14)
        with pytest.raises(RuntimeError, match=r"grams|tasks"):
            native.project_conflicts(bad, orders)
    for c, resolution in ((-1.0, 1e-14), (torch.nan, 1e-14), (0.5, 0.0)):
        with pytest.raises(RuntimeError, match="must be"):
            native.hull_weights(grams, c, resolution)
    for bad in (orders[:2], orders.int()):
        with pytest.raises(RuntimeError, match="orders"):
            native.project_conflicts(grams, bad)
    assert native.project_conflicts(grams, orders + 1).isnan().all()
    torch.library.opcheck(native.hull_weights.default, (grams, 0.5, 1e-14), test_utils=CHECKS)
    torch.library.opcheck(native.project_conflicts.default, (grams, orders), test_utils=CHECKS)


CHECKS = ("test_schema", "test_faketensor")
