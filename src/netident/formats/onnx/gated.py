"""Writing a gated block as an ONNX model."""

import onnx

from netident.activations import Activation
from netident.formats.onnx.builder import GraphBuilder, Tensor
from netident.formats.onnx.ports import Ports
from netident.formats.onnx.writer import activate, assemble, weighted_sum
from netident.network import INPUT, Layer, Network
from netident.network.gated import GatedBlock


def gated_to_onnx(block: GatedBlock, dtype: str | None = None) -> onnx.ModelProto:
    """A model from `input` to `output`, as rows of `dtype`, which is float64 by default."""
    ports = Ports.of(Network(block.n_inputs, (block.gate, block.down)), dtype)
    op = GraphBuilder(dtype or "float64", ports.names)
    functions: dict[Activation, onnx.FunctionProto] = {}
    values = {INPUT: ports.gather(op)}

    def computed(layer: Layer, name: str) -> Tensor:
        x = weighted_sum(layer, name, values, block.n_inputs)
        # As other exporters spell it, so that the file's units can be matched with theirs.
        if layer.activation.name == "silu":
            return x * op("Sigmoid", x)
        return activate(layer.activation, x, functions)

    values[0] = computed(block.gate, "gate") * computed(block.up, "up")
    return assemble(ports, computed(block.down, "down"), block.n_outputs, functions)
