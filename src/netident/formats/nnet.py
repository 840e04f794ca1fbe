"""The `.nnet` text format: a ReLU chain under a header that clips and normalises."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import TextIO

import numpy as np

from netident.activations import get_activation
from netident.arrays import Floats
from netident.errors import InputError
from netident.formats.limits import MAX_WEIGHTS, check_size
from netident.formats.records import METADATA_KEY, stamp, with_stamp
from netident.formats.tracing import Signal, Tracer
from netident.formats.tracing.affine import Stored
from netident.formats.tracing.signal import concatenate, rearrange
from netident.network import INPUT, Layer, Network, Precision
from netident.network.storage import FEWEST_DECIMALS
from netident.scope import Scope

_UNBOUNDED = 3.4e38
"""Exporters write the largest float32 for "no bound"."""
CLIP_LAYER = "header_clip"
"""The ReLU layer that measures how far each input lies outside the header's bounds."""

_MOST = 0.75
"""Of numbers rounded to fixed decimals, a tenth end in a zero that may have been dropped."""
_STAMP = f"// {METADATA_KEY}: "


class _NumberLines:
    """The lines of numbers in a file, and how its weights are written."""

    def __init__(self, file: TextIO) -> None:
        self._lines = self._split(file)
        self.number = 0
        self._sample: list[str] = []
        self.stamp: str | None = None

    def _split(self, file: TextIO) -> Iterator[list[str]]:
        previous = ""
        for self.number, line in enumerate(file, 1):
            if line.startswith(_STAMP):
                self.stamp = line.removeprefix(_STAMP)
            elif fields := line.partition("//")[0].replace(",", " ").split():
                # Where lines end in commas, a file that stops on a digit may have lost others.
                if line[-1] not in "\n," and "," in previous[-2:]:
                    raise InputError(f"line {self.number} has no final comma. It may be cut short.")
                previous = line
                yield fields

    def numbers(self, what: str, count: int | None = None, *, weights: bool = False) -> list[float]:
        fields = next(self._lines, None)
        if fields is None:
            raise InputError(f"the file ends before {what}. Download or export it again.")
        if count is not None and len(fields) != count:
            raise InputError(
                f"line {self.number} should hold {what}, {count} in all, but has {len(fields)} "
                "entries. Numbers are separated by commas and have a decimal point."
            )
        if weights:
            self._sample += fields[0], fields[-1], max(fields, key=len)
        try:
            return list(map(float, fields))
        except ValueError as error:
            raise InputError(
                f"line {self.number} should hold {what}, but {str(error)[:80]}. "
                "Numbers are separated by commas, and comments start with //."
            ) from error

    def counts(self, what: str, at_least: int) -> list[int]:
        numbers = self.numbers(what)[:at_least]
        if len(numbers) < at_least or not all(x.is_integer() and x > 0 for x in numbers):
            raise InputError(
                f"line {self.number} should hold {what}: {at_least} positive integers."
            )
        return [int(number) for number in numbers]

    def finish(self) -> tuple[Precision, Precision]:
        """The precision of the weights, and that of the header, whose numbers have any size."""
        if next(self._lines, None):
            raise InputError(f"line {self.number} follows the last layer that the header lists.")
        numbers = [x.as_tuple() for x in map(Decimal, self._sample) if x.is_finite() and x]
        lengths, places = [len(x.digits) for x in numbers], [-int(x.exponent) for x in numbers]
        longest, most = max(lengths, default=0), max(places, default=0)
        digits = Precision.of_digits(longest)
        is_fixed = most >= FEWEST_DECIMALS and places.count(most) >= max(
            _MOST * len(places), lengths.count(longest)
        )
        # With so many places, float64 is the coarser of the two.
        return Precision.of_decimals(most) if is_fixed and longest < 16 else digits, digits


def read_nnet(path: Path, raw: bool) -> Network:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = _NumberLines(file)
        depth, n_inputs, n_outputs = lines.counts("the numbers of layers, inputs and outputs", 3)
        sizes = lines.counts("the layer sizes", depth + 1)
        if (sizes[0], sizes[-1]) != (n_inputs, n_outputs):
            raise InputError(f"the sizes on line {lines.number} contradict the line before.")
        check_size([sum(a * b for a, b in pairwise(sizes))], MAX_WEIGHTS, "the network's weights")
        lines.numbers("an unused flag")
        header = [
            np.array(lines.numbers(f"the {x}")) for x in ("minima", "maxima", "means", "ranges")
        ]
        layers = []
        for index, (size, width) in enumerate(pairwise(sizes), 1):
            matrix = [
                np.array(lines.numbers(f"weights of layer {index}", size, weights=True))
                for _ in range(width)
            ]
            bias = [lines.numbers(f"a bias of layer {index}", 1) for _ in range(width)]
            layers.append((np.array(matrix), np.ravel(bias)))
        precision, digits = lines.finish()

    has_header = any(line.tolist() != [0] for line in header)
    plain = raw or not has_header
    tracer = Tracer([[n_inputs]])
    x = tracer.inputs[0] if plain else _enter(tracer, digits, *header)
    for index, (weights, offsets) in enumerate(layers, 1):
        sums = x.linear(Stored(weights, precision), f"fc{index}") + Stored(offsets, precision)
        x = tracer.activate(sums, "relu" if index < depth else "identity")
    if not plain:
        x = x * Stored(header[3][-1:], digits) + Stored(header[2][-1:], digits)
    network = with_stamp(tracer.finish([x]), lines.stamp)
    if not (raw and has_header):
        return network
    left_out = ("the header's clipping and normalisation",)
    return replace(network, scope=(Scope(str(path), "the layers", left_out),))


def _enter(
    tracer: Tracer, digits: Precision, low: Floats, high: Floats, means: Floats, ranges: Floats
) -> Signal:
    """Clip and normalise. Spare entries are skipped; the last mean and range are the output's."""
    n, x = tracer.n_inputs, tracer.inputs[0]
    problem = None
    if min(len(low), len(high), len(means) - 1, len(ranges) - 1) < n:
        problem = f"needs {n} minima and maxima, and {n + 1} means and ranges"
    elif len(low) != len(high):
        problem = f"has {len(low)} minima but {len(high)} maxima"
    elif len(means) != len(ranges):
        problem = f"has {len(means)} means but {len(ranges)} ranges"
    elif not (low[:n] <= high[:n]).all() or not ranges[:n].all():
        problem = "has a range of zero, or a minimum above its maximum"
    if problem:
        raise InputError(f"its header {problem}. Pass --raw to read the layers without it.")
    # As x + relu(low - x) - relu(x - high), clipping adds no rounding inside the bounds.
    bounds, signs = np.concatenate([low[:n], high[:n]]), np.repeat([-1.0, 1.0], n)
    real = signs * bounds < _UNBOUNDED
    if real.any():
        twice = rearrange(concatenate([x, x], 0), lambda array: array[real])
        excess = tracer.activate(
            (twice - Stored(bounds[real], digits)) * signs[real], "relu", CLIP_LAYER
        )
        sides = concatenate([excess, np.zeros(1)], 0)
        where = np.where(real, np.cumsum(real) - 1, -1)
        x = x + rearrange(sides, lambda a: a[where[:n]]) - rearrange(sides, lambda a: a[where[n:]])
    return (x - Stored(means[:n], digits)) / Stored(ranges[:n], digits)


def write_nnet(network: Network, path: Path, dtype: str | None) -> None:
    low, high, chain = _split_header(network)
    relu = get_activation("relu")
    if not (
        chain.is_chain
        and chain.head is None
        and chain.output.activation.is_identity
        and all(layer.activation == relu for layer in chain.hidden)
        and all((chain.n_inputs, *chain.widths, chain.n_outputs))
    ):
        raise InputError(
            f"A .nnet file holds only a chain of ReLU layers with an affine output, and this "
            f"network is {network}. Write .onnx, .safetensors or .npz instead."
        )
    sizes = [chain.n_inputs, *chain.widths, chain.n_outputs]

    with path.open("w", encoding="ascii") as file:

        def write(numbers: Iterable[float], style: str = "%r,") -> None:
            row = tuple(numbers)
            file.write(style * len(row) % row + "\n")

        file.write(f"{_STAMP}{stamp(network.precision)}\n")
        write([len(chain.layers), sizes[0], sizes[-1], max(sizes)], "%d,")
        write(sizes, "%d,")
        write([0])
        for line in (low, high, np.zeros(sizes[0] + 1), np.ones(sizes[0] + 1)):
            write(line.tolist())
        for index, layer in enumerate(chain.layers):
            for row in (*layer.weights[index - 1], *layer.bias[:, None]):
                write(row.tolist(), "%.16e,")


def _split_header(network: Network) -> tuple[Floats, Floats, Network]:
    """The bounds and the network behind them, if the first layer does nothing but clip."""
    bounds = np.outer([-1, 1], np.full(network.n_inputs, np.finfo(np.float64).max))
    unclipped = bounds[0].copy(), bounds[1].copy(), network
    if [list(layer.weights) for layer in network.layers[:2]] != [[INPUT], [INPUT, 0]]:
        return unclipped
    clip, first, *rest = network.layers
    picks = clip.weights[INPUT]
    neurons, inputs = np.nonzero(picks)
    signs = picks[neurons, inputs]
    if not (
        clip.activation == get_activation("relu")
        and neurons.tolist() == list(range(clip.width))
        and (np.abs(signs) == 1).all()
        and len(set(zip(inputs, signs, strict=True))) == clip.width
        and np.array_equal(first.weights[0], -signs * first.weights[INPUT][:, inputs])
        and all(min(layer.weights, default=1) >= 1 for layer in rest)
    ):
        return unclipped
    bounds[(signs > 0).astype(int), inputs] = -signs * clip.bias
    if (bounds[0] > bounds[1]).any():
        return unclipped
    layers = [Layer(first.name, {INPUT: first.weights[INPUT]}, first.bias, first.activation)]
    for layer in rest:
        blocks = {source - 1: block for source, block in layer.weights.items()}
        layers.append(Layer(layer.name, blocks, layer.bias, layer.activation))
    return bounds[0], bounds[1], replace(network, layers=tuple(layers))
