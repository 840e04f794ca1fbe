"""Rough neurons from the kinks of a line. A fit to wider data gives them their digits later."""

import numpy as np

from netident.arrays import Bools, Floats, Ints, row_batches
from netident.recovery.jacobians import measure_jacobians
from netident.recovery.lines import Pieces
from netident.recovery.search import Search, radii
from netident.recovery.shallow.jumps import piece_centres
from netident.recovery.shallow.neurons import Neurons

_MOST_FOR_CENTRAL, _MANY_OUTPUTS = 256, 6
"""Two-sided steps cost three times as much and are eight times as precise. Many outputs make up
for that, since each sees the kink."""
_SIGMAS = 4.0
"""Within which a kink is a known neuron's. A mistake only costs a second reading."""
_MOST_IN_GROUP = 64
"""Kinks between two Jacobians. More save few queries, and share in more leaks."""
_SHRINKINGS = 4
"""Of a step that crossed a kink."""
_MIXING = 0.4
"""A kink that the line missed leaks into its whole group: this much, on transformer blocks."""
_BENT = 3.5
"""Times the noise: about 3 sigmas of a second difference. A false alarm only shortens a step."""
_ALIKE, _WIDEST_TWINS = 3.0, 0.5
"""Two readings are one neuron within this many sigmas, and at most this angle."""
_LARGE_WEIGHT = 16
"""Times the usual weight. Trained rows have a few this large, and a step along one must not
cross."""
_NOISE_EDGE = 1.5
"""Times the greatest singular value of pure noise, which is only estimated."""
_ROOM_PER_KINK = 8
"""Inputs and outputs for each kink of a group, so that its outgoing weights are nearly
orthogonal."""


def explained(pieces: Pieces, neurons: Neurons) -> tuple[Bools, Bools]:
    """Which kinks have the place and the size of a neuron's, and which neurons those are."""
    rates = neurons.normals @ pieces.direction
    heights = neurons.heights(pieces.origin) + pieces.kinks[:, None] * rates
    sizes = np.hypot(1, radii(pieces.at(pieces.kinks)))
    slack = _SIGMAS * np.outer(sizes, neurons.relative_errors) + np.outer(
        pieces.kink_errors, np.abs(rates)
    )
    kinks, owners = np.nonzero(np.abs(heights) <= slack)
    jumps, jump_errors = pieces.jumps, np.hypot(pieces.slope_errors[:-1], pieces.slope_errors[1:])
    alike = np.zeros(len(kinks), dtype=bool)
    for batch in row_batches(len(kinks), jumps.shape[1]):
        k, n = kinks[batch], owners[batch]
        gaps = radii(jumps[k] - neurons.outgoing[n] * np.abs(rates[n, None]))
        allowed = _SIGMAS * np.hypot(jump_errors[k], neurons.errors[n] * radii(pieces.direction))
        alike[batch] = gaps < np.minimum(allowed, radii(jumps[k]) / 2)
    return (
        np.isin(np.arange(len(jumps)), kinks[alike]),
        np.isin(np.arange(len(neurons)), owners[alike]),
    )


def read_kinks(search: Search, pieces: Pieces, wanted: Bools) -> Neurons:
    """The neurons of the `wanted` kinks, from Jacobians on both sides of each group of them."""
    centres, clearances = piece_centres(pieces)
    groups = _groups(wanted, clearances / np.hypot(1, centres), search)
    cuts = np.unique(np.array(groups, dtype=np.intp))
    points, room = pieces.at(centres[cuts]), clearances[cuts] * radii(pieces.direction)
    room = np.maximum(room, 4 * search.rounding * np.hypot(1, radii(points)))
    if search.n_inputs <= _MOST_FOR_CENTRAL and search.n_outputs < _MANY_OUTPUTS:
        matrices, errors = _central_jacobians(
            search, points, room * max(0.7, np.sqrt(search.n_inputs) / 4)
        )
    else:
        # A weight is about 1 / sqrt(n_inputs) of its row, so one input can take a longer step.
        steps = room[:, None] * np.sqrt(search.n_inputs) / _LARGE_WEIGHT
        *_, matrices, errors = measure_jacobians(search, points, steps)

    jumps, direction = pieces.jumps, pieces.direction
    jump_errors = np.hypot(pieces.slope_errors[:-1], pieces.slope_errors[1:])
    rows, row_errors = np.zeros((len(jumps), search.n_inputs)), np.full(len(jumps), np.inf)
    for start, end in groups:
        search.oracle.check_time()
        sides, own = np.searchsorted(cuts, [start, end]), slice(start, end)
        blur = float(np.linalg.norm(errors[sides]))
        duals, outgoing = _duals(change := np.diff(matrices[sides], axis=0)[0], jumps[own], blur)
        found = duals @ change
        # The line's long pieces know the slopes along it better than the Jacobians do.
        found += np.outer(1 - found @ direction, direction / (direction @ direction))
        misread = jump_errors[own] * np.linalg.norm(found, axis=1)
        leverage = np.linalg.norm(duals, axis=1) * radii(outgoing)
        measured = leverage * np.hypot(blur, np.linalg.norm(misread))
        leaked = _MIXING * radii(outgoing) * np.linalg.norm(found, axis=1) * (len(found) > 1)
        crowding = np.sqrt(len(found) / len(change))
        row_errors[own] = np.hypot(measured, np.hypot(misread, leaked) * crowding)
        rows[own], jumps[own] = found, outgoing
    return Neurons.through(pieces.at(pieces.kinks), rows, jumps, row_errors)[wanted]


def _duals(change: Floats, jumps: Floats, blur: float) -> tuple[Floats, Floats]:
    """Rows that pick each kink's share out of a Jacobian's `change`, and the denoised jumps."""
    if len(jumps) == 1:
        return jumps / max(np.sum(jumps**2), 1e-300), jumps
    # The change spans the outgoing weights of all its neurons, also of those that the line missed.
    squares, axes = _column_space(change)
    floor = _NOISE_EDGE * blur * (1 + np.sqrt(len(change) / change.shape[1]))
    axes = axes[:, -max(len(jumps), int(np.sum(squares > floor**2))) :]
    inside = jumps @ axes
    return np.linalg.pinv(inside).T @ axes.T, inside @ axes.T


def _column_space(matrix: Floats) -> tuple[Floats, Floats]:
    """Squared singular values, ascending, and their left vectors. The short side sets the cost."""
    if len(matrix) <= matrix.shape[1]:
        return np.linalg.eigh(matrix @ matrix.T)
    basis, triangle = np.linalg.qr(matrix)
    squares, axes = np.linalg.eigh(triangle @ triangle.T)
    return squares, basis @ axes


def _groups(wanted: Bools, quality: Floats, search: Search) -> list[tuple[int, int]]:
    """Runs of kinks that end in wide pieces, and are few against both inputs and outputs."""
    capacity = int(
        np.clip(min(search.n_inputs, search.n_outputs) // _ROOM_PER_KINK, 1, _MOST_IN_GROUP)
    )
    groups, start = [], 0
    while start < len(wanted):
        least, most = start + (capacity + 1) // 2, min(start + capacity, len(wanted))
        end = most if most == len(wanted) else least + int(np.argmax(quality[least : most + 1]))
        if wanted[start:end].any():
            groups.append((start, end))
        start = end
    return groups


def _central_jacobians(search: Search, points: Floats, room: Floats) -> tuple[Floats, Floats]:
    """Jacobians and their errors, with each step as long as both of its sides stay straight."""
    count, size = points.shape
    values = search(points)
    noise = search.noise_at(points, values)
    steps = np.repeat(room, size)
    if search.box is not None:
        steps = np.clip(1 - np.abs(points).ravel(), 1e-12, steps)
    slopes, errors = np.zeros((count * size, search.n_outputs)), np.full(count * size, np.inf)
    pending: Ints = np.arange(count * size)
    for _ in range(_SHRINKINGS):
        site, step = pending // size, steps[pending]
        moves = np.eye(size)[pending % size] * step[:, None]
        below, above = np.split(search(np.vstack([points[site] - moves, points[site] + moves])), 2)
        sag = radii((below + above) / 2 - values[site])
        bent = sag > _BENT * noise[site]
        error = np.where(bent, sag, noise[site]) / step
        better = error < errors[pending]
        slopes[pending[better]] = ((above - below) / (2 * step[:, None]))[better]
        errors[pending[better]] = error[better]
        pending = pending[bent & better]
        steps[pending] /= 2.5
    matrices = slopes.reshape(count, size, search.n_outputs).swapaxes(1, 2)
    return matrices, np.linalg.norm(errors.reshape(count, size), axis=1)


def merged(old: Neurons, new: Neurons) -> Neurons:
    """Both sets, with only the better of two readings of one neuron."""
    if not len(old):
        return new
    twins, distances = new.nearest(old)
    allowed = np.minimum(_ALIKE * (new.relative_errors + old.relative_errors[twins]), _WIDEST_TWINS)
    unlike = radii(new.outgoing - old.outgoing[twins]) / np.maximum(new.sizes, 1e-300)
    same = (distances < allowed) & (unlike < 2 * allowed)
    better = new.errors < old.errors[twins]
    return old[~np.isin(np.arange(len(old)), twins[same & better])] + new[~same | better]
