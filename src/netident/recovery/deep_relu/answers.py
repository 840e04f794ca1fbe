"""Values that a linear readout has to reproduce."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from netident.arrays import Floats
from netident.network import Network
from netident.recovery.deep_relu.view import View, size


class Answers(NamedTuple):
    """Points, the (n, outputs) values there, and the misfit that each point is allowed."""

    points: Floats
    values: Floats
    tolerances: Floats

    @staticmethod
    def ask(view: View, points: Floats) -> Answers:
        values, noise = view.ask(points)
        scale = size(points) * np.sqrt(values.shape[1])
        return Answers(points, values, view.search.tolerance / 10 * scale + 1e5 * noise)

    def joined(self, other: Answers) -> Answers:
        return Answers(*map(np.concatenate, zip(self, other, strict=True)))

    def misfit(self, predictions: Floats) -> Floats:
        """At each point, in units of its tolerance."""
        return np.linalg.norm(predictions - self.values, axis=1) / self.tolerances

    def worst(self, network: Network) -> float:
        return float(self.misfit(network(self.points)).max())

    def loosened(self, factor: float) -> Answers:
        return self._replace(tolerances=factor * self.tolerances)

    def regress(self, features: Floats) -> Floats:
        """The (features, outputs) weights with the least misfit."""
        weights = 1 / self.tolerances[:, None]
        solution = np.linalg.lstsq(features * weights, self.values * weights, rcond=1e-11)[0]
        return np.asarray(solution, dtype=np.float64)
