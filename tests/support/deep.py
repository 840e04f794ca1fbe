"""Judging a recovered deep ReLU network against the true one."""

import numpy as np

from netident.recovery.search import Search


def plain_search(oracle, rng):
    ones = np.ones(oracle.n_inputs)
    scales = {"centre": 0 * ones, "input_scale": ones, "output_scale": np.ones(1)}
    return Search(oracle=oracle, rng=rng, progress=print, **scales)


def arrays(network):
    weights = [layer.weights[index - 1].copy() for index, layer in enumerate(network.layers)]
    return weights, [layer.bias.copy() for layer in network.layers]


def mixed_scales(count, size, rng, box=None):
    """Inputs from 0.3 to 100 times standard normal. In a box, most lie on walls and corners."""
    inputs = rng.normal(size=(count, size)) * 10 ** rng.uniform(-0.5, 2, (count, 1))
    if box is None:
        return inputs
    low, high = box
    return low + (high - low) * np.clip(0.5 + inputs / 6, 0, 1)


def wrongly_identified(result, truth, box=None):
    """Identified neurons whose preactivation is no positive multiple of one in the true layer."""
    inputs = mixed_scales(2000, truth.n_inputs, np.random.default_rng(0), box)
    sizes = np.hypot(1, np.linalg.norm(inputs, axis=1, keepdims=True))

    def units(values):
        return values / sizes / np.maximum(np.linalg.norm(values / sizes, axis=0), 1e-300)

    found, true = (network.trace(inputs)[0] for network in (result.network, truth))
    wrong = sum(int(marks.sum()) for marks in result.identified[len(truth.hidden) :])
    for marks, ours, theirs in zip(result.identified, found, true[:-1], strict=False):
        cosines = (units(ours[:, marks]).T @ units(theirs)).max(axis=1)
        wrong += int(np.sum(2 - 2 * cosines > 1e-3**2))
    return wrong
