"""The structure of axes, as products and concatenations of factors that can be identified.

A factor is a set of indices that can be put in any order, if that is done wherever it occurs. A
reshape splits one into a product, a slice cuts it into a concatenation, and an operation on two
tensors identifies their factors. Whatever does not fit is frozen, which is always safe.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

INHERENT = "it runs over inputs, outputs or positions"
"""The one reason for freezing a factor that is not worth reporting."""


class Factor:
    """A node of a union-find forest. A root is either a leaf or made of `parts`.

    Attributes:
        pinned: Why its order is fixed.
        is_frozen: Whether it has no symmetry at all, so that nothing more is tracked.
    """

    __slots__ = "is_concatenation", "is_frozen", "link", "parts", "pinned", "size"

    def __init__(self, size: int, pinned: str | None = None, *, is_frozen: bool = False) -> None:
        self.size, self.pinned, self.is_frozen = size, pinned, is_frozen
        self.link: Factor | None = None
        self.parts: tuple[Factor, ...] = ()
        self.is_concatenation = False

    @property
    def root(self) -> Factor:
        root = self
        while root.link is not None:
            root = root.link
        if root is not self:
            self.link = root
        return root


class Occurrence:
    """A factor in one tensor. It has an exponent of its own in each scale symmetry."""

    __slots__ = "_factor", "_parts", "size"

    def __init__(self, factor: Factor, parts: Sequence[Occurrence] = ()) -> None:
        self._factor, self._parts, self.size = factor, tuple(parts), factor.size

    @property
    def factor(self) -> Factor:
        return self._factor.root

    @property
    def parts(self) -> tuple[Occurrence, ...]:
        if not self._parts:
            self._parts = tuple(map(Occurrence, self.factor.parts))
        return self._parts


Axis: TypeAlias = tuple[Occurrence, ...]
"""A product, with the slowest factor first."""


class Equation(NamedTuple):
    """At each index of some identified axes, their exponents times these numbers add up to zero."""

    terms: tuple[tuple[float, Axis], ...]
    binds: Literal["both", "scales", "signs"] = "both"


class Stretch(NamedTuple):
    """The indices `start + sum(index * step)` of an axis, over which its factors are the same."""

    start: int
    leaves: tuple[Occurrence, ...]
    steps: tuple[int, ...]

    @property
    def indices(self) -> np.ndarray:
        grid = np.indices([x.size for x in self.leaves], sparse=True)
        return np.asarray(self.start + sum(map(np.multiply, grid, self.steps)))


def new_axis(size: int, pinned: str | None = None) -> Axis:
    return (Occurrence(Factor(size, pinned)),) if size != 1 else ()


def frozen_axis(size: int, reason: str = INHERENT) -> Axis:
    return (Occurrence(Factor(size, reason, is_frozen=True)),) if size != 1 else ()


def same_factors(axis: Axis) -> Axis:
    """With exponents of its own."""
    return tuple(Occurrence(x.factor) for x in axis)


def unlinked(axis: Sequence[Occurrence]) -> Axis:
    """New factors with the same structure and pins."""

    def copy(x: Occurrence) -> Occurrence:
        factor = x.factor
        if not factor.parts:
            return Occurrence(Factor(x.size, factor.pinned, is_frozen=factor.is_frozen))
        parts = [part for _, part in _segments(x)] if factor.is_concatenation else x.parts
        return _compound(unlinked(parts), is_concatenation=factor.is_concatenation)

    return tuple(map(copy, axis))


def size_of(axis: Sequence[Occurrence]) -> int:
    return math.prod(x.size for x in axis)


def atoms(axis: Sequence[Occurrence]) -> Axis:
    """The same product, of leaves and concatenations only."""
    found: list[Occurrence] = []
    for x in axis:
        if x.parts and not x.factor.is_concatenation:
            found += atoms(x.parts)
        elif x.size != 1:
            found.append(x)
    return tuple(found)


def leaves(axis: Sequence[Occurrence]) -> Iterator[Occurrence]:
    stack = list(axis)
    while stack:
        if (x := stack.pop()).parts:
            stack += x.parts
        elif x.size != 1:
            yield x


def is_frozen(axis: Sequence[Occurrence]) -> bool:
    return all(x.factor.is_frozen for x in leaves(axis))


def pin(axis: Sequence[Occurrence], reason: str, *, freeze: bool = False) -> None:
    for factor in (x.factor for x in leaves(axis)):
        factor.is_frozen |= freeze
        if factor.pinned is None or reason == INHERENT:
            factor.pinned = reason


def freeze(axis: Sequence[Occurrence], reason: str = INHERENT) -> Axis:
    """Returns one factor that stands for the whole axis."""
    pin(axis, reason, freeze=True)
    return frozen_axis(size_of(axis), reason)


def _compound(parts: Sequence[Occurrence], *, is_concatenation: bool) -> Occurrence:
    if len(parts) == 1:
        return parts[0]
    factor = Factor(sum(x.size for x in parts) if is_concatenation else size_of(parts))
    factor.parts, factor.is_concatenation = tuple(x.factor for x in parts), is_concatenation
    return Occurrence(factor, parts)


def concatenated(axes: Sequence[Axis]) -> Axis:
    parts = [_compound(axis, is_concatenation=False) for axis in axes]
    return atoms([_compound(parts, is_concatenation=True)])


def _segments(x: Occurrence) -> Iterator[tuple[int, Occurrence]]:
    """The parts of a concatenation, however deeply nested, each with its first index."""
    stack, start = [x], 0
    while stack:
        if (part := stack.pop()).factor.is_concatenation:
            stack += reversed(part.parts)
        else:
            yield start, part
            start += part.size


def _divide(leaf: Occurrence, sizes: Sequence[int], *, is_concatenation: bool) -> Axis:
    factor = leaf.factor
    parts = tuple(Factor(n, factor.pinned, is_frozen=factor.is_frozen) for n in sizes)
    if factor.is_frozen:  # Positions are cut in many ways, and none of them matters.
        return tuple(map(Occurrence, parts))
    factor.parts, factor.is_concatenation = parts, is_concatenation
    return leaf.parts


def stretches(axis: Sequence[Occurrence]) -> list[Stretch]:
    found = [Stretch(0, (), ())]
    step = size_of(axis)
    for x in atoms(axis):
        step //= max(1, x.size)
        own = [Stretch(0, (x,), (1,))]
        if x.parts and is_frozen([x]):
            own = [Stretch(0, frozen_axis(x.size), (1,))]
        elif x.parts:
            own = [y._replace(start=y.start + at) for at, p in _segments(x) for y in stretches([p])]
        found = [
            Stretch(
                outer.start + inner.start * step,
                outer.leaves + inner.leaves,
                outer.steps + tuple(n * step for n in inner.steps),
            )
            for outer in found
            for inner in own
        ]
    return found


class Unifier:
    """The steps that refine factors.

    Attributes:
        equations: What the steps so far demand of the exponents.
        misfit: The reason to give for what has to be frozen.
    """

    def __init__(self) -> None:
        self.equations: list[Equation] = []
        self.misfit = INHERENT

    def _give_up(self, axis: Sequence[Occurrence]) -> Axis:
        return freeze(axis, INHERENT if is_frozen(axis) else self.misfit)

    def split(self, axis: Axis, size: int) -> tuple[Axis, Axis]:
        """An outer axis, and an inner one of this size."""
        outer, inner = atoms(axis), Axis()
        while size > 1:
            *rest, last = outer
            if size % last.size == 0:
                outer, inner, size = tuple(rest), (last, *inner), size // last.size
            elif last.size % size == 0:
                first, second = self._split_atom(last, size)
                return (*rest, *first), (*second, *inner)
            else:
                outer = *rest[:-1], *self._give_up(outer[-2:])
        return outer, inner

    def _split_atom(self, x: Occurrence, size: int) -> tuple[Axis, Axis]:
        if not x.parts:
            outer, inner = _divide(x, [x.size // size, size], is_concatenation=False)
            return (outer,), (inner,)
        starts = [start for start, _ in _segments(x)]
        ends = {x.size, *(n - n % size for n in starts), *(n + -n % size for n in starts)}
        halves = [self.split(self.cut((x,), a, b), size) for a, b in pairwise(sorted(ends))]
        for _, other in halves[1:]:
            self.equate(halves[0][1], other)
        return concatenated([first for first, _ in halves]), halves[0][1]

    def cut(self, axis: Axis, start: int, stop: int) -> Axis:
        """These indices, which no reordering may then leave."""
        axis = atoms(axis)
        if stop - start == size_of(axis):
            return axis
        first, rest = axis[0], axis[1:]
        step = size_of(rest)
        if start % step == 0 and stop % step == 0:
            return *self._cut_atom(first, start // step, stop // step), *rest
        if (row := start // step) == (stop - 1) // step:
            self._cut_atom(first, row, row + 1)
            return self.cut(rest, start - row * step, stop - row * step)
        return self.cut((*self._give_up(axis[:2]), *axis[2:]), start, stop)

    def _cut_atom(self, x: Occurrence, start: int, stop: int) -> Axis:
        if not x.parts:
            sizes = [n for n in (start, stop - start, x.size - stop) if n]
            return atoms([_divide(x, sizes, is_concatenation=True)[bool(start)]])
        return concatenated([
            self.cut((part,), max(0, start - at), min(part.size, stop - at))
            for at, part in list(_segments(x))
            if at < stop and start < at + part.size
        ])  # fmt: skip

    def unify(self, first: Axis, second: Axis) -> None:
        """From now on the two are reordered alike."""
        while (first := atoms(first)) and (second := atoms(second)):
            if first[-1].size < second[-1].size:
                first, second = second, first
            second, inner = self.split(second, first[-1].size)
            self._identify(first[-1], atoms(inner))
            first = first[:-1]

    def _identify(self, x: Occurrence, other: Axis) -> None:
        factor = x.factor
        if len(other) == 1 and other[0].factor is factor:
            return
        if not x.parts:
            if factor.pinned is not None:
                pin(other, factor.pinned, freeze=factor.is_frozen)
            factor.link = _compound(other, is_concatenation=False).factor
        elif not factor.is_concatenation:
            self.unify((x,), other)
        elif len(other) == 1 and not other[0].parts:
            self._identify(other[0], (x,))
        else:
            for at, part in list(_segments(x)):
                self.unify((part,), self.cut(other, at, at + part.size))

    def equate(self, first: Axis, second: Axis) -> None:
        """The two are reordered and rescaled alike."""
        self.unify(first, second)
        self.equations.append(Equation(((1, first), (-1, second))))
