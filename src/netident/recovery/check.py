"""The final check: a candidate against the function, on points that played no part in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple, cast

import numpy as np

from netident.arrays import Floats, Ints, row_batches
from netident.errors import OracleError
from netident.network import Network
from netident.network.gated import GatedBlock
from netident.oracle.counting import OTHER_FUNCTION
from netident.recovery.class_boundaries import OTHER_CLASS, beside_boundaries, clear_of_boundaries
from netident.recovery.corners import (
    ENOUGH_HITS,
    UNIFORM_SHARE,
    draw_corners,
    input_rows,
    into_box,
    numbered_corners,
    rarest_share,
)
from netident.recovery.heads import PLAIN
from netident.recovery.noise import deviations
from netident.recovery.quadrants import in_unseen_quadrants
from netident.recovery.quiet_layers import quiet_points
from netident.recovery.search import Search, radii
from netident.recovery.sharp_bends import in_sharp_bends
from netident.recovery.squashed import Squashed, shared_spread

SCALES = (1e-3, 0.2, 4.0, 30.0, 1e3, 1e6, 1e9)
"""Multiples of the function's own scale that are checked besides the ordinary points."""

BOX_POINTS = 8192
"""Random corners and other points. They show a neuron that acts at about 1 corner in 1,000."""
MOST_INPUTS_FOR_ALL_CORNERS = 16
"""65,536 queries. Any neuron of the first layer that switches in a box does so between corners."""
MOST_CORNERS = 1 << 20
"""When rare neurons call for more: all corners of 20 inputs, and about a second's work."""
_MOST_NUMBERS = 1 << 27
"""In those corners, which are kept for later candidates at a byte each."""
FAR_CLASSES, _LEAST_FAR_SCALE = 900, 1e3
"""Random points, from this scale on. They show a wrong class on 1 in 300, in 19 checks of 20."""
FLAT_POINTS, _FLAT_SCALES, _FLAT_SHARE = 3000, (4.0, 30.0, 1e3), 0.7
"""At each scale, for a candidate that has one value at this share of the points. A whole layer may
be off there, and its few neurons act on small regions only. One neuron alone is off at half."""
_TRIED_PAIRS = 2
"""For each of those, at no cost in queries. A class that has 1% of the points shows in 36."""
_CLEAR_OF_BOUNDARY = 30.0
"""Tolerances. A boundary may be off by one, and the way across it may be slanted."""
_BATCH = 8192
_LATEST = 10_000
"""Points that one check aims in a box with many inputs. Rivals need not match the earlier ones,
which are mostly random corners and would take most of the time."""


class Inconclusive(Exception):
    """No point contradicts the candidate, yet the evidence says that it is incomplete."""


class _Batch(NamedTuple):
    """Points in search coordinates, the function's answers, and the error allowed in each.

    Attributes:
        spread: What the error is stated against, if the points are ordinary ones.
    """

    points: Floats
    values: Floats
    allowed: Floats
    spread: Floats | None = None


@dataclass
class Check:
    """Holds the answers, so that a simplified candidate can be judged without new queries.

    Attributes:
        bounded: Whether the caller gave a box.
        error: Of the last network judged: on the ordinary points, over the outputs' spread.
        fresh: The points asked since that network was settled.
        rivals: The number of its rivals that were drawn and excluded.
        drawn, numbered: The corners of the box that were asked at random, and in order.
        latest_search: Which of the searches in a box of many inputs ran last.
        squashed: The first ordinary answers, if an output map saturates.
    """

    search: Search
    bounded: bool
    batches: list[_Batch] = field(default_factory=list)
    error: float = np.inf
    fresh: int = 0
    rivals: int = 0
    drawn: int = 0
    numbered: int = 0
    latest_search: int = 0
    squashed: Squashed | None = None

    @property
    def all_corners(self) -> bool:
        return self.bounded and self.numbered == 2 ** len(self._free_inputs)

    @property
    def only_to_rounding(self) -> int:
        """The outputs that `error` leaves out."""
        spread = self.batches[0].spread
        return 0 if spread is None else int(np.isinf(spread).sum())

    def run(self, candidate: Network | GatedBlock) -> bool:
        """Ask fresh points, a few at first, and stop at the first failure.

        The points that earlier candidates were judged on come first, since they cost nothing.
        """
        network, self.error = self.search.restore(candidate), 0.0
        if not all(self._passes(network, batch) for batch in self.batches):
            return False
        self.fresh = self.rivals = 0
        boxed = self.bounded and isinstance(candidate, Network)
        for batch in (
            self._in_box(cast(Network, candidate)) if boxed else self._everywhere(candidate)
        ):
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

    def scope(self, network: Network | GatedBlock) -> str:
        """What a pass has shown, and what it has not."""
        where = "in the box" if self.bounded else f"at scales from {SCALES[0]:g} to {SCALES[-1]:g}"
        scales = self.search.input_scale
        if not self.bounded and (scales != 1).any():
            sizes = dict.fromkeys(f"{x:.0e}" for x in (scales.min(), scales.max()))
            where += f" times inputs of size {' to '.join(sizes)}"
        shown = f"It matches on {self.fresh:,} fresh points {where}"
        if self.all_corners:
            shown += f", and at all {2 ** len(self._free_inputs):,} corners"
        if self.rivals:
            shown += f", which also exclude {self.rivals:,} rival networks"
        if self.bounded and not self.all_corners:
            # By the rule of three, a greater share would have shown in 19 checks of 20.
            rarity = int(UNIFORM_SHARE * self.drawn / 3)
            return f"{shown}. Not excluded: a neuron that acts at under 1 in {rarity:,} corners."
        if len(network.hidden) > 1:
            rest = "a neuron that acts only where no"
        else:
            rest = "a deeper neuron, or a group that cancels, which acts only where no"
        rest += " query reached"
        if self.search.head.saturates and not self.bounded:
            rarity = FAR_CLASSES // 3
            rest += f"; or another class at under 1 in {rarity} far points, where answers saturate"
        return f"{shown}. Not excluded: {rest}."

    def _passes(self, network: Network | GatedBlock, batch: _Batch) -> bool:
        gaps = self._gaps(network, batch)
        if batch.spread is not None:
            self.error = max(self.error, float((gaps / batch.spread).max()))
        allowed = batch.allowed
        if self.squashed is not None:
            least = self.search.tolerance * self.squashed.spread_at(batch.values)
            allowed = np.maximum(allowed, least)
        excess = np.nan_to_num(gaps / allowed, nan=np.inf).max(axis=1)
        failures = batch.points[np.argsort(-excess, kind="stable")[: np.sum(excess > 1)]]
        failures = failures.astype(np.float64)
        self.search.failures, self.search.failure = failures, next(iter(failures), None)
        return not len(failures)

    def _gaps(self, network: Network | GatedBlock, batch: _Batch) -> Floats:
        return np.abs(network(self.search.to_inputs(batch.points)) - batch.values)

    def _ask(self, points: Floats, allow: Callable[[Floats], Floats]) -> _Batch:
        """Never from the query log, which may be that of another function."""
        search = self.search

        def vet(values: Floats, logged: Floats) -> None:
            # Each of the two answers may be off by what is allowed.
            if not np.isnan(logged).all() and (np.abs(values - logged) > 2 * allow(values)).any():
                raise OracleError(OTHER_FUNCTION)

        values = search.oracle.ask_anew(len(points), lambda x: search.to_inputs(points[x]), vet)
        return _Batch(points, values, allow(values))

    def _spread(self, values: Floats) -> Floats:
        """Each output's standard deviation; for one that is constant here, its usual size."""
        if self.search.head is not PLAIN:
            return shared_spread(values)
        spread = deviations(values)
        return np.where(spread > 2 * self._noise, spread, self.search.output_scale)

    @property
    def _noise(self) -> Floats:
        return self.search.noise * self.search.output_scale

    def _ordinary(self, points: Floats, least: Floats | float = 0.0) -> _Batch:
        search = self.search
        noise = self._noise * np.hypot(1, radii(points).mean() * search.noise_growth / search.noise)

        def measures(values: Floats) -> tuple[Floats, Floats]:
            """The error allowed, and what an error is stated against."""
            spread = seen = self._spread(values)
            felt, rounded = noise, np.zeros(search.n_outputs)
            if search.head.slope is not None:
                own = Squashed(search, search.head.slope, values)
                spread, felt, rounded = own.spread, noise * own.noise_share, own.rounding
                self.squashed, seen = self.squashed or own, own.deviation
            allowed = np.maximum(search.tolerance_at(felt / spread) * spread, least)
            floor = least
            if search.exact and np.any(least):
                # If the size of input was misjudged, the noise at that size could drown these.
                sizes = np.where(np.ptp(values, axis=0) > 0, np.abs(values).max(axis=0), np.inf)
                allowed, floor = (np.minimum(x, search.tolerance * sizes) for x in (allowed, least))
            # A class that is all but certain shows its rounding, and the others show the error.
            telling = (rounded <= allowed) | (rounded > allowed).all()
            stated = np.where(telling, np.maximum(seen, floor / search.tolerance), np.inf)
            return np.maximum(allowed, rounded), stated

        batch = self._ask(points, lambda values: measures(values)[0])
        return batch._replace(spread=measures(batch.values)[1])

    def _everywhere(self, candidate: Network | GatedBlock) -> Iterator[_Batch]:
        search, network = self.search, self.search.restore(candidate)
        deep = (
            isinstance(candidate, Network) and _has_rivals(candidate) and len(candidate.hidden) > 1
        )
        # One missed neuron of one layer shows on half of all far points, so few suffice.
        share, least, most = (100, 100, 500) if deep else (500, 12, 128)
        share = int(np.clip(search.oracle.queries // share, least, most))
        usual = self._ordinary(search.rng.standard_normal((4 * share, search.n_inputs)))
        yield usual
        if deep and isinstance(candidate, Network):
            for points in self._against_rivals(candidate):
                yield self._at_any_scale(network, points, usual, 1)
            yield from self._in_wedges(candidate, usual)
        if isinstance(candidate, Network) and len(points := in_sharp_bends(candidate, search.rng)):
            # As for a kink, the place of a bend counts to the tolerance.
            allowed = usual.allowed + self._steepness(network, points, exact_within=0.0)
            yield self._ask(points, _fixed(allowed))
        if (search.input_scale != 1).any():
            normal = search.rng.standard_normal((3 * share, search.n_inputs))
            floor = np.minimum(100 * self._noise, usual.allowed)
            yield self._ordinary(normal / search.input_scale, floor)
        shape = (len(SCALES), share, search.n_inputs)
        points = search.rng.standard_normal(shape) * np.reshape(SCALES, (-1, 1, 1))
        yield self._at_any_scale(network, points.reshape(-1, search.n_inputs), usual, share)
        if search.head.saturates:
            yield from self._far_classes(network, usual, 5 * share)
        elif _is_mostly_flat(network(search.to_inputs(points.reshape(-1, search.n_inputs)))):
            for scale, batch in product(_FLAT_SCALES, row_batches(FLAT_POINTS, search.n_inputs)):
                more = search.rng.standard_normal((batch.stop - batch.start, search.n_inputs))
                yield self._at_any_scale(network, scale * more, usual, len(more))

    def _far_classes(
        self, network: Network | GatedBlock, usual: _Batch, pairs: int
    ) -> Iterator[_Batch]:
        """Random points where the answers saturate, and pairs across the boundaries there."""
        search, margin = self.search, _CLEAR_OF_BOUNDARY * self.search.tolerance

        def classify(points: Floats) -> Floats:
            return network(search.to_inputs(points))

        def far(count: int, least: float) -> Floats:
            scales = search.rng.choice([x for x in SCALES if x >= least], (count, 1))
            return scales * search.rng.standard_normal((2, count, search.n_inputs))

        # Coarse answers leave the weights too rough for more than the class.
        least, moves = (usual.allowed, _CLEAR_OF_BOUNDARY) if search.exact else (OTHER_CLASS, 1)
        for batch in row_batches(FAR_CLASSES, search.n_inputs):
            count = batch.stop - batch.start
            wanted = -(-pairs * count // FAR_CLASSES)
            beside = beside_boundaries(classify, far(_TRIED_PAIRS * count, 2), wanted, margin)
            clear = clear_of_boundaries(
                classify, far(count, _LEAST_FAR_SCALE)[0], margin, search.rng
            )
            points = np.vstack([beside, clear])
            allowed = least + moves * self._steepness(network, points)
            yield self._ask(points, _fixed(allowed))

    def _at_any_scale(
        self, network: Network | GatedBlock, points: Floats, usual: _Batch, run: int
    ) -> _Batch:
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

    def _asked(self, latest: int) -> Floats:
        return np.vstack([batch.points for batch in self.batches])[-latest:]

    def _against_rivals(self, candidate: Network, latest: int = 0) -> Iterator[Floats]:
        """Points where the candidate differs from networks that match all points, or the latest."""
        from netident.recovery.rivals import Rivals

        rivals = Rivals(candidate, self.search.rng, bounded=self.search.box is not None)
        rivals.confirm(self._asked(latest))
        yield from rivals.batches(self.search.affordable(3))
        self.rivals += rivals.drawn

    def _in_wedges(self, candidate: Network, usual: _Batch) -> Iterator[_Batch]:
        """A few points on each surface of a deep candidate, and more where it is nearly wrong."""
        from netident.recovery.deep_relu.wedge_sites import STAGES, WedgeSites

        sites = WedgeSites(self.search, candidate, usual.allowed)
        suspects = np.arange(len(sites.rows))
        for count, share in STAGES:
            points, owners = sites.draw(suspects, count, share)
            if not len(points):
                return
            batch = self._in_proportion(points, usual)
            strict = batch._replace(allowed=share * batch.allowed)
            yield strict if count == STAGES[-1][0] else batch
            suspects = np.unique(
                owners[(self._gaps(sites.network, batch) > strict.allowed).any(axis=1)]
            )

    def _in_proportion(self, points: Floats, usual: _Batch) -> _Batch:
        return self._ask(points, lambda _: usual.allowed * np.maximum(1, radii(points))[:, None])

    def _steepness(
        self, network: Network | GatedBlock, points: Floats, exact_within: float = 1.0
    ) -> Floats:
        """How far the outputs move when far points move by the tolerance, as on a step's edge."""
        search = self.search
        reach = search.tolerance * np.maximum(radii(points) - exact_within, 0)[:, None]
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
        if _has_rivals(candidate) and len(candidate.hidden) > 1:
            yield from self._in_wedges(candidate, usual)

    def _aimed_in_box(self, candidate: Network) -> Iterator[Floats]:
        search, free = self.search, self._free_inputs
        count, wanted = 64, max(BOX_POINTS - self.drawn, BOX_POINTS // 2)
        few = len(free) <= MOST_INPUTS_FOR_ALL_CORNERS
        # Corners and the points against rivals take the place of some random ones.
        while self.fresh < (wanted // 2 if few else wanted):
            yield self._draw(candidate, min(count, wanted - self.fresh))
            count = min(2 * count, 512)
        deep = len(candidate.hidden) > 1
        if _has_rivals(candidate) and deep and not few:
            # Each ascent starts from the points before it. Among many inputs, one is not enough.
            searches = [
                quiet_points(candidate, search.rng),
                self._between_corners(candidate),
                *(self._against_rivals(candidate, _LATEST) for _ in range(2)),
            ]
            # Each takes seconds, so the one that found the last fault goes first.
            for number in np.roll(range(len(searches)), -self.latest_search).tolist():
                self.latest_search = number
                yield from filter(len, searches[number])
        elif _has_rivals(candidate) and (deep or (few and search.depth != 1)):
            yield from self._against_rivals(candidate)
        if _has_rivals(candidate) and search.depth != 1:
            points = in_unseen_quadrants(candidate.layers[0], self._asked(_LATEST), search.rng)
            yield from filter(len, [points])
        yield from self._more_corners(candidate)

    def _between_corners(self, candidate: Network) -> Iterator[Floats]:
        """A later neuron may act only where most of a narrow first layer is just off.

        Ascent among many inputs stalls before that. So aim as if there were no box, where the
        first layer's values serve as coordinates, and bring those points into the box.
        """
        from netident.recovery.rivals import Rivals

        if candidate.widths[0] < candidate.n_inputs:
            rivals = Rivals(candidate, self.search.rng, bounded=False)
            rivals.confirm(self.batches[0].points)
            for points in rivals.batches(min(BOX_POINTS, self.search.affordable(3))):
                yield into_box(candidate, points)

    def _draw(self, candidate: Network, count: int) -> Floats:
        self.drawn += count
        return draw_corners(input_rows(candidate), count, self.search.rng)

    def _more_corners(self, candidate: Network) -> Iterator[Floats]:
        """All of them if they are few; else as many as the rarest neuron found calls for."""
        search, free = self.search, self._free_inputs
        total, most = 2 ** len(free), min(MOST_CORNERS, _MOST_NUMBERS // search.n_inputs)
        if self.all_corners:
            return
        if len(free) > MOST_INPUTS_FOR_ALL_CORNERS or not search.affordable(total):
            share = rarest_share(candidate, search.rng)
            needed = ENOUGH_HITS / max(share, 1e-30)
            if total > min(most, 4 * needed) or not search.affordable(total):
                while (missing := int(min(needed, most)) - self.drawn) > 0:
                    # Whole corners take an eighth of the memory.
                    yield np.sign(self._draw(candidate, min(missing, _BATCH))).astype(np.int8)
                if needed <= most:
                    return
                raise Inconclusive(
                    f"{search.restore(candidate)} matches every point asked, but one of its "
                    f"neurons switches at only about {share:.0e} of the box's corners, so others "
                    "are probably unseen. Give a wider box, or none."
                )
        # Those asked stay among the batches, and so count for later candidates too.
        while self.numbered < total:
            numbers = np.arange(self.numbered, min(self.numbered + _BATCH, total))
            self.numbered += len(numbers)
            yield numbered_corners(free, search.n_inputs, numbers).astype(np.int8)


def _is_mostly_flat(values: Floats) -> bool:
    return bool(np.mean((values == np.median(values, axis=0)).all(axis=1)) > _FLAT_SHARE)


def _fixed(allowed: Floats) -> Callable[[Floats], Floats]:
    return lambda _: allowed


def _has_rivals(candidate: Network) -> bool:
    return all(candidate.widths or [0]) and all(x.activation.homogeneous for x in candidate.hidden)
