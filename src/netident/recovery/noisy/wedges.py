"""Telling nearly parallel neurons apart, inside the wedges between them.

A wedge is too thin for steps along the inputs, but not for steps along its own walls. Taking the
same steps on both sides of a wall also cancels the errors of all other neurons.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.recovery.lines import CurvedError, Pieces
from netident.recovery.noisy.scanning import ScanLine, scan
from netident.recovery.search import Search, radii
from netident.recovery.shallow.audit import CLOSE, points_on
from netident.recovery.shallow.neurons import Neurons

_MOST_BUNDLES = 8
"""In one go, worst first. The gaps on other hyperplanes may only be side effects."""
_TRIALS = 60
"""Points tried on and beside a hyperplane. The widest wedge is then two standard deviations."""
_HALF_LENGTH = 0.1
"""Of the segment across a bundle: twice the widest angle that counts as close."""
_WALL = 0.8
"""Leaves room in a box for that segment, and for steps from it."""
_VISIBLE = 10.0
"""Times the noise: the least depth of a wedge in which a scan finds two kinks."""
_TILT = 2.5
"""A large entry of a wall's tilt, over the width of the wedge per root of the number of inputs."""
_SAFE_SHARE, _SHORTENINGS = 0.7, 3
"""A step that covers more of the way to a wall may have crossed it, and is cut to a quarter."""


class Resolved(NamedTuple):
    """The layer after the repair, its affine part, and points inside the wedges."""

    neurons: Neurons
    rest: Floats
    points: Floats


class _BundleLine(NamedTuple):
    """A segment along the normal of a bundle of neurons, which crosses no other."""

    segment: ScanLine
    members: Bools


def resolve_wedges(
    search: Search, neurons: Neurons, rest: Floats, culprits: Ints
) -> Resolved | None:
    """Measure anew the neurons along each culprit's hyperplane. None if no wedge shows there."""
    replaced, new_rest = np.zeros(len(neurons), dtype=bool), rest.copy()
    found, inside = Neurons.none(search.n_inputs, search.n_outputs), []
    for culprit in culprits[:_MOST_BUNDLES]:
        crossing = None if replaced[culprit] else _widest(search, neurons, rest, culprit)
        if crossing is None or (crossing.members & replaced).any():
            continue
        segment, members = crossing
        view = search.residual(neurons[~members].with_rest(rest), 0.0)
        try:
            pieces = scan(view, segment)
        except CurvedError:
            continue
        if len(pieces.kinks) < 2 or not pieces.single.all():
            continue
        walls, points = _measure_walls(view, pieces, neurons[np.array([culprit])])
        # The new neurons all face along the segment, and relu(-z) is relu(z) - z.
        turned = neurons[members & (neurons.normals @ segment.direction < 0)]
        new_rest += turned.outgoing.T @ np.c_[turned.normals, turned.offsets]
        replaced, found = replaced | members, found + walls
        inside.append(points)
    return Resolved(neurons[~replaced] + found, new_rest, np.vstack(inside)) if inside else None


def _widest(search: Search, neurons: Neurons, rest: Floats, culprit: int) -> _BundleLine | None:
    """Where the function bends most unlike the candidate, across the culprit's hyperplane."""
    normal, offset = neurons.normals[culprit], neurons.offsets[culprit]
    points = points_on(search, np.tile(np.append(normal, offset), (_TRIALS, 1)), _WALL)
    # Two neurons of opposite signs lie to one side, by the wedge's depth over their sum.
    beside = search.rng.choice([-1, 0, 1], _TRIALS) * 10 ** search.rng.uniform(-1, 1, _TRIALS)
    beside *= search.tolerance / max(np.abs(neurons.outgoing[culprit]).max(), 1e-300)
    points += np.outer(beside.clip(-_HALF_LENGTH / 3, _HALF_LENGTH / 3), normal)
    sizes = np.hypot(1, radii(points))[:, None] if search.box is None else 1.0
    rates = np.abs(neurons.normals @ normal)
    distances = np.abs(neurons.heights(points)) / np.maximum(rates, 1e-12)
    members = (rates > np.cos(CLOSE)) & (distances < _HALF_LENGTH * sizes / 2)
    room = np.where(members, _HALF_LENGTH * sizes, np.minimum(distances, _HALF_LENGTH * sizes))
    moves = 0.9 * room.min(axis=1, keepdims=True) * normal
    view = search.residual(neurons.with_rest(rest), 0.0)
    below, middle, above = (view(points + side * moves) for side in (-1, 0, 1))
    depths = radii(middle - (below + above) / 2) / view.noise_at(points, middle)
    # Long sides give the sum of the outgoing weights its digits.
    scores = depths * np.sqrt(room.min(axis=1)) * members[:, culprit]
    best = scores.argmax()
    if depths[best] < _VISIBLE or not scores[best]:
        return None
    return _BundleLine(ScanLine(points[best], moves[best], 1.0), members[best])


def _measure_walls(view: Search, pieces: Pieces, guide: Neurons) -> tuple[Neurons, Floats]:
    """The neuron at each kink of a segment along the guide's normal, and the pieces' centres."""
    size, length = view.n_inputs, float(np.linalg.norm(pieces.direction))
    normal, kinks = pieces.direction / length, pieces.kinks * length
    outgoing, width = pieces.jumps / length, kinks[-1] - kinks[0]
    cuts = np.r_[kinks[0] - width, kinks, kinks[-1] + width]
    centres = pieces.origin + np.outer((cuts[1:] + cuts[:-1]) / 2, normal)
    clearance, values = np.diff(cuts).min() / 2, view(centres)
    duals = outgoing / np.sum(outgoing**2, axis=1, keepdims=True)

    def rows_along(wall: Floats, spread: float) -> tuple[Floats, Floats]:
        """From steps along a `wall` that lies within `spread` of the others here, and the steps."""
        steps = np.full(size, clearance / spread * np.sqrt(size) / _TILT)
        steps = steps if view.box is None else _inward(centres, normal, steps)
        tilts, pending = np.zeros((len(kinks), size)), np.arange(size)
        for attempt in range(_SHORTENINGS):
            steps[pending] /= 4 if attempt else 1
            moves = -np.outer(wall[pending] * steps[pending], normal)
            moves[np.arange(len(pending)), pending] += steps[pending]
            changes = np.array([view(centre + moves) for centre in centres]) - values[:, None]
            shifts = np.einsum("kip,kp->ki", np.diff(changes, axis=0), duals)
            tilts[:, pending] = shifts / steps[pending]
            if not len(pending := pending[np.abs(shifts).max(axis=0) > _SAFE_SHARE * clearance]):
                break
        return wall + tilts - np.outer(tilts @ normal, normal), steps

    points = pieces.at(pieces.kinks)
    apart = max(width, np.abs(guide.heights(points)).max())
    rows, steps = rows_along(normal, apart)
    if apart > 2 * width:
        rows, steps = rows_along(rows.mean(axis=0), width)
    # Each shift is a sum of four answers.
    error = 2 * view.noise_at(centres, values).max() * np.linalg.norm(1 / steps)
    walls = Neurons.through(points, rows, outgoing, np.full(len(kinks), error))
    signs = np.sign(walls.normals @ normal)
    facing = replace(walls, normals=walls.normals * signs[:, None], offsets=walls.offsets * signs)
    return facing, centres


def _inward(centres: Floats, normal: Floats, steps: Floats) -> Floats:
    """Steps towards the middle of the box, short enough for their part along the normal to fit."""
    room = np.maximum(1 - np.abs(centres).max(), 1e-3)
    longest = np.minimum(room / np.maximum(np.abs(normal) * np.abs(normal).max(), 1e-12), 0.8)
    return np.minimum(steps, longest) * np.where(centres[0] > 0, -1, 1)
