"""What a ReLU candidate does at a growing set of points, kept for all the rivals of one round."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, row_batches
from netident.recovery.extremes import Ratios

_TABLE_ELEMENTS = 1 << 16
"""Of ratios times points. Two such tables in float32 stay in a core's own cache."""


class EvaluatedPoints(NamedTuple):
    """Points, with one column each in the other arrays.

    Attributes:
        features: In float32, which is enough to choose among the points.
        on, off: The state of each neuron.
        shows: For each level, whether a change in the one after it reaches the outputs.
    """

    points: Floats
    features: np.ndarray
    on: Bools
    off: Bools
    shows: Bools

    def joined(self, more: EvaluatedPoints) -> EvaluatedPoints:
        rest = (np.hstack(pair) for pair in zip(self[1:], more[1:], strict=True))
        return EvaluatedPoints._make([np.vstack([self.points, more.points]), *rest])

    def states(self, neurons: slice, level: int) -> Floats:
        """1 for each of the neurons that is on, then each one off, where a change would show."""
        both = np.vstack([self.on[neurons], self.off[neurons]])
        return np.asarray(both & self.shows[level], dtype=np.float32)

    def best(self, ratios: Ratios, level: int, anywhere: Bools) -> tuple[Floats, Floats]:
        """Each ratio's largest value among the points, and where it takes it.

        Args:
            anywhere: For each ratio, whether points count at which a change would not show.
        """
        # A ratio mostly reads one or two layers, of many.
        used = np.flatnonzero(ratios.gains.any(axis=0) | ratios.costs.any(axis=0))
        features, shows = self.features[used], self.shows[level]
        record, places = np.full(len(anywhere), -1e9), np.full(len(anywhere), -1)
        for masks in ((np.ones_like(anywhere), shows), (anywhere, ~shows)):
            rows, columns = map(np.flatnonzero, masks)
            single = Ratios._make(x[:, used].astype(np.float32) for x in ratios.take(rows))
            known = features[:, columns]
            for batch in row_batches(len(columns) * bool(len(rows)), len(rows), _TABLE_ELEMENTS):
                table = single.table(known[:, batch].T)
                highest = table.argmax(axis=1)
                heights = table[np.arange(len(table)), highest]
                better = heights > record[rows]
                record[rows[better]] = heights[better]
                places[rows[better]] = columns[batch][highest[better]]
        return record, self.points[places] * (places >= 0)[:, None]
