"""Stops code that uses the values of tensors which it must not."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from metaopt._trees import tensors_in
from metaopt.engines.questions import QUESTIONS


class RefusedReads(TorchFunctionMode):
    """While it `is_on`, raises `error` in place of any call that is given one of `tensors`."""

    def __init__(self, tensors: Iterable[Tensor], error: Callable[[], Exception]) -> None:
        super().__init__()
        self._refused, self._error, self.is_on = set(map(id, tensors)), error, True

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_on and func not in QUESTIONS:
            given = [own for own in (*args, *kwargs.values()) if isinstance(own, _MAY_HOLD_TENSORS)]
            if not self._refused.isdisjoint(map(id, tensors_in(given))):
                raise self._error()
        return func(*args, **kwargs)


_MAY_HOLD_TENSORS = (Tensor, tuple, list)
