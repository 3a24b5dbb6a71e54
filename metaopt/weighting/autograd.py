"""Weightings in an ordinary multi-task loop."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from metaopt._eager import eager
from metaopt.data.tasks import Tasks
from metaopt.distributed.ranks import Group, GroupChoice
from metaopt.ops.library import compute_dtype
from metaopt.ops.precision import no_autocast
from metaopt.weighting.combination import Weighting, check_weighting, solve
from metaopt.weighting.joint_backward import JointBackward, Split
from metaopt.weighting.loss_gradients import (
    jacobian_of,
    rows_of,
    split_like,
    weighted_row,
    would_round_weights,
)
from metaopt.weighting.simol import SIMOL
from metaopt.weighting.solver import Solver


@eager
def backward(
    losses: Tensor | Sequence[Tensor],
    params: Tensor | Iterable[Tensor],
    weighting: Weighting,
    *,
    tasks: Tasks | Tensor | None = None,
    retain_graph: bool = False,
    split: Split | None = None,
    heads: Tensor | Iterable[Tensor] = (),
    process_group: GroupChoice = None,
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
        split: What the ranks of `torch.distributed` divide among them: the "tasks", or each task's
            "data". With a `process_group` it is "tasks" by default; otherwise it must be given.
        heads: Across ranks, the other parameters that the losses of any rank depend on.
        process_group: As for a `Learner`.

    Example:
        >>> from metaopt.weighting import MGDA
        >>> w = torch.zeros(2, requires_grad=True)
        >>> backward([2 * w[0], w[1]], [w], MGDA())
        tensor([0.2000, 0.8000])
        >>> w.grad
        tensor([0.4000, 0.8000])
    """
    check_weighting(weighting)
    if split not in (None, *get_args(Split)):
        raise ValueError(f"split must be one of {get_args(Split)} or None, not {split!r}")
    if (ranks := Group(process_group).ranks()) is None:
        if not (scalars := _scalars(losses)):
            raise ValueError("losses is empty")
        with torch.enable_grad(), no_autocast(scalars[0]):
            return _backward(scalars, _shared(params), weighting, tasks, retain_graph)

    with ranks.reporting_failure():
        if split is None and process_group is None:
            raise ValueError(
                'say what the ranks divide among them: split="data" if each has the same tasks on '
                'its own data, or split="tasks". For this rank alone, pass process_group="local"'
            )
        shared = _shared(params)
        others = list(dict.fromkeys([*shared, *_trainable("heads", heads)]))[len(shared) :]
        joint = JointBackward(ranks, split or "tasks", _scalars(losses), shared, others)
    with torch.enable_grad(), no_autocast(shared[0]):
        return joint(weighting, tasks)


def _backward(
    losses: list[Tensor],
    shared: list[Tensor],
    weighting: Weighting,
    tasks: Tasks | Tensor | None,
    retain_graph: bool,
) -> Tensor:
    vector = torch.stack(losses)
    like, is_rounded = vector.detach().to(compute_dtype(vector.dtype)), would_round_weights(losses)

    def accumulate(weights: Tensor, exact: Tensor | None) -> None:
        # Rounded weights would undo the balance between gradients that nearly cancel.
        with ExitStack() as hooks:
            parts = [] if exact is None else split_like(exact, shared)
            for param, part in zip(shared, parts, strict=False):
                hooks.enter_context(param.register_hook(partial(_replaced, part)))
            vector.backward(weights.to(vector), retain_graph=retain_graph)

    if not isinstance(weighting, SIMOL):
        # A constant stands for a task that this batch lacks. MGDA would give it all the weight.
        is_ours = isinstance(weighting, Solver)
        present = [i for i, loss in enumerate(losses) if loss.requires_grad or not is_ours]
        jacobian = jacobian_of([losses[index] for index in present], shared)
        solved = solve(weighting, [[jacobian]])[0]
        found, absent = iter(solved.to(like)), like.new_zeros(())
        weights = torch.stack([next(found) if i in present else absent for i in range(len(losses))])
        accumulate(weights, solved.to(jacobian) @ jacobian if is_rounded else None)
        return weights

    known = torch.arange(len(vector), device=vector.device) if tasks is None else tasks
    if len(known) != len(vector):
        raise ValueError(f"there are {len(vector)} losses, but {len(known)} tasks")
    proposal = weighting.propose(known)
    weights = proposal.weights.to(like)
    direction = weighted_row(losses, weights, shared)
    products = [row @ direction for row in rows_of(losses, shared)]
    accumulate(weights, direction if is_rounded else None)
    proposal.learn(torch.stack(products))
    return weights


def _replaced(exact: Tensor, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None or gradient.is_sparse else exact


def _scalars(losses: Tensor | Sequence[Tensor]) -> list[Tensor]:
    if isinstance(losses, Tensor) and losses.ndim != 1:
        raise ValueError(f"losses must have one entry for each task, not shape {(*losses.shape,)}")
    with torch.enable_grad():
        scalars = list(losses)
        for index, loss in enumerate(scalars):
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                found = tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
                raise ValueError(f"losses[{index}] must be a tensor of one number, not {found}")
        node = losses.grad_fn if isinstance(losses, Tensor) else None
        if node is not None and node.name() == "StackBackward0":
            # Stacking has made the constants among them look like the others.
            pairs = zip(scalars, node.next_functions, strict=True)
            scalars = [loss if source else loss.detach() for loss, (source, _) in pairs]
        return [loss.reshape(()) for loss in scalars]


def _trainable(name: str, params: Tensor | Iterable[Tensor]) -> list[Tensor]:
    given = [params] if isinstance(params, Tensor) else list(params)
    for param in given:
        if not isinstance(param, Tensor):
            raise TypeError(f"{name} must hold tensors, not {type(param).__name__}")
    return [param for param in dict.fromkeys(given) if param.requires_grad]


def _shared(params: Tensor | Iterable[Tensor]) -> list[Tensor]:
    if not (trainable := _trainable("params", params)):
        raise ValueError(
            "params holds no tensor that requires gradients. A generator such as "
            "model.parameters() is empty after its first use"
        )
    return trainable
