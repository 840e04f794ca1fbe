"""The rounding of computed values in a quantised model."""

import numpy as np

from netident.activations import Grid
from netident.model.builder import Builder
from netident.model.functions import Function
from netident.model.program import Node, Op
from netident.model.recorder import Value

_NAME, _DYNAMIC = "quantise", "quantise dynamically"
_SMALLEST_STEP = 1e-45
"""Below any step that float32 holds. It keeps a tensor of zeros from dividing by zero."""


def whole_steps(b: Builder, x: Value, low: int, high: int, name: str = _NAME) -> Value:
    """The nearest whole number from `low` to `high`, as one unit."""
    function = Function(
        f"{name} to [{low}, {high}]", lambda z: np.clip(np.rint(z), low, high), is_bounded=True
    )
    return b.unit(function, x)


def on_grid(b: Builder, x: Value, grid: Grid) -> Value:
    return whole_steps(b, x / grid.step, grid.low, grid.high) * grid.step


def dynamic_levels(
    b: Builder, x: Value, steps: int, axis: int | None = None
) -> tuple[Value, Value, Value]:
    """Levels, step and zero point, on a grid that spans zero and all values along the axis."""
    above, below = (b.unit("relu", b.max(y, axis, axis is not None)) for y in (x, -x))
    step = (above + below) * (1 / steps)
    inverse = b.power(step + _SMALLEST_STEP, -1)
    zero = whole_steps(b, below * inverse, 0, steps)
    level = whole_steps(b, x * inverse, -steps, steps, _DYNAMIC) + zero
    return level - b.unit("relu", level - steps), step, zero


def is_quantiser(node: Node) -> bool:
    return node.op is Op.UNIT and node.varies and node.detail.name.startswith(_NAME)


def is_dynamic_quantiser(node: Node) -> bool:
    """Operators that are not seen into say so in their names, in ONNX and in torch."""
    if node.op is Op.OPAQUE:
        return "dynamic" in node.detail.label.partition(" ")[0].lower()
    return is_quantiser(node) and node.detail.name.startswith(_DYNAMIC)
