"""Random points, gathered where each neuron bends: at its kinks, or where it is not saturated."""

from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.errors import InputError
from netident.network import Box, Network
from netident.probing.designs.bends import FAR, Breakpoints, chase, list_bends, solve
from netident.probing.designs.design import Clouds, Design, Lines
from netident.probing.designs.region import active_region, input_layer
from netident.probing.designs.usage import for_unused_weights

MAX_PARAMETERS = 2_000_000
_POOL = 512
_POOL_SCALES = (1.0, 0.25, 4.0, 32.0)
_BISECTIONS = 10
_MOST_CLOUDS, _CLOUD_NUMBERS = 24, 1 << 20
_KINK_RADII = (1.0, 1.0, 0.25, 1 / 16)
_SMOOTH_RADII = (2.0, 1.0, 1.0, 0.5)
_MAX_WIDENING = 8.0


class Unreached(NamedTuple):
    """A neuron with a breakpoint that has probes on one side only.

    Attributes:
        proved: Whether no input in the searched region reaches the other side.
    """

    name: str
    proved: bool


class Placement(NamedTuple):
    """Points, the neurons that they do not cross, and the weights that they may not use."""

    geometry: Design
    unreached: tuple[Unreached, ...] = ()
    unused: tuple[str, ...] = ()


def place_clouds(
    network: Network, count: int, box: Box | None, rng: np.random.Generator
) -> Placement:
    """`count` random points, and a pair across each breakpoint that was reached."""
    if network.n_parameters > MAX_PARAMETERS:
        raise InputError(
            f"Random probes take time in the square of the parameters, and {network} has "
            f"{network.n_parameters:,}, past the limit of {MAX_PARAMETERS:,}. Probe a part of it."
        )
    region = box or active_region(*input_layer(network))
    limits = box or Box(*(region.centre + x * FAR * region.radius for x in (-1, 1)))
    bends, seed = list_bends(network), int(rng.integers(2**63))
    if not len(bends.levels):
        return Placement(Design(Clouds(region.low[None], region.high[None], count, seed)))

    scales = np.repeat(_POOL_SCALES, _POOL)[:, None]
    pool = region.sample(len(scales), rng) - region.centre
    pool = limits.clip(region.centre + scales * pool)
    affordable = _CLOUD_NUMBERS // (len(bends.levels) * network.n_inputs)
    per_bend = int(np.clip(affordable, len(_KINK_RADII), _MOST_CLOUDS))
    pool = np.vstack([pool, chase(bends, pool, per_bend, region, limits, rng)])
    solved, proved = solve(bends, pool, limits)
    pool = np.vstack([pool, solved])

    below, above, crossed = _brackets(bends, pool, per_bend, rng)
    owners = np.tile(np.arange(len(crossed)), per_bend)
    centres = _bisect(bends, owners, pool[below.ravel()], pool[above.ravel()])
    radii = _radii(bends, owners, centres, region)
    order = rng.permutation(len(centres))
    lows, highs = (limits.clip(centres + side * radii)[order] for side in (-1, 1))
    clouds = Clouds(lows, highs, count, seed)
    if not bends.sharp.any():
        return Placement(Design(clouds))

    paired = crossed & bends.sharp
    across = pool[np.union1d(below[0, paired], above[0, paired])]
    picked, unused = for_unused_weights(network, clouds, limits, rng)
    chosen = np.vstack([across, picked])
    design = Design(Lines.of_points(chosen), clouds) if len(chosen) else Design(clouds)
    return Placement(design, _unreached(bends, design, proved), unused)


def _brackets(
    bends: Breakpoints, pool: Floats, count: int, rng: np.random.Generator
) -> tuple[Ints, Ints, Bools]:
    """`count` rows of the pool below and above each bend, and whether there are any.

    Early rows, which are of the region's own size, are the likeliest. A bend that is never
    crossed gets its nearest row on both sides.
    """
    heights = bends.heights(pool)
    crossed = (heights.min(axis=0) < 0) & (heights.max(axis=0) > 0)
    sides = []
    for inside in (heights < 0, heights > 0):
        lots = rng.random(heights.shape) * (1 + np.arange(len(pool))[:, None] // _POOL)
        ranked = np.argsort(np.where(inside, lots, np.inf), axis=0)[:count]
        ranked = np.where(np.take_along_axis(inside, ranked, 0), ranked, ranked[0])
        sides.append(np.where(crossed, ranked, np.abs(heights).argmin(axis=0)))
    return sides[0], sides[1], crossed


def _bisect(bends: Breakpoints, owners: Ints, below: Floats, above: Floats) -> Floats:
    for _ in range(_BISECTIONS):
        middle = (below + above) / 2
        high = bends.own_heights(middle, owners)[:, None] > 0
        below, above = np.where(high, below, middle), np.where(high, middle, above)
    return (below + above) / 2


def _radii(bends: Breakpoints, owners: Ints, centres: Floats, region: Box) -> Floats:
    """Shares of the region around a kink; around a smooth bend, what moves it by about one."""
    spread = np.linalg.norm(bends.gradients(centres, owners) * region.radius, axis=1) / np.sqrt(3)
    turns = np.arange(len(owners)) // len(bends.levels)
    smooth = np.take(_SMOOTH_RADII, turns, mode="wrap") / np.maximum(spread, 1 / _MAX_WIDENING)
    shares = np.where(bends.sharp[owners], np.take(_KINK_RADII, turns, mode="wrap"), smooth)
    return shares[:, None] * region.radius


def _unreached(bends: Breakpoints, design: Design, proved: Bools) -> tuple[Unreached, ...]:
    """The neurons with a breakpoint that the emitted points do not cross."""
    lacks_below, lacks_above = bends.sharp.copy(), bends.sharp.copy()
    for block in design.blocks(len(bends.levels)):
        if not (lacks_below | lacks_above).any():
            break
        heights = bends.heights(block.points())
        lacks_below &= (heights >= 0).all(axis=0)
        lacks_above &= (heights <= 0).all(axis=0)
    neurons: dict[str, bool] = {}
    for bend in np.flatnonzero(lacks_below | lacks_above):
        name = f"{bends.network.layers[bends.layers[bend]].name}[{bends.neurons[bend]}]"
        neurons[name] = neurons.get(name, True) and bool(proved[bend])
    return tuple(Unreached(*item) for item in neurons.items())
