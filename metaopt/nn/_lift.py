"""Turn the tensors that a callable reads from outside into arguments.

A backward pass that calls a user's function again must give it the tensors of the forward pass.
By then a module may hold others: a meta-learner swaps its parameters at every inner step.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from metaopt._trees import map_tensors, tensors_in
from metaopt.ops.channel_folding import requires_grad
from metaopt.ops.precision import working_dtype

Function = Callable[[Tensor], Tensor]


class _Substitution(TorchFunctionMode):
    """Lists outside tensors in their order of first use, and passes each once through `replace`."""

    def __init__(self, argument: Tensor, replace: Function) -> None:
        super().__init__()
        self.outside: list[Tensor] = []
        self._replace = replace
        # Holding on to each tensor keeps its id from being reused.
        self._known = {id(argument): (argument, argument)}

    def _substitute(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._known:
            self.outside.append(tensor)
            value = self._replace(tensor)
            if value.is_floating_point():
                value = value.to(working_dtype(value))
            self._known[id(tensor)] = tensor, value
        return self._known[id(tensor)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(self._substitute, (args, kwargs or None))
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(result):
            self._known.setdefault(id(tensor), (tensor, tensor))
        return result


def _call(function: Function, x: Tensor, replace: Function) -> tuple[Tensor, list[Tensor]]:
    argument = x.clone()  # the function may work in place
    with _Substitution(argument, replace) as mode:
        return function(argument), mode.outside


class Lifted:
    """A function as it behaves at one point.

    Attributes:
        output: Its result there, with the outside tensors detached.
        tensors: The outside tensors that it reads there.
    """

    def __init__(self, function: Function, point: Tensor) -> None:
        self._function = function
        # The first call may fill a cache, which must keep its graph.
        self.output, first = _call(function, point.detach(), lambda own: own)
        second: list[Tensor] = []
        if first:
            self.output, second = _call(function, point.detach(), Tensor.detach)
        if list(map(id, first)) != list(map(id, second)):
            first = _call(function, point.detach(), Tensor.detach)[1]
        if len(first) != len(second):
            raise ValueError(f"{function} must do the same thing every time it is called")
        # What differs between two calls was made inside, by something that the mode cannot see.
        self._lasting = [a is b for a, b in zip(first, second, strict=True)]
        self._unseen = [a for a, b in zip(first, second, strict=True) if a is not b]
        self.tensors = list(compress(first, self._lasting))

    def may_read_more(self) -> bool:
        """Whether something that requires a gradient got past the substitution."""
        return any(map(requires_grad, [self.output, *self._unseen]))

    def anywhere_now(self, values: Sequence[Tensor]) -> Function:
        """Reads `values` for `tensors` at any point, but only while the function holds those."""
        if not self.tensors:
            return lambda x: self._function(x.clone())
        given = dict(zip(map(id, self.tensors), values, strict=True))
        return lambda x: _call(self._function, x, lambda own: given.get(id(own), own))[0]

    def here_later(self) -> Callable[[Tensor, Sequence[Tensor]], Tensor]:
        """Takes values for `tensors` in their order of use, which may differ at another point."""
        function, lasting = self._function, self._lasting  # so that no tensor is kept
        if not lasting:
            return lambda x, _: function(x.clone())

        def call(x: Tensor, values: Sequence[Tensor]) -> Tensor:
            given, places = iter(values), iter(lasting)
            return _call(function, x, lambda own: next(given) if next(places, False) else own)[0]

        return call
