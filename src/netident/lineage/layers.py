"""Finding a program's hidden layers: the tensors that enter its activations."""

import math
from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from netident.comparison.whole.sites import Layout
from netident.lineage.transforms import is_standard_transform, weights_by_unit
from netident.model import Node, Op, Program, Weight
from netident.model.axes import channel_axes, weighted
from netident.model.interpreter import stored_views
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
        carries: Those of them that a skip passes on to it, entry by entry.
        is_output: Whether it is no hidden layer. The task sets such units, so any run has them.
        may_be_fixed: Whether it is a first convolution or layer of sines, or a standard transform
            that follows only such layers, or filters each of their channels alone. Unrelated
            models often have the same, and trained filters come out much alike.
        fixed_share: Of its units, those that each pass on one unit of such an earlier layer.
    """

    name: str
    node: int
    layout: Layout
    width: int
    positions: int
    reads: frozenset[int]
    carries: frozenset[int]
    is_output: bool
    may_be_fixed: bool
    fixed_share: float


def find_layers(program: Program) -> list[LayerSite]:
    """The hidden layers and the outputs that have weights of their own, in running order.

    Weights that are applied again, as in a recurrent network, make one layer: their units would
    otherwise count as evidence once for each use.
    """
    nodes, channels, has_weights = program.nodes, channel_axes(program), weighted(program)
    entrywise = _entrywise(nodes)
    origins = _origins(nodes, entrywise)
    # Dynamic quantisation is spelled with ReLUs, which are no layers of the model.
    rounding = {x.name for x in nodes if x.op is Op.UNIT and is_dynamic_quantiser(x)}
    activations = (x for x in nodes if _is_activation(x) and x.name not in rounding)
    functions = {origins[x.operands[0]]: x.detail.name for x in activations}
    floored = {origins[x.operands[0]] for x in nodes if x.op is Op.UNIT and x.detail.is_singular}
    outputs = {origins[index] for index in program.outputs.values()}
    products = [k for k, node in enumerate(nodes) if _applies_weights(node, nodes, has_weights)]
    weighing = set(products)
    latest, tensors = _latest_products(nodes, weighing), _stored_tensors(nodes)
    hidden = functions.keys() & program.ancestors(x for k in products for x in nodes[k].operands)
    found: list[LayerSite] = []
    seen: set[tuple[frozenset[int], int]] = set()
    reads: list[frozenset[int]] = []
    carries: list[frozenset[int]] = []
    shares: list[float] = []
    for index, node in enumerate(nodes):
        mixes = index in weighing and not entrywise[index] and not _is_depthwise(node, nodes)
        shares.append(0.0 if mixes else _passed_share(node, nodes, shares))
        reads.append(frozenset().union(*(reads[x] for x in node.operands)))
        carries.append(frozenset().union(*(carries[x] for x in node.operands if entrywise[index])))
        width = math.prod(node.shape[axis] for axis in channels[index])
        is_wanted = index in functions or (index in outputs and width <= _WIDEST_OUTPUT)
        if not is_wanted or not latest[index]:
            continue
        stored = (x for k in latest[index] for x in nodes[k].operands if not nodes[x].varies)
        if (key := (frozenset().union(*(tensors[x] for x in stored)), width)) in seen:
            continue
        seen.add(key)
        is_early = all(x.may_be_fixed for x in found if x.node in reads[-1])
        is_filtered = is_early and _is_filtered_input(program, index)
        if is_filtered and index in floored and index in hidden:
            continue  # The floor under a spectrogram's root or logarithm is no activation.
        is_filter = functions.get(index) in ("sin", "cos") or len(node.shape) > 2
        matrices = (weights_by_unit(program, nodes[k]) for k in latest[index])
        is_first_filter = is_filtered and is_filter and not reads[-1]
        passed = shares[-1]
        if is_first_filter or (is_early and all(map(is_standard_transform, matrices))):
            shares[-1] = 1.0
        site = LayerSite(
            name=_name(nodes, index) or ("layer" if index in hidden else "output"),
            node=index,
            layout=Layout.of(len(node.shape), channels[index]),
            width=width,
            positions=math.prod(node.shape) // width,
            reads=reads[-1],
            carries=carries[-1],
            is_output=index not in hidden,
            may_be_fixed=shares[-1] == 1,
            fixed_share=passed,
        )
        found.append(site)
        reads[-1] = carries[-1] = frozenset({index})
    return _with_distinct_names(found)


def _is_activation(node: Node) -> bool:
    if node.op is not Op.UNIT or not node.varies or node.kind != "float":
        return False
    return not node.detail.is_test and not node.detail.name.startswith(_NOT_ACTIVATIONS)


def _applies_weights(node: Node, nodes: Sequence[Node], has_weights: Sequence[bool]) -> bool:
    is_product = node.varies and node.op in (Op.MATMUL, Op.CONV, Op.LOOKUP)
    return is_product and any(has_weights[x] and not nodes[x].varies for x in node.operands)


def _is_depthwise(node: Node, nodes: Sequence[Node]) -> bool:
    return node.op is Op.CONV and nodes[node.operands[1]].shape[1] == 1


def _passed_share(node: Node, nodes: Sequence[Node], shares: Sequence[float]) -> float:
    """Of a node that mixes no channels, given those shares of all earlier nodes."""
    if node.op is Op.CONCAT:
        passed = sum(shares[x] * nodes[x].shape[node.detail] for x in node.operands)
        return passed / max(1, node.shape[node.detail])
    return min((shares[x] for x in node.operands if nodes[x].varies), default=0.0)


def _is_filtered_input(program: Program, index: int) -> bool:
    """Whether no token table or attention lies before this node."""
    operations = {program.nodes[k].op for k in program.ancestors([index])}
    return operations.isdisjoint({Op.LOOKUP, Op.SOFTMAX})


def _name(nodes: Sequence[Node], index: int) -> str:
    """A view carries the name of whatever reads it, and the layer is what computed it."""
    while nodes[index].op in VIEWS:
        index = nodes[index].operands[0]
    return nodes[index].name


def _entrywise(nodes: Sequence[Node]) -> list[bool]:
    """For each node, whether each of its entries comes from one entry of each operand."""
    stored = stored_views(nodes)
    return [
        _is_diagonal(stored[node.operands[1]])
        if node.op is Op.MATMUL and node.operands[1] in stored
        else node.op in _ELEMENTWISE or node.op is Op.RESHAPE
        for node in nodes
    ]


def _origins(nodes: Sequence[Node], entrywise: Sequence[bool]) -> list[int]:
    """For each node, the earliest one of which it is a function, entry by entry.

    This steps back over biases, BatchNorm, masks, quantisers and the cubic inside GELU's tanh form,
    so that a layer looks the same however it is folded or spelled.
    """
    origins: list[int] = []
    for index, node in enumerate(nodes):
        sources = {origins[x] for x in node.operands if nodes[x].varies}
        if entrywise[index] and len(sources) == 1 and nodes[min(sources)].shape == node.shape:
            index = min(sources)
        origins.append(index)
    return origins


def _is_diagonal(weight: Weight) -> bool:
    """A `Network` needs such a matrix for a clip or a quantiser that follows no product."""
    if len(weight.shape) != 2 or len(set(weight.shape)) > 1 or weight.shape[0] < 2:
        return False
    matrix = weight.read()
    return not matrix[0, 1:].any() and np.count_nonzero(matrix) == np.count_nonzero(
        matrix.diagonal()
    )


def _latest_products(nodes: Sequence[Node], products: Container[int]) -> list[frozenset[int]]:
    """For each node, the products with weights that lead to it through no other."""
    found: list[frozenset[int]] = []
    for index, node in enumerate(nodes):
        earlier = (found[x] for x in node.operands)
        found.append(frozenset({index}) if index in products else frozenset().union(*earlier))
    return found


def _stored_tensors(nodes: Sequence[Node]) -> list[frozenset[int]]:
    """For each node that no input changes, the identities of the weights that it is made of."""
    found: list[frozenset[int]] = []
    for node in nodes:
        own = {id(node.detail)} if node.op is Op.WEIGHT else set()
        found.append(frozenset(own).union(*(found[x] for x in node.operands if not node.varies)))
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
