"""One file for each method: its inner rule and its meta-gradient, never how tasks are run."""

from metaopt.learners.base import Learner
from metaopt.learners.fomaml import FOMAML
from metaopt.learners.maml import MAML
from metaopt.learners.reptile import Reptile

__all__ = ["FOMAML", "MAML", "Learner", "Reptile"]
