"""From a model's input tensors to rows, and from rows to its output tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from netident.formats.onnx.builder import GraphBuilder, Tensor, element_type
from netident.formats.records import ClassifierSignature, LabelOutput
from netident.network import Network, Port

ML_DOMAIN = "ai.onnx.ml"


@dataclass(frozen=True)
class Ports:
    """A model's tensors.

    Attributes:
        batch: How many samples the fixed sizes of a port span.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    batch: int = 1
    labels: LabelOutput | None = None

    @staticmethod
    def of(network: Network, dtype: str | None) -> "Ports":
        """The network's own ports if they still fit it, else `input` and `output` as rows."""
        ports = _remembered(network) or Ports(
            (Port("input", ("batch", network.n_inputs), "float64"),),
            (Port("output", ("batch", network.n_outputs), "float64"),),
        )
        if dtype is None:
            return ports
        inputs, outputs = (
            tuple(replace(port, dtype=dtype) for port in side)
            for side in (ports.inputs, ports.outputs)
        )
        return replace(ports, inputs=inputs, outputs=outputs)

    @property
    def names(self) -> set[str]:
        extra = [self.labels.name, self.labels.map_name or ""] if self.labels else []
        return {*extra, *(port.name for port in self.inputs + self.outputs)}

    def gather(self, op: GraphBuilder) -> Tensor:
        parts = []
        for port in self.inputs:
            x, size = Tensor(op, port.name), _fixed_size(port) // self.batch
            x = x if port.dtype == op.dtype else x.cast(op.dtype)
            if (order := _batch_first(port)) != sorted(order):
                x = op("Transpose", x, perm=order)
            parts.append(x if _is_rows(port, size) else op("Reshape", x, op.integers([-1, size])))
        return parts[0] if len(parts) == 1 else op("Concat", *parts, axis=1)

    def scatter(self, rows: Tensor, width: int) -> list[onnx.ValueInfoProto]:
        op, start = rows.op, 0
        for port in self.outputs:
            y, size = rows, width
            if len(self.outputs) > 1:
                size = _fixed_size(port) // self.batch
                y = op("Slice", y, *(op.integers([k]) for k in (start, start + size, 1)))
                start += size
            order = _batch_first(port)
            if not _is_rows(port, size):
                y = op("Reshape", y, self._shape(op, [port.shape[axis] for axis in order]))
            if order != sorted(order):
                y = op("Transpose", y, perm=np.argsort(order).tolist())
            y = y if port.dtype == op.dtype else y.cast(port.dtype)
            if len(self.outputs) == 1 and y.name == op.nodes[-1].output[0]:
                op.nodes[-1].output[0] = port.name
            else:
                op("Identity", y, output=port.name)
        if self.labels is not None:
            return _classify(op, self.outputs[0], self.labels)
        return [value_info(port) for port in self.outputs]

    def _shape(self, op: GraphBuilder, sizes: Sequence[int | str | None]) -> Tensor:
        fixed = [size for size in sizes if isinstance(size, int)]
        if len(sizes) - len(fixed) <= 1:
            return op.integers([-1] * (len(sizes) - len(fixed)) + fixed)
        source = self.inputs[0]
        axes = [axis for axis, size in enumerate(source.shape) if not isinstance(size, int)]
        free = op("Gather", op("Shape", Tensor(op, source.name)), op.integers(axes))
        return op("Concat", free, op.integers(fixed), axis=0)


def value_info(port: Port) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(port.name, element_type(port.dtype), port.shape)


def _remembered(network: Network) -> Ports | None:
    signature = network.signature
    if signature is None or not network.n_inputs:
        return None
    batch, spare = divmod(sum(map(_fixed_size, signature.inputs)), network.n_inputs)
    if spare or (batch != 1 and any(port.shape[:1] != (batch,) for port in signature.inputs)):
        return None
    if {port.name for port in signature.inputs} & {port.name for port in signature.outputs}:
        return None
    # The free axis of a lone output may run over several rows a sample. That is how skl2onnx
    # gives the outputs of a regressor: as one column.
    size, first = sum(map(_fixed_size, signature.outputs)), signature.outputs[0]
    free = [not isinstance(x, int) for x in first.shape]
    stacked = len(signature.outputs) == 1 and free[:1] == [True] and not any(free[1:])
    if network.n_outputs % size if stacked else size != batch * network.n_outputs:
        return None
    labels = signature.labels if isinstance(signature, ClassifierSignature) else None
    return Ports(signature.inputs, signature.outputs, batch, labels)


def _fixed_size(port: Port) -> int:
    return math.prod(size for size in port.shape if isinstance(size, int))


def _batch_first(port: Port) -> list[int]:
    return sorted(range(len(port.shape)), key=lambda axis: isinstance(port.shape[axis], int))


def _is_rows(port: Port, size: int) -> bool:
    return len(port.shape) == 2 and port.shape[1] == size


def _classify(op: GraphBuilder, scores: Port, labels: LabelOutput) -> list[onnx.ValueInfoProto]:
    named = isinstance(labels.classes[0], str)
    kind = onnx.TensorProto.STRING if named else onnx.TensorProto.INT64
    classes = op.constant(labels.classes, object if named else np.int64, "classes")
    probabilities = Tensor(op, scores.name)
    op("Gather", classes, op("ArgMax", probabilities, axis=1, keepdims=0), output=labels.name)
    label = helper.make_tensor_value_info(labels.name, kind, scores.shape[:1])
    if labels.map_name is None:
        return [label, value_info(scores)]
    keys = {"classlabels_strings" if named else "classlabels_int64s": labels.classes}
    single = probabilities if scores.dtype == "float32" else probabilities.cast("float32")
    op("ZipMap", single, output=labels.map_name, domain=ML_DOMAIN, **keys)
    number = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(kind, number))
    return [label, helper.make_value_info(labels.map_name, maps)]
