"""Small networks of every kind, for property tests."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from netident.activations import NAMES
from netident.comparison.checker.steps import CloneStep
from tests.support.networks import random_graph
from tests.support.pairs import edited

ACTIVATIONS = [*NAMES, "leaky_relu(-1)", "leaky_relu(0.1)", "clipped_relu(6)", "isru(2)", "elu(2)"]
seeds = st.integers(0, 2**32)


def any_graph(rng, activations=ACTIVATIONS, heads=(None, None, "softmax", "log_softmax")):
    layout = rng.integers(1, 7, rng.integers(2, 6))
    chosen = rng.choice(rng.choice(activations, 2), len(layout) - 2).tolist()
    last = "identity" if rng.random() < 0.7 else str(rng.choice(activations))
    network = random_graph(tuple(layout), [*chosen, last], rng)
    return replace(network, head=heads[rng.integers(len(heads))])


def nudged(network, rng, size):
    index = rng.integers(len(network.layers))
    weights = network.layers[index].weights
    noisy = {s: w + size * rng.normal(size=w.shape) for s, w in weights.items()}
    return edited(network, index, weights=noisy)


def any_clones(layers, index, rng, *, latest):
    """Pairs of neurons with nothing to recommend them but, at times, their position."""
    partner_layer = (
        max(0, index - len(layers) // 2) if rng.random() < 0.7 else rng.integers(latest + 1)
    )
    neurons = np.flatnonzero(rng.random(layers[index].width) < 0.7)
    partners = (neurons + (rng.random(len(neurons)) < 0.2)) % layers[partner_layer].width
    scales = rng.choice([1.0, 1.0, 1.0, -1.0, 0.7, -2.0], len(neurons))
    return CloneStep(index, neurons, int(partner_layer), partners, scales)
