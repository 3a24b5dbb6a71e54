"""Finds out how a learner composes the primitives, by running it on stand-ins for their results."""

import dis
from collections.abc import Callable
from functools import lru_cache
from types import MethodType
from typing import Any

from metaopt.engines.job import Method, Unsupported
from metaopt.engines.runs import Adapted, Evaluated
from metaopt.ops.mlp import Goal


def _stand_in() -> Any:
    """Any arithmetic on it raises."""
    return object()


_ADAPTED = Adapted(_stand_in(), _stand_in(), _stand_in(), _stand_in())
_EVALUATED = Evaluated(_stand_in(), _stand_in())
_PULLED_BACK = _stand_in()
_GOALS = {
    (_ADAPTED.loss, _ADAPTED.mean_gradient): Goal.INNER_GRADIENT,
    (_EVALUATED.loss, _EVALUATED.gradient): Goal.QUERY_GRADIENT,
    (_EVALUATED.loss, _PULLED_BACK): Goal.META_GRADIENT,
}


class _SymbolicRuns:
    def adapt(self, *, keep_path: bool = False) -> Adapted:
        return _ADAPTED if keep_path else _ADAPTED._replace(path=None)

    def evaluate(self, weights: object) -> Evaluated | None:
        return _EVALUATED if weights is _ADAPTED.weights else None

    def pull_back(self, adapted: object, vector: object) -> object:
        return _PULLED_BACK if adapted is _ADAPTED and vector is _EVALUATED.gradient else None


def goal_of(method: Method) -> Goal:
    goal = _goal_of(getattr(method, "__func__", method), isinstance(method, MethodType))
    if goal is None:
        raise Unsupported("the kernel does not know this learner's rule")
    return goal


@lru_cache(maxsize=64)
def _goal_of(function: Callable[..., Any], is_bound: bool) -> Goal | None:
    # Through `self`, a closure or a global, a rule could change the model between the primitives.
    # Through `runs`, it can reach nothing but the stand-ins.
    code = getattr(function, "__code__", None)
    if code is None or code.co_freevars or code.co_cellvars:
        return None
    for instruction in dis.get_instructions(code):
        if "GLOBAL" in instruction.opname or "IMPORT" in instruction.opname:
            return None
        if is_bound and instruction.opcode in dis.haslocal:
            names = instruction.argval  # newer Pythons load two variables in one instruction
            if code.co_varnames[0] in (names if isinstance(names, tuple) else (names,)):
                return None
    try:
        return _GOALS[function(*[None] * is_bound, _SymbolicRuns())]
    except Exception:
        return None
