"""The span of the first layer's rows, to which the search keeps when there are more inputs."""

from dataclasses import replace

import numpy as np
from numpy.linalg import norm

from netident.arrays import Bools, Floats
from netident.network import Network
from netident.network.derivatives import jacobian
from netident.recovery.corners import draw_corners
from netident.recovery.deep_relu.answers import SHARE_OF_TOLERANCE
from netident.recovery.deep_relu.folding import INPUTS_PER_GROUP, folded
from netident.recovery.deep_relu.measuring import measure_slopes
from netident.recovery.deep_relu.view import FAR, MANY_DIMENSIONS, History, View, size
from netident.recovery.search import Search

SPAN_PAIRS = 3
"""Of opposite points, which are tested at a time for a gradient outside the span."""
CORNER_PAIRS = 30
"""The same in a box, where a neuron may be on at few corners."""
NEAR_CORNER, OFF_WALL = 0.9, 1e-3
"""Room for steps across the span: at those corners, and at a point where a check failed."""
SPAN_STEP = 1e-3
"""Of the point's length. A tilt of the span that this does not show costs about 1e-10."""
IDLE_GRADIENTS = 6
"""In a row that add nothing, before the span counts as whole. The final check finds the rest."""
GREAT_ANSWERS = 100.0
"""Spreads. With answers as great as this, that tilt would use up a tenth of the tolerance."""
FAR_STEP = 0.02
"""The first try for a Jacobian far out, over the size of the point: a usual spacing of kinks."""
TILT_POOL, TILT_EQUATIONS = 100, 4
"""For each dimension of a span: points to choose from, and equations for its tilt."""


def restrict_to_span(view: View, sites: Floats) -> View:
    """Drop the directions along which the function is constant, far out and at the `sites`.

    A first layer narrower than the input confines every gradient to the span of its rows.
    """
    most = view.dimension // INPUTS_PER_GROUP if view.bounded else view.dimension - 1
    if view.bounded and not (view.search.exact and view.dimension > MANY_DIMENSIONS):
        return view
    rows, visited = np.empty((0, view.dimension)), list[tuple[Floats, Floats]]()
    rank, idle, axes, sites = 0, 0, rows, view.confine(sites, OFF_WALL)
    while idle < IDLE_GRADIENTS and rank <= most:
        points = _outlying_points(view, rows)
        if rank and view.search.exact:
            points = points[leaves_span(view, axes[:rank], points)]
        points = np.vstack([sites, points[:2]])
        if not len(points):
            idle += 2
            continue
        jacobians, errors = measure_slopes(view, points, FAR_STEP * size(points))
        rows, sites = np.vstack([rows, *(jacobians.mT / errors[:, None, None])]), sites[:0]
        visited += [(points[k], jacobians[k]) for k in np.flatnonzero(np.isfinite(errors))]
        _, strengths, axes = np.linalg.svd(rows, full_matrices=False)
        found = int(np.sum(strengths > view.sigmas * np.sqrt(sum(rows.shape))))
        # With several outputs, a Jacobian tests more than a gradient does.
        rank, idle = (
            found,
            0 if found > rank else idle + min(view.search.n_outputs, IDLE_GRADIENTS // 2),
        )
    if not 0 < rank <= most:
        return view
    # The check in a box allows the same error everywhere, however great the answers are.
    strict = view.bounded and np.abs(view.history.rows()[1]).max() > GREAT_ANSWERS
    basis = (
        _sharpened(view, axes[:rank], visited) if strict or not view.search.exact else axes[:rank]
    )
    return folded(view, basis) if view.bounded else replace(view, basis=basis, history=History())


def _outlying_points(view: View, gradients: Floats) -> Floats:
    """Far out, each first-layer neuron is on at one of two opposite points."""
    if view.bounded:
        corners = NEAR_CORNER * draw_corners(gradients, CORNER_PAIRS, view.rng)
        return np.vstack([corners, -corners])
    return FAR * np.kron(view.rng.normal(size=(SPAN_PAIRS, view.dimension)), [[1], [-1]])


def leaves_span(view: View, basis: Floats, points: Floats) -> Bools:
    """Whether a step across the span changes the function. Two queries spare a whole Jacobian."""
    moves = view.rng.normal(size=points.shape)
    moves -= moves @ basis.T @ basis
    points = view.confine(points, OFF_WALL)
    lengths = np.minimum(SPAN_STEP * size(points), view.reach(points, moves))
    values, noises = view.ask(np.stack([points, points + lengths[:, None] * moves]))
    # In a box no move is longer than about one, so a slight tilt cannot add up to much.
    slight = view.bounded * SHARE_OF_TOLERANCE * view.search.tolerance * lengths
    return norm(values[1] - values[0], axis=1) > np.maximum(view.sigmas * noises[0], slight)


def _sharpened(view: View, basis: Floats, visited: list[tuple[Floats, Floats]]) -> Floats:
    points, jacobians = map(np.array, zip(*visited, strict=True))
    # The second steps are as long as the point, beyond which the noise would grow with them.
    for length in (1.0, np.sqrt(view.dimension))[: 1 if view.bounded else 2]:
        tilt = Tilt(view.search, basis)
        tilt.measure(points, jacobians.mT @ basis.T, length)
        basis = np.linalg.qr(tilt.rows.T)[0].T
    return basis


class Tilt:
    """Corrects a span from long steps across it, which meet next to no kink.

    Attributes:
        rows: Those through which the function reads its inputs, as far as they have been measured.
    """

    def __init__(self, search: Search, basis: Floats) -> None:
        self.search, self.basis, self.rows = search, basis, basis
        self._others = np.linalg.svd(basis)[2][len(basis) :]
        self._within, self._across = list[Floats](), list[Floats]()

    def measure(self, points: Floats, slopes: Floats, length: float) -> None:
        """Args:
        slopes: (n, n_outputs, rank), the Jacobians within the span.
        length: Of the steps, over the size of the point.
        """
        for point, step in zip(points, length * size(points), strict=True):
            ahead, back = (
                np.minimum(step, View(self.search).reach(point[None], x))
                for x in (self._others, -self._others)
            )
            steps = np.where(ahead >= back, ahead, -back)
            rises = self.search(point + steps[:, None] * self._others) - self.search(point[None])
            self._across.append(rises.T / steps)
        self._within.extend(slopes)
        tilt = np.linalg.lstsq(np.vstack(self._within), np.vstack(self._across))[0]
        self.rows = self.basis + tilt @ self._others

    def measure_with(self, network: Network, sites: Floats) -> None:
        """At sites within the span, and at first also where a close network shows the most.

        The gradients that gave the span were taken at random, and hardly showed a faint neuron.
        """
        if not self._within:
            rng, rank = self.search.rng, len(self.basis)
            pool = FAR * rng.normal(size=(TILT_POOL * rank, rank))
            whitened = np.linalg.qr(jacobian(network, pool).reshape(-1, rank))[0]
            leverages = np.sum(whitened.reshape(len(pool), -1) ** 2, axis=1) + 1e-30
            count = TILT_EQUATIONS * rank // min(network.n_outputs, TILT_EQUATIONS)
            chosen = rng.choice(pool, count, replace=False, p=leverages / leverages.sum())
            sites = np.vstack([sites, chosen])
        self.measure(sites @ self.basis, jacobian(network, sites), np.sqrt(self.search.n_inputs))
