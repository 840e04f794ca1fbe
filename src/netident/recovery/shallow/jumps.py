"""Reading neurons from the jumps of the Jacobian across the kinks of one line."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import pairwise

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.oracle import BudgetSpent
from netident.recovery.jacobians import Jacobians, measure_jacobians
from netident.recovery.lines import Pieces, halfway
from netident.recovery.search import Search, radii
from netident.recovery.shallow.isolation import safe_steps, widen
from netident.recovery.shallow.neurons import Neurons, goal, worst

_LEAST_ROWS, _MOST_PARTS = 300, 6
"""Queries in a part, and parts: few, since each is a call of the function."""
_INDEPENDENCE = 0.05
"""The least sine between a kink's outgoing weights and those of the others in its group."""
_STEP_MARGIN = 40
"""On the shortest step that meets the goal, since weak neurons and groups magnify the noise."""
_JACOBIAN_SIGMAS = 10
"""A second Jacobian that differs by more was taken in another cell."""
_SLOPE_SIGMAS = 8
"""And likewise a second slope."""
_SAFE_SHARE = 0.8
"""Of the way to the nearest hyperplane, which is only roughly known."""
_GROUP_SHARE = 0.55
"""Of the outputs. Random columns that fill half of a square are still well conditioned."""
_LEAST_FILL = 0.75
"""Of a group. It may end this early, to end in a wide piece."""


def read_line(
    search: Search,
    pieces: Pieces,
    wanted: Bools,
    keep: Callable[[Neurons, Jacobians], None] = lambda *_: None,
) -> tuple[Neurons, Jacobians]:
    """Measure the `wanted` kinks of a line, and return the Jacobians that this took too.

    The line has given each kink's outgoing weights. Where those are independent, one pair of
    Jacobians serves a whole group of kinks, and least squares tells the neurons apart.

    Args:
        keep: Is given what was measured so far, if the run is stopped.
    """
    reading = _JumpReader(search, pieces, wanted)
    try:
        reading.measure()
    except (BudgetSpent, KeyboardInterrupt):
        if reading.parts:
            neurons = reading.solve()
            keep(neurons[np.isfinite(neurons.errors)], reading.jacobians)
        raise
    neurons = reading.solve()
    # Off the line, only hyperplanes that are known can be avoided.
    if search.exact and goal(search) < neurons.total_error < np.inf:
        with suppress(BudgetSpent):
            reading.revisit_narrow_pieces(neurons)
        neurons = reading.solve()
    return neurons[np.isfinite(neurons.errors)], reading.jacobians


class _JumpReader:
    def __init__(self, search: Search, pieces: Pieces, wanted: Bools) -> None:
        self.search, self.pieces = search, pieces
        self.slopes, self.slope_errors = pieces.slopes.copy(), pieces.slope_errors.copy()
        self.centres, clearances = piece_centres(pieces)
        distances = np.hypot(1, self.centres)
        self.groups = _groups(pieces, wanted, clearances / distances)
        # On a tight budget, some of the neurons are worth more than none.
        while self.groups and len(np.unique(self.groups)) > search.affordable(search.n_inputs + 2):
            self.groups.pop()
        self.cuts = np.unique(self.groups) if self.groups else np.argmin(distances, keepdims=True)
        # A weight is about 1 / sqrt(n_inputs) of its row, so one input can take a longer step.
        stretch = 0.1 * max(1.0, np.sqrt(search.n_inputs) / 4) * radii(pieces.direction)
        # A step longer than the goal calls for only risks crossing a hyperplane.
        enough = (
            _STEP_MARGIN * search.noise * np.sqrt(search.n_inputs * len(clearances)) / goal(search)
        )
        longest = stretch * clearances
        self.steps = np.clip(search.n_outputs * enough * distances, longest / 8, longest)
        self.parts: list[Jacobians] = []

    def measure(self) -> None:
        """In a few parts, so that a run which is stopped loses only the last."""
        count = np.clip(len(self.cuts) * self.search.n_inputs // _LEAST_ROWS, 1, _MOST_PARTS)
        for cuts in np.array_split(self.cuts, min(count, len(self.cuts))):
            points = self.pieces.at(self.centres[cuts])
            self.parts.append(measure_jacobians(self.search, points, self.steps[cuts, None]))

    @cached_property
    def jacobians(self) -> Jacobians:
        return Jacobians(*map(np.concatenate, zip(*self.parts, strict=True)))

    def solve(self) -> Neurons:
        search, jacobians, direction = self.search, self.jacobians, self.pieces.direction
        jumps = np.diff(self.slopes, axis=0)
        jump_errors = np.hypot(self.slope_errors[:-1], self.slope_errors[1:])
        rows, errors = np.zeros((len(jumps), search.n_inputs)), np.full(len(jumps), np.inf)
        for start, end in self.groups:
            before, after = np.searchsorted(self.cuts, [start, end])
            if after >= len(jacobians.points):
                break
            change = jacobians.matrices[after] - jacobians.matrices[before]
            sizes = np.linalg.norm(jumps[start:end], axis=1)
            if not sizes.all():
                continue
            units = jumps[start:end] / sizes[:, None]
            covariance = np.linalg.inv(units @ units.T)
            found = (covariance / sizes[:, None] @ units) @ change
            # The line's long pieces know the slopes along it better than the Jacobians do.
            found += np.outer(1 - found @ direction, direction / (direction @ direction))
            misread = jump_errors[start:end] * np.linalg.norm(found, axis=1) * (jumps.shape[1] > 1)
            blur = np.linalg.norm([*jacobians.errors[[before, after]], *misread])
            rows[start:end] = found
            errors[start:end] = np.hypot(
                blur * np.sqrt(covariance.diagonal() / len(change)), misread
            )
        return Neurons.through(self.pieces.at(self.pieces.kinks), rows, jumps, errors)

    def revisit_narrow_pieces(self, neurons: Neurons) -> None:
        """A narrow piece costs digits, but off the line its cell opens into a wedge."""
        search, inner = self.search, np.arange(1, len(neurons))
        errors = np.where(np.isin(self.cuts, inner), self.jacobians.errors, 0.0)
        affordable = 2 + len(self.cuts) // 16
        cuts = worst(errors, goal(search) / np.sqrt(2))[:affordable]
        narrow = self.cuts[cuts]
        if search.n_outputs > 1:
            blurred = inner[worst(self.slope_errors[inner] / np.hypot(1, self.centres[inner]), 0)]
            narrow = np.union1d(narrow, blurred[: len(inner) // 4])
        if not len(narrow):
            return
        points = widen(search, neurons, self.pieces.at(self.centres[narrow]), narrow - 1, narrow)
        self._measure_slopes(neurons, narrow, points)
        if len(cuts):
            points = points[[np.flatnonzero(narrow == piece)[0] for piece in self.cuts[cuts]]]
            again = measure_jacobians(search, points, safe_steps(search, neurons, points))
            shift = radii(np.linalg.norm(again.matrices - self.jacobians.matrices[cuts], axis=2))
            trusted = (again.errors < errors[cuts]) & (shift < _JACOBIAN_SIGMAS * errors[cuts])
            for old, new in zip(self.jacobians, again, strict=True):
                old[cuts[trusted]] = new[trusted]

    def _measure_slopes(self, neurons: Neurons, narrow: Ints, points: Floats) -> None:
        search, direction = self.search, self.pieces.direction
        rates = np.abs(neurons.normals @ direction)
        reach = _SAFE_SHARE * np.min(
            np.abs(neurons.heights(points)) / np.maximum(rates, 1e-300), axis=1
        )
        if search.box is not None:
            room = (1 - np.abs(points)) / np.maximum(np.abs(direction), 1e-300)
            reach = np.minimum(reach, room.min(axis=1))
        reach = np.maximum(reach, 1e-300)
        lines, directions = np.tile(np.arange(len(points)), 2), np.tile(direction, (len(points), 1))
        values, noise = search.along(points, directions, lines, np.append(-reach, reach))
        slopes = np.subtract(*np.split(values, 2)[::-1]) / (2 * reach[:, None])
        errors, before = np.hypot(*np.split(noise, 2)) / (2 * reach), self.slope_errors[narrow]
        trusted = errors < before
        trusted[trusted] = (
            radii((slopes - self.slopes[narrow])[trusted]) < _SLOPE_SIGMAS * before[trusted]
        )
        self.slopes[narrow[trusted]] = slopes[trusted]
        self.slope_errors[narrow[trusted]] = errors[trusted]


def piece_centres(pieces: Pieces) -> tuple[Floats, Floats]:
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
    # Near-square groups are badly conditioned, the more so the larger they are.
    capacity = min(jumps.shape[1], 4 + int(_GROUP_SHARE * jumps.shape[1]))
    groups = []
    edges = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).tolist()
    for start, stop in list(pairwise(edges))[::2]:
        while start < stop:
            triangle = np.asarray(np.linalg.qr(units[start : min(stop, start + capacity)].T, "r"))
            independent = np.append(np.abs(triangle.diagonal()) > _INDEPENDENCE, False)
            most = max(1, int(np.argmin(independent)))
            least = most if start + most == stop else max(1, int(_LEAST_FILL * most))
            end = start + least + int(np.argmax(quality[start + least : start + most + 1]))
            groups.append((start, end))
            start = end
    return groups
