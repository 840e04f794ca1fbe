"""One layer of softplus, SiLU, GELU or ELU.

From far away these are kinks, which gives every direction. A look inside each bend, where it is
alone, then gives the activation, the neuron's scale and its bias.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from netident.activations import NAMES, Activation, get_activation
from netident.arrays import Floats
from netident.network import INPUT, Network
from netident.recovery.candidate import Candidate
from netident.recovery.noisy import noisy_candidates
from netident.recovery.search import Search
from netident.recovery.shallow.isolation import isolate
from netident.recovery.shallow.kinks import kink_candidates
from netident.recovery.shallow.layer import one_layer
from netident.recovery.shallow.profiles import Profile, fit_profile
from netident.recovery.shallow.settling import settle

_INSIDE = np.array([0.06, -0.7, 1.9])
"""Offsets across a bend. Uneven, so that they tell activations and sides apart."""
_OUTSIDE = np.array([-1.0, -0.5, 0.5, 1.0])
"""Shares of a line's half length: two points on each asymptote."""
_WIDENINGS = 8
"""Each by 8, for a neuron of very small scale."""
_NARROWINGS = 6
"""Each by 6, for a neuron of very large scale."""
_MAX_GROUPS = 64
"""Of parallel neurons, each a slow fit. With more, the activation is simply wrong."""
_MAX_CANDIDATES = 3
"""Each reads all bends again."""
_LIKELY = 0.9
"""An activation stays in the running if it fits this share of the bends that the best one fits."""
_LONG_LINE, _SHORT_LINE = 2048.0, 64.0
"""Half lengths across a bend, for exact answers and for coarse ones, whose noise grows with it."""
_RISE_SIGMAS = 20
"""For a sum of four answers, from a rough estimate of the noise."""
_OVER, _LEAST_UNIT = 0.01, 1e4
"""A bend is over where its gap is below the first. A closer look must keep four digits over the
noise."""
_SHAPE_SIGMAS, _RATE_ERROR = 6, 1e-8
"""What the right activation may leave: of the noise, and of the fit of its rate."""


class _BendSamples(NamedTuple):
    """For each kink: a line across it, where its asymptotes meet, and the gap to them nearby.

    The gap `excess` and its `noise` are in `units`, as are the offsets at which it was taken.
    """

    bases: Floats
    half_lengths: Floats
    knees: Floats
    units: Floats
    excess: Floats
    noise: Floats


def bend_candidates(search: Search) -> Iterator[Candidate]:
    known = (g for g in map(get_activation, NAMES) if g.is_kink and not g.piecewise_linear)
    activations = [search.activation] if search.activation else list(known)
    afar = search.from_afar(search.horizon)
    outlines = kink_candidates if afar.exact else noisy_candidates
    for _, (outline, separate, *_) in zip(range(_MAX_CANDIDATES), outlines(afar), strict=False):
        search.best = outline
        search.progress(f"Reading the bends of {outline.widths[0]} neurons")
        length = _LONG_LINE if search.exact else _SHORT_LINE
        bends = _look_inside(search, outline, length)
        # A wide bend reaches into the other neurons' lines, and past the ends of its own.
        if search.exact and (needed := _length_to_clear(bends, activations)) > length:
            bends = _look_inside(search, outline, 2 * needed)
        for profiles in _explain(search, outline, bends, activations):
            search.best = _assemble(outline, profiles)
            search.best = settle(search, search.best)
            yield Candidate(search.best, separate and search.best.widths == outline.widths)
        if search.best is outline:
            search.reason = f"Its bends are not those of {', '.join(map(str, activations))}."
            return
    search.reason = afar.reason or "Its bends do not add up to one hidden layer."


def _look_inside(search: Search, outline: Network, half_length: float) -> _BendSamples:
    normals, jumps = outline.layers[0].weights[INPUT], outline.output.weights[0].T
    count = len(normals)
    everything, sizes = np.arange(count), np.linalg.norm(jumps, axis=1)
    points, margins = isolate(search, normals, np.zeros(count), everything)
    points *= 2 / np.maximum(margins, 1e-12)[:, None]
    half_lengths = np.full(count, half_length)

    def heights(chosen: np.ndarray, t: Floats) -> tuple[Floats, Floats]:
        lines = np.repeat(chosen, t.shape[1])
        values, noise = search.along(points * half_lengths[:, None], normals, lines, t.ravel())
        projected = np.einsum("ij,ij->i", values, jumps[lines]) / sizes[lines] ** 2
        return projected.reshape(t.shape), noise.reshape(t.shape).max(axis=1) / sizes[chosen]

    outer, noise, pending = np.zeros((count, 4)), np.zeros(count), everything
    for attempt in range(_WIDENINGS):
        half_lengths[pending] *= 8 if attempt else 1
        outer[pending], noise[pending] = heights(pending, np.outer(half_lengths[pending], _OUTSIDE))
        rise = outer[:, 3] - outer[:, 2] - outer[:, 1] + outer[:, 0]
        slack = _RISE_SIGMAS * noise + search.tolerance * half_lengths / sizes
        # Until the full change of slope shows, the bend reaches past the line's ends.
        pending = np.flatnonzero(np.abs(rise - half_lengths / 2) > slack)
    left, right = (np.diff(outer, axis=1)[:, side] / (half_lengths / 2) for side in (0, 2))
    at_zero = 2 * outer[:, 1] - outer[:, 0]
    turns = np.where(right > left, right - left, 1.0)
    knees = (at_zero - 2 * outer[:, 2] + outer[:, 3]) / turns
    units, excess, pending = np.ones(count), np.zeros((count, len(_INSIDE))), everything
    for attempt in range(_NARROWINGS):
        units[pending] /= 6 if attempt else 1
        t = knees[:, None] + units[:, None] * _INSIDE
        inner = heights(pending, t[pending])[0] - (at_zero[:, None] + left[:, None] * t)[pending]
        excess[pending] = inner / (turns * units)[pending, None] - np.maximum(_INSIDE, 0)
        # A sharp bend is over before the outer two offsets.
        pending = np.flatnonzero(
            (np.abs(excess[:, 1:]).max(axis=1) < _OVER) & (units > _LEAST_UNIT * noise)
        )
    bases = points * half_lengths[:, None]
    return _BendSamples(bases, half_lengths, knees, units, excess, 3 * noise / units)


def _knee(g: Activation) -> float:
    left, right = g.tails
    return (left.intercept - right.intercept) / (right.slope - left.slope)


def _excess(g: Activation, rates: Floats) -> Floats:
    """The gap between a bend of each rate and its asymptotes, at the offsets `_INSIDE`."""
    z = rates[..., None] * _INSIDE
    gap = g.value(z + _knee(g)) - g.tails[0].intercept - np.maximum(z, 0)
    return gap / np.abs(rates[..., None])


def _fit_rates(g: Activation, bends: _BendSamples) -> tuple[Floats, Floats]:
    """Each bend's rate, negative for one that faces the other way, and the misfit in tolerances."""
    grid = np.geomspace(1e-6, 1e2, 256)
    grid = grid if g.reflection else np.append(grid, -grid)
    table = _excess(g, grid)
    rates = grid[np.argmin(np.sum(table**2, axis=1) - 2 * bends.excess @ table.T, axis=1)]
    for _ in range(5):
        slope = (_excess(g, rates * 1.0001) - _excess(g, rates * 0.9999)) / 2e-4
        pull = np.sum(slope * (bends.excess - _excess(g, rates)), axis=1)
        rates = rates * np.exp(np.clip(pull / (np.sum(slope**2, axis=1) + 1e-30), -0.1, 0.1))
    misfit = np.abs(bends.excess - _excess(g, rates)).max(axis=1)
    return rates / bends.units, misfit / (_SHAPE_SIGMAS * bends.noise + _RATE_ERROR / np.abs(rates))


def _length_to_clear(bends: _BendSamples, activations: list[Activation]) -> float:
    fits = ((g, *_fit_rates(g, bends)) for g in activations)
    g, rates, misfit = min(fits, key=lambda fit: np.sum(np.log1p(fit[2])))
    return 3 * g.reach / np.abs(rates).min() if (misfit > 1).any() else 0.0


def _explain(
    search: Search, outline: Network, bends: _BendSamples, activations: list[Activation]
) -> Iterator[list[Profile]]:
    """One profile per kink, for each activation that the bends leave possible."""
    normals, jumps = outline.layers[0].weights[INPUT], outline.output.weights[0].T
    if not len(normals):
        return
    fits = {g: _fit_rates(g, bends) for g in activations}
    fitting = {g: np.count_nonzero(misfit <= 1) for g, (_, misfit) in fits.items()}

    def group(k: int, choices: list[Activation]) -> Profile | None:
        return fit_profile(search, bends.bases[k], normals[k], bends.half_lengths[k], choices)

    groups: dict[int, Profile] = {}
    likely = [g for g in activations if fitting[g] >= max(1, _LIKELY * max(fitting.values()))]
    if not likely and len(normals) <= _MAX_GROUPS and (first := group(0, activations)):
        groups[0], likely = first, [first.activation]
    for g in sorted(likely, key=lambda g: np.sum(np.log1p(fits[g][1] ** 2))):
        rates, misfit = fits[g]
        if len(normals) - fitting[g] > _MAX_GROUPS:
            continue
        profiles = []
        for k, rate in enumerate(rates[:, None]):
            alone = Profile(g, rate, _knee(g) - rate * bends.knees[k], jumps[k : k + 1] / abs(rate))
            profiles.append(alone if misfit[k] <= 1 else groups.get(k) or group(k, [g]) or alone)
        yield profiles


def _assemble(outline: Network, profiles: list[Profile]) -> Network:
    normals = outline.layers[0].weights[INPUT]
    owner = np.repeat(np.arange(len(profiles)), [len(profile.rates) for profile in profiles])
    rates, biases, outgoing = map(np.concatenate, list(zip(*profiles, strict=True))[1:])
    rows = rates[:, None] * normals[owner]
    # A neuron that faces backward brings a slope on the side where the outline has none.
    linear = outline.output.weights[INPUT] - outgoing[rates < 0].T @ rows[rates < 0]
    return one_layer(rows, biases, profiles[0].activation, outgoing.T, outline.output.bias, linear)
