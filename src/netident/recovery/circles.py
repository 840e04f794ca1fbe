"""Finding the steps of a function along half a great circle, which crosses each hyperplane once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats
from netident.recovery.search import radii

_SAMPLES_PER_STEP = 30
"""The halvings that one step may take on average. A function that needs more has no steps."""


class Steps(NamedTuple):
    """The angle of each step, the change of the outputs there, and how finely it was located."""

    angles: Floats
    rises: Floats
    resolution: float


def on_circle(plane: Floats, angles: Floats) -> Floats:
    return np.column_stack([np.cos(angles), np.sin(angles)]) @ plane


def crossing_angles(plane: Floats, normals: Floats) -> Floats:
    across = normals @ plane.T
    return np.arctan2(-across[:, 0], across[:, 1]) % np.pi


def bisect_steps(
    function: Callable[[Floats], Floats],
    angles: Floats,
    *,
    tolerance: float,
    resolution: Callable[[int], float],
    most: int,
    wanted: Callable[[Floats], Bools | bool] = lambda _: True,
) -> Steps | None:
    """Halve every gap between `angles` over which `function` changes, all in one batch.

    Args:
        resolution: The gap at which to stop, given the number of steps seen so far.
        most: With more steps than this, the result is None.
        wanted: Whether a step at each of the given angles is of interest.
    """
    values = function(angles)
    while len(angles) < _SAMPLES_PER_STEP * most:
        middles, rises = (angles[1:] + angles[:-1]) / 2, np.diff(values, axis=0)
        steps = (radii(rises) > tolerance) & wanted(middles)
        if steps.sum() > most:
            break
        # A step with long tails spreads over neighbouring gaps, and still counts once.
        finest = resolution(int(np.count_nonzero(np.diff(steps, prepend=False) & steps)))
        wide = np.flatnonzero(steps & (np.diff(angles) > finest))
        if not len(wide):
            return Steps(middles[steps], rises[steps], finest)
        values = np.insert(values, wide + 1, function(middles[wide]), axis=0)
        angles = np.insert(angles, wide + 1, middles[wide])
    return None
