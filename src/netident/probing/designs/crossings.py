"""Where lines cross a network's hyperplanes, and samples that provably lie between crossings.

Lines here have integer directions, and origins and offsets on a binary grid. Their points are then
exact floats: exactly collinear, as the theorems require.
"""

from typing import NamedTuple

import numpy as np

from netident.arrays import CACHE_ELEMENTS, Bools, Floats, Ints, row_batches
from netident.network import Box
from netident.probing.designs.kinks import Kinks
from netident.probing.designs.region import power_of_two
from netident.probing.designs.shifted import ShiftedRows

FLOAT32_BITS, FLOAT64_BITS = 24, 53


class LineCrossings(NamedTuple):
    """For each line, its crossings in increasing order. All have shape (lines, kinks).

    Attributes:
        offsets: The position along the line.
        errors: Bounds on the error of `offsets`; infinite if the line may be parallel.
        order: The kink that is crossed.
    """

    offsets: Floats
    errors: Floats
    order: Ints


def find_crossings(
    kinks: Kinks, origins: Floats | ShiftedRows, directions: Floats
) -> LineCrossings:
    # Twice the textbook bound on a dot product's error, which also covers this function's own.
    rounding, underflow = (origins.shape[1] + 4) * 2.0**-52, 2.0**-1000
    sizes = np.abs(kinks.normals).T
    heights = origins @ kinks.normals.T + kinks.biases - kinks.levels
    terms = origins.term_sizes() if isinstance(origins, ShiftedRows) else np.abs(origins)
    height_errors = terms @ sizes + np.abs(kinks.biases) + np.abs(kinks.levels)
    speeds = directions @ kinks.normals.T
    speed_errors = rounding * (np.abs(directions) @ sizes) + underflow
    crosses = np.abs(speeds) > 4 * speed_errors
    speeds = np.where(crosses, speeds, 1.0)
    offsets = -heights / speeds
    errors = rounding * height_errors + underflow + np.abs(offsets) * speed_errors
    errors = np.where(crosses, 2 * errors / np.abs(speeds), np.inf)
    order = np.argsort(offsets, axis=1)
    offsets, errors = (np.take_along_axis(x, order, 1) for x in (offsets, errors))
    return LineCrossings(offsets, errors, order)


def find_chords(box: Box | None, origins: Floats | ShiftedRows, directions: Floats) -> Floats:
    """For each line, the offsets at which it enters and leaves the box; shape (lines, 2)."""
    chords = np.tile([-np.inf, np.inf], (len(origins), 1))
    for rows in row_batches(len(origins), origins.shape[1], CACHE_ELEMENTS) if box else ():
        starts, steps = np.asarray(origins[rows]), np.broadcast_to(directions, origins.shape)[rows]
        faces = [(side - starts) / steps for side in box or ()]
        chords[rows, 0], chords[rows, 1] = np.fmin(*faces).max(axis=1), np.fmax(*faces).min(axis=1)
    return chords


def sample_pieces(
    crossings: LineCrossings, directions: Floats, chords: Floats | None = None
) -> Floats:
    """Two offsets inside each piece of each line, a quarter of its length from either end."""
    inner = crossings.offsets
    if not inner.size:
        inner = np.zeros((len(inner), 1))
    reach = 2 * np.maximum(np.ptp(inner, axis=1), 1 / np.abs(directions).max(axis=1))[:, None]
    edges = np.hstack([inner[:, :1] - reach, crossings.offsets, inner[:, -1:] + reach])
    if chords is not None:
        edges = np.clip(edges, chords[:, :1], chords[:, 1:])
    quarters = np.diff(edges, axis=1) / 4
    samples = np.stack([edges[:, :-1] + quarters, edges[:, 1:] - quarters], axis=2)
    return samples.reshape(len(edges), -1)


def grid_of(origins: Floats, directions: Floats, offsets: Floats, bits: int) -> Floats:
    """For each line, the finest grid on which its points fit in `bits` bits; shape (lines, 1)."""
    origin, direction, offset = (
        np.abs(rows).max(axis=1, keepdims=True) for rows in (origins, directions, offsets)
    )
    return power_of_two(1.01 * (origin + direction * offset)) * 2.0**-bits


def snap(values: Floats, grid: Floats | float) -> Floats:
    return np.round(values / grid) * grid


def points_are_exact(origins: Floats, directions: Floats, offsets: Floats, bits: int) -> Bools:
    """For each line, whether floats of `bits` bits hold its points."""
    grid = grid_of(origins, directions, offsets, bits)
    return (
        (snap(origins, grid) == origins).all(axis=1)
        & (snap(offsets, grid) == offsets).all(axis=1)
        & (np.round(directions) == directions).all(axis=1)
    )


def pieces_are_sampled(crossings: LineCrossings, offsets: Floats) -> Bools:
    """For each line, whether two samples lie strictly inside each piece.

    This is the hypothesis of the line lemma: a rival with no more kinks that matches the samples
    matches the whole line.
    """
    before, after = crossings.offsets - offsets[:, 1:-1:2], offsets[:, 2::2] - crossings.offsets
    increasing = np.diff(offsets, axis=1).min(axis=1) > 0
    return increasing & (np.minimum(before, after) > crossings.errors).all(axis=1)
