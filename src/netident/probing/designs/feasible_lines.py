"""The design of Xia and Xu's Theorem 2.3: 2m + 2 points on each of m * d feasible lines."""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike

from netident.arrays import BLOCK_ELEMENTS, Bools, Floats, row_batches
from netident.errors import InputError
from netident.network import Network
from netident.numerics.error_free import exact_matrix
from netident.numerics.exact import as_fractions
from netident.probing.designs.crossings import (
    FLOAT64_BITS,
    find_crossings,
    grid_of,
    pieces_are_sampled,
    points_are_exact,
    sample_pieces,
    snap,
)
from netident.probing.designs.design import Lines
from netident.probing.designs.frames import full_spark_frame
from netident.probing.designs.kinks import Kinks, find_kinks

MAX_POINTS = 1 << 26
"""The offset of each is stored, which is 512 MB."""
MAX_RANK_TESTS = 100_000
"""Each is an exact determinant, and their number grows exponentially with the inputs."""
_SPARE_LINES = 64
"""Some directions cross two hyperplanes too close together, and are passed over."""
_ORIGIN_GRID = 2.0**-8
"""A coarse origin leaves the other bits of a float for the offsets, so that points are exact."""


def feasible_lines(kinks: Kinks, rng: np.random.Generator) -> Lines | None:
    """A design that is feasible by construction; None if floats cannot hold one.

    The lines share one point, which is on no hyperplane, and their directions have full spark.
    Any d crossings on one hyperplane are then a central projection of a basis, so they are
    affinely independent. This replaces the m * C(md, d) rank tests of Definition 5.1.
    """
    count, n_inputs = kinks.normals.shape
    n_lines = _count_lines(count, n_inputs)
    scaled, units, centre = kinks.in_natural_units()
    origin = snap(centre + rng.normal(size=(1, n_inputs)), _ORIGIN_GRID)
    frame = full_spark_frame(2 * n_lines + _SPARE_LINES, n_inputs, rng=rng)
    offsets = np.empty((n_lines, 2 * count + 2))
    nodes, found = np.empty(n_lines, dtype=np.intp), 0
    for batch in row_batches(len(frame), n_inputs + 2 * count, BLOCK_ELEMENTS):
        samples, usable = _sample(scaled, origin, frame[batch], avoid_origin=True)
        kept = np.flatnonzero(usable)[: n_lines - found]
        offsets[found : found + len(kept)] = samples[kept]
        nodes[found : found + len(kept)] = frame.nodes[batch][kept]
        found += len(kept)
        if found == n_lines:
            return Lines(origin * units, replace(frame, nodes=nodes, units=units), offsets)
    return None


def given_lines(kinks: Kinks, origins: ArrayLike, directions: ArrayLike) -> Lines:
    """The design on lines of the user's choice, or an error that says why they do not serve."""
    starts, steps = _check_lines(kinks, origins, directions)
    if fault := _infeasibility(kinks, starts, steps):
        raise InputError(f"The lines are not feasible: {fault}.")
    whole = np.array([max(x.denominator for x in row) for row in as_fractions(steps)], dtype=float)
    steps = steps * whole[:, None]
    offsets, usable = _sample(kinks, starts, steps, avoid_origin=False)
    if not usable.all():
        raise InputError(
            f"Floats cannot hold exactly collinear points between the crossings of line "
            f"{usable.argmin()}. Write it in short binary fractions, such as 0.375."
        )
    return Lines(starts, steps, offsets)


def is_feasible(network: Network, origins: ArrayLike, directions: ArrayLike) -> bool:
    """Decide Definition 5.1 in exact arithmetic, for the m * d lines `origin + t * direction`."""
    kinks = find_kinks(network)
    if kinks is None:
        raise InputError(f"Feasibility is defined for one layer of kinks, and this is {network}.")
    return _infeasibility(kinks, *_check_lines(kinks, origins, directions)) is None


def _count_lines(count: int, n_inputs: int) -> int:
    if not count or (n_inputs == 1 and count > 1):
        reason = "all lines in one input coincide" if count else "the network has no kink"
        raise InputError(f"No lines are feasible, because {reason}. Use the design 'lines'.")
    if (size := (2 * count + 2) * count * n_inputs) > MAX_POINTS:
        raise InputError(
            f"The paper's design has {size:,} points here, past the limit of {MAX_POINTS:,}. "
            "The design 'lines' has the same guarantee."
        )
    return count * n_inputs


def _check_lines(kinks: Kinks, origins: ArrayLike, directions: ArrayLike) -> tuple[Floats, Floats]:
    count, n_inputs = kinks.normals.shape
    starts, steps = (np.array(rows, dtype=np.float64) for rows in (origins, directions))
    shape = (count * n_inputs, n_inputs)
    if not (starts.shape == steps.shape == shape and np.isfinite([starts, steps]).all()):
        raise InputError(
            f"Origins and directions must be finite and of shape {shape}, "
            f"not {starts.shape} and {steps.shape}."
        )
    if (tests := count * math.comb(len(starts), n_inputs)) > MAX_RANK_TESTS:
        raise InputError(
            f"Feasibility takes about 1e{math.log10(tests):.0f} rank tests here, past the limit of "
            f"{MAX_RANK_TESTS:,}. Leave the lines out, to get ones feasible by construction."
        )
    return starts, steps


def _infeasibility(kinks: Kinks, origins: Floats, directions: Floats) -> str | None:
    n_inputs = origins.shape[1]
    normals, starts, steps = map(as_fractions, (kinks.normals, origins, directions))
    if exact_matrix(directions).rank() < n_inputs:
        return "their directions do not span the inputs"
    speeds = steps @ normals.T
    if not speeds.all():
        return "one is parallel to a hyperplane"
    heights = starts @ normals.T + as_fractions(kinks.biases) - as_fractions(kinks.levels)
    crossings = starts[:, None] - (heights / speeds)[:, :, None] * steps[:, None]
    if len(set(map(tuple, crossings.reshape(-1, n_inputs)))) < speeds.size:
        return "two of their crossings coincide"
    for on_plane in crossings.swapaxes(0, 1):
        for first, *others in combinations(range(len(starts)), n_inputs):
            if exact_matrix(on_plane[others] - on_plane[first]).rank() < n_inputs - 1:
                return f"the crossings of lines {[first, *others]} do not determine a hyperplane"
    return None


def _sample(
    kinks: Kinks, origins: Floats, directions: Floats, *, avoid_origin: bool
) -> tuple[Floats, Bools]:
    """Offsets for each line, and whether they were shown to be exact and between its crossings."""
    crossings = find_crossings(kinks, origins, directions)
    offsets = sample_pieces(crossings, directions)
    offsets = snap(offsets, 2 * grid_of(origins, directions, offsets, FLOAT64_BITS))
    usable = pieces_are_sampled(crossings, offsets)
    usable &= points_are_exact(origins, directions, offsets, FLOAT64_BITS)
    if avoid_origin:
        usable &= (np.abs(crossings.offsets) > crossings.errors).all(axis=1)
    return offsets, usable
