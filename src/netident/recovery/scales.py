"""The scales of a function's inputs and outputs, and its noise at those."""

from dataclasses import replace

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.recovery.noise import SITES, deviations, measure_noise
from netident.recovery.search import Search, radii

ORDINARY_POINTS = 16
"""Enough for a spread to the nearest power of two."""
_RADII = np.exp2(np.arange(-20.0, 21, 2))
"""Scales of input that are searched, from a millionth to a million."""
_TINY_RADII, HUGE_RADII = np.exp2(np.arange(-60.0, -13, 2)), np.exp2(np.arange(16.0, 57, 2))
"""Where those show nothing. With these, the furthest queries still fit into float32."""
_TINY_ORIGIN = 1e-3
"""Of the spread. A function made for tiny inputs has far smaller answers near the origin, and
far less noise there."""
_LOST_BESIDE_ORIGIN = 1e-15
"""Of the answer there. A jump at the origin seems to end where float64 loses the inputs."""
_DROWNED = 2.0**21
"""A constant this many times the changes beside it leaves them no digit in float32."""
_NEARBY_RADII = np.exp2(np.arange(-8.0, 9, 2))
"""Around the scale found, once the inputs have been levelled."""
DISTINCT = 30.0
"""Times the noise: a difference that is real, even if the estimate of the noise is poor."""
_VARYING = 4.0
"""Times its noise: the least spread of an output that is not constant."""
_LOOSENING, _SCATTER = 1e-5, 3.0
"""Noise that raises the tolerance, which it must not do for a quiet output beside noisy ones; and
the factor by which an estimate of the noise may be too low."""
_LEVELLED = 3.0
"""A defect that grows with the radius gains a factor of 4 or more from rung to rung."""
_LOOK_AHEAD, _RESUMED = 1024.0, 16.0
"""A defect that grows by the second factor within the first, below size one, had not levelled off.
The biases of one layer add up to less, whatever the units of the inputs."""
_NOTABLE_CONSTANT = 8.0
"""Changes below this many times the constant term have not passed the biases that make it up."""
_SUSPECT, _WEAK = 32.0, 128.0
"""An input whose effect is this many times below the largest is measured again, or scaled up."""
_STEP_GROWTH = 2.0**7
"""So little that the first step which shows an input does not yet saturate a neuron."""
_OUT_OF_SATURATION = 1e-9
"""Exact answers show a far smaller effect at once, so a long step has only left a flat region."""


def level_inputs(search: Search) -> float:
    """Scale weak inputs up to the others. Returns the size of input that the function suits."""
    unit = _own_scale(search)
    if unit != 1 and search.exact:
        # Where the function is flat, as between the steps of a tanh, rounding does not show.
        zoom(own := replace(search, rng=search.rng.spawn(1)[0]), unit)
        search.noise = max(search.noise, own.noise * np.min(own.output_scale / search.output_scale))
    boosts = _input_boosts(search, unit)
    search.input_scale = search.input_scale * boosts
    if (boosts > 1).any():
        level_outputs(search)
        unit = _nonlinear_radius(search, unit * _NEARBY_RADII) or unit
    return unit


def power_of_two(scale: Floats | float) -> Floats:
    """Scaling by a power of two rounds nothing."""
    return np.exp2(np.round(np.log2(scale)))


def zoom(search: Search, factor: Floats | float) -> None:
    if factor != 1:
        search.input_scale = search.input_scale * factor
        level_outputs(search)


def level_outputs(search: Search) -> None:
    """Scale the outputs so that all are equally noisy, and the best has a spread of one."""
    search.output_scale = np.ones(search.n_outputs)
    points = search.sample(ORDINARY_POINTS)
    values = search(points)
    # Where all neurons are off, the answers repeat and show no noise.
    repeated = (values[:, None] == values).all(axis=2).sum(axis=1) > 1
    clearest = np.lexsort((repeated, search.head.noise(values).max(axis=1)))[:SITES]
    noise = measure_noise(search, 0.9 * points[clearest], search.sample(SITES))
    noise = np.maximum(noise, search.rounding * np.sqrt(np.mean(values[clearest] ** 2, axis=0)))
    spread = deviations(values)
    varies = spread > _VARYING * noise
    if varies.any():
        shares = noise[varies] / spread[varies]
        relative = np.median(shares)
        if relative > _LOOSENING:
            relative = min(relative, _SCATTER * shares.min())
        scale = np.maximum(spread, noise / max(relative, 2.0**-53) / 2)
    else:
        scale = np.abs(values).max(axis=0)
    search.output_scale = power_of_two(np.where(scale > 0, scale, scale.max() or 1.0))
    levels = noise / search.output_scale
    search.noise = max(float(np.quantile(levels, 0.9)), search.rounding / 2, 2.0**-53)


def _own_scale(search: Search) -> float:
    """The size of input that the function was made for, or one if nothing tells.

    An affine function has no scale, but that at which it outgrows its constant.
    """
    unit = _nonlinear_radius(search, _RADII)
    if unit is not None and unit > _RADII[0]:
        return unit
    origin = at_origin(search)
    if origin < _TINY_ORIGIN or unit is not None:
        tiny = _nonlinear_radius(search, _TINY_RADII, min(origin, 1.0))
        if tiny is None and unit is None and origin > _TINY_RADII[0]:
            tiny = float(power_of_two(origin))
        if tiny is not None and tiny > _LOST_BESIDE_ORIGIN * min(origin, 1.0):
            # The noise shrinks with the answers, unless they are rounded to fixed decimals.
            zoom(inner := replace(search), tiny)
            if inner.noise < _TINY_ORIGIN:
                return tiny
    if unit is not None:
        return unit
    # Near the origin, the answers may vary by little more than their rounding.
    zoom(outer := replace(search), furthest := HUGE_RADII[-1])
    huge = _nonlinear_radius(outer, HUGE_RADII / furthest, origin := at_origin(outer))
    if huge is None and _DROWNED / furthest < origin < _TINY_ORIGIN:
        huge = float(power_of_two(origin))
    return 1.0 if huge is None else huge * furthest


def at_origin(search: Search) -> float:
    return float(np.abs(search(np.zeros((1, search.n_inputs)))).max())


def _nonlinear_radius(search: Search, rungs: Floats, floor: float = 1.0) -> float | None:
    """The radius at which biases and bends stop mattering more with each step outward, if any.

    `f(4x) - 4 f(x) + 3 f(0)` grows with `x` up to there, and then levels off.

    Args:
        floor: The size of answer whose noise even the smallest have.
    """
    rays = search.sample(3)
    points = (rungs[:, None, None] * rays).reshape(-1, search.n_inputs)
    values = search(np.vstack([np.zeros(search.n_inputs), points]))
    constant = 0.0 if search.exact else radii(values[0])
    values = (values[1:] - values[0]).reshape(len(rungs), -1)
    defect = np.sqrt(np.mean((values[1:] - 4 * values[:-1]) ** 2, axis=1))
    size = np.sqrt(np.mean(values[1:] ** 2, axis=1))
    clear = defect > DISTINCT * search.noise * (floor + size)
    level = clear[:-1] & (defect[1:] < _LEVELLED * defect[:-1])
    # One neuron with a tiny bias makes it level off for a while only.
    ratios = rungs[:-1] / rungs[:-1, None]
    # Past size one too, while the rounding of the constant term still costs digits.
    inner = (rungs[:-1] <= 1) | (size < _NOTABLE_CONSTANT * constant)
    ahead = (ratios > 1) & (ratios <= _LOOK_AHEAD) & inner & clear
    level &= ((ahead * defect).max(axis=1) < _RESUMED * defect)[:-1]
    if not level.any():
        return None
    return 1.0 if 1 / 16 <= (radius := float(rungs[level.argmax()])) <= 1 else radius


def _input_boosts(search: Search, unit: float) -> Floats:
    """Factors that bring inputs with very small weights up to the others."""
    effect = _effects(search, unit * search.sample(1), np.arange(search.n_inputs), unit)

    def measure_again(weak: Bools, sites: Floats, zoom: float = 1.0, least: float = 0.0) -> None:
        if weak.any():
            again = _effects(search, zoom * unit * sites, np.flatnonzero(weak), zoom * unit) / zoom
            effect[weak] = np.maximum(effect[weak], again * (again > least))

    def are_weak() -> Bools:
        return (effect > 0) & (effect < effect.max() / _WEAK)

    # A slope can be small by chance, at several sites too, and a wrong factor is costly.
    for site in np.array([[3.0], [12.0]]) * search.sample(2):
        measure_again(effect <= effect.max() / _SUSPECT, np.stack([site, -site]))
    near, far = (DISTINCT * search.noise * max(x, effect.max()) for x in (1.0, min(unit, 1.0)))
    if len(hidden := np.flatnonzero(effect <= near)):
        found = _hidden_effects(search, hidden, unit, near)
        if found.any():
            # At its one site, a strong input may have been nearly saturated.
            measure_again(effect > near, search.sample(5) / 4)
        effect[hidden] = found * (found < _OUT_OF_SATURATION if search.exact else 1)
    # Near the origin the biases switch the same neurons on everywhere; far away they do not.
    for zoom, least in (1.0, near), (2.0**20, far):
        measure_again(are_weak(), 2 * search.sample(5), zoom, least)
    weak = are_weak()
    return power_of_two(np.where(weak, effect.max() / 4 / np.where(weak, effect, 1), 1))


def _hidden_effects(search: Search, axes: Ints, unit: float, least: float) -> Floats:
    """Of inputs in far greater units than others, from the shortest steps that show above noise."""
    sites, effects, step = 2 * unit * search.sample(3), np.zeros(len(axes)), unit
    # Moves of them all show whether any is read.
    moved = np.tile(sites, (2, 1))
    moved[:, axes] = HUGE_RADII[-1] * search.rng.normal(size=(len(moved), len(axes)))
    if np.abs(search(moved).reshape(2, len(sites), -1) - search(sites)).max() <= least:
        return effects
    while len(unseen := np.flatnonzero(effects == 0)) and step < HUGE_RADII[-1]:
        step *= _STEP_GROWTH
        # One way, a deep network may be flat.
        further = np.max([_effects(search, sites, axes[unseen], x) for x in (step, -step)], axis=0)
        effects[unseen] = np.where(further > least, further * unit / step, 0.0)
    return effects


def _effects(search: Search, sites: Floats, axes: Ints, step: float) -> Floats:
    """The most that a step along each of `axes` moves any output at any site, in one request."""
    per_site = len(axes) + 1

    def build(batch: slice) -> Floats:
        site, move = np.divmod(np.arange(batch.start, batch.stop), per_site)
        rows, moved = sites[site], np.flatnonzero(move)
        rows[moved, axes[move[moved] - 1]] += step
        return rows

    values = search.ask(len(sites) * per_site, build).reshape(len(sites), per_site, -1)
    return np.abs(values[:, 1:] - values[:, :1]).max(axis=(0, 2))
