"""Norms, attention, rotary embeddings and recurrent layers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from netident.formats.onnx.whole.call import Call, rule
from netident.model import Builder, Value, elementwise, layers


def normalised(call: Call, x: Value, *, centre: bool, default: float = 1e-5) -> tuple[Value, ...]:
    axes = range(call.get("axis", -1) % x.ndim, x.ndim)
    return layers.standardise(call.b, x, axes, call.get("epsilon", default), centre=centre)


@rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _layer_norm(call: Call) -> tuple[Value, ...]:
    centre = call.operator == "LayerNormalization"
    y, mean, reciprocal = normalised(call, call[0], centre=centre)
    y = layers.affine(y, call[1], call.optional(2))
    return (y, mean, reciprocal) if centre else (y, reciprocal)


@rule("BatchNormalization")
def _batch_norm(call: Call) -> Value:
    call.only(range(5))
    call.require(not call.get("training_mode") and call.get("spatial", 1))
    x, scale, shift, mean, variance = call.tensors
    if wrong := [y.shape for y in (scale, shift, mean, variance) if y.shape != (*x.shape, 1)[1:2]]:
        raise ValueError(f"statistics of shape {list(wrong[0])} do not fit its channels")
    return layers.batch_norm(call.b, x, scale, shift, mean, variance, call.get("epsilon", 1e-5))


@rule("InstanceNormalization", "GroupNormalization")
def _group_norm(call: Call) -> Value:
    b, x = call.b, call[0]
    y = layers.group_norm(b, x, call.get("num_groups", x.shape[1]), call.get("epsilon", 1e-5))
    # In opset 18, there is one scale for each group.
    channels = np.arange(x.shape[1]) * call[1].shape[0] // x.shape[1]
    own = (call[k] if call[k].shape == x.shape[1:2] else b.take(call[k], channels) for k in (1, 2))
    return layers.affine(y, *(layers.per_channel(b, each, x) for each in own))


@rule("LpNormalization")
def _lp_norm(call: Call) -> Value:
    b, x, axis = call.b, call[0], call.get("axis", -1)
    if call.get("p", 2) == 1:
        return x / b.sum(elementwise.absolute(b, x), axis, True)
    return x * b.power(b.sum(x * x, axis, True), -0.5)


@rule("LRN")
def _local_response(call: Call) -> Value:
    b, x, size = call.b, call[0], call.get("size")
    squares = b.pad(b.moveaxis(x * x, 1, -1), [((size - 1) // 2, size // 2)])
    totals = b.moveaxis(b.sum(b.windows(squares, layers.window([size], None, None)), -1), -1, 1)
    scaled = totals * (call.get("alpha", 1e-4) / size) + call.get("bias", 1.0)
    return x * b.power(scaled, -call.get("beta", 0.75))


def into_heads(b: Builder, x: Value, count: int) -> Value:
    """From (batch, length, heads * size) to (batch, heads, length, size)."""
    return x if x.ndim == 4 else b.moveaxis(b.reshape(x, (*x.shape[:2], count, -1)), 2, 1)


def from_heads(b: Builder, x: Value) -> Value:
    return b.reshape(b.moveaxis(x, 1, 2), (x.shape[0], x.shape[2], -1))


_ATTENTION_SETTINGS = {
    *("is_causal", "q_num_heads", "kv_num_heads", "scale", "softcap", "softmax_precision"),
    "qk_matmul_output_mode",
}


@rule("Attention")
def _attention(call: Call) -> tuple[Value, ...]:
    call.only(range(6), outputs=3)
    call.require(call.attributes.keys() <= _ATTENTION_SETTINGS)
    b, mask = call.b, call.optional(3)
    query = into_heads(b, call[0], call.get("q_num_heads"))
    key, value = (into_heads(b, call[k], call.get("kv_num_heads")) for k in (1, 2))
    past = 0 if call.optional(4) is None else call[4].shape[2]
    if call.optional(4) is not None:
        key, value = b.concat([call[4], key], 2), b.concat([call[5], value], 2)
    call.require(mask is None or mask.shape[-1] == key.shape[2])
    causal = past if call.get("is_causal") else None
    settings = {"scale": call.get("scale"), "softcap": call.get("softcap", 0.0)}
    y = layers.attention(b, query, key, value, mask, causal=causal, **settings)
    return y if call[0].ndim == 4 else from_heads(b, y), key, value


def rotated(call: Call, cos: Value, sin: Value) -> Value:
    """The first input, turned by angles of shape (batch, length, pairs)."""
    b, x, size = call.b, call[0], 2 * cos.shape[-1]
    heads = into_heads(b, x, call.get("num_heads") or x.shape[-1] // size)
    cos, sin = (b.reshape(each, (each.shape[0], 1, *each.shape[1:])) for each in (cos, sin))
    if interleaved := call.get("interleaved"):
        first, second = (b.slice(heads, -1, k, size, 2) for k in (0, 1))
    else:
        first, second = b.slice(heads, -1, 0, size // 2), b.slice(heads, -1, size // 2, size)
    y = b.concat([first * cos - second * sin, first * sin + second * cos], -1)
    if interleaved:
        y = b.take(y, np.arange(size).reshape(2, -1).T.ravel(), -1)
    y = b.concat([y, b.slice(heads, -1, size, None)], -1)
    return y if x.ndim == 4 else from_heads(b, y)


@rule("RotaryEmbedding")
def _rotary(call: Call) -> Value:
    b, positions, size = call.b, call.optional(3), call.get("rotary_embedding_dim", 0)
    tables = (call[k] if positions is None else b.take(call[k], positions) for k in (1, 2))
    return rotated(call, *(b.slice(x, -1, 0, size // 2 or None) for x in tables))


_GATES: dict[str, Callable[[Builder, Value], Value]] = {
    "sigmoid": elementwise.sigmoid,
    "tanh": lambda b, x: b.unit("tanh", x),
    "relu": elementwise.relu,
}
_USUAL_GATES = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


@rule(*_USUAL_GATES)
def _recurrent(call: Call) -> tuple[Value, ...]:
    call.only([0, 1, 2, 3, 4, 5, 6], outputs=3)
    call.require(not any(call.get(x) for x in ("layout", "clip", "input_forget")))
    b, x, direction = call.b, call[0], call.get("direction", "forward")
    call.require(all(n == x.shape[0] for n in call.integers(4, default=[])))
    usual = _USUAL_GATES[call.operator]
    names = [x.decode().lower() for x in call.get("activations", [])] or usual * 2
    call.require(set(names) <= set(_GATES))
    runs = []
    for side in range(call[1].shape[0]):
        gates = [_GATES[name] for name in names[side * len(usual) :][: len(usual)]]
        step = -1 if side or direction == "reverse" else 1
        states, last = _unrolled(call, side, b.slice(x, 0, None, None, step), gates)
        ordered = b.concat([b.reshape(h, (1, 1, *h.shape)) for h in states[::step]], 0)
        runs.append([ordered, *(b.reshape(each, (1, *each.shape)) for each in last)])
    return tuple(b.concat(parts, 0 if k else 1) for k, parts in enumerate(zip(*runs, strict=True)))


def _unrolled(call: Call, side: int, x: Value, gates: list[Any]) -> tuple[list[Value], list[Value]]:
    b, size = call.b, call[2].shape[-1]
    forward, backward = (b.transpose(b.take(call[k], side), (1, 0)) for k in (1, 2))
    zeros = np.zeros((x.shape[1], size))
    h, c = (b.value(zeros) if call.optional(k) is None else b.take(call[k], side) for k in (5, 6))
    width = forward.shape[1]
    biases = b.value(np.zeros(2 * width)) if call.optional(3) is None else b.take(call[3], side)
    driven, own_bias = x @ forward + b.slice(biases, 0, 0, width), b.slice(biases, 0, width, None)

    def part(of: Value, k: int) -> Value:
        return b.slice(of, -1, k * size, (k + 1) * size)

    states = []
    for step in range(x.shape[0]):
        given, own = b.take(driven, step), h @ backward + own_bias
        total = given + own
        if call.operator == "RNN":
            h = gates[0](b, total)
        elif call.operator == "GRU":
            update, reset = (gates[0](b, part(total, k)) for k in (0, 1))
            carried = reset * part(own, 2)
            if not call.get("linear_before_reset"):
                carried = (reset * h) @ part(backward, 2) + part(own_bias, 2)
            new = gates[1](b, part(given, 2) + carried)
            h = new + update * (h - new)
        else:
            enter, leave, keep = (gates[0](b, part(total, k)) for k in range(3))
            c = keep * c + enter * gates[1](b, part(total, 3))
            h = leave * gates[2](b, c)
        states.append(h)
    return states, [h, c]
