"""Piecewise-linear networks in one flat form, which needs neither signs nor a leaky slope.

The *features* of a point are its coordinates, the constant 1, and `relu(z)` for the
preactivation `z` of each neuron. Every preactivation is linear in the features before its level.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from netident.arrays import Floats, Ints
from netident.network import INPUT, Network


class Hinges:
    """Evaluates neurons a level at a time.

    Attributes:
        weights: (count, dimension + 1 + count), one row for each neuron.
        level_of: Ascending. A neuron reads only those of lower levels.
        levels: The neurons of each level that has any.
        axes: If given, the coordinates of a point `x` are `axes @ x`. That saves on many inputs.
    """

    def __init__(
        self, dimension: int, weights: Floats, level_of: Ints, axes: Floats | None = None
    ) -> None:
        self.axes = axes
        self.dimension, self.weights, self.level_of = dimension, weights, level_of
        self.count, self.first = len(weights), dimension + 1
        edges = [*np.unique(level_of, return_index=True)[1], self.count]
        self.levels = [slice(int(start), int(stop)) for start, stop in pairwise(edges)]

    @staticmethod
    def of(network: Network) -> tuple[Hinges, Floats]:
        """The hidden neurons of a ReLU or leaky ReLU network, and the rows of its output layer."""
        first, total = network.n_inputs + 1, network.n_inputs + 1 + sum(network.widths)
        sources, blocks, start = {INPUT: np.eye(network.n_inputs, total)}, [], first
        for index, layer in enumerate(network.layers):
            rows = np.zeros((layer.width, total))
            rows[:, first - 1] = layer.bias
            for source, block in layer.weights.items():
                rows += block @ sources[source]
            blocks.append(rows)
            if layer is not network.output:
                left, right = (tail.slope for tail in layer.activation.tails)
                sources[index] = left * rows + (right - left) * np.eye(layer.width, total, start)
                start += layer.width
        level_of = np.repeat(np.arange(len(network.hidden)), network.widths)
        weights = np.vstack([np.empty((0, total)), *blocks[:-1]])
        return Hinges(network.n_inputs, weights, level_of), blocks[-1]

    def below(self, level: int) -> Hinges:
        """Only the neurons of lower levels."""
        count = int(np.searchsorted(self.level_of, level))
        weights = self.weights[:count, : self.first + count]
        return Hinges(self.dimension, weights, self.level_of[:count], self.axes)

    def evaluate(self, points: Floats) -> tuple[Floats, Floats]:
        """The (n, count) preactivations, and the features."""
        # With one row for each feature, a level is a block of memory.
        features = np.empty((self.first + self.count, len(points)))
        values = np.empty((self.count, len(points)))
        features[: self.dimension] = points.T if self.axes is None else self.axes @ points.T
        features[self.dimension] = 1.0
        for level in self.levels:
            known = self.first + level.start
            np.matmul(self.weights[level, :known], features[:known], out=values[level])
            np.maximum(values[level], 0.0, out=features[known : self.first + level.stop])
        return values.T, features.T

    def gradients(self, values: Floats, seeds: Floats) -> Floats:
        """Row by row, the (n, dimension + 1) affine function that `seeds . features` is nearby."""
        pulled = np.array(np.broadcast_to(seeds, (len(values), seeds.shape[-1])).T, order="C")
        for level in reversed(self.levels):
            known = self.first + level.start
            active = pulled[known : self.first + level.stop] * (values.T[level] > 0)
            pulled[:known] += self.weights[level, :known].T @ active
        return pulled[: self.first].T

    def pieces(self, values: Floats) -> Floats:
        """The (n, count, dimension + 1) affine functions that the preactivations are nearby."""
        pieces = np.empty((self.count, len(values), self.first))
        active = np.empty_like(pieces)
        for level in self.levels:
            block = self.weights[level, self.first : self.first + level.start]
            pieces[level] = np.tensordot(block, active[: level.start], 1)
            pieces[level] += self.weights[level, None, : self.first]
            active[level] = pieces[level] * (values.T[level, :, None] > 0)
        return pieces.swapaxes(0, 1)
