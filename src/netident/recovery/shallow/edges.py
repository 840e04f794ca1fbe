"""Reading a step from inside its edge, where every other neuron is saturated."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats, Ints
from netident.recovery.jacobians import measure_jacobians
from netident.recovery.search import Search, radii
from netident.recovery.shallow.profiles import Profile, fit_profile

_BISECTIONS = 60
"""float64 allows no more."""
_MAX_GROUPS = 64
"""Of parallel neurons, each a slow fit. With more, the activation is simply wrong."""
_CHECK_SHARES = np.array([0.07, 0.96])
"""Of a step's height: far apart for a precise rate, and uneven so that symmetry hides nothing."""
_LEVEL_SIGMAS = 12.0
"""For a plateau. Wide, since the noise is a rough estimate and the ends are far out."""
_ALONE_SIGMAS = 40.0
"""For the shape of one neuron. Its rate and bias come from two points, which magnifies noise."""
_USABLE = 0.1
"""A normal with a greater relative error is left for another circle."""
_FLAT = 1e-7
"""Of the steepest slope. Newton's method would leap from a flatter place."""
_HEIGHT_MARGIN = 10
"""On that for a step's height, which the circle measured among many others."""
_STEEP = 0.35
"""Within this share of halfway up, a step is steep enough to be inverted well."""
_ON_EDGE = 0.48
"""And within this, it is not yet saturated."""
_INVERSION_ERROR = 1e-10
"""Of a step's height: what inverting the activation near its ends loses in float64."""
_AIMED_STEP, _BLIND_STEP = 0.3, 0.1
"""In the preactivation, so that a step stays on the edge: when the rate is known, and when it is
not."""
_OFFSET_SIGMAS = 8
"""Within which two readings of an offset agree."""
_NEWTON_STEPS, _CONVERGED = 25, 1e-15
"""In a step's tail each gains only a factor of e. They end at a change of a few roundings."""
_UNIT_SLACK = 1e-9
"""Far above the rounding of a unit vector's length. Any other tangent is longer by more."""


class Ridge(NamedTuple):
    """`profile(normal @ x + offset)`, and the error that it adds at an ordinary point."""

    profile: Profile
    normal: Floats
    offset: float
    error: float

    @property
    def height(self) -> Floats:
        """The change of the outputs from far behind the ridge to far in front."""
        g, rates, _, outgoing = self.profile
        return (g.tails[1].intercept - g.tails[0].intercept) * (np.sign(rates) @ outgoing)


class StepCrossings(NamedTuple):
    """Lines `base + t * tangent`, each of which crosses one step for `|t| <= half_length`."""

    bases: Floats
    tangents: Floats
    half_lengths: Floats
    heights: Floats


def invert(
    curve: Callable[[Floats], Floats],
    slope: Callable[[Floats], Floats],
    targets: Floats,
    start: float,
) -> Floats:
    """Newton's method from the steepest point of a step, from where it cannot overshoot."""
    t = np.full(targets.shape, start)
    floor = _FLAT * np.abs(slope(t[:1] if t.ndim else t)).max(initial=1e-300)
    for _ in range(_NEWTON_STEPS):
        slopes = slope(t)
        change = np.divide(targets - curve(t), slopes, np.zeros_like(t), where=abs(slopes) > floor)
        t += change
        if np.abs(change * slopes).max(initial=0) < _CONVERGED:
            break
    return t


def read_steps(search: Search, crossings: StepCrossings, g: Activation) -> list[Ridge | None]:
    """Measure the ridge on each line, or None where no clean step of this shape is there."""
    reader = _StepReader(search, crossings, g)
    alive = reader.find_plateaus()
    profiles, centres = reader.read_profiles(alive)
    ridges: list[Ridge | None] = [None] * len(crossings.bases)
    for index, ridge in zip(profiles, reader.read_normals(profiles, centres), strict=True):
        ridges[index] = ridge
    return ridges


class _StepReader:
    def __init__(self, search: Search, crossings: StepCrossings, g: Activation) -> None:
        self.search, self.g = search, g
        self.bases, self.tangents, self.half_lengths, self.heights = (x.copy() for x in crossings)
        self.floors = np.zeros_like(self.heights)
        self.bottom, self.top = (tail.intercept for tail in g.tails)
        self.middle = g.reflection.pivot / 2 if g.reflection else 0.0

    def _values(self, lines: Ints, t: Floats) -> Floats:
        values, _ = self.search.along(
            self.bases, self.tangents, lines.repeat(t.shape[1]), t.ravel()
        )
        return values.reshape(*t.shape, self.search.n_outputs)

    def _shares(self, lines: Ints, values: Floats) -> Floats:
        """How far up its step each of the (n, k, n_outputs) values is, from 0 to 1."""
        heights = self.heights[lines]
        rise = np.einsum("nkp,np->nk", values - self.floors[lines, None], heights)
        return rise / np.sum(heights**2, axis=1, keepdims=True)

    def _argument(self, shares: Floats) -> Floats:
        level = self.bottom + shares * (self.top - self.bottom)
        return invert(self.g.value, self.g.derivative, level, self.middle)

    def find_plateaus(self) -> Ints:
        """Move each line outward until both its ends are level. Returns those that get there."""
        pending = everything = np.arange(len(self.bases))
        tolerance = _LEVEL_SIGMAS * self.search.noise
        for attempt in range(12 if self.search.exact else 3):
            if attempt:
                self.bases[pending] *= 4
                self.half_lengths[pending] *= 4
            ends = self._values(pending, np.outer(self.half_lengths[pending], [-1, -0.7, 0.7, 1]))
            rise = ends[:, 3] - ends[:, 0]
            level = radii(ends[:, [0, 3]] - ends[:, [1, 2]]).max(axis=1) <= tolerance
            level &= radii(rise - self.heights[pending]) <= _HEIGHT_MARGIN * tolerance
            level &= radii(rise) > tolerance
            self.floors[pending] = ends[:, 0]
            self.heights[pending[level]] = rise[level]
            pending = pending[~level]
        return np.setdiff1d(everything, pending)

    def _noise(self, lines: Ints, rates: Floats) -> Floats:
        """Inside an edge, the rounding of a far input shows in full."""
        # A line that meets its hyperplane at a glancing angle understates the neuron's scale.
        scales = np.maximum(rates, np.median([*rates, 0.5]))
        drift = scales * radii(self.bases[lines]) * radii(self.heights[lines])
        return np.hypot(self.search.noise, self.search.rounding * drift)

    def read_profiles(self, lines: Ints) -> tuple[dict[int, Profile], Floats]:
        """Each step's shape along its line, and a position where it is steep."""
        low, high = -self.half_lengths[lines], self.half_lengths[lines]
        t, shares, pending = np.zeros(len(lines)), np.zeros(len(lines)), np.arange(len(lines))
        for _ in range(_BISECTIONS):
            t[pending] = (low[pending] + high[pending]) / 2
            values = self._values(lines[pending], t[pending, None])
            shares[pending] = self._shares(lines[pending], values)[:, 0]
            low, high = np.where(shares < 0.5, t, low), np.where(shares < 0.5, high, t)
            pending = pending[np.abs(shares[pending] - 0.5) > _STEEP]
            if not len(pending):
                break
        # Close in until a second point lies on the edge too, which gives the rate.
        reach, second = (high - low) * np.where(shares < 0.5, 1, -1), shares.copy()
        pending = np.arange(len(lines))
        for _ in range(12):
            reach[pending] /= 8
            values = self._values(lines[pending], (t + reach)[pending, None])
            second[pending] = self._shares(lines[pending], values)[:, 0]
            pending = pending[np.abs(second[pending] - 0.5) > _ON_EDGE]
        z = self._argument(np.column_stack([shares, second]))
        rates = (z[:, 1] - z[:, 0]) / np.where(reach == 0, np.inf, reach)
        rates = np.maximum(rates, 1 / self.half_lengths[lines])
        marks = t[:, None] + (self._argument(_CHECK_SHARES) - z[:, :1]) / rates[:, None]
        values = self._values(lines, marks)
        found = self._shares(lines, values)
        ends = self._argument(np.clip(found, 1e-3, 1 - 1e-3))
        # At a jump in rounded answers, the marks may be one number.
        widths = np.maximum(np.diff(marks)[:, 0], np.spacing(np.abs(t)) + 1e-100)
        rates = np.maximum(np.diff(ends)[:, 0] / widths, 1 / self.half_lengths[lines])
        biases = ends[:, 0] - rates * marks[:, 0]

        outgoing = self.heights[lines] / (self.top - self.bottom)
        predicted = self.g.value(np.column_stack([t, t + reach]) * rates[:, None] + biases[:, None])
        measured = self.bottom + np.column_stack([shares, second]) * (self.top - self.bottom)
        sideways = values - self.floors[lines, None] - found[..., None] * self.heights[lines, None]
        misfit = np.abs(predicted - measured).max(axis=1) * radii(outgoing) + radii(sideways).max(1)
        noise = self._noise(lines, rates)
        alone = misfit <= _ALONE_SIGMAS * noise + _INVERSION_ERROR * radii(outgoing)

        centres = np.zeros(len(self.bases))
        centres[lines] = (self.middle - biases) / rates
        profiles = {
            int(lines[k]): Profile(self.g, rates[k : k + 1], biases[k : k + 1], outgoing[k : k + 1])
            for k in np.flatnonzero(alone)
        }
        failures = 0
        for k in np.flatnonzero(~alone)[:_MAX_GROUPS]:
            line = int(lines[k])
            base, tangent, length = self.bases[line], self.tangents[line], self.half_lengths[line]
            group = fit_profile(self.search, base, tangent, length, [self.g], noise[k])
            if group is not None and len(group.rates):
                profiles[line], centres[line] = group, self._steepest(line, group)
            elif (failures := failures + 1) >= 2:
                break
        return profiles, centres

    def _share_slope(self, line: int, profile: Profile, t: Floats) -> Floats:
        weights = profile.outgoing @ self.heights[line] / np.sum(self.heights[line] ** 2)
        z = t[..., None] * profile.rates + profile.biases
        return self.g.derivative(z) @ (weights * profile.rates)

    def _steepest(self, line: int, profile: Profile) -> float:
        marks = ((np.linspace(-2, 2, 41)[:, None] - profile.biases) / profile.rates).ravel()
        return float(marks[np.abs(self._share_slope(line, profile, marks)).argmax()])

    def _position(self, line: int, profile: Profile, centre: float, values: Floats) -> Floats:
        """Where on its line the step takes each of the (k, n_outputs) `values`."""
        weights = profile.outgoing @ self.heights[line] / np.sum(self.heights[line] ** 2)
        before = np.where(profile.rates > 0, self.bottom, self.top)

        def share(t: Floats) -> Floats:
            return (self.g.value(t[..., None] * profile.rates + profile.biases) - before) @ weights

        targets = self._shares(np.array([line]), values[None])[0]
        return invert(share, lambda t: self._share_slope(line, profile, t), targets, centre)

    def read_normals(self, profiles: dict[int, Profile], centres: Floats) -> list[Ridge | None]:
        """The position along the line, read back from the values, is linear in the input."""
        if not profiles:
            return []
        search, lines, shapes = self.search, np.array(list(profiles)), list(profiles.values())
        centres = centres[lines]
        points = self.bases[lines] + centres[:, None] * self.tangents[lines]
        rates = np.array([np.abs(shape.rates).max() for shape in shapes])
        gains = radii(self.heights[lines]) * [
            abs(self._share_slope(*each, np.array(centre)))
            for each, centre in zip(profiles.items(), centres, strict=True)
        ]

        def positions(chosen: Ints, values: Floats) -> Floats:
            found = zip(chosen, values, strict=True)
            return np.array([self._position(lines[k], shapes[k], centres[k], v) for k, v in found])[
                ..., None
            ]

        # A tangent of unit length is the normal itself, so the rate is known and not a guess.
        aimed = np.linalg.norm(self.tangents[lines], axis=1) < 1 + _UNIT_SLACK
        steps = np.where(
            aimed, _AIMED_STEP / rates, _BLIND_STEP / np.maximum(rates, np.median(rates))
        )
        steps *= np.sqrt(search.n_inputs) / [len(shape.rates) for shape in shapes]
        noise = self._noise(lines, rates) / (gains + 1e-100)
        _, at, normals, errors = measure_jacobians(
            search, points, steps[:, None], straighten=positions, noise=noise
        )
        # Scaling the point changes the position in proportion to the offset alone, whereas
        # subtracting `normal @ point` would multiply the normal's error by the distance.
        stretch = 0.3 / (1 + rates * np.abs(centres)) / [len(shape.rates) for shape in shapes]
        farther = search(points * (1 + stretch[:, None]))[:, None]
        offsets = (
            at[:, 0] - (positions(np.arange(len(lines)), farther)[:, 0, 0] - at[:, 0]) / stretch
        )
        # That longer move can cross a distant neuron's edge, which the cruder figure reveals.
        crude = at[:, 0] - np.sum(normals[:, 0] * points, axis=1)
        offsets = np.where(
            np.abs(offsets - crude) < _OFFSET_SIGMAS * errors * radii(points), offsets, crude
        )
        usable = errors < _USABLE * np.linalg.norm(normals[:, 0], axis=1)
        return [
            Ridge(shape, normals[k, 0], offsets[k], errors[k] * gains[k]) if usable[k] else None
            for k, shape in enumerate(shapes)
        ]
