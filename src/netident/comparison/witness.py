"""Deciding whether an input shows two networks to be different."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats, Ints
from netident.comparison.checker.boxes import MAX_ENCLOSURE
from netident.comparison.checker.rational import evaluate_exactly
from netident.comparison.checker.tolerance import Tolerance
from netident.comparison.checker.zonotopes import Enclosure, enclosure_size
from netident.network import INPUT, Box, Network
from netident.network.intervals import UNIT, forward_error, head_lipschitz
from netident.network.network import apply_head

CONDITIONING = 64
"""The worse-conditioned network's rounding counts for at most this many times the other's."""

_FINALISTS = 6
_DECISIVE = 100
_KINK_BAND = 4


@dataclass(frozen=True, eq=False)
class Witness:
    """An input at which the exact functions differ by more than `allowance` in one output."""

    point: Floats
    output: int
    values: tuple[float, float]
    allowance: float

    @property
    def gap(self) -> float:
        return abs(self.values[0] - self.values[1])

    @property
    def is_decisive(self) -> bool:
        """Whether the gap is so clear that any runtime will show it."""
        return self.gap > _DECISIVE * max(self.allowance, 2.0**-24 * max(map(abs, self.values)))


class Referee:
    """Replays candidate inputs on both networks, and keeps the best witness among them.

    Args:
        atol: The gap to beat. Without it, that is what rounding the weights could cause.
        box: Candidates are moved into it.
        generous: Put as much down to rounding as a proof would.
    """

    def __init__(
        self,
        a: Network,
        b: Network,
        tolerance: Tolerance,
        *,
        box: Box | None = None,
        atol: float | None = None,
        generous: bool = False,
    ) -> None:
        self.networks, self.tolerance, self.box, self.atol = (a, b), tolerance, box, atol
        self.generous = generous
        self.witness: Witness | None = None
        self.largest_gap = 0.0

    @property
    def is_satisfied(self) -> bool:
        return self.witness is not None and (self.atol is not None or self.witness.is_decisive)

    def consider(self, points: Floats) -> None:
        # Most runtimes take float32 inputs, so prefer points that they can be given exactly.
        with np.errstate(all="ignore"):
            short = points.astype(np.float32).astype(np.float64)
            self._consider(np.where(np.isfinite(short), short, points))

    def _consider(self, points: Floats) -> None:
        points = points if self.box is None else self.box.clip(points)
        points = points[np.isfinite(points).all(axis=1)]
        ours, theirs = (network(points) for network in self.networks)
        gaps = np.nan_to_num(np.abs(ours - theirs), nan=0.0, posinf=0.0)
        if not gaps.any():
            return
        self.largest_gap = max(self.largest_gap, float(gaps.max()))
        sizes = np.nan_to_num(np.abs(ours) + np.abs(theirs), posinf=0.0)
        promise = (
            gaps if self.atol is not None else gaps / (sizes + sizes.mean(axis=1)[:, None] + 1e-300)
        )
        outputs, rows = promise.argmax(axis=1), np.arange(len(points))
        by_promise, by_gap = np.argsort(-promise[rows, outputs]), np.argsort(-gaps[rows, outputs])
        rows = np.union1d(by_promise[:_FINALISTS], by_gap[:_FINALISTS])
        points, outputs = points[rows], outputs[rows]
        gaps, allowances = gaps[rows, outputs], self.allowances(points, outputs)
        finalists = np.flatnonzero(gaps > allowances)
        for row in finalists[np.argsort(-gaps[finalists])][:3]:
            if self.witness is not None and gaps[row] <= 2 * self.witness.gap:
                return
            values = self._replay(points[row], int(outputs[row]), float(allowances[row]))
            if values is not None:
                self.witness = Witness(
                    points[row], int(outputs[row]), values, float(allowances[row])
                )

    def allowances(self, points: Floats, outputs: Ints) -> Floats:
        if self.atol is not None:
            return np.full(len(points), self.atol)
        if not self.tolerance.stored:
            return np.zeros(len(points))
        allowances = np.add(*(each.at(points, outputs) for each in self._sensitivities))
        if self.generous:
            return allowances
        # Which network is better conditioned must not hang on which neurons happen to be off.
        ours, theirs = (each.at(points, outputs, steepest=True) for each in self._sensitivities)
        return np.minimum(allowances, CONDITIONING * np.minimum(ours, theirs))

    @cached_property
    def _sensitivities(self) -> list["Sensitivity"]:
        unit = self.tolerance.relative if self.generous else self.tolerance.stored
        return [Sensitivity(network, unit, self.tolerance.floor) for network in self.networks]

    def _replay(self, point: Floats, output: int, allowance: float) -> tuple[float, float] | None:
        """Both values, if their gap exceeds `allowance` whatever our own arithmetic did."""
        ours, theirs = (float(network(point)[output]) for network in self.networks)
        spare = abs(ours - theirs) * (1 - 4 * UNIT) - allowance
        for error_of in (forward_error, _error_by_enclosure):
            if spare > sum(error_of(network, point[None])[0, output] for network in self.networks):
                return ours, theirs
        if not any(network.head for network in self.networks):
            first = evaluate_exactly(self.networks[0], point)
            second = first and evaluate_exactly(self.networks[1], point)
            if first and second and abs(first[output] - second[output]) > Fraction(allowance):
                return float(first[output]), float(second[output])
        return None


def _error_by_enclosure(network: Network, rows: Floats) -> Floats:
    """Like `forward_error`, but errors may cancel, so that it does not explode with depth."""
    if enclosure_size([network], 0) > MAX_ENCLOSURE // 8:
        return np.full((len(rows), network.n_outputs), np.inf)
    logits = Enclosure(Box(rows, rows)).run(network)
    values = apply_head(logits.centre, network.head)
    error = logits.radius
    if network.head:
        own = 2.0**-40 * (network.n_outputs + np.abs(logits.centre).max(axis=1, keepdims=True))
        error = head_lipschitz(network) * error.max(axis=1, keepdims=True) + own
    return (error + np.abs(values - network(rows))) * (1 + 8 * UNIT)


def _slopes_near(activation: Activation, z: Floats, shift: Floats) -> Floats:
    """The steepest slope close by, since rounding may switch on a neuron that is only just off."""
    slopes = activation.derivative(z + np.multiply.outer([0, -_KINK_BAND, _KINK_BAND], shift))
    return np.take_along_axis(slopes, np.abs(slopes).argmax(axis=0)[None], axis=0)[0]


class Sensitivity:
    """To first order, the most that moving each weight by `unit * (|w| + floor)` does."""

    def __init__(self, network: Network, unit: float, floor: float) -> None:
        self.network, self.unit, self.floor = network, unit, floor
        self.lengths = [
            {source: np.abs(block).T for source, block in layer.weights.items()}
            for layer in network.layers
        ]

    def at(self, points: Floats, outputs: Ints, *, steepest: bool = False) -> Floats:
        """With `steepest`, as if every neuron were on the steepest part of its activation."""
        network, last = self.network, len(self.network.hidden)
        preactivations, values = network.trace(points)
        rows, seed = np.arange(len(points)), np.zeros((len(points), network.n_outputs))
        seed[rows, outputs] = 1
        own = np.abs(apply_head(values[last], network.head)[rows, outputs])
        if network.head:
            # Both heads pass on at most this much, and their results are stored no finer than 1.
            seed, own = seed - apply_head(values[last], "softmax"), own + 1
            if network.head == "softmax":
                seed *= apply_head(values[last], "softmax")[rows, outputs, None]
        gradients, total = {last: seed}, self.unit * own
        for index in range(last, -1, -1):
            if index not in gradients:
                continue
            layer, shift = network.layers[index], self._shift(index, values)
            activation = layer.activation
            gradient = gradients[index] * (
                activation.lipschitz
                if steepest
                else _slopes_near(activation, preactivations[index], shift)
            )
            total = total + (np.abs(gradient) * shift).sum(axis=1)
            for source in layer.weights.keys() - {INPUT}:
                gradients[source] = gradients.get(source, 0.0) + gradient @ layer.weights[source]
        return total

    def _shift(self, index: int, values: dict[int, Floats]) -> Floats:
        floor = self.floor
        size = np.tile(np.abs(self.network.layers[index].bias) + floor, (len(values[INPUT]), 1))
        for source, lengths in self.lengths[index].items():
            magnitudes = np.abs(values[source])
            size += magnitudes @ lengths + floor * magnitudes.sum(axis=1, keepdims=True)
        return self.unit * size
