"""The fused inner loops of an MLP whose adapting weights lie in subspaces."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metaopt.ops.library import compute_dtype, without_autograd
from metaopt.ops.mlp import ADAPTING, FIXED, FusedMlp, Goal, Results, roles_of

_mlp_subspaces = without_autograd("mlp_subspaces")


class SubspaceSteps(NamedTuple):
    """The steps on a task's coordinates, and the temperature at which its subspaces compete."""

    subspaces: int
    dim: int
    rate: float
    has_safeguard: bool
    is_first_order: bool
    temperature: float


def adapt_in_subspaces(
    plan: FusedMlp,
    points: Sequence[Sequence[Tensor]],
    support: tuple[Tensor, Tensor],
    query: tuple[Tensor | None, Tensor | None],
    *,
    bases: Mapping[int, int],
    factor: int | None,
    rule: SubspaceSteps,
    positions: Tensor | None,
    steps: int,
    batch_rows: int,
    seed: int,
    draw: int,
    per_task: bool,
    reaches_inputs: bool,
    share: float,
) -> tuple[Results, Tensor]:
    """Like `FusedMlp.adapt`, in every subspace: one launch fits them, and one uses the fits.

    Args:
        bases: For the index of each tensor that adapts, that of its `[subspaces, dim, ...]` basis.
        factor: The index of the steps' rates, `[subspaces, dim]`, or of their matrices.

    Returns:
        For `Goal.META_GRADIENT`, the results and how many tasks each subspace is best for. For
        `Goal.ADAPTED_WEIGHTS`, the support losses, `[tasks, subspaces]`, as the values, and the
        coordinates. For `Goal.QUERY_OUTPUTS`, the best subspaces' outputs, as the values and again.
    """
    _, (kind, is_mean, loss_scale, ignore_index), goal, query_scale, *_ = plan.network
    factors = [] if factor is None else [point[factor] for point in points]
    is_diagonal = bool(factors) and factors[0].dim() == 2
    found, fault = _mlp_subspaces(
        [point[bases.get(index, index)] for point in points for index in plan.tensors],
        [own.detach().diag_embed() for own in factors] if is_diagonal else factors,
        *(plan.codes, plan.constants, *support, *query, positions, int(goal)),
        *(int(kind), is_mean, loss_scale, ignore_index, query_scale, *rule),
        *(steps, batch_rows, seed, draw, per_task, reaches_inputs, share),
    )
    plan.check(fault, "whose task was given no gradient")
    if goal is Goal.QUERY_OUTPUTS:
        return Results(plan.outputs(found[0]), [], []), found[0]
    if goal is Goal.ADAPTED_WEIGHTS:
        return Results(found[0], [], []), found[1]

    remaining, by_subspace = iter(found[2:]), int(per_task)
    gradients: list[list[Tensor | None]] = [[None] * len(point) for point in points]
    for gradient in gradients:
        for index in plan.trained:
            own = next(remaining)
            gradient[bases.get(index, index)] = own if index in bases else own.sum(by_subspace)
    for gradient in gradients if factor is not None else ():
        own = next(remaining)
        gradient[factor] = own.diagonal(0, -2, -1) if is_diagonal else own  # type: ignore[index]
    return Results(found[0], gradients, [own.sum(1) for own in remaining]), found[1]


@torch.library.register_fake("metaopt::mlp_subspaces")
def _(
    starts: list[Tensor], factors: list[Tensor], codes: list[int], *arguments: Any
) -> tuple[list[Tensor], Tensor]:
    _, x, _, query_x, _, _, goal, *_, per_task, reaches_inputs, _ = arguments
    count, dim = arguments[12:14]
    shapes: list[tuple[int, ...]] = [(count,), (count, dim)]
    if goal == Goal.QUERY_OUTPUTS:
        shapes = [(query_x.shape[1], codes[-5])]
    elif goal == Goal.META_GRADIENT:
        roles = roles_of(codes)
        shapes = [(), (count,)]
        for start, role in zip(starts, roles * (len(starts) // len(roles)), strict=True):
            if role != FIXED:
                shapes.append(start.shape if role == ADAPTING else (count, *start.shape))
        shapes += [factor.shape for factor in factors]
        shapes += [(count, own.shape[1], codes[0]) for own in (x, query_x) if reaches_inputs]
    tasks, dtype = x.shape[:1] if per_task else (), compute_dtype(starts[0].dtype)
    results = [x.new_empty((*tasks, *shape), dtype=dtype) for shape in shapes]
    return results, x.new_empty((), dtype=torch.int32)
