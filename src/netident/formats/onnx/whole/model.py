"""An ONNX model's ports, its program, and its runtime."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from netident.display import listed
from netident.errors import InputError, TooLargeError
from netident.files import PathLike
from netident.formats.failures import first_bytes, reading
from netident.formats.limits import MAX_FILE_BYTES, MAX_MADE, check_size, in_proportion_to
from netident.formats.onnx.levels import is_quantised_operator, may_saturate, rounds_values
from netident.formats.onnx.nodes import flattened_with_gelu
from netident.formats.onnx.opsets import opsets_of
from netident.formats.onnx.whole.call import Typed
from netident.formats.onnx.whole.fused import right_padded
from netident.formats.onnx.whole.lowering import Lowering, SortedGraph
from netident.formats.onnx.whole.runtime import ReferenceRunner, Session, open_runner
from netident.formats.onnx.whole.stored import Store
from netident.model import Builder, FreeAxis, InputPort, Program, Tensors, Value
from netident.scope import Scope

_BOUNDING = frozenset(
    {"Slice", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Trilu", "Sub", "Add"}
)
_LENGTHS = range(16, 1 << 20)
"""A whole number of this size that the graph compares, cuts or offsets by may be a length."""
_BYTES_PER_INPUT = 64
"""What an entry of the input counts for in the limits, so that attention fits on long inputs."""


class OnnxModel:
    """
    Attributes:
        scope: The outputs that are not tensors of numbers, which are left out.
        proto: As it was read, without external data. It must not be changed.
    """

    def __init__(
        self,
        source: PathLike | onnx.ModelProto,
        name: str | None = None,
        *,
        deployed: bool = False,
        equal: onnx.ModelProto | None = None,
    ) -> None:
        """
        Args:
            deployed: Run it with onnxruntime's default optimisations, and take a classifier's maps
                from classes to probabilities for arrays.
            equal: Another spelling of the source's graph, to be read in its place.
        """
        self._deployed = deployed
        self._source = source if isinstance(source, onnx.ModelProto) else Path(source)
        path = self._source if isinstance(self._source, Path) else None
        self.name = name or str(path or "the ONNX model")
        self.thresholds: Mapping[str, int] = {}
        self._runners: dict[object, Any] = {}
        with reading(Path(self.name)):
            self.proto = proto = equal or (
                self._source if isinstance(self._source, onnx.ModelProto) else _load(self._source)
            )
            flat = flattened_with_gelu(proto)
            self._opsets, store = opsets_of(flat.opsets), Store(path)
            with in_proportion_to(path.stat().st_size) if path else nullcontext():
                self._graph = graph = SortedGraph(proto.graph, flat.nodes, store)
            if graph.captured:
                raise InputError(f"nothing defines {listed(graph.captured)}.")
            self.weights = store.weights
            padded = right_padded(graph.nodes)
            ports = (_port(x) for x in proto.graph.input if x.name in graph.inputs)
            self.inputs = [replace(x, is_right_padded=x.name in padded) for x in ports]
            stored = [*self.weights, *graph.stored.values()]
            self._size = len(graph.nodes) + sum(math.prod(x.shape) for x in stored)
            with in_proportion_to(self._size):
                for x in self.inputs:
                    fixed = (n for n in x.shape if isinstance(n, int))
                    check_size(fixed, MAX_MADE, f'the input "{x.name}"')
            self._outputs = [
                x.name
                for x in proto.graph.output
                if _holds_numbers(x) or (deployed and _holds_maps(x))
            ]
            if not self.inputs or not self._outputs:
                raise InputError("the model needs an input, and an output that holds numbers.")
        others = tuple(x for x in graph.outputs if x not in self._outputs)
        self.scope = (Scope(self.name, "the outputs that hold numbers", others),) if others else ()

    @cached_property
    def settings(self) -> Mapping[str, object]:
        graph = self._graph
        read = (x for node in graph.nodes if node.operator in _BOUNDING for x in node.inputs)
        stored = (x for x in map(graph.stored.get, read) if isinstance(x, np.ndarray))
        whole = {abs(int(x.item())) for x in stored if x.size == 1 and x.dtype.kind == "i"}
        return {f"possible window {n}": n for n in sorted(whole) if n in _LENGTHS}

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):
                yield
        except InputError as error:
            kind = TooLargeError if isinstance(error, TooLargeError) else InputError
            raise kind(f"{self.name}: {error}") from error

    def lower(self, inputs: Tensors) -> Program:
        return self._lower(inputs, ())

    def lower_all(self, inputs: Tensors) -> tuple[Program, dict[str, int]]:
        """With a node for every tensor of the main graph, and those nodes by the tensors' names."""
        names = [name for x in self._graph.nodes for name in (*x.inputs, *x.outputs) if name]
        program = self._lower(inputs, list(dict.fromkeys(names)))
        outputs = {name: program.outputs[name] for name in self._outputs}
        return replace(program, outputs=outputs), dict(program.outputs)

    def _lower(self, inputs: Tensors, inner: Sequence[str]) -> Program:
        b, graph = Builder(inputs), copy.copy(self._graph)
        graph.outputs = [*graph.outputs, *inner]
        given = [
            Typed(b.input(x.name, np.shape(inputs[x.name]), x.dtype), np.dtype(x.dtype))
            for x in self.inputs
        ]
        size = self._size + _BYTES_PER_INPUT * sum(map(np.size, inputs.values()))
        with self._blamed(), in_proportion_to(size):
            results = Lowering(b, self._opsets, self._runners).walk(graph, given, {})
            ends: dict[str, Any] = {
                name: x.held for name, x in zip(graph.outputs, results, strict=True)
            }
            if lost := [name for name in self._outputs if ends[name] is None]:
                raise InputError(f"{listed(lost)} comes from values that are not numbers.")
            computed = (name for name in inner if isinstance(ends[name], Value))
            return b.finish({name: ends[name] for name in (*self._outputs, *computed)})

    @cached_property
    def _runner(self) -> Session:
        return open_runner(self._source, deployed=self._deployed)

    @property
    def remarks_on_running(self) -> Iterator[str]:
        if isinstance(self._runner, ReferenceRunner):
            yield "was run in ONNX's reference evaluator, as onnxruntime is missing or refuses it"
        operators = {node.operator for node in self._graph.nodes}
        if any(map(rounds_values, operators)) and any(may_saturate(x.read()) for x in self.weights):
            yield (
                "has full-range int8 weights, whose products can saturate on x86 processors "
                "without VNNI. Run this check on the kind of processor that you deploy to"
            )

    def run(self, inputs: Tensors) -> Tensors:
        with self._blamed():
            runner = self._runner
            try:
                results = runner({x.name: np.asarray(inputs[x.name], x.dtype) for x in self.inputs})
            except Exception as error:
                raise InputError(f"it fails on this input ({str(error)[:300]}).") from error
        return {name: _as_array(results[name]) for name in self._outputs}


def _load(path: Path) -> onnx.ModelProto:
    first_bytes(path)
    check_size([path.stat().st_size], MAX_FILE_BYTES, "in bytes, the file")
    return onnx.load(path, format="protobuf", load_external_data=False)


def is_quantised(source: Path | onnx.ModelProto) -> bool:
    """In its weights or in its computed values."""
    proto = source if isinstance(source, onnx.ModelProto) else _load(source)
    return any(is_quantised_operator(node.op_type) for node in proto.graph.node)


def _holds_maps(info: onnx.ValueInfoProto) -> bool:
    return info.type.sequence_type.elem_type.WhichOneof("value") == "map_type"


def _as_array(result: Any) -> np.ndarray:
    if isinstance(result, list):
        return np.array([[row[key] for key in sorted(row)] for row in result], np.float32)
    return np.asarray(result)


def _holds_numbers(info: onnx.ValueInfoProto) -> bool:
    kind = info.type.WhichOneof("value")
    is_text = info.type.tensor_type.elem_type == onnx.TensorProto.STRING
    return kind is None or (kind == "tensor_type" and not is_text)


def _port(info: onnx.ValueInfoProto) -> InputPort:
    tensor = info.type.tensor_type
    if not _holds_numbers(info) or not tensor.HasField("shape"):
        raise InputError(f'the input "{info.name}" is not a tensor of numbers with a stated rank.')
    shape = tuple(
        axis.dim_value if axis.dim_value > 0
        # Converters from TensorFlow give each free axis a name of its own.
        else FreeAxis(axis.dim_param) if axis.dim_param and not axis.dim_param.startswith("unk__")
        else FreeAxis(f"axis {k}" if k else "batch")
        for k, axis in enumerate(tensor.shape.dim)
    )  # fmt: skip
    return InputPort(info.name, shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name)
