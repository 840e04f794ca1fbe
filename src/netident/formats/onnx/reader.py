"""Reading an ONNX model: its ports, and a run of its graph on signals."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from netident.display import listed
from netident.errors import InputError
from netident.formats.failures import NotDenseError, until_advice
from netident.formats.limits import (
    MAX_CONSTANTS,
    MAX_FILE_BYTES,
    MAX_TRACED,
    check_size,
    in_proportion_to,
)
from netident.formats.onnx.batches import (
    MisfitError,
    TracedNetwork,
    TrialShapes,
    free_axes,
    trace_one_sample,
)
from netident.formats.onnx.classifier import split_classifier
from netident.formats.onnx.free_sizes import FreeSizes, SizeMattersError
from netident.formats.onnx.fusions import Fusions
from netident.formats.onnx.levels import may_saturate
from netident.formats.onnx.nodes import OnnxNode, all_nodes, needed_for, producers_of
from netident.formats.onnx.operators import DenseCall, evaluate
from netident.formats.onnx.operators.quantised import as_numbers
from netident.formats.onnx.opsets import check_version
from netident.formats.onnx.tensors import AnyTensorProto, TensorReader, initializers
from netident.formats.records import METADATA_KEY, with_stamp
from netident.formats.tracing import MixedSamplesError, NotAffineError, Signal, Tracer, gates
from netident.formats.tracing.signal import NO_SAMPLE
from netident.network import Network, Port, Signature
from netident.network.storage import PRECISIONS
from netident.scope import NO_SATURATION, ONE_SAMPLE, Scope

_LAYERS = ("Gemm", "MatMul", "Conv", "Einsum")
_MANY_RESULTS = ("Split", "DynamicQuantizeLinear")


@dataclass(frozen=True)
class _Refusal:
    """The result of a node that cannot be read, unless it proves to be part of an activation."""

    node: OnnxNode
    arguments: list[Any]
    reason: str


def read_onnx(path: Path, until: str | None) -> Network:
    check_size([path.stat().st_size], MAX_FILE_BYTES, "in bytes, the file")
    model = onnx.load(path, format="protobuf", load_external_data=False)
    return read_onnx_model(model, path, path.stat().st_size, until)


def read_onnx_model(model: onnx.ModelProto, path: Path, size: int, until: str | None) -> Network:
    with in_proportion_to(size):
        return trace_one_sample(_DenseGraph(model, path, until))


class _DenseGraph:
    def __init__(self, model: onnx.ModelProto, path: Path, until: str | None) -> None:
        graph = model.graph
        nodes, opsets = all_nodes(model)
        if not graph.output:
            raise ValueError("it has no outputs")
        self.opset, self._tensors = opsets[""], TensorReader(path.parent)
        self._path = path
        self._metadata = {entry.key: entry.value for entry in model.metadata_props}
        self._initializers = initializers(graph)
        self._constants: dict[str, np.ndarray] = {}
        inputs = [info for info in graph.input if info.name not in self._initializers]
        self._producers = producers_of(
            nodes, [*self._initializers, *(info.name for info in inputs)]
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
        self._attributes: dict[OnnxNode, dict[str, np.ndarray]] = {}
        for node in self._nodes:  # All weights come first, since the limits grow with them.
            check_version(node, opsets)
            for name in node.inputs:
                self._constant(name)
            tensors = {k: x for k, x in node.attributes.items() if isinstance(x, AnyTensorProto)}
            self._attributes[node] = {k: self._tensors.array(x) for k, x in tensors.items()}
        used = {name for node in self._nodes for name in node.inputs}
        self.inputs = [_input_port(x) for x in inputs if until is None or x.name in used]
        if not self.inputs:
            raise InputError("the model has no input.")
        self._fusions = Fusions(self._nodes, {port.name for port in self.inputs})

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

    def _constant(self, name: str) -> np.ndarray | None:
        if name not in self._constants and name in self._initializers:
            self._constants[name] = self._tensors.array(self._initializers[name])
        return self._constants.get(name)

    def check(self, batch: TrialShapes) -> None:
        """Run the nodes, only for what they refuse."""
        self._run_all(batch, FreeSizes())

    def _start(self, batch: TrialShapes) -> tuple[Tracer, list[Signal]]:
        """Beside inputs that have a batch, one without belongs to no sample in particular."""
        count = max(math.prod(shape[k] for k in axes) for shape, axes in zip(*batch, strict=True))
        shared = [count > 1 and not axes for axes in batch.axes]
        shapes = [[count, *x] if s else x for x, s in zip(batch.shapes, shared, strict=True)]
        batch_axes = [[0] if s else x for x, s in zip(batch.axes, shared, strict=True)]
        tracer = Tracer(shapes, batch_axes, [port.dtype for port in self.inputs])
        return tracer, [
            replace(x, rows=x.rows[0, ...], samples=np.full(x.shape[1:], NO_SAMPLE)) if s else x
            for x, s in zip(tracer.inputs, shared, strict=True)
        ]

    def _run_all(
        self, batch: TrialShapes, sizes: FreeSizes | None
    ) -> tuple[Tracer, dict[str, Any]]:
        tracer, inputs = self._start(batch)
        values: dict[str, Any] = {"": None}
        values.update(zip((port.name for port in self.inputs), inputs, strict=True))
        order = {node: index for index, node in enumerate(self._nodes)}
        last_uses = _last_uses(self._nodes, self._outputs)
        traced = constant = 0
        for node in self._nodes:
            for name in node.inputs:
                self._look_up(name, values, str(node))
            results = self._run(node, values, tracer, order, sizes)
            traced += sum(x.size for x in results if isinstance(x, Signal))
            if node.operator != "Constant":
                given = [values[name] for name in node.inputs]
                constant += sum(_new_entries(x, given) for x in results)
            check_size([traced], MAX_TRACED, f"the values computed up to {node}")
            check_size([constant], MAX_CONSTANTS, f"the constants computed up to {node}")
            for name, result in zip(node.outputs, results, strict=False):
                if name:
                    values[name] = self._fusions.applied(node, result, values)
            for name in set(node.inputs):
                if last_uses.get(name) is node and isinstance(values[name], Signal):
                    del values[name]
        return tracer, values

    def trace(self, batch: TrialShapes) -> TracedNetwork:
        sizes = FreeSizes() if any(map(free_axes, self.inputs)) else None
        tracer, values = self._run_all(batch, sizes)
        network = self._finish(tracer, values)
        conditions = []
        if any(layer.activation.dynamic_steps for layer in network.layers):
            if sizes is None and tracer.n_samples > 1:  # It cannot be run on one sample.
                raise MixedSamplesError
            conditions += [ONE_SAMPLE] * (sizes is not None)
        if network.is_quantised and any(map(may_saturate, self._constants.values())):
            conditions.append(NO_SATURATION)
        scope = (*self._scope, *(Scope(str(self._path), condition=x) for x in conditions))
        return TracedNetwork(
            replace(network, scope=scope), sizes is not None and sizes.needs_another_size
        )

    def _finish(self, tracer: Tracer, values: dict[str, Any]) -> Network:
        outputs = [self._look_up(name, values, "the output") for name in self._outputs]
        for output in outputs:
            if isinstance(output, _Refusal):
                raise NotDenseError(self._refused(output, tracer))
        outputs = [as_numbers(output) for output in outputs]
        network = tracer.finish(outputs)
        ports = tuple(
            self._output_port(name, Signal.of(value), tracer)
            for name, value in zip(self._outputs, outputs, strict=True)
        )
        signature = Signature(tuple(self.inputs), ports)
        if self._classifier is not None:
            signature = self._classifier.around(signature)
        return with_stamp(replace(network, signature=signature), self._metadata.get(METADATA_KEY))

    def _look_up(self, name: str, values: dict[str, Any], reader: str) -> Any:
        if name not in values:
            if (constant := self._constant(name)) is None:
                raise InputError(f'{reader} needs the tensor "{name}", which nothing provides.')
            values[name] = constant
        return values[name]

    def _run(
        self,
        node: OnnxNode,
        values: dict[str, Any],
        tracer: Tracer,
        order: dict[OnnxNode, int],
        sizes: FreeSizes | None,
    ) -> list[Any]:
        arguments = [values[name] for name in node.inputs]
        refusal = next((value for value in arguments if isinstance(value, _Refusal)), None)
        try:
            if refusal is None:
                try:
                    return self._evaluate(node, arguments, tracer, sizes)
                except NotAffineError as error:
                    refusal = _Refusal(node, arguments, str(error))
            if node.operator not in gates.ELEMENTWISE:
                return [refusal] * len(node.outputs)
            match = gates.recognise(node, values, self._producers, order)
            if match and type(match.root) is Signal:  # Its subclasses stand for other numbers.
                result = tracer.activate(match.root * match.inner, match.activation, node.name)
                return [result * match.outer]
            return [refusal]
        except (MixedSamplesError, SizeMattersError) as error:
            error.args = (self._refused(_Refusal(node, arguments, str(error)), tracer),)
            raise
        except InputError as error:
            advice = self._earlier_output(node, arguments, tracer)
            raise InputError(f"{node} cannot be read: {error}{advice}") from error
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
            raise MisfitError(
                f"{node} does not fit its inputs ({error}). Check the model with onnx.checker."
            ) from error

    def _refused(self, refusal: _Refusal, tracer: Tracer) -> str:
        advice = self._earlier_output(refusal.node, refusal.arguments, tracer)
        return f"{refusal.node} cannot be represented: {refusal.reason}{advice}"

    def _earlier_output(self, node: OnnxNode, arguments: list[Any], tracer: Tracer) -> str:
        """Advice that names one of the node's inputs, if layers that can be read lead to it."""
        for name, value in zip(node.inputs, arguments, strict=True):
            is_computed = type(value) is Signal and name in self._producers and "," not in name
            before = needed_for([name], self._producers) if is_computed else []
            if any(x.operator in _LAYERS for x in before):
                with suppress(InputError):
                    tracer.finish([value])
                    return until_advice(name)
        return ""

    def _evaluate(
        self, node: OnnxNode, arguments: list[Any], tracer: Tracer, sizes: FreeSizes | None
    ) -> list[Any]:
        if arrays := self._attributes[node]:
            node = replace(node, attributes={**node.attributes, **arrays})
        double = any(port.dtype == "float64" for port in self.inputs)
        call = DenseCall(node, arguments, self.opset, tracer, double)
        if sizes is not None:
            sizes.check(call)
        results = evaluate(call) if node.operator in _MANY_RESULTS else [evaluate(call)]
        if sizes is not None:
            sizes.follow(call, results)
        return [x if isinstance(x, Signal) else np.asarray(x) for x in results]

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


def _last_uses(nodes: list[OnnxNode], outputs: list[str]) -> dict[str, OnnxNode]:
    """The node after which a value can be dropped, and with it a copy of its weights.

    A spelled-out activation reads its argument twice, and is recognised only at its last node.
    """
    uses = Counter(x for node in nodes if node.operator in gates.ELEMENTWISE for x in node.inputs)
    kept = {*outputs, *(name for name, count in uses.items() if count > 1)}
    return {name: node for node in nodes for name in node.inputs if name not in kept}


def _new_entries(result: Any, given: list[Any]) -> int:
    """Of a constant. A transposed or reshaped one has none."""
    if not isinstance(result, np.ndarray):
        return 0
    sources = (x for x in given if isinstance(x, np.ndarray) and x.size >= result.size)
    return 0 if any(np.may_share_memory(x, result) for x in sources) else result.size


def _port(info: onnx.ValueInfoProto) -> Port:
    tensor = info.type.tensor_type
    shape = tuple(x.dim_value if x.dim_value > 0 else x.dim_param or None for x in tensor.shape.dim)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else ""
    return Port(info.name, shape, dtype)


def _input_port(info: onnx.ValueInfoProto) -> Port:
    port = _port(info)
    if port.dtype not in PRECISIONS:
        raise NotDenseError(
            f'the input "{port.name}" holds {port.dtype or "no tensor"}, not real numbers. '
            "Cut the part after it out with onnx.utils.extract_model."
        )
    if not info.type.tensor_type.HasField("shape"):
        raise InputError(f'the input "{port.name}" has no shape. Export the model with one.')
    return port
