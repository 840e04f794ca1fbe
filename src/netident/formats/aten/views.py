"""Strided views of a block of memory, as primitives.

Any view that PyTorch can make is a shape, strides and an offset. Reading those, and not the
operators that made them, needs no rule for each kind of view, and keeps writes through them right.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from netident.model import Builder, Value, indexing


class Strides(NamedTuple):
    """Where a tensor's entries lie, counted in entries."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((n - 1) * step for n, step in self._axes)

    @property
    def order(self) -> list[int]:
        """The axes along which entries differ, the slowest first."""
        moving = [axis for axis, (n, step) in enumerate(self._axes) if n > 1 and step]
        return sorted(moving, key=lambda axis: -self.strides[axis])

    @property
    def is_dense(self) -> bool:
        """Whether it holds each entry of one stretch of memory once."""
        size = 1
        for axis in reversed(self.order):
            if self.strides[axis] != size:
                return False
            size *= self.shape[axis]
        return size == self.size

    @property
    def places(self) -> np.ndarray:
        axes = np.indices(self.shape, sparse=True)
        return np.asarray(self.offset + sum(map(np.multiply, axes, self.strides)))

    @property
    def _axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))


def flat_layout(size: int, offset: int = 0) -> Strides:
    return Strides((size,), (1,), offset)


def view(b: Builder, content: Value, held: Strides, wanted: Strides) -> Value:
    """The entries at `wanted`, of a value that fills the dense layout `held`."""
    if wanted == held:
        return content
    x, wanted = (
        _in_memory_order(b, content, held),
        wanted._replace(offset=wanted.offset - held.offset),
    )
    order = wanted.order
    if wanted.size == held.size and order == sorted(order) and wanted.is_dense:
        return b.reshape(x, wanted.shape)
    if (tiling := _tiling(wanted, held.size)) is None:
        return indexing.rearrange(b, x, wanted.places)
    x = b.reshape(x, [size for size, _, _ in tiling])
    for axis, (_, start, count) in enumerate(tiling):
        x = b.slice(x, axis, start, start + count)
    x = b.transpose(
        b.reshape(x, [wanted.shape[axis] for axis in order]), np.argsort(order).tolist()
    )
    x = b.reshape(x, [n if axis in order else 1 for axis, n in enumerate(wanted.shape)])
    return b.broadcast(x, wanted.shape)


def overwrite(b: Builder, content: Value, held: Strides, target: Strides, new: Value) -> Value:
    """The memory as a vector, after `new` is written at `target`."""
    x, target = (
        _in_memory_order(b, content, held),
        target._replace(offset=target.offset - held.offset),
    )
    tiling = _tiling(target, held.size)
    if tiling is None or math.prod(count for _, _, count in tiling) != target.size:
        return indexing.put(b, b.reshape(x, (-1,)), target.places, new)
    around = [b.reshape(x, [size for size, _, _ in tiling])]
    for axis, (_, start, count) in enumerate(tiling):
        around.append(b.slice(around[-1], axis, start, start + count))
    x = b.reshape(_in_memory_order(b, new, target), around.pop().shape)
    for axis, (_, start, count) in reversed(list(enumerate(tiling))):
        before = b.slice(around[axis], axis, 0, start)
        x = b.concat([before, x, b.slice(around[axis], axis, start + count, None)], axis)
    return b.reshape(x, (-1,))


def _in_memory_order(b: Builder, x: Value, layout: Strides) -> Value:
    order = iter(layout.order)
    return b.transpose(x, [next(order) if n > 1 else k for k, n in enumerate(layout.shape)])


def _tiling(layout: Strides, size: int) -> list[tuple[int, int, int]] | None:
    """A shape for the memory in which the view is a box: each axis's size, start and count."""
    steps = [size, *(layout.strides[axis] for axis in layout.order), 1]
    if any(outer % inner for outer, inner in pairwise(steps)):
        return None
    sizes = [outer // inner for outer, inner in pairwise(steps)]
    starts = map(int, np.unravel_index(layout.offset, sizes))
    counts = [*(layout.shape[axis] for axis in layout.order), 1]
    axes = list(zip(sizes, starts, counts, strict=True))
    if any(start + count > n for n, start, count in axes):
        return None
    return [axis for axis in axes if axis[0] > 1] or [(1, 0, 1)]
