"""Collecting the layers of a network while a model runs on signals."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from netident.activations import (
    IDENTITY,
    Activation,
    ActivationLike,
    Grid,
    get_activation,
    quantiser,
)
from netident.errors import InputError
from netident.formats.limits import MAX_ENTRIES, MAX_WEIGHTS, check_size
from netident.formats.tracing.affine import Affine, is_computed
from netident.formats.tracing.signal import (
    NO_SAMPLE,
    MixedSamplesError,
    NotAffineError,
    Signal,
    Traced,
)
from netident.formats.tracing.table import Picks, dense
from netident.network import FLOAT32, FLOAT64, INPUT, Head, Layer, Network, Precision
from netident.network.arithmetic import ReadError, head_floor
from netident.network.rounding import summarise
from netident.network.storage import LARGEST, PRECISIONS

_SOURCES: dict[Head, int] = {"softmax": -2, "log_softmax": -3}
"""What stands for the result of a head, among the sources of a signal."""
_ROUNDED_HEAD = -4
"""Likewise, for a head whose result is quantised."""


class Tracer:
    """Hands out the signals of the inputs, and turns each activation that it meets into a layer.

    Args:
        shapes: Of the input tensors. Their entries make up a row, in order.
        batch_axes: For each tensor, the axes that run over samples.
        dtypes: For each tensor, the name of its type, if the model says how it computes.
    """

    def __init__(
        self,
        shapes: Sequence[Sequence[int]],
        batch_axes: Sequence[Sequence[int]] | None = None,
        dtypes: Sequence[str] = (),
    ) -> None:
        types = [PRECISIONS[name] for name in dtypes]
        self._own_type = min(types, key=lambda each: each.relative, default=FLOAT64)
        self._layers: list[tuple[Affine, ActivationLike]] = []
        self._head: tuple[Affine, Head, str] | None = None
        self._head_grid: Grid | None = None
        self._weights = 0

        tensors = []
        self.n_inputs, counts = 0, set()
        for shape, axes in zip(shapes, batch_axes or [()] * len(shapes), strict=True):
            if min(shape, default=1) < 1:
                raise InputError(f"an input has the empty shape {list(shape)}.")
            check_size(shape, MAX_ENTRIES, "an input")
            batch = [size if axis in axes else 1 for axis, size in enumerate(shape)]
            own = [1 if axis in axes else size for axis, size in enumerate(shape)]
            rows = self.n_inputs + np.arange(math.prod(own)).reshape(own)
            tensors.append(np.broadcast_arrays(rows, np.arange(math.prod(batch)).reshape(batch)))
            self.n_inputs += rows.size
            counts.add(math.prod(batch))
            check_size([self.n_inputs], MAX_ENTRIES, "the input")
        if len(counts) != 1:
            raise ValueError("the inputs do not share one batch size")
        self.n_samples = counts.pop()
        widest = max(types, key=LARGEST.__getitem__, default=None)
        table = Affine.of_source(INPUT, self.n_inputs, widest).read_with(ReadError.of(widest))
        self.inputs = [Signal(table, rows, samples) for rows, samples in tensors]

    def cast(self, signal: Signal, dtype: Any) -> Signal:
        """Convert computed values to a floating type, which may be given by its name.

        In a float32 model, going back to float32 rounds no more than its every step does.
        """
        name = (dtype if isinstance(dtype, str) else str(getattr(dtype, "name", dtype))).split(".")[
            -1
        ]
        if name not in PRECISIONS:
            raise NotAffineError(f"it rounds computed values to {name}.")
        target, table = PRECISIONS[name], signal.table
        is_usual = target == FLOAT32 and _holds(target, self._own_type)
        if not (is_usual or _holds(target, table.dtype or FLOAT64)):
            if self._head is not None and table.whole_source() == _SOURCES[self._head[1]]:
                logits, head, origin = self._head
                logits = logits.rounded_to(target, floor=head_floor(len(logits)))
                self._head = logits, head, origin
            else:
                table = table.rounded_to(target)
        return replace(signal, table=table.cast_to(target))

    def activate(self, value: Traced, activation: ActivationLike, name: str = "") -> Signal:
        """Add a layer. It takes the name of its weights, or `name` if it has none."""
        signal = Signal.of(value)
        if get_activation(activation).is_identity:
            return signal
        table, rows = signal.distinct()
        self._weights += len(table) * table.table.n_columns
        check_size([self._weights], MAX_WEIGHTS, "the network's weights")
        self._layers.append((replace(table, name=table.name or name), activation))
        values = Affine.of_source(len(self._layers) - 1, len(table), table.dtype)
        values = values.read_with(ReadError.of(table.dtype, get_activation(activation)))
        return Signal(values, rows, signal.samples)

    def as_factor_of(self, value: Traced, weights: Traced) -> Traced:
        """By default, onnxruntime runs a product with dequantised weights as MatMulNBits, which
        first rounds the other factor to 8 bits. Values that are on such a grid are left alone.
        """
        if not (isinstance(value, Signal) and is_computed(weights)):
            return value
        sources = list(value.table.table.terms)
        if all(k >= 0 and _has_8_bits(get_activation(self._layers[k][1])) for k in sources):
            return value
        return replace(value, table=value.table.rounded_by_blocks())

    def quantise(self, signal: Signal, grid: Grid, name: str) -> Signal:
        """Round to a grid. That takes a layer, unless the values are a head's or on the grid."""
        table = signal.table
        if self._head is not None and table.whole_source() == _SOURCES[self._head[1]]:
            if self._head_grid not in (None, grid):
                raise NotAffineError("it rounds a softmax in two ways.")
            self._head_grid = grid
            return replace(signal, table=Affine.of_source(_ROUNDED_HEAD, len(table), table.dtype))
        if len(table.table.terms) == 1 and not table.table.offset.any() and table.cast is None:
            ((source, term),) = table.table.terms.items()
            known = get_activation(self._layers[source][1]).grid if source >= 0 else None
            known = self._head_grid if source == _ROUNDED_HEAD else known
            if known == grid and isinstance(term, Picks) and np.isin(term.scale, (0, 1)).all():
                return signal
        return self.activate(signal, quantiser(grid), name)

    def softmax(self, value: Traced, axes: Sequence[int], head: Head, name: str) -> Signal:
        signal = Signal.of(value)
        table, rows = signal.distinct()
        if self._head is not None:
            raise InputError(f"it is a second softmax, after {self._head[2]!r}.")
        if (np.ptp(signal.samples, axis=tuple(axes)) > 0).any():
            raise MixedSamplesError
        count = math.prod(signal.shape[axis] for axis in axes)
        lines = np.moveaxis(rows, axes, range(-len(axes), 0)).reshape(-1, count)
        if count != len(table) or (lines != np.arange(count)).any():
            raise InputError("a softmax can only be read where it runs over all outputs at once.")
        self._head = table, head, name
        return Signal(Affine.of_source(_SOURCES[head], count, table.dtype), rows, signal.samples)

    def log_of_softmax(self, value: Traced) -> Signal:
        """Stands for a new head. The plain softmax can no longer be an output."""
        signal = Signal.of(value)
        is_plain = signal.table.whole_source() == _SOURCES["softmax"] and not self._head_grid
        if self._head is None or not is_plain:
            raise NotAffineError("a logarithm can only be read straight after a softmax.")
        self._head = self._head[0], "log_softmax", self._head[2]
        return replace(signal, table=Affine.of_source(_SOURCES["log_softmax"], len(signal.table)))

    def batch_axes(self, signal: Signal) -> tuple[int, ...]:
        """The axes of an output that run over samples."""
        if self.n_samples == 1:
            return ()
        unknown = signal.samples == NO_SAMPLE
        samples = np.where(unknown, np.nan, signal.samples)
        axes = (a for a in range(signal.ndim) if (np.diff(samples, axis=a) > 0).any())
        return tuple(axes) or (0,)

    def of_one_sample(self, value: Traced) -> Affine:
        """The functions in an output, which must be the same for every sample of the batch."""
        signal = Signal.of(value)
        axes = self.batch_axes(signal)
        shape = list(signal.shape)
        if len(axes) == 1 and not shape[axes[0]] % self.n_samples:
            # A reshape may have merged the batch with the axis after it.
            shape.insert(axes[0] + 1, shape[axes[0]] // self.n_samples)
            shape[axes[0]] = self.n_samples
        if math.prod(shape[axis] for axis in axes) != self.n_samples:
            raise MixedSamplesError
        rows, samples = (
            np.moveaxis(array.reshape(shape), axes, range(len(axes))).reshape(self.n_samples, -1)
            for array in (signal.rows, signal.samples)
        )
        own = (samples == np.arange(self.n_samples)[:, None]) | (samples == NO_SAMPLE)
        if not own.all() or (rows != rows[0]).any():
            raise MixedSamplesError
        return signal.table.take(rows[0])

    def finish(self, outputs: Sequence[Traced]) -> Network:
        output = Affine.stack([self.of_one_sample(value) for value in outputs])
        if not len(output):
            raise InputError("the model's output is empty.")
        head, end = None, output.whole_source()
        if self._head is not None and end in (_SOURCES[self._head[1]], _ROUNDED_HEAD):
            output, head, _ = self._head
        layers = [*self._layers, (output, IDENTITY)]
        # A runtime's errors after the last activation need a layer that holds them.
        has_errors = output.runtime is not None and not output.runtime.by_size.is_zero
        last = None if has_errors else output.whole_source()
        kept = _ancestors(layers, last if last is not None and last >= 0 else len(self._layers))
        if self._head is not None and any(x < INPUT for k in kept for x in _sources(layers[k])):
            raise InputError(
                f"the softmax {self._head[2]!r} is not the last step and the only output. "
                "Read only the part before it: with --until, if the model is a file."
            )

        position = {INPUT: INPUT} | {index: new for new, index in enumerate(kept)}
        tables = [layers[index][0] for index in kept]
        names = unique_names([table.name or f"fc{k + 1}" for k, table in enumerate(tables)])
        built = tuple(
            Layer(
                name,
                {position[source]: dense(term) for source, term in table.table.terms.items()},
                table.table.offset + 0.0,  # Clears the sign of a negated zero.
                layers[index][1],
                table.rounding(position),
                table.arithmetic(position),
            )
            for name, table, index in zip(names, tables, kept, strict=True)
        )
        precision = summarise((x.tensors[k], own) for x in built for k, own in x.rounding.items())
        if not math.isfinite(precision.absolute):
            raise InputError("its weights overflow when they are combined.")
        grid = self._head_grid if end == _ROUNDED_HEAD else None
        return Network(self.n_inputs, built, head=head, head_grid=grid, precision=precision)


def unique_names(names: Sequence[str]) -> list[str]:
    """Add `#2`, `#3` and so on to repeats."""
    counts: dict[str, int] = {}
    for name in names:
        candidate = name
        while candidate in counts:
            counts[name] += 1
            candidate = f"{name}#{counts[name]}"
        counts[candidate] = 1
    return list(counts)


def _has_8_bits(activation: Activation) -> bool:
    grid = activation.grid
    return activation.is_quantiser and (grid is None or grid.high - grid.low < 1 << 8)


def _holds(wide: Precision, narrow: Precision) -> bool:
    """Whether every number of the second type is one of the first."""
    return wide.relative <= narrow.relative and LARGEST[wide] >= LARGEST[narrow]


def _sources(layer: tuple[Affine, ActivationLike]) -> list[int]:
    return list(layer[0].table.terms)


def _ancestors(layers: Sequence[tuple[Affine, ActivationLike]], last: int) -> list[int]:
    needed = {last}
    for index in range(last, -1, -1):
        if index in needed:
            needed.update(source for source in _sources(layers[index]) if source >= 0)
    return sorted(needed)
