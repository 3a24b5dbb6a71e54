"""Derivatives of any order at the solution of a fixed-point equation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.func import vjp

from metaopt.ops.precision import no_autocast
from metaopt.ops.transforms import is_transformed

Map = Callable[..., Tensor]

KRYLOV_SIZE = 50
MAX_RESTARTS = 100


def opaque(solver: Map, *args: Tensor) -> Tensor:
    """`solver(*args)` as a constant. The solver gets plain tensors, even under `vmap`."""
    result: Tensor = _Opaque.apply(solver, *(arg.detach() for arg in args))  # type: ignore[no-untyped-call]
    return result


def fixed_point(update: Map, solution: Tensor, slack: Tensor, *args: Tensor) -> Tensor:
    """Give the solution of `x = update(x, *args)` its derivatives in `args`.

    The backward pass solves a linear fixed-point equation and passes its solution through this
    same function, so it can be differentiated in turn. It raises if `update`, which it calls
    again, now moves the solution by more than `slack`.
    """
    result: Tensor = _FixedPoint.apply(update, solution, slack, *args)  # type: ignore[no-untyped-call]
    return result


def has_saved_tensor_hooks() -> bool:
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(True))


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Hooks, such as activation checkpointing's, are not meant for a solver's own small graphs.

    Checkpointing would rerun the model for each of them, and `torch.func` refuses any hook.
    """
    autograd, lifted = torch._C._autograd, []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        lifted.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(lifted):
            autograd._push_saved_tensors_default_hooks(*hooks)


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(solver: Map, *args: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.no_grad(), without_saved_tensor_hooks():
            return solver(*(arg.clone() if arg.is_inference() else arg for arg in args))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], solver: Map, *args: Tensor) -> Any:
        pairs = list(zip(args, dims[1:], strict=True))
        results = [
            opaque(solver, *(arg if dim is None else arg.select(dim, i) for arg, dim in pairs))
            for i in range(info.batch_size)
        ]
        return torch.stack(results), 0


class _FixedPoint(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(update: Map, solution: Tensor, slack: Tensor, *args: Tensor) -> Tensor:
        return solution.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.update = inputs[0]
        ctx.save_for_backward(output, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        update, (solution, slack, *args) = ctx.update, ctx.saved_tensors
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[3:]) if needed]

        def adjoint_update(u: Tensor, grad: Tensor, x: Tensor, *args: Tensor) -> Tensor:
            pulled: Tensor = vjp(lambda x: update(x, *args), x)[1](u)[0]
            return grad + pulled

        def solve_adjoint(grad: Tensor, x: Tensor, slack: Tensor, *args: Tensor) -> Tensor:
            updated, pull_back = vjp(lambda x: update(x, *args), x)[:2]
            _check_is_fixed(x - updated, slack)
            return gmres(lambda u: u - pull_back(u)[0], grad)

        def update_wanted(*values: Tensor) -> Tensor:
            given = dict(zip(wanted, values, strict=True))
            result: Tensor = update(solution, *(given.get(i, arg) for i, arg in enumerate(args)))
            return result

        with no_autocast(grad), without_saved_tensor_hooks():
            if torch.is_grad_enabled() or is_transformed():
                adjoint = opaque(solve_adjoint, grad, solution, slack, *args)
                unchecked = torch.full_like(slack, torch.inf)
                adjoint = fixed_point(adjoint_update, adjoint, unchecked, grad, solution, *args)
                pulled = vjp(update_wanted, *(args[i] for i in wanted))[1](adjoint)
            else:
                pulled = _pull_back_once(update, grad, solution, slack, args, wanted)
        grads = dict(zip(wanted, pulled, strict=True))
        return None, None, None, *(grads.get(i) for i in range(len(args)))


def _pull_back_once(
    update: Map,
    grad: Tensor,
    solution: Tensor,
    slack: Tensor,
    args: list[Tensor],
    wanted: list[int],
) -> tuple[Tensor, ...]:
    """A backward pass that nothing differentiates or maps, so that one graph serves all of it."""
    with torch.inference_mode(False), torch.enable_grad():
        x = solution.detach().requires_grad_()
        args = [arg.detach().requires_grad_(i in wanted) for i, arg in enumerate(args)]
        gap = x - update(x, *args)
    _check_is_fixed(gap, slack)
    adjoint = gmres(lambda u: torch.autograd.grad(gap, x, u, retain_graph=True)[0], grad)
    return torch.autograd.grad(gap, [args[i] for i in wanted], -adjoint, materialize_grads=True)


def _check_is_fixed(gap: Tensor, slack: Tensor) -> None:
    if torch.linalg.vector_norm(gap.detach(), dtype=torch.float64) > slack:
        raise RuntimeError(
            "Prox's backward pass calls the regularizer and the projection again, and they have "
            "changed. Bind a loop's variable when the function is made (lambda x, w=w: ...), and "
            "change their attributes only after the backward pass."
        )


def gmres(matvec: Map, rhs: Tensor) -> Tensor:
    """Solve `matvec(x) = rhs` to the precision of its type, by restarted GMRES.

    A projection makes the system unsymmetric, which rules out conjugate gradients.
    """
    size = float(rhs.abs().max()) if rhs.numel() else 0.0
    if not 0 < size < torch.inf:
        return rhs.clone()  # A gradient scaler looks for infinities, so they must pass.
    rhs = rhs / size
    x, residual, eps = torch.zeros_like(rhs), rhs, torch.finfo(rhs.dtype).eps
    for _ in range(MAX_RESTARTS):
        x = x + _arnoldi_cycle(matvec, residual, eps * float(rhs.norm()))
        previous, residual = residual, rhs - matvec(x)
        left, rounding = residual.norm(), eps * (rhs.norm() + x.norm())
        # A product may be noisier than one rounding, and then the residual stops falling.
        stalled = 0.9 * previous.norm() < left <= max(32 * rounding, eps**0.5 * rhs.norm())
        if stalled or left <= 2 * rounding:
            return x * size
    raise RuntimeError(
        "Prox's backward pass did not converge: the solution is not a strict minimum, or it is "
        "too ill-conditioned. Raise lam."
    )


def _arnoldi_cycle(matvec: Map, rhs: Tensor, tolerance: float) -> Tensor:
    basis = rhs.new_empty(KRYLOV_SIZE + 1, rhs.numel())
    hessenberg = torch.zeros(KRYLOV_SIZE + 1, KRYLOV_SIZE, dtype=torch.float64, device="cpu")
    length = float(rhs.norm())
    basis[0] = rhs.flatten() / length
    for size in range(1, KRYLOV_SIZE + 1):
        vector = matvec(basis[size - 1].view(rhs.shape)).flatten()
        for _ in range(2):  # One pass of Gram-Schmidt loses orthogonality.
            overlap = basis[:size] @ vector
            vector = vector - overlap @ basis[:size]
            hessenberg[:size, size - 1] += overlap.cpu()
        hessenberg[size, size - 1] = remainder = float(vector.norm())
        basis[size] = vector / remainder
        q, r = torch.linalg.qr(hessenberg[: size + 1, :size], mode="complete")
        if not length * abs(float(q[0, size])) > tolerance:
            break
    weights = torch.linalg.solve_triangular(r[:size], length * q[:1, :size].T, upper=True)
    result: Tensor = weights.T.to(rhs) @ basis[:size]
    return result.view(rhs.shape)
