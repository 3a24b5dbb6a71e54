"""The functions behind the layers of `metaopt.nn`."""

from metaopt.nn.cca import cca_prox
from metaopt.nn.correlation import canonical_correlation
from metaopt.nn.laplacian import laplacian_prox
from metaopt.nn.prompt_pool import prompt_pool
from metaopt.nn.prototypes import prototype_logits
from metaopt.nn.prox import prox
from metaopt.nn.rep_verbalizer import rep_verbalizer
from metaopt.nn.shrinkage import group_lasso_prox, l1_prox
from metaopt.nn.subspace_weighting import subspace_weighting

__all__ = [
    "canonical_correlation",
    "cca_prox",
    "group_lasso_prox",
    "l1_prox",
    "laplacian_prox",
    "prompt_pool",
    "prototype_logits",
    "prox",
    "rep_verbalizer",
    "subspace_weighting",
]
