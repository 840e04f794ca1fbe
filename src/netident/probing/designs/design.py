"""Sets of points that are described compactly and produced in blocks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from netident.arrays import BATCH_ELEMENTS, CACHE_ELEMENTS, Floats, row_batches
from netident.probing.designs.shifted import ShiftedRows


class LazyRows(Protocol):
    """A matrix, which may compute its rows only when they are sliced."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Any: ...


class Part(ABC):
    """Lines with equally many points on each, numbered line by line."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int, int]:
        """Lines, points on each line, and inputs."""

    @abstractmethod
    def block(self, lines: slice, along: slice) -> Lines:
        """Some of the points on some of the lines."""

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def n_inputs(self) -> int:
        return self.shape[2]

    def blocks(self, row_size: int, elements: int = BATCH_ELEMENTS) -> Iterator[Lines]:
        """The points in order, in blocks for which `row_size` numbers a point stay small."""
        n_lines, per_line, n_inputs = self.shape
        along = min(per_line, max(1, elements // row_size))
        step = max(1, elements // max(per_line * row_size, n_inputs))
        for line in range(0, n_lines, step):
            for start in range(0, per_line, along):
                yield self.block(
                    slice(line, min(line + step, n_lines)),
                    slice(start, min(start + along, per_line)),
                )

    def first_lines(self, count: int) -> Part:
        return self.block(slice(0, count), slice(0, self.shape[1]))

    def whole(self) -> Lines:
        return self.block(slice(0, self.shape[0]), slice(0, self.shape[1]))


@dataclass(frozen=True, eq=False)
class Lines(Part):
    """The points `origins[i] + offsets[i, j] * directions[i]`.

    A matrix with a single row serves every line.
    """

    origins: Floats | ShiftedRows
    directions: LazyRows
    offsets: Floats

    @staticmethod
    def of_points(points: Floats) -> Lines:
        return Lines(points, np.zeros((1, points.shape[1])), np.zeros((1, 1)))

    @property
    def shape(self) -> tuple[int, int, int]:
        n_lines = max(len(self.origins), len(self.directions), len(self.offsets))
        return n_lines, self.offsets.shape[1], self.origins.shape[1]

    def block(self, lines: slice, along: slice) -> Lines:
        def some(rows: LazyRows) -> Any:
            return rows[lines if len(rows) > 1 else slice(1)]

        return Lines(some(self.origins), some(self.directions), some(self.offsets)[:, along])

    @property
    def are_points(self) -> bool:
        """Whether these are just their origins, as from `of_points`."""
        is_single = self.offsets.shape == (1, 1) and len(self.directions) == 1
        return is_single and not self.directions[:].any()

    def points(self) -> Floats:
        return self._spread(np.asarray(self.origins), self.directions[:])

    def project(self, matrix: Floats, shift: Floats) -> Floats:
        """`points() @ matrix.T + shift`, at the cost of two products a line."""
        if self.are_points:
            return self.origins @ matrix.T + shift
        return self._spread(self.origins @ matrix.T + shift, self.directions[:] @ matrix.T)

    def squared(self) -> Lines:
        """Points whose coordinates are at least half the squares of these."""
        origins = self.origins
        squares = origins.squares() if isinstance(origins, ShiftedRows) else origins**2
        return Lines(squares, self.directions[:] ** 2, self.offsets**2)

    def _spread(self, starts: Floats, steps: Floats) -> Floats:
        rows = np.empty((*self.shape[:2], starts.shape[1]))
        np.multiply(self.offsets[:, :, None], steps[:, None, :], out=rows)
        rows += starts[:, None, :]
        return rows.reshape(-1, starts.shape[1])


@dataclass(frozen=True, eq=False)
class Clouds(Part):
    """`count` independent points, uniform in each box in turn.

    The points follow from the raw PCG64 stream of `seed`, which NumPy promises never to change.
    """

    lows: Floats
    highs: Floats
    count: int
    seed: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.count, 1, self.lows.shape[1]

    def first_lines(self, count: int) -> Clouds:
        return replace(self, count=count)

    def block(self, lines: slice, along: slice) -> Lines:
        start, stop = lines.start, lines.stop
        stream = np.random.PCG64(self.seed).advance(start * self.n_inputs)
        points = np.empty((stop - start, self.n_inputs))
        boxes = np.arange(start, stop) % len(self.lows)
        for batch in row_batches(len(points), 4 * self.n_inputs, CACHE_ELEMENTS):
            rows, low, high = points[batch], self.lows[boxes[batch]], self.highs[boxes[batch]]
            bits = stream.random_raw(rows.shape)
            bits >>= 11
            np.multiply(bits.view(np.int64), 2.0**-53, out=rows)
            rows *= high - low
            rows += low
            np.minimum(rows, high, out=rows)
        return Lines.of_points(points)


class Design:
    """The points of some parts, one after another."""

    def __init__(self, *parts: Part) -> None:
        self.parts = parts
        self.size = sum(part.size for part in parts)
        self.n_inputs = parts[0].n_inputs

    def blocks(self, row_size: int, elements: int = BATCH_ELEMENTS) -> Iterator[Lines]:
        for part in self.parts:
            yield from part.blocks(row_size, elements)

    def batches(self) -> Iterator[Floats]:
        return (block.points() for block in self.blocks(self.n_inputs))

    def points(self) -> Floats:
        points, start = np.empty((self.size, self.n_inputs)), 0
        for batch in self.batches():
            points[start : start + len(batch)] = batch
            start += len(batch)
        return points

    def first(self, count: int) -> Design:
        """The first `count` points."""
        parts: list[Part] = []
        for part in self.parts:
            lines, along = divmod(min(count, part.size), part.shape[1])
            if lines:
                parts.append(part.first_lines(lines))
            if along:
                parts.append(part.block(slice(lines, lines + 1), slice(0, along)))
            count -= min(count, part.size)
        return Design(*parts)

    def single(self, index: int) -> Lines:
        """The block that holds just one point."""
        for part in self.parts:
            if index < part.size:
                line, along = divmod(index, part.shape[1])
                return part.block(slice(line, line + 1), slice(along, along + 1))
            index -= part.size
        raise IndexError(index)
