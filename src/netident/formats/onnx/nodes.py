"""The nodes of a model that an output needs, in order, with local functions expanded."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx

from netident.errors import InputError
from netident.formats.limits import MAX_NESTING, MAX_STEPS, check_size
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


def all_nodes(model: onnx.ModelProto) -> list[OnnxNode]:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions if f.domain}
    spelled = {key: spelled_activation(f) for key, f in functions.items() if f.domain == DOMAIN}
    steps = 0

    def expand(
        protos: Iterable[onnx.NodeProto],
        names: Mapping[str, str],
        given: Mapping[str, Any],
        scope: str,
        depth: int,
    ) -> Iterator[OnnxNode]:
        nonlocal steps
        check_size([depth], MAX_NESTING, "the nesting of its functions")
        for proto in protos:
            steps += 1
            check_size([steps], MAX_STEPS, "its list of nodes")
            inputs, outputs = (
                tuple(name and names.get(name, scope + name) for name in side)
                for side in (proto.input, proto.output)
            )
            attributes = _attributes(proto.attribute, given)
            key = proto.domain, proto.op_type, proto.overload
            if activation := spelled.get(key):
                yield OnnxNode(ACTIVATION, proto.name, inputs, outputs, {"activation": activation})
            elif function := functions.get(key):
                inner = dict.fromkeys(function.input, "")
                inner.update(zip(function.input, inputs, strict=False))
                inner.update(zip(function.output, outputs, strict=False))
                attributes = _attributes(function.attribute_proto, {}) | attributes
                yield from expand(function.node, inner, attributes, f"{steps}:", depth + 1)
            else:
                domain = "" if proto.domain in ("", "ai.onnx") else f"{proto.domain}."
                yield OnnxNode(domain + proto.op_type, proto.name, inputs, outputs, attributes)

    return list(expand(model.graph.node, {}, {}, "", 0))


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
    """In the file's order where that is possible; some exporters do not sort their nodes."""
    parents: dict[OnnxNode, list[OnnxNode]] = {}
    waiting = [producers[name] for name in outputs if name in producers]
    while waiting:
        node = waiting.pop()
        if node not in parents:
            parents[node] = [producers[name] for name in node.inputs if name in producers]
            waiting += parents[node]
    order = [node for node in dict.fromkeys(producers.values()) if node in parents]
    position = {node: index for index, node in enumerate(order)}
    if all(position[parent] < position[node] for node in order for parent in parents[node]):
        return order
    try:
        return list(TopologicalSorter(parents).static_order())
    except CycleError as error:
        raise InputError(f"{error.args[1][0]} depends on its own result.") from error


def _attributes(protos: Iterable[onnx.AttributeProto], given: Mapping[str, Any]) -> dict[str, Any]:
    attributes = {}
    for proto in protos:
        if not proto.ref_attr_name:
            value = onnx.helper.get_attribute_value(proto)
            is_text = isinstance(value, bytes)
            attributes[proto.name] = value.decode(errors="replace") if is_text else value
        elif proto.ref_attr_name in given:
            attributes[proto.name] = given[proto.ref_attr_name]
    return attributes
