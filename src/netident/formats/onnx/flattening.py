"""A model's nodes with its local functions inlined, and in running order."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import onnx
from onnx import helper

from netident.errors import InputError
from netident.formats.limits import MAX_NESTING, MAX_STEPS, check_size

FunctionKey: TypeAlias = tuple[str, str, str]
"""The domain, the name and the overload."""


class FlatGraph(NamedTuple):
    """
    Attributes:
        opsets: With those that only the functions imported.
    """

    nodes: Sequence[onnx.NodeProto]
    opsets: Sequence[onnx.OperatorSetIdProto]


def called_by(node: onnx.NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def flattened(model: onnx.ModelProto, keep: Collection[FunctionKey] = ()) -> FlatGraph:
    """
    Args:
        keep: Functions whose calls stay single nodes.
    """
    functions = {(x.domain, x.name, x.overload): x for x in model.functions if x.domain}
    inlined = {key: function for key, function in functions.items() if key not in keep}

    @cache
    def size_of(key: FunctionKey, depth: int) -> int:
        check_size([depth], MAX_NESTING, "the nesting of its functions")
        return 1 + count(inlined[key].node, depth)

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        keys = map(called_by, _with_subgraphs(nodes))
        return sum(size_of(key, depth + 1) if key in inlined else 1 for key in keys)

    # A few nested functions can stand for billions of nodes, so count before any is inlined.
    check_size([count(model.graph.node, 0)], MAX_STEPS, "its list of nodes")
    # Nearly all files need nothing, and onnx-ir takes longer to import than they take to read.
    has_calls = any(called_by(node) in inlined for node in _with_subgraphs(model.graph.node))
    if not has_calls and _is_sorted(model.graph):
        return FlatGraph(model.graph.node, model.opset_import)
    return _rewritten(model, list(inlined.values()))


def in_order(model: onnx.ModelProto) -> onnx.ModelProto:
    """With its nodes sorted. onnxruntime's converter to float16 leaves its casts at the end."""
    if _is_sorted(model.graph):
        return model
    ordered = onnx.ModelProto()
    ordered.CopyFrom(model)
    del ordered.graph.node[:]
    ordered.graph.node.extend(_rewritten(model, []).nodes)
    return ordered


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (x.g for x in node.attribute if x.type == onnx.AttributeProto.GRAPH)


def _with_subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in _subgraphs(node):
            yield from _with_subgraphs(graph.node)


def _is_sorted(graph: onnx.GraphProto) -> bool:
    later: set[str] = set()
    for node in reversed(graph.node):
        later.update(filter(None, node.output))
        reads = (name for inner in _with_subgraphs([node]) for name in inner.input)
        if not (later.isdisjoint(reads) and all(map(_is_sorted, _subgraphs(node)))):
            return False
    return True


def _rewritten(model: onnx.ModelProto, functions: Sequence[onnx.FunctionProto]) -> FlatGraph:
    import onnx_ir
    from onnx_ir.passes.common import InlinePass

    # The weights stand in as inputs, so that they are neither copied nor read.
    graph = model.graph
    stored = [x.name for x in graph.initializer] + [x.values.name for x in graph.sparse_initializer]
    given = dict.fromkeys([*(x.name for x in graph.input), *stored])
    inputs = [helper.make_empty_tensor_value_info(name) for name in given]
    outline = helper.make_model(
        helper.make_graph(graph.node, "outline", inputs, graph.output),
        opset_imports=model.opset_import,
        functions=functions,
    )
    try:
        converted = onnx_ir.from_proto(outline)
        InlinePass()(converted)
        converted.graph.sort()
    except Exception as error:  # It wraps what goes wrong in several classes of its own.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InputError(
            f"its nodes cannot be put in running order: {str(cause)[:200].rstrip('.')}. "
            "Check the model with onnx.checker."
        ) from error
    result = onnx_ir.to_proto(converted)
    return FlatGraph(result.graph.node, result.opset_import)
