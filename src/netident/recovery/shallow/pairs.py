"""Measuring a neuron on its own, from a pair of Jacobians far from every other hyperplane."""

import numpy as np

from netident.arrays import Ints
from netident.recovery.jacobians import Jacobians, measure_jacobians
from netident.recovery.search import Search, radii
from netident.recovery.shallow.isolation import isolate, safe_steps
from netident.recovery.shallow.neurons import Neurons


def measure_again(search: Search, neurons: Neurons, chosen: Ints) -> tuple[Neurons, Jacobians]:
    """A neuron that is not there comes back no larger than its error."""
    normals = neurons.normals[chosen]
    points, margins = isolate(search, neurons.normals, neurons.offsets, chosen)
    reach = np.minimum(margins / 2, np.maximum(radii(points), 1.0))
    if search.box is not None:
        reach = np.minimum(reach, 0.25)
    across = np.maximum(reach, 1e-12)[:, None] * normals
    sides = np.concatenate([points - across, points + across])
    if search.box is not None:
        sides = search.box.clip(sides)
    jacobians = measure_jacobians(search, sides, safe_steps(search, neurons, sides))

    (below, above), values, matrices, errors = (np.split(part, 2) for part in jacobians)
    change = matrices[1] - matrices[0]
    outgoing = np.einsum("kpd,kd->kp", change, normals)
    outgoing /= np.maximum(np.linalg.norm(outgoing, axis=1), 1e-300)[:, None]
    rows = np.einsum("kp,kpd->kd", outgoing, change)
    # The two affine maps meet on the hyperplane.
    gap = values[1] - values[0] - np.einsum("kpd,kd->kp", matrices[0], above - below)
    height = np.einsum("kp,kp->k", outgoing, gap) / np.maximum(np.sum(rows**2, axis=1), 1e-300)
    # A box can leave no room on one side, and then the pair says nothing.
    heights = [np.sum(side * normals, axis=1) + neurons.offsets[chosen] for side in (below, above)]
    error = np.where(heights[0] * heights[1] < 0, np.hypot(*errors), np.inf)
    again = Neurons.through(above - height[:, None] * rows, rows, outgoing, error)
    return again, jacobians
