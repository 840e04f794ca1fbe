"""The nodes of a model that an output needs, in order."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from netident.activations import Activation
from netident.errors import InputError
from netident.formats.onnx.flattening import FlatGraph, FunctionKey, called_by, flattened
from netident.formats.onnx.opsets import opsets_of
from netident.formats.onnx.spelling import DOMAIN, spelled_activation

ACTIVATION = "netident.Activation"
"""The operator that stands for one of our own spellings, once its body has been checked."""


@dataclass(frozen=True, eq=False)
class OnnxNode:
    """An operator call. An optional input that is left out has the empty name."""

    operator: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    def __str__(self) -> str:
        return f'node "{self.name or self.outputs[0]}" ({self.operator})'


def operator_of(proto: onnx.NodeProto) -> str:
    """With its domain in front, unless that is the standard one."""
    return proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"


def value_of(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _spelled(model: onnx.ModelProto) -> dict[FunctionKey, Activation]:
    own = (x for x in model.functions if x.domain == DOMAIN)
    return {(x.domain, x.name, x.overload): name for x in own if (name := spelled_activation(x))}


def flattened_with_gelu(model: onnx.ModelProto) -> FlatGraph:
    """With our float64 spelling of GELU as the operator, so that it matches other models' units."""
    forms = {"gelu": "none", "gelu_tanh": "tanh"}
    gelus = {key: forms[g.name] for key, g in _spelled(model).items() if g.name in forms}
    flat = flattened(model, keep=gelus)
    nodes = [
        onnx.helper.make_node("Gelu", x.input, x.output, x.name, approximate=form)
        if (form := gelus.get(called_by(x)))
        else x
        for x in flat.nodes
    ]
    return flat._replace(nodes=nodes)


def all_nodes(model: onnx.ModelProto) -> tuple[list[OnnxNode], dict[str, int]]:
    """In running order, with each of our own spellings as one node; and their opsets."""
    spelled = _spelled(model)
    flat, nodes = flattened(model, keep=spelled), []
    for proto in flat.nodes:
        operator, attributes = operator_of(proto), {x.name: value_of(x) for x in proto.attribute}
        if activation := spelled.get(called_by(proto)):
            operator, attributes = ACTIVATION, {"activation": activation}
        ends = tuple(proto.input), tuple(proto.output)
        nodes.append(OnnxNode(operator, proto.name, *ends, attributes))
    return nodes, opsets_of(flat.opsets)


def producers_of(nodes: Sequence[OnnxNode], given: Iterable[str]) -> dict[str, OnnxNode]:
    producers: dict[str, OnnxNode] = {}
    taken = set(given)
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in producers or name in taken:
                raise InputError(f'the tensor "{name}" is defined twice.')
            producers[name] = node
    return producers


def needed_for(outputs: Sequence[str], producers: Mapping[str, OnnxNode]) -> list[OnnxNode]:
    """`producers` is in running order, and so is the result."""
    nodes = list(dict.fromkeys(producers.values()))
    read = {*outputs, *(name for node in nodes for name in node.inputs)} - {""}
    # Most files have nothing to prune, and onnx-ir takes longer to import than they take to read.
    if not any(read.isdisjoint(node.outputs) for node in nodes):
        return nodes
    import onnx_ir
    from onnx_ir.passes.common import RemoveUnusedNodesPass

    values = {name: onnx_ir.Value(name=name) for name in producers}
    outlines = {
        onnx_ir.Node(
            DOMAIN,
            "Outline",
            [values[name] for name in node.inputs if name in values],
            outputs=[values[name] for name in node.outputs if name],
        ): node
        for node in nodes
    }
    graph = onnx_ir.Graph([], [values[name] for name in outputs if name in values], nodes=outlines)
    RemoveUnusedNodesPass()(onnx_ir.Model(graph, ir_version=onnx.IR_VERSION))
    return [outlines[outline] for outline in graph]
