"""Writing down ONNX nodes as expressions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 20, 10
"""Pinned, because onnxruntime lags behind the defaults of the `onnx` library."""


def element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class GraphBuilder:
    """Collects nodes. Plain numbers among their inputs become constants of type `dtype`."""

    def __init__(self, dtype: str, taken: set[str]) -> None:
        self.dtype = dtype
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._taken = taken

    def fresh(self, name: str) -> str:
        while name in self._taken:
            name = f"{name}_{len(self._taken)}"
        self._taken.add(name)
        return name

    def constant(self, value: Any, dtype: Any = None, name: str = "constant") -> Tensor:
        tensor = numpy_helper.from_array(np.asarray(value, dtype or self.dtype), self.fresh(name))
        self.initializers.append(tensor)
        return Tensor(self, tensor.name)

    def integers(self, values: Any) -> Tensor:
        return self.constant(values, np.int64)

    def __call__(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> Tensor:
        """Add a node. `output` names its result exactly."""
        names = [(x if isinstance(x, Tensor) else self.constant(x)).name for x in inputs]
        output = output or self.fresh(operator.lower())
        self.nodes.append(helper.make_node(operator, names, [output], output, **attributes))
        return Tensor(self, output)


@dataclass(frozen=True)
class Tensor:
    op: GraphBuilder
    name: str

    def cast(self, dtype: str) -> Tensor:
        return self.op("Cast", self, to=element_type(dtype))

    def __add__(self, other: Any) -> Tensor:
        return self.op("Add", self, other)

    def __sub__(self, other: Any) -> Tensor:
        return self.op("Sub", self, other)

    def __mul__(self, other: Any) -> Tensor:
        return self.op("Mul", self, other)

    def __truediv__(self, other: Any) -> Tensor:
        return self.op("Div", self, other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return self.op("Div", other, self)

    def __neg__(self) -> Tensor:
        return self.op("Neg", self)

    def __abs__(self) -> Tensor:
        return self.op("Abs", self)

    __radd__, __rmul__ = __add__, __mul__
