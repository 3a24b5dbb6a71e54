"""Detects a forward pass that does more than compute, which only the loop engine can repeat."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from metaopt.engines.job import Unsupported
from metaopt.engines.randomness import RandomState
from metaopt.engines.survey import Survey


@contextmanager
def expecting_purity(survey: Survey, device: torch.device) -> Iterator[None]:
    """Raises `Unsupported` if the block sets a module's attribute or draws outside torch.

    After any failure, the random state and the attributes are as they were.
    """
    random_state = RandomState(device)
    attributes = [vars(module).copy() for module in survey.modules]
    try:
        yield
        if random_state.has_host_drawn():
            raise Unsupported("the model or loss draws from Python's or NumPy's generator")
        for module, before in zip(survey.modules, attributes, strict=True):
            for name, value in vars(module).items():
                if name not in before or before[name] is not value:
                    raise Unsupported(f"a forward pass sets {type(module).__name__}.{name}")
    except BaseException:
        random_state.restore()
        for module, before in zip(survey.modules, attributes, strict=True):
            vars(module).clear()
            vars(module).update(before)
        raise
