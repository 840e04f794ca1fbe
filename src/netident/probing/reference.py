"""What a network outputs on a design, and how far rounding typically moves those outputs.

The worst-case bound of `network.intervals` is thousands of times what any runtime shows on a wide
layer, and would hide real changes. So `noise` treats rounding errors as independent instead.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from netident.arrays import BATCH_ELEMENTS, CACHE_ELEMENTS, Floats
from netident.errors import InputError
from netident.network import BIAS, INPUT, Layer, Network
from netident.network.network import apply_head
from netident.network.parameters import flatten, unflatten
from netident.parallel import Progress, silent, spread
from netident.probing.designs.design import Design, Lines

Result = TypeVar("Result")

# Variances in squared units of roundoff. One rounding has about 0.18 times the squared value, and
# the squares of a running sum average a third of the last. Storing a weight and an input and
# multiplying them round three more times.
_PER_ADDITION, _PER_PRODUCT = 0.06, 0.75
_PER_ACTIVATION = 1.0
"""A runtime's approximation is taken to be off by about one unit of roundoff."""
_SLOPE_WINDOW = 2.0**-12
"""Slopes are read this share of the noise to either side, in case rounding crosses a kink."""
_STORAGE_WINDOW = 4.0
"""Likewise for stored weights, in standard deviations, which their errors hardly ever pass."""
_SMALLEST = 1e-120
"""Below this, squares of rounding errors underflow."""
_REPORT_SECONDS = 0.5


class Reference(NamedTuple):
    """Three arrays of shape (points, outputs).

    Attributes:
        noise: The standard deviation of rounding errors, in units of roundoff, taken generously.
        rounded: The outputs once all weights are rounded to float32.
    """

    outputs: Floats
    noise: Floats
    rounded: Floats


class Schedule(NamedTuple):
    """Where points are evaluated, until when, and who hears of it."""

    executor: Executor | None = None
    deadline: float = math.inf
    progress: Progress = silent


IN_PROCESS = Schedule()


def evaluate(network: Network, design: Design, schedule: Schedule = IN_PROCESS) -> Floats:
    """`network(points)`, without building the points. After the deadline, only the first rows."""
    return np.vstack(_over_blocks(partial(_outputs, network), network, design, schedule))


def evaluate_noisily(
    network: Network, design: Design, schedule: Schedule = IN_PROCESS
) -> tuple[Floats, Floats]:
    """`Reference.outputs` and `Reference.noise`. After the deadline, only their first rows."""
    with np.errstate(all="ignore"):
        outputs, noise = zip(
            *_over_blocks(_NoisyPass(network), network, design, schedule), strict=True
        )
    return np.vstack(outputs), np.vstack(noise)


def make_reference(
    network: Network, design: Design, schedule: Schedule = IN_PROCESS
) -> Reference | None:
    """None if the deadline comes first."""
    outputs, noise = evaluate_noisily(network, design, schedule)
    if len(outputs) < design.size:
        return None
    largest = np.abs(outputs).max()
    if not np.isfinite(noise + outputs).all() or 0 < largest < _SMALLEST:
        raise InputError("The network's values are too large or too small to test. Rescale it.")
    weights = flatten(network)
    with np.errstate(over="ignore"):
        single = weights.astype(np.float32)
    if (single == weights).all() or not np.isfinite(single).all():
        return Reference(outputs, noise, outputs)
    rounded = evaluate(unflatten(network, single), design, schedule)
    return Reference(outputs, noise, rounded) if len(rounded) == design.size else None


def _over_blocks(
    function: Callable[[Lines], Result], network: Network, design: Design, schedule: Schedule
) -> list[Result]:
    results, sizes, done = [], deque[int](), 0
    spoke = time.time()

    def blocks() -> Iterator[Lines]:
        for block in _blocks(network, design):
            sizes.append(block.size)
            yield block

    with closing(spread(function, blocks(), schedule.executor)) as arriving:
        for result in arriving:
            results.append(result)
            done, now = done + sizes.popleft(), time.time()
            if now > schedule.deadline:
                break
            if now > spoke + _REPORT_SECONDS:
                schedule.progress(f"Evaluated {done:,} of {design.size:,} points")
                spoke = now
    return results


def storage_noise(network: Network, design: Design) -> Floats:
    """The standard deviation of each output, if each weight is off by up to its own rounding."""
    # An error that is uniform within a bound has a third of its square as its variance.
    squares = [
        {key: np.square(own.of(layer.tensors[key])) / 3 for key, own in roundings.items()}
        for layer, roundings in zip(network.layers, network.roundings, strict=True)
    ]
    with np.errstate(all="ignore"):
        parts = [_storage_variance(network, squares, x) for x in _blocks(network, design)]
        return np.sqrt(np.nan_to_num(np.vstack(parts)))


def _storage_variance(network: Network, squares: list[dict[int, Floats]], block: Lines) -> Floats:
    values: dict[int, Floats] = {}
    variances: dict[int, Floats] = {}
    for index, (layer, own) in enumerate(zip(network.layers, squares, strict=True)):
        total = _preactivation(layer, block, values)
        variance = np.tile(own[BIAS][:, 0], (block.size, 1))
        for source, weights in layer.weights.items():
            if source == INPUT:
                variance += block.squared().project(own[INPUT], np.zeros(layer.width))
            else:
                variance += np.square(values[source]) @ own[source].T
                variance += variances[source] @ np.square(weights).T
        # The rounding may have carried a preactivation across a kink.
        window = _STORAGE_WINDOW * np.sqrt(np.abs(variance))
        slopes = [np.square(layer.activation.derivative(total + x)) for x in (-window, 0, window)]
        values[index] = layer.activation.value(total)
        variances[index] = np.abs(variance) * np.max(slopes, axis=0)
    logits, variance = values[len(network.hidden)], variances[len(network.hidden)]
    if network.head is None:
        return variance
    shares = apply_head(logits, "softmax")
    variance = variance + (shares * variance).sum(axis=1, keepdims=True)
    return variance if network.head == "log_softmax" else variance * np.square(shares)


def _blocks(network: Network, design: Design) -> Iterator[Lines]:
    """Small enough for the cache, but with rows enough to multiply matrices efficiently."""
    widest = max(layer.width for layer in network.layers)
    for part in design.parts:
        row_size = max(widest, part.n_inputs // part.shape[1])
        elements = max(CACHE_ELEMENTS, 512 * row_size)
        if part.shape[1] > 1:
            # Each block passes over the first weights, which should not cost more than its points.
            elements = max(elements, min(part.n_inputs * widest, BATCH_ELEMENTS))
        yield from part.blocks(widest, elements)


def _preactivation(layer: Layer, block: Lines, values: dict[int, Floats]) -> Floats:
    if INPUT in layer.weights:
        total = block.project(layer.weights[INPUT], layer.bias)
    else:
        total = np.tile(layer.bias, (block.size, 1))
    for source, weights in layer.weights.items():
        if source != INPUT:
            total += values[source] @ weights.T
    return total


def _outputs(network: Network, block: Lines) -> Floats:
    values: dict[int, Floats] = {}
    for index, layer in enumerate(network.layers):
        values[index] = layer.activation.value(_preactivation(layer, block, values))
        for source in network.last_reads[index]:
            del values[source]
    return apply_head(values[len(network.hidden)], network.head)


class _NoisyPass:
    """A forward pass that carries the variance of rounding errors along.

    On scattered points the variances take twice the products that the values take, and they need
    few digits. So they are computed in float32, in every block where nothing leaves its range.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self._double = _Variances(network, np.float64)
        self._single: _Variances | None = None
        with suppress(FloatingPointError):
            self._single = _Variances(network, np.float32)

    def __call__(self, block: Lines) -> tuple[Floats, Floats]:
        if self._single is not None and block.are_points:
            with suppress(FloatingPointError):
                outputs, noise = self._run(block, self._single)
                if np.isfinite(noise).all():  # BLAS does not report an overflow in its threads.
                    return outputs, noise
        return self._run(block, self._double)

    def _run(self, block: Lines, rules: "_Variances") -> tuple[Floats, Floats]:
        values: dict[int, Floats] = {}
        variances: dict[int, Floats] = {}
        for index, layer in enumerate(self.network.layers):
            total = _preactivation(layer, block, values)
            with rules.within_range():
                variance = rules.of_sum(index, block, total, values, variances)
            values[index] = layer.activation.value(total)
            variances[index] = rules.of_activation(layer, total, values[index], variance)
            for source in self.network.last_reads[index]:
                del values[source], variances[source]
        last = len(self.network.hidden)
        outputs = apply_head(values[last], self.network.head)
        return outputs, np.sqrt(rules.of_head(values[last], variances[last].astype(np.float64)))


class _Variances:
    """What each kind of step does to the variance, with the sums taken in `dtype`."""

    def __init__(self, network: Network, dtype: type[np.floating]) -> None:
        self.network, self.dtype = network, dtype
        with self.within_range():
            self.sizes = [{s: self._size(w) for s, w in x.weights.items()} for x in network.layers]
            self.squares = [{s: np.square(w) for s, w in own.items()} for own in self.sizes]

    def within_range(self) -> np.errstate:
        """In float32, an overflow or an underflow raises `FloatingPointError`."""
        return np.errstate(all="raise" if self.dtype is np.float32 else "ignore")

    def _size(self, values: Floats) -> Floats:
        sizes: Any = values.astype(self.dtype)
        return np.abs(sizes, out=sizes)

    def of_sum(
        self,
        index: int,
        block: Lines,
        total: Floats,
        values: dict[int, Floats],
        variances: dict[int, Floats],
    ) -> Floats:
        layer = self.network.layers[index]
        rate = _PER_ADDITION * sum(map(self.network.size_of, layer.weights)) + _PER_PRODUCT
        variance = np.square(self._size(total))
        variance += np.square(self._size(layer.bias))
        variance *= rate
        for source, squares in self.squares[index].items():
            # Terms of one sign may come first and pile up. Lines have entries of random signs.
            if source == INPUT and not block.are_points:
                variance += rate * block.squared().project(squares, np.zeros(layer.width))
                continue
            read = self._size(np.asarray(block.origins) if source == INPUT else values[source])
            piled = read @ self.sizes[index][source].T
            piled *= piled
            piled *= rate / 4
            variance += piled
            read *= read
            read *= rate
            if source != INPUT:
                read += variances[source]
            variance += read @ squares.T
        return variance

    def of_activation(self, layer: Layer, total: Floats, value: Floats, variance: Floats) -> Floats:
        activation = layer.activation
        # With one layer, ignoring which neurons are off costs little. With many, it compounds.
        if activation.is_identity or (activation.homogeneous and len(self.network.hidden) == 1):
            return variance if activation.lipschitz == 1 else variance * activation.lipschitz**2
        window = _SLOPE_WINDOW * np.sqrt(variance)
        if activation.homogeneous and activation.slopes == (0.0, 1.0):
            return variance * (total > -window)
        slopes = (np.square(activation.derivative(total + x)) for x in (window, -window))
        variance = variance * np.maximum(*slopes)
        if not activation.piecewise_linear:
            # Runtimes approximate these to an absolute error, times the argument in a product.
            size = np.abs(total) if activation.is_kink else np.abs(value)
            variance += _PER_ACTIVATION * np.square(1 + size)
        return variance

    def of_head(self, logits: Floats, variance: Floats) -> Floats:
        if self.network.head is None:
            return variance
        logarithms = apply_head(logits, "log_softmax")
        shares = np.exp(logarithms)
        variance = variance + np.square(logarithms) + _PER_ACTIVATION
        variance += (shares * variance).sum(axis=1, keepdims=True)
        variance += _PER_ADDITION * logits.shape[1]
        if self.network.head == "log_softmax":
            return variance
        return variance * np.square(shares) + _PER_ACTIVATION
