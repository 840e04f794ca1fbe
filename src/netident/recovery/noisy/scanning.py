"""The kinks of a line, down to the faintest that its noise leaves visible.

Gaps are halved until each is straight to the noise, which gives a polygon. Corners that the
polygon can do without are dropped, and each remaining side is fitted to all of its samples.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.recovery.lines import MAX_SAMPLES, CurvedError, Pieces, halfway
from netident.recovery.search import Search, radii

_GRID = 48
"""First samples, enough that kinks seldom cancel within one gap."""
_STENCILS = 24
"""Places at which the noise is measured, to about 15%."""
_STENCILS_ON_KINKS = 3
"""The worst of those are left out, since a wide layer has a kink within a few."""
_SLIGHT, _SUSPICIOUS_SHARE = 4.0, 0.5
"""If this share of the bent gaps is within so many limits, the noise among them is measured."""
_BLURRED = 2.5
"""A side that stands out from its neighbours by fewer tolerances is the rounding of one corner."""
_STENCIL_SPACING = 100
"""Times the noise: enough for the roundings of three answers to be unrelated."""
_LEAST_LEVEL = 0.8
"""Of the first estimate. A level that is low by chance would turn noise into kinks."""
_LEVEL_MARGIN = 1.35
"""Over two standard deviations of that level's estimate."""
_LEAST_ROUNDINGS = 16
"""In a gap. Within fewer, the rounding of the inputs looks like kinks."""
_LEAST_TRIMMED = 5
"""Gaps in a side that can spare both end samples: four samples are left to give its slope."""
_FINEST_ROUNDING = 1e-13
"""Of a point's radius: in float64, a sum over many inputs blurs a kink by about this much."""


class ScanLine(NamedTuple):
    """`origin + t * direction` for `|t| <= length`."""

    origin: Floats
    direction: Floats
    length: float


class _NoisySamples(NamedTuple):
    t: Floats
    values: Floats
    noise: Floats

    def take(self, index: Ints | Bools) -> "_NoisySamples":
        return _NoisySamples(*(field[index] for field in self))


def _joined(*parts: _NoisySamples) -> _NoisySamples:
    return _NoisySamples(*map(np.concatenate, zip(*parts, strict=True)))


def _gaps(left: _NoisySamples, middle: _NoisySamples, right: _NoisySamples) -> Floats:
    """How far each output of each middle sample is from the chord, in standard deviations."""
    share = (middle.t - left.t) / (right.t - left.t)
    gap = middle.values - left.values * (1 - share[:, None]) - right.values * share[:, None]
    noise = np.hypot(middle.noise, np.hypot(left.noise * (1 - share), right.noise * share))
    return gap / noise[:, None]


def _sag(left: _NoisySamples, middle: _NoisySamples, right: _NoisySamples) -> Floats:
    return radii(_gaps(left, middle, right))


def _ask(search: Search, line: ScanLine, t: Floats) -> _NoisySamples:
    ends = line.origin[None], line.direction[None]
    return _NoisySamples(t, *search.along(*ends, np.zeros(len(t), dtype=np.intp), t))


def _noise_near(search: Search, line: ScanLine, spots: Floats) -> tuple[float, float]:
    """The usual sag that noise causes there, and one that it seldom exceeds."""
    pace = max(float(radii(line.direction)), 1.0)
    spacing = np.minimum(_STENCIL_SPACING * search.noise * np.hypot(1, spots) / pace, 1e-3)
    gaps = _gaps(*(_ask(search, line, spots + share * spacing) for share in (-1.0, 0.13, 1.0)))
    gaps = gaps[np.argsort(radii(gaps))[:-_STENCILS_ON_KINKS]]
    level = max(float(radii(gaps.ravel())), _LEAST_LEVEL)
    # The mean square over many outputs varies little, unless they share a few neurons' rounding.
    overlaps = np.triu(gaps @ gaps.T, 1) ** 2
    products = np.triu(np.outer(*[np.sum(gaps**2, axis=1)] * 2), 1)
    independent = np.clip(products.sum() / (overlaps.sum() + 1e-300), 1, search.n_outputs)
    return level, level * (_LEVEL_MARGIN + 4 / np.sqrt(independent))


def scan(search: Search, line: ScanLine) -> Pieces:
    """Raises `CurvedError` if the line does not resolve into straight pieces."""
    widest, rng = np.arctan(line.length), search.rng
    # Rounding varies from place to place, and the first look measured it at four places only.
    level, limit = _noise_near(search, line, np.tan(0.9 * widest * rng.uniform(-1, 1, _STENCILS)))

    shares = np.linspace(-1, 1, _GRID) + rng.uniform(-0.5, 0.5, _GRID) / _GRID
    grid = np.r_[-line.length, np.tan(widest * shares[1:-1]), line.length]
    parts = [_ask(search, line, grid)]
    left, right = parts[0].take(np.arange(_GRID - 1)), parts[0].take(np.arange(1, _GRID))
    narrowest = _LEAST_ROUNDINGS * max(search.rounding, _FINEST_ROUNDING)
    while len(left.t):
        if sum(len(part.t) for part in parts) + len(left.t) > MAX_SAMPLES:
            raise CurvedError
        parts.append(middle := _ask(search, line, halfway(left.t, right.t)))
        sags = _sag(left, middle, right)
        # Where the line is noisier than on average, its gaps stay slightly bent and multiply.
        slight = middle.t[(sags > limit) & (sags < _SLIGHT * limit)]
        if len(slight) > max(_STENCILS, _SUSPICIOUS_SHARE * np.sum(sags > limit)):
            angles = np.arctan(rng.choice(slight, _STENCILS))
            angles *= 1 - rng.uniform(0, 1 / _GRID, _STENCILS)
            local = _noise_near(search, line, np.tan(angles))
            level, limit = max(level, local[0]), max(limit, local[1])
        bent = (sags > limit) & (right.t - left.t > narrowest * np.hypot(1, middle.t))
        left, middle, right = left.take(bent), middle.take(bent), right.take(bent)
        left, right = _joined(left, middle), _joined(middle, right)
    samples = _joined(*parts)
    samples = samples.take(np.argsort(samples.t))
    samples, limit = samples._replace(noise=level * samples.noise), limit / level
    sides = _fit_sides(samples, _corners(samples, limit), search.oracle.check_time)
    return _pieces(line, samples, sides, limit)


def _weakest(strengths: Floats, limit: float) -> Bools:
    """Entries below the limit, no two of them adjacent."""
    padded = np.r_[np.inf, strengths, np.inf]
    return (strengths < limit) & (strengths <= padded[:-2]) & (strengths < padded[2:])


def _corners(samples: _NoisySamples, limit: float) -> Ints:
    kept = np.arange(len(samples.t))
    sags, stale = np.full(len(kept), np.inf), kept[1:-1]
    while len(stale):
        sags[stale] = _sag(*(samples.take(kept[stale + side]) for side in (-1, 0, 1)))
        dropped = _weakest(sags, limit)
        beside = (np.roll(dropped, 1) | np.roll(dropped, -1))[~dropped]
        kept, sags = kept[~dropped], sags[~dropped]
        stale = 1 + np.flatnonzero((beside | (sags < limit))[1:-1])
    return kept


class _Sides(NamedTuple):
    """Lines fitted to the samples `first` to `last`."""

    first: Ints
    last: Ints
    centres: Floats
    levels: Floats
    slopes: Floats
    slope_errors: Floats


def _fit_sides(samples: _NoisySamples, corners: Ints, check_time: Callable[[], None]) -> _Sides:
    rows = []
    for first, last in pairwise(corners):
        check_time()
        # A corner may lie just beyond its kink.
        trim = int(last - first >= _LEAST_TRIMMED)
        t, values, noise = (field[first + trim : last + 1 - trim] for field in samples)
        weights = noise**-2.0
        centre = weights @ t / weights.sum()
        spread = weights @ (t - centre) ** 2
        slope = (weights * (t - centre)) @ values / spread
        rows.append((first, last, centre, weights @ values / weights.sum(), slope, spread**-0.5))
    return _Sides(*map(np.array, zip(*rows, strict=True)))


def _pieces(line: ScanLine, samples: _NoisySamples, sides: _Sides, limit: float) -> Pieces:
    t, values, noise = samples
    while True:
        turns = np.r_[np.inf, radii(np.diff(sides.slopes, axis=0)), np.inf]
        tolerance = limit * np.hypot(noise[sides.first], noise[sides.last])
        heights = np.minimum(turns[:-1], turns[1:]) * (t[sides.last] - t[sides.first]) / tolerance
        heights[[0, -1]] = np.inf
        if not (blurred := _weakest(heights, _BLURRED)).any():
            break
        sides = _Sides._make(field[~blurred] for field in sides)

    before, after = sides.last[:-1], sides.first[1:]
    middles = (t[before] + t[after]) / 2
    jumps = np.diff(sides.slopes, axis=0)
    sizes = np.maximum(radii(jumps), 1e-100)
    ends = [slice(None, -1), slice(1, None)]
    low, high = (
        sides.levels[x] + sides.slopes[x] * (middles - sides.centres[x])[:, None] for x in ends
    )
    back = np.mean((high - low) * jumps, axis=1) / sizes**2
    slack = limit * np.hypot(noise[before], noise[after])
    meet = radii(high - low - back[:, None] * jumps) < slack
    meet &= np.abs(back) < (t[after] - t[before]) / 2 + 2 * slack / sizes
    return Pieces(
        line.origin,
        line.direction,
        starts=t[sides.first],
        ends=t[sides.last],
        slopes=sides.slopes,
        slope_errors=sides.slope_errors,
        kinks=np.clip(middles - back, sides.centres[:-1], sides.centres[1:]),
        kink_errors=slack / sizes,
        single=meet,
        samples=t,
        values=values[:, 0],
    )
