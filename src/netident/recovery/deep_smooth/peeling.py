"""Deep networks of steps, such as tanh and sigmoid, by taking off the first layer.

Far from the origin each first-layer neuron sits at one end of its range, and its direction tells
which. Values there are an exact table for the layers that follow: a network one layer shallower,
with as many inputs as the first layer is wide.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats
from netident.fitting.chain import Chain
from netident.network import Network
from netident.recovery.deep_smooth.first_layer import FirstLayer, saturated
from netident.recovery.deep_smooth.normals import DIRECTION_ERROR, unit_rows
from netident.recovery.deep_smooth.students import LONG_ROUNDS, Students
from netident.recovery.search import Search, radii

_ROWS_PER_NEURON = 70
"""A few corners for each weight of a second layer of some twenty neurons."""
_MOST_ENTRIES = 1 << 21
"""In the first table of corners. The last is four times as large, and a fit holds many copies."""
_MAX_CANDIDATES = 3
"""Each costs a measurement of the whole first layer."""
# Fewer corners than this cannot pin down a hidden layer.
_LEAST_CORNERS = 200


class Corners:
    """Draws distinct patterns of saturated first-layer values, and the function's values there."""

    def __init__(self, search: Search, normals: Floats, g: Activation) -> None:
        self.search, self.normals, self.g = search, normals, g
        self.inverse = np.linalg.pinv(normals, rcond=DIRECTION_ERROR)
        self.seen: set[bytes] = set()

    def reachable(self, count: int) -> dict[bytes, Floats]:
        """A point for each of up to `count` new patterns, clear of the normals' error."""
        found: dict[bytes, Floats] = {}
        for _ in range(8):
            shape = count, len(self.normals)
            aims = self.search.rng.choice([-1, 1], shape) * self.search.rng.uniform(0.5, 1, shape)
            points = aims @ self.inverse.T
            heights = points @ self.normals.T
            clear = np.abs(heights).min(axis=1) > DIRECTION_ERROR * radii(points)
            for point, pattern in zip(points[clear], heights[clear] > 0, strict=True):
                if pattern.tobytes() not in self.seen:
                    found[pattern.tobytes()] = point
                if len(found) == count:
                    return found
        return found

    def __call__(self, count: int) -> tuple[Floats, Floats]:
        found = self.reachable(count)
        self.seen.update(found)
        points = np.reshape([*found.values()], (-1, self.search.n_inputs))
        return saturated(self.g, points @ self.normals.T), self.search(self.search.horizon * points)


def peeled_candidates(search: Search, rough: Floats, g: Activation) -> Iterator[Network]:
    """Given the first layer's `rough` directions."""
    corners = Corners(search, unit_rows(rough), g)
    if len(corners.reachable(_LEAST_CORNERS)) < _LEAST_CORNERS:
        return
    search.progress(f"The first layer has {len(rough)} neurons. Fitting the layers after it")
    depths = (1, 2, 3) if search.depth is None else (search.depth - 1,)
    # After a wide layer, some neurons are active on few corners.
    rows = max(_ROWS_PER_NEURON, 4 * len(rough)) * (len(rough) + 1)
    students = Students(search, corners, min(rows, _MOST_ENTRIES // len(rough)), LONG_ROUNDS)
    # Two halves of a neuron can agree with it on every corner, so a match may yet fail.
    for rest in islice(students.matches([g], depths), _MAX_CANDIDATES):
        search.progress("Measuring the first layer")
        if first := FirstLayer(search, rough, rest, g).measure():
            chain = Chain.of(rest)
            yield Chain((np.column_stack(first), *chain.matrices), (g, *chain.activations)).network
