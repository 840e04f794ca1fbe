"""A span corrected from long steps across it, which meet next to no kink."""

import numpy as np
from numpy.linalg import norm

from netident.arrays import Floats
from netident.network import Network
from netident.network.derivatives import jacobian
from netident.recovery.deep_relu.view import FAR, View, size
from netident.recovery.search import Search, radii

POOL, EQUATIONS = 100, 4
"""For each dimension of a span: points to choose from, and equations for its tilt."""
OVER_NOISE = 5.0
"""Times the strongest direction of noise alone: the weakest that a span is taken to lack."""
BLURRED = 0.1, 0.5
"""Of the strongest such direction, and of the tilt. Steps along these do meet kinks, which leaves
up to this much unexplained."""


class Tilt:
    """Slopes across a span, as a linear function of those within it.

    Attributes:
        rows: Those through which the function reads its inputs, as far as they have been measured.
    """

    def __init__(self, search: Search, basis: Floats) -> None:
        self.view, self.basis, self.rows = View(search), basis, basis
        self._others = np.linalg.svd(basis)[2][len(basis) :]
        # Both in standard deviations of the latter.
        self._within, self._across = np.empty((0, len(basis))), np.empty((0, len(self._others)))

    def measure(self, points: Floats, slopes: Floats, length: float) -> Floats:
        """Returns the whole Jacobians, with shape (n, n_outputs, n_inputs).

        Args:
            slopes: (n, n_outputs, rank), the Jacobians within the span.
            length: Of the steps, over the size of the point.
        """
        view, others, jacobians = self.view, self._others, []
        for point, within, step in zip(points, slopes, length * size(points), strict=True):
            ahead, back = (np.minimum(step, view.reach(point[None], x)) for x in (others, -others))
            steps = np.where(ahead >= back, ahead, -back)
            moved = np.vstack([point, point + steps[:, None] * others])
            values = view.search(moved)
            across = (values[1:] - values[0]).T / steps
            noise = view.noise(moved[:1], values[:1])[0] / np.sqrt(len(within)) * radii(1 / steps)
            self._within = np.vstack([self._within, within / noise])
            self._across = np.vstack([self._across, across / noise])
            jacobians.append(within @ self.basis + across @ others)
        self.rows = self.basis + np.linalg.lstsq(self._within, self._across)[0] @ others
        return np.array(jacobians)

    def measure_with(self, network: Network, sites: Floats) -> None:
        """At sites within the span, and at first also where a close network shows the most.

        The gradients that gave the span were taken at random, and hardly showed a faint neuron.
        """
        if not len(self._within):
            rng, rank = self.view.rng, len(self.basis)
            pool = FAR * rng.normal(size=(POOL * rank, rank))
            whitened = np.linalg.qr(jacobian(network, pool).reshape(-1, rank))[0]
            leverages = np.sum(whitened.reshape(len(pool), -1) ** 2, axis=1) + 1e-30
            count = EQUATIONS * rank // min(network.n_outputs, EQUATIONS)
            chosen = rng.choice(pool, count, replace=False, p=leverages / leverages.sum())
            sites = np.vstack([sites, chosen])
        self.measure(sites @ self.basis, jacobian(network, sites), np.sqrt(self.view.dimension))

    def lacking(self) -> Floats:
        """Directions across the span whose slopes no tilt explains, as rows."""
        explained = self._within @ (self.rows @ self._others.T)
        _, strengths, axes = np.linalg.svd(self._across - explained, full_matrices=False)
        blur = np.multiply(BLURRED, [strengths[0], norm(explained, 2)]).max()
        least = max(blur, OVER_NOISE * np.sqrt(explained.shape).sum())
        return axes[strengths > least] @ self._others
