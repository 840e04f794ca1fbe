"""Widening a gap by the rounding of a quantised model, which no gradient sees."""

import time

import numpy as np

from netident.activations.quantisers import SHORT_OF_A_TIE
from netident.arrays import Floats
from netident.network import INPUT, Box, Network
from netident.network.derivatives import pull_back

_MUTANTS = 32
"""In a generation. They run as one batch, which costs little more than one point."""
_CHANGED = 2
"""Inputs in one mutant. Many would draw every later rounding afresh, and lose what was gained."""


def exploit_rounding(
    networks: tuple[Network, Network],
    start: Floats,
    box: Box,
    rng: np.random.Generator,
    generations: int,
    deadline: float,
) -> Floats:
    """Hill climbing on the output that differs most at `start`. Returns the best row."""
    a, b = networks
    gaps = a(start) - b(start)
    seed = np.sign(gaps) * (np.arange(len(gaps)) == np.abs(gaps).argmax())
    best, highest = start, -np.inf
    varying = np.flatnonzero(box.radius > 0)
    for _ in range(generations if len(varying) else 0):
        mutants = np.tile(best, (_MUTANTS, 1))
        rows, inputs = (
            np.arange(1, _MUTANTS)[:, None],
            rng.choice(varying, (_MUTANTS - 1, _CHANGED)),
        )
        sizes = np.geomspace(1e-2, 2, _MUTANTS - 1)[:, None] * box.radius[inputs]
        mutants[rows, inputs] += sizes * rng.normal(size=inputs.shape)
        mutants = box.clip(mutants)
        for rounding, other, sign in ((b, a, 1.0), (a, b, -1.0)):
            if _rounds_inputs(rounding) and not _rounds_inputs(other):
                slopes = sign * pull_back(other, best[None], seed[None])[0][INPUT]
                mutants = box.clip(_within_levels(rounding, mutants, slopes))
        heights = np.nan_to_num((a(mutants) - b(mutants)) @ seed, nan=-np.inf)
        if heights.max() > highest:
            best, highest = mutants[heights.argmax()], heights.max()
        if time.monotonic() > deadline:
            break
    return best[None]


def _rounds_inputs(network: Network) -> bool:
    first = network.layers[0]
    if not (first.activation.is_quantiser and first.width == network.n_inputs):
        return False
    return INPUT in first.weights and np.allclose(first.weights[INPUT].diagonal(), 1)


def _within_levels(network: Network, points: Floats, slopes: Floats) -> Floats:
    """Move each input along its slope, as far as the network cannot tell."""
    quantiser = network.layers[0].activation
    levels, is_free = quantiser.value(points), np.ones(points.shape, dtype=bool)
    if quantiser.grid is not None:
        step: Floats | float = quantiser.grid.step
    else:  # The extremes of a row set its step, so they stay.
        low, high = points.min(1, keepdims=True, initial=0), points.max(1, keepdims=True, initial=0)
        step, is_free = (high - low) / quantiser.dynamic_steps, (low < points) & (points < high)
        is_free &= (low < levels - step / 2) & (levels + step / 2 < high)
    is_free &= np.abs(levels - points) <= step
    return np.where(is_free, levels + SHORT_OF_A_TIE * step * np.sign(slopes), points)
