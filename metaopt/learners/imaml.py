"""Implicit MAML."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from metaopt._checks import check_count
from metaopt._trees import aligned
from metaopt.data.tasks import Tasks
from metaopt.engines.goals import Aim, known
from metaopt.engines.job import Weights
from metaopt.engines.runs import Method, Runs
from metaopt.engines.task_loss import LossFunction
from metaopt.learners.base import Options
from metaopt.learners.proximal import ProximalLearner
from metaopt.learners.rates import InnerRates
from metaopt.ops.library import compute_dtype
from metaopt.ops.mlp import Goal

if TYPE_CHECKING:
    from typing_extensions import Unpack


class IMAML(ProximalLearner):
    """Differentiates the optimum of a proximal inner problem (Rajeswaran et al., 2019).

    The inner steps approach u = argmin L_support(u) + lam / 2 |u - w|^2. With H the Hessian of the
    whole support set's loss there, the meta-gradient is::

        (I + H / lam)^-1 grad L_query(u)

    Memory does not grow with the inner steps. If conjugate gradients meet negative curvature, u is
    no minimum: they stop, and at their first step return the query gradient (our choice).

    Args:
        lam: The strength of the pull.
        cg_steps: The most steps of conjugate gradients, each one Hessian-vector product.

    Example:
        >>> import torch, metaopt
        >>> model = metaopt.models.mlp([1, 40, 40, 1])
        >>> learner = IMAML(model, torch.nn.functional.mse_loss, lam=2.0, cg_steps=5)
        >>> optimizer = torch.optim.Adam(learner.parameters())
        >>> for tasks in metaopt.data.Sinusoids(batches=3):
        ...     loss = optimizer.step(learner.closure(tasks))
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        inner_lr: InnerRates = 0.01,
        inner_steps: int = 5,
        inner_batch_size: int | None = None,
        *,
        lam: float = 2.0,
        cg_steps: int = 5,
        **options: "Unpack[Options]",
    ) -> None:
        super().__init__(
            model, loss_fn, inner_lr, inner_steps, inner_batch_size, lam=lam, **options
        )
        self.cg_steps = check_count("cg_steps", cg_steps)

    def meta_gradient(self, runs: Runs) -> tuple[Tensor, Weights]:
        weights = runs.adapt(average=False).weights
        loss, gradient = runs.evaluate(weights)
        if not runs.moving:
            return loss, gradient
        with runs.hessian(weights) as hessian:
            return loss, self._solve(runs, hessian, gradient)

    def _solve(
        self, runs: Runs, hessian: Callable[[Weights], Weights], gradient: Weights
    ) -> Weights:
        """The solution x for the weights that adapt, and `gradient - H x / lam` for the others."""

        def dot(first: Weights, second: Weights) -> Tensor:
            products = (first[p] * second[p] for p in runs.moving)
            return torch.stack([own.reshape(*runs.shape, -1).sum(-1) for own in products]).sum(0)

        def add(first: Weights, factor: Tensor, second: Weights) -> Weights:
            return [a + aligned(factor, b) * b for a, b in zip(first, second, strict=True)]

        direction = residual = [own.to(compute_dtype(own.dtype)) for own in gradient]
        solution = [torch.zeros_like(own) for own in residual]
        squares = dot(residual, residual)
        negligible = squares * torch.finfo(squares.dtype).eps ** 2
        is_done = torch.zeros_like(squares, dtype=torch.bool)
        for step in range(self.cg_steps):
            product = hessian([direction[p].to(gradient[p].dtype) for p in runs.moving])
            product = [own / self.lam for own in product]
            for position in runs.moving:
                product[position] = product[position] + direction[position]
            curvature = dot(direction, product)
            is_done = is_done | (squares - negligible <= 0)
            length = torch.where(curvature <= 0, float(step == 0), squares / curvature)
            length = length.masked_fill(is_done, 0)
            solution, residual = add(solution, length, direction), add(residual, -length, product)
            is_done = is_done | (curvature <= 0)
            before, squares = squares, dot(residual, residual)
            direction = add(residual, (squares / before).masked_fill(is_done, 0), direction)
        for position in runs.moving:
            residual[position] = solution[position]
        return residual

    def _method(self, tasks: Tasks) -> Method:
        aim = Aim(Goal.IMPLICIT_GRADIENT, check_count("cg_steps", self.cg_steps))
        return known(self.meta_gradient, IMAML.meta_gradient, aim)
