"""Telling noise from misfit.

Noise is independent from row to row. Misfit is a function of the inputs, so rows that are alike
have residuals that are alike. The test compares the residuals with copies of themselves whose
signs are drawn at random, which have the same sizes and no pattern, and are refitted as the real
ones were. Noise may therefore be uneven and need not be normal.
"""

import math

import numpy as np
from numpy.typing import NDArray

from netident.arrays import BLOCK_ELEMENTS, Floats, row_batches
from netident.fitting.linearised import Linearised
from netident.fitting.thresholds import PATTERN_LIMIT
from netident.network import Network

MOST_ROWS = 20_000
"""Neighbours are found among all pairs, so the time grows with the square of the rows."""
_LEAST_ROWS = 2_500
"""Used even where fewer would show gross misfit, since faint misfit needs more."""
_DRAWS = 127
"""Of random signs. They estimate the mean and spread of chance to about a tenth."""
# Squared widths of neighbourhoods, as shares of the mean squared distance between rows.
_NEIGHBOURHOODS = (1 / 2, 1 / 8, 1 / 32, 1 / 512)
_BINS = 12
"""Of equal counts along a neuron: enough to isolate a bend, with many rows in each."""


def rows_to_see_misfit(n_inputs: int) -> int:
    """The rows with which the test would notice residuals that are a cubic in the inputs.

    Among D monomials, n rows of pure misfit stand out by about n / sqrt(2 D) standard deviations.
    """
    return math.ceil(2 * PATTERN_LIMIT * math.sqrt(2 * math.comb(n_inputs + 3, 3)))


def pattern_score(
    network: Network, inputs: Floats, targets: Floats, weights: Floats, rng: np.random.Generator
) -> float:
    """By how many standard deviations the residuals on shuffled, standard rows look like misfit."""
    wanted = max(_LEAST_ROWS, 2 * rows_to_see_misfit(inputs.shape[1]), 3 * network.n_parameters)
    rows = slice(min(wanted, MOST_ROWS))
    model = Linearised(network, inputs[rows], targets[rows], weights)
    signs = rng.choice([-1.0, 1.0], (len(model.inputs), 1, _DRAWS))
    sets = model.refit(np.dstack([model.residuals, model.noise[..., None] * signs]))
    sets /= np.sqrt((sets**2).mean(axis=0)) + np.finfo(float).tiny
    columns = sets.reshape(len(sets), -1).astype(np.float32)
    agreements = [*_among_neighbours(model.inputs, columns), _along_neurons(model, columns)]
    each = np.reshape(agreements, (len(agreements), -1, _DRAWS + 1))
    # Misfit in one output of many would drown in their sum. Alone, each has more chances to err.
    return max(_standing(each.sum(axis=1)), _standing(each) - 2)


def _standing(statistics: Floats) -> float:
    """The most by which a first entry on the last axis stands above the others there."""
    real, drawn = statistics[..., 0], statistics[..., 1:]
    return float(((real - drawn.mean(axis=-1)) / (drawn.std(axis=-1) + 1e-3)).max())


def _among_neighbours(inputs: Floats, columns: NDArray[np.float32]) -> Floats:
    """For each neighbourhood and column, the sum of `closeness * r * r'` over pairs of rows."""
    points = (inputs / np.sqrt(2 * max(1, inputs.shape[1]))).astype(np.float32)
    lengths = (points**2).sum(axis=1)
    totals = np.zeros((len(_NEIGHBOURHOODS), columns.shape[1]))
    for batch in row_batches(len(points), len(points), BLOCK_ELEMENTS):
        earlier = slice(batch.stop)
        distances = lengths[batch, None] + lengths[earlier] - 2 * points[batch] @ points[earlier].T
        pairs = np.tri(len(distances), batch.stop, batch.start - 1, dtype=np.float32)
        for total, width in zip(totals, _NEIGHBOURHOODS, strict=True):
            closeness = pairs * np.exp(-np.minimum(distances / width, 30))
            total += ((closeness @ columns[earlier]) * columns[batch]).sum(axis=0)
    return totals


def _along_neurons(model: Linearised, columns: NDArray[np.float32]) -> Floats:
    """Agreement among rows where a preactivation is alike, as a wrong activation leaves."""
    total = np.zeros(columns.shape[1])
    for preactivation in np.hstack(model.network.trace(model.inputs)[0]).T:
        bins = np.argsort(np.argsort(preactivation)) * _BINS // len(preactivation)
        members = (bins == np.arange(_BINS)[:, None]).astype(np.float32)
        total += ((members @ columns) ** 2).sum(axis=0)
    return total
