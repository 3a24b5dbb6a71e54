"""Notices an optimizer that trains a learner's model but not the learner's own parameters."""

from collections.abc import Sequence
from functools import cache
from weakref import WeakSet

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

_waiting: WeakSet["Oversight"] = WeakSet()


@cache
def _listen_to_optimizers() -> None:
    def notify(optimizer: Optimizer, *_: object) -> None:
        if _waiting:
            held = {id(param) for group in optimizer.param_groups for param in group["params"]}
            for oversight in list(_waiting):
                oversight.note_step(held)

    register_optimizer_step_post_hook(notify)


class Oversight:
    """Watches the optimizers that step between training calls, until all is well."""

    def __init__(self) -> None:
        self._model: set[int] = set()
        self._unheld: set[int] = set()
        self._held: set[int] = set()
        self._has_model_stepped = False

    def __reduce__(self) -> tuple[type["Oversight"], tuple[()]]:
        return Oversight, ()

    def check(self, name: str, own: Sequence[Tensor], model: Sequence[Tensor]) -> None:
        """Raises if, since the last check, the model has been stepped without some of `own`."""
        unheld = {id(param) for param in own if param.requires_grad} - self._held
        is_overlooked = self._has_model_stepped and not unheld.isdisjoint(self._unheld)
        self._has_model_stepped = False
        if is_overlooked:
            raise ValueError(
                f"{name} has {len(unheld)} trainable tensors of its own, which the optimizer of "
                "its model does not hold: build it on learner.parameters(), not "
                "model.parameters(), or freeze them with requires_grad_(False)"
            )
        self._unheld = unheld
        if unheld:
            self._model = set(map(id, model))
            _listen_to_optimizers()
            _waiting.add(self)
        else:
            _waiting.discard(self)

    def note_step(self, held: set[int]) -> None:
        self._held |= self._unheld & held
        self._has_model_stepped |= not held.isdisjoint(self._model)
