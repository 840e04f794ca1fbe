"""One neuron's incoming and outgoing weights, fitted to the values with later layers linearised.

Misfits are in tolerances. Nothing here asks the oracle.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from netident.arrays import Bools, Floats
from netident.network import Layer, Network
from netident.network.derivatives import backpropagate
from netident.network.parameters import features_of, rows_of, with_rows
from netident.recovery.deep_relu.answers import Answers, robust_loss

BOLD_STEPS = 3
"""Of Gauss-Newton, in which the worst points pull with all their weight."""
KNEE_FALL = 3.0
"""With each step after those, so that at last the points of another fault hardly pull."""
SETTLED = 0.01
"""A step that changes the loss by less than this share is the last."""
NOTABLE = 0.1
"""Of the worst misfit. Points with less may owe theirs to the readout, which spreads a fault."""
RIDGE = 1e-12
"""On the diagonal of normal equations, well above their rounding."""
WORST_POINTS = 30
"""A missing neuron is sought around these."""
START_DIGITS = -2.7, -0.3
"""It starts on at ten to these powers of the points: from one in five hundred to half."""


class Neuron(NamedTuple):
    """Weights for one neuron, and the loss that they promise.

    Attributes:
        number: In its layer. A new one comes last.
        outgoing: The weights with which all later layers read it.
        bypass: A row that hidden layers read in the same proportions, through their skips. Empty
            without those.
    """

    number: int
    incoming: Floats
    outgoing: Floats
    bypass: Floats
    loss: float = np.inf


class _Goal(NamedTuple):
    """What a neuron should add to the outputs, up to any mixture of the readout's features."""

    values: Floats
    readout: Floats


def with_ridge(gram: Floats) -> Floats:
    """Normal equations for weights that change by about one at most."""
    return gram + np.diag(1 + RIDGE * gram.diagonal())


class LinearisedLayer:
    """How the misfit of some mixtures of the outputs depends on one neuron of a hidden layer."""

    def __init__(self, network: Network, index: int, answers: Answers, mixtures: Floats) -> None:
        self.network, self.index, self.layer = network, index, network.layers[index]
        preactivations, values = network.trace(answers.points)
        scale, last = 1 / answers.tolerances[:, None], len(network.hidden)
        self.residuals = (answers.values - values[last]) @ mixtures.T * scale
        self.features = features_of(self.layer, values)
        self.readout = features_of(network.output, values) * scale
        readers = {k: x for k, x in enumerate(network.layers) if index in x.weights}
        slopes = backpropagate(network, preactivations, last, mixtures[:, None] * scale)
        self.slopes = np.concatenate([slopes[k].swapaxes(0, 1) for k in readers], axis=2)
        self.rows = rows_of(self.layer)
        self.outgoing = np.vstack([x.weights[index] for x in readers.values()])
        # Skips then make up for turning a neuron around, so either of its states may be wrong.
        self.skipped = all(self.layer.weights.keys() <= x.weights.keys() for x in readers.values())

    def within(self, span: Floats) -> "LinearisedLayer":
        """For new neurons whose incoming weights are amounts of these rows."""
        inner = copy(self)
        inner.features = self.features @ span.T
        return inner

    def promise(self, index: int) -> float:
        """The sum of squares that one step for a known neuron may leave."""
        neuron = self._known(index, bypassed=self.skipped)
        goal = _Goal(self.residuals + self._effect(neuron), self.readout[:, :0])
        on, wanted = self._is_on(neuron), self._wanted_on(neuron, self.residuals)
        tries = [on, wanted] if (on != wanted).any() else [on]
        return min(self._stepped(neuron, x, goal, np.ones(len(on)))[0].loss for x in tries)

    def refitted(self, index: int, steps: int, *, switching: bool) -> Neuron:
        """A known neuron. With `switching`, it starts in the other state where that might help."""
        is_last = self.layer is self.network.hidden[-1]
        neuron = self._known(index, bypassed=self.skipped and not is_last)
        # The readout must not keep a copy of it.
        sources = self.network.output.weights
        own = sum(x.shape[1] for k, x in sources.items() if k < self.index) + index
        readout = np.delete(self.readout, [own] * (self.index in sources), axis=1)
        goal = _Goal(self.residuals + self._effect(neuron), readout)
        return self._descended(neuron, goal, steps, switching=switching)

    def fitted(self, new: Neuron, steps: int) -> Neuron:
        return self._descended(new, _Goal(self.residuals, self.readout), steps, switching=False)

    def new_neurons(self, count: int, rng: np.random.Generator) -> Iterator[Neuron]:
        """Each is on at the points that are most like one of the worst, give or take a tilt."""
        units = self.features / norm(self.features, axis=1, keepdims=True)
        centred, worst = units - units.mean(axis=0), np.argsort(-norm(self.residuals, axis=1))
        level = np.linalg.solve(with_ridge(units.T @ units), units.sum(axis=0))
        for centre in rng.choice(worst[:WORST_POINTS], count):
            row = centred[centre] + rng.uniform(-1, 1) ** 3 * rng.choice(centred)
            share = 10 ** rng.uniform(*START_DIGITS)
            row -= level * np.quantile(units @ row / (np.abs(units @ level) + 1e-300), 1 - share)
            row /= norm(row) + 1e-300
            heights = self.features @ row
            on = np.flatnonzero(heights > 0)
            columns = (self.slopes[on] * heights[on, None, None]).reshape(-1, len(self.outgoing))
            pull = self.residuals[on].ravel() @ columns
            outgoing = np.linalg.solve(with_ridge(columns.T @ columns), pull)
            yield Neuron(self.layer.width, row, outgoing, row[:0])

    def with_neuron(self, neuron: Neuron) -> Network:
        """The network, whose readout has still to be fitted."""
        added = int(neuron.number == self.layer.width)
        rows = np.pad(self.rows, [(0, added), (0, 0)])
        outgoing = np.pad(self.outgoing, [(0, 0), (0, added)])
        rows[neuron.number], outgoing[:, neuron.number] = neuron.incoming, neuron.outgoing
        layers, start = list(self.network.layers), 0
        layers[self.index] = with_rows(self.layer, rows)
        for place, reader in enumerate(layers):
            if self.index not in reader.weights:
                continue
            own, start = slice(start, start + reader.width), start + reader.width
            weights, bias = {**reader.weights, self.index: outgoing[own]}, reader.bias
            if len(neuron.bypass):
                skips = with_rows(self.layer, np.outer(neuron.outgoing[own], neuron.bypass))
                weights |= {k: weights[k] + x for k, x in skips.weights.items()}
                bias = bias + skips.bias
            layers[place] = Layer(reader.name, weights, bias, reader.activation)
        return replace(self.network, layers=tuple(layers))

    def _known(self, index: int, *, bypassed: bool) -> Neuron:
        row = self.rows[index]
        return Neuron(index, row, self.outgoing[:, index], np.zeros(len(row) * bypassed))

    def _is_on(self, neuron: Neuron) -> Bools:
        return self.features @ neuron.incoming > 0

    def _wanted_on(self, neuron: Neuron, left: Floats) -> Bools:
        """Where a neuron should give more, it may be in the wrong state, which no slope shows."""
        misfits, on = norm(left, axis=1), self._is_on(neuron)
        wanting = np.sum(left * (self.slopes @ neuron.outgoing), axis=1) > 0
        wanting &= misfits > max(1.0, NOTABLE * misfits.max())
        return on ^ wanting if self.skipped else on | wanting

    def _effect(self, neuron: Neuron) -> Floats:
        outputs = self.layer.activation(self.features @ neuron.incoming)
        outputs += self.features[:, : len(neuron.bypass)] @ neuron.bypass
        return (self.slopes @ neuron.outgoing) * outputs[:, None]

    def _descended(self, neuron: Neuron, goal: _Goal, steps: int, *, switching: bool) -> Neuron:
        """The best of the neurons on the way."""
        best, left = neuron._replace(loss=np.inf), goal.values - self._effect(neuron)
        knee = max(1.0, norm(left, axis=1).max())
        for step in range(1, steps + 1):
            bold = step < BOLD_STEPS
            on = self._wanted_on(neuron, left) if switching and bold else self._is_on(neuron)
            weights = 1 / np.hypot(1, norm(left, axis=1) / knee)
            neuron, readout = self._stepped(neuron, on, goal, weights)
            left = goal.values - self._effect(neuron) - goal.readout @ readout
            neuron = neuron._replace(loss=robust_loss(norm(left, axis=1)))
            gain, best = best.loss - neuron.loss, min(best, neuron, key=lambda x: x.loss)
            if abs(gain) < SETTLED * neuron.loss and not bold and knee < KNEE_FALL**2:
                break
            knee = knee if bold else max(1.0, min(knee / KNEE_FALL, norm(left, axis=1).max()))
        return best

    def _stepped(
        self, neuron: Neuron, on: Bools, goal: _Goal, weights: Floats
    ) -> tuple[Neuron, Floats]:
        """One step with the neuron's states taken as given; and the change of the readout."""
        gains = np.where(on, 1.0, self.layer.activation.tails[0].slope)
        at, roots = np.flatnonzero(gains + len(neuron.bypass)), np.sqrt(weights)[:, None]
        read, slopes = self.features[at], self.slopes[at] * roots[at, None]
        read = np.hstack([read * gains[at, None], read[:, : len(neuron.bypass)]])
        passed = (slopes @ neuron.outgoing)[..., None]
        outputs = (read @ np.append(neuron.incoming, neuron.bypass))[:, None, None]
        columns = np.concatenate([passed * read[:, None], slopes * outputs], axis=2)
        left, readout = goal.values * roots, goal.readout * roots
        left[at] -= (passed * outputs)[..., 0]
        flat = columns.reshape(-1, columns.shape[2])
        gram, pull = with_ridge(flat.T @ flat), left[at].ravel() @ flat
        # The readout is eliminated, for each output on its own.
        inverse = np.linalg.inv(with_ridge(readout.T @ readout))
        shared, alone = readout[at].T @ columns.swapaxes(0, 1), inverse @ (readout.T @ left)
        taken = inverse @ shared
        gram -= np.tensordot(shared, taken, ([0, 1], [0, 1]))
        pull -= np.einsum("pfa,fp->a", shared, alone)
        step = np.linalg.solve(gram, pull)
        before = np.concatenate([neuron.incoming, neuron.bypass, neuron.outgoing])
        incoming, bypass, outgoing = np.split(before + step, [len(neuron.incoming), len(read.T)])
        promised = float(np.sum(left**2) - step @ pull)
        return Neuron(neuron.number, incoming, outgoing, bypass, promised), alone - (taken @ step).T
