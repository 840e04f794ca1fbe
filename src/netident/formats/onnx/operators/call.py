"""What an operator is given, and the table in which it is entered."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from netident.activations import get_activation
from netident.formats.limits import MAX_CONSTANTS, MAX_ENTRIES, check_size
from netident.formats.onnx.arguments import Arguments
from netident.formats.onnx.nodes import OnnxNode
from netident.formats.precision import shortest_decimal
from netident.formats.tracing import NotAffineError, Signal, Traced, Tracer
from netident.formats.tracing.operations import reshape

_WEIGHT_SUFFIX = re.compile(
    r"(\.weight(_from_\w+)?|/kernel(:\d+)?)(_quantized|_DequantizeLinear_Output)?$"
)
_NODE_SUFFIX = re.compile(r"[/_](Gemm|MatMul|Conv|Conv2D)(_quant)?$")


@dataclass(frozen=True)
class DenseCall(Arguments):
    """A node with the values of its inputs.

    Attributes:
        double: Whether the model's inputs are float64.
    """

    node: OnnxNode
    values: Sequence[Any]
    opset: int
    tracer: Tracer
    double: bool

    @property
    def x(self) -> Traced:
        return self.values[0]

    @property
    def name(self) -> str:
        return self.node.name or self.node.outputs[0]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.node.attributes.get(attribute, default)

    def constant(self, position: int, attribute: str = "", default: Any = None) -> Any:
        """An input that must not depend on the data. Early opsets have it as `attribute`."""
        value = self.values[position] if position < len(self.values) else None
        if isinstance(value, Signal):
            raise NotAffineError(f'its input "{self.node.inputs[position]}" is a computed value.')
        return self.get(attribute, default) if value is None else value

    def numbers(self, place: int, attribute: str = "") -> Any:
        return self.constant(place, attribute)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape

    def operands(self) -> list[Any]:
        """The inputs of an elementwise operator, shaped so that NumPy broadcasts them rightly."""
        values = list(self.values)
        if self.opset < 7 and self.get("broadcast") and self.get("axis") is not None:
            a, b = values
            values[1] = reshape(b, b.shape + (1,) * (a.ndim - self.get("axis") % a.ndim - b.ndim))
        self.check_result(np.broadcast_shapes(*(value.shape for value in values)))
        return values

    def check_result(self, shape: Iterable[int]) -> None:
        """Refuse a result that is too large, before it is computed."""
        size = math.prod(map(int, shape))
        if size > max((value.size for value in self.values if value is not None), default=0):
            check_size([size], MAX_ENTRIES, "its result")
            if not any(isinstance(value, Signal) for value in self.values):
                check_size([size], MAX_CONSTANTS, "its result")

    def as_written(self, number: float) -> float:
        """A constant of an activation, without the noise that rounding it to float32 added."""
        return number if self.double else shortest_decimal(number)

    def parameter(self, attribute: str, default: float) -> float:
        return self.as_written(self.get(attribute, float(np.float32(default))))

    def activate(self, activation: Any) -> Traced:
        if not isinstance(self.x, Signal):
            return get_activation(activation)(self.x).astype(self.x.dtype)
        return self.tracer.activate(self.x, activation, self.name)

    @property
    def layer_name(self) -> str:
        for name in self.node.inputs[:2]:
            if _WEIGHT_SUFFIX.search(name):
                return _WEIGHT_SUFFIX.sub("", name)
        return _NODE_SUFFIX.sub("", self.node.name).strip("/")


Operator: TypeAlias = Callable[[DenseCall], Any]
OPERATORS: dict[str, Operator] = {}


def handles(*names: str) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register
