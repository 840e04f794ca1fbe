"""Reading an ONNX model: its ports, and a run of its graph on signals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from netident.errors import InputError
from netident.formats.failures import listed
from netident.formats.limits import MAX_FILE_BYTES, MAX_TRACED, MAX_WEIGHTS, check_size
from netident.formats.onnx.classifier import split_classifier
from netident.formats.onnx.nodes import Node, all_nodes, needed_for, producers_of
from netident.formats.onnx.operators import Call, evaluate
from netident.formats.precision import weight_arrays
from netident.formats.records import METADATA_KEY, stamped_precision
from netident.formats.tracing import MixedSamplesError, NotAffineError, Signal, Tracer, gates
from netident.network import Network, Port, Signature
from netident.network.storage import PRECISIONS
from netident.scope import Scope

_OLDEST_OPSET = 6
_NEXT_STEP = "Select an earlier tensor with --until."


class _MisfitError(InputError):
    """Shapes do not fit, which may only mean that the batch was guessed wrongly."""


@dataclass(frozen=True)
class _Refusal:
    """The result of a node that cannot be read, unless it proves to be part of an activation."""

    message: str


def read_onnx(path: Path, until: str | None) -> Network:
    check_size([path.stat().st_size], MAX_FILE_BYTES, "in bytes, the file")
    model = onnx.load(path, format="protobuf", load_external_data=False)
    graph = _Graph(model, path, until)
    ports = graph.inputs
    free = [[a for a, size in enumerate(port.shape) if not isinstance(size, int)] for port in ports]
    leading = {port.shape[0] if len(port.shape) > 1 else 1 for port in ports}

    # A batch of several samples shows whether the graph keeps them apart.
    if any(free):
        try:
            network = graph.trace(2, free)
        except _MisfitError:  # Declared free, but the graph only runs on one sample.
            return graph.trace(1, free)
        if graph.reads_shapes and not _same_weights(network, graph.trace(3, free)):
            raise InputError(f"its values depend on the size of the batch. {_NEXT_STEP}")
        return network
    if len(leading) == 1 and leading != {1}:
        try:
            return graph.trace(1, [[0]] * len(ports))
        except (_MisfitError, MixedSamplesError):  # The first axis is part of the one sample.
            pass
    return graph.trace(1, free)


def _same_weights(a: Network, b: Network) -> bool:
    first, second = ([x.tobytes() for x in weight_arrays(network)] for network in (a, b))
    return first == second


class _Graph:
    def __init__(self, model: onnx.ModelProto, path: Path, until: str | None) -> None:
        graph = model.graph
        opsets = [x.version for x in model.opset_import if x.domain in ("", "ai.onnx")]
        if not graph.output or not opsets:
            raise ValueError("it has no outputs" if opsets else "it names no opset")
        self.opset = opsets[0]
        if self.opset < _OLDEST_OPSET:
            raise InputError(
                f"opset {self.opset} is older than {_OLDEST_OPSET}. "
                "Upgrade the model with onnx.version_converter."
            )
        self._folder, self._numbers = path.parent, 0
        self._metadata = {entry.key: entry.value for entry in model.metadata_props}
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self._constants: dict[str, np.ndarray] = {}
        inputs = [info for info in graph.input if info.name not in self._initializers]
        self._producers = producers_of(
            all_nodes(model), [*self._initializers, *(info.name for info in inputs)]
        )
        self._declared = {info.name: info for info in (*graph.value_info, *graph.output)}

        self._classifier = None
        if until is None:
            self._outputs = [info.name for info in graph.output]
            if found := split_classifier(graph.output, self._producers, self._constant):
                self._outputs, self._classifier = [found[0]], found[1]
        else:
            self._outputs = [self._find(name.strip()) for name in until.split(",")]
        self._nodes = needed_for(self._outputs, self._producers)
        self._scope = self._find_scope(path, until, [info.name for info in graph.output])
        self.reads_shapes = any(node.operator in ("Shape", "Size") for node in self._nodes)
        used = {name for node in self._nodes for name in node.inputs}
        self.inputs = [_input_port(x) for x in inputs if until is None or x.name in used]
        if not self.inputs:
            raise InputError("the model has no input.")

    def _find_scope(self, path: Path, until: str | None, ends: list[str]) -> tuple[Scope, ...]:
        if self._classifier is not None:
            return (Scope(str(path), "the class probabilities", (self._classifier.name,)),)
        if set(ends) == set(self._outputs):
            return ()
        read = set(self._nodes)
        skipped = [x.name or x.outputs[0] for x in self._producers.values() if x not in read]
        dropped = [name for name in ends if name not in self._outputs]
        return (Scope(str(path), f"as far as {until}", tuple(dict.fromkeys(skipped + dropped))),)

    def _find(self, name: str) -> str:
        if name in self._producers:
            return name
        for node in self._producers.values():
            if node.name == name:
                return node.outputs[0]
        raise InputError(
            f'there is no tensor or node "{name}". '
            f"From the end, the tensors are {listed(list(self._producers)[::-1], 20)}."
        )

    def _array(self, tensor: onnx.TensorProto) -> np.ndarray:
        check_size(tensor.dims, MAX_WEIGHTS, f'the tensor "{tensor.name}"')
        try:
            return numpy_helper.to_array(tensor, str(self._folder))
        except Exception as error:
            if not onnx.external_data_helper.uses_external_data(tensor):
                raise
            raise InputError(
                f'the tensor "{tensor.name}" lies in a separate data file, which cannot be read '
                f"({error}). Put that file, whole and not as a link, beside the model."
            ) from error

    def _constant(self, name: str) -> np.ndarray | None:
        if name not in self._constants and name in self._initializers:
            self._constants[name] = self._array(self._initializers[name])
            self._numbers += self._constants[name].size
            check_size([self._numbers], MAX_WEIGHTS, "the model's weights")
        return self._constants.get(name)

    def trace(self, free_size: int, batch_axes: Sequence[Sequence[int]]) -> Network:
        shapes = [[x if isinstance(x, int) else free_size for x in p.shape] for p in self.inputs]
        try:
            tracer = Tracer(shapes, batch_axes)
        except InputError:
            raise
        except ValueError as error:
            raise _MisfitError(f"{error}.") from error
        values: dict[str, Any] = {"": None}
        values.update(zip((port.name for port in self.inputs), tracer.inputs, strict=True))
        order = {node: index for index, node in enumerate(self._nodes)}
        traced = constant = 0
        for node in self._nodes:
            for name in node.inputs:
                self._look_up(name, values, tracer, str(node))
            results = self._run(node, values, tracer, order)
            traced += sum(x.size for x in results if isinstance(x, Signal))
            constant += sum(x.size for x in results if isinstance(x, np.ndarray))
            check_size([traced], MAX_TRACED, f"the values computed up to {node}")
            check_size([constant], 2 * MAX_WEIGHTS, f"the constants computed up to {node}")
            for name, result in zip(node.outputs, results, strict=False):
                if name:
                    values[name] = result

        outputs = [self._look_up(name, values, tracer, "the output") for name in self._outputs]
        for output in outputs:
            if isinstance(output, _Refusal):
                raise InputError(output.message)
        network = replace(tracer.finish(outputs), scope=self._scope)
        ports = tuple(
            self._output_port(name, Signal.of(value), tracer)
            for name, value in zip(self._outputs, outputs, strict=True)
        )
        signature = Signature(tuple(self.inputs), ports)
        if self._classifier is not None:
            signature = self._classifier.around(signature)
        precision = stamped_precision(self._metadata.get(METADATA_KEY), network.precision)
        return replace(network, signature=signature, precision=precision)

    def _look_up(self, name: str, values: dict[str, Any], tracer: Tracer, reader: str) -> Any:
        if name not in values:
            if (constant := self._constant(name)) is None:
                raise InputError(f'{reader} needs the tensor "{name}", which nothing provides.')
            values[name] = _noted(constant, tracer)
        return values[name]

    def _run(
        self, node: Node, values: dict[str, Any], tracer: Tracer, order: dict[Node, int]
    ) -> list[Any]:
        arguments = [values[name] for name in node.inputs]
        refusal = next((value for value in arguments if isinstance(value, _Refusal)), None)
        try:
            if refusal is None:
                try:
                    return self._evaluate(node, arguments, tracer)
                except NotAffineError as error:
                    refusal = _Refusal(f"{node} cannot be represented: {error} {_NEXT_STEP}")
            if node.operator not in gates.ELEMENTWISE:
                return [refusal] * len(node.outputs)
            if match := gates.recognise(node, values, self._producers, order):
                result = tracer.activate(match.root * match.inner, match.activation, node.name)
                return [result * match.outer]
            return [refusal]
        except MixedSamplesError as error:
            error.args = (f"{node} cannot be represented: {error} {_NEXT_STEP}",)
            raise
        except InputError as error:
            raise InputError(f"{node} cannot be read: {error} {_NEXT_STEP}") from error
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
            raise _MisfitError(
                f"{node} does not fit its inputs ({error}). Check the model with onnx.checker."
            ) from error

    def _evaluate(self, node: Node, arguments: list[Any], tracer: Tracer) -> list[Any]:
        tensors = {k: v for k, v in node.attributes.items() if isinstance(v, onnx.TensorProto)}
        if tensors:
            arrays = {key: self._array(tensor) for key, tensor in tensors.items()}
            node = replace(node, attributes={**node.attributes, **arrays})
        double = any(port.dtype == "float64" for port in self.inputs)
        result = evaluate(Call(node, arguments, self.opset, tracer, double))
        results = result if node.operator == "Split" else [result]
        return [x if isinstance(x, Signal) else _noted(np.asarray(x), tracer) for x in results]

    def _output_port(self, name: str, signal: Signal, tracer: Tracer) -> Port:
        """The declared port, with sizes from the trace wherever the file leaves them open."""
        declared = _port(self._declared[name]) if name in self._declared else Port(name, (), "")
        dtype = declared.dtype if declared.dtype in PRECISIONS else self.inputs[0].dtype
        known = declared.shape if len(declared.shape) == signal.ndim else (None,) * signal.ndim
        shape: list[int | str | None] = list(signal.shape)
        if any(not isinstance(size, int) for port in self.inputs for size in port.shape):
            opens_free = known[:1] != (1,) and signal.shape[:1] == (1,)
            for axis in tracer.batch_axes(signal) or ([0] if opens_free else []):
                shape[axis] = None if isinstance(known[axis], int) else known[axis]
        elif tracer.batch_axes(signal) not in ((), (0,)):
            raise MixedSamplesError  # A port cannot say which of its fixed axes is the batch.
        return Port(name, tuple(shape), dtype)


def _noted(constant: np.ndarray, tracer: Tracer) -> np.ndarray:
    """Exporters leave plain numbers such as 0.5 in float32 whatever the model's type."""
    return tracer.stored(constant) if constant.ndim else constant


def _port(info: onnx.ValueInfoProto) -> Port:
    tensor = info.type.tensor_type
    shape = tuple(x.dim_value if x.dim_value > 0 else x.dim_param or None for x in tensor.shape.dim)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else ""
    return Port(info.name, shape, dtype)


def _input_port(info: onnx.ValueInfoProto) -> Port:
    port = _port(info)
    if port.dtype not in PRECISIONS:
        raise InputError(
            f'the input "{port.name}" holds {port.dtype or "no tensor"}, not real numbers. '
            "Cut the part after it out with onnx.utils.extract_model."
        )
    if not info.type.tensor_type.HasField("shape"):
        raise InputError(f'the input "{port.name}" has no shape. Export the model with one.')
    return port
