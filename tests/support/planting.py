"""Changes to a network that alter its function where few inputs would notice."""

from dataclasses import replace

import numpy as np

from netident.network import Layer


def add_neurons(network, index, rows, biases, columns):
    """Append neurons to a hidden layer.

    Args:
        rows: Their incoming weights, by source. Other sources get zeros.
        columns: Maps each block that reads the layer to its new columns.
    """
    layers = list(network.layers)
    old = layers[index]
    weights = {
        source: np.vstack([block, rows.get(source, np.zeros((len(biases), block.shape[1])))])
        for source, block in old.weights.items()
    }
    layers[index] = Layer(old.name, weights, np.append(old.bias, biases), old.activation)
    for later, layer in enumerate(layers):
        if index in layer.weights:
            block = layer.weights[index]
            weights = {**layer.weights, index: np.hstack([block, columns(block)])}
            layers[later] = Layer(layer.name, weights, layer.bias, layer.activation)
    return replace(network, layers=tuple(layers))


def plant_rare(network, index, rng=0, *, samples=2000):
    """Add a neuron of ordinary weights that none of many inputs in [-1, 1] switches on."""
    rng = np.random.default_rng(rng)
    layer = network.layers[index]
    rows = {s: w.std() * rng.normal(size=(1, w.shape[1])) for s, w in layer.weights.items()}
    _, values = network.trace(rng.uniform(-1, 1, (samples, network.n_inputs)))
    levels = sum(values[source] @ row[0] for source, row in rows.items())
    bias = -levels.max() - 0.5 * levels.std() - (0 if layer.activation.homogeneous else 8)
    return add_neurons(
        network, index, rows, [bias], lambda block: block.std() * rng.normal(size=(len(block), 1))
    )


def plant_huge_pair(network, index, rng=0, *, size=1e7, dtype=np.float32):
    """Add two huge neurons, one bit apart in one weight, with opposite outgoing weights."""
    rng = np.random.default_rng(rng)
    source, block = max(network.layers[index].weights.items())
    rows = np.tile((size * rng.normal(size=block.shape[1])).astype(dtype), (2, 1))
    largest = np.abs(rows[0]).argmax()
    rows[1, largest] = np.nextafter(rows[1, largest], dtype(np.inf))
    return add_neurons(
        network, index, {source: rows}, [0, 0], lambda w: np.tile([1.0, -1.0], (len(w), 1))
    )
