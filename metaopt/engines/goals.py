"""Finds out how a learner composes the primitives, by running it on stand-ins for their results."""

from typing import Any, cast

from metaopt.engines.job import Method, Unsupported
from metaopt.engines.runs import Adapted, Evaluated, Runs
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
        return _ADAPTED

    def evaluate(self, weights: object) -> Evaluated | None:
        return _EVALUATED if weights is _ADAPTED.weights else None

    def pull_back(self, adapted: object, vector: object) -> object:
        return _PULLED_BACK if adapted is _ADAPTED and vector is _EVALUATED.gradient else None


_RUNS = cast(Runs, _SymbolicRuns())


def goal_of(method: Method) -> Goal:
    try:
        return _GOALS[method(_RUNS)]
    except Exception:
        raise Unsupported("the kernel does not know this learner's rule") from None
