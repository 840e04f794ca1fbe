"""Random points, gathered where each neuron bends: at its kinks, or where it is not saturated."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints, row_batches
from netident.network import INPUT, Box, Network
from netident.network.derivatives import backpropagate
from netident.probing.designs.design import Clouds, Design
from netident.probing.designs.region import active_region, input_layer

_POOL = 512
_POOL_SCALES = (1.0, 0.25, 4.0, 32.0)
_FAR = 2.0**12
"""Without a box, the search stays within this many times the network's active region."""
_STARTS, _NEWTON_STEPS, _BISECTIONS = 6, 24, 10
_KINK_RADII = (1.0, 1.0, 0.25, 1 / 16)
_SMOOTH_RADII = (2.0, 1.0, 1.0, 0.5)
_MAX_WIDENING = 8.0
_SOLVER_NODES, _SOLVER_SECONDS, _SOLVER_CALLS, _SOLVER_NEURONS = 500, 5.0, 32, 400


class Unreached(NamedTuple):
    """A neuron with a breakpoint that has probes on one side only.

    Attributes:
        proved: Whether no input in the searched region reaches the other side.
    """

    name: str
    proved: bool


@dataclass(frozen=True, eq=False)
class _Bends:
    """Levels of preactivations to be crossed: each breakpoint, or zero for a smooth neuron."""

    network: Network
    layers: Ints
    neurons: Ints
    levels: Floats
    sharp: Bools

    def heights(self, points: Floats) -> Floats:
        """The (points, bends) amounts by which each preactivation is above its level."""
        starts = np.cumsum([0, *(layer.width for layer in self.network.layers)])
        preactivations = np.hstack(self.network.trace(points)[0])
        return preactivations[:, starts[self.layers] + self.neurons] - self.levels

    def own_heights(self, points: Floats, bends: Ints) -> Floats:
        """The height of bend `bends[i]` at `points[i]`."""
        batches = row_batches(len(points), len(self.levels))
        parts = [np.take_along_axis(self.heights(points[x]), bends[x, None], 1) for x in batches]
        return np.concatenate([np.zeros(0), *(part[:, 0] for part in parts)])

    def gradients(self, points: Floats, bends: Ints) -> Floats:
        """The gradient of the height of bend `bends[i]` at `points[i]`."""
        gradients = np.empty_like(points)
        for layer in np.unique(self.layers[bends]).tolist():
            mine = np.flatnonzero(self.layers[bends] == layer)
            for batch in row_batches(len(mine), len(self.levels)):
                rows = mine[batch]
                seed = np.zeros((len(rows), self.network.layers[layer].width))
                seed[np.arange(len(rows)), self.neurons[bends[rows]]] = 1
                preactivations, _ = self.network.trace(points[rows])
                gradients[rows] = backpropagate(self.network, preactivations, layer, seed)[INPUT]
        return gradients


def _list_bends(network: Network) -> _Bends:
    rows = [
        (index, neuron, level, not layer.activation.analytic)
        for index, layer in enumerate(network.layers)
        if not layer.activation.is_identity
        for level in layer.activation.breakpoints or (0.0,)
        for neuron in range(layer.width)
    ]
    layers, neurons, levels, sharp = np.array(rows, dtype=np.float64).reshape(-1, 4).T
    return _Bends(network, layers.astype(np.intp), neurons.astype(np.intp), levels, sharp > 0)


def place_clouds(
    network: Network, count: int, box: Box | None, rng: np.random.Generator
) -> tuple[Clouds, tuple[Unreached, ...]]:
    """`count` random points, a pair across each breakpoint that was reached, and those not."""
    region = box or active_region(*input_layer(network))
    limits = box or Box(*(region.centre + x * _FAR * region.radius for x in (-1, 1)))
    bends, seed = _list_bends(network), int(rng.integers(2**63))
    if not len(bends.levels):
        empty = np.zeros((0, network.n_inputs))
        return Clouds(empty, region.low[None], region.high[None], count, seed), ()

    scales = np.repeat(_POOL_SCALES, _POOL)[:, None]
    pool = region.sample(len(scales), rng) - region.centre
    pool = limits.clip(region.centre + scales * pool)
    pool = np.vstack([pool, _chase(bends, pool, region, limits, rng)])
    solved, proved = _solve(bends, pool, limits)
    pool = np.vstack([pool, solved])

    below, above, crossed = _brackets(bends, pool, len(_KINK_RADII))
    owners = np.tile(np.arange(len(crossed)), len(_KINK_RADII))
    centres = _bisect(bends, owners, pool[below.ravel()], pool[above.ravel()])
    radii = _radii(bends, owners, centres, region)
    paired = crossed & bends.sharp
    anchors = pool[np.union1d(below[0, paired], above[0, paired])]
    order = rng.permutation(len(centres))
    lows, highs = (limits.clip(centres + side * radii)[order] for side in (-1, 1))
    clouds = Clouds(anchors, lows, highs, count, seed)
    return clouds, _unreached(bends, clouds, proved)


def _chase(
    bends: _Bends, pool: Floats, region: Box, limits: Box, rng: np.random.Generator
) -> Floats:
    """Points on the sides that the pool misses, by overshooting Newton steps."""
    heights = bends.heights(pool)
    sides = np.concatenate([heights, -heights], axis=1)
    missing = np.flatnonzero(sides.max(axis=0) <= 0)
    nearest = np.argsort(-sides[:, missing], axis=0)[: _STARTS // 2]
    points = pool[np.vstack([nearest, rng.integers(_POOL, size=nearest.shape)]).ravel()]
    goals, found = np.tile(missing, _STARTS), [pool[:0]]
    for _ in range(_NEWTON_STEPS):
        if not len(goals):
            break
        owners, signs = goals % len(bends.levels), np.where(goals < len(bends.levels), 1.0, -1.0)
        ascent = signs[:, None] * bends.gradients(points, owners)
        ascent[
            ((points >= limits.high) & (ascent > 0)) | ((points <= limits.low) & (ascent < 0))
        ] = 0
        ascent *= region.radius
        steepness = np.linalg.norm(ascent, axis=1)
        flat = steepness < 1e-100
        steepness[flat] = 1
        lengths = 1.5 * np.abs(bends.own_heights(points, owners)) / steepness + 0.01
        steps = (np.minimum(lengths, _FAR) / steepness)[:, None] * ascent * region.radius
        points = limits.clip(points + steps)
        points[flat] = pool[rng.integers(len(pool), size=flat.sum())]
        arrived = signs * bends.own_heights(points, owners) > 0
        found.append(points[arrived])
        pending = ~np.isin(goals, goals[arrived])
        points, goals = points[pending], goals[pending]
    return np.vstack(found)


def _solve(bends: _Bends, pool: Floats, limits: Box) -> tuple[Floats, Bools]:
    """For the sides still missing: points from an integer program, or proof that there are none."""
    from netident.network.intervals import linear_bounds

    network, heights = bends.network, bends.heights(pool)
    missing = [(b, s) for s in (1, -1) for b in np.flatnonzero((s * heights).max(axis=0) <= 0)]
    missing = [(bend, sign) for bend, sign in missing if bends.sharp[bend]]
    found, proved = [pool[:0]], np.zeros(len(bends.levels), dtype=bool)
    if not missing:
        return found[0], proved
    bounds = linear_bounds(network, limits)
    for bend, sign in missing:
        edge = bounds[bends.layers[bend]][sign > 0][bends.neurons[bend]]
        proved[bend] |= sign * edge <= sign * bends.levels[bend]
    open_sides = [(bend, sign) for bend, sign in missing if not proved[bend]][:_SOLVER_CALLS]
    solvable = all(layer.activation.piecewise_linear for layer in network.layers)
    if open_sides and solvable and sum(network.widths) <= _SOLVER_NEURONS:
        from netident.structure.programs import Program

        program = Program(network, limits, bounds)
        for bend, sign in open_sides:
            layer, level = int(bends.layers[bend]), sign * bends.levels[bend]
            objective = sign * (np.arange(network.layers[layer].width) == bends.neurons[bend])
            best = program.maximise(
                layer, objective * 1.0, level=level, nodes=_SOLVER_NODES, seconds=_SOLVER_SECONDS
            )
            if best.point is not None and best.value > level:
                found.append(limits.clip(best.point[None]))
    return np.vstack(found), proved


def _brackets(bends: _Bends, pool: Floats, count: int) -> tuple[Ints, Ints, Bools]:
    """`count` rows of the pool below and above each bend, and whether there are any.

    Early rows, which are of the region's own size, come first. A bend that is never crossed gets
    its nearest row on both sides.
    """
    heights = bends.heights(pool)
    crossed = (heights < 0).any(axis=0) & (heights > 0).any(axis=0)
    sides = []
    for inside in (heights < 0, heights > 0):
        ranked = np.argsort(~inside, axis=0, kind="stable")[:count]
        ranked = np.where(np.take_along_axis(inside, ranked, 0), ranked, ranked[0])
        sides.append(np.where(crossed, ranked, np.abs(heights).argmin(axis=0)))
    return sides[0], sides[1], crossed


def _bisect(bends: _Bends, owners: Ints, below: Floats, above: Floats) -> Floats:
    for _ in range(_BISECTIONS):
        middle = (below + above) / 2
        high = bends.own_heights(middle, owners)[:, None] > 0
        below, above = np.where(high, below, middle), np.where(high, middle, above)
    return (below + above) / 2


def _radii(bends: _Bends, owners: Ints, centres: Floats, region: Box) -> Floats:
    """Shares of the region around a kink; around a smooth bend, what moves it by about one."""
    spread = np.linalg.norm(bends.gradients(centres, owners) * region.radius, axis=1) / np.sqrt(3)
    smooth = np.repeat(_SMOOTH_RADII, len(bends.levels)) / np.maximum(spread, 1 / _MAX_WIDENING)
    shares = np.where(bends.sharp[owners], np.repeat(_KINK_RADII, len(bends.levels)), smooth)
    return shares[:, None] * region.radius


def _unreached(bends: _Bends, design: Design, proved: Bools) -> tuple[Unreached, ...]:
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
