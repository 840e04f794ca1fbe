"""The inputs on which two models are compared: paired ports, free axes, and ranges of values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

import ml_dtypes  # noqa: F401 (gives NumPy the name "bfloat16")
import numpy as np

from netident.model import FreeAxis, InputPort, Tensors
from netident.model.ranges import Range

Pattern: TypeAlias = Literal["full", "padded", "holes", "left"]
PATTERNS: tuple[Pattern, ...] = ("full", "padded", "holes")
AxisSizes: TypeAlias = Mapping[str, int]
Magnitudes: TypeAlias = Mapping[str, tuple[float, float | np.ndarray]]
"""For real inputs by name: the mean, and the deviation of all entries or of each."""

_PADDING = 3
"""Positions at most. A row with nothing to attend to has no agreed value, and more would give
one inside a sliding window."""


class InputValues(NamedTuple):
    """What one input holds.

    Attributes:
        role: "real" has this `first` for its mean and `second` for its deviation. "whole" runs
            from `first` to `second`. A "mask" is `first` where it keeps a position, which it
            does at one end. "held" is `first` everywhere, and "counting" counts the positions.
    """

    role: Literal["real", "whole", "mask", "held", "counting"]
    first: float = 0.0
    second: float = 1.0


@dataclass(frozen=True)
class Variable:
    """One input, as each model takes it. Either port is None if only the other model has it.

    Attributes:
        shape: With the name of a free axis in place of its size.
        order: How B's axes are taken from A's, if they differ.
    """

    name: str
    ports: tuple[InputPort | None, InputPort | None]
    shape: tuple[int | str, ...]
    values: InputValues = InputValues("real")  # noqa: RUF009 (it is immutable)
    order: tuple[int, ...] | None = None

    @property
    def is_right_padded(self) -> bool:
        return any(port.is_right_padded for port in self.ports if port is not None)

    def shape_at(self, sizes: AxisSizes) -> tuple[int, ...]:
        return tuple(sizes[n] if isinstance(n, str) else n for n in self.shape)

    def representable(self, x: np.ndarray) -> np.ndarray:
        """Numbers that both models' types hold exactly."""
        for port in filter(None, self.ports):
            x = np.asarray(x).astype(port.dtype)
        return x.astype(np.float64)

    def draw(
        self, sizes: AxisSizes, rng: np.random.Generator, pattern: Pattern, scale: float
    ) -> np.ndarray:
        shape, (role, first, second) = self.shape_at(sizes), self.values
        if role == "real":
            return self.representable(first + scale * second * rng.standard_normal(shape))
        if role == "whole":
            return np.asarray(rng.integers(int(first), int(second) + 1, shape), dtype=np.float64)
        if role == "counting":
            return np.broadcast_to(np.arange(float(shape[-1])), shape)
        dropped = np.zeros(shape, dtype=bool)
        if role == "mask" and shape and pattern != "full":
            length = shape[-1]
            if pattern in ("padded", "left") or self.is_right_padded:
                counts = rng.integers(1, _PADDING + 1, (*shape[:-1], 1))
                dropped = np.arange(length) >= length - counts
            else:
                dropped = rng.random(shape) < 0.4
                dropped[..., rng.integers(length)] = True
                dropped[..., rng.integers(_PADDING + 1) :: _PADDING + 1] = False
            dropped[..., 0] = False
            dropped = dropped[..., ::-1] if self._is_mirrored(pattern) else dropped
        return np.where(dropped, 1 - first, first)

    def _is_mirrored(self, pattern: Pattern) -> bool:
        return pattern == "left" and self.values.role == "mask" and not self.is_right_padded

    def bounds(self, sizes: AxisSizes, pattern: Pattern) -> Range | None:
        shape, (role, first, second) = (1, *self.shape_at(sizes)), self.values
        if role == "real":
            return None
        if role in ("held", "counting"):
            fixed = self.draw(sizes, np.random.default_rng(0), "full", 1.0)[None]
            return fixed, fixed
        low, high = np.full(shape, float(first)), np.full(shape, float(second))
        if role == "mask":
            low[..., 1:], high[..., 0], high[..., 1:] = 0, first, 1
        return (low[..., ::-1], high[..., ::-1]) if self._is_mirrored(pattern) else (low, high)

    def for_side(self, side: int, x: np.ndarray) -> np.ndarray:
        """With or without a first axis of draws."""
        if side == 0 or self.order is None:
            return x
        extra = x.ndim - len(self.order)
        return x.transpose(*range(extra), *(k + extra for k in self.order))


@dataclass(frozen=True)
class Domain:
    """
    Attributes:
        axes: The free ones.
        sizes: For each of them, a size that both models take.
        remarks: What the pairing left out or assumed.
    """

    variables: tuple[Variable, ...]
    axes: Mapping[str, FreeAxis]
    sizes: AxisSizes
    remarks: tuple[str, ...] = ()

    @property
    def batch_axes(self) -> set[str]:
        firsts = {x.shape[0] for x in self.variables if len(x.shape) > 1}
        named = {name for name in self.axes if "batch" in name.lower()}
        return named or {name for name in self.axes if name in firsts}

    @property
    def length_axes(self) -> list[str]:
        return [name for name in self.axes if name not in self.batch_axes]

    def has(self, role: str) -> bool:
        return any(x.values.role == role for x in self.variables)

    def with_values(self, values: Mapping[str, InputValues]) -> "Domain":
        changed = (replace(x, values=values.get(x.name, x.values)) for x in self.variables)
        return replace(self, variables=tuple(changed))

    def shapes(self, sizes: AxisSizes) -> dict[str, tuple[int, ...]]:
        return {x.name: x.shape_at(sizes) for x in self.variables}

    def entries(self, sizes: AxisSizes) -> int:
        return max(math.prod(shape) for shape in self.shapes(sizes).values())

    def draw(
        self,
        sizes: AxisSizes,
        rng: np.random.Generator,
        pattern: Pattern = "full",
        scale: float = 1.0,
        magnitudes: Magnitudes | None = None,
    ) -> dict[str, np.ndarray]:
        """One input, in float64 and by the variables' names."""
        point = {x.name: x.draw(sizes, rng, pattern, scale) for x in self.variables}
        for x in self.variables:
            if magnitudes and x.name in magnitudes:
                (mean, deviation), shape = magnitudes[x.name], x.shape_at(sizes)
                point[x.name] = x.representable(mean + deviation * rng.standard_normal(shape))
        return point

    def feed(self, side: int, point: Tensors) -> dict[str, np.ndarray]:
        """An input, or a stack of draws, in one model's own names and types."""
        return {
            port.name: np.array(x.for_side(side, np.asarray(point[x.name])), port.dtype, order="C")
            for x in self.variables
            if (port := x.ports[side]) is not None
        }

    def bounds(self, side: int, sizes: AxisSizes, pattern: Pattern = "full") -> dict[str, Range]:
        found = ((x, x.ports[side], x.bounds(sizes, pattern)) for x in self.variables)
        return {
            port.name: (x.for_side(side, ends[0]), x.for_side(side, ends[1]))
            for x, port, ends in found
            if port is not None and ends is not None
        }


def stacked(points: Sequence[Tensors]) -> dict[str, np.ndarray]:
    return {name: np.stack([point[name] for point in points]) for name in points[0]}
