"""Choosing the slopes, and the multipliers of cuts, that make a bound tight (α- and β-CROWN).

Nothing here bears on soundness, except that mixtures sum to one and multipliers are not negative.
The gradient of a bound is read off the point at which the relaxed network attains it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from netident.arrays import Bools, Floats
from netident.network.network import INPUT
from netident.network.relaxation.joint import times, unrounded
from netident.network.relaxation.planes import CANDIDATES, values_at
from netident.network.relaxation.relaxed import LinearForms, RelaxedNetwork, substitute_planes

# These were tuned on 8-bit copies of MNIST and ACAS Xu networks. They change no bound's validity.
_MOMENTUM, _GROWTH, _SHRINKAGE = 0.5, 1.3, 0.5
_FIRST_STEP, _WARM_STEP = 0.3, 0.15
"""Of a mixture: from the best single plane, and from where the parent branch left it."""
_MULTIPLIER_STEP = 0.02
"""The share of a row's `scale` that one first step of a multiplier can cost."""
_THICKNESS_SHARE = 0.1
"""Breaks ties among neurons that the relaxation's peak happens to get right."""


class SignDescent:
    """Steps that grow while a smoothed gradient keeps its sign, and shrink when it turns (Rprop).

    They need no common scale, and reach a multiplier of any size in few iterations.
    """

    def __init__(self, steps: Floats, longest: float = np.inf) -> None:
        self.steps, self.longest = steps, longest
        self.heading = np.zeros_like(steps)

    def move(self, values: Floats, gradient: Floats) -> Floats:
        """Downhill, but not below zero."""
        heading = _MOMENTUM * self.heading + gradient
        heading[(values <= 0) & (heading > 0)] = 0.0
        turn = np.sign(gradient) * np.sign(self.heading)
        self.steps *= np.where(turn < 0, _SHRINKAGE, np.where(turn > 0, _GROWTH, 1.0))
        np.minimum(self.steps, self.longest, out=self.steps)
        self.heading = heading
        return np.fmax(values - self.steps * np.sign(heading), 0.0)


class Tuning(NamedTuple):
    """What one row hands on to the rows of its branches. The last axis is over all neurons.

    Attributes:
        mixtures: (..., candidates, neurons). Zeros stand for the best plane.
        multipliers: (..., 2, neurons), of the cuts from below and from above.
    """

    mixtures: NDArray[np.float32]
    multipliers: Floats


class _Bends:
    """The entries (box, row, neuron) of one layer whose planes are mixed."""

    def __init__(self, relaxed: RelaxedNetwork, index: int, rows: int, start: int) -> None:
        layer = relaxed.layers[index]
        shape = len(layer.bent), rows, layer.bent.shape[1]
        self.flat = np.flatnonzero(np.broadcast_to(layer.bent[:, None], shape))
        self.row, self.neuron = np.divmod(self.flat, shape[2])
        self.box, self.entries = self.row // rows, slice(start, start + len(self.flat))
        places = self.box * shape[2] + self.neuron
        self.planes = layer.planes.reshape(*layer.planes.shape[:3], -1).take(places, -1)
        self.thickness = layer.thickness.reshape(CANDIDATES, -1).take(places, -1)
        self.others = np.where(layer.bent, 0.0, layer.best)
        self.coefficients, self.chosen = np.zeros(len(self.flat)), self.planes[0]
        self.slack = np.zeros(len(self.flat))


class SlopeOptimiser:
    """For forms with `rows` rows on each box. Call `maximum` and `improve` in turn.

    Args:
        cuts: (boxes, 2, neurons): which bounds were imposed by branching, and do not follow from
            the box. Only multipliers can tell the backward pass of those.
        scale: (boxes, rows): about how much the bounds have to lose.
    """

    def __init__(
        self,
        relaxed: RelaxedNetwork,
        rows: int,
        cuts: Bools,
        scale: Floats,
        start: Tuning | None = None,
    ) -> None:
        self.relaxed, self.shape = relaxed, (len(relaxed.bounds), rows)
        self._bends: dict[int, _Bends] = {}
        count = 0
        for index, layer in relaxed.layers.items():
            if layer.bent.any():
                self._bends[index] = _Bends(relaxed, index, rows, count)
                count = self._bends[index].entries.stop
        self._mixtures, steps = (
            np.zeros((CANDIDATES, count)),
            np.full((CANDIDATES, count), _FIRST_STEP),
        )
        for index, own in self._bends.items():
            mixtures = np.arange(CANDIDATES)[:, None] == own.thickness.argmin(axis=0)
            if start is not None:
                known = start.mixtures[own.row, :, self._column(index) + own.neuron].T
                is_known = known.any(axis=0)
                mixtures = np.where(is_known, known, mixtures)
                steps[:, own.entries] = np.where(is_known, _WARM_STEP, _FIRST_STEP)
            self._mixtures[:, own.entries] = mixtures
        self._mixtures /= self._mixtures.sum(axis=0)
        self._mixing = SignDescent(steps, 0.5)
        self._prepare_cuts(cuts, scale, start)
        self._on_sums: dict[int, Floats] = {}
        self._gradient = np.zeros_like(self._mixtures)

    def _column(self, index: int) -> int:
        return self.relaxed.joint.layers[index].columns.start

    def _prepare_cuts(self, cuts: Bools, scale: Floats, start: Tuning | None) -> None:
        boxes, rows = self.shape
        relaxed = self.relaxed
        box, row, side, column = np.nonzero(
            np.broadcast_to(cuts[:, None], (boxes, rows, *cuts.shape[1:]))
        )
        self._cuts = row, side, column = box * rows + row, side, column
        self._signs = 1.0 - 2 * side
        low, high = relaxed.bounds[box, 0, column], relaxed.bounds[box, 1, column]
        rounding = max(layer.rounding for layer in relaxed.joint.layers) + len(side) * 2.0**-52
        self._levels = np.where(side, -high, low) - rounding * np.maximum(-low, high)
        self._multipliers = (
            np.zeros(len(side)) if start is None else start.multipliers[self._cuts].astype(float)
        )
        steps = np.nan_to_num(_MULTIPLIER_STEP * scale.ravel()[row] / (high - low), posinf=0.0)
        self._pricing = SignDescent(np.abs(steps) + _WARM_STEP * self._multipliers)
        self._cut_layers = {}
        for index, layer in enumerate(relaxed.joint.layers):
            own = np.flatnonzero((layer.columns.start <= column) & (column < layer.columns.stop))
            if len(own) and index in relaxed.layers:
                self._cut_layers[index] = (
                    own,
                    row[own] * len(layer.bias) + column[own] - layer.columns.start,
                )

    def maximum(self, forms: LinearForms) -> Floats:
        top, self._on_sums = self.relaxed.maximum(forms, self._substitute)
        return top

    def _substitute(self, index: int, coefficients: Floats) -> tuple[Floats, list[Floats]]:
        if (own := self._bends.get(index)) is None:
            constant, slopes = self.relaxed.substitute_best(index, coefficients)
        else:
            constant, slopes = substitute_planes(own.others, coefficients)
            own.coefficients = coefficients.take(own.flat)
            own.chosen = np.where(own.coefficients > 0, own.planes[0], own.planes[1])
            terms = np.einsum("cke,ke->ce", own.chosen, self._mixtures[:, own.entries])
            terms *= own.coefficients
            constant += self._by_row(own.row, terms[0])
            for dense, term in zip(slopes, terms[1:], strict=True):
                dense.put(own.flat, term)
        if index in self._cut_layers:
            cuts, flat = self._cut_layers[index]
            multipliers = self._multipliers[cuts]
            extra = np.bincount(flat, multipliers * self._signs[cuts], slopes[0].size)
            slopes[0] += extra.reshape(slopes[0].shape)
            constant -= self._by_row(self._cuts[0][cuts], multipliers * self._levels[cuts])
        return constant, slopes

    def _by_row(self, rows: np.ndarray, terms: Floats) -> Floats:
        sums = np.bincount(rows, terms, self.shape[0] * self.shape[1])
        return sums.reshape(self.shape).astype(np.float64, copy=False)

    def improve(self, *, measure: bool = False) -> dict[int, Floats]:
        """Take one step. Returns every source's values where the last bound was attained.

        Args:
            measure: Add to `slack` how far each neuron is from its true value there.
        """
        relaxed, on_sums = self.relaxed, self._on_sums
        low, high = (side[:, None] for side in relaxed.values[INPUT])
        leaning = np.sign(on_sums.get(INPUT, np.zeros((*self.shape, 1))))
        values = {INPUT: low / 2 + high / 2 + leaning * (high / 2 - low / 2)}
        sums, excess = {}, np.zeros(len(self._signs))
        for index, layer in enumerate(relaxed.joint.layers):
            if index not in on_sums:
                continue
            z = layer.bias + np.sign(on_sums[index]) * relaxed.noise[index][:, None]
            for source, block in layer.weights.items():
                read = values[source]
                if (noise := relaxed.read_noise.get((index, source))) is not None:
                    read = read + np.sign(times(on_sums[index], block)) * noise[:, None]
                z += times(read, block.T)
            sums[index] = values[index] = z
            if index in relaxed.layers:
                values[index] = self._relaxed_values(index, sums, values, measure)
            if index in self._cut_layers:
                cuts, flat = self._cut_layers[index]
                excess[cuts] = self._signs[cuts] * z.take(flat) - self._levels[cuts]
        mixtures = self._mixing.move(self._mixtures, self._gradient)
        mixtures[0] += ~mixtures.any(axis=0)
        self._mixtures = mixtures / mixtures.sum(axis=0)
        self._multipliers = self._pricing.move(self._multipliers, excess)
        return values

    def _relaxed_values(
        self, index: int, sums: dict[int, Floats], values: dict[int, Floats], measure: bool
    ) -> Floats:
        layer, (intercepts, slopes, *_) = (
            self.relaxed.joint.layers[index],
            self.relaxed.layers[index].best[0],
        )
        result = sums[index] * slopes[:, None] + intercepts[:, None]
        if (own := self._bends.get(index)) is None:
            return result
        z = sums[index].take(own.flat)
        heights = own.chosen[0] + own.chosen[1] * z
        mixture = self._mixtures[:, own.entries]
        exact = values_at(layer.activation, z) if measure else 0.0
        if len(own.chosen) > 2 and (partners := layer.partners) and partners.layer in sums:
            places, n = own.row * partners.width + partners.neurons[own.neuron], own.neuron
            theirs = sums[partners.layer].take(places)
            expected = partners.scale[n] * theirs + partners.shift[n]
            predicted = partners.gain[n] * values[partners.layer].take(places)
            predicted += partners.slope[n] * theirs + partners.offset[n]
            heights += own.chosen[2] * expected + own.chosen[3] * predicted
            if measure:  # What the partner is off by is the partner's slack.
                inherited = predicted - unrounded(layer.activation).value(expected)
                exact = exact + inherited * np.einsum("ke,ke->e", own.chosen[3], mixture)
        mixed = np.einsum("ke,ke->e", heights, mixture)
        self._gradient[:, own.entries] = own.coefficients * (heights - mixed)
        result.put(own.flat, mixed)
        if measure:
            own.slack += np.maximum(own.coefficients * (mixed - exact), 0.0)
        return result

    def slack(self) -> Iterator[tuple[int, Floats]]:
        """By layer, what each neuron's planes have cost each row, with the sign of the neuron's
        coefficient. A neuron that was never measured to cost anything counts by its thickness.
        """
        for index, own in self._bends.items():
            slack = np.zeros((self.shape[0] * self.shape[1], own.others.shape[-1]))
            most = np.abs(own.coefficients) * own.thickness.min(axis=0)
            slack.put(own.flat, np.copysign(own.slack + _THICKNESS_SHARE * most, own.coefficients))
            yield index, np.nan_to_num(slack, posinf=0.0, neginf=0.0)

    def tuning(self) -> Tuning:
        rows, neurons = self.shape[0] * self.shape[1], self.relaxed.joint.n_neurons
        mixtures = np.zeros((rows, CANDIDATES, neurons), dtype=np.float32)
        multipliers = np.zeros((rows, 2, neurons))
        for index, own in self._bends.items():
            mixtures[own.row, :, self._column(index) + own.neuron] = self._mixtures[
                :, own.entries
            ].T
        multipliers[self._cuts] = self._multipliers
        return Tuning(mixtures, multipliers)
