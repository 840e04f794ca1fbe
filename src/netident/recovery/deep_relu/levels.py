"""Neurons that may have been placed a level too low or too high. Nothing here asks the oracle.

A surface that never meets the layer before its own passes for one of that layer. The neuron then
cannot read it, which shows where the neuron is on in only part of some region beyond. And with
coarse answers, a surface that was ill traced passes at a later level, where it has more weights.
"""

from collections.abc import Iterator

import numpy as np

from netident.arrays import Floats, Ints
from netident.recovery.deep_relu.evidence import fit_afresh
from netident.recovery.deep_relu.partial_network import PartialNetwork
from netident.recovery.deep_relu.settling import is_copy, settled, without_strays
from netident.recovery.deep_relu.tracing import TraceResult
from netident.recovery.deep_relu.view import View

UNREAD = 1e-7
"""A weight below this was measured to be zero."""
MOST_SUSPECTS = 4
"""Each costs a fit. They are drawn anew in each try."""
THIN = 0.25
"""Of the level before. Networks seldom narrow as much as this before their output."""


def with_one_raised(partial: PartialNetwork, rng: np.random.Generator) -> Iterator[PartialNetwork]:
    """The same surfaces, with one neuron that no other is known to read moved up a level."""
    sides = partial.near_sides()
    read = (np.abs(partial.hinges.weights[:, partial.hinges.first :]) > UNREAD) & (sides == 0)
    siblings = np.equal.outer(partial.level_of, partial.level_of) & ~np.eye(len(sides), dtype=bool)
    # Neurons of the later layer that were placed too low pass through one another.
    apart = 2 * np.sum(siblings & (sides == 0), axis=1) < siblings.sum(axis=1)
    suspects = np.flatnonzero(apart & ~read.any(axis=0) & (partial.level_of > 0))
    for index in rng.permutation(suspects)[:MOST_SUSPECTS]:
        weights, column = partial.hinges.weights.copy(), partial.hinges.first + index
        # A reader on its positive side keeps the linear part.
        weights += np.outer(weights[:, column] * (sides[:, index] > 0), weights[index])
        weights[:, column] = 0.0
        neurons = partial.with_weights(weights).neurons
        beyond = partial.keys[siblings[index] & (sides[index] != 0)]
        old = neurons[index]
        neurons[index] = old._replace(level=old.level + 1, open=np.append(old.open, beyond))
        yield PartialNetwork(partial.dimension, neurons)


def short_of_sibling(partial: PartialNetwork, point: Floats, rng: np.random.Generator) -> Ints:
    """Some neurons that were never traced to this point's side of another in their level."""
    beyond = partial.near_sides() * partial.values(point[None]) < 0
    beyond &= np.equal.outer(partial.level_of, partial.level_of) & ~np.eye(len(beyond), dtype=bool)
    return rng.permutation(np.flatnonzero(beyond.any(axis=1)))[:MOST_SUSPECTS]


def with_thin_level_lowered(view: View, partial: PartialNetwork) -> PartialNetwork | None:
    """With a thin last level moved down, but for the neurons whose kinks rule that out."""
    counts = np.bincount(partial.level_of)
    if len(counts) < 2 or counts[-1] > THIN * counts[-2]:
        return None
    lower, level = partial.up_to(partial.depth - 2), partial.depth - 2
    for neuron in partial.neurons[lower.count :]:
        fit = without_strays(fit_afresh(view, lower.base(level), neuron.evidence))
        if not (fit.contradictory or is_copy(view, lower, neuron)):
            lower = lower.adding(settled(lower, TraceResult(fit, 0, neuron.error), neuron.key))
    return lower
