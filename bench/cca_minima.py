"""Counts how often SciPy's L-BFGS-B, from the same start, finds a lower minimum than the layer.

Run as `python -m bench.cca_minima`.
"""

import itertools

import numpy as np

from bench.cca_published import flatten, make_views, objective, solve
from metaopt.nn.functional import cca_prox

SHAPES = [(30, 4, 4), (60, 8, 3), (12, 8, 8), (100, 20, 20)]  # rows, columns, rank


def excess(kind, shape, seed, lam):
    """Our objective minus SciPy's."""
    rows, width, rank = shape
    views = [view.double() for view in make_views(kind, rows, width, seed)]
    problem = *(view.numpy() for view in views), rank, lam
    ours = flatten(*(view.numpy() for view in cca_prox(*views, rank, lam)))
    return objective(ours, *problem)[0] - solve(*problem, ftol=1e-15, gtol=1e-10).fun


def main():
    print("| lam | cases | within 1e-6 | ours lower | SciPy's lower | by at most |")
    for lam in (0.1, 1.0, 10.0, 100.0, 1000.0):
        cases = itertools.product(("standard", "fresh", "narrow"), SHAPES, range(100, 110))
        gaps = np.array([excess(*case, lam) for case in cases])
        counts = [len(gaps), (abs(gaps) <= 1e-6).sum(), (gaps < -1e-6).sum(), (gaps > 1e-6).sum()]
        print(f"| {lam:g} |", *(f"{count} |" for count in counts), f"{max(gaps.max(), 0):.0e} |")


if __name__ == "__main__":
    main()
