"""Rules for convolution, pooling, resizing, norms and fused attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from netident.formats.aten.call import AtenCall, rule
from netident.formats.aten.pointwise import zero_where_unattended
from netident.model import Value, layers

Sizes = Sequence[int]

_RANKS = (1, 2, 3)


def _each(setting: Any, rank: int) -> list[int]:
    return np.broadcast_to(setting, rank).tolist()


def _both_sides(padding: Any, rank: int) -> list[tuple[int, int]]:
    return [(width, width) for width in _each(padding, rank)]


def _rank(call: AtenCall) -> int:
    return next(rank for rank in _RANKS if f"{rank}d" in call.name)


@rule("convolution", "_convolution")
def _convolution(
    call: AtenCall, x: Value, kernel: Value, bias: Value | None, *settings: Any
) -> Value:
    strides, padding, dilations, is_transposed, extra, groups = settings[:6]
    pads, steps = _both_sides(padding, x.ndim - 2), {"strides": strides, "dilations": dilations}
    if not is_transposed:
        return layers.conv(call.b, x, kernel, bias, pads=pads, **steps)
    pads = [(n, n - more) for (n, _), more in zip(pads, _each(extra, len(pads)), strict=True)]
    return layers.conv_transpose(call.b, x, kernel, bias, pads=pads, groups=groups, **steps)


@rule("max_pool2d_with_indices", "max_pool3d_with_indices", "max_pool2d")
def _max_pool(
    call: AtenCall,
    x: Value,
    size: Sizes,
    strides: Sizes = (),
    padding: Any = 0,
    dilations: Sizes = (),
    ceil: bool = False,
) -> Value:
    window = layers.window(_each(size, _rank(call)), strides or size, dilations)
    return layers.max_pool(call.b, x, window, _both_sides(padding, _rank(call)), ceil=ceil)


@rule("avg_pool2d", "avg_pool3d")
def _average_pool(
    call: AtenCall,
    x: Value,
    size: Sizes,
    strides: Sizes = (),
    padding: Any = 0,
    ceil: bool = False,
    count_pads: bool = True,
    divisor: int | None = None,
) -> Value:
    window = layers.window(_each(size, _rank(call)), strides or size, None)
    pads = _both_sides(padding, _rank(call))
    return layers.average_pool(
        call.b, x, window, pads, ceil=ceil, count_pads=count_pads, divisor=divisor
    )


@rule(*(f"{x}_pool{rank}d" for x in ("_adaptive_avg", "adaptive_max") for rank in _RANKS))
def _adaptive_pool(call: AtenCall, x: Value, _size: Sizes) -> Value:
    return layers.adaptive_pool(call.b, x, call.shape[-_rank(call) :], largest="max" in call.name)


@rule(
    *(f"{x}{rank}d" for x in ("upsample_nearest", "_upsample_nearest_exact") for rank in _RANKS),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
def _resize(call: AtenCall, x: Value, sizes: Sizes, *settings: Any) -> Value:
    """Each axis is resized by a matrix, which the operator shows when it resizes the identity."""
    if x.kind != "float":
        raise NotImplementedError
    rank, is_nearest = len(sizes), "nearest" in call.name
    corners, scales = ((), settings) if is_nearest else (settings[:1], settings[1:])
    for axis, new in enumerate(sizes):
        old, own = x.shape[2 + axis], [k == axis for k in range(rank)]
        # Which entry is nearest is decided in the tensor's own arithmetic.
        identity = torch.eye(old, dtype=call.results[0].dtype if is_nearest else torch.float64)
        # Along the other axes, two equal entries: some kernels take a shortcut for one.
        identity = identity.reshape(1, old, *(old if is_own else 1 for is_own in own))
        resized = call.operator(
            identity.expand(1, old, *(old if is_own else 2 for is_own in own)).contiguous(),
            [new if is_own else 2 for is_own in own],
            *corners,
            *(scale if is_own else None for scale, is_own in zip(scales, own, strict=False)),
        )
        matrix = resized[0, :, *(slice(None) if is_own else 0 for is_own in own)].double().numpy()
        x = layers.along_axis(call.b, x, 2 + axis, matrix.T)
    return x


@rule("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
def _batch_norm(call: AtenCall, x: Value, scale: Any, shift: Any, *settings: Any) -> Value:
    b, (mean, variance, from_batch, _, epsilon) = call.b, settings
    if not from_batch:
        return layers.batch_norm(b, x, scale, shift, mean, variance, epsilon)
    plain = layers.standardise(b, x, [0, *range(2, x.ndim)], epsilon)[0]
    return layers.affine(plain, layers.per_channel(b, scale, x), layers.per_channel(b, shift, x))


@rule("_native_batch_norm_legit_no_training")
def _stored_batch_norm(call: AtenCall, *arguments: Any) -> Value:
    return _batch_norm(call, *arguments[:5], False, *arguments[5:])


@rule("native_layer_norm")
def _layer_norm(
    call: AtenCall, x: Value, shape: Sizes, scale: Any, shift: Any, epsilon: float
) -> list[Value]:
    plain, *statistics = layers.standardise(call.b, x, range(-len(shape), 0), epsilon)
    return [layers.affine(plain, scale, shift), *statistics]


@rule("_fused_rms_norm")
def _rms_norm(call: AtenCall, x: Value, shape: Sizes, scale: Any, epsilon: float | None) -> Value:
    if epsilon is None:
        epsilon = torch.finfo(torch.promote_types(call.results[0].dtype, torch.float32)).eps
    plain = layers.standardise(call.b, x, range(-len(shape), 0), epsilon, centre=False)[0]
    return layers.affine(plain, scale, None)


@rule("native_group_norm")
def _group_norm(call: AtenCall, x: Value, scale: Any, shift: Any, *sizes: Any) -> Value:
    b, (*_, groups, epsilon) = call.b, sizes
    plain = layers.group_norm(b, x, groups, epsilon)
    return layers.affine(plain, layers.per_channel(b, scale, x), layers.per_channel(b, shift, x))


@rule("_weight_norm_interface")
def _weight_norm(call: AtenCall, direction: Value, gain: Value, axis: int = 0) -> Value:
    others = [k for k in range(direction.ndim) if k != axis]
    return direction * (gain * call.b.power(call.b.sum(direction * direction, others, True), -0.5))


@rule(
    *(f"_scaled_dot_product_{x}_attention" for x in ("flash", "efficient", "cudnn")),
    "_scaled_dot_product_flash_attention_for_cpu",
)
def _attention(call: AtenCall, *arguments: Any, **keywords: Any) -> Value:
    names = [x.name for x in call.operator._schema.arguments]
    given = dict(zip(names, arguments, strict=False)) | keywords
    real = dict(zip(names, call.arguments, strict=False)) | call.keywords
    mask = "attn_mask" if "attn_mask" in names else "attn_bias"
    causal, scale = 0 if given.get("is_causal") else None, given.get("scale")
    query, key, value = arguments[:3]
    mixed = layers.attention(call.b, query, key, value, given.get(mask), scale=scale, causal=causal)
    if given.get(mask) is None:
        return mixed
    return zero_where_unattended(call, mixed, real[mask].isneginf().all(-1, True))
