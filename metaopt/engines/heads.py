"""Finds the part of a model that holds all that adapts, when leading layers stay as they are."""

from torch import nn

from metaopt.engines.job import Job


class Tail(nn.Sequential):
    """The last layers of an `nn.Sequential`. The model calls them, and never this module."""

    def __init__(self, whole: nn.Module, layers: list[nn.Module]) -> None:
        super().__init__(*layers)
        self.whole: nn.Module
        vars(self)["whole"] = whole  # not as a submodule


def find_head(job: Job) -> nn.Module | None:
    """A candidate: only a pass can show whether the rest of the model comes wholly before it."""
    if all(job.rates):
        return None
    moving = {id(param) for param, rate in zip(job.survey.params, job.rates, strict=True) if rate}
    module, head = job.survey.model, None
    while True:
        children = [child for child in module._modules.values() if child is not None]
        holders = [
            i
            for i, child in enumerate(children)
            if not moving.isdisjoint(map(id, child.parameters()))
        ]
        if not holders:
            break
        if type(module) is nn.Sequential and holders[0] < len(children) - 1:
            return _holding(Tail(module, children[holders[0] :]), moving) if holders[0] else head
        if len(holders) > 1 or (inner := _holding(children[holders[0]], moving)) is None:
            break
        module = inner
        head = head if isinstance(inner, nn.ModuleList | nn.ModuleDict) else inner
    return head


def _holding(module: nn.Module, params: set[int]) -> nn.Module | None:
    return module if params.issubset(map(id, module.parameters())) else None
