"""The final check: a candidate against the function, on points that played no part in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats, Ints
from netident.errors import OracleError
from netident.network import INPUT, Network
from netident.recovery.heads import PLAIN
from netident.recovery.search import Search, radii

SCALES = (1e-3, 0.2, 4.0, 30.0, 1e3, 1e6, 1e9)
"""Multiples of the function's own scale that are checked besides the ordinary points."""

BOX_POINTS = 8192
MOST_INPUTS_FOR_ALL_CORNERS = 16
"""65,536 queries. Any neuron of the first layer that switches in a box does so between corners."""


class _Batch(NamedTuple):
    """Points in search coordinates, the function's answers, and the error allowed in each."""

    points: Floats
    values: Floats
    allowed: Floats
    ordinary: bool = False


@dataclass
class Check:
    """Holds the answers, so that a simplified candidate can be judged without new queries.

    Attributes:
        bounded: Whether the caller gave a box.
        error: Of the last network judged: on the ordinary points, over the outputs' spread.
        fresh: The points asked since that network was settled.
        rivals: The number of its rivals that were drawn and excluded.
        all_corners: Whether every corner of the box has been asked.
    """

    search: Search
    bounded: bool
    batches: list[_Batch] = field(default_factory=list)
    error: float = np.inf
    fresh: int = 0
    rivals: int = 0
    all_corners: bool = False

    def run(self, candidate: Network) -> bool:
        """Ask fresh points, a few at first, and stop at the first failure.

        The points that earlier candidates were judged on come first, since they cost nothing.
        """
        network, self.error = self.search.restore(candidate), 0.0
        if not all(self._passes(network, batch) for batch in self.batches):
            return False
        self.fresh = self.rivals = 0
        for batch in self._in_box(candidate) if self.bounded else self._everywhere(candidate):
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

    def scope(self, network: Network) -> str:
        """What a pass has shown, and what it has not."""
        where = "in the box" if self.bounded else f"at scales from {SCALES[0]:g} to {SCALES[-1]:g}"
        shown = f"It matches on {self.fresh:,} fresh points {where}"
        if self.all_corners:
            shown += f", and at all {2 ** len(self._free_inputs):,} corners"
        if self.rivals:
            shown += f", which also exclude {self.rivals:,} rival networks"
        if self.bounded and not self.all_corners:
            rest = f"a neuron confined to those of the 2^{len(self._free_inputs)} corners that no"
        elif len(network.hidden) > 1:
            rest = "a neuron that acts only where no"
        else:
            rest = "a deeper neuron, or a group that cancels, which acts only where no"
        return f"{shown}. Not excluded: {rest} query reached."

    def _passes(self, network: Network, batch: _Batch) -> bool:
        gaps = np.abs(network(self.search.to_inputs(batch.points)) - batch.values)
        if batch.ordinary:
            spread = self._spread(batch.values)
            self.error = max(self.error, float((gaps / spread).max()))
        excess = np.nan_to_num(gaps / batch.allowed, nan=np.inf).max(axis=1)
        failures = batch.points[np.argsort(-excess, kind="stable")[: np.sum(excess > 1)]]
        self.search.failures, self.search.failure = failures, next(iter(failures), None)
        return not len(failures)

    def _ask(self, points: Floats, allow: Callable[[Floats], Floats]) -> _Batch:
        """Never from the query log, which may be that of another function."""
        search = self.search
        values, logged = search.oracle.ask_anew(len(points), lambda x: search.to_inputs(points[x]))
        allowed = allow(values)
        # Each of the two answers may be off by what is allowed.
        if (np.abs(values - logged) > 2 * allowed).any():
            raise OracleError(
                "The function no longer gives the answers in the query log. "
                "Start a new log, or remove this one."
            )
        return _Batch(points, values, allowed)

    def _spread(self, values: Floats) -> Floats:
        """Each output's standard deviation; for one that is constant here, its usual size."""
        spread = values.std(axis=0)
        if self.search.head is not PLAIN:
            return np.maximum(spread, spread.max() / 10 or 1.0)
        return np.where(spread > 2 * self._noise, spread, self.search.output_scale)

    @property
    def _noise(self) -> Floats:
        return self.search.noise * self.search.output_scale

    def _ordinary(self, points: Floats, least: Floats | float = 0.0) -> _Batch:
        search = self.search
        noise = self._noise * np.hypot(1, radii(points).mean() * search.noise_growth / search.noise)

        def allow(values: Floats) -> Floats:
            spread = self._spread(values)
            return np.maximum(search.tolerance_at(noise / spread) * spread, least)

        return self._ask(points, allow)._replace(ordinary=True)

    def _everywhere(self, candidate: Network) -> Iterator[_Batch]:
        search, network = self.search, self.search.restore(candidate)
        deep = _has_rivals(candidate) and len(candidate.hidden) > 1
        # One missed neuron of one layer shows on half of all far points, so few suffice.
        share, least, most = (50, 100, 1000) if deep else (500, 12, 128)
        share = int(np.clip(search.oracle.queries // share, least, most))
        usual = self._ordinary(search.rng.standard_normal((4 * share, search.n_inputs)))
        yield usual
        if deep:
            for points in self._against_rivals(candidate):
                yield self._at_any_scale(network, points, usual, 1)
        if (search.input_scale != 1).any():
            normal = search.rng.standard_normal((3 * share, search.n_inputs))
            floor = np.minimum(100 * self._noise, usual.allowed)
            yield self._ordinary(normal / search.input_scale, floor)
        shape = (len(SCALES), share, search.n_inputs)
        points = search.rng.standard_normal(shape) * np.reshape(SCALES, (-1, 1, 1))
        yield self._at_any_scale(network, points.reshape(-1, search.n_inputs), usual, share)

    def _at_any_scale(self, network: Network, points: Floats, usual: _Batch, run: int) -> _Batch:
        """The error allowed grows with the largest answer in each `run` of points."""
        search = self.search

        def allow(values: Floats) -> Floats:
            sizes = np.abs(values - usual.values.mean(axis=0)).reshape(-1, run, values.shape[1])
            growth = np.repeat(sizes.max(axis=1), run, axis=0)
            if search.noise_growth and search.head is PLAIN:
                # An output that stays flat out here is still a sum of terms that grow.
                growth = np.maximum(growth, np.outer(radii(points), search.output_scale) / 10)
            else:
                growth += self._steepness(network, points) / search.tolerance
            return usual.allowed + search.tolerance * growth

        return self._ask(points, allow)

    def _against_rivals(self, candidate: Network) -> Iterator[Floats]:
        """Points where the candidate differs from networks that match all batches so far."""
        from netident.recovery.rivals import Rivals

        rivals = Rivals(candidate, self.search.rng, bounded=self.search.box is not None)
        rivals.confirm(np.vstack([batch.points for batch in self.batches]))
        yield from rivals.batches()
        self.rivals = rivals.drawn

    def _steepness(self, network: Network, points: Floats) -> Floats:
        """How far the outputs move when far points move by the tolerance, as on a step's edge."""
        search = self.search
        reach = search.tolerance * np.maximum(radii(points) - 1, 0)[:, None]
        centre = network(search.to_inputs(points))
        moves = (reach * search.rng.standard_normal(points.shape) for _ in range(3))
        return np.max([np.abs(network(search.to_inputs(points + x)) - centre) for x in moves], 0)

    @property
    def _free_inputs(self) -> Ints:
        """Those whose range in the box is more than one value."""
        return np.flatnonzero(self.search.input_scale)

    def _in_box(self, candidate: Network) -> Iterator[_Batch]:
        usual = self._ordinary(self.search.sample(128))
        yield usual
        for points in self._aimed_in_box(candidate):
            yield self._ask(points, lambda _: usual.allowed)

    def _aimed_in_box(self, candidate: Network) -> Iterator[Floats]:
        search, free = self.search, self._free_inputs
        count, earlier = 64, sum(len(batch.points) for batch in self.batches) - self.fresh
        wanted = max(BOX_POINTS - earlier, BOX_POINTS // 2)
        few = len(free) <= MOST_INPUTS_FOR_ALL_CORNERS
        # Corners and the points against rivals take the place of some random ones.
        while self.fresh < (wanted // 2 if few else wanted):
            yield _corners(candidate, min(count, wanted - self.fresh), search.rng)
            count = min(2 * count, 512)
        if _has_rivals(candidate) and (len(candidate.hidden) > 1 or (few and search.depth != 1)):
            yield from self._against_rivals(candidate)
        if few and not self.all_corners and search.affordable(2 ** len(free)):
            corners = np.zeros((2 ** len(free), search.n_inputs))
            corners[:, free] = list(product((-1.0, 1.0), repeat=len(free)))
            # They stay among the batches, and so count for later candidates too.
            self.all_corners = True
            yield corners


def _has_rivals(candidate: Network) -> bool:
    return all(candidate.widths or [0]) and all(x.activation.homogeneous for x in candidate.hidden)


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
