"""One file for each method: its inner rule and its meta-gradient, never how tasks are run."""

from metaopt.learners.anil import ANIL
from metaopt.learners.base import Learner
from metaopt.learners.bmg import BMG
from metaopt.learners.fomaml import FOMAML
from metaopt.learners.imaml import IMAML
from metaopt.learners.maml import MAML
from metaopt.learners.meta_curvature import MetaCurvature
from metaopt.learners.meta_prompter import MetaPrompter
from metaopt.learners.meta_sgd import MetaSGD
from metaopt.learners.minibatch_prox import MinibatchProx
from metaopt.learners.musml import MUSML
from metaopt.learners.protonet import ProtoNet
from metaopt.learners.reptile import Reptile
from metaopt.learners.vfml import VFML

__all__ = [
    "ANIL",
    "BMG",
    "FOMAML",
    "IMAML",
    "MAML",
    "MUSML",
    "VFML",
    "Learner",
    "MetaCurvature",
    "MetaPrompter",
    "MetaSGD",
    "MinibatchProx",
    "ProtoNet",
    "Reptile",
]
