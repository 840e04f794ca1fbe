"""The nearest point of a polyhedron."""

import numpy as np

from netident.arrays import Floats

_FEASIBLE = 1e-12
"""The inverse square of the longest move that is not just rounding."""


def shortest_move(normals: Floats, distances: Floats) -> Floats | None:
    """The shortest `x` with `normals @ x <= distances`, if any is found.

    By Lawson and Hanson's reduction to least squares without negative amounts.
    """
    from scipy.optimize import nnls

    # SciPy's solver ends the process when it is given no constraint.
    if (distances >= 0).all():
        return np.zeros(normals.shape[1])
    system = -np.vstack([normals.T, distances])
    goal = np.eye(len(system))[-1]
    try:
        residual = system @ nnls(system, goal, maxiter=20 * sum(system.shape))[0] - goal
    except RuntimeError:
        return None
    return -residual[:-1] / residual[-1] if residual[-1] < -_FEASIBLE else None
