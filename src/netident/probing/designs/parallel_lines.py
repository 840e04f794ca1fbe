"""Two designs of d + 1 parallel lines, which pin down a network with one layer of kinks.

A base line crosses all hyperplanes at distinct points. The d lines around it are so near that they
cross them in the same order. `docs/reference/probes.md` has the proofs.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from netident.arrays import CACHE_ELEMENTS, Bools, Floats
from netident.errors import InputError
from netident.network import Box
from netident.numerics.exact import as_integers
from netident.probing.designs.crossings import (
    FLOAT32_BITS,
    FLOAT64_BITS,
    LineCrossings,
    find_chords,
    find_crossings,
    grid_of,
    pieces_are_sampled,
    points_are_exact,
    sample_pieces,
    snap,
)
from netident.probing.designs.design import Design, Lines
from netident.probing.designs.kinks import Kinks
from netident.probing.designs.region import power_of_two
from netident.probing.designs.shifted import ShiftedRows

MAX_INPUTS = 8192
"""The d lines have d coordinates each, so running them takes time in the square of this."""
_CANDIDATES, _TRIED = 192, 4
"""Base lines are scored in one product, but trying one means building the whole design."""
_SPEED = 16
"""The typical entry of a direction: small, to leave bits for the offsets."""
_MAX_NUDGES = 40
"""Rounds of moving the samples whose chords are in doubt. If some still are, the line is given
up."""
_PROJECTIONS = 12
"""Alternately onto the wanted crossings and into the box. Only a good candidate is needed."""
_BOX_SPREADS = (1.0, 1 / 4, 1 / 32)
"""Shares of the usual shifts, tried in turn until the surrounding lines fit in a box too."""


class ParallelLines(NamedTuple):
    """Lines that share their direction, which has shape (1, inputs)."""

    origins: ShiftedRows
    direction: Floats
    offsets: Floats

    def in_units(self, units: Floats) -> Lines:
        return Lines(self.origins.scaled(units), self.direction * units, self.offsets)

    @property
    def ends(self) -> Lines:
        """The first and the last point of each line."""
        return Lines(self.origins, self.direction, self.offsets[:, [0, -1]])

    def as_one_line(self) -> tuple[Floats, Floats, Floats]:
        """All entries in single rows, so that a grid that suits them suits each line."""
        return self.origins.entries()[None], self.direction, self.offsets.reshape(1, -1)


class BaseLine(NamedTuple):
    """A line, and the share of the longest safe shifts at which others surround it."""

    origin: Floats
    direction: Floats
    spread: float


def parallel_lines(
    kinks: Kinks, box: Box | None, rng: np.random.Generator, *, compact: bool
) -> tuple[Design, int] | None:
    """A checked design and the bits that its points need; None if none was found.

    It has 2(m + 1)(d + 1) points, or (m + 1)(d + 2) if `compact`. One input takes 2(m + 1).
    """
    if (n_inputs := kinks.normals.shape[1]) > MAX_INPUTS:
        raise InputError(f"Probes on lines take up to {MAX_INPUTS:,} inputs, not {n_inputs:,}.")
    scaled, units, centre = kinks.in_natural_units(box)
    box = box and Box(box.low / units, box.high / units)
    bases = list(_base_lines(scaled, centre, box, rng))
    for bits in (FLOAT32_BITS, FLOAT64_BITS):
        for base in bases:
            if parts := _build(scaled, base, box, bits, rng, compact=compact or not len(kinks)):
                return Design(*(part.in_units(units) for part in parts)), bits
    return None


def _base_lines(
    kinks: Kinks, centre: Floats, box: Box | None, rng: np.random.Generator
) -> Iterator[BaseLine]:
    """Lines that cross every hyperplane steeply and far from the others, the best first."""
    count, n_inputs = kinks.normals.shape
    lengths = np.linalg.norm(kinks.normals, axis=1)
    normals, biases = kinks.normals / lengths[:, None], (kinks.biases - kinks.levels) / lengths
    left, values, right = np.linalg.svd(normals, full_matrices=False)
    gains = values / (values**2 + 10 ** rng.uniform(-6, 0, (_CANDIDATES, 1)))

    def solve(changes: Floats) -> Floats:
        return (changes @ left * gains) @ right

    # Entries of one size, so that each weight counts about as much in the outputs as any other.
    shape = (_CANDIDATES, n_inputs)
    directions = rng.choice([-1.0, 1.0], shape) * rng.uniform(0.6, 1.4, shape)
    speeds = directions @ normals.T
    directions += solve(np.copysign(np.maximum(1 - np.abs(speeds), 0), speeds))
    directions = np.round(_SPEED * directions)
    speeds = directions @ normals.T
    wanted = rng.permuted(np.tile(np.linspace(-1, 1, count), (_CANDIDATES, 1)), axis=1) / _SPEED
    origins = centre + rng.normal(size=shape) * rng.choice([0.0, 0.3, 1.0], (_CANDIDATES, 1))
    if box is None:
        origins -= solve(origins @ normals.T + biases + wanted * speeds)
    else:
        # The origin takes a share of the box, and leaves the rest for the line to run through.
        shares = rng.uniform(0.2, 0.95, (_CANDIDATES, 1))
        inner = Box(centre - shares * box.radius, centre + shares * box.radius)
        wanted *= (1 - shares) / 2
        for _ in range(_PROJECTIONS):
            origins = inner.clip(origins - solve(origins @ normals.T + biases + wanted * speeds))

    crossings = find_crossings(kinks, origins, directions)
    chords = find_chords(box, origins, directions)
    gaps = np.diff(crossings.offsets, axis=1, prepend=chords[:, :1], append=chords[:, 1:])
    room = np.minimum(np.minimum(gaps[:, :-1], gaps[:, 1:]), 1 / _SPEED)
    room *= np.abs(np.take_along_axis(speeds, crossings.order, 1))
    origin_sizes, speed = (np.linalg.norm(x, axis=1, keepdims=True) for x in (origins, directions))
    sizes = np.sqrt(n_inputs) + origin_sizes + speed * np.abs(crossings.offsets)
    scores = (room / sizes).min(axis=1, initial=1.0) * directions.any(axis=1)
    for spread in _BOX_SPREADS if box else (1.0,):
        for best in np.argsort(-scores)[:_TRIED]:
            if scores[best] > 0:
                yield BaseLine(origins[best], directions[best], spread)


def _surround(kinks: Kinks, base: BaseLine, *, compact: bool) -> ShiftedRows:
    """The origins of the base line and of the d lines around it; of none around it if d is 1.

    All but the last shift along one axis each, and the last goes back along all those axes, so the
    base line is a weighted mean of the others. In the compact design the weights are equal.
    """
    n_inputs = len(base.origin)
    axes = np.delete(np.arange(n_inputs), np.abs(base.direction).argmax())
    offsets, _, order = (
        x[0] for x in find_crossings(kinks, base.origin[None], base.direction[None])
    )
    drifts = (kinks.normals / (kinks.normals @ base.direction)[:, None])[order]

    def longest(drift: Floats) -> Floats:
        """How far to shift for no gap to shrink by half, and no crossing to run far."""
        closing = np.abs(np.diff(drift, axis=0)) / np.diff(offsets)[:, None]
        running = np.abs(drift) / (np.abs(offsets)[:, None] + 1 / _SPEED)
        return 0.5 / np.vstack([closing, running]).max(axis=0, initial=0.5)

    out = longest(drifts)[axes]
    share = longest(drifts[:, axes] @ out[:, None])
    rows = np.append(np.arange(1, n_inputs), np.full(len(axes), n_inputs))
    shifts = base.spread * np.append(out * share if compact else out, -out * share)
    return ShiftedRows(base.origin, n_inputs + (n_inputs > 1), rows, np.tile(axes, 2), shifts)


def _build(
    kinks: Kinks,
    base: BaseLine,
    box: Box | None,
    bits: int,
    rng: np.random.Generator,
    *,
    compact: bool,
) -> list[ParallelLines] | None:
    """The base line, the lines around it, and for the default design the lines far out."""
    direction = base.direction[None]
    origins = _surround(kinks, base, compact=compact)
    rough = sample_pieces(find_crossings(kinks, origins, direction), direction)
    grid = 2 * grid_of(*ParallelLines(origins, direction, rough).as_one_line(), bits).item()
    if not grid <= 1:
        # Counted in grid steps, larger points could overflow float32 or int64.
        return None
    # In the compact design, the shifts back are those out, and so they stay.
    shifts = np.sign(origins.shifts) * np.maximum(np.abs(snap(origins.shifts, grid)), grid)
    origins = replace(origins, base=snap(base.origin, grid), shifts=shifts)

    crossings = find_crossings(kinks, origins, direction)
    offsets = snap(sample_pieces(crossings, direction, find_chords(box, origins, direction)), grid)
    if not (
        (crossings.order == crossings.order[0]).all()
        and pieces_are_sampled(crossings, offsets).all()
    ):
        return None
    parts = [ParallelLines(origins[:1], direction, offsets[:1])]
    around = ParallelLines(origins[1:], direction, offsets[1:])
    if len(origins) > 1 and compact:
        thinned = _thin(kinks, around, LineCrossings._make(x[1:] for x in crossings), grid, rng)
        if thinned is None:
            return None
        parts.append(around._replace(offsets=thinned))
    elif len(origins) > 1:
        # The base line gives the slopes of the outer pieces, so one sample on each will do.
        parts += [around._replace(offsets=offsets[1:, 1:-1]), _far_out(parts[0], box)]
    exact = all(points_are_exact(*part.as_one_line(), bits).all() for part in parts)
    return parts if exact and (box is None or all(_inside(part, box) for part in parts)) else None


def _inside(lines: ParallelLines, box: Box) -> bool:
    ends = (block.points() for block in lines.ends.blocks(len(box.low), CACHE_ELEMENTS))
    return all(((box.low <= points) & (points <= box.high)).all() for points in ends)


def _far_out(base: ParallelLines, box: Box | None) -> ParallelLines:
    """The two ends of the base line, moved far along each axis. The proof needs none of these.

    One input then outweighs all others in the sums, so that a tiny change of one of its weights
    stands out from their rounding. Every neuron is active at one of the ends.
    """
    ends, offsets, origin = base.ends.points(), base.ends.offsets, base.origins.base
    if box is None:
        distances = power_of_two(np.abs(ends).max() * np.sqrt(len(origin)))
    else:
        down, up = box.low - ends.min(axis=0), box.high - ends.max(axis=0)
        distances = 0.9 * np.where(up > -down, up, down)
    axes = np.arange(len(origin))
    origins = ShiftedRows(origin, len(axes), axes, axes, distances * np.ones(len(axes)))
    rough = ParallelLines(origins, base.direction, offsets)
    grid = 2 * grid_of(*rough.as_one_line(), FLOAT32_BITS).item()
    origins = replace(origins, base=snap(origin, grid), shifts=snap(origins.shifts, grid))
    return ParallelLines(origins, base.direction, snap(offsets, grid))


def _thin(
    kinks: Kinks,
    lines: ParallelLines,
    crossings: LineCrossings,
    grid: float,
    rng: np.random.Generator,
) -> Floats | None:
    """One offset just before each crossing and one after the last, with no chord that could lie."""
    low, high = crossings.offsets - crossings.errors, crossings.offsets + crossings.errors
    lead = (low[:, 1:] - high[:, :-1]).min(initial=1 / _SPEED) / lines.origins.shape[1]
    before = snap(crossings.offsets - lead * rng.uniform(0.5, 0.7, low.shape), grid)
    offsets = np.hstack([before, lines.offsets[:, -1:]])
    for _ in range(_MAX_NUDGES):
        doubtful = _chords_are_dyadic(kinks, lines, crossings, offsets, grid)
        if not doubtful.any():
            before = offsets[:, :-1]
            return offsets if ((before < low) & (high - before < 0.99 * lead)).all() else None
        offsets[:, :-1] -= grid * doubtful
        if not (high - offsets[:, :-1] < lead).all():
            break
    return None


def _chords_are_dyadic(
    kinks: Kinks, lines: ParallelLines, crossings: LineCrossings, offsets: Floats, grid: float
) -> Bools:
    """Whether the chord over each crossing may have a power of two as its slope's denominator.

    The base line fixes a rival's slope jumps, and they are such fractions. A chord with any other
    slope therefore spans one of the rival's kinks.
    """
    order = crossings.order[0]
    planes = as_integers(np.column_stack([kinks.normals, kinks.biases, kinks.levels])[order])
    normals, per_unit = planes[:, :-2], max(1, round(1 / grid))
    origins = lines.origins
    base, shifts, steps = (
        np.round(x * per_unit).astype(np.int64) for x in (origins.base, origins.shifts, offsets)
    )
    direction = np.round(lines.direction[0]).astype(np.int64)
    first = normals @ base.astype(object) + (planes[:, -2] - planes[:, -1]) * per_unit
    heights = np.tile(first, (len(origins), 1))
    for line, axis, shift in zip(origins.rows, origins.axes, shifts.tolist(), strict=True):
        heights[line] += normals[:, axis] * shift
    heights += steps[:, :-1].astype(object) * (normals @ direction.astype(object))
    runs = np.maximum(np.diff(steps, axis=1), 1)
    odd_parts = (runs // (runs & -runs)).astype(object)
    return heights * kinks.numerators[order] % odd_parts == 0
