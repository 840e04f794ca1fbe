"""Finding the kinks of a piecewise-linear function along straight lines.

Each round looks afresh at all samples, sorts the gaps between them into straight and open
ones, and asks for new samples in the open ones, on all lines in one batch. Gaps are measured
as angles, `arctan(t)`, in which both the kinks of a network and its noise are evenly spread.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from netident.arrays import Bools, Floats, Ints
from netident.recovery.search import Search

MAX_SAMPLES = 200_000
"""Per line. Past this the function is taken to be curved; it allows some 20,000 kinks."""

_SIGMAS = 6.0
"""Noise passes this once in a billion samples."""
_CLEAR = 8.0
"""A bend of this many tolerances is clear enough to be worth a closer look."""
_BALANCE = 5.0
"""Three points in a row vouch for a gap only if the other gap is not this many times shorter."""
_SKETCH_SIZE = 8
"""Random sums of the outputs. A kink hides from all of them almost never."""
_MAX_ROUNDS = 120
"""Twice the halvings that float64 allows."""
_CROWDED = 400
"""New samples on one line in a round, from which a test for curvature costs little."""
_DISTINCT = 300.0
"""Tolerances. The direction of such a bend is known so well that no other matches it by chance."""
_BALANCE_AT_KINK = 64.0
"""Like `_BALANCE`, beside a kink whose direction vouches for the gap as well."""
_CURVED_SIGMAS = 8
"""Of one answer. The mean of three second differences has less noise than that answer."""
_PARALLEL_ODDS = 100
"""At most one pair of unrelated bends in this many may be parallel, if direction is to be
evidence."""
_SHARP_BEND = 1e6
"""Tolerances. A curve with such a bend still bends clearly over a far shorter step."""


class CurvedError(Exception):
    """The function did not resolve into straight pieces."""


@dataclass(frozen=True)
class Pieces:
    """The k + 1 straight pieces and k kinks of the line `origin + t * direction`.

    Attributes:
        starts, ends: (k + 1,) the outermost samples of each piece.
        slopes: (k + 1, n_outputs).
        slope_errors: (k + 1,) standard deviations.
        kinks, kink_errors: (k,) where neighbouring pieces meet, and a bound on its error.
        single: (k,) false where several kinks, or a jump, lie too close to tell apart.
        samples, values: Every position that was asked, and the first output there.
    """

    origin: Floats
    direction: Floats
    starts: Floats
    ends: Floats
    slopes: Floats
    slope_errors: Floats
    kinks: Floats
    kink_errors: Floats
    single: Bools
    samples: Floats
    values: Floats

    @property
    def jumps(self) -> Floats:
        """The (k, n_outputs) change of slope at each kink."""
        return np.diff(self.slopes, axis=0)

    def at(self, t: Floats) -> Floats:
        return self.origin + t[:, None] * self.direction


def angle_between(left: Floats, right: Floats) -> Floats:
    return np.arctan2(right - left, 1 + left * right)


def halfway(left: Floats, right: Floats) -> Floats:
    """The point between two others that halves the angle."""
    left_radius, right_radius = np.hypot(1, left), np.hypot(1, right)
    return left + (right - left) * (left_radius / (left_radius + right_radius))


def count_curved(search: Search, sites: Floats, steps: Floats) -> int:
    """At how many sites five points a step apart bend evenly, as no scattering of kinks does."""
    lines, t = np.divmod(np.arange(5 * len(sites)), 5)
    values, noise = search.along(sites, steps, lines, t - 2.0)
    bends = np.diff(values.reshape(len(sites), 5, search.n_outputs), 2, axis=1)
    mean = _norms(bends.mean(axis=1))
    scatter = np.linalg.norm(bends - bends.mean(axis=1, keepdims=True), axis=2).max(axis=1)
    return int(
        np.sum(
            (mean > _CURVED_SIGMAS * np.sqrt(search.n_outputs) * noise[::5]) & (scatter < mean / 2)
        )
    )


def _norms(vectors: Floats) -> Floats:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


class _Samples(NamedTuple):
    """Sorted by line, then by `t`. `y` is a sketch of the answer in row `row` of all answers."""

    line: Ints
    t: Floats
    y: Floats
    tolerance: Floats
    row: Ints

    def take(self, index: Ints | Bools) -> _Samples:
        return _Samples(*(field[index] for field in self))  # type: ignore[arg-type]


class _LineState:
    """What the samples show so far. Gap `j` lies between samples `j` and `j + 1`."""

    def __init__(self, samples: _Samples) -> None:
        self.samples = samples
        line, t, y, tolerance, _ = samples
        self.real = line[:-1] == line[1:]
        self.width = np.where(self.real, angle_between(t[:-1], t[1:]), np.nan)
        before, after = t[1:-1] - t[:-2], t[2:] - t[1:-1]
        inner = self.real[:-1] & self.real[1:]
        span = np.where(inner, before + after, 1.0)
        left, right = after / span, before / span
        # The bend at each inner sample, in tolerances.
        self.bends = (y[:-2] - y[1:-1]) * left[:, None] + (y[2:] - y[1:-1]) * right[:, None]
        allowed = np.hypot(tolerance[1:-1], np.hypot(left * tolerance[:-2], right * tolerance[2:]))
        self.bends /= allowed[:, None]
        self.sizes = np.where(inner, _norms(self.bends), np.nan)
        self.lone_kink = self._lone_kinks()
        self._find_pieces()

    def _parallel(self, shift: int) -> tuple[Bools, Bools]:
        """For bends `shift` apart: whether both are distinct, and whether also parallel."""
        first, second = self.sizes[:-shift], self.sizes[shift:]
        distinct = (first > _DISTINCT) & (second > _DISTINCT)
        with np.errstate(divide="ignore", invalid="ignore"):
            units = self.bends / self.sizes[:, None]
            apart = np.minimum(*(_norms(units[:-shift] + s * units[shift:]) for s in (1, -1)))
            return distinct, distinct & (apart < 1 / first + 1 / second)

    def _lone_kinks(self) -> Bools:
        """Gaps whose two ends bend the same way in output space, which one kink explains.

        That also clears the gaps on both sides. It is evidence only where different kinks bend
        in different directions, as bends that share no gap show.
        """
        lone = np.zeros(len(self.real), dtype=bool)
        if self.bends.shape[1] > 1 and len(self.sizes) > 2:
            distinct, parallel = self._parallel(2)
            if distinct.sum() >= 4 + _PARALLEL_ODDS * parallel.sum():
                same_way = np.einsum("ij,ij->i", self.bends[:-1], self.bends[1:]) > 0
                lone[1:-1] = self._parallel(1)[1] & same_way
        return lone

    def _find_pieces(self) -> None:
        straight = self.sizes <= 1
        before, after = self.width[:-1], self.width[1:]
        clean = np.zeros(len(self.real), dtype=bool)
        balanced = straight & (before <= _BALANCE * after) & (after <= _BALANCE * before)
        clean[:-1] |= balanced | (self.lone_kink[1:] & (before <= _BALANCE_AT_KINK * after))
        clean[1:] |= balanced | (self.lone_kink[:-1] & (after <= _BALANCE_AT_KINK * before))
        # A short gap joins the piece that it continues.
        for _ in range(3):
            clean[1:] |= straight & clean[:-1] & (after <= before)
            clean[:-1] |= straight & clean[1:] & (before <= after)
        self.clean = clean
        continues = np.concatenate([[False], clean[:-1] & clean[1:] & straight, [False]])
        self.first = np.flatnonzero(clean & ~continues[:-1])
        self.last = np.flatnonzero(clean & ~continues[1:]) + 1

    def meetings(self) -> tuple[Floats, Floats, Bools]:
        """For neighbouring pieces: where they meet, how sharply, and whether they meet at all."""
        _, t, y, tolerance, _ = self.samples
        first, last = self.first, self.last
        length = t[last] - t[first]
        slopes = (y[last] - y[first]) / length[:, None]
        blur = np.hypot(tolerance[first], tolerance[last]) / length
        left, right = last[:-1], first[1:]
        jump, gap = np.diff(slopes, axis=0), t[right] - t[left]
        size = np.maximum(_norms(jump), 1e-100)
        overshoot = y[right] - y[left] - slopes[:-1] * gap[:, None]
        back = np.einsum("ij,ij->i", overshoot, jump) / size**2
        slack = tolerance[left] + tolerance[right] + (blur[:-1] + blur[1:]) * gap
        uncertainty = slack / size
        meet = (_norms(overshoot - back[:, None] * jump) <= 2 * slack) & (
            np.abs(back - gap / 2) <= gap / 2 + uncertainty
        )
        return t[right] - np.clip(back, 0, gap), uncertainty, meet

    def next_samples(self) -> tuple[Ints, Floats]:
        """The line and position of each sample to ask for."""
        line, t, *_ = self.samples
        sizes = np.concatenate([[0.0], np.nan_to_num(self.sizes), [0.0]])
        beside = np.concatenate([[0.0], np.nan_to_num(self.width), [0.0]])
        near_open = np.concatenate([[False], self.real & ~self.clean, [False]])
        beside_open = np.maximum((beside * near_open)[:-2], (beside * near_open)[2:])
        lopsided = self.width > _BALANCE * np.maximum(beside[:-2], beside[2:])
        split = near_open[1:-1] & ~self.lone_kink & (self.width > beside_open / 3)
        split &= (np.maximum(sizes[:-1], sizes[1:]) > _CLEAR) | lopsided | self._overlong()

        # Two pieces can meet on the function while a pair of kinks hides beside the spot, so
        # look just left and just right of it.
        kinks, uncertainty, meet = self.meetings()
        gap = self.last[:-1]
        simple = meet & (self.first[1:] == gap + 1) & self.real[np.minimum(gap, len(split) - 1)]
        gap, kinks, offset = gap[simple], kinks[simple], _CLEAR / 2 * uncertainty[simple]
        split[gap] = False
        look_left = ~self.lone_kink[gap] & (kinks - t[gap] > 2 * offset)
        look_right = ~self.lone_kink[gap] & (t[gap + 1] - kinks > 2 * offset)

        halved = np.flatnonzero(split)
        gaps = np.concatenate([halved, gap[look_left], gap[look_right]])
        middles = halfway(t[halved], t[halved + 1])
        new = np.concatenate([middles, (kinks - offset)[look_left], (kinks + offset)[look_right]])
        room = 4 * np.spacing(np.maximum(np.abs(new), 1.0))
        fits = (new - t[gaps] > room) & (t[gaps + 1] - new > room)
        return line[gaps[fits]], new[fits]

    def curvature_probes(self, rng: np.random.Generator) -> tuple[Ints, Floats, Floats]:
        """The line, position and step for a much closer look at three clear bends."""
        line, t, *_ = self.samples
        clear = 1 + rng.permutation(np.flatnonzero(self.sizes > _SHARP_BEND))[:3]
        gaps = np.minimum(t[clear] - t[clear - 1], t[clear + 1] - t[clear])
        return line[clear], t[clear], gaps * np.sqrt(_DISTINCT / self.sizes[clear - 1])

    def _overlong(self) -> Bools:
        """Gaps that continue a neighbour but are too long for it to vouch for them."""
        overlong = np.zeros(len(self.real), dtype=bool)
        faint = self.sizes <= _CLEAR
        overlong[:-1] |= faint & (self.width[:-1] > _BALANCE * self.width[1:])
        overlong[1:] |= faint & (self.width[1:] > _BALANCE * self.width[:-1])
        return overlong


def find_kinks(
    search: Search,
    origins: Floats,
    directions: Floats,
    low: ArrayLike,
    high: ArrayLike,
    *,
    grid: int = 9,
    max_samples: int = MAX_SAMPLES,
) -> list[Pieces]:
    """Resolve the function on each line `origins[j] + t * directions[j]`, `low <= t <= high`.

    Args:
        grid: Samples to start from on each line, at least 3.

    Raises:
        CurvedError: When a stretch is curved, or the lines take over `max_samples` each.
    """
    count, n_outputs = len(origins), search.n_outputs
    sketch = np.eye(n_outputs)
    if n_outputs > _SKETCH_SIZE:
        sketch = np.linalg.qr(search.rng.standard_normal((n_outputs, _SKETCH_SIZE)))[0]
    sigmas = _SIGMAS + np.sqrt(sketch.shape[1]) - 1
    bounds = np.stack([np.broadcast_to(side, count) for side in (low, high)], axis=1)
    shares = np.linspace(0, 1, grid) + search.rng.uniform(-0.2, 0.2, (count, grid)) / grid
    new = np.tan(np.arctan(bounds[:, :1]) + shares * np.diff(np.arctan(bounds)))
    new[:, [0, -1]] = bounds
    lines, new = np.repeat(np.arange(count), grid), new.ravel()

    answers: list[Floats] = []
    batches: list[_Samples] = []
    for _ in range(_MAX_ROUNDS):
        asked = sum(map(len, answers))
        if asked + len(new) > count * max_samples:
            raise CurvedError
        values, noise = search.along(origins, directions, lines, new)
        answers.append(values)
        rows = asked + np.arange(len(new))
        batches.append(_Samples(lines, new, values @ sketch, sigmas * noise, rows))
        samples = _Samples(*map(np.concatenate, zip(*batches, strict=True)))
        reading = _LineState(samples.take(np.lexsort((samples.t, samples.line))))
        lines, new = reading.next_samples()
        if not len(new):
            break
        # A curve looks like ever more kinks, so a crowded round calls for a direct test.
        if len(new) > _CROWDED * count:
            on, at, step = reading.curvature_probes(search.rng)
            sites = origins[on] + at[:, None] * directions[on]
            if count_curved(search, sites, step[:, None] * directions[on]) >= 2:
                raise CurvedError
    return _split_by_line(reading, np.concatenate(answers), sigmas, origins, directions)


def _split_by_line(
    reading: _LineState, answers: Floats, sigmas: float, origins: Floats, directions: Floats
) -> list[Pieces]:
    line, t, _, tolerance, row = reading.samples
    kinks, uncertainty, meet = reading.meetings()
    single = meet & (reading.first[1:] - reading.last[:-1] <= 2)
    found = []
    for index, (origin, direction) in enumerate(zip(origins, directions, strict=True)):
        own = slice(*np.searchsorted(line, [index, index + 1]))
        begin, end = np.searchsorted(reading.first, [own.start, own.stop])
        first, last = reading.first[begin:end], reading.last[begin:end]
        if begin == end:
            raise CurvedError
        length = t[last] - t[first]
        found.append(
            Pieces(
                origin,
                direction,
                starts=t[first],
                ends=t[last],
                slopes=(answers[row[last]] - answers[row[first]]) / length[:, None],
                slope_errors=np.hypot(tolerance[first], tolerance[last]) / sigmas / length,
                kinks=kinks[begin : end - 1],
                kink_errors=uncertainty[begin : end - 1],
                single=single[begin : end - 1],
                samples=t[own],
                values=answers[row[own], 0],
            )
        )
    return found
