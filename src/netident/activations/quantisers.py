"""The rounding of computed values in a quantised model, as activations.

They are not in the catalogue: only a reader makes them, and no method fits or recovers one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from netident.activations.activation import Activation, Grid, Line
from netident.arrays import Floats

TIE_ROOM = 1 + 2.0**-10
"""Times half a step. A runtime scales in float32, so near a tie it may take either neighbour."""
SHORT_OF_A_TIE = 0.49
"""In steps from a level. A runtime still rounds such a value to that level."""
_DYNAMIC_STEPS = 255
"""ONNX defines dynamic quantisation for uint8 only."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Quantiser(Activation):
    def image(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        if self.grid is not None:
            return self.value(low), self.value(high)
        error = TIE_ROOM / 2 * _dynamic_range(low, high)[1]
        return low - error, high + error

    def __reduce__(self) -> tuple[Callable[..., Activation], tuple[Any, ...]]:
        return (dynamic_quantiser, ()) if self.grid is None else (quantiser, (self.grid,))


def quantiser(grid: Grid) -> Activation:
    """A staircase. Its `derivative` is that of the clip that it follows, which searches can use."""
    low, high = grid.step * grid.low, grid.step * grid.high
    return _Quantiser(
        name="quantise",
        parameters=tuple(grid._asdict().items()),
        value=grid.rounded,
        derivative=lambda x: ((x > low) & (x < high)).astype(np.float64),
        second_derivative=np.zeros_like,
        slopes=(0.0, np.inf),
        tails=(Line(0.0, low), Line(0.0, high)),
        reach=max(-low, high),
        breakpoints=(low, high),
        grid=grid,
    )


@cache
def dynamic_quantiser() -> Activation:
    """Rounds each row to a grid that spans the row and zero. So it is not elementwise."""

    def value(rows: Floats) -> Floats:
        least, step = _dynamic_range(rows, rows)
        step = np.where(step > 0, step, 1.0)
        zero = np.rint(-least / step)
        return step * np.clip(np.rint(rows / step), -zero, _DYNAMIC_STEPS - zero)

    return _Quantiser(
        name="quantise_dynamically",
        value=value,
        derivative=np.ones_like,
        second_derivative=np.zeros_like,
        slopes=(-np.inf, np.inf),
        tails=(Line(1.0, 0.0), Line(1.0, 0.0)),
        breakpoints=(0.0,),
        dynamic_steps=_DYNAMIC_STEPS,
    )


def _dynamic_range(low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """The start of each row's grid, and its step."""
    least = low.min(axis=-1, keepdims=True, initial=0.0)
    return least, (high.max(axis=-1, keepdims=True, initial=0.0) - least) / _DYNAMIC_STEPS
