"""The kinks found on one neuron's surface, and the neuron that they determine."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats
from netident.recovery.deep_relu.measuring import SIGNIFICANT, Facet
from netident.recovery.deep_relu.sketch import Neuron, Sketch, hinges, with_ones
from netident.recovery.deep_relu.view import size

WELL_BEYOND = 1e-3
"""A kink in its place this far beyond a neuron, over its size, shows that hinge to be zero."""


class Fit(NamedTuple):
    """A neuron, and the covariance `root @ root.T` of its affine and `free` coefficients."""

    neuron: Neuron
    free: Bools
    root: Floats

    def spread(self, points: Floats, values: Floats) -> Floats:
        """Rows whose inner products are the covariances of the neuron's values, over sizes."""
        crossed = hinges(values, self.neuron.sides)[:, self.free]
        return np.hstack([with_ones(points), crossed]) @ self.root / size(points)[:, None]


@dataclass(frozen=True)
class Evidence:
    """What is known of one surface. The last three arrays have an entry per known neuron.

    Attributes:
        facet: Where the surface was first seen.
        level: Only neurons of lower levels may bend it.
        points, errors: Its kinks, and the standard deviation of the neuron's value at each.
        sides: The sign of each neuron at the facet.
        free: The hinges whose coefficients the kinks determine.
        open: The hinges that no kink lies beyond. Those neither free nor open are zero.
    """

    facet: Facet
    level: int
    points: Floats
    errors: Floats
    sides: Floats
    free: Bools
    open: Bools

    @staticmethod
    def of(facet: Facet, level: int, sketch: Sketch) -> Evidence:
        sides = np.where(sketch.values(facet.point[None])[0] < 0, -1.0, 1.0)
        points, errors = facet.point[None], np.array([facet.point_error])
        none = np.zeros(sketch.count, dtype=bool)
        return Evidence(facet, level, points, errors, sides, none, sketch.level_of < level)

    def adding(self, points: Floats, errors: Floats) -> Evidence:
        return replace(
            self, points=np.vstack([self.points, points]), errors=np.append(self.errors, errors)
        )

    def meeting(self, values: Floats, level: int) -> Evidence:
        """Allow for one more neuron, given its values at the kinks."""
        side = -1.0 if values[0] < 0 else 1.0
        passed = (-side * values > WELL_BEYOND * size(self.points)).any()
        return replace(
            self,
            sides=np.append(self.sides, side),
            free=np.append(self.free, False),
            open=np.append(self.open, level < self.level and not passed),
        )

    def keeping(self, kept: Bools) -> Evidence:
        """Forget the neurons that are not kept."""
        return replace(self, sides=self.sides[kept], free=self.free[kept], open=self.open[kept])

    def beyond(self, values: Floats) -> Bools:
        """For each point and neuron, whether the point lies beyond an open hinge."""
        return self.open & (self.sides * values < 0)

    def fit(self, sketch: Sketch) -> Fit:
        """Weighted least squares, in which the facet's normal fixes the scale."""
        dimension, blur = sketch.dimension, self.facet.normal_error
        crossed = hinges(sketch.values(self.points), self.sides)[:, self.free]
        rows = np.hstack([with_ones(self.points), crossed]) / self.errors[:, None]
        # The faint prior on the hinges keeps the system regular whatever the kinks are.
        prior = np.concatenate([np.full(dimension, 1 / blur), np.full(1 + self.free.sum(), 1e-6)])
        rows = np.vstack([rows, np.diag(prior)])
        targets = np.zeros(len(rows))
        targets[len(self.points) :][:dimension] = self.facet.normal / blur
        root = np.linalg.inv(np.linalg.qr(rows, mode="r"))
        basis, solution = rows @ root, np.zeros(len(root))
        # The weights span many orders of magnitude, so the solution needs refining.
        for _ in range(3):
            solution += root @ ((targets - rows @ solution) @ basis)
        bends = np.zeros(sketch.count)
        bends[self.free] = solution[dimension + 1 :]
        error = float(np.median(self.errors / size(self.points)))
        neuron = Neuron(solution[: dimension + 1], bends, self.sides, self.level, error)
        return Fit(neuron, self.free, root)

    def pruned(self, sketch: Sketch) -> Evidence:
        """With insignificant hinges set to zero, and at the lowest level that the others allow."""
        fit = self.fit(sketch)
        doubt = np.linalg.norm(fit.root[sketch.dimension + 1 :], axis=1)
        free = self.free.copy()
        free[self.free] = np.abs(fit.neuron.bends[self.free]) > SIGNIFICANT * doubt
        level = int(sketch.level_of[free].max(initial=-1)) + 1
        return replace(self, free=free, level=level, open=self.open & (sketch.level_of < level))
