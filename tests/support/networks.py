"""Random networks for tests and benchmarks."""

from itertools import pairwise

import numpy as np

from netident.network import INPUT, Layer, Network
from netident.network.gated import GatedBlock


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


def random_block(layout, activation="silu", rng=0, *, bias=0.5, residual=False):
    """A gated block whose gates have scales from 0.5 to 4."""
    rng, (size, width, outputs) = np.random.default_rng(rng), layout
    gate, up = rng.normal(size=(2, width, size)) / np.sqrt(size)
    down = {0: rng.normal(size=(outputs, width)) / np.sqrt(width)}
    return GatedBlock(
        Layer(
            "gate",
            {INPUT: gate * rng.uniform(0.5, 4, (width, 1))},
            bias * rng.normal(size=width),
            activation,
        ),
        Layer("up", {INPUT: up}, bias * rng.normal(size=width)),
        Layer(
            "down",
            down | ({INPUT: np.eye(size)} if residual else {}),
            bias * rng.normal(size=outputs),
        ),
    )
