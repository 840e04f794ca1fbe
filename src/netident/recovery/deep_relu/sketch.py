"""The neurons found so far, in a form that needs neither their signs nor the leaky slope.

Where a neuron switches depends only on the neurons before it. Around one point of its surface
its preactivation is affine in the inputs, and each earlier neuron `j` adds one term, a *hinge*,
which is zero on that point's side of `j`:

    z(y) = linear . y + offset + sum_j bends[j] * relu(-sides[j] * z_j(y))
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats


def with_ones(points: Floats) -> Floats:
    return np.column_stack([points, np.ones(len(points))])


def dots(a: Floats, b: Floats) -> Floats:
    return np.einsum("ni,ni->n", a, b)


def hinges(values: Floats, sides: Floats) -> Floats:
    return np.maximum(-sides * values, 0.0)


class Neuron(NamedTuple):
    """One preactivation.

    Attributes:
        affine: Shape (dimension + 1,), the offset last.
        bends, sides: One entry for each neuron of the sketch.
        level: Above the level of every neuron at which it bends. A plane has level 0.
        error: About how far its value is off, over the size of the point.
    """

    affine: Floats
    bends: Floats
    sides: Floats
    level: int
    error: float


class Sketch:
    """Evaluates a list of neurons, a level at a time."""

    def __init__(self, dimension: int, neurons: Sequence[Neuron]) -> None:
        self.dimension, self.count = dimension, len(neurons)
        square = self.count, self.count
        self.affine = np.reshape([n.affine for n in neurons], (self.count, dimension + 1))
        self.bends = np.reshape([n.bends for n in neurons], square)
        self.sides = np.reshape([n.sides for n in neurons], square)
        self.errors = np.array([n.error for n in neurons])
        self.level_of = np.array([n.level for n in neurons], dtype=np.intp)
        self.levels = [np.flatnonzero(self.level_of == k) for k in np.unique(self.level_of)]
        # relu(-z) is relu(z) - z.
        self._mirrored = self.bends * (self.sides > 0)

    def values(self, points: Floats) -> Floats:
        """The (n, count) preactivations."""
        values = points @ self.affine[:, :-1].T + self.affine[:, -1]
        for level in self.levels[1:]:
            positive = np.maximum(values, 0.0)
            values[:, level] += positive @ self.bends[level].T - values @ self._mirrored[level].T
        return values

    def gradients(self, values: Floats, weights: Floats) -> Floats:
        """The (n, dimension) gradients of `sum(weights * values)`, row by row."""
        for level in reversed(self.levels[1:]):
            part = weights[:, level]
            weights = weights - part @ self._mirrored[level]
            weights += (values > 0) * (part @ self.bends[level])
        return weights @ self.affine[:, :-1]

    def evaluate(self, neuron: Neuron, points: Floats, values: Floats) -> tuple[Floats, Floats]:
        """The values and gradients of one more neuron, given the sketch's values."""
        weights = (neuron.sides * values < 0) * (-neuron.sides * neuron.bends)
        linear, offset = neuron.affine[:-1], neuron.affine[-1]
        heights = points @ linear + offset + dots(weights, values)
        return heights, linear + self.gradients(values, weights)

    def downstream(self, chosen: Bools) -> Bools:
        """The chosen neurons and all that depend on them."""
        reached = chosen.copy()
        for level in self.levels[1:]:
            reached[level] |= self.bends[level][:, reached].any(axis=1)
        return reached
