"""Changes to one neuron that remove a misfit: other weights for a known one, or a new one.

Coarse answers leave a rare neuron's weights loose, and hide a faint neuron's kinks altogether. A
joint fit of all weights crawls there, cannot switch a neuron on where it is off, and spreads the
fault over the neurons that were right. Nothing here asks the oracle.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from netident.arrays import Floats, Ints
from netident.network import Network
from netident.network.parameters import features_of, rows_of, with_rows
from netident.recovery.deep_relu.answers import Answers, robust_loss
from netident.recovery.deep_relu.neuron_fit import LinearisedLayer, Neuron, with_ridge
from netident.recovery.deep_relu.surface import scatter
from netident.recovery.deep_relu.view import View, size

SUSPECTS, REFITS = 4, 2
"""Known neurons that one step has ranked best; and of those, the ones that are fitted in full."""
STARTS = 32, 10, 3
"""For a missing neuron, and those that go on to a second and a third fit. About one start in ten
ends well, and that shows late, since a surface creeps into place."""
SHORT_STEPS, STEPS = 4, 16
"""Of Gauss-Newton: enough to tell a good start, and for the states of a neuron to settle."""
RESAMPLES = 3
"""Fits of one neuron, each with the answers that the one before has spoilt."""
MIXTURES = 2
"""Of the outputs, at random. More say little more about one neuron."""
READOUT_STEPS = 4
"""Of reweighting, after which the points of another fault hardly bear on the readout."""
SAMPLE, FINAL_SAMPLE = 70, 3
"""Of the worst answers, besides two for each weight of an output; and a factor for the last fit of
a new neuron. Five times as many others come with them."""
MOSTLY_ON = 0.9
"""Of the answers, which crowd where faults have shown."""
LEAST_SPREAD = 1e-3
"""Of the greatest. Nearly dependent neurons must not give a start of nothing but their errors."""
POOL, SPREADS = 1500, 4
"""Points around a neuron's rare side, and the rounds in which they spread through it."""
ANCHORS = 10
"""The least number of answers from which they start."""
BESIDE = 0.01
"""Over the size of the point: how far from its rare side a loose neuron is likely to reach."""
SEEN = 1e3
"""An answer's weight against the prior, so that a direction which any has shown counts little."""


class Place(NamedTuple):
    layer: int
    neuron: int


class Mend(NamedTuple):
    """A network; and the neuron that has changed, if only one has."""

    network: Network
    place: Place | None


class _Trial(NamedTuple):
    """A short fit of a known neuron to a sample of the answers, and what it did to their loss."""

    change: float
    place: Place
    switching: bool
    sample: Ints


def with_readout_fitted(network: Network, answers: Answers) -> Network:
    """To the answers that are not far off."""
    scale, rows = 1 / answers.tolerances[:, None], rows_of(network.output)
    features = features_of(network.output, network.trace(answers.points)[1]) * scale
    for step in range(READOUT_STEPS):
        left = answers.values * scale - features @ rows.T
        misfits = norm(left, axis=1, keepdims=True) * bool(step)
        weighted = features / np.hypot(1, misfits / max(1.0, float(np.median(misfits))))
        rows = rows + np.linalg.solve(with_ridge(weighted.T @ features), weighted.T @ left).T
    fitted = replace(network, layers=(*network.hidden, with_rows(network.output, rows)))
    return min(network, fitted, key=answers.robust_loss)


class Mender:
    """Changes of one network. Each is fitted to a sample of the answers, and judged on all."""

    def __init__(self, network: Network, answers: Answers, rng: np.random.Generator) -> None:
        self.network, self.answers, self.rng = network, answers, rng
        self.preactivations, values = network.trace(answers.points)
        self.misfits = answers.misfit(values[len(network.hidden)])
        # Orthogonal rows, which on average keep the length of a residual.
        axes = np.linalg.qr(rng.normal(size=(network.n_outputs, MIXTURES)))[0].T
        self.mixtures = axes * np.sqrt(network.n_outputs / len(axes))

    def with_suspect_refitted(self) -> Mend:
        """With other weights for the neuron that best explains the misfit."""
        sample, widths = self._telling(), self.network.widths
        layers = [self._linearised(depth, sample) for depth in range(len(widths))]
        places = [Place(depth, k) for depth, width in enumerate(widths) for k in range(width)]
        places.sort(key=lambda x: layers[x.layer].promise(x.neuron))
        return self.with_one_refitted(places[:SUSPECTS])

    def with_one_refitted(self, places: list[Place]) -> Mend:
        trials = sorted(
            (x for place in places for x in self._trials(place)), key=lambda x: x.change
        )
        mends: list[Mend] = []
        for trial in trials[:REFITS]:
            mends.append(self._refitted(trial))
            if self._loss(mends[-1]) < robust_loss(self.misfits) / 2:
                break
        return min(mends, key=self._loss)

    def with_neuron_added(self, depths: list[int]) -> Mend:
        """To the one of these layers in which it best explains the misfit."""
        return min((self._added(depth, None) for depth in depths), key=self._loss)

    @property
    def depths_with_always_on(self) -> list[int]:
        hidden = self.preactivations[: len(self.network.hidden)]
        return [depth for depth, heights in enumerate(hidden) if (heights > 0).all(axis=0).any()]

    def with_neuron_switched(self) -> Mend:
        """With a new neuron that is a mixture of those of a layer that are nearly always on.

        One that was taken to be always on may switch after all, or have hidden the outgoing weights
        of another. Either way, the new neuron has only a few weights to find.
        """
        mends = (self._added(x, self._usual_span(x)) for x in self.depths_with_always_on)
        return min(mends, key=self._loss)

    def _usual_span(self, depth: int) -> Floats:
        """Rows with values of size one, which span a constant and the neurons mostly on."""
        usual = np.mean(self.preactivations[depth] > 0, axis=0) > MOSTLY_ON
        heights, rows = self.preactivations[depth][:, usual], rows_of(self.network.layers[depth])
        mean, constant = heights.mean(axis=0), np.eye(len(rows.T))[-1]
        _, spreads, axes = np.linalg.svd((heights - mean) / len(heights) ** 0.5, False)
        whitening = axes / (spreads + LEAST_SPREAD * spreads[0] + 1e-100)[:, None]
        return np.vstack([whitening @ (rows[usual] - np.outer(mean, constant)), constant])

    def _added(self, depth: int, span: Floats | None) -> Mend:
        rough, whole = (self._linearised(depth, self._telling(x)) for x in (1, FINAL_SAMPLE))
        rough, fine = (x if span is None else x.within(span) for x in (rough, whole))
        neurons = list(rough.new_neurons(STARTS[0], self.rng))
        stages = (rough, 2 * SHORT_STEPS), (rough, STEPS), (fine, STEPS)
        for count, (layer, steps) in zip(STARTS, stages, strict=True):
            neurons = [layer.fitted(x, steps) for x in neurons[:count]]
            neurons.sort(key=lambda x: x.loss)
        incoming = neurons[0].incoming if span is None else neurons[0].incoming @ span
        return self._mend(whole, neurons[0]._replace(incoming=incoming))

    def _trials(self, place: Place) -> Iterator[_Trial]:
        heights = self.preactivations[place.layer][:, place.neuron] / size(self.answers.points)
        telling, heights = self._telling(), heights * _rare_side(heights)
        inside = self.rng.permutation(np.flatnonzero(heights > 0))[: len(telling)]
        beside = np.argsort(np.abs(heights))[: len(telling) // 2]
        sample = np.unique(np.concatenate([telling, inside, beside]))
        layer = self._linearised(place.layer, sample)
        before = robust_loss(norm(layer.residuals, axis=1))
        for switching in (False, True):
            after = layer.refitted(place.neuron, SHORT_STEPS, switching=switching).loss
            yield _Trial(after - before, place, switching, sample)

    def _refitted(self, trial: _Trial) -> Mend:
        (depth, index), sample, mends = trial.place, trial.sample, []
        for _ in range(RESAMPLES):
            layer = self._linearised(depth, sample)
            mends.append(self._mend(layer, layer.refitted(index, STEPS, switching=trial.switching)))
            misfits = self.answers.misfit(mends[-1].network(self.answers.points))
            misfits[sample] = 0.0
            if not len(spoilt := np.flatnonzero(misfits > 1 + 2 * self.misfits)):
                break
            sample = np.append(sample, spoilt[np.argsort(-misfits[spoilt])[: len(sample) // 4]])
        return min(mends, key=self._loss)

    def _telling(self, factor: int = 1) -> Ints:
        """The worst answers; some bad ones, perhaps from another fault; and some of the rest."""
        count = factor * (SAMPLE + 2 * len(rows_of(self.network.output).T))
        worst, bad, others = np.split(np.argsort(-self.misfits), [count, 4 * count])
        shuffled = self.rng.permutation
        return np.concatenate([worst, shuffled(bad)[:count], shuffled(others)[: 4 * count]])

    def _linearised(self, depth: int, sample: Ints) -> LinearisedLayer:
        return LinearisedLayer(self.network, depth, self.answers.take(sample), self.mixtures)

    def _mend(self, layer: LinearisedLayer, neuron: Neuron) -> Mend:
        network = with_readout_fitted(layer.with_neuron(neuron), self.answers)
        return Mend(network, Place(layer.index, neuron.number))

    def _loss(self, mend: Mend) -> float:
        return self.answers.robust_loss(mend.network)


def testing_points(view: View, network: Network, place: Place, asked: Floats, count: int) -> Floats:
    """On a neuron's rare side and just beside it, where the points asked say least about it."""
    layer = network.layers[place.layer]

    def features(points: Floats) -> Floats:
        return features_of(layer, network.trace(points)[1]) / size(points)[:, None]

    known, row = features(asked), rows_of(layer)[place.neuron]
    row = row * _rare_side(known @ row) / (norm(row) + 1e-300)
    seen = SEEN * known[known @ row > 0]
    whitening = np.linalg.inv(np.linalg.cholesky(with_ridge(seen.T @ seen))).T
    points, chosen = asked[np.argsort(-known @ row)[: max(len(seen), ANCHORS)]], []
    for _ in range(SPREADS):
        read = features(pool := view.confine(scatter(view, points, POOL)))
        worth = norm(read @ whitening, axis=1) / (1 + (np.minimum(read @ row, 0) / BESIDE) ** 2)
        # The random factors keep the points from crowding in one direction.
        points = pool[np.argsort(-worth * view.rng.random(len(pool)))[: count // SPREADS]]
        chosen.append(points)
    return np.vstack(chosen)


def _rare_side(heights: Floats) -> float:
    return 1.0 if np.mean(heights > 0) < 1 / 2 else -1.0
