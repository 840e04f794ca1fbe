"""Groups of interchangeable channels, and the parts of tensors in which they lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats, Ints
from netident.model.coupling.factors import Stretch
from netident.model.weights import Weight


class ChannelReader(NamedTuple):
    """A node that sums over a group's channels, or takes their maximum or softmax."""

    node: int
    operands: tuple[int, ...]


class Power(NamedTuple):
    """An axis of a block, and the power of a channel's scale that multiplies it."""

    block: TensorBlock
    axis: int
    exponent: float

    @property
    def axes(self) -> list[int]:
        """Those of the group's parents, and then its own."""
        group = self.block.groups[self.axis]
        assert group is not None
        return [*map(self.block.groups.index, group.parents), self.axis]

    def of(self, factors: Floats) -> Floats:
        """What multiplies the block, given a factor for each channel."""
        return spread(factors**self.exponent, self.axes, len(self.block.groups))


@dataclass(frozen=True, eq=False)
class Scaling:
    """A symmetry with one free number for each channel of a group: positive, or else a sign.

    Attributes:
        powers: The first is changed by no other scaling of this kind in the group.
        units: The activations whose argument it changes, by node, each with the exponent.
    """

    group: Group = field(repr=False)
    is_sign: bool
    powers: tuple[Power, ...]
    units: dict[int, float]

    @property
    def size(self) -> int:
        """The weights that it changes."""
        return sum(math.prod(power.block.shape) for power in self.powers)


@dataclass(eq=False)
class Group:
    """Channels that can be put in any order, if every block follows.

    Attributes:
        parents: The groups that it is nested in, the outermost first. The channels of each
            attention head, or of each group of a convolution, have an order of their own.
        pinned: Why its order is fixed after all. It may still have scalings.
        units: The nodes that apply an activation to it.
    """

    name: str
    size: int
    pinned: str | None
    parents: tuple[Group, ...] = field(default=(), repr=False)
    blocks: list[TensorBlock] = field(default_factory=list, repr=False)
    readers: list[ChannelReader] = field(default_factory=list, repr=False)
    units: list[int] = field(default_factory=list, repr=False)
    scalings: list[Scaling] = field(default_factory=list, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return *(parent.size for parent in self.parents), self.size

    @property
    def count(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class TensorBlock:
    """A part of a tensor, seen with one array axis for each of its factors.

    A fused projection is three blocks, each with the axes (heads, channels, inputs).

    Attributes:
        weight: None for a computed tensor.
        stretches: Where it lies along each axis of the tensor.
        groups: For each of its own axes. None where nothing can move.
    """

    weight: Weight | None
    stretches: tuple[Stretch, ...] = field(repr=False)
    groups: tuple[Group | None, ...]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(x.size for stretch in self.stretches for x in stretch.leaves)

    @property
    def positions(self) -> tuple[Ints, ...]:
        """For each axis of the tensor, the indices, with an axis for each factor in it."""
        return tuple(stretch.indices for stretch in self.stretches)

    def read(self, array: np.ndarray) -> np.ndarray:
        """A view. Axes in front of the tensor's own, such as draws, stay in front."""
        extra = array.ndim - len(self.stretches)
        starts = (0,) * extra + tuple(stretch.start for stretch in self.stretches)
        corner = np.asarray(array[tuple(slice(start, None) for start in starts)])
        pairs = zip(self.stretches, array.strides[extra:], strict=True)
        strides = *array.strides[:extra], *(n * stride for x, stride in pairs for n in x.steps)
        return np.lib.stride_tricks.as_strided(corner, array.shape[:extra] + self.shape, strides)

    def write(self, array: np.ndarray, values: np.ndarray) -> None:
        self.read(array)[...] = values

    def places(self, group: Group) -> list[list[int]]:
        """For each axis that runs over the group: those of its parents, and then that one."""
        own = [k for k, other in enumerate(self.groups) if other is group]
        return [[*map(self.groups.index, group.parents), k] for k in own]


def reordered(values: np.ndarray, axes: Sequence[int], order: Ints) -> np.ndarray:
    """With the last of these axes in an order that depends on the others."""
    if len(axes) == 1:
        return values.take(order, axes[0])
    if list(axes) == list(range(first := axes[0], first + len(axes))):  # Far quicker than below.
        starts = np.arange(0, order.size, order.shape[-1]).reshape(*order.shape[:-1], 1)
        flat = values.reshape(*values.shape[:first], order.size, *values.shape[axes[-1] + 1 :])
        return flat.take(starts + order, first)
    front = range(len(axes))
    parents = np.indices(order.shape, sparse=True)[:-1]
    return np.moveaxis(np.moveaxis(values, axes, front)[*parents, order], front, axes)


def spread(numbers: np.ndarray, axes: Sequence[int], rank: int) -> np.ndarray:
    """One number for each channel, shaped to multiply a block."""
    sizes = dict(zip(axes, numbers.shape, strict=True))
    in_order = numbers.transpose(sorted(range(len(axes)), key=axes.__getitem__))
    return in_order.reshape([sizes.get(k, 1) for k in range(rank)])


def as_rows(values: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """One row for each channel."""
    count = math.prod(values.shape[k] for k in axes)
    rest = (k for k in range(values.ndim) if k not in axes)
    return values.transpose(*axes, *rest).reshape(count, -1)
