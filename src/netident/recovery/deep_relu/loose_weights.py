"""Weights that a neuron's kinks leave loose, settled from the function's values.

A surface that barely crosses an earlier neuron, or crosses two only together, fits many rows of
weights. A wrong one shows in the values alone. Fitting all weights to those takes seconds a step,
so the few neurons at fault are picked out by matching pursuit. Nothing here asks the oracle.
"""

from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from netident.arrays import Floats
from netident.network import Network
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.chains import within_chain
from netident.recovery.deep_relu.evidence import fit_afresh
from netident.recovery.deep_relu.partial_network import PartialNetwork
from netident.recovery.deep_relu.view import View, size
from netident.recovery.hinges import Hinges
from netident.recovery.search import radii

LOOSE = 1e-4
"""A change of weights that moves the kinks by less than this share of what it does elsewhere."""
WORST, OTHERS = 200, 1000
"""Answers that are fitted. The others are several for each weight of the readout."""
MOST_NEURONS = 8
"""At fault at one time. A misfit that takes more is that of a missing neuron."""
CLEAR_GAIN = 0.7
"""A neuron or a step must bring the misfit down to this share. One of two equal faults does."""
STEPS = 8
"""Of Gauss-Newton. One is enough unless the neuron switches in the wrong places."""
DECISIVE_GAIN = 0.1
"""The result is kept below this share of the misfit. Innocent neurons imitate a fault less well."""


class _Change(NamedTuple):
    """Loose directions of one neuron, as columns.

    Its sign and slope are not known yet, so each direction has two amounts. The neuron's readers
    take the second back, which then acts only where the neuron is negative.
    """

    neuron: int
    directions: Floats


class OpenOutgoing(NamedTuple):
    """Weights on a neuron's rare side that no kink fixes.

    Attributes:
        hinge: How far the neuron is on that side, as a row on the features.
        readers: (neurons, k), the proportions in which later ones may read more of it.
    """

    hinge: Floats
    readers: Floats


class _Readout:
    """The best readout of one mixture of the outputs, and how the neurons bear on its misfit."""

    def __init__(self, hinges: Hinges, answers: Answers) -> None:
        self.hinges = hinges
        self.values, features = hinges.evaluate(answers.points)
        self.features = features / answers.tolerances[:, None]
        weights = answers.regress(features)[:, 0]
        self.residuals = answers.values[:, 0] / answers.tolerances - self.features @ weights
        self.misfit = float(norm(self.residuals))
        self.span = np.linalg.qr(self.features[:, self.features.any(axis=0)])[0]
        self.slopes = np.tile(weights[hinges.first :], (len(features), 1))
        for level in reversed(hinges.levels):
            read = hinges.weights[level, hinges.first : hinges.first + level.start]
            self.slopes[:, : level.start] += (
                self.slopes[:, level] * (self.values[:, level] > 0) @ read
            )

    def columns(self, change: _Change) -> Floats:
        """What each direction does to the outputs, beyond what another readout could do."""
        index, directions = change
        effects = self.slopes[:, index, None] * (self.features @ directions)
        positive = self.values[:, index, None] > 0
        columns = np.hstack([effects * positive, -effects * ~positive])
        return columns - self.span @ (self.span.T @ columns)

    def solve(self, columns: Floats) -> tuple[Floats, float]:
        """Amounts of the columns, taken to be about one at most, and the misfit that they leave."""
        gram = columns.T @ columns
        ridge = 1 + np.mean(self.residuals**2) + np.finfo(float).eps * gram.trace()
        strengths, axes = np.linalg.eigh(gram)
        # Rounding can make a strength negative, by as much as the ridge.
        amounts = axes @ (self.residuals @ columns @ axes / (np.abs(strengths) + ridge))
        return amounts, float(norm(self.residuals - columns @ amounts))

    def stepped(self, changes: list[_Change]) -> Hinges:
        hinges, weights = self.hinges, self.hinges.weights.copy()
        amounts, _ = self.solve(np.hstack([self.columns(x) for x in changes]))
        for index, directions in changes:
            above, below, amounts = np.split(amounts, np.multiply([1, 2], directions.shape[1]))
            weights[index] += directions @ (above + below)
            weights -= np.outer(weights[:, hinges.first + index], directions @ below)
        return Hinges(hinges.dimension, weights, hinges.level_of)


def with_loose_weights_fitted(
    partial: PartialNetwork, answers: Answers, rough: Network, rng: np.random.Generator
) -> PartialNetwork | None:
    """The same neurons, if other loose weights for a few explain nearly all of the misfit."""
    answers = _telling(answers, rough, rng)
    start = readout = _Readout(partial.hinges, answers)
    changes, chosen = _possible_changes(partial, answers.points), list[_Change]()
    while changes and len(chosen) < MOST_NEURONS and readout.misfit > 1:
        taken = [readout.columns(x) for x in chosen]
        misfits = [readout.solve(np.hstack([*taken, readout.columns(x)]))[1] for x in changes]
        if min(misfits) > CLEAR_GAIN * readout.misfit:
            break
        chosen.append(changes.pop(int(np.argmin(misfits))))
        for _ in range(STEPS):
            before, after = readout, _Readout(readout.stepped(chosen), answers)
            readout = min(before, after, key=lambda x: x.misfit)
            if after.misfit > CLEAR_GAIN * before.misfit:
                break
    if readout.misfit >= DECISIVE_GAIN * start.misfit:
        return None
    return partial.with_weights(readout.hinges.weights)


def with_outgoing_fitted(
    partial: PartialNetwork,
    answers: Answers,
    rough: Network,
    outgoing: list[OpenOutgoing],
    rng: np.random.Generator,
) -> PartialNetwork:
    """The same neurons, with those weights fitted as far as that is a clear gain."""
    answers = _telling(answers, rough, rng)
    readout = _Readout(partial.hinges, answers)
    for _ in range(STEPS if outgoing else 0):
        slopes = readout.slopes * (readout.values > 0)
        columns = np.hstack([slopes @ y * (readout.features @ x)[:, None] for x, y in outgoing])
        amounts = readout.solve(columns - readout.span @ (readout.span.T @ columns))[0]
        parts = np.split(amounts, np.cumsum([len(x.readers.T) for x in outgoing]))
        moves = (np.outer(y @ part, x) for (x, y), part in zip(outgoing, parts, strict=False))
        weights = readout.hinges.weights + sum(moves)
        after = _Readout(Hinges(partial.dimension, weights, partial.level_of), answers)
        if after.misfit > CLEAR_GAIN * readout.misfit:
            break
        readout = after
    return partial.with_weights(readout.hinges.weights)


def with_open_bends_reset(
    view: View, partial: PartialNetwork, answers: Answers, rough: Network
) -> PartialNetwork | None:
    """The same neurons, if the values are matched far better where a few go on straight.

    Open bends were pushed one way to remove spurious zeros. Where that was the wrong way, the
    neuron is on in a whole region in which it should be off, and no small step improves it.
    """
    answers = _telling(answers, rough, view.rng)
    start = best = _Readout(partial.hinges, answers)
    for index, neuron in enumerate(partial.neurons):
        if not len(neuron.open) or best.misfit < 1:
            continue
        row = within_chain(fit_afresh(view, partial.base(neuron.level), neuron.evidence)).row()
        weights = best.hinges.weights.copy()
        weights[index] = np.pad(row, (0, weights.shape[1] - len(row)))
        reset = _Readout(Hinges(partial.dimension, weights, partial.level_of), answers)
        best = reset if reset.misfit < CLEAR_GAIN * best.misfit else best
    return None if best is start else partial.with_weights(best.hinges.weights)


def _telling(answers: Answers, rough: Network, rng: np.random.Generator) -> Answers:
    """The worst answers and some others, as one random mixture of the outputs."""
    order = np.argsort(-answers.misfit(rough(answers.points)))
    answers = answers.take(np.append(order[:WORST], rng.permutation(order[WORST:])[:OTHERS]))
    return answers._replace(values=answers.values @ rng.normal(size=(rough.n_outputs, 1)))


def _possible_changes(partial: PartialNetwork, points: Floats) -> list[_Change]:
    hinges, changes = partial.hinges, []

    def features(points: Floats) -> Floats:
        return hinges.evaluate(points)[1] / size(points)[:, None]

    scales = np.maximum(radii(features(points).T), 1.0)
    for level in hinges.levels[1:]:
        count = hinges.first + level.start
        for index in range(level.start, level.stop):
            kinks = (features(partial.neurons[index].evidence.points) / scales)[:, :count]
            strengths, axes = np.linalg.eigh(kinks.T @ kinks / len(kinks))
            # One such direction only rescales the neuron.
            if (loose := axes[:, strengths < LOOSE**2] / scales[:count, None]).shape[1] > 1:
                directions = np.pad(loose, [(0, len(scales) - count), (0, 0)])
                changes.append(_Change(index, directions))
    return changes
