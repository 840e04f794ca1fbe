"""What the attributes and the constant inputs of an operator mean, for both readers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from netident.formats.tracing.operations import same_padding

RESHAPING = "Reshape", "Flatten", "Squeeze", "Unsqueeze"


class Arguments(ABC):
    """One node. `shape` is that of its first input."""

    @abstractmethod
    def get(self, attribute: str, default: Any = None) -> Any: ...

    @abstractmethod
    def numbers(self, place: int, attribute: str = "") -> Any:
        """An input that sets a shape or the like, or the attribute that it was in older opsets."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    def integers(self, place: int, attribute: str = "", default: Any = ()) -> list[int]:
        found = self.numbers(place, attribute)
        return [int(x) for x in np.ravel(default if found is None else found)]

    def new_shape(self, operator: str) -> Sequence[int]:
        """After one of `RESHAPING`. It may hold a -1."""
        shape, axis = self.shape, self.get("axis", 1)
        if operator == "Flatten":
            return math.prod(shape[:axis]), math.prod(shape[axis:])
        if operator == "Reshape":
            sizes, is_copied = self.integers(1, "shape"), not self.get("allowzero")
            return [shape[k] if n == 0 and is_copied else n for k, n in enumerate(sizes)]
        axes, like = tuple(self.integers(1, "axes")), np.broadcast_to(False, shape)
        if operator == "Unsqueeze":
            return np.expand_dims(like, axes).shape
        return like.squeeze(axes or None).shape

    def slices(self) -> list[tuple[int, int, int, int]]:
        """Of a Slice: (axis, start, end, step), as Python reads them."""
        starts, ends = self.integers(1, "starts"), self.integers(2, "ends")
        axes, steps = self.integers(3, "axes", range(len(starts))), self.integers(4)
        # Going backwards, a start before the first entry is that entry.
        starts = [max(start, -self.shape[axis]) for start, axis in zip(starts, axes, strict=True)]
        return list(zip(axes, starts, ends, steps or [1] * len(ends), strict=True))

    def pad_widths(self) -> list[tuple[int, int]]:
        """Of a Pad: what it adds before and after each axis."""
        pads, axes = self.integers(1, "pads"), self.integers(3) or range(len(self.shape))
        widths = [(0, 0)] * len(self.shape)
        for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
            widths[axis] = before, after
        return widths

    def split_sizes(self, count: int) -> list[int]:
        """Of a Split into this many parts. If they are equal, the last may be cut short."""
        length, sizes = self.shape[self.get("axis", 0)], self.integers(1, "split")
        if sizes and (len(sizes), sum(sizes)) != (count, length):
            raise ValueError(f"{count} parts of sizes {sizes} do not make up {length}")
        return sizes or [-(-length // count)] * count

    def reduced_axes(self) -> list[int]:
        if axes := self.integers(1, "axes"):
            return axes
        return [] if self.get("noop_with_empty_axes") else list(range(len(self.shape)))

    def window_steps(self, rank: int) -> tuple[Sequence[int], Sequence[int]]:
        """Of a convolution or a pool: its strides and its dilations."""
        return self.get("strides") or [1] * rank, self.get("dilations") or [1] * rank

    def window_padding(self, sizes: Sequence[int], taps: Sequence[int]) -> list[tuple[int, int]]:
        """Before and after each axis along which the window slides."""
        rank, mode = len(taps), self.get("auto_pad") or "NOTSET"
        pads = self.get("pads") or [0] * 2 * rank
        if mode in ("SAME_UPPER", "SAME_LOWER"):
            padding = same_padding(sizes, taps, *self.window_steps(rank))
            return [(b, a) if mode == "SAME_LOWER" else (a, b) for a, b in padding]
        if mode != "NOTSET" and (mode != "VALID" or any(pads)):
            raise ValueError(f"auto_pad is {mode}, and pads are {pads}")
        return list(zip(pads[:rank], pads[rank:], strict=True))
