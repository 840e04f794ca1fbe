"""Random points, gathered where each neuron bends: at its kinks, or where it is not saturated."""

from typing import NamedTuple

import numpy as np

from netident.arrays import BLOCK_ELEMENTS, Bools, Floats, Ints, row_batches
from netident.errors import InputError
from netident.network import Box, Network
from netident.probing.designs.bends import (
    FAR,
    STEP_WORK,
    Breakpoints,
    cross_by_ascent,
    cross_by_solver,
    list_bends,
)
from netident.probing.designs.design import Clouds, Design, Lines
from netident.probing.designs.region import active_region, input_layer
from netident.probing.designs.usage import for_unused_weights
from netident.probing.reference import Schedule

MAX_PARAMETERS = 2_000_000
"""There are two points a parameter, and each passes over all the weights."""
_POOL = 512
"""Points at each scale. Neurons that few of them switch are sought by ascent."""
_POOL_SCALES = (1.0, 0.25, 4.0, 32.0)
"""Of the region, the preferred first: probes should be of ordinary size where they can."""
_BISECTIONS = 10
"""They put a centre within a thousandth of its bracket from the bend, well inside its cloud."""
_MOST_CLOUDS, _CLOUD_NUMBERS = 24, 1 << 20
"""For one bend, and coordinates in all: a probe file stores two corners of each cloud."""
_KINK_RADII = (1.0, 1.0, 0.25, 1 / 16)
"""Shares of the region. Wide clouds spread the points, and narrow ones stay beside the kink."""
_SMOOTH_RADII = (2.0, 1.0, 1.0, 0.5)
"""In the preactivation, so that a cloud spans the range in which the activation bends."""
_MAX_WIDENING = 8.0
"""A nearly constant neuron would otherwise ask for a cloud that saturates all the others."""


class Unreached(NamedTuple):
    """A neuron with a breakpoint that has probes on one side only.

    Attributes:
        proved: Whether no input in the searched region reaches the other side.
    """

    name: str
    proved: bool


class PlacedPoints(NamedTuple):
    """Points, the neurons that they do not cross, and the weights that they may not use."""

    geometry: Design
    unreached: tuple[Unreached, ...] = ()
    unused: tuple[str, ...] = ()


def place_clouds(
    network: Network, count: int, box: Box | None, rng: np.random.Generator, schedule: Schedule
) -> PlacedPoints:
    """`count` random points, and a pair across each breakpoint that was reached by the deadline."""
    if network.n_parameters > MAX_PARAMETERS:
        raise InputError(
            f"These probes take time in the square of the parameters, and {network} has "
            f"{network.n_parameters:,}, past the limit of {MAX_PARAMETERS:,}. Probe a part of it: "
            "with --until in ONNX or Keras, or with --layers in a checkpoint."
        )
    region = box or active_region(*input_layer(network))
    limits = box or Box(*(region.centre + x * FAR * region.radius for x in (-1, 1)))
    bends, seed = list_bends(network), int(rng.integers(2**63))
    if not len(bends.levels):
        return PlacedPoints(Design(Clouds(region.low[None], region.high[None], count, seed)))

    scales = np.repeat(_POOL_SCALES, _POOL)[:, None]
    pool = region.sample(len(scales), rng) - region.centre
    pool = limits.clip(region.centre + scales * pool)
    most = min(_CLOUD_NUMBERS // network.n_inputs, STEP_WORK // network.n_parameters)
    affordable = most // len(bends.levels)
    per_bend = int(np.clip(affordable, len(_KINK_RADII), _MOST_CLOUDS))
    _, deadline, progress = schedule
    progress("Seeking both sides of every neuron")
    pool = np.vstack([pool, cross_by_ascent(bends, pool, per_bend, region, limits, rng, deadline)])
    solved, proved = cross_by_solver(bends, pool, limits, deadline)
    pool = np.vstack([pool, solved])

    below, above, crossed = _brackets(bends, pool, per_bend, rng)
    owners = np.tile(np.arange(len(crossed)), per_bend)
    centres = _bisect(bends, owners, pool[below.ravel()], pool[above.ravel()])
    radii = _radii(bends, owners, centres, region)
    order = rng.permutation(len(centres))
    lows, highs = (limits.clip(centres + side * radii)[order] for side in (-1, 1))
    clouds = Clouds(lows, highs, count, seed)
    if not bends.sharp.any():
        return PlacedPoints(Design(clouds))

    paired = crossed & bends.sharp
    across = pool[np.union1d(below[0, paired], above[0, paired])]
    progress("Seeking points that use every weight")
    picked, unused = for_unused_weights(network, clouds, limits, rng, deadline)
    chosen = np.vstack([across, picked])
    design = Design(Lines.of_points(chosen), clouds) if len(chosen) else Design(clouds)
    return PlacedPoints(design, _unreached(bends, design, proved), unused)


def _brackets(
    bends: Breakpoints, pool: Floats, count: int, rng: np.random.Generator
) -> tuple[Ints, Ints, Bools]:
    """`count` rows of the pool below and above each bend, and whether there are any.

    Early rows, which are of the region's own size, are the likeliest. A bend that is never
    crossed gets its nearest row on both sides.
    """
    sides = np.empty((2, count, len(bends.levels)), np.intp)
    crossed = np.empty(len(bends.levels), bool)
    lateness = 1 + np.arange(len(pool)) // _POOL
    for mine, by_point in bends.heights(pool):
        for batch in row_batches(len(mine), len(pool), BLOCK_ELEMENTS):
            some, heights = mine[batch], np.ascontiguousarray(by_point[:, batch].T)
            crossed[some] = (heights.min(axis=1) < 0) & (heights.max(axis=1) > 0)
            lots, nearest = rng.random(heights.shape) * lateness, np.abs(heights).argmin(axis=1)
            for side, inside in zip(sides, (heights < 0, heights > 0), strict=True):
                ranked = _smallest(np.where(inside, lots, np.inf), count)
                ranked = np.where(np.take_along_axis(inside, ranked, 1), ranked, ranked[:, :1])
                side[:, some] = np.where(crossed[some], ranked.T, nearest)
    return sides[0], sides[1], crossed


def _smallest(rows: Floats, count: int) -> Ints:
    """The places of each row's `count` smallest entries, in order."""
    places = np.argpartition(rows, count, axis=1)[:, :count]
    return np.take_along_axis(places, np.take_along_axis(rows, places, 1).argsort(axis=1), 1)


def _bisect(bends: Breakpoints, owners: Ints, below: Floats, above: Floats) -> Floats:
    apart = np.flatnonzero((below != above).any(axis=1))
    for _ in range(_BISECTIONS):
        middle = (below[apart] + above[apart]) / 2
        high = bends.own_heights(middle, owners[apart]) > 0
        above[apart[high]], below[apart[~high]] = middle[high], middle[~high]
    return (below + above) / 2


def _radii(bends: Breakpoints, owners: Ints, centres: Floats, region: Box) -> Floats:
    """Shares of the region around a kink; around a smooth bend, what moves it by about one."""
    spread, soft = np.zeros(len(owners)), ~bends.sharp[owners]
    _, gradients = bends.own_slopes(centres[soft], owners[soft])
    spread[soft] = np.linalg.norm(gradients * region.radius, axis=1) / np.sqrt(3)
    turns = np.arange(len(owners)) // len(bends.levels)
    smooth = np.take(_SMOOTH_RADII, turns, mode="wrap") / np.maximum(spread, 1 / _MAX_WIDENING)
    shares = np.where(bends.sharp[owners], np.take(_KINK_RADII, turns, mode="wrap"), smooth)
    return shares[:, None] * region.radius


def _unreached(bends: Breakpoints, design: Design, proved: Bools) -> tuple[Unreached, ...]:
    """The neurons with a breakpoint that the emitted points do not cross."""
    lacks_below, lacks_above = bends.sharp & ~proved, bends.sharp & ~proved
    for points in design.batches():
        if not (lacks_below | lacks_above).any():
            break
        lowest, highest = bends.extremes(points)
        lacks_below &= lowest >= 0
        lacks_above &= highest <= 0
    neurons: dict[str, bool] = {}
    for bend in np.flatnonzero(lacks_below | lacks_above | proved):
        name = f"{bends.network.layers[bends.layers[bend]].name}[{bends.neurons[bend]}]"
        neurons[name] = neurons.get(name, True) and bool(proved[bend])
    return tuple(Unreached(*item) for item in neurons.items())
