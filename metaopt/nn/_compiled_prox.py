"""`Prox` as a pair of operators, so that `torch.compile` needs no break for its loops.

An operator cannot take a Python function, so it takes the layer's id and looks the layer up.
"""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from metaopt.nn._descent import Solution
from metaopt.nn._prox_problem import ProxProblem
from metaopt.ops.precision import no_autocast

T = TypeVar("T")

_layers: WeakValueDictionary[int, Any] = WeakValueDictionary()


def register(layer: nn.Module) -> None:
    _layers[id(layer)] = layer


def call(layer: Any, z: Tensor) -> Tensor:
    parameters = list(layer.parameters())
    solution: Tensor = torch.ops.metaopt.prox(z, parameters, id(layer), layer.lam)[0]
    return solution


class _Host(nn.Module):
    """Lets `functional_call` swap a layer's parameters around any piece of work."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, work: Callable[[], T]) -> T:
        return work()


def _run(
    work: Callable[[ProxProblem], T], z: Tensor, parameters: list[Tensor], key: int, lam: float
) -> T:
    layer = _layers[key]
    host = _Host(layer)
    swapped = dict(zip((name for name, _ in host.named_parameters()), parameters, strict=True))
    with no_autocast(z):
        result: T = torch.func.functional_call(
            host, swapped, lambda: work(ProxProblem(z, layer.regularizer, lam, layer.project))
        )
    return result


@torch.library.custom_op("metaopt::prox", mutates_args=())
def _prox(z: Tensor, parameters: list[Tensor], key: int, lam: float) -> list[Tensor]:
    def solve(problem: ProxProblem) -> list[Tensor]:
        solution = problem.solve(_layers[key].max_iterations)
        if any(own.requires_grad for part in problem.lifted_at(solution) for own in part.tensors):
            raise RuntimeError(
                "under torch.compile, whatever Prox's regularizer or projection learns must be "
                "one of its parameters: make it an nn.Module"
            )
        return [part.clone() for part in solution]

    return _run(solve, z, [parameter.detach() for parameter in parameters], key, lam)


@torch.library.custom_op("metaopt::prox_backward", mutates_args=())
def _prox_backward(
    grad: Tensor, solution: list[Tensor], z: Tensor, parameters: list[Tensor], key: int, lam: float
) -> list[Tensor]:
    # Operators run below autograd, and leaving inference mode is what turns it back on.
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in (z, *parameters)]
        output = _run(lambda it: it.attach(Solution(*solution)), leaves[0], leaves[1:], key, lam)
        grads = torch.autograd.grad(output, leaves, grad, materialize_grads=True)
    return [grad.clone(memory_format=torch.contiguous_format) for grad in grads]


@_prox.register_fake
def _(z: Tensor, *_: Any) -> list[Tensor]:
    return [z.new_empty(shape) for shape in (z.shape, z.shape, (), ())]


@_prox_backward.register_fake
def _(
    grad: Tensor, solution: list[Tensor], z: Tensor, parameters: list[Tensor], *_: Any
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (z, *parameters)]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    z, parameters, ctx.key, ctx.lam = inputs
    ctx.save_for_backward(*output, z, *parameters)


def _backward(ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
    saved, count = ctx.saved_tensors, len(upstream)
    solution, (z, *parameters) = list(saved[:count]), saved[count:]
    grad_z, *grads = _prox_backward(upstream[0], solution, z, parameters, ctx.key, ctx.lam)
    return grad_z, grads, None, None


_prox.register_autograd(_backward, setup_context=_setup_context)
