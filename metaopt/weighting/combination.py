"""Applies any weighting to the tasks' gradients, at one point or at both of STORM's."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor, nn

from metaopt.data.tasks import Tasks
from metaopt.engines.randomness import is_rehearsal, rehearsal
from metaopt.ops.precision import no_autocast
from metaopt.weighting.jacobian import Jacobian, first_part, gram, weigh
from metaopt.weighting.simol import SIMOL
from metaopt.weighting.solver import Solver

GramWeighting: TypeAlias = Callable[[Tensor], Tensor]
Weighting: TypeAlias = SIMOL | GramWeighting
"""`SIMOL`, or any function from the `[T, T]` Gram matrix of the gradients to `[T]` weights."""

Directions: TypeAlias = list[list[Tensor | None]]
Commit: TypeAlias = Callable[[Tensor | None], None]


def check_weighting(weighting: object) -> None:
    if isinstance(weighting, type):
        raise TypeError(f"weighting must be an instance: write {weighting.__name__}()")
    if not callable(weighting):
        raise TypeError(
            "weighting must be one of metaopt.weighting's, or a function from a Gram matrix to "
            f"weights, not {weighting!r}"
        )
    # These map a square matrix to a vector too, but would take it for the gradients themselves.
    kind = type(weighting)
    bases = {base.__name__ for base in kind.__mro__ if base.__module__.startswith("torchjd.")}
    if "Aggregator" in bases:
        raise TypeError(f"this is an aggregator: pass TorchJD's {kind.__name__}Weighting instead")
    if "ExcessMTLWeighting" in bases:
        raise TypeError("TorchJD's ExcessMTLWeighting does not work from a Gram matrix")


def combine(
    weighting: Weighting, tasks: Tasks, jacobians: Sequence[Jacobian], may_learn: bool
) -> tuple[Directions, Commit]:
    """The weighted gradient at each point, of which the first is the current one.

    Also returns the call that lets SIMOL advance, unless its flag says that the step was skipped.
    """
    with no_autocast(first_part(jacobians[0])):
        if not isinstance(weighting, SIMOL):
            weights = solve(weighting, jacobians, may_learn)
            return [weigh(*pair)[0] for pair in zip(jacobians, weights, strict=True)], learn_nothing
        proposal = weighting.propose(tasks)
        current, products = weigh(jacobians[0], proposal.weights, has_products=may_learn)
        previous = [weigh(jacobian, proposal.weights)[0] for jacobian in jacobians[1:]]
        learn = partial(proposal.learn, products) if may_learn else learn_nothing
        return [current, *previous], learn


def solve(
    weighting: GramWeighting, jacobians: Sequence[Jacobian], may_learn: bool = True
) -> Tensor:
    """The weights for each point's gradients, all with the same random draws."""
    grams = torch.stack([gram(jacobian) for jacobian in jacobians])
    if not isinstance(weighting, Solver):
        grams = grams.to(first_part(jacobians[0]))  # a device without float64 has it on the CPU
    return solve_grams(weighting, grams, grams.dtype, may_learn)


def solve_grams(
    weighting: GramWeighting, grams: Tensor, dtype: torch.dtype, may_learn: bool
) -> Tensor:
    """Like `solve`, from the Gram matrices of gradients of that `dtype`."""
    if isinstance(weighting, Solver):
        weights: Tensor = weighting(grams)
        return weights
    grams = grams.to(dtype)  # as other libraries' weightings expect
    # One of those may raise on a step that has to be skipped, or remember it.
    if not grams.isfinite().all():
        return torch.full_like(grams[:, 0], math.nan)
    previous = []
    for matrix in grams[1:]:
        with rehearsal(grams.device):
            previous.append(_call(weighting, matrix, may_learn=False))
    return torch.stack([_call(weighting, grams[0], may_learn and not is_rehearsal()), *previous])


def _call(weighting: GramWeighting, matrix: Tensor, may_learn: bool) -> Tensor:
    if not may_learn and isinstance(weighting, nn.Module):
        weighting = copy.deepcopy(weighting)  # some learn from every call
    weights = weighting(matrix)
    if not isinstance(weights, Tensor) or weights.shape != matrix.shape[:1]:
        found = tuple(weights.shape) if isinstance(weights, Tensor) else type(weights).__name__
        raise ValueError(
            f"the weighting must return one weight for each of {len(matrix)} tasks, not {found}"
        )
    return weights.detach().to(matrix)


def learn_nothing(skip: Tensor | None) -> None:
    pass
