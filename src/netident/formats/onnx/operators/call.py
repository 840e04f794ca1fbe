"""What an operator is given, and the table in which it is entered."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from netident.activations import get_activation
from netident.formats.limits import MAX_ENTRIES, check_size
from netident.formats.onnx.nodes import Node
from netident.formats.precision import shortest_decimal
from netident.formats.tracing import NotAffineError, Signal, Tracer, Value

_WEIGHT_SUFFIX = re.compile(r"(\.weight(_from_\w+)?|/kernel(:\d+)?)$")
_NODE_SUFFIX = re.compile(r"[/_](Gemm|MatMul|Conv|Conv2D)$")


@dataclass(frozen=True)
class Call:
    """A node with the values of its inputs.

    Attributes:
        double: Whether the model's inputs are float64.
    """

    node: Node
    values: Sequence[Any]
    opset: int
    tracer: Tracer
    double: bool

    @property
    def x(self) -> Value:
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

    def integers(self, position: int, attribute: str = "", default: Any = ()) -> list[int]:
        return [int(item) for item in np.ravel(self.constant(position, attribute, default))]

    def as_written(self, number: float) -> float:
        """A constant of an activation, without the noise that rounding it to float32 added."""
        return number if self.double else shortest_decimal(number)

    def parameter(self, attribute: str, default: float) -> float:
        return self.as_written(self.get(attribute, float(np.float32(default))))

    def activate(self, activation: Any) -> Value:
        if not isinstance(self.x, Signal):
            return get_activation(activation)(self.x).astype(self.x.dtype)
        return self.tracer.activate(self.x, activation, self.name)

    @property
    def layer_name(self) -> str:
        for name in self.node.inputs[:2]:
            if _WEIGHT_SUFFIX.search(name):
                return _WEIGHT_SUFFIX.sub("", name)
        return _NODE_SUFFIX.sub("", self.node.name).strip("/")


Operator: TypeAlias = Callable[[Call], Any]
OPERATORS: dict[str, Operator] = {}


def handles(*names: str) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def check_broadcast(values: Sequence[Value]) -> None:
    limit = max(MAX_ENTRIES, *(value.size for value in values))
    check_size(np.broadcast_shapes(*(value.shape for value in values)), limit, "its result")
