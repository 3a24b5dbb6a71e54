"""The proximal layer of any smooth regularizer and any constraint set."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from metaopt._checks import check_count
from metaopt.nn import _compiled_prox
from metaopt.nn._checks import check_floating, check_lam
from metaopt.nn._prox_problem import ProxProblem
from metaopt.ops.precision import no_autocast, working_dtype

Function = Callable[[Tensor], Tensor]


def _check_settings(
    regularizer: Function, lam: float, project: Function | None, max_iterations: int
) -> None:
    if not callable(regularizer) or not (project is None or callable(project)):
        raise TypeError("regularizer and project must be functions or modules")
    check_lam(lam)
    check_count("max_iterations", max_iterations)


def prox(
    z: Tensor,
    regularizer: Function,
    lam: float = 1.0,
    project: Function | None = None,
    max_iterations: int = 10_000,
) -> Tensor:
    """The function behind `Prox`. Unlike the module, it breaks a compiled graph."""
    if torch.compiler.is_compiling():
        eager: Callable[..., Tensor] = torch.compiler.disable(prox)
        return eager(z, regularizer, lam, project, max_iterations)
    check_floating("z", z)
    _check_settings(regularizer, lam, project, max_iterations)
    with no_autocast(z):
        problem = ProxProblem(z.to(working_dtype(z)), regularizer, lam, project)
        return problem.attach(problem.solve(max_iterations)).to(z.dtype)


class Prox(nn.Module):
    """`argmin over x in C of (lam/2) |x - z|^2 + regularizer(x)`, differentiated at the solution.

    Gradients of any order reach `z` and every tensor that `regularizer` or `project` reads,
    be it a module's parameter or a variable of a closure. No iterate is kept for them. If the
    problem is not convex, the result is the local minimum that descent from `z` reaches.

    Args:
        regularizer: A smooth, deterministic function or module from `x` to a scalar. Sum over
            the rows, rather than average, to treat each row on its own.
        lam: How strongly the output is held to the input. It may be changed at any time.
        project: The Euclidean projection onto `C`, in differentiable torch operations.
        max_iterations: The solver raises an error if it has not converged by then.

    Example:
        >>> layer = Prox(lambda x: x.square().sum() / 2, lam=1.0, project=torch.relu)
        >>> layer(torch.tensor([-1.0, 3.0]))
        tensor([0.0000, 1.5000])

    Reference: Li, Ma and Zhang, "Meta-Learning of Structured Representation by Proximal Mapping".
    """

    def __init__(
        self,
        regularizer: Function,
        lam: float = 1.0,
        project: Function | None = None,
        max_iterations: int = 10_000,
    ) -> None:
        super().__init__()
        _check_settings(regularizer, lam, project, max_iterations)
        self.regularizer = regularizer
        self.lam = lam
        self.project = project
        self.max_iterations = max_iterations
        _compiled_prox.register(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _compiled_prox.register(self)

    def forward(self, z: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return prox(z, self.regularizer, self.lam, self.project, self.max_iterations)
        check_floating("z", z)
        check_lam(self.lam)
        return _compiled_prox.call(self, z.to(working_dtype(z))).to(z.dtype)

    def extra_repr(self) -> str:
        return f"lam={self.lam}"
