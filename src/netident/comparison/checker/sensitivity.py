"""How far rounding a network's weights can move an output at a given input."""

from functools import cached_property

import numpy as np

from netident.arrays import DEFAULT_SEED, Floats, Ints
from netident.comparison.checker.conditioning import typical_noise
from netident.network import BIAS, FLOAT64, INPUT, Layer, Network, Precision
from netident.network.intervals import Interval, forward_error, head_lipschitz, slope_range
from netident.network.network import apply_head
from netident.network.rounding import FLOAT64_NOISE, Rounding, stored_unit
from netident.numerics.float64 import TINY

_COARSE = 2.0**-16
"""Above this unit the worst case, with every weight off in the worst direction, can exceed the
outputs themselves. It would excuse a retrained network."""
_DEVIATIONS = 4
"""Independent errors pass this many standard deviations about once in 16,000 times."""
_SMALL_FOR_A_SOFTMAX = 0.1
"""A logit that moves less changes a softmax's slopes by under a quarter, so they still serve."""
CONDITIONING = 8
"""A network's rounding counts as if it were at most this much worse conditioned than the other."""
_SAMPLE_SIZES = np.append(0.0, np.logspace(-6, 3, 10))
"""From where only the biases count to where only the weights do."""


def fixed_points(n_inputs: int) -> Floats:
    """The origin, and a few inputs of many sizes."""
    rng = np.random.default_rng(DEFAULT_SEED)
    return _SAMPLE_SIZES[:, None] * rng.normal(size=(len(_SAMPLE_SIZES), n_inputs))


class Allowance:
    """The gap between two networks that rounding accounts for.

    Args:
        of_weights: Whether the rounding of weights counts. Narrowing casts always do.
    """

    def __init__(self, a: Network, b: Network, *, of_weights: bool = True) -> None:
        self.networks, self.of_weights = (a, b), of_weights

    def at(self, points: Floats, outputs: Ints) -> Floats:
        """For one output at each point."""
        if not self.of_weights and not any(network.cast for network in self.networks):
            return np.zeros(len(points))
        effects = np.array([each.at(points, outputs) for each in self._sensitivities])
        # As in a proof, the coarser side stands for both.
        return 2 * (self._shares[:, None] * effects).max(axis=0)

    @cached_property
    def _shares(self) -> Floats:
        """How much of each network's rounding counts."""
        noises = np.sqrt([typical_noise(network).sum() for network in self.networks])
        if not (self.of_weights and np.isfinite(noises).all()):
            return np.ones(2)
        return np.fmin(1.0, CONDITIONING * noises.min() / noises)

    @cached_property
    def _sensitivities(self) -> list["RoundingEffect"]:
        return [RoundingEffect(network, of_weights=self.of_weights) for network in self.networks]

    def is_exceeded(self) -> bool:
        """Whether any of a few fixed inputs shows a larger gap."""
        a, b = self.networks
        points = fixed_points(a.n_inputs)
        ours, theirs = a(points), b(points)
        gaps = np.nan_to_num(np.abs(ours - theirs), posinf=0.0)
        shares = gaps / (np.abs(ours) + np.abs(theirs) + TINY)
        outputs = np.concatenate([gaps.argmax(axis=1), np.nan_to_num(shares).argmax(axis=1)])
        rows = np.tile(np.arange(len(points)), 2)
        spare = gaps[rows, outputs] - self.at(points[rows], outputs)
        if not (spare > 0).any():
            return False
        errors = forward_error(a, points) + forward_error(b, points)
        return bool((spare > errors[rows, outputs]).any())


def _is_coarse(network: Network) -> bool:
    precisions = (own.precision for layer in network.roundings for own in layer.values())
    coarsest = Precision.coarsest(*precisions, network.cast or FLOAT64)
    return coarsest.relative + coarsest.absolute > _COARSE


class RoundingEffect:
    """What storing each weight in its own precision, and each narrowing cast, can do.

    It adds up each weight's effect, with every activation as steep as it gets within reach of the
    rounding. For fine precisions that is the worst case. For coarse ones it is capped at
    `4 + sqrt(n_inputs)` times the effect of independent moves, which allows for an input that was
    chosen to line up with them.
    """

    def __init__(self, network: Network, *, of_weights: bool = True) -> None:
        self.network = network
        self.moves = [
            {key: _move(layer, key, own if of_weights else None) for key, own in rounding.items()}
            for layer, rounding in zip(network.layers, network.roundings, strict=True)
        ]
        self.squares = [{s: np.square(w.T) for s, w in x.weights.items()} for x in network.layers]
        self.deviations = _DEVIATIONS + np.sqrt(network.n_inputs) if _is_coarse(network) else None
        last = (_unit(own.precision) for own in network.roundings[-1].values())
        self.unit = min(last) if of_weights else 0.0
        """Of the outputs themselves."""

    def at(self, points: Floats, outputs: Ints) -> Floats:
        """For one output at each point."""
        network, last = self.network, len(self.network.hidden)
        preactivations, values = network.trace(points)
        shifts = [self._shifts(index, values) for index in range(last + 1)]
        slopes, reach = self._slopes(preactivations, shifts)
        seed, own = self._seed(values[last], outputs, reach)
        gradients, worst, variance = {last: seed}, np.zeros(len(points)), np.zeros(len(points))
        for index in range(last, -1, -1):
            if index in gradients:
                gradient, blocks = gradients[index] * slopes[index], network.layers[index].weights
                worst += (np.abs(gradient) * shifts[index][0]).sum(axis=1)
                variance += np.square(gradient * shifts[index][1]).sum(axis=1)
                for source in blocks.keys() - {INPUT}:
                    gradients[source] = gradients.get(source, 0.0) + gradient @ blocks[source]
        return own + self._capped(worst, np.sqrt(variance))

    def _capped(self, worst: Floats, independent: Floats) -> Floats:
        return worst if self.deviations is None else np.fmin(worst, self.deviations * independent)

    def _shifts(self, index: int, values: dict[int, Floats]) -> tuple[Floats, Floats]:
        """How far a layer's own rounding moves its neurons: at worst, and with random signs."""
        worst = variance = np.zeros((len(values[INPUT]), self.network.layers[index].width))
        for key, moves in self.moves[index].items():
            magnitudes = np.ones(1) if key == BIAS else np.abs(values[key])
            worst = worst + magnitudes @ moves.T
            variance = variance + np.square(magnitudes) @ np.square(moves).T
        return worst, np.sqrt(variance)

    def _slopes(
        self, preactivations: list[Floats], shifts: list[tuple[Floats, Floats]]
    ) -> tuple[list[Floats], Floats]:
        """Each neuron's steepest slope within reach of all the rounding before it, since that may
        switch it on or carry it across a step. Also the reach at the outputs.
        """
        slopes, moves = [], {INPUT: np.zeros((1, self.network.n_inputs))}
        for index, (layer, z) in enumerate(zip(self.network.layers, preactivations, strict=True)):
            inherited = sum(np.square(moves[s]) @ block for s, block in self.squares[index].items())
            move = np.hypot(self._capped(*shifts[index]), np.sqrt(inherited))
            least, most = slope_range(layer.activation, Interval(z - 2 * move, z + 2 * move))
            slopes.append(np.where(-least > most, least, most))
            moves[index] = np.abs(slopes[-1]) * move
        return slopes, 2 * moves[len(slopes) - 1].max(axis=1)

    def _seed(self, logits: Floats, outputs: Ints, reach: Floats) -> tuple[Floats, Floats]:
        """The chosen outputs' derivatives by the last layer's values, and what those leave out."""
        head, chosen = self.network.head, (np.arange(len(logits)), outputs)
        seed = np.zeros_like(logits)
        seed[chosen] = 1
        own = self.unit * np.abs(apply_head(logits, head)[chosen])
        if head is None:
            return seed, own
        probabilities = apply_head(logits, "softmax")
        factors = probabilities[chosen][:, None] if head == "softmax" else 1.0
        bend = np.where(reach > _SMALL_FOR_A_SOFTMAX, head_lipschitz(self.network) * reach, 0.0)
        # Probabilities are made to sum to 1, so none is finer than the rounding of 1.
        return factors * (seed - probabilities), own + bend + self.unit


def _unit(precision: Precision) -> float:
    return stored_unit(precision) + FLOAT64_NOISE


def _move(layer: Layer, key: int, rounding: Rounding | None) -> Floats:
    """How far each weight of a tensor may be off, with the casts on its path."""
    sizes = np.abs(layer.tensors[key])
    moves = 0 * sizes if rounding is None else rounding.widened(sizes, _unit(rounding.precision), 1)
    return moves + layer.arithmetic.cast_errors.get(key, 0.0)
