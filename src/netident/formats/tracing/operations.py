"""Operations that several frameworks share, written once on signals."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from netident.formats.limits import MAX_ENTRIES, check_size
from netident.formats.tracing.affine import Stored
from netident.formats.tracing.signal import (
    NO_SAMPLE,
    MixedSamplesError,
    NotAffineError,
    Signal,
    Traced,
    as_floats,
    concatenate,
    rearrange,
)
from netident.formats.tracing.tracer import Tracer

_DISTANT = 1e3
"""Adding a bound larger than this, and taking it away again, would cost ordinary values digits."""
SOFTPLUS_THRESHOLD = 20
"""From here on PyTorch computes softplus as the identity, which is off by at most 2.1e-9."""
SELU_ALPHA, SELU_GAIN = 1.6732632423543772, 1.0507009873554805


def runs_over_samples(value: Traced, axis: int) -> bool:
    """Whether entries of different samples lie along this axis."""
    if not isinstance(value, Signal) or not value.size:
        return False
    last = value.samples.max(axis, keepdims=True)
    return bool(((value.samples != last) & (value.samples != NO_SAMPLE)).any())


def reshape(value: Traced, shape: Sequence[int]) -> Traced:
    return rearrange(value, lambda array: array.reshape(shape))


def move_axis(value: Traced, source: Any, destination: Any) -> Traced:
    return rearrange(value, lambda array: np.moveaxis(array, source, destination))


def split(value: Traced, cuts: Sequence[int], axis: int) -> list[Traced]:
    parts = np.split(np.arange(value.shape[axis]), cuts)
    return [rearrange(value, partial(np.take, indices=part, axis=axis)) for part in parts]


def matmul(a: Traced, b: Traced, name: str) -> Traced:
    """`a @ b`, with the weights on either side."""
    if isinstance(a, Signal) and isinstance(b, Signal):
        raise NotAffineError("it multiplies two computed values.")
    if isinstance(a, Signal):
        assert not isinstance(b, Signal)
        if b.ndim == 1:
            return rearrange(a.linear(b[None], name), lambda array: array[..., 0])
        if math.prod(b.shape[:-2]) != 1:
            raise NotAffineError("it multiplies by a stack of matrices.")
        result = a.linear(b.reshape(b.shape[-2:]).T, name)
        return reshape(result, (1,) * (b.ndim - max(a.ndim, 2)) + result.shape)
    if not isinstance(b, Signal):
        check_size((*a.shape[:-1], *b.shape[:-2], *b.shape[-1:]), MAX_ENTRIES, "its result")
        return np.asarray(a @ b)
    weights = a if a.ndim == 1 else np.swapaxes(a, -1, -2)
    if b.ndim == 1:
        return matmul(b, weights, name)
    product = matmul(move_axis(b, -1, -2), weights, name)
    return product if a.ndim == 1 else move_axis(product, -1, -2)


def total(value: Traced, axes: Sequence[int], *, keep: bool, mean: bool) -> Traced:
    """The sum or the mean over some axes."""
    moved = move_axis(value, axes, range(-len(axes), 0))
    outer = moved.shape[: value.ndim - len(axes)]
    count = math.prod(moved.shape[len(outer) :])
    weights = np.full(count, 1 / count if mean else 1.0)
    result = matmul(reshape(moved, (*outer, count)), weights, "")
    return rearrange(result, lambda array: np.expand_dims(array, tuple(axes))) if keep else result


def normalise(
    x: Traced,
    mean: ArrayLike,
    variance: ArrayLike,
    epsilon: float,
    gain: ArrayLike,
    bias: ArrayLike,
) -> Signal:
    """Batch normalisation at inference. The statistics must broadcast against `x`."""
    stored = Stored.of(variance)
    deviation = Stored(np.sqrt(stored.numbers + epsilon), stored.precision)
    return (Signal.of(x) - Stored.of(mean)) / deviation * Stored.of(gain) + Stored.of(bias)


def per_channel(values: Any, ndim: int) -> NDArray[Any]:
    """Shape numbers so that they run along axis 1 of a tensor, and on from there."""
    return np.reshape(values, np.shape(values) + (1,) * (ndim - 1 - np.ndim(values)))


def pad(value: Traced, widths: Sequence[tuple[int, int]], fill: float = 0.0) -> Traced:
    sizes = [size + sum(pair) for size, pair in zip(value.shape, widths, strict=False)]
    if sizes != list(value.shape[: len(sizes)]):
        check_size((*sizes, *value.shape[len(sizes) :]), MAX_ENTRIES, "its result")
    for axis, pair in enumerate(widths):
        if any(pair):
            shapes = [(*value.shape[:axis], n, *value.shape[axis + 1 :]) for n in pair]
            before, after = (np.broadcast_to(fill, shape) for shape in shapes)
            value = concatenate([before, value, after], axis)
    return value


def same_padding(
    sizes: Sequence[int], kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> list[tuple[int, int]]:
    """Padding that leaves `ceil(size / stride)` positions, with any odd one at the end."""
    totals = [
        max(0, (-(-size // stride) - 1) * stride + (taps - 1) * dilation + 1 - size)
        for size, taps, stride, dilation in zip(sizes, kernel, strides, dilations, strict=True)
    ]
    return [(amount // 2, amount - amount // 2) for amount in totals]


def _check_within_samples(
    x: Traced, taps: Sequence[int], strides: Sequence[int], padding: Sequence[tuple[int, int]]
) -> None:
    """On a short axis a window may meet one sample and padding, and so seem to keep them apart."""
    for axis, settings in enumerate(zip(taps, strides, map(tuple, padding), strict=True), 2):
        if settings != (1, 1, (0, 0)) and runs_over_samples(x, axis):
            raise MixedSamplesError


def _windows(
    x: Traced, taps: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> Traced:
    """From (batch, channels, *space) to (batch, channels, *positions, *taps)."""
    if not len(taps) == len(strides) == x.ndim - 2 or min(*taps, *strides, *dilations) < 1:
        raise ValueError(f"a window of {list(taps)} in steps of {list(strides)} misfits {x.shape}")
    spans = [(count - 1) * gap + 1 for count, gap in zip(taps, dilations, strict=True)]
    steps = tuple(slice(None, None, step) for step in (1, 1, *strides, *dilations))

    def view(array: NDArray[Any]) -> NDArray[Any]:
        windows = sliding_window_view(array, spans, tuple(range(2, x.ndim)))[steps]
        check_size(windows.shape, MAX_ENTRIES, "unrolled into a dense layer, it")
        return windows

    return rearrange(x, view)


def convolve(
    x: Traced,
    kernel: NDArray[Any],
    name: str,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: Sequence[tuple[int, int]],
    groups: int = 1,
) -> Traced:
    """Convolve (batch, channels, *space) with (filters, channels / groups, *taps)."""
    if x.ndim != kernel.ndim or x.shape[1] != kernel.shape[1] * groups:
        raise ValueError(f"a kernel of shape {kernel.shape} does not fit values of {x.shape}")
    _check_within_samples(x, kernel.shape[2:], strides, padding)
    rank = kernel.ndim - 2
    windows = _windows(pad(x, [(0, 0), (0, 0), *padding]), kernel.shape[2:], strides, dilations)
    windows = move_axis(windows, 1, rank + 1)
    unrolled = reshape(windows, (*windows.shape[: rank + 1], -1))
    filters = kernel.reshape(groups, len(kernel) // groups, -1)
    inputs = split(unrolled, range(filters.shape[2], unrolled.shape[-1], filters.shape[2]), -1)
    parts = [matmul(part, group.T, name) for part, group in zip(inputs, filters, strict=True)]
    return move_axis(concatenate(parts, -1), -1, 1)


def average_pool(
    x: Traced,
    taps: Sequence[int],
    *,
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilations: Sequence[int] | None = None,
    count_padding: bool = False,
    ceil: bool = False,
) -> Traced:
    """The mean of each window of (batch, channels, *space). For global pooling, use `total`.

    Args:
        count_padding: Whether the zeros of `padding` count towards the divisor.
        ceil: Whether to keep a last window that overhangs the padding, if it starts before the
            end of the values. The overhang never counts.
    """
    _check_within_samples(x, taps, strides, padding)
    dilations = dilations or [1] * len(taps)
    overhangs = [(0, 0), (0, 0)]
    for size, count, stride, gap, (before, after) in zip(
        x.shape[2:], taps, strides, dilations, padding, strict=True
    ):
        room = before + size + after - ((count - 1) * gap + 1)
        overhang = -room % stride
        overhangs.append((0, overhang if ceil and room + overhang < before + size else 0))

    def sums(value: Traced, fill: float) -> Traced:
        padded = pad(pad(value, [(0, 0), (0, 0), *padding], fill), overhangs)
        windows = _windows(padded, taps, strides, dilations)
        return total(windows, range(x.ndim, windows.ndim), keep=False, mean=False)

    counts = sums(np.ones((1, 1, *x.shape[2:])), float(count_padding))
    assert not isinstance(counts, Signal)
    if not counts.all():
        raise ValueError("one of its windows holds nothing but padding")
    return sums(x, 0.0) / counts


def maximum(tracer: Tracer, a: Traced, b: Traced, name: str) -> Traced:
    if not isinstance(a, Signal):
        a, b = b, a
    if not isinstance(b, Signal) and (as_floats(b) < -_DISTANT).any():
        bounded = as_floats(b) != -np.inf
        if not bounded.any():
            return a + np.zeros(b.shape)
        return a + tracer.activate(np.where(bounded, as_floats(b), 0) - a * bounded, "relu", name)
    return tracer.activate(a - b, "relu", name) + b


def clip(tracer: Tracer, x: Traced, low: ArrayLike, high: ArrayLike, name: str) -> Traced:
    low, high = as_floats(low), as_floats(high)
    if low.size == high.size == 1 and -np.inf < low.item() < high.item() < np.inf:
        if low == -high:
            return tracer.activate(x, f"clipped_identity({high.item()!r})", name)
        if low.item() >= -_DISTANT:
            return tracer.activate(x - low, f"clipped_relu({(high - low).item()!r})", name) + low
    return -maximum(tracer, -maximum(tracer, x, low, name), -high, name)


def parametric_relu(tracer: Tracer, x: Traced, slopes: ArrayLike, name: str) -> Traced:
    slopes = as_floats(slopes)
    if (slopes == slopes.flat[0]).all():
        return tracer.activate(x, f"leaky_relu({slopes.item(0)!r})", name)
    sides = tracer.activate(concatenate([x, -x], -1), "relu", name)
    above, below = split(sides, x.shape[-1:], -1)
    return above - below * slopes


def stretched(tracer: Tracer, x: Traced, activation: str, gain: float, name: str) -> Traced:
    """`activation(gain * x) / gain`."""
    return tracer.activate(x * gain, activation, name) / gain


def celu(tracer: Tracer, x: Traced, alpha: float, name: str) -> Traced:
    if not alpha > 0:  # Stretching an ELU by a negative number would swap its two sides.
        raise NotAffineError(f"a CELU is only known for a positive alpha, not {alpha:g}.")
    return stretched(tracer, x, "elu", 1 / alpha, name)


def selu(tracer: Tracer, x: Traced, name: str) -> Traced:
    return tracer.activate(x, f"elu({SELU_ALPHA!r})", name) * SELU_GAIN
