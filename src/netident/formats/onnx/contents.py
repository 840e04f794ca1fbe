"""The tensors that an ONNX model stores, listed without following its graph."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx


def read_proto(source: Path | onnx.ModelProto) -> onnx.ModelProto:
    """A copy of our own, with external data left in its files."""
    if isinstance(source, Path):
        return onnx.load(source, format="protobuf", load_external_data=False)
    proto = onnx.ModelProto()
    proto.CopyFrom(source)
    return proto


def named_tensors(message: Any, name: str = "") -> Iterator[tuple[str, onnx.TensorProto]]:
    """Every tensor, under the name that its `Weight` would have. Parts of sparse ones have none."""
    if isinstance(message, onnx.NodeProto):
        name = (message.name or message.output[0]) if message.op_type == "Constant" else ""
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                if isinstance(child, onnx.TensorProto):
                    yield {"initializer": child.name, "t": name}.get(field.name, ""), child
                elif not isinstance(child, onnx.ValueInfoProto):
                    yield from named_tensors(child, name)


def _weights(proto: onnx.ModelProto) -> Iterator[tuple[str, int]]:
    """The type and size of each real or quantised tensor. Shapes and lone numbers are none."""
    for _, tensor in named_tensors(proto):
        kind = onnx.TensorProto.DataType.Name(tensor.data_type).lower()
        if tensor.dims and kind not in ("int64", "int32", "bool", "string"):
            yield kind, math.prod(tensor.dims)


def stored_parameters(proto: onnx.ModelProto) -> int:
    return sum(size for _, size in _weights(proto))


def stored_types(proto: onnx.ModelProto) -> set[str]:
    """By ONNX's names in lower case, such as "float", "double" and "bfloat16"."""
    return {kind for kind, _ in _weights(proto)}
