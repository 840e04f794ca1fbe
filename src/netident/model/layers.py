"""Norms, attention, convolution, pooling and resizing, in terms of the primitives."""

import math
from collections.abc import Sequence

import numpy as np

from netident.arrays import Floats
from netident.model.builder import Axes, Builder
from netident.model.kernels import Window
from netident.model.recorder import Operand, Value

Pads = Sequence[tuple[int, int]]


def affine(x: Value, scale: "Operand | None", shift: "Operand | None") -> Value:
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


def per_channel(b: Builder, vector: "Operand | None", x: Value) -> Value | None:
    """A vector, shaped to run along axis 1 of `x`."""
    return None if vector is None else b.reshape(vector, (-1, *(1,) * (x.ndim - 2)))


def standardise(
    b: Builder, x: Value, axes: Axes, epsilon: Operand, *, centre: bool = True
) -> tuple[Value, Value, Value]:
    """The core of a layer norm, or of an RMS norm; also the mean and the reciprocal deviation."""
    mean = b.mean(x, axes, keepdims=True)
    centred = x - mean if centre else x
    reciprocal = b.power(b.mean(centred * centred, axes, keepdims=True) + epsilon, -0.5)
    return centred * reciprocal, mean, reciprocal


def group_norm(b: Builder, x: Value, groups: int, epsilon: Operand) -> Value:
    """Without scale and shift. With a group for each channel, this is an instance norm."""
    grouped = b.reshape(x, (x.shape[0], groups, -1))
    return b.reshape(standardise(b, grouped, -1, epsilon)[0], x.shape)


def batch_norm(
    b: Builder,
    x: Value,
    scale: "Operand | None",
    shift: "Operand | None",
    mean: Operand,
    variance: Operand,
    epsilon: Operand,
) -> Value:
    """With stored statistics."""
    factor = affine(b.power(b.value(variance) + epsilon, -0.5), scale, None)
    offset = affine(-factor, mean, shift)
    return affine(x, per_channel(b, factor, x), per_channel(b, offset, x))


def attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: "Operand | None" = None,
    *,
    scale: float | None = None,
    causal: int | None = None,
    softcap: float = 0.0,
) -> Value:
    """On (..., heads, length, size). Keys and values may have fewer heads, each serving a group.

    Args:
        mask: Added to the scores, or if of kind "bool", true where attention is allowed.
        causal: If given, query `i` sees the keys up to `i + causal`.
    """
    if query.ndim > 2 and 1 < key.shape[-3] < query.shape[-3]:
        heads = np.arange(query.shape[-3]) // (query.shape[-3] // key.shape[-3])
        key, value = b.take(key, heads, -3), b.take(value, heads, -3)
    factor = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query * factor) @ b.moveaxis(key, -1, -2)
    if softcap:
        scores = b.unit("tanh", scores * (1 / softcap)) * softcap
    if mask is not None:
        mask = b.value(mask)
        scores = b.where(mask, scores, -math.inf) if mask.kind == "bool" else scores + mask
    if causal is not None:
        scores = b.where(np.tri(scores.shape[-2], scores.shape[-1], causal) > 0, scores, -math.inf)
    return b.softmax(scores) @ value


def window(
    size: Sequence[int], strides: Sequence[int] | None, dilations: Sequence[int] | None
) -> Window:
    """A missing setting is one, and a single number goes for every axis."""
    spread = (np.broadcast_to(x or 1, len(size)).tolist() for x in (strides, dilations))
    return Window(tuple(map(int, size)), *map(tuple, spread))


def conv(
    b: Builder,
    x: Value,
    kernel: Value,
    bias: "Operand | None" = None,
    *,
    strides: Sequence[int] | None = None,
    pads: Pads = (),
    dilations: Sequence[int] | None = None,
) -> Value:
    """Channels first. The number of groups follows from the shapes."""
    y = b.correlate(b.pad(x, pads), kernel, window(kernel.shape[2:], strides, dilations))
    return affine(y, None, per_channel(b, bias, y))


def conv_transpose(
    b: Builder,
    x: Value,
    kernel: Value,
    bias: "Operand | None" = None,
    *,
    strides: Sequence[int] | None = None,
    pads: Pads = (),
    dilations: Sequence[int] | None = None,
    groups: int = 1,
) -> Value:
    """The kernel is (channels, filters / groups, ...). Take any output padding off `pads`."""
    size = kernel.shape[2:]
    steps = window(size, strides, dilations)
    for axis, stride in enumerate(steps.strides, start=2):
        before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        spaced = b.pad(b.reshape(x, (*before, n, 1, -1)), [(0, stride - 1), (0, 0)])
        x = b.slice(b.reshape(spaced, (*before, n * stride, *after)), axis, 0, (n - 1) * stride + 1)
        kernel = b.slice(kernel, axis, None, None, -1)
    grouped = b.moveaxis(b.reshape(kernel, (groups, -1, *kernel.shape[1:])), 1, 2)
    kernel = b.reshape(grouped, (-1, grouped.shape[2], *size))
    crops = zip(steps.spans, pads or [(0, 0)] * len(size), strict=True)
    full = [(span - 1 - before, span - 1 - after) for span, (before, after) in crops]
    return conv(b, x, kernel, bias, pads=full, dilations=dilations)


def _overhang(x: Value, steps: Window, pads: Pads, ceil: bool) -> list[tuple[int, int]]:
    """The further padding of a last, partial window. None starts beyond the data."""
    extra = []
    sizes = x.shape[-len(steps.size) :]
    for n, span, stride, (before, after) in zip(
        sizes, steps.spans, steps.strides, pads, strict=True
    ):
        last = -(-(n + before + after - span) // stride) * stride
        is_kept = ceil and last < n + before
        extra.append((0, max(0, last + span - n - before - after) if is_kept else 0))
    return extra


def max_pool(b: Builder, x: Value, steps: Window, pads: Pads = (), *, ceil: bool = False) -> Value:
    pads = pads or [(0, 0)] * len(steps.size)
    padded = b.pad(x, np.add(pads, _overhang(x, steps, pads, ceil)).tolist(), -math.inf)
    return b.max(b.windows(padded, steps), range(-len(steps.size), 0))


def average_pool(
    b: Builder,
    x: Value,
    steps: Window,
    pads: Pads = (),
    *,
    ceil: bool = False,
    count_pads: bool = True,
    divisor: float | None = None,
) -> Value:
    rank = len(steps.size)
    pads = pads or [(0, 0)] * rank
    extra, axes = _overhang(x, steps, pads, ceil), tuple(range(-rank, 0))
    total = b.sum(b.windows(b.pad(x, np.add(pads, extra).tolist()), steps), axes)
    counted = np.pad(np.pad(np.ones(x.shape[-rank:]), pads, constant_values=count_pads), extra)
    return total * (1 / (divisor or steps.view(counted).sum(axis=axes)))


def along_axis(b: Builder, x: Value, axis: int, matrix: Floats) -> Value:
    """Apply a fixed (new size, old size) matrix along one axis."""
    if ((matrix == 0) | (matrix == 1)).all() and (matrix.sum(axis=1) == 1).all():
        return b.take(x, matrix.argmax(axis=1), axis)
    return b.moveaxis(b.moveaxis(x, axis, -1) @ matrix.T, -1, axis)


def adaptive_pool(b: Builder, x: Value, sizes: Sequence[int], *, largest: bool = False) -> Value:
    """Pool the last axes to these sizes, with torch's choice of windows."""
    rank = len(sizes)
    for axis, new in enumerate(sizes, start=x.ndim - rank):
        old = x.shape[axis]
        starts, stops = np.arange(new) * old // new, -(-np.arange(1, new + 1) * old // new)
        inside = (starts[:, None] <= np.arange(old)) & (np.arange(old) < stops[:, None])
        if largest:  # A short window repeats its last entry.
            index = np.minimum(
                starts[:, None] + np.arange((stops - starts).max()), stops[:, None] - 1
            )
            x = b.moveaxis(b.take(x, index, axis), axis + 1, -1)
        else:
            x = along_axis(b, x, axis, inside / inside.sum(axis=1, keepdims=True))
    return b.max(x, range(-rank, 0)) if largest else x


def interpolation_matrix(
    places: Floats,
    size: int,
    mode: str,
    *,
    cubic: float = -0.75,
    stretch: float = 1.0,
    exclude_outside: bool = False,
) -> Floats:
    """For `along_axis`: "linear" or "cubic" interpolation at these places of an axis.

    Args:
        stretch: Widens the filter, for antialiasing.
        exclude_outside: Drop taps beyond the ends, which otherwise repeat the last entry.
    """
    reach = math.ceil((2 if mode == "cubic" else 1) * stretch)
    taps = np.floor(places)[:, None].astype(int) + np.arange(-reach, reach + 2)
    d = np.abs(taps - places[:, None]) / stretch
    shares = np.maximum(0, 1 - d)
    if mode == "cubic":
        near, far = ((cubic + 2) * d - cubic - 3) * d * d + 1, cubic * (((d - 5) * d + 8) * d - 4)
        shares = np.where(d <= 1, near, np.where(d < 2, far, 0))
    if exclude_outside:
        shares = shares * ((taps >= 0) & (taps < size))
    matrix = np.zeros((len(places), size))
    np.add.at(matrix, (np.arange(len(places))[:, None], np.clip(taps, 0, size - 1)), shares)
    return matrix / matrix.sum(axis=1, keepdims=True)
