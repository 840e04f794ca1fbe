"""Changes to a network that keep its function, up to float64 rounding. All work with skips."""

from dataclasses import replace

import numpy as np

from netident.network import FLOAT32, Layer

PLANTED_KINDS = ("copy", "scaled copy", "cancelling pair", "constant", "unused")


class _Editor:
    """A mutable copy of a network's weights."""

    def __init__(self, network, rng):
        self.network, self.rng = network, np.random.default_rng(rng)
        self.weights = [{s: w.copy() for s, w in x.weights.items()} for x in network.layers]
        self.biases = [layer.bias.copy() for layer in network.layers]

    def hidden(self):
        return ((index, layer.activation) for index, layer in enumerate(self.network.hidden))

    def readers(self, index):
        return [(w, b) for w, b in zip(self.weights, self.biases, strict=True) if index in w]

    def take(self, index, order, incoming=1.0, outgoing=1.0):
        """Rebuild a layer from the neurons `order`, with factors on their rows and columns."""
        incoming = np.broadcast_to(incoming, len(order))
        self.weights[index] = {
            source: block[order] * incoming[:, None]
            for source, block in self.weights[index].items()
        }
        self.biases[index] = self.biases[index][order] * incoming
        for weights, _ in self.readers(index):
            weights[index] = weights[index][:, order] * outgoing

    def append(self, index, model, incoming=1.0, outgoing=1.0):
        """Add a multiple of the neuron `model` at the end of its layer."""
        ones = np.ones(len(self.biases[index]))
        order = np.append(np.arange(len(ones)), model)
        self.take(index, order, np.append(ones, incoming), np.append(ones, outgoing))

    def scale_outgoing(self, index, neuron, factor):
        for weights, _ in self.readers(index):
            weights[index][:, neuron] *= factor

    def scramble_last(self, index):
        for block in self.weights[index].values():
            block[-1] = block.std() * self.rng.normal(size=block.shape[1])
        self.biases[index][-1] = self.rng.normal()

    def build(self):
        parts = zip(self.network.layers, self.weights, self.biases, strict=True)
        layers = tuple(
            Layer(old.name, weights, bias, old.activation) for old, weights, bias in parts
        )
        return replace(self.network, layers=layers)


def shuffle(network, rng=0):
    editor = _Editor(network, rng)
    for index, _ in editor.hidden():
        editor.take(index, editor.rng.permutation(network.widths[index]))
    return editor.build()


def flip(network, rng=0, *, linear=False):
    """Flip about half the neurons whose activation is odd up to constants.

    With `linear`, flip ReLU-like neurons too; skips then carry their linear terms.
    """
    editor = _Editor(network, rng)
    for index, activation in editor.hidden():
        if activation.reflection is None or (activation.reflection.slope and not linear):
            continue
        sign, slope, offset, pivot = activation.reflection
        chosen = editor.rng.random(network.widths[index]) < 0.5
        for weights, bias in editor.readers(index):
            # g(z) = sign * (g(pivot - z) - slope * z - offset)
            outgoing = -sign * weights[index][:, chosen]
            bias += outgoing @ (slope * editor.biases[index][chosen] + offset)
            for source, block in editor.weights[index].items() if slope else ():
                weights[source] = weights.get(source, 0.0) + slope * outgoing @ block[chosen]
        order = np.arange(len(chosen))
        editor.take(index, order, np.where(chosen, -1.0, 1.0), np.where(chosen, sign, 1.0))
        editor.biases[index] += pivot * chosen
    return editor.build()


def rescale(network, rng=0, *, low=0.1, high=10.0):
    """Scale every neuron of a homogeneous layer by a factor between `low` and `high`."""
    editor = _Editor(network, rng)
    for index, activation in editor.hidden():
        if activation.homogeneous:
            factors = np.exp(editor.rng.uniform(np.log(low), np.log(high), network.widths[index]))
            editor.take(index, np.arange(len(factors)), factors, 1 / factors)
    return editor.build()


def split(network, rng=0, *, count=2):
    """In each hidden layer, `count` times, share a neuron's outgoing weights with a new copy."""
    editor = _Editor(network, rng)
    for index, _ in editor.hidden():
        for _ in range(count):
            _share(editor, index, editor.rng.integers(len(editor.biases[index])), 1.0)
    return editor.build()


def _share(editor, index, model, scale, share=None):
    share = editor.rng.uniform(0.2, 0.8) if share is None else share
    editor.append(index, model, scale, share / scale)
    editor.scale_outgoing(index, model, 1 - share)


def plant_removable(network, rng=0, *, count=8, exact=False):
    """Add `count` neurons of the `PLANTED_KINDS` to each hidden layer.

    Args:
        exact: Use powers of two for all factors, so that no copy is changed by rounding.
    """
    editor = _Editor(network, rng)
    rng = editor.rng
    for index, activation in editor.hidden():
        width, turn = network.widths[index], 0
        while (room := width + count - len(editor.biases[index])) > 0:
            kind, model = PLANTED_KINDS[turn % len(PLANTED_KINDS)], rng.integers(width)
            turn += 1
            scale = 2.0 ** rng.integers(-2, 3) if exact else rng.uniform(0.3, 3)
            scale = scale if activation.homogeneous and kind != "copy" else 1.0
            if kind in ("copy", "scaled copy"):
                _share(editor, index, model, scale, 0.5 if exact else None)
            elif kind == "cancelling pair" and room > 1:
                editor.append(index, model)
                editor.scramble_last(index)
                editor.append(index, len(editor.biases[index]) - 1, scale, -1 / scale)
            elif kind == "constant":
                editor.append(index, model, incoming=0.0)
                editor.biases[index][-1] = 0.5
                for weights, bias in editor.readers(index):
                    bias -= weights[index][:, -1] * activation(0.5)
            else:
                editor.append(index, model, outgoing=0.0)
                editor.scramble_last(index)
    return editor.build()


def store(network, dtype=np.float32, precision=FLOAT32):
    """Round every weight as saving it would."""
    editor = _Editor(network, 0)
    editor.weights = [{s: w.astype(dtype) for s, w in layer.items()} for layer in editor.weights]
    editor.biases = [bias.astype(dtype) for bias in editor.biases]
    return replace(editor.build(), precision=precision)


def disguise(network, rng=0):
    """Split, flip, rescale and shuffle."""
    rng = np.random.default_rng(rng)
    return shuffle(rescale(flip(split(network, rng), rng), rng), rng)
