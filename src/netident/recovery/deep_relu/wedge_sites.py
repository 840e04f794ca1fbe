"""Where the final check looks for a wedge in a deep candidate.

Two nearly parallel neurons that were traced as one differ from it only in the wedge between them,
which random points miss. The traced surface runs through that wedge, or along its side if the two
have opposite signs. Two that were traced too far apart are wrong halfway between their surfaces.
"""

import numpy as np
from numpy.linalg import norm

from netident.arrays import Floats, Ints, row_batches
from netident.network import Network
from netident.recovery.deep_relu.surface import project
from netident.recovery.deep_relu.view import View
from netident.recovery.hinges import Hinges
from netident.recovery.search import Search, radii
from netident.recovery.shallow.audit import CLOSE

STAGES = (5, 0.12), (20, 0.35), (300, 0.75)
"""Sites on a surface, and the share of the tolerance below which they clear it. A wedge's depth
varies about as a normal variable does. One that passes the tolerance at 1 site in 1,000 then gets
through about 1 time in 100."""
MOST_SITES = 2000
"""In a stage after the first. With more suspects, the candidate is imprecise rather than wedged."""
BEYOND = 1.2
"""Of that share: what the neuron gives at the points either side, with room for the noise."""
ORDINARY = 3.0
"""The radius up to which a site counts. Further out, a greater difference is allowed."""
POINTS_FOR_ANGLES = 200
"""Enough to tell two neurons that are nearly parallel from two that are not."""
NUDGE = 1e-6
"""A step that crosses one surface only, and is far above rounding."""


class WedgeSites:
    """The surfaces of a candidate's neurons, and those halfway between nearly parallel ones.

    Attributes:
        allowed: The difference allowed in each output, at an ordinary point.
    """

    def __init__(self, search: Search, candidate: Network, allowed: Floats) -> None:
        self.view, self.network, self.allowed = View(search), search.restore(candidate), allowed
        self.hinges = Hinges.of(candidate)[0]
        values = self.hinges.evaluate(search.sample(POINTS_FOR_ANGLES))[0]
        sizes = radii(values.T) + 1e-100
        rows, units = self.hinges.weights / sizes[:, None], values / sizes
        cosines = units.T @ units / len(units) - np.eye(len(rows))
        nearest = np.abs(cosines).argmax(axis=1)
        cosines = cosines[np.arange(len(rows)), nearest]
        halfway = (rows + np.sign(cosines)[:, None] * rows[nearest]) / 2
        self.rows = np.vstack([rows, halfway[np.abs(cosines) > np.cos(CLOSE)]])

    def draw(self, surfaces: Ints, count: int, share: float) -> tuple[Floats, Ints]:
        """Points on and beside up to `count` sites of each surface, and the surface of each."""
        count = min(count, max(STAGES[0][0], MOST_SITES // max(len(surfaces), 1)))
        surfaces = surfaces.repeat(count)
        points, owners = [np.empty((0, self.hinges.dimension))], [surfaces[:0]]
        for batch in row_batches(len(surfaces), self.rows.shape[1]):
            starts = self.view.search.sample(len(on := surfaces[batch]))
            spots, arrived = project(self.view, self.hinges, self.rows[on], starts)
            near = radii(spots.points) < ORDINARY
            points.append(self._straddle(spots.points[near], spots.normals[near], share))
            owners.append(np.tile(on[arrived[near]], 3))
        return np.vstack(points), np.concatenate(owners)

    def _straddle(self, sites: Floats, normals: Floats, share: float) -> Floats:
        """The sites, and either side the points where the neuron gives just over that share."""
        normals = normals / norm(normals, axis=1, keepdims=True)
        left, middle, right = (
            self.network(self.view.search.to_inputs(sites + x * normals))
            for x in (-NUDGE, 0, NUDGE)
        )
        slopes = (np.abs(left - 2 * middle + right) / self.allowed).max(axis=1) / NUDGE
        reach = BEYOND * share * np.maximum(1, radii(sites)) / (slopes + 1e-100)
        moves = np.minimum(reach, CLOSE)[:, None] * normals
        return self.view.confine(np.vstack([sites - moves, sites, sites + moves]), 0.0)
