"""Notices weights that are loaded into a model whose learner no longer reads them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn


class LoadWatch:
    """Watches `load_state_dict` on some of a model's parameters.

    A parent module may load the model and its learner in either order, so the verdict waits for the
    learner's next call.
    """

    def __init__(self, model: nn.Module, params: Iterable[Tensor]) -> None:
        self.is_model_loaded = self.is_learner_loaded = False
        watched = set(map(id, params))
        for module in model.modules():
            if names := [name for name, own in module._parameters.items() if id(own) in watched]:
                # TorchScript's modules run such hooks, but have no method to register one.
                nn.Module._register_load_state_dict_pre_hook(module, _Hook(self, names), True)

    def has_model_alone_been_loaded(self) -> bool:
        """Since the learner's last call. Once true, it stays so until a learner is loaded."""
        if self.is_learner_loaded:
            self.is_model_loaded = self.is_learner_loaded = False
        return self.is_model_loaded


def note_learner_loaded(model: nn.Module) -> None:
    """Tells every watch, because learners may share a model."""
    for _, _, hook in _hooks(model):
        hook.watch.is_learner_loaded = True


def unwatched(copy: nn.Module) -> nn.Module:
    """Removes the watches from a copy of the model, which is an ordinary module again."""
    for table, key, _ in list(_hooks(copy)):
        del table[key]
    return copy


class _Hook:
    def __init__(self, watch: LoadWatch, names: list[str]) -> None:
        self.watch, self._names = watch, names

    def __call__(self, _: nn.Module, state: Mapping[str, object], prefix: str, *__: object) -> None:
        self.watch.is_model_loaded |= any(prefix + name in state for name in self._names)


def _hooks(model: nn.Module) -> Iterator[tuple[dict[int, Any], int, _Hook]]:
    for module in model.modules():
        for key, wrapper in module._load_state_dict_pre_hooks.items():
            if isinstance(hook := getattr(wrapper, "hook", None), _Hook):
                yield module._load_state_dict_pre_hooks, key, hook
