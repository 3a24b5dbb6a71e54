"""Layers. Each has a twin in `metaopt.nn.functional`."""

from metaopt.nn import functional
from metaopt.nn.cca import CCAProx
from metaopt.nn.laplacian import LaplacianProx
from metaopt.nn.prompt_pool import PromptPool
from metaopt.nn.prototypes import PrototypeHead
from metaopt.nn.prox import Prox
from metaopt.nn.rep_verbalizer import RepVerbalizer
from metaopt.nn.shrinkage import GroupLassoProx, L1Prox
from metaopt.nn.subspace_weighting import SubspaceWeighting

__all__ = [
    "CCAProx",
    "GroupLassoProx",
    "L1Prox",
    "LaplacianProx",
    "PromptPool",
    "PrototypeHead",
    "Prox",
    "RepVerbalizer",
    "SubspaceWeighting",
    "functional",
]
