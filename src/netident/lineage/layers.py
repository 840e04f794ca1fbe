"""Finding a program's hidden layers: the tensors that enter its activations."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from netident.comparison.whole.sites import Layout
from netident.model import Node, Op, Program
from netident.model.axes import channel_axes, weighted
from netident.model.program import VIEWS
from netident.model.quantisation import is_dynamic_quantiser

_ELEMENTWISE = frozenset({Op.ADD, Op.MUL, Op.UNIT})
_NOT_ACTIVATIONS = ("power", "log", "to ", "floor", "round", "trunc")
"""Roots and reciprocals belong to norms, and rounding to indices and quantisers."""
_WIDEST_OUTPUT = 4096
"""A wider output is a vocabulary, which costs as much to compute as several layers."""


class LayerSite(NamedTuple):
    """Where one layer's units are in a program.

    Attributes:
        positions: Values that each unit takes on one input, such as one for each token.
        reads: The nodes of the layers whose outputs reach it through no other layer.
        is_output: Whether it is no hidden layer. The task sets such units, so any run has them.
        may_be_fixed: Whether it is a first convolution or a first layer of sines. These are often
            standard filters or frequencies, and trained ones come out much alike.
    """

    name: str
    node: int
    layout: Layout
    width: int
    positions: int
    reads: frozenset[int]
    is_output: bool
    may_be_fixed: bool


def find_layers(program: Program) -> list[LayerSite]:
    """The hidden layers and the outputs that have weights of their own, in running order.

    Weights that are applied again, as in a recurrent network, make one layer: their units would
    otherwise count as evidence once for each use.
    """
    nodes, channels, has_weights = program.nodes, channel_axes(program), weighted(program)
    origins, tensors = _origins(nodes), _last_tensors(program, has_weights)
    # Dynamic quantisation is spelled with ReLUs, which are no layers of the model.
    rounding = {x.name for x in nodes if x.op is Op.UNIT and is_dynamic_quantiser(x)}
    activations = (x for x in nodes if _is_activation(x) and x.name not in rounding)
    functions = {origins[x.operands[0]]: x.detail.name for x in activations}
    outputs = {origins[index] for index in program.outputs.values()}
    products = [k for k, node in enumerate(nodes) if _applies_weights(node, nodes, has_weights)]
    hidden = functions.keys() & program.ancestors(x for k in products for x in nodes[k].operands)
    found: list[LayerSite] = []
    seen: set[tuple[frozenset[int], int]] = set()
    reads: list[frozenset[int]] = []
    for index, node in enumerate(nodes):
        reads.append(frozenset().union(*(reads[x] for x in node.operands)))
        width = math.prod(node.shape[axis] for axis in channels[index])
        is_wanted = index in functions or (index in outputs and width <= _WIDEST_OUTPUT)
        if not is_wanted or not tensors[index] or (tensors[index], width) in seen:
            continue
        seen.add((tensors[index], width))
        is_filter = functions.get(index) in ("sin", "cos") or len(node.shape) > 2
        site = LayerSite(
            name=_name(nodes, index) or ("layer" if index in hidden else "output"),
            node=index,
            layout=Layout.of(len(node.shape), channels[index]),
            width=width,
            positions=math.prod(node.shape) // width,
            reads=reads[-1],
            is_output=index not in hidden,
            may_be_fixed=is_filter and not reads[-1] and _is_filtered_input(program, index),
        )
        found.append(site)
        reads[-1] = frozenset({index})
    return _with_distinct_names(found)


def _is_activation(node: Node) -> bool:
    if node.op is not Op.UNIT or not node.varies or node.kind != "float":
        return False
    return not node.detail.is_test and not node.detail.name.startswith(_NOT_ACTIVATIONS)


def _applies_weights(node: Node, nodes: Sequence[Node], has_weights: Sequence[bool]) -> bool:
    is_product = node.varies and node.op in (Op.MATMUL, Op.CONV, Op.LOOKUP)
    return is_product and any(has_weights[x] and not nodes[x].varies for x in node.operands)


def _is_filtered_input(program: Program, index: int) -> bool:
    """Whether no token table or attention lies before this node."""
    operations = {program.nodes[k].op for k in program.ancestors([index])}
    return operations.isdisjoint({Op.LOOKUP, Op.SOFTMAX})


def _name(nodes: Sequence[Node], index: int) -> str:
    """A view carries the name of whatever reads it, and the layer is what computed it."""
    while nodes[index].op in VIEWS:
        index = nodes[index].operands[0]
    return nodes[index].name


def _origins(nodes: Sequence[Node]) -> list[int]:
    """For each node, the earliest one of which it is a function, entry by entry.

    This steps back over biases, BatchNorm, masks, and the cubic inside GELU's tanh form, so that
    a layer looks the same however it is folded or spelled.
    """
    origins: list[int] = []
    for index, node in enumerate(nodes):
        sources = {origins[x] for x in node.operands if nodes[x].varies}
        is_entrywise = node.op in _ELEMENTWISE or node.op is Op.RESHAPE
        if is_entrywise and len(sources) == 1 and nodes[min(sources)].shape == node.shape:
            index = min(sources)
        origins.append(index)
    return origins


def _last_tensors(program: Program, has_weights: list[bool]) -> list[frozenset[int]]:
    """For each node, the stored tensors of the latest products and lookups that lead to it."""
    nodes = program.nodes
    found: list[frozenset[int]] = []
    for node in nodes:
        follows_data = node.varies and not _applies_weights(node, nodes, has_weights)
        operands = [x for x in node.operands if nodes[x].varies == follows_data]
        own = {id(node.detail)} if node.op is Op.WEIGHT else set()
        found.append(frozenset(own).union(*(found[x] for x in operands)))
    return found


def _with_distinct_names(layers: list[LayerSite]) -> list[LayerSite]:
    total = Counter(layer.name for layer in layers)
    used: Counter[str] = Counter()
    named = []
    for layer in layers:
        used[layer.name] += 1
        name = layer.name if total[layer.name] == 1 else f"{layer.name} ({used[layer.name]})"
        named.append(layer._replace(name=name))
    return named
