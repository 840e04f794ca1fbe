"""Random networks for tests and benchmarks."""

from itertools import pairwise

import numpy as np

from netident.network import INPUT, Layer, Network


def random_network(layout, activation="relu", rng=0, *, bias=0.5):
    """A chain such as `(64, 32, 1)`, whose preactivations are of size one."""
    rng = np.random.default_rng(rng)
    weights = [rng.normal(size=(out, size)) / np.sqrt(size) for size, out in pairwise(layout)]
    biases = [bias * rng.normal(size=out) for out in layout[1:]]
    return Network.from_layers(weights, biases, activation)


def random_graph(layout, activation="relu", rng=0, *, skip_chance=0.5):
    """Like `random_network`, but each layer may also read any earlier one."""
    rng = np.random.default_rng(rng)
    chain = random_network(layout, activation, rng)
    layers = []
    for index, layer in enumerate(chain.layers):
        skips = {
            source: rng.normal(size=(layer.width, chain.size_of(source)))
            / np.sqrt(chain.size_of(source))
            for source in range(INPUT, index - 1)
            if rng.random() < skip_chance
        }
        layers.append(Layer(layer.name, {**layer.weights, **skips}, layer.bias, layer.activation))
    return Network(chain.n_inputs, tuple(layers))
