"""One file for each method: its inner rule and its meta-gradient, never how tasks are run."""

from metaopt.learners.base import Learner
from metaopt.learners.reptile import Reptile

__all__ = ["Learner", "Reptile"]
