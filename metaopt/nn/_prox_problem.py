"""One call of the general proximal layer: its solution and its optimality condition."""

import torch
from torch import Tensor

from metaopt._backward_graph import nodes_behind
from metaopt.nn._descent import Solution, descend
from metaopt.nn._implicit import (
    fixed_point,
    has_saved_tensor_hooks,
    opaque,
    without_saved_tensor_hooks,
)
from metaopt.nn._lift import Function, Lifted
from metaopt.ops.channel_folding import requires_grad


class ProxProblem:
    """`argmin over x in C of (lam/2) |x - z|^2 + regularizer(x)`."""

    def __init__(
        self, z: Tensor, regularizer: Function, lam: float, project: Function | None
    ) -> None:
        self.z, self.regularizer, self.lam = z, regularizer, lam
        self.project: Function = (lambda x: x) if project is None else project

    def solve(self, max_iterations: int) -> Solution:
        """All its tensors are constants."""
        z = self.z
        with without_saved_tensor_hooks():
            project = Lifted(self.project, z)
            start = project.output
            if not isinstance(start, Tensor) or (start.shape, start.dtype) != (z.shape, z.dtype):
                raise ValueError("project must return a tensor of its input's shape and type")
            regularizer = Lifted(self.regularizer, start)
        if not isinstance(regularizer.output, Tensor) or regularizer.output.numel() != 1:
            raise ValueError("regularizer must return a scalar tensor: sum over the rows")

        def solver(z: Tensor, *values: Tensor) -> Tensor:
            split = len(regularizer.tensors)
            maps = regularizer.anywhere_now(values[:split]), project.anywhere_now(values[split:])
            solution = descend(*maps, z, self.lam, max_iterations)
            return torch.cat([part.flatten() for part in solution])

        packed = opaque(solver, z, *regularizer.tensors, *project.tensors)
        x, target, *scalars = packed.split([z.numel(), z.numel(), 1, 1])
        return Solution(x.view(z.shape), target.view(z.shape), *(own[0] for own in scalars))

    def lifted_at(self, solution: Solution) -> tuple[Lifted, Lifted]:
        """The regularizer and the projection, on the branches that they take at the solution."""
        with without_saved_tensor_hooks():
            return Lifted(self.regularizer, solution.x), Lifted(self.project, solution.target)

    def attach(self, solution: Solution) -> Tensor:
        """The solution with its derivatives: those of a projected gradient step's fixed point."""
        regularizer, project = self.lifted_at(solution)
        # The graph keeps `update`, which must not keep any tensor.
        penalty, projected, lam = regularizer.here_later(), project.here_later(), self.lam
        split = len(regularizer.tensors)

        def update(x: Tensor, step: Tensor, z: Tensor, *tensors: Tensor) -> Tensor:
            slope = torch.func.grad(lambda x: _unscripted(penalty(x, tensors[:split])).sum())(x)
            return _unscripted(projected(x - step * (lam * (x - z) + slope), tensors[split:]))

        args = solution.step, self.z, *regularizer.tensors, *project.tensors
        if torch.is_grad_enabled() and (regularizer.may_read_more() or project.may_read_more()):
            with without_saved_tensor_hooks():
                _check_is_constant(update(solution.x, *(arg.detach() for arg in args)))
        # A hook may round what is saved, and the solution would then seem to have moved.
        slack = solution.slack + torch.inf if has_saved_tensor_hooks() else solution.slack
        return fixed_point(update, solution.x, slack, *args)


def _unscripted(result: Tensor) -> Tensor:
    """`torch.func` takes the gradient of TorchScript's optimised graphs for a constant."""
    if torch._C._are_functorch_transforms_active():
        with torch._C.DisableTorchFunction():
            names = [node.name() for node in nodes_behind([result])]
        if any("DifferentiableGraph" in name for name in names):
            raise ValueError("Prox cannot be differentiated through TorchScript: use eager code")
    return result


def _check_is_constant(result: Tensor) -> None:
    if requires_grad(result):
        raise ValueError(
            "Prox's regularizer or projection reads a tensor that requires a gradient inside "
            "TorchScript, an autograd.Function or another Prox, where it would get none: use plain "
            "torch operations, or give the function tensor.clone() as an argument"
        )
