"""Values that a linear readout has to reproduce."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from netident.arrays import Floats, Ints
from netident.network import Network
from netident.recovery.deep_relu.view import View, size

SHARE_OF_TOLERANCE = 0.1
"""Of the final check's, which also asks where a network errs more than on these points."""
FAR_SHARE = 3.0
"""Times that share, with coarse answers far out. Where an output stays small, the check allows only
a tenth of the tolerance for each unit of the point's size."""
NOISE_ALLOWED = 1e5, 3.0
"""In standard deviations. Exact answers are reproduced through several layers of traced weights."""
DEPENDENT = 1e-11
"""Features that differ by less than this share are the same but for the errors of tracing."""
WIDEST_RANGE = 1e-5
"""Of the features' lengths that is levelled out. Shorter ones may be nothing but those errors."""


def robust_loss(misfits: Floats) -> float:
    """Their squares up to about one tolerance. A missing neuron's far greater ones count less."""
    return float(2 * np.sum(np.hypot(misfits, 1) - 1))


class Answers(NamedTuple):
    """Points, the (n, outputs) values there, and the misfit that each point is allowed."""

    points: Floats
    values: Floats
    tolerances: Floats

    @staticmethod
    def ask(view: View, points: Floats) -> Answers:
        return Answers.of(view, points, *view.ask(points))

    @staticmethod
    def of(view: View, points: Floats, values: Floats, noise: Floats) -> Answers:
        scale = size(points) * np.sqrt(values.shape[1])
        if not (view.search.exact or view.bounded):
            growth = np.maximum(np.abs(values).min(axis=1), size(points) / 10)
            scale = np.minimum(scale, FAR_SHARE * (1 + growth))
        allowed = SHARE_OF_TOLERANCE * view.search.tolerance * scale
        for_noise = view.choose(NOISE_ALLOWED) * noise
        if view.folded:
            # The check allows no more in the corners, where the noise is far greater.
            for_noise = np.minimum(for_noise, np.maximum(allowed, view.sigmas * noise))
        return Answers(points, values, allowed + for_noise)

    def joined(self, other: Answers) -> Answers:
        return Answers(*map(np.concatenate, zip(self, other, strict=True)))

    def take(self, index: Ints | slice) -> Answers:
        return Answers(*(column[index] for column in self))

    def misfit(self, predictions: Floats) -> Floats:
        """At each point, in units of its tolerance."""
        return np.linalg.norm(predictions - self.values, axis=1) / self.tolerances

    def worst(self, network: Network) -> float:
        return float(self.misfit(network(self.points)).max())

    def loss(self, network: Network) -> float:
        return float(np.sum(self.misfit(network(self.points)) ** 2))

    def robust_loss(self, network: Network) -> float:
        return robust_loss(self.misfit(network(self.points)))

    def loosened(self, factor: float) -> Answers:
        return self._replace(tolerances=factor * self.tolerances)

    def regress(self, features: Floats) -> Floats:
        """The (features, outputs) weights with the least misfit."""
        weights = 1 / self.tolerances[:, None]
        columns = features * weights
        # An open bend can make one feature huge, beside which all the others would be negligible.
        lengths = np.linalg.norm(columns, axis=0)
        lengths = np.maximum(lengths, max(np.median(lengths), WIDEST_RANGE * lengths.max()))
        solution = np.linalg.lstsq(columns / lengths, self.values * weights, rcond=DEPENDENT)[0]
        return np.asarray(solution / lengths[:, None], dtype=np.float64)

    def solve(self, features: Floats) -> tuple[Floats, Floats, float]:
        """Like `regress`, but without the directions that the points do not determine.

        Returns:
            The weights; those directions, as columns; and how far the weights may be off.
        """
        weights = 1 / self.tolerances[:, None]
        padding = np.zeros((max(0, features.shape[1] - len(features)), features.shape[1]))
        left, strengths, right = np.linalg.svd(np.vstack([features * weights, padding]), False)
        # A change of one along these moves the values by more than is tolerated.
        firm = strengths > 1
        pulls = left[: len(features), firm].T @ (self.values * weights)
        solution = right[firm].T @ (pulls / strengths[firm, None])
        return solution, right[~firm].T, float(1 / strengths[firm].min(initial=np.inf))
