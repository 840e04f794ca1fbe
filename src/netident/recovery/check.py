"""The final check: a candidate against the function, on points that played no part in it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats
from netident.network import INPUT, Network
from netident.recovery.heads import PLAIN
from netident.recovery.search import Search, radii

SCALES = (1e-3, 0.2, 4.0, 30.0, 1e3, 1e6, 1e9)
"""Multiples of the function's own scale that are checked besides the ordinary points."""

BOX_POINTS = 8192

_MOST_PER_SCALE = 16_384


class _Batch(NamedTuple):
    """Points in search coordinates, the function's answers, and the error allowed in each."""

    points: Floats
    values: Floats
    allowed: Floats
    ordinary: bool


@dataclass
class Check:
    """Holds the answers, so that a simplified candidate can be judged without new queries.

    Attributes:
        bounded: Whether the caller gave a box.
        error: Of the last network judged: on the ordinary points, over the outputs' spread.
        fresh: The points asked since that network was settled.
    """

    search: Search
    bounded: bool
    batches: list[_Batch] = field(default_factory=list)
    error: float = np.inf
    fresh: int = 0

    def run(self, candidate: Network) -> bool:
        """Ask fresh points, a few at first, and stop at the first failure.

        The points that earlier candidates were judged on come first, since they cost nothing.
        """
        network, self.error = self.search.restore(candidate), 0.0
        if not all(self._passes(network, batch) for batch in self.batches):
            return False
        self.fresh = 0
        for batch in self._in_box(candidate) if self.bounded else self._everywhere(network):
            self.batches.append(batch)
            self.fresh += len(batch.points)
            if not self._passes(network, batch):
                return False
        return True

    def also_passes(self, candidate: Network) -> bool:
        network, before, self.error = self.search.restore(candidate), self.error, 0.0
        if all(self._passes(network, batch) for batch in self.batches):
            return True
        self.error = before
        return False

    def spot_check(self, candidate: Network, rng: np.random.Generator) -> bool:
        """Ask a few more ordinary points, drawn from a generator that the search does not use."""
        points = replace(self.search, rng=rng).sample(16)
        batch = _Batch(points, self._ask(points), self.batches[0].allowed, ordinary=False)
        return self._passes(self.search.restore(candidate), batch)

    def _passes(self, network: Network, batch: _Batch) -> bool:
        gaps = np.abs(network(self.search.to_inputs(batch.points)) - batch.values)
        if batch.ordinary:
            spread = self._spread(batch.values)
            self.error = max(self.error, float((gaps / spread).max()))
        excess = np.nan_to_num(gaps / batch.allowed, nan=np.inf).max(axis=1)
        self.search.failure = batch.points[excess.argmax()] if excess.max() > 1 else None
        return self.search.failure is None

    def _ask(self, points: Floats) -> Floats:
        return self.search.oracle.ask(len(points), lambda rows: self.search.to_inputs(points[rows]))

    def _spread(self, values: Floats) -> Floats:
        """Each output's standard deviation; for one that is constant here, its usual size."""
        spread = values.std(axis=0)
        if self.search.head is not PLAIN:
            return np.maximum(spread, spread.max() / 10 or 1.0)
        return np.where(spread > 2 * self._noise, spread, self.search.output_scale)

    @property
    def _noise(self) -> Floats:
        return self.search.noise * self.search.output_scale

    def _ordinary(self, points: Floats) -> _Batch:
        values = self._ask(points)
        spread = self._spread(values)
        noise = self._noise * np.hypot(
            1, radii(points).mean() * self.search.noise_growth / self.search.noise
        )
        return _Batch(
            points, values, self.search.tolerance_at(noise / spread) * spread, ordinary=True
        )

    def _everywhere(self, network: Network) -> Iterator[_Batch]:
        search = self.search
        share = _points_per_scale(search, network)
        usual = self._ordinary(search.rng.standard_normal((4 * share, search.n_inputs)))
        yield usual
        if (search.input_scale != 1).any():
            normal = search.rng.standard_normal((3 * share, search.n_inputs))
            given = self._ordinary(normal / search.input_scale)
            floor = np.minimum(100 * self._noise, usual.allowed)
            yield given._replace(allowed=np.maximum(given.allowed, floor))

        shape = (len(SCALES), share, search.n_inputs)
        points = search.rng.standard_normal(shape) * np.reshape(SCALES, (-1, 1, 1))
        points = points.reshape(-1, search.n_inputs)
        values = self._ask(points)
        sizes = np.abs(values - usual.values.mean(axis=0)).reshape(len(SCALES), share, -1)
        growth = np.repeat(sizes.max(axis=1), share, axis=0)
        if search.noise_growth and search.head is PLAIN:
            # An output that stays flat out here is still a sum of terms that grow.
            growth = np.maximum(growth, np.outer(radii(points), search.output_scale) / 10)
        else:
            growth += self._steepness(network, points) / search.tolerance
        allowed = usual.allowed + search.tolerance * growth
        yield _Batch(points, values, allowed, ordinary=False)

    def _steepness(self, network: Network, points: Floats) -> Floats:
        """How far the outputs move when far points move by the tolerance, as on a step's edge."""
        search = self.search
        reach = search.tolerance * np.maximum(radii(points) - 1, 0)[:, None]
        centre = network(search.to_inputs(points))
        moves = (reach * search.rng.standard_normal(points.shape) for _ in range(3))
        return np.max([np.abs(network(search.to_inputs(points + x)) - centre) for x in moves], 0)

    def _in_box(self, candidate: Network) -> Iterator[_Batch]:
        usual = self._ordinary(self.search.sample(128))
        yield usual
        count, earlier = 64, sum(len(batch.points) for batch in self.batches) - self.fresh
        wanted = max(BOX_POINTS - earlier, BOX_POINTS // 2)
        while self.fresh < wanted:
            points = _corners(candidate, min(count, wanted - self.fresh), self.search.rng)
            yield _Batch(points, self._ask(points), usual.allowed, ordinary=False)
            count = min(2 * count, 512)


def _points_per_scale(search: Search, network: Network) -> int:
    spent = search.oracle.queries
    if len(network.hidden) < 2 or not all(x.activation.piecewise_linear for x in network.hidden):
        # A missed neuron shows on half of all far points, so few suffice; costly runs get more.
        return int(np.clip(spent // 500, 12, 128))
    # A deep piecewise-linear network can be wrong on a sliver of space and right elsewhere.
    usual = int(np.clip(spent // 50, 100, 1000))
    if network.is_chain:
        return usual
    # Skips mean that some weights were left open, which is when such slivers occur.
    return max(usual, min(_MOST_PER_SCALE, (1 << 20) // search.n_inputs, search.affordable(30)))


def _corners(candidate: Network, count: int, rng: np.random.Generator) -> Floats:
    """Points of the cube where a neuron that seldom switches is likeliest to.

    Such a neuron cuts off a corner. Neurons of a trained network resemble one another, so many
    of the corners are extreme for a mix of a few known ones. The rest are lopsided at random.
    """
    size = candidate.n_inputs
    rows = np.vstack([layer.weights[INPUT] for layer in candidate.layers if INPUT in layer.weights])
    rows = rows / np.maximum(radii(rows), 1e-300)[:, None]
    leaning = rng.standard_normal((count, size)) + 1.5 * rng.standard_normal((count, 1))
    if len(rows):
        aimed = leaning[: count // 2]
        aimed *= 0.2
        for _ in range(3):
            weight = rng.standard_normal((len(aimed), 1)) * rng.exponential(size=(len(aimed), 1))
            aimed += weight * rows[rng.integers(len(rows), size=len(aimed))]
    # One point in four keeps some inputs inside their range.
    return np.clip(leaning * rng.choice([1e9, 1e9, 1e9, 1.0], (count, 1)), -1, 1)
