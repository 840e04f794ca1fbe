"""The levels at which neurons bend, and the search for inputs on either side of them."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from netident.arrays import BATCH_ELEMENTS, CACHE_ELEMENTS, Bools, Floats, Ints, row_batches
from netident.network import INPUT, Box, Network
from netident.network.ascent import ascend
from netident.network.relaxation.tightening import linear_bounds

FAR = 2.0**12
"""Without a box, the search stays within this many times the network's active region."""
_STEPS, _FIRST_STRIDE, _LONGEST_STRIDE, _LAST_STRIDE = 12, 0.1, 0.4, 0.01
"""Strides first grow from a share of the active region to one of all that is searched, so that a
side is met near the usual inputs if it can be. Then they shrink, to find the narrow sides."""
_NEAREST_STARTS = 2
"""The points that come closest to a bend are climbed from, however large the network."""
STEP_WORK = 1 << 29
"""Points times parameters in one step of a search. Past that, each bend gets fewer points."""
_SOLVER_NODES, _SOLVER_SECONDS, _SOLVER_CALLS, _SOLVER_NEURONS = 200, 1.0, 12, 400
"""Integer programs can take any time. A neuron that these leave open is listed as unreached."""


@dataclass(frozen=True, eq=False)
class Breakpoints:
    """Levels of preactivations to be crossed: each breakpoint, or zero for a smooth neuron."""

    network: Network
    layers: Ints
    neurons: Ints
    levels: Floats
    sharp: Bools

    def heights(self, points: Floats) -> Iterator[tuple[Ints, Floats]]:
        """Layer by layer: its bends, and how far above each the points are, as (points, bends)."""
        for index, (total, _) in enumerate(self.network.sweep(points)):
            mine = np.arange(*np.searchsorted(self.layers, [index, index + 1]))
            if len(mine):
                plain = np.array_equal(self.neurons[mine], np.arange(total.shape[1]))
                yield mine, (total if plain else total[:, self.neurons[mine]]) - self.levels[mine]

    def extremes(self, points: Floats) -> tuple[Floats, Floats]:
        """The least and the greatest height of each bend."""
        lowest, highest = np.full((2, len(self.levels)), [[np.inf], [-np.inf]])
        widest = max(layer.width for layer in self.network.layers)
        for batch in row_batches(len(points), widest, max(CACHE_ELEMENTS, 256 * widest)):
            for mine, heights in self.heights(points[batch]):
                lowest[mine] = np.minimum(lowest[mine], heights.min(axis=0))
                highest[mine] = np.maximum(highest[mine], heights.max(axis=0))
        return lowest, highest

    def own_heights(self, points: Floats, bends: Ints) -> Floats:
        """The height of bend `bends[i]` at `points[i]`."""
        heights = np.empty(len(points))
        for rows, totals in self._own_passes(points, bends):
            heights[rows] = self._read(totals, bends[rows])
        return heights

    def own_slopes(self, points: Floats, bends: Ints) -> tuple[Floats, Floats]:
        """`own_heights`, and their gradients."""
        heights, gradients = np.empty(len(points)), np.empty_like(points)
        for rows, totals in self._own_passes(points, bends):
            heights[rows] = self._read(totals, bends[rows])
            gradients[rows] = self._pull_back(totals, bends[rows])
        return heights, gradients

    def _own_passes(self, points: Floats, bends: Ints) -> Iterator[tuple[Ints, list[Floats]]]:
        """Batches of rows in order of their layers, and the preactivations as far as they need."""
        order = np.argsort(self.layers[bends], kind="stable")
        row_size = sum(layer.width for layer in self.network.layers)
        for batch in row_batches(len(order), row_size, BATCH_ELEMENTS // 2):
            rows = order[batch]
            layers = islice(self.network.sweep(points[rows]), self.layers[bends[rows[-1]]] + 1)
            yield rows, [total for total, _ in layers]

    def _by_layer(self, bends: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """For bends in order of their layers: each layer, its rows, and their neurons."""
        layers, starts = np.unique(self.layers[bends], return_index=True)
        for layer, rows in zip(layers, np.split(np.arange(len(bends)), starts[1:]), strict=True):
            yield int(layer), rows, self.neurons[bends[rows]]

    def _read(self, totals: list[Floats], bends: Ints) -> Floats:
        found = [totals[layer][rows, neurons] for layer, rows, neurons in self._by_layer(bends)]
        return np.concatenate(found) - self.levels[bends]

    def _pull_back(self, totals: list[Floats], bends: Ints) -> Floats:
        """One reverse pass, which each row joins at the layer of its own bend."""
        joining = {layer: (rows, neurons) for layer, rows, neurons in self._by_layer(bends)}
        pulled = {INPUT: np.zeros((len(bends), self.network.n_inputs))}
        for index, total in reversed(list(enumerate(totals))):
            layer = self.network.layers[index]
            gradient = pulled.pop(index) if index in pulled else np.zeros_like(total)
            gradient *= layer.activation.derivative(total)
            if index in joining:
                gradient[joining[index]] = 1
            for source, block in layer.weights.items():
                product = gradient @ block
                pulled[source] = pulled[source] + product if source in pulled else product
        return pulled[INPUT]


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


def cross_by_ascent(
    bends: Breakpoints,
    pool: Floats,
    count: int,
    region: Box,
    limits: Box,
    rng: np.random.Generator,
    deadline: float,
) -> Floats:
    """Up to `count` points on each side that the pool has few of, by gradient ascent."""
    goals, nearest = _sides_lacking(bends, pool, count)
    if not len(goals):
        return pool[:0]
    affordable = STEP_WORK // (len(goals) * bends.network.n_parameters)
    others = rng.integers(len(pool), size=(count, len(goals)))
    starts = np.vstack([nearest, others])[: max(_NEAREST_STARTS, affordable)]
    sides, owners = np.divmod(np.tile(goals, len(starts)), len(bends.levels))
    signs = 1.0 - 2 * sides

    def heights(points: Floats, paths: Ints) -> tuple[Floats, Floats]:
        found, gradients = bends.own_slopes(points, owners[paths])
        # Where the layers below are all off, any way is better than none.
        flat = ~gradients.any(axis=1)
        gradients[flat] = rng.normal(size=gradients[flat].shape)
        return signs[paths] * found, signs[paths, None] * gradients

    first = _FIRST_STRIDE / (1.0 if limits is region else FAR)
    growing, shrinking = (np.geomspace(x, _LONGEST_STRIDE, _STEPS) for x in (first, _LAST_STRIDE))
    points, record = ascend(
        heights,
        pool[starts.ravel()],
        limits,
        (*growing, *shrinking[::-1]),
        enough=0,
        deadline=time.monotonic() + deadline - time.time(),
    )
    return points[record > 0]


def _sides_lacking(bends: Breakpoints, pool: Floats, count: int) -> tuple[Ints, Ints]:
    """The sides with fewer than `count` points, those below after those above; the nearest rows."""
    goals, nearest = [], []
    for mine, heights in bends.heights(pool):
        for offset, sides in ((0, heights), (len(bends.levels), -heights)):
            lacking = (sides > 0).sum(axis=0) < count
            goals.append(offset + mine[lacking])
            nearest.append(np.argsort(-sides[:, lacking], axis=0)[:_NEAREST_STARTS])
    return np.concatenate(goals), np.hstack(nearest)


def cross_by_solver(
    bends: Breakpoints, pool: Floats, limits: Box, deadline: float
) -> tuple[Floats, Bools]:
    """For the sides still missing: points from an integer program, or proof that there are none."""
    network, (lowest, highest) = bends.network, bends.extremes(pool)
    missing = [(b, s) for s, x in ((1, highest), (-1, -lowest)) for b in np.flatnonzero(x <= 0)]
    missing = [(bend, sign) for bend, sign in missing if bends.sharp[bend]]
    found, proved = [pool[:0]], np.zeros(len(bends.levels), dtype=bool)
    if not missing or time.time() > deadline:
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
            if (seconds := min(_SOLVER_SECONDS, deadline - time.time())) <= 0:
                break
            layer, level = int(bends.layers[bend]), sign * bends.levels[bend]
            objective = sign * (np.arange(network.layers[layer].width) == bends.neurons[bend])
            best = program.maximise(
                layer, objective * 1.0, level=level, nodes=_SOLVER_NODES, seconds=seconds
            )
            if best.point is not None and best.value > level:
                found.append(limits.clip(best.point[None]))
    return np.vstack(found), proved
