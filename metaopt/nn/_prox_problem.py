"""One call of the general proximal layer: its solution and its optimality condition."""

from collections.abc import Sequence

import torch
from torch import Tensor

from metaopt.nn._descent import descend
from metaopt.nn._implicit import fixed_point, opaque
from metaopt.nn._lift import Function, lift


class ProxProblem:
    """`argmin over x in C of (lam/2) |x - z|^2 + regularizer(x)`."""

    def __init__(
        self, z: Tensor, regularizer: Function, lam: float, project: Function | None
    ) -> None:
        self.z, self.lam = z, lam
        self._project, self._bounds, start = lift(torch.clone if project is None else project, z)
        if not isinstance(start, Tensor) or (start.shape, start.dtype) != (z.shape, z.dtype):
            raise ValueError("project must return a tensor of its input's shape and type")
        self._regularizer, self._weights, penalty = lift(regularizer, start)
        if not isinstance(penalty, Tensor) or penalty.numel() != 1:
            raise ValueError("regularizer must return a scalar tensor: sum over the rows")

    @property
    def tensors(self) -> list[Tensor]:
        """What the regularizer and the projection read from outside."""
        return [*self._weights, *self._bounds]

    def solve(self, max_iterations: int) -> tuple[Tensor, Tensor]:
        """The solution, as a constant, and a step size at which it is a fixed point."""
        split = len(self._weights)

        def solver(z: Tensor, *tensors: Tensor) -> Tensor:
            x, step = descend(
                lambda x: self._regularizer(x, tensors[:split]),
                lambda x: self._project(x, tensors[split:]),
                z,
                self.lam,
                max_iterations,
            )
            return torch.cat([x.flatten(), x.new_tensor([step])])

        packed = opaque(solver, self.z, *self.tensors)
        return packed[:-1].view(self.z.shape), packed[-1]

    def attach(self, solution: Tensor, step: Tensor) -> Tensor:
        """The solution with its derivatives: those of a projected gradient step's fixed point."""
        # The graph keeps `update`, which must not keep `self` and its tensors.
        regularizer, project, lam = self._regularizer, self._project, self.lam
        split = len(self._weights)

        def penalty(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
            return regularizer(x, weights).sum()

        def update(x: Tensor, step: Tensor, z: Tensor, *tensors: Tensor) -> Tensor:
            slope = torch.func.grad(lambda x: penalty(x, tensors[:split]))(x)
            return project(x - step * (lam * (x - z) + slope), tensors[split:])

        return fixed_point(update, solution, step, self.z, *self.tensors)
