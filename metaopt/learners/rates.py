"""Which parameters adapt, and at what rate."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TypeAlias

from torch import nn

from metaopt._checks import check_non_negative, check_positive

InnerRates: TypeAlias = float | Mapping[str, float]


def named_parameters(model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """Every name of every parameter, which `torch.compile` does not change."""
    pairs = model.named_parameters(remove_duplicate=False)
    return [(name.replace("_orig_mod.", ""), param) for name, param in pairs]


def key_of(name: str) -> str:
    """A parameter's name as a key of a module's dictionary, which no attribute can clash with."""
    return "/" + name.replace(".", "/")


def checked_rate(name: str, rate: float, may_be_zero: bool = False) -> float:
    if getattr(rate, "requires_grad", False):
        raise ValueError(f"{name} requires a gradient, but would get none: MetaSGD learns rates")
    return (check_non_negative if may_be_zero else check_positive)(name, rate)


def rates_by_parameter(model: nn.Module, inner_lr: InnerRates) -> dict[int, float]:
    """The inner rate of each of the model's parameters, by its `id`."""
    pairs = named_parameters(model)
    if not isinstance(inner_lr, Mapping):
        return dict.fromkeys((id(param) for _, param in pairs), checked_rate("inner_lr", inner_lr))
    rates = dict.fromkeys((id(param) for _, param in pairs), 0.0)
    names = tuple(name for name, _ in pairs)
    for pattern, rate in inner_lr.items():
        if not isinstance(pattern, str):
            raise TypeError(f"inner_lr's keys must be names, not {type(pattern).__name__} objects")
        if not (matches := _matches(pattern, names)):
            raise ValueError(
                f"inner_lr names {pattern!r}, which matches no parameter of the model and no "
                f"module that has one. Its parameters' names start {', '.join(names[:4])}"
            )
        rate = checked_rate(f"inner_lr[{pattern!r}]", rate, may_be_zero=True)
        rates.update((id(pairs[position][1]), rate) for position in matches)
    return rates


@lru_cache(maxsize=256)
def _matches(pattern: str, names: tuple[str, ...]) -> list[int]:
    return [
        position
        for position, name in enumerate(names)
        if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    ]
