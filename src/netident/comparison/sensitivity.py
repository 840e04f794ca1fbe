"""How far rounding a network's weights can move an output at a given input."""

import numpy as np

from netident.arrays import Floats, Ints
from netident.comparison.checker.zonotopes import slope_range
from netident.network import INPUT, Network
from netident.network.intervals import Interval, head_lipschitz
from netident.network.network import apply_head

_COARSE = 2.0**-16
"""Above this unit the worst case, with every weight off in the worst direction, can exceed the
outputs themselves. It would excuse a retrained network."""
_DEVIATIONS = 4
_SMALL_FOR_A_SOFTMAX = 0.1


class Sensitivity:
    """What moving each weight `w` by up to `unit * (|w| + floor)` can do.

    It adds up each weight's effect, with every activation as steep as it gets within reach of the
    rounding. For a fine unit that is the worst case. For a coarse one it is capped at
    `4 + sqrt(n_inputs)` times the effect of independent moves, which allows for an input that was
    chosen to line up with them.
    """

    def __init__(self, network: Network, unit: float, floor: float) -> None:
        self.network, self.unit, self.floor = network, unit, floor
        self.lengths = [{s: np.abs(w.T) for s, w in x.weights.items()} for x in network.layers]
        self.squares = [{s: w * w for s, w in blocks.items()} for blocks in self.lengths]
        self.deviations = _DEVIATIONS + np.sqrt(network.n_inputs) if unit > _COARSE else np.inf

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
        return np.fmin(worst, self.deviations * independent) if self.unit > _COARSE else worst

    def _shifts(self, index: int, values: dict[int, Floats]) -> tuple[Floats, Floats]:
        """How far a layer's own rounding moves its neurons: at worst, and with random signs."""
        sizes = np.abs(self.network.layers[index].bias) + self.floor
        worst = np.tile(sizes, (len(values[INPUT]), 1))
        variance = np.square(worst)
        for source, lengths in self.lengths[index].items():
            magnitudes = np.abs(values[source])
            subnormal = self.floor * magnitudes.sum(axis=1, keepdims=True)
            worst += magnitudes @ lengths + subnormal
            variance += np.square(magnitudes) @ self.squares[index][source] + subnormal**2
        return self.unit * worst, self.unit * np.sqrt(variance)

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
