"""Writing a network as an ONNX model that onnxruntime runs."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from netident.activations import Activation
from netident.errors import InputError
from netident.formats.limits import MAX_FILE_BYTES
from netident.formats.native import weight_key
from netident.formats.offsets import has_folded_offset
from netident.formats.onnx import spelling
from netident.formats.onnx.builder import IR_VERSION, OPSET, GraphBuilder, Tensor
from netident.formats.onnx.ports import ML_DOMAIN, Ports, value_info
from netident.formats.precision import fits_float32, shortest_decimal
from netident.formats.records import METADATA_KEY, VERSION, stamp
from netident.formats.tracing.tracer import unique_names
from netident.network import INPUT, Layer, Network

_MAX_BYTES = MAX_FILE_BYTES - (1 << 24)
"""Of weights. Protobuf's limit, less room for the graph."""
_VERSIONS = {"": OPSET, ML_DOMAIN: 1, spelling.DOMAIN: VERSION}


def write_onnx(network: Network, path: Path, dtype: str | None) -> None:
    ports = Ports.of(network, dtype)
    op = GraphBuilder(dtype or _lossless_dtype(network, ports), ports.names)
    if network.n_parameters * np.dtype(op.dtype).itemsize > _MAX_BYTES:
        raise InputError("An ONNX file holds at most 2 GB. Write .safetensors instead.")
    if not (network.n_inputs and network.n_outputs):
        raise InputError("An ONNX model needs an input and an output. Write .safetensors instead.")

    functions: dict[Activation, onnx.FunctionProto] = {}
    values = {INPUT: ports.gather(op)}
    names = unique_names([layer.name for layer in network.layers])
    for index, layer in enumerate(network.layers):
        if layer.width:
            summed = weighted_sum(layer, names[index], values, network.n_inputs)
            values[index] = activate(layer.activation, summed, functions)
    result = values[len(network.layers) - 1]
    if network.head is not None:
        result = op("Softmax" if network.head == "softmax" else "LogSoftmax", result, axis=1)
    model = assemble(ports, result, network.n_outputs, functions)
    helper.set_model_props(model, {METADATA_KEY: stamp(network.precision)})
    path.write_bytes(model.SerializeToString())


def assemble(
    ports: Ports, result: Tensor, width: int, functions: dict[Activation, onnx.FunctionProto]
) -> onnx.ModelProto:
    op, outputs = result.op, ports.scatter(result, width)
    inputs = [value_info(port) for port in ports.inputs]
    domains = sorted({"", *(node.domain for node in op.nodes)})
    model = helper.make_model(
        helper.make_graph(op.nodes, "network", inputs, outputs),
        opset_imports=[helper.make_opsetid(domain, _VERSIONS[domain]) for domain in domains],
        functions=functions.values(),
        ir_version=IR_VERSION,
        producer_name="netident",
    )
    model.graph.initializer.extend(op.initializers)
    return model


def _lossless_dtype(network: Network, ports: Ports) -> str:
    """Narrow ports keep float32 arithmetic only while that loses no weight and no digits."""
    narrow = all(port.dtype != "float64" for port in ports.inputs + ports.outputs)
    constants = [value for layer in network.layers for _, value in layer.activation.parameters]
    with np.errstate(over="ignore"):
        singles = [float(np.float32(value)) for value in constants]
    short = all(a in (b, shortest_decimal(b)) for a, b in zip(constants, singles, strict=True))
    lossless = narrow and short and fits_float32(network) and not has_folded_offset(network)
    return "float32" if lossless else "float64"


def weighted_sum(layer: Layer, name: str, values: dict[int, Tensor], n_inputs: int) -> Tensor:
    op = values[INPUT].op
    blocks = {source: block for source, block in layer.weights.items() if source in values}
    # A layer that reads nothing must still have one row per sample.
    blocks = blocks or {INPUT: np.zeros((layer.width, n_inputs))}
    total = op.constant(layer.bias, name=f"{name}.bias")
    for source, block in blocks.items():
        weights = op.constant(block, name=weight_key(name, source, max(blocks)))
        total = op("Gemm", values[source], weights, total, transB=1, output=op.fresh(name or "fc"))
    return total


def activate(
    activation: Activation, x: Tensor, functions: dict[Activation, onnx.FunctionProto]
) -> Tensor:
    if (result := spelling.standard(activation, x)) is not None:
        return result
    if activation not in functions:
        name = f"{activation.name}_{len(functions)}"
        functions[activation] = spelling.as_function(activation, name)
    if x.op.dtype == "float64":
        return x.op(functions[activation].name, x, domain=spelling.DOMAIN)
    wide = x.op(functions[activation].name, x.cast("float64"), domain=spelling.DOMAIN)
    return wide.cast(x.op.dtype)
