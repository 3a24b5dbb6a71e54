"""Trust-region Newton steps for the reduced CCA objective; see `csrc/core/cca_newton.h`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from metaopt.ops.cca_coordinates import curvature
from metaopt.ops.cca_curvature import Curvature
from metaopt.ops.cca_objective import Point, Problem, inner

MAX_STEPS = 1000
MAX_PRODUCTS = 1000
# Below this residual, a step that makes no progress ends the solve.
POLISHED_RESIDUAL = 1e-7
# Above this residual, a solve has failed. Only one that has spent half its steps, crawling along
# an almost level valley, settles for it.
ACCEPTABLE_RESIDUAL = 1e-5
# The first step's bound, as a share of the top variates. A longer one can leave the start's basin.
FIRST_MOVE = 0.2
# A solution that moves this many times as far as its input is taken to have no derivative.
MAX_SENSITIVITY = 1e3
DAMPINGS = (0.0, 1e-2, 1.0, 1e2, 1e4)


class Step(NamedTuple):
    x: Tensor
    decrease: float
    length: float
    converged: bool


def conjugate_gradients(
    model: Curvature, rhs: Tensor, radius: float, tolerance: float, damping: float = 0.0
) -> Step:
    """Solve `(H + damping) x = rhs`, stopping at `radius` in the preconditioner's norm.

    Steihaug, "The conjugate gradient method and trust regions in large scale optimization", 1983.
    """
    residual = model.to_residual(rhs)
    direction = model.precondition(residual)
    x = torch.zeros_like(direction)
    rz = dd = model.inner(residual, direction)
    target, xx, xd, decrease = tolerance**2 * rz, 0.0, 0.0, 0.0
    for _ in range(MAX_PRODUCTS):
        if not rz > target:
            return Step(model.to_step(x), decrease, math.sqrt(xx), True)
        product = model.hessian(direction, damping)
        bend = model.inner(product, direction)
        to_boundary = (math.sqrt(xd * xd + dd * max(radius**2 - xx, 0.0)) - xd) / dd
        inside = bend * to_boundary > rz
        alpha = rz / bend if inside else to_boundary
        x.add_(direction, alpha=alpha)
        decrease += alpha * (rz - alpha * bend / 2)
        if not inside:
            return Step(model.to_step(x), decrease, radius, False)
        xx += alpha * (2 * xd + alpha * dd)
        z = model.precondition(residual.sub_(product, alpha=alpha))
        previous, rz = rz, model.inner(residual, z)
        beta = rz / previous
        xd, dd = beta * (xd + alpha * dd), rz + beta * beta * dd
        direction = z.add_(direction, alpha=beta)
    return Step(model.to_step(x), decrease, math.sqrt(xx), False)


def _predicted_step(model: Curvature, rhs: Tensor) -> Tensor:
    """`H^-1 rhs` as the preconditioner has it."""
    return model.to_step(model.precondition(model.to_residual(rhs)))


def _first_radius(model: Curvature, point: Point) -> float:
    step = _predicted_step(model, point.gradient)
    moved = point.top_variates(step)
    length, size = math.sqrt(inner(point.gradient, step)), math.sqrt(inner(moved, moved))
    most = FIRST_MOVE * math.sqrt(moved.shape[1])
    return length * most / size if size > most else length


def minimize(problem: Problem, start: Tensor) -> tuple[Point, int]:
    """Descend from `start` to a stationary point; also return the number of steps."""
    point, model, steps = Point(problem, start), None, 0
    radius, tolerance = 0.0, problem.tolerance
    first, noise = point.residual, 1e-13 * problem.rank
    while point.residual > tolerance and steps < MAX_STEPS:
        if steps >= MAX_STEPS // 2 and point.residual <= ACCEPTABLE_RESIDUAL:
            break
        model, steps = model or curvature(point), steps + 1
        if steps == 1:
            radius = _first_radius(model, point)
        forcing = max(min(0.2, math.sqrt(point.residual / first)), 0.3 * tolerance / point.residual)
        step = conjugate_gradients(model, -point.gradient, radius, forcing)
        trial = Point(problem, point.b + step.x)
        if point.residual <= POLISHED_RESIDUAL and not trial.residual < 0.9 * point.residual:
            break
        if point.value - trial.value + noise < 0.25 * (step.decrease + noise):
            # Rotations make curved valleys. A straight step climbs the wall; this one comes down.
            correction = conjugate_gradients(
                curvature(trial), -trial.gradient, step.length / 2, 0.2
            )
            trial = Point(problem, trial.b + correction.x)
        agreement = (point.value - trial.value + noise) / (step.decrease + noise)
        if agreement > 0.7:
            radius = max(radius, 2 * step.length)
        elif not agreement > 0.25:
            radius = step.length / 3
        if agreement > 0.01:
            point, model = trial, None
    return point, steps


def solve_hessian(point: Point, rhs: Tensor, tolerance: float) -> Tensor:
    """`H^-1 rhs`, damped only where the solution has no derivative."""
    size = float(rhs.norm()) or 1.0
    model, rhs = curvature(point), rhs / size  # A loss's scale could leave float32's range.
    radius = MAX_SENSITIVITY * math.sqrt(inner(rhs, _predicted_step(model, rhs)))
    for damping in DAMPINGS:
        step = conjugate_gradients(model, rhs, radius, tolerance, damping * model.problem.mu)
        if step.converged:
            return step.x * size
    return torch.zeros_like(rhs)
