"""`backward` where the ranks of a process group each hold some of the tasks, or of their data."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from metaopt._backward_graph import nodes_behind
from metaopt.data.tasks import Tasks
from metaopt.distributed.ranks import Ranks
from metaopt.distributed.replica import Replica
from metaopt.distributed.roll_call import RankError
from metaopt.distributed.shares import Shares
from metaopt.weighting.across_ranks import joint_grams, joint_weights
from metaopt.weighting.combination import GramWeighting, Weighting
from metaopt.weighting.jacobian import gram
from metaopt.weighting.loss_gradients import jacobian_of, rows_of, split_like, weighted_row
from metaopt.weighting.simol import SIMOL
from metaopt.weighting.solver import Solver

Split: TypeAlias = Literal["tasks", "data"]

_replicas = WeakTensorKeyDictionary()  # by the first of the parameters


class JointBackward:
    """One call of `backward`, on one rank.

    It writes `.grad` itself. That is right under `DistributedDataParallel` too, whose hooks do not
    fire.
    """

    def __init__(
        self,
        ranks: Ranks,
        split: Split,
        losses: list[Tensor],
        shared: list[Tensor],
        heads: list[Tensor],
    ) -> None:
        self._ranks, self._splits_tasks = ranks, split == "tasks"
        self._losses, self._shared, self._heads = losses, shared, heads
        self._reached = _reached_leaves(losses)
        trained = [*shared, *heads]
        if any(not param.is_leaf or param.is_complex() for param in trained):
            raise ValueError("across ranks, params and heads must be real parameters")
        if unlisted := self._reached - set(trained):
            raise ValueError(
                f"the losses depend on {len(unlisted)} tensors that are not in params, and whose "
                "gradients would differ between ranks: pass them as heads=, the same on every rank"
            )

    def __call__(self, weighting: Weighting, tasks: Tasks | Tensor | None) -> Tensor:
        """Adds to `.grad`, and returns the weights of all tasks."""
        trained = [*self._shared, *self._heads]
        _replicas.setdefault(trained[0], Replica()).align(self._ranks, trained, may_write=False)
        jacobian = None
        if not isinstance(weighting, SIMOL):
            with self._ranks.reporting_failure():
                jacobian = jacobian_of(self._losses, self._shared, must_reach=False)
        shares = self._roll_call(type(weighting).__name__)
        if isinstance(weighting, SIMOL):
            return self._under_simol(shares, weighting, tasks)
        assert jacobian is not None
        weights = self._solve(shares, weighting, jacobian)
        own = self._own(shares, weights)
        self._accumulate(shares, own, own.to(jacobian) @ jacobian)
        return weights

    def _roll_call(self, weighting: str) -> Shares:
        trained = [*self._shared, *self._heads]
        shares = Shares(
            self._ranks,
            "weighting.backward",
            len(self._losses),
            trained,
            [param in self._reached for param in trained],
            settings=(self._splits_tasks, len(self._shared), weighting),
            note=[place for place, loss in enumerate(self._losses) if not loss.requires_grad],
        )
        if not self._splits_tasks and len(set(shares.counts)) > 1:
            raise RankError(f'split="data" needs the same tasks everywhere, not {shares.counts}')
        if not any(shares.has_gradient[: len(self._shared)]):
            raise ValueError("no loss depends on any of params")
        return shares

    def _solve(self, shares: Shares, weighting: GramWeighting, jacobian: Tensor) -> Tensor:
        if self._splits_tasks:
            grams = joint_grams(shares, [[jacobian]])
            starts = [sum(shares.counts[:rank]) for rank in range(self._ranks.size)]
            absent = {s + i for s, own in zip(starts, shares.notes, strict=True) for i in own}
        else:
            grams = gram([self._ranks.sum_(jacobian / self._ranks.size)])[None]
            absent = set.intersection(*map(set, shares.notes))
        solve = partial(joint_weights, self._ranks, weighting, dtype=shares.dtype, may_learn=True)
        weights = grams.new_zeros(len(grams[0]), dtype=shares.dtype)
        if not (absent and isinstance(weighting, Solver)):
            return weights.copy_(solve(grams)[0])
        # A constant stands for a task that this batch lacks. MGDA would give it all the weight.
        places = [place for place in range(len(weights)) if place not in absent]
        present = torch.tensor(places, device="cpu").to(shares.device, non_blocking=True)
        return weights.index_copy_(
            0, present, solve(grams[:, present][:, :, present])[0].to(weights)
        )

    def _under_simol(self, shares: Shares, simol: SIMOL, tasks: Tasks | Tensor | None) -> Tensor:
        with self._ranks.reporting_failure():
            if tasks is not None and len(tasks) != shares.count:
                raise ValueError(f"there are {shares.count} losses, but {len(tasks)} tasks")
        if tasks is None:
            tasks = torch.arange(shares.own.start, shares.own.stop, device=shares.device)
        is_described = shares.count if self._splits_tasks else self._ranks.rank == 0
        proposal = simol.propose_jointly(
            self._ranks, tasks if is_described else None, shares.device
        )
        weights = proposal.weights.to(shares.dtype)
        own = self._own(shares, weights)
        direction = self._accumulate(shares, own, weighted_row(self._losses, own, self._shared))
        products = direction.new_zeros(shares.count)
        for place, row in enumerate(rows_of(self._losses, self._shared, must_reach=False)):
            products[place] = row.to(direction) @ direction
        products = shares.placed(products) if self._splits_tasks else products / self._ranks.size
        proposal.learn(self._ranks.sum_(products))
        return weights

    def _own(self, shares: Shares, weights: Tensor) -> Tensor:
        return weights[shares.own] if self._splits_tasks else weights / self._ranks.size

    def _accumulate(self, shares: Shares, weights: Tensor, row: Tensor) -> Tensor:
        """Sums this rank's weighted gradient of `shared`, and the heads', and returns the first."""
        count = len(self._shared)
        pairs = zip(self._heads, shares.has_gradient[count:], strict=True)
        heads = [param for param, is_used in pairs if is_used]
        rows = [row, *([weighted_row(self._losses, weights, heads)] if heads else [])]
        totals = shares.sum(rows)
        pairs = zip(split_like(totals[0], self._shared), shares.has_gradient, strict=False)
        gradients = [gradient if is_used else None for gradient, is_used in pairs]
        gradients += split_like(totals[1], heads) if heads else []
        with torch.no_grad():
            for param, gradient in zip([*self._shared, *heads], gradients, strict=True):
                if gradient is not None:
                    param.grad = gradient if param.grad is None else param.grad.add_(gradient)
        return totals[0]


def _reached_leaves(losses: Sequence[Tensor]) -> set[Tensor]:
    """The tensors whose `.grad` a backward pass would add to."""
    leaves = {loss for loss in losses if loss.is_leaf and loss.requires_grad}
    for node in nodes_behind(losses):
        if getattr(node, "shares", None) is not None:
            raise ValueError(
                "a learner's losses already cover every rank: use learner.closure(tasks, weighting)"
            )
        if (leaf := getattr(node, "variable", None)) is not None:
            leaves.add(leaf)
    return leaves
