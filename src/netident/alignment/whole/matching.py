"""B's tensors under rearrangement, beside A's."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from netident.alignment.assignment import Moves
from netident.arrays import BLOCK_ELEMENTS, Floats, Ints, row_batches
from netident.model import Weight
from netident.model.coupling import Coupling, Group, Scaling, TensorBlock
from netident.model.coupling.blocks import Power, reordered

_KEPT_WIDE = 1 << 24
"""Weights. Up to this many are also kept in the type that products are taken in."""
_ONE_SIGN = 0.9
"""A vector with this share of its entries on one side of zero is a norm's gain."""


class Gap(NamedTuple):
    """
    Attributes:
        squares: The squared norms of A's values, of B's, and of their difference.
    """

    squares: Floats
    largest: float


class Matching:
    """Moves replace arrays and never write into them, so a copy shares what it has not changed.

    Attributes:
        ours: A's values for each of B's blocks that has a partner.
        origins: For each group, the number that each channel had in B, counted through its parents.
        factors: For the scalings that have been used, by the channels' present places.
        scalings: Those that may be used, for each group.
        children: The groups nested directly in each.
    """

    def __init__(self, coupling: Coupling, partners: Mapping[Weight, Weight], moves: Moves) -> None:
        self.coupling, self.groups = coupling, coupling.groups
        blocks = [(x, block) for x, own in coupling.blocks.items() for block in own]
        self._stored = {block: block.read(weight.read()) for weight, block in blocks}
        self._theirs = dict(self._stored)
        self.ours = {block: block.read(partners[x].read()) for x, block in blocks if x in partners}
        self.origins = {x: np.arange(x.count).reshape(x.shape) for x in self.groups}
        self.factors: dict[Scaling, Floats] = {}
        self.scalings = {
            group: [x for x in group.scalings if (moves.flip if x.is_sign else moves.rescale)]
            for group in self.groups
        }
        self.powers: dict[TensorBlock, list[tuple[Scaling, Power]]] = defaultdict(list)
        for scaling in (x for own in self.scalings.values() for x in own):
            for power in scaling.powers:
                self.powers[power.block].append((scaling, power))
        self._nested: dict[Group, list[Group]] = {group: [] for group in self.groups}
        for group in self.groups:
            for parent in group.parents:
                self._nested[parent].append(group)
        self.children = {
            group: [x for x in nested if x.parents == (*group.parents, group)]
            for group, nested in self._nested.items()
        }
        self._is_small = sum(x.size for x in self.ours.values()) <= _KEPT_WIDE
        self._wide: dict[TensorBlock, tuple[Floats, Floats]] = {}
        self.free_signs = {x: self._widest_free_sign(x) for x in self.groups}

    def _widest_free_sign(self, group: Group) -> Scaling | None:
        """The flip that the search may use. Flipping a gain would put zero between A's and B's."""

        def is_gain(power: Power) -> bool:
            values = self.ours.get(power.block)
            if values is None or values.size != group.count:
                return False
            return bool(max((values > 0).mean(), (values < 0).mean()) >= _ONE_SIGN)

        free = (x for x in self.scalings[group] if x.is_sign and not any(map(is_gain, x.powers)))
        return max(free, key=lambda x: x.size, default=None)

    def copy(self) -> Matching:
        twin = copy.copy(self)
        twin._theirs, twin._wide = dict(self._theirs), dict(self._wide)
        twin.origins, twin.factors = dict(self.origins), dict(self.factors)
        return twin

    def paired(self, group: Group) -> list[TensorBlock]:
        return [block for block in group.blocks if block in self.ours]

    def values(self, block: TensorBlock, part: tuple[slice, ...] = ()) -> tuple[Floats, Floats]:
        """A's and B's, as they stand, in float32 unless they are stored wider."""
        if block in self._wide:
            ours, theirs = self._wide[block]
            return ours[part], theirs[part]
        dtype: Any = np.float64 if self._theirs[block].itemsize == 8 else np.float32
        ours, theirs = (np.asarray(x[block][part], dtype) for x in (self.ours, self._theirs))
        for scaling, power in self.powers[block]:
            if scaling in self.factors:
                multiplier = power.of(self.factors[scaling]).astype(dtype)
                sliced = (
                    x if n > 1 else slice(None)
                    for x, n in zip(part, multiplier.shape, strict=False)
                )
                theirs = theirs * multiplier[*sliced]
        if self._is_small and not part:
            self._wide[block] = ours, theirs
        return ours, theirs

    def is_exact(self, block: TensorBlock) -> bool:
        """Whether reordering alone has made it A's."""
        ours, theirs = self.ours[block], self._theirs[block]
        if ours.dtype != theirs.dtype or any(x in self.factors for x, _ in self.powers[block]):
            return False
        bits = f"u{ours.itemsize}"
        return np.array_equal(ours.view(bits), theirs.view(bits))

    def gap(self, block: TensorBlock) -> Gap:
        squares, largest = np.zeros(3), 0.0
        height, *rest = block.shape or (1,)
        for rows in row_batches(height, math.prod(rest), BLOCK_ELEMENTS):
            ours, theirs = self.values(block, (rows,) if rows.stop - rows.start < height else ())
            gaps = ours - theirs
            squares += [np.vdot(x, x) for x in (ours, theirs, gaps)]
            largest = max(largest, float(gaps.max()), -float(gaps.min()))
        return Gap(squares, largest)

    def squared_distance(self, blocks: Iterable[TensorBlock]) -> float:
        gaps = (np.subtract(*self.values(block)) for block in blocks)
        return sum(float(np.vdot(gap, gap)) for gap in gaps)

    def reorder(self, group: Group, order: Ints) -> bool:
        """Put channel `order[..., i]` at place `i`, and say whether any moves."""
        if (order == np.arange(group.size)).all():
            return False
        for block in group.blocks:
            self._wide.pop(block, None)
            for axes in block.places(group):
                self._theirs[block] = reordered(self._theirs[block], axes, order)
        for other in (group, *self._nested[group]):
            axes = [(*other.parents, other).index(x) for x in (*group.parents, group)]
            self.origins[other] = reordered(self.origins[other], axes, order)
            for scaling in self.factors.keys() & other.scalings:
                self.factors[scaling] = reordered(self.factors[scaling], axes, order)
        return True

    def rescale(self, scaling: Scaling, factors: Floats) -> bool:
        """Multiply by these as well, and say whether that changes anything."""
        if (factors == 1).all():
            return False
        self.set_factors(scaling, self.factors.get(scaling, 1.0) * factors)
        return True

    def set_factors(self, scaling: Scaling, factors: Floats | None) -> None:
        self.factors.pop(scaling, None)
        if factors is not None and (factors != 1).any():
            self.factors[scaling] = factors
        for power in scaling.powers:
            self._wide.pop(power.block, None)

    def edits(self) -> dict[Weight, np.ndarray]:
        """The tensors that have changed, in their stored types."""
        found = {}
        for weight, blocks in self.coupling.blocks.items():
            if all(self._theirs[block] is self._stored[block] for block in blocks):
                continue
            if len(blocks) == 1:
                found[weight] = self._theirs[blocks[0]].reshape(weight.shape)
                continue
            found[weight] = np.empty(weight.shape, weight.read().dtype)
            for block in blocks:
                block.write(found[weight], self._theirs[block])
        return self.coupling.rescaled(self.factors, found)
