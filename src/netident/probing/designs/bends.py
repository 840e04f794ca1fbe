"""The levels at which neurons bend, and the search for inputs on either side of them."""

from dataclasses import dataclass

import numpy as np

from netident.arrays import Bools, Floats, Ints, row_batches
from netident.network import INPUT, Box, Network
from netident.network.derivatives import backpropagate
from netident.network.intervals import linear_bounds

FAR = 2.0**12
"""Without a box, the search stays within this many times the network's active region."""
_NEWTON_STEPS = 24
_SOLVER_NODES, _SOLVER_SECONDS, _SOLVER_CALLS, _SOLVER_NEURONS = 200, 1.0, 12, 400


@dataclass(frozen=True, eq=False)
class Breakpoints:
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


def list_bends(network: Network) -> Breakpoints:
    rows = [
        (index, neuron, level, not layer.activation.analytic)
        for index, layer in enumerate(network.layers)
        if not layer.activation.is_identity
        for level in layer.activation.breakpoints or (0.0,)
        for neuron in range(layer.width)
    ]
    layers, neurons, levels, sharp = np.array(rows, dtype=np.float64).reshape(-1, 4).T
    return Breakpoints(network, layers.astype(np.intp), neurons.astype(np.intp), levels, sharp > 0)


def chase(
    bends: Breakpoints, pool: Floats, count: int, region: Box, limits: Box, rng: np.random.Generator
) -> Floats:
    """Up to `count` points on each side that the pool has few of, by overshooting Newton steps."""
    heights = bends.heights(pool)
    sides = np.concatenate([heights, -heights], axis=1)
    missing = np.flatnonzero((sides > 0).sum(axis=0) < count)
    nearest = np.argsort(-sides[:, missing], axis=0)[:2]
    points = pool[np.vstack([nearest, rng.integers(len(pool), size=(count, len(missing)))]).ravel()]
    goals, found = np.tile(missing, count + 2), [pool[:0]]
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
        steps = (np.minimum(lengths, FAR) / steepness)[:, None] * ascent * region.radius
        points = limits.clip(points + steps)
        points[flat] = pool[rng.integers(len(pool), size=flat.sum())]
        arrived = signs * bends.own_heights(points, owners) > 0
        found.append(points[arrived])
        points, goals = points[~arrived], goals[~arrived]
    return np.vstack(found)


def solve(bends: Breakpoints, pool: Floats, limits: Box) -> tuple[Floats, Bools]:
    """For the sides still missing: points from an integer program, or proof that there are none."""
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
        from netident.network.integer_program import IntegerProgram

        program = IntegerProgram(network, limits, bounds)
        for bend, sign in open_sides:
            layer, level = int(bends.layers[bend]), sign * bends.levels[bend]
            objective = sign * (np.arange(network.layers[layer].width) == bends.neurons[bend])
            best = program.maximise(
                layer, objective * 1.0, level=level, nodes=_SOLVER_NODES, seconds=_SOLVER_SECONDS
            )
            if best.point is not None and best.value > level:
                found.append(limits.clip(best.point[None]))
    return np.vstack(found), proved
