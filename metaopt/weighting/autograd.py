"""Weightings in an ordinary multi-task loop."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from metaopt.data.tasks import Tasks
from metaopt.ops.library import compute_dtype
from metaopt.ops.precision import no_autocast
from metaopt.weighting.combination import Weighting, check_weighting, solve
from metaopt.weighting.simol import SIMOL
from metaopt.weighting.solver import Solver


def backward(
    losses: Tensor | Sequence[Tensor],
    params: Tensor | Iterable[Tensor],
    weighting: Weighting,
    *,
    tasks: Tasks | Tensor | None = None,
    retain_graph: bool = False,
) -> Tensor:
    """Takes the place of `losses.mean().backward()`, and returns the weights that it used instead.

    It costs one backward pass for each loss, and one for their weighted sum (two under `SIMOL`).
    As with any `backward`, gradients add to `.grad`, and reach everything the losses depend on.

    Args:
        losses: One for each task, as a vector or a sequence of scalars.
        params: The parameters in which conflict is measured: all, or those that the tasks share.
        weighting: `SIMOL`, or a function from the Gram matrix to weights.
        tasks: What `SIMOL` knows the tasks by: a `Tasks`, integer ids or a matrix of features. By
            default a task's id is its place in `losses`.
        retain_graph: Whether to keep the graph for another pass.

    Example:
        >>> from metaopt.weighting import MGDA
        >>> w = torch.zeros(2, requires_grad=True)
        >>> backward([2 * w[0], w[1]], [w], MGDA())
        tensor([0.2000, 0.8000])
        >>> w.grad
        tensor([0.4000, 0.8000])
    """
    check_weighting(weighting)
    scalars, shared = _scalars(losses), _trainable(params)
    with torch.enable_grad(), no_autocast(scalars[0]):
        vector = torch.stack(scalars)
        if not isinstance(weighting, SIMOL):
            # A constant stands for a task that this batch lacks. MGDA would give it all the weight.
            is_ours = isinstance(weighting, Solver)
            present = [i for i, loss in enumerate(scalars) if loss.requires_grad or not is_ours]
            jacobian = _jacobian([scalars[index] for index in present], shared)
            found = iter(solve(weighting, [[jacobian]])[0].to(vector))
            absent = vector.new_zeros(())
            weights = torch.stack(
                [next(found) if i in present else absent for i in range(len(vector))]
            )
            vector.backward(weights, retain_graph=retain_graph)
            return weights

        known = torch.arange(len(vector), device=vector.device) if tasks is None else tasks
        if len(known) != len(vector):
            raise ValueError(f"there are {len(vector)} losses, but {len(known)} tasks")
        proposal = weighting.propose(known)
        weights = proposal.weights.to(vector)
        direction = next(_gradients([weights @ vector], shared))
        products = [row @ direction for row in _gradients(scalars, shared)]
        vector.backward(weights, retain_graph=retain_graph)
        proposal.learn(torch.stack(products))
        return weights


def _scalars(losses: Tensor | Sequence[Tensor]) -> list[Tensor]:
    if isinstance(losses, Tensor) and losses.ndim != 1:
        raise ValueError(f"losses must have one entry for each task, not shape {(*losses.shape,)}")
    with torch.enable_grad():
        scalars = list(losses)
        if not scalars:
            raise ValueError("losses is empty")
        for index, loss in enumerate(scalars):
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                found = tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
                raise ValueError(f"losses[{index}] must be a tensor of one number, not {found}")
        return [loss.reshape(()) for loss in scalars]


def _trainable(params: Tensor | Iterable[Tensor]) -> list[Tensor]:
    given = [params] if isinstance(params, Tensor) else list(params)
    for param in given:
        if not isinstance(param, Tensor):
            raise TypeError(f"params must hold tensors, not {type(param).__name__}")
    trainable = [param for param in dict.fromkeys(given) if param.requires_grad]
    if not trainable:
        raise ValueError(
            "params holds no tensor that requires gradients. A generator such as "
            "model.parameters() is empty after its first use"
        )
    return trainable


def _jacobian(losses: list[Tensor], params: list[Tensor]) -> Tensor:
    for index, row in enumerate(_gradients(losses, params)):
        if index == 0:
            jacobian = row.new_empty(len(losses), len(row))
        jacobian[index] = row
    return jacobian


def _gradients(losses: list[Tensor], params: list[Tensor]) -> Iterator[Tensor]:
    """Each loss's gradient as one vector, which is zero where the loss has none."""
    is_reached = False
    for loss in losses:
        found: Sequence[Tensor | None] = [None] * len(params)
        if loss.requires_grad:
            found = torch.autograd.grad(loss, params, retain_graph=True, allow_unused=True)
        is_reached |= any(gradient is not None for gradient in found)
        pairs = zip(params, found, strict=True)
        parts = [torch.zeros_like(p) if g is None else g.to_dense() for p, g in pairs]
        reals = [torch.view_as_real(p.resolve_conj()) if p.is_complex() else p for p in parts]
        row = torch.cat([part.flatten() for part in reals])
        yield row.to(compute_dtype(row.dtype))
    if not is_reached:
        raise ValueError("no loss depends on any of params")
