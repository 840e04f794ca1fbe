"""Convolution, pooling and resizing."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from netident.arrays import Floats
from netident.formats.limits import MAX_MADE, check_size
from netident.formats.onnx.whole.call import RULES, Call, rule
from netident.model import Value, Window, layers


def _window(call: Call, size: Sequence[int]) -> Window:
    return layers.window(size, call.get("strides"), call.get("dilations"))


def _halves(totals: Sequence[int], mode: str) -> list[tuple[int, int]]:
    return [(n // 2, n - n // 2) if mode == "SAME_UPPER" else (n - n // 2, n // 2) for n in totals]


def convolved(call: Call, x: Value, kernel: Value) -> Value:
    if x.shape[1] != kernel.shape[1] * call.get("group", 1):
        raise ValueError(f"a kernel of shape {kernel.shape} does not fit {x.shape}")
    window = _window(call, kernel.shape[2:])
    pads = call.window_padding(x.shape[2:], window.size)
    settings = {"strides": window.strides, "dilations": window.dilations}
    return layers.conv(call.b, x, kernel, call.optional(2), pads=pads, **settings)


def pooled(call: Call, x: Value, operator: str) -> Value:
    call.only([0])
    b, spatial = call.b, range(2, x.ndim)
    if operator.startswith("Global"):
        return (b.max if "Max" in operator else b.mean)(x, spatial, True)
    window, ceil = _window(call, call.get("kernel_shape")), bool(call.get("ceil_mode"))
    pads = call.window_padding(x.shape[2:], window.size)
    if operator == "MaxPool":
        return layers.max_pool(b, x, window, pads, ceil=ceil)
    count_pads = bool(call.get("count_include_pad"))
    return layers.average_pool(b, x, window, pads, ceil=ceil, count_pads=count_pads)


POOLS = "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"
RULES["Conv"] = lambda c: convolved(c, c[0], c[1])
RULES.update(dict.fromkeys(POOLS, lambda c: pooled(c, c[0], c.operator)))


@rule("ConvTranspose")
def _conv_transpose(call: Call) -> Value:
    x, window, mode = call[0], _window(call, call[1].shape[2:]), call.get("auto_pad", "NOTSET")
    sizes, strides = np.array(x.shape[2:]), np.array(window.strides)
    extra = call.get("output_padding", [0] * len(sizes))
    if "output_shape" in call.attributes or mode.startswith("SAME"):
        wanted = call.get("output_shape", sizes * strides)[-len(sizes) :]
        totals = strides * (sizes - 1) + extra + window.spans - wanted
        pads = _halves(np.maximum(totals, 0).tolist(), mode)
        extra = extra - np.minimum(totals, 0)
    else:
        pads = call.window_padding(x.shape[2:], window.size)
    return layers.conv_transpose(
        call.b,
        x,
        call[1],
        call.optional(2),
        strides=window.strides,
        pads=[(before, after - n) for (before, after), n in zip(pads, extra, strict=True)],
        dilations=window.dilations,
        groups=call.get("group", 1),
    )


_NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@rule("Resize", "Upsample")
def _resize(call: Call) -> Value:
    x, is_old = call[0], call.operator == "Upsample" or call.opset < 11
    mode = call.get("mode", "nearest")
    transform = call.get("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    call.require(call.get("keep_aspect_ratio_policy", "stretch") == "stretch")
    axes, sizes = call.get("axes", range(x.ndim)), call.integers(3)
    scales = call.numbers(1 if is_old else 2, "scales")
    for k, axis in enumerate(axes):
        old = x.shape[axis]
        scale = sizes[k] / old if sizes else float(np.asarray(scales)[k])
        new = sizes[k] if sizes else math.floor(np.float32(old * scale))
        if new == old and scale == 1:
            continue
        result = [*x.shape[:axis], new, *x.shape[axis:][1:]]
        for shape in (result, [new, 1 if mode == "nearest" else old]):
            check_size(shape, MAX_MADE, f'the resizing "{call.b.name}"')
        places = _places(call, transform, old, new, scale)
        if mode == "nearest":
            call.require(not is_old or scale >= 1)
            rounding = _NEAREST[
                call.get("nearest_mode", "floor" if is_old else "round_prefer_floor")
            ]
            # Runtimes work in float32, where a place such as 1.5 stays exact.
            index = np.clip(rounding(places.astype(np.float32)), 0, old - 1)
            x = call.b.take(x, index.astype(np.intp), axis)
            continue
        matrix = layers.interpolation_matrix(
            places,
            old,
            mode,
            cubic=call.get("cubic_coeff_a", -0.75),
            stretch=max(1, 1 / scale) if call.get("antialias") else 1,
            exclude_outside=bool(call.get("exclude_outside")),
        )
        x = layers.along_axis(call.b, x, axis, matrix)
    return x


def _places(call: Call, transform: str, old: int, new: int, scale: float) -> Floats:
    """Where each new entry lies on the old axis."""
    steps = np.arange(new, dtype=np.float64)
    if transform == "asymmetric":
        return steps / scale
    if transform == "align_corners":
        return steps * (old - 1) / max(1, new - 1)
    call.require(transform in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"))
    shift = old / 2 * (1 - new / (scale * old)) if transform == "half_pixel_symmetric" else 0
    is_first = transform == "pytorch_half_pixel" and new == 1
    return np.zeros(1) if is_first else shift + (steps + 0.5) / scale - 0.5
