"""Points that use the weights which others miss, as between two rarely active neurons."""

import time
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from netident.arrays import Floats
from netident.network import Box, Network
from netident.network.derivatives import pull_back
from netident.probing.designs.design import Clouds

Indicators: TypeAlias = NDArray[np.float32]
"""Zeros and ones, in the type whose matrix products count them fastest."""

_SURVEYED, _MAX_PICKS = 2048, 64
"""Points in a round, which is one batch, and the most that are kept of them."""
_FEWEST_ROUNDS, _MOST_ROUNDS, _ROUND_WEIGHTS = 16, 96, 1 << 16
"""Small networks can afford more rounds. Weights that are still unused are named in the
guarantee."""
_DOUBLINGS = 9
"""Of a cloud's width. Two neurons may be on together only far from where either bends."""


def for_unused_weights(
    network: Network, clouds: Clouds, limits: Box, rng: np.random.Generator, deadline: float
) -> tuple[Floats, tuple[str, ...]]:
    """Points that use weights which the clouds do not, and the names of the weights still left."""
    emitted = clouds.block(slice(0, min(clouds.size, _SURVEYED)), slice(1)).points()
    unused = [rows.T @ columns == 0 for rows, columns in _usage(network, emitted, rng)]
    picked = [emitted[:0]]
    for _ in range(np.clip(_ROUND_WEIGHTS // network.n_parameters, _FEWEST_ROUNDS, _MOST_ROUNDS)):
        if not any(map(np.any, unused)) or time.time() > deadline:
            break
        boxes = rng.integers(len(clouds.lows), size=_SURVEYED)
        nearby = Box(clouds.lows[boxes], clouds.highs[boxes])
        widths = nearby.radius * 2 ** rng.uniform(0, _DOUBLINGS, (_SURVEYED, 1))
        points = limits.clip(nearby.centre + widths * rng.uniform(-1, 1, widths.shape))
        uses = _usage(network, points, rng)
        gains = sum(
            ((x @ open_) * y).sum(axis=1) for (x, y), open_ in zip(uses, unused, strict=True)
        )
        for row in np.argsort(-gains)[: min(_MAX_PICKS, np.count_nonzero(gains))]:
            used = [np.outer(x[row] > 0, y[row] > 0) for x, y in uses]
            if any((open_ & own).any() for open_, own in zip(unused, used, strict=True)):
                picked.append(points[row, None])
                unused = [open_ & ~own for open_, own in zip(unused, used, strict=True)]
    names = (
        f"{layer.name}.weight[{neuron}, {column}]"
        for layer, open_ in zip(network.layers, unused, strict=True)
        for neuron, column in np.argwhere(open_).tolist()
    )
    return np.vstack(picked), tuple(names)


def _usage(
    network: Network, points: Floats, rng: np.random.Generator
) -> list[tuple[Indicators, Indicators]]:
    """For each layer, ones where a neuron matters at a point, and where what it reads is not 0."""
    seed = rng.normal(size=(len(points), network.n_outputs))
    gradients, values = pull_back(network, points, seed, to_input=False)
    usage = []
    for index, layer in enumerate(network.layers):
        gradient = gradients.get(index, np.zeros((len(points), layer.width)))
        read = np.hstack([points[:, :0], *(values[source] for source in layer.weights)])
        usage.append(((gradient != 0).astype(np.float32), (read != 0).astype(np.float32)))
    return usage
