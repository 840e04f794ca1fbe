"""Reading neurons from the jumps of the Jacobian across their hyperplanes."""

from itertools import pairwise

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.recovery.jacobians import Jacobians, measure_jacobians
from netident.recovery.lines import Pieces, halfway
from netident.recovery.search import Search, radii
from netident.recovery.shallow.isolation import isolate
from netident.recovery.shallow.neurons import Neurons

_INDEPENDENCE = 0.05
"""The least sine between a kink's outgoing weights and those of the others in its group."""


def read_line(search: Search, pieces: Pieces, wanted: Bools) -> tuple[Neurons, Jacobians]:
    """Measure the `wanted` kinks of a line.

    The line has given each kink's outgoing weights. Where those are independent, one pair of
    Jacobians serves a whole group of kinks, and least squares tells the neurons apart.
    """
    centres, clearances = _piece_centres(pieces)
    groups = _groups(pieces, wanted, clearances / np.hypot(1, centres))
    cuts = np.unique(groups) if groups else np.argmin(np.abs(centres), keepdims=True)
    # A weight is about 1 / sqrt(n_inputs) of its row, so one input can take a longer step.
    stretch = 0.1 * max(1.0, np.sqrt(search.n_inputs) / 4) * radii(pieces.direction)
    jacobians = measure_jacobians(
        search, pieces.at(centres[cuts]), stretch * clearances[cuts, None]
    )

    jumps, direction = pieces.jumps, pieces.direction
    jump_errors = np.hypot(pieces.slope_errors[:-1], pieces.slope_errors[1:])
    rows, errors = np.zeros((len(jumps), search.n_inputs)), np.full(len(jumps), np.inf)
    for start, end in groups:
        before, after = np.searchsorted(cuts, [start, end])
        change = jacobians.matrices[after] - jacobians.matrices[before]
        sizes = np.linalg.norm(jumps[start:end], axis=1)
        units = jumps[start:end] / sizes[:, None]
        covariance = np.linalg.inv(units @ units.T)
        found = covariance @ (units @ change) / sizes[:, None]
        # The line's long pieces know the slopes along it better than the Jacobians do.
        found += np.outer(1 - found @ direction, direction / (direction @ direction))
        blur = np.hypot(jacobians.errors[before], jacobians.errors[after])
        if search.n_outputs > 1:
            misread = jump_errors[start:end] * np.linalg.norm(found, axis=1)
            blur = np.hypot(blur, np.linalg.norm(misread))
        else:
            misread = np.zeros(1)
        rows[start:end] = found
        errors[start:end] = np.hypot(
            blur * np.sqrt(np.diag(covariance) / search.n_outputs), misread
        )
    neurons = Neurons.through(pieces.at(pieces.kinks), rows, jumps, errors)
    return neurons[np.isfinite(errors)], jacobians


def _piece_centres(pieces: Pieces) -> tuple[Floats, Floats]:
    """The middle of each piece, and a guess at how far the nearest hyperplane is from it."""
    edges = np.concatenate([pieces.starts[:1], pieces.kinks, pieces.ends[-1:]])
    left, right = np.maximum(edges[:-1], 2 * pieces.starts - pieces.ends), edges[1:]
    centres = halfway(left, np.minimum(right, 2 * pieces.ends - pieces.starts))
    # A kink far along the line is one that the line meets at a glancing angle.
    rates = np.maximum(1 / np.hypot(1, pieces.kinks), 1e-4)
    clearances = np.hypot(1, centres)
    clearances[1:] = np.minimum(clearances[1:], (centres[1:] - pieces.kinks) * rates)
    clearances[:-1] = np.minimum(clearances[:-1], (pieces.kinks - centres[:-1]) * rates)
    return centres, clearances


def _groups(pieces: Pieces, wanted: Bools, quality: Floats) -> list[tuple[int, int]]:
    """Runs of kinks with independent outgoing weights, each ending in a wide piece."""
    jumps = pieces.jumps
    units = jumps / np.maximum(np.linalg.norm(jumps, axis=1), 1e-300)[:, None]
    capacity = jumps.shape[1] - jumps.shape[1] // 8
    groups = []
    edges = np.flatnonzero(np.diff(wanted, prepend=False, append=False))
    for start, stop in list(pairwise(edges))[::2]:
        while start < stop:
            sines = np.abs(
                np.linalg.qr(units[start : min(stop, start + capacity)].T, "r").diagonal()
            )
            most = max(1, int(np.argmin(np.append(sines, 0) > _INDEPENDENCE)))
            least = most if start + most == stop else max(1, int(0.75 * most))
            end = start + least + int(np.argmax(quality[start + least : start + most + 1]))
            groups.append((start, end))
            start = end
    return groups


def measure_again(search: Search, neurons: Neurons, chosen: Ints) -> tuple[Neurons, Jacobians]:
    """Measure each chosen neuron alone, by long steps on both sides of its hyperplane.

    A neuron that is not there comes back no larger than its error.
    """
    normals = neurons.normals
    points, margins = isolate(search, normals, neurons.offsets, chosen)
    reach = np.minimum(margins / 2, np.maximum(radii(points), 1.0))
    if search.box is not None:
        reach = np.minimum(reach, 0.25)
    across = np.maximum(reach, 1e-12)[:, None] * normals[chosen]
    sides = np.concatenate([points - across, points + across])
    if search.box is not None:
        sides = search.box.clip(sides)

    doubt = np.minimum(neurons.errors / neurons.sizes, 1.0)[:, None]
    rates = np.abs(normals) + (3 * doubt + 0.01) / np.sqrt(search.n_inputs)
    distances = np.maximum(np.abs(sides @ normals.T + neurons.offsets), 1e-300)
    steps = np.array([0.7 / (rates / row[:, None]).max(axis=0) for row in distances])
    longest = np.sqrt(search.n_inputs) * np.maximum(radii(sides), 1.0)[:, None]
    jacobians = measure_jacobians(search, sides, np.clip(steps, 1e-14 * longest, longest))

    (below, above), values, matrices, errors = (np.split(part, 2) for part in jacobians)
    change = matrices[1] - matrices[0]
    outgoing = np.einsum("kpd,kd->kp", change, normals[chosen])
    outgoing /= np.maximum(np.linalg.norm(outgoing, axis=1), 1e-300)[:, None]
    rows = np.einsum("kp,kpd->kd", outgoing, change)
    # The two affine maps meet on the hyperplane.
    gap = values[1] - values[0] - np.einsum("kpd,kd->kp", matrices[0], above - below)
    height = np.einsum("kp,kp->k", outgoing, gap) / np.maximum(np.sum(rows**2, axis=1), 1e-300)
    return Neurons.through(
        above - height[:, None] * rows, rows, outgoing, np.hypot(*errors)
    ), jacobians
