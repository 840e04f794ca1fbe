"""The neurons found so far."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.recovery.deep_relu.evidence import Base, Evidence
from netident.recovery.hinges import Hinges


class TracedNeuron(NamedTuple):
    """One preactivation, `affine . (x, 1) + weights . relu(z[reads])`, and the evidence for it.

    Attributes:
        key: Names the neuron for as long as its facet is the same. Later ones have greater keys.
        reads, open: Keys: of the neurons that it reads, and of those whose bends are open.
        level: Above the level of every neuron that it reads. A plane has level 0.
        error: About how far its value is off near its surface, over the size of the point.
    """

    key: int
    evidence: Evidence
    affine: Floats
    reads: Ints
    weights: Floats
    open: Ints
    level: int
    error: float


class PartialNetwork:
    """Neurons in the order of their levels. It never changes."""

    def __init__(self, dimension: int, neurons: Iterable[TracedNeuron] = ()) -> None:
        self.dimension, self.neurons = dimension, sorted(neurons, key=lambda x: x.level)
        self.count = len(self.neurons)
        self.keys = np.array([x.key for x in self.neurons], dtype=np.intp)
        self.level_of = np.array([x.level for x in self.neurons], dtype=np.intp)
        self.errors = np.array([x.error for x in self.neurons])
        self.linear_shares = np.array([x.evidence.linear_share for x in self.neurons])
        self.depth = int(self.level_of.max(initial=-1)) + 1
        self._places = np.zeros(self.keys.max(initial=0) + 1, dtype=np.intp)
        self._places[self.keys] = np.arange(self.count)

    def index(self, key: int) -> int:
        return int(self._places[key])

    def row(self, neuron: TracedNeuron) -> Floats:
        """Its weights on this partial network's features, which must include all that it reads."""
        row = np.append(neuron.affine, np.zeros(self.count))
        row[self.dimension + 1 + self._places[neuron.reads]] = neuron.weights
        return row

    @cached_property
    def hinges(self) -> Hinges:
        rows = [self.row(neuron) for neuron in self.neurons]
        shape = self.count, self.dimension + 1 + self.count
        return Hinges(self.dimension, np.reshape(rows, shape), self.level_of)

    def values(self, points: Floats) -> Floats:
        """The (n, count) preactivations."""
        return self.hinges.evaluate(points)[0]

    def near_sides(self) -> Floats:
        """1 or -1 for each neuron and another whose surface its kinks never crossed, else 0."""
        signs = (np.sign(self.values(x.evidence.points)) for x in self.neurons)
        sides = [x[0] * (x == x[0]).all(axis=0) for x in signs]
        return np.reshape(sides, (self.count, self.count))

    def base(self, level: int | None = None) -> Base:
        """The neurons below a level, or all."""
        hinges = self.hinges if level is None else self.hinges.below(level)
        errors, shares = (x[: hinges.count] for x in (self.errors, self.linear_shares))
        settled = self._settled[: hinges.count]
        siblings = self.hinges.weights[(self.level_of == level) & self._settled]
        return Base(hinges, errors, shares, settled, siblings[:, : hinges.first + hinges.count])

    @cached_property
    def _settled(self) -> Bools:
        settled = np.ones(self.count, dtype=bool)
        for index, neuron in enumerate(self.neurons):
            if neuron.level > 1 and len(neuron.open):
                early = self.keys[self.level_of < neuron.level - 1]
                settled[index] = not np.isin(early, neuron.open).any()
        return settled

    def extrapolated(self, indices: Ints, points: Floats) -> Bools:
        """For each point, whether it lies beyond a bend that its neuron left open."""
        beyond, values = np.zeros(len(points), dtype=bool), self.values(points)
        for index in np.unique(indices):
            neuron = self.neurons[index]
            sides = self.values(neuron.evidence.points[:1]) * np.isin(self.keys, neuron.open)
            beyond[indices == index] = (values[indices == index] * sides < 0).any(axis=1)
        return beyond

    def adding(self, neuron: TracedNeuron) -> PartialNetwork:
        wider = PartialNetwork(self.dimension, [*self.neurons, neuron])
        if wider.neurons[-1] is neuron:
            weights = np.vstack([np.pad(self.hinges.weights, [(0, 0), (0, 1)]), wider.row(neuron)])
            wider.hinges = Hinges(self.dimension, weights, wider.level_of)
        return wider

    def with_weights(self, weights: Floats) -> PartialNetwork:
        """With other rows of `hinges`, which read lower levels only."""
        affine, bends = np.split(weights, [self.dimension + 1], axis=1)
        neurons = (
            x._replace(affine=own, reads=self.keys[row != 0], weights=row[row != 0])
            for x, own, row in zip(self.neurons, affine, bends, strict=True)
        )
        return PartialNetwork(self.dimension, neurons)

    def up_to(self, level: int) -> PartialNetwork:
        """Without the neurons of higher levels."""
        lower = PartialNetwork(self.dimension, [x for x in self.neurons if x.level <= level])
        lower.hinges = self.hinges.below(level + 1)
        return lower

    def split(self, index: int) -> tuple[PartialNetwork, list[TracedNeuron]]:
        """Without a neuron and all that depend on it; and those, in order."""
        taken: Bools = np.arange(self.count) == index
        for level in self.hinges.levels:
            taken[level] |= self.hinges.weights[level, self.dimension + 1 :][:, taken].any(axis=1)
        kept = (self.neurons[k] for k in np.flatnonzero(~taken))
        return PartialNetwork(self.dimension, kept), [
            self.neurons[k] for k in np.flatnonzero(taken)
        ]
