"""How the tasks' gradients combine: for `learner.closure(tasks, weighting=...)` and `backward`."""

from metaopt.weighting.autograd import backward
from metaopt.weighting.cagrad import CAGrad
from metaopt.weighting.combination import Weighting
from metaopt.weighting.mgda import MGDA
from metaopt.weighting.pcgrad import PCGrad
from metaopt.weighting.simol import SIMOL
from metaopt.weighting.summary import SUMMARY_WIDTH, summarize

__all__ = [
    "MGDA",
    "SIMOL",
    "SUMMARY_WIDTH",
    "CAGrad",
    "PCGrad",
    "Weighting",
    "backward",
    "summarize",
]
