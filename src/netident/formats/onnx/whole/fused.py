"""The operators that onnxruntime puts into the graphs that it optimises."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise

import numpy as np
from onnx import helper

from netident.formats.onnx.compounds import MICROSOFT, activation_settings
from netident.formats.onnx.nodes import OnnxNode
from netident.formats.onnx.whole import runtime
from netident.formats.onnx.whole.call import RULES, Call, rule
from netident.formats.onnx.whole.layers import from_heads, into_heads, normalised, rotated
from netident.formats.onnx.whole.windows import POOLS, convolved, pooled
from netident.model import Builder, Op, Value, elementwise, layers

_BLOCKED = f"{MICROSOFT}nchwc."
_TO_LENGTHS = {"Cast": 0, "ReduceSum": 0, f"{MICROSOFT}EmbedLayerNormalization": 7}
_TO_LENGTHS[f"{MICROSOFT}QEmbedLayerNormalization"] = 7
_MASKS = {
    f"{MICROSOFT}Attention": 3,
    f"{MICROSOFT}MultiHeadAttention": 4,
    f"{MICROSOFT}QAttention": 5,
}


def _activated(call: Call, x: Value) -> Value:
    if not (name := call.get("activation")):
        return x
    call.require(name in RULES)
    settings = activation_settings(call.attributes)
    return RULES[name](replace(call, operator=name, inputs=[x], attributes=settings))


@rule(f"{MICROSOFT}SkipLayerNormalization", f"{MICROSOFT}SkipSimplifiedLayerNormalization")
def _skip_norm(call: Call) -> tuple[Value, ...]:
    centre = "Simplified" not in call.operator
    total = layers.affine(call[0] + call[1], None, call.optional(4 if centre else 3))
    y, mean, reciprocal = normalised(call, total, centre=centre, default=1e-12)
    return layers.affine(y, call[2], call.optional(3) if centre else None), mean, reciprocal, total


@rule(f"{MICROSOFT}EmbedLayerNormalization")
def _embed_norm(call: Call) -> tuple[Value, ...]:
    b, ids, mask, positions = call.b, call[0], call.optional(7), call.optional(8)
    total = b.take(call[2], ids)
    total = total + b.take(call[3], np.arange(ids.shape[1]) if positions is None else positions)
    if call.optional(1) is not None:
        total = total + b.take(call[4], call[1])
    y = layers.affine(normalised(call, total, centre=True, default=1e-12)[0], call[5], call[6])
    lengths = b.value(np.zeros(ids.shape[:1], int)) if mask is None else b.sum(mask, 1)
    return y, lengths, total


def _summed(lengths: Value) -> Value | None:
    while lengths.node.op is Op.RESHAPE:
        lengths = lengths.operands[0]
    return (
        lengths.operands[0] if lengths.node.op is Op.SUM and lengths.node.detail == (1,) else None
    )


def right_padded(nodes: Sequence[OnnxNode]) -> set[str]:
    """The tensors whose sums onnxruntime's attention takes for the lengths of padded rows."""
    producers, found = {name: node for node in nodes for name in node.outputs}, set()
    for node in nodes:
        place = _MASKS.get(node.operator)
        name, is_summed = "" if place is None else "".join(node.inputs[place : place + 1]), False
        while (source := producers.get(name)) and source.operator in _TO_LENGTHS and name:
            is_summed |= source.operator != "Cast"
            name = "".join(source.inputs[_TO_LENGTHS[source.operator] :][:1])
        found |= {name} if is_summed else set()
    return found


def _attend(call: Call, parts: list[Value], mask: Value | None, bias: Value | None) -> Value:
    b = call.b
    query, key, value = (into_heads(b, x, call.get("num_heads")) for x in parts)
    batch, length = key.shape[0], key.shape[2]
    if mask is not None:
        if (source := _summed(mask)) is not None and source.shape == (batch, length):
            mask = source  # The same, for padding on the right, which the port then promises.
        elif mask.shape == (batch,):  # The number of positions that are kept.
            mask = elementwise.greater(b, b.reshape(mask, (batch, 1)), np.arange(length))
        call.require(mask.ndim in (2, 3) and mask.shape[-1] == length)
        dropped = 1 - elementwise.greater(b, b.reshape(mask, (batch, 1, -1, length)), 0)
        bias = layers.affine(dropped, call.get("mask_filter_value", -10000.0), bias)
    causal = length - query.shape[2] if call.get("unidirectional") else None
    scale = call.get("scale") or None
    return from_heads(b, layers.attention(b, query, key, value, bias, scale=scale, causal=causal))


@rule(f"{MICROSOFT}Attention")
def _attention(call: Call) -> Value:
    call.only([0, 1, 2, 3, 5])
    call.require(not call.get("do_rotary"))
    joined = layers.affine(call[0] @ call[1], None, call.optional(2))
    sizes = call.get("qkv_hidden_sizes") or [joined.shape[-1] // 3] * 3
    parts = [call.b.slice(joined, -1, *ends) for ends in pairwise([0, *accumulate(sizes)])]
    return _attend(call, parts, call.optional(3), call.optional(5))


@rule(f"{MICROSOFT}MultiHeadAttention")
def _multi_head_attention(call: Call) -> Value:
    call.only(range(6))
    call.require(all((x := call.optional(k)) is not None and x.ndim == 3 for k in range(3)))
    parts = [call[k] for k in range(3)]
    if (bias := call.optional(3)) is not None:
        ends = pairwise([0, *accumulate(x.shape[-1] for x in parts)])
        parts = [x + call.b.slice(bias, 0, *pair) for x, pair in zip(parts, ends, strict=True)]
    return _attend(call, parts, call.optional(4), call.optional(5))


@rule(f"{MICROSOFT}RotaryEmbedding")
def _rotary(call: Call) -> Value:
    call.require(call.get("scale", 1.0) == 1 and not call.get("is_packed_batching"))
    positions = call[1]
    if positions.ndim < 2:  # The first position.
        positions = call.b.reshape(positions, (1, 1)) + np.arange(call[0].shape[-2])
    return rotated(call, call.b.take(call[2], positions), call.b.take(call[3], positions))


@cache
def _block_size() -> int:
    """Channels in a block. The file does not say: it fits the processor that it was made on."""
    node = helper.make_node("ReorderInput", ["x"], ["y"], domain=_BLOCKED[:-1])
    feeds = {"x": np.zeros((1, 4, 1, 1), np.float32)}
    return int(runtime.of_node(node, feeds, {"": 13, _BLOCKED[:-1]: 1})(feeds)["y"].shape[1])


def _unblocked(b: Builder, x: Value) -> Value:
    """A tensor keeps the shape (n, channels, ...), but is laid out (n, blocks, ..., block)."""
    blocks = b.reshape(x, (x.shape[0], -1, *x.shape[2:], _block_size()))
    return b.reshape(b.moveaxis(blocks, -1, 2), x.shape)


def _blocked(b: Builder, x: Value) -> Value:
    blocks = b.reshape(x, (x.shape[0], -1, _block_size(), *x.shape[2:]))
    return b.reshape(b.moveaxis(blocks, 2, -1), x.shape)


@rule(f"{_BLOCKED}ReorderInput")
def _reorder_input(call: Call) -> Value:
    x = call.b.moveaxis(call[0], -1, 1) if call.get("channels_last") else call[0]
    room = [(0, -x.shape[1] % _block_size()), *[(0, 0)] * (x.ndim - 2)]
    return _blocked(call.b, call.b.pad(x, room))


@rule(f"{_BLOCKED}ReorderOutput")
def _reorder_output(call: Call) -> Value:
    x = call.b.slice(_unblocked(call.b, call[0]), 1, 0, call.get("channels"))
    return call.b.moveaxis(x, 1, -1) if call.get("channels_last") else x


@rule(f"{_BLOCKED}Conv")
def _blocked_conv(call: Call) -> Value:
    b, x, size = call.b, call[0], _block_size()
    filters, channels, *taps = shape = call[1].shape
    if channels < size:
        kernel = b.moveaxis(b.reshape(call[1], (filters // size, channels, *taps, size)), -1, 1)
    else:
        blocks = b.reshape(call[1], (filters // size, channels // size, *taps, size, size))
        kernel = b.transpose(blocks, (0, 5, 1, 4, 2, 3))
    y = convolved(call, x if x.shape[1] < size else _unblocked(b, x), b.reshape(kernel, shape))
    y = y if call.optional(3) is None else y + _unblocked(b, call[3])
    return _blocked(b, _activated(call, y))


@rule(*(_BLOCKED + name for name in POOLS))
def _blocked_pool(call: Call) -> Value:
    x = _unblocked(call.b, call[0])
    return _blocked(call.b, pooled(call, x, call.operator.removeprefix(_BLOCKED)))
