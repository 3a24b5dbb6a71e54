"""The weightings on the gradients themselves, in float64: by SciPy, or as published."""

import numpy as np
from scipy.optimize import nnls


def nearest_in_hull(points):
    """The weights of the hull's point nearest to the origin (Lawson and Hanson's reduction)."""
    norms = np.linalg.norm(points, axis=1)
    if not norms.all():
        return np.eye(len(points))[norms.argmin()]
    system = np.vstack([points.T, np.full(len(points), norms.min())]) / norms
    weights = nnls(system, np.eye(len(system))[-1], maxiter=10**5)[0] / norms
    return weights / weights.sum()


def cagrad_minimum(gradients, c):
    """The minimum of g_w . g_0 + c |g_0| |g_w| over the hull.

    |g| is the minimum over s of (|g|^2 / s + s) / 2, so for a fixed s this is a projection.
    """
    mean = gradients.mean(0)
    radius = c * np.linalg.norm(mean)
    if radius == 0:
        return (gradients @ mean).min()
    low, high = np.log(np.linalg.norm(gradients, axis=1).max() * np.array([1e-12, 2]))
    values = []
    for _ in range(24):
        middle = (low + high) / 2
        point = nearest_in_hull(gradients + np.exp(middle) / radius * mean) @ gradients
        values.append(point @ mean + radius * np.linalg.norm(point))
        low, high = (middle, high) if np.linalg.norm(point) > np.exp(middle) else (low, middle)
    return min(values)


def pcgrad(gradients, orders):
    projected = gradients.copy()
    for task, order in enumerate(orders):
        for other in gradients[[j for j in order if j != task]]:
            if (product := projected[task] @ other) < 0:
                projected[task] -= product / (other @ other) * other
    return projected.mean(0)
