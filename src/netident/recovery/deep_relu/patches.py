"""One neuron that removes a local fault from exact answers. Nothing here asks the oracle.

The misfit shows just where the neuron at fault is on, or should be. With that given, its incoming
and outgoing weights are a small bilinear problem, and all other weights stay as they are.
Misfits are in tolerances.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.linalg import norm

from netident.arrays import Bools, Floats, Ints
from netident.network import Network
from netident.network.parameters import features_of, rows_of, with_rows
from netident.numerics.least_distance import shortest_move
from netident.recovery.deep_relu.always_on import HEADROOM
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.mending import Mend, Place
from netident.recovery.deep_relu.neuron_fit import LinearisedLayer, Neuron, with_ridge
from netident.recovery.deep_relu.rows import Row
from netident.recovery.deep_relu.view import View

WRONG, EXACT = 1.0, 0.01
"""The misfit of a wrong answer, and one that lost digits explain, at which a fit stops."""
MOST_MIXTURES = 12
"""Of the outputs: about one for each outgoing weight, since a small region has one linear piece."""
MOST_FITTED = 300
"""Answers of a fault, and as many where a neuron was on before. Ten or more for each weight."""
STEPS, BOLD_STEPS = 10, 4
"""Of Gauss-Newton; and the first, in which all answers pull alike. A lone fault takes no more."""
KNEE = 3.0
"""Times the median misfit of the fault. Answers that are further off may show another."""
MOVED = 2
"""Patches that are also tried in the other layers."""
SUSPECTS, EARLIER_PATCHES = 3, 6
"""The likeliest of all neurons, and of those that were patched, which are tried before new ones."""
RARE, UNLIKE = 0.02, 1e-3
"""Added to a suspect's share of the answers, and to how ill it suits the fault, for the ranking."""
START_RIDGE = 1e-6
"""For the first guess at outgoing weights, most of which a small region leaves open."""


class Patches:
    """Changes that may remove the misfit at the answers marked `local`, and spoil no others.

    No neuron changes its place. One that is given up stays, with all its weights zero.
    """

    def __init__(self, network: Network, answers: Answers, local: Bools, view: View) -> None:
        self.network, self.answers, self.local, self.view = network, answers, local, view
        axes = np.linalg.qr(view.rng.normal(size=(network.n_outputs, MOST_MIXTURES)))[0].T
        self.mixtures = axes * np.sqrt(network.n_outputs / len(axes))
        self.heights, self.values = network.trace(answers.points)
        self.right = answers.misfit(self.values[len(network.hidden)]) < WRONG
        self.wrong = self._some(local & ~self.right)
        # Tracing finds the first layer's planes, however little they cut off.
        self.depths = range(1, len(network.hidden))

    def likeliest_first(self, patched: Sequence[Place]) -> Iterator[Mend]:
        """Args:
        patched: Neurons that were fitted to one region, and may reach further or lie elsewhere.
        """
        ranks = dict(x for depth in self.depths for x in self._suspects(depth))
        suspects = sorted(ranks, key=ranks.__getitem__)
        earlier = [x for x in suspects if x in patched][:EARLIER_PATCHES]
        for place in dict.fromkeys(earlier + suspects[:SUSPECTS]):
            yield from self.replaced(place, [place.layer])
        for place in earlier[:MOVED]:
            yield from self.replaced(place, [x for x in self.depths if x != place.layer])
        yield from map(self.added, reversed(self.depths))

    def replaced(self, place: Place, depths: Sequence[int]) -> Iterator[Mend]:
        """Without a neuron's rare side, the misfit shows where that truly lies.

        Args:
            depths: Where it may belong. A small region does not show its layer.
        """
        heights = self.heights[place.layer]
        if not self.view.bounded and np.mean(heights[:, place.neuron] > 0) > 1 / 2:
            return  # No bias would keep it on at every distance.
        without = _without_rare_side(self.network, place, heights)
        patches = Patches(without, self.answers, self.local, self.view)
        lost = self._some(self.right & ~patches.right & ~self.local)
        patches.wrong = np.append(patches.wrong, lost)
        for depth in sorted(depths, key=lambda x: abs(x - place.layer)):
            if depth == place.layer and len(lost):
                yield patches.added(depth, self._at_fault(depth).outgoing[:, place.neuron])
            if len(patches.wrong):
                yield patches.added(depth)

    def added(self, depth: int, outgoing: Floats | None = None) -> Mend:
        """With a new neuron that is on at the fault, and off at all right answers."""
        layer = self._at_fault(depth)
        index = int(np.append(layer.rows.any(axis=1), False).argmin())
        outgoing = _towards_misfit(layer) if outgoing is None else outgoing
        incoming = _incoming(layer.slopes @ outgoing, layer.features, layer.residuals)
        there = self.answers.take(self.wrong)
        for step in range(STEPS):
            network = layer.with_neuron(Neuron(index, incoming.mean, outgoing, outgoing[:0]))
            layer = LinearisedLayer(network, depth, there, self.mixtures)
            heights, effects = (layer.features @ incoming.mean)[:, None], layer.slopes @ outgoing
            goals = layer.residuals + effects * np.maximum(heights, 0.0)
            misfits = norm(left := goals - effects * heights, axis=1, keepdims=True)
            usual, bold = float(np.median(misfits)), step < BOLD_STEPS
            if (misfits.max() if bold else usual) < EXACT:
                break
            roots = 1 / np.hypot(1, (not bold) * misfits / max(1.0, KNEE * usual))
            slopes = layer.slopes * roots[..., None]
            by_row = (effects * roots)[..., None] * layer.features[:, None]
            columns = np.dstack([by_row, slopes * heights[..., None]]).reshape(left.size, -1)
            gram = with_ridge(columns.T @ columns) + usual**2 * np.eye(len(columns.T))
            move = np.linalg.solve(gram, (left * roots).ravel() @ columns)
            outgoing = outgoing + move[-len(outgoing) :]
            # A joint step leaves a curved valley. For given outgoing weights, the rest is linear.
            incoming = _incoming(slopes @ outgoing, layer.features, goals * roots)
        row = _off_at(incoming, features_of(layer.layer, self.values)[self.right])
        return Mend(layer.with_neuron(Neuron(index, row, outgoing, row[:0])), Place(depth, index))

    def _some(self, chosen: Bools) -> Ints:
        return self.view.rng.permutation(np.flatnonzero(chosen))[:MOST_FITTED]

    def _at_fault(self, depth: int) -> LinearisedLayer:
        return LinearisedLayer(self.network, depth, self.answers.take(self.wrong), self.mixtures)

    def _suspects(self, depth: int) -> Iterator[tuple[Place, float]]:
        """A neuron ranks low if it seldom switches, and does at the fault or points its way."""
        layer = self._at_fault(depth)
        for index in np.flatnonzero(layer.rows.any(axis=1)).tolist():
            effects, left = layer.slopes @ layer.outgoing[:, index], layer.residuals
            amounts = np.vecdot(effects, left) / (np.vecdot(effects, effects) + 1e-300)
            astray = norm(left - effects * amounts[:, None], axis=1) / (norm(left, axis=1) + 1e-300)
            on = self.heights[depth][:, index] > 0
            rare = on ^ (on.mean() > 1 / 2)
            unlike = min(np.median(astray), 1 + RARE - rare[self.wrong].mean()) + UNLIKE
            yield Place(depth, index), (rare[self.right].mean() + RARE) * unlike


def _towards_misfit(layer: LinearisedLayer) -> Floats:
    """Outgoing weights with which a neuron moves the outputs the way that they are off."""
    units = layer.residuals / (norm(layer.residuals, axis=1, keepdims=True) + 1e-300)
    slopes = layer.slopes / (norm(layer.slopes, axis=(1, 2), keepdims=True) + 1e-300)
    slopes = slopes.reshape(units.size, -1)
    ridge = START_RIDGE * len(units) * np.eye(len(slopes.T))
    outgoing = np.linalg.solve(slopes.T @ slopes + ridge, units.ravel() @ slopes)
    return np.asarray(outgoing / (norm(outgoing) + 1e-300), dtype=np.float64)


def _incoming(effects: Floats, features: Floats, goals: Floats) -> Row:
    """The weights whose heights, times their effects on the outputs, best meet the goals."""
    strengths = norm(effects, axis=1, keepdims=True) + 1e-100
    axes, triangle = np.linalg.qr(np.vstack([features * strengths, np.eye(len(features.T))]))
    root = np.linalg.inv(triangle)
    return Row(root @ (np.vecdot(effects / strengths, goals) @ axes[: len(goals)]), root, 1.0)


def _off_at(row: Row, features: Floats) -> Floats:
    """The likeliest weights for which the neuron is off at these points, if there are any."""
    lengths = norm(rates := features @ row.root, axis=1)
    move = shortest_move(rates / lengths[:, None], -(features @ row.mean) / lengths)
    return row.mean if move is None else row.mean + row.root @ move


def _without_rare_side(network: Network, place: Place, heights: Floats) -> Network:
    """With a neuron always in its usual state, given its layer's heights at the answers."""
    (depth, index), layers = place, list(network.layers)
    own, rows, is_own = (
        heights[:, index],
        rows_of(layers[depth]),
        np.arange(len(heights.T)) == index,
    )
    is_on = np.mean(own > 0) > 1 / 2
    lift = is_on * (HEADROOM * np.ptp(own) - own.min())
    rows[index] *= is_on
    rows[index, -1] += lift
    layers[depth] = with_rows(layers[depth], rows)
    for number, layer in enumerate(layers):
        if (block := layer.weights.get(depth)) is not None:
            weights = {**layer.weights, depth: block * (is_on | ~is_own)}
            layers[number] = replace(
                layer, weights=weights, bias=layer.bias - lift * block[:, index]
            )
    return replace(network, layers=tuple(layers))
