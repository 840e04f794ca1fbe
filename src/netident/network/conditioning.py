"""Whether a rewrite that is exact over the reals still works in floating point.

`2 relu(x - 1e8) - relu(1e8 - x) + 1e8` is `x` near zero, and float32 makes it 0. The test here
counts in units of roundoff, so that it holds for whichever type the network is later saved in.
"""

from functools import cached_property

import numpy as np

from netident.arrays import DEFAULT_SEED, Bools, Floats, generator
from netident.network import FLOAT32, INPUT, Box, Network

MAX_GROWTH = 128.0
"""How many times more a rewritten network may round: 7 of the 24 bits of float32."""
_POINTS = 64
"""Only an order of magnitude is asked of the estimate, and every rewrite pays for it."""
_REACH = 1e9
"""The largest inputs tried. Kinks further out show as large terms at all of them."""
_LARGE_BIAS = 1e3
"""Smaller ones move a preactivation by less than 1e-4 in float32."""
_SINGLE = np.finfo(np.float32)


class Conditioning:
    """The rounding of a network's forward pass, as the standard for its rewrites."""

    def __init__(self, original: Network, box: Box | None = None) -> None:
        self._original, self._box = original, box

    def accepts(self, rewritten: Network) -> bool:
        """Whether no output rounds far more, and float32 overflows nowhere new."""
        with np.errstate(all="ignore"):
            limits, in_range = self._standard
            noise, still_in_range = _rounding_noise(rewritten, self._points)
            return not ((noise > limits).any() or (in_range & ~still_in_range).any())

    @cached_property
    def _least_scale(self) -> float:
        """1, or the usual distance to a neuron's bend if inputs are meant to be smaller."""
        layer = self._original.layers[0]
        lengths = sum(np.abs(block).sum(axis=1) for block in layer.weights.values())
        distances = np.abs(layer.bias) / lengths
        distances = distances[(distances > 0) & np.isfinite(distances)]
        return min(1.0, float(np.median(distances))) if len(distances) else 1.0

    @cached_property
    def _points(self) -> Floats:
        """Inputs of every size, the small ones more densely, since terms cancel most there."""
        rng, box = generator(DEFAULT_SEED), self._box
        exponents = np.linspace(0, 1, _POINTS // 2)[:, None] ** 3
        scales = self._least_scale * (_REACH / self._least_scale) ** exponents
        points = scales * rng.normal(size=(_POINTS // 2, self._original.n_inputs))
        if box is None:
            return np.vstack([points, -points])
        return np.vstack([box.clip(points), box.sample(_POINTS // 2, rng)])

    @cached_property
    def _standard(self) -> tuple[Floats, Bools]:
        noise, in_range = _rounding_noise(self._original, self._points)
        sizes = np.abs(self._points).max(axis=1, keepdims=True, initial=self._least_scale)
        # Where its neurons are off the original does not round at all, which no rewrite need
        # match. The lower quartile of the other points sets the standard there.
        relative = np.sort(np.where(noise > 0, noise / sizes, np.inf), axis=0)
        usual = np.take_along_axis(relative, (noise > 0).sum(axis=0, keepdims=True) // 4, axis=0)
        return MAX_GROWTH * np.maximum(noise, usual * sizes), in_range


def float32_loss(network: Network) -> float:
    """The share of an output's size that float32 loses where large first biases are cancelled."""
    first = network.layers[0]
    if INPUT not in first.weights or np.abs(first.bias).max(initial=0) < _LARGE_BIAS:
        return 0.0
    weights = first.weights[INPUT]
    with np.errstate(all="ignore"):
        centre = np.linalg.lstsq(weights, -first.bias)[0]
        steps = generator(DEFAULT_SEED).normal(size=(_POINTS, network.n_inputs))
        steps /= np.maximum(np.abs(weights).max(axis=0), _SINGLE.tiny)
        # Far enough to move a preactivation by one, and to reach the usual neuron's bend.
        reach = max(1.0, float(np.median(np.abs(weights @ centre + first.bias))))
        points = centre + reach * steps
        errors = FLOAT32.relative * np.median(_rounding_noise(network, points)[0], axis=0)
        sizes = np.abs(network.trace(points)[1][len(network.hidden)]).max(axis=0)
        return float((errors / sizes).max(initial=0.0, where=sizes > 0))


def _rounding_noise(network: Network, points: Floats) -> tuple[Floats, Bools]:
    """The usual error of each output, in units of roundoff, and which rows float32 can compute."""
    sums, values = network.trace(points)
    variances = {INPUT: np.zeros(1)}
    in_range = np.ones(len(points), dtype=bool)
    for index, layer in enumerate(network.layers):
        variance = np.tile(np.square(layer.bias), (len(points), 1))
        for source, block in layer.weights.items():
            squares = np.square(block)
            in_range &= squares.max(initial=0.0) <= float(_SINGLE.max) ** 2
            # A weight below the normal range is rounded as coarsely as the least normal one.
            np.maximum(squares, float(_SINGLE.tiny) ** 2, out=squares, where=block != 0)
            variance += (np.square(values[source]) + variances[source]) @ squares.T
        in_range &= (np.abs(sums[index]) <= _SINGLE.max).all(axis=1)
        variances[index] = variance * np.square(layer.activation.derivative(sums[index]))
        if not layer.activation.piecewise_linear:
            # Runtimes compute smooth activations to an absolute error.
            variances[index] += np.square(1 + np.abs(values[index]))
    return np.sqrt(variances[len(network.hidden)]), in_range
