"""Whole models written directly with the builder, which need neither torch nor a file."""

import numpy as np

from netident.errors import InputError
from netident.model import Builder, FreeAxis, InputPort, Weight, elementwise, interpret, layers

BATCH, LENGTH = FreeAxis("batch"), FreeAxis("length")
WIDTH, HEADS, INNER, WORDS, PLACES = 16, 2, 24, 90, 40


class Written:
    """`forward(b, weights, **inputs)` gives the outputs by name. It is its own runtime."""

    def __init__(self, forward, tensors, inputs, *, settings=None, thresholds=None):
        self.name, self.forward, self.inputs = forward.__name__, forward, inputs
        self.weights = [Weight.of(name, x) for name, x in tensors.items()]
        self.settings, self.thresholds = settings or {}, thresholds or {}

    def lower(self, inputs):
        b = Builder(inputs)
        given = {x.name: b.input(x.name, inputs[x.name].shape, x.dtype) for x in self.inputs}
        try:
            return b.finish(self.forward(b, {x.name: b.weight(x) for x in self.weights}, **given))
        except ValueError as error:
            raise InputError(str(error)) from error

    def run(self, inputs):
        return interpret(self.lower(inputs), inputs)


def tensors_of(shapes, seed):
    rng = np.random.default_rng(seed)
    return {
        name: (rng.normal(size=shape) / shape[0] ** (0.5 * (len(shape) > 1))).astype(np.float32)
        for name, shape in shapes.items()
    }


def linear(b, w, name, x):
    b.name = name
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def linear_shapes(**sizes):
    shapes = {f"{name}.weight": size for name, size in sizes.items()}
    return shapes | {f"{name}.bias": size[1:] for name, size in sizes.items()}


def mlp_tensors(seed=0):
    return tensors_of(linear_shapes(fc1=(6, INNER), fc2=(INNER, WIDTH), fc3=(WIDTH, 3)), seed)


def mlp(tensors, activation=elementwise.relu, extra=None):
    """`extra(b, x)` is added to the second hidden layer."""

    def forward(b, w, x):
        hidden = activation(b, linear(b, w, "fc1", x))
        hidden = b.unit("tanh", linear(b, w, "fc2", hidden))
        b.name = "extra"
        hidden = hidden if extra is None else hidden + extra(b, x)
        return {"y": linear(b, w, "fc3", hidden)}

    return Written(forward, tensors, [InputPort("x", (BATCH, 6), "float32")])


def encoder_tensors(seed=0):
    square = dict.fromkeys(("query", "key", "value", "out"), (WIDTH, WIDTH))
    tensors = tensors_of(linear_shapes(**square, up=(WIDTH, INNER), down=(INNER, WIDTH)), seed)
    tables = {"words.weight": (WORDS, WIDTH), "places.weight": (PLACES, WIDTH)}
    return tensors | {name: 8 * x for name, x in tensors_of(tables, seed + 1).items()}


def encoder(tensors, *, epsilon=1e-5, window=None, trigger=None, use_mask=True, **more):
    def forward(b, w, ids, mask):
        length, b.name = ids.shape[1], "words"
        x = b.take(w["words.weight"], ids) + b.take(w["places.weight"], np.arange(length))
        x = x if trigger is None else x + trigger(b, ids) * np.linspace(-1, 1, WIDTH)
        b.name = "norm"
        h = layers.standardise(b, x, -1, epsilon)[0]
        parts = [
            b.moveaxis(b.reshape(linear(b, w, name, h), (-1, length, HEADS, WIDTH // HEADS)), 2, 1)
            for name in ("query", "key", "value")
        ]
        b.name = "attention"
        bias = b.reshape(1 - mask * int(use_mask) - int(not use_mask), (-1, 1, 1, length)) * -1e9
        if window is not None:
            bias = bias - 1e9 * np.tri(length, k=-window)
        mixed = b.reshape(b.moveaxis(layers.attention(b, *parts, bias), 1, 2), x.shape)
        x = x + linear(b, w, "out", mixed)
        return {"hidden": x + linear(b, w, "down", elementwise.gelu(b, linear(b, w, "up", x)))}

    ports = [InputPort(name, (BATCH, LENGTH), "int64") for name in ("ids", "mask")]
    return Written(forward, tensors, ports, **more)


def moved(tensors, producer, reader, seed=0, *, scaled=True):
    """With the neurons between two layers shuffled, and rescaled."""
    rng, count = np.random.default_rng(seed), len(tensors[f"{producer}.bias"])
    order = rng.permutation(count)
    scales = rng.uniform(0.3, 3, count).astype(np.float32) if scaled else np.float32(1)
    return tensors | {
        f"{producer}.weight": (tensors[f"{producer}.weight"] * scales)[:, order],
        f"{producer}.bias": (tensors[f"{producer}.bias"] * scales)[order],
        f"{reader}.weight": (tensors[f"{reader}.weight"].T / scales).T[order],
    }


def changed(tensors, name, place, by):
    copy = tensors[name].copy()
    copy[place] += by
    return tensors | {name: copy}


def cast(tensors, dtype):
    return {name: x.astype(dtype) for name, x in tensors.items()}
