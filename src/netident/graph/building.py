"""Networks from named nodes and edges, and to and from NetworkX."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeAlias

import numpy as np

from netident.activations import Activation, ActivationLike, get_activation
from netident.activations.identifiable import Exact, ExactLike, exact
from netident.errors import InputError, import_extra
from netident.graph.view import Graph, NodeName, by_float
from netident.network import INPUT, Layer, Network

Number: TypeAlias = float | Exact
Parents: TypeAlias = dict[NodeName, dict[NodeName, Number]]


def from_edges(
    edges: Iterable[tuple[NodeName, NodeName, ExactLike]],
    activation: ActivationLike | Mapping[NodeName, ActivationLike],
    *,
    biases: Mapping[NodeName, ExactLike] | None = None,
    inputs: Iterable[NodeName] | None = None,
    outputs: Iterable[NodeName] | None = None,
) -> Network:
    """Build a network in the paper's convention: every node but an input is activated.

    Args:
        edges: Triples `(parent, child, weight)`, in any order. A weight or bias is a float, or
            an exact number such as `"1/2 + sqrt(2)"`, which input splitting needs.
        activation: One for all nodes, or one for each. `"identity"` makes a node affine.
        biases: By node; zero where left out.
        inputs: In the order of the network's columns. By default, the nodes without parents,
            in the order in which they appear.
        outputs: Any nodes but inputs, at any level. By default, the nodes without children.
    """
    return _build(_parents(edges), activation, biases or {}, inputs, outputs).network()


def _build(
    parents: Parents,
    activation: ActivationLike | Mapping[NodeName, ActivationLike],
    given_biases: Mapping[NodeName, ExactLike],
    inputs: Iterable[NodeName] | None,
    outputs: Iterable[NodeName] | None,
) -> Graph:
    inputs = [node for node in parents if not parents[node]] if inputs is None else list(inputs)
    parents = {node: {} for node in inputs} | parents
    biases = {node: _read(bias) for node, bias in given_biases.items()}
    _check_inputs(inputs, parents, biases)
    is_input = set(inputs)
    if outputs is None:
        read = {parent for incoming in parents.values() for parent in incoming} | is_input
        outputs = [node for node in parents if node not in read]
    numbers = _exact_numbers([*parents.values(), biases])

    groups: dict[tuple[int, Activation], list[NodeName]] = defaultdict(list)
    levels = _levels(parents)
    for node in sorted((node for node in parents if node not in is_input), key=levels.__getitem__):
        groups[levels[node], _activation_of(node, activation)].append(node)
    members = {INPUT: inputs, **dict(enumerate(groups.values()))}
    places = {node: (i, row) for i, nodes in members.items() for row, node in enumerate(nodes)}
    layers = []
    for (level, kind), nodes in groups.items():
        blocks: dict[int, Any] = {}
        for row, node in enumerate(nodes):
            for parent, weight in parents[node].items():
                source, column = places[parent]
                if source not in blocks:
                    blocks[source] = np.zeros((len(nodes), len(members[source])))
                blocks[source][row, column] = float(weight)
        offsets = [float(biases.get(node, 0.0)) for node in nodes]
        layers.append(Layer(f"level{level}", blocks, offsets, kind))

    graph = Graph(len(inputs), tuple(layers), np.zeros(0, dtype=np.intp), tuple(places), numbers)
    chosen = graph.find(outputs)
    if not len(chosen) or chosen.min() < len(inputs):
        raise InputError("A network needs one or more outputs, and an input cannot be one.")
    return replace(graph, outputs=chosen)


def to_networkx(network: Network) -> Any:
    """A `networkx.DiGraph` from which `from_networkx` rebuilds the network.

    Edges have a `weight`, and nodes other than inputs a `bias` and an `activation`. A number
    that was given exactly also has its text in `exact`. The graph lists `inputs` and `outputs`.
    """
    graph = Graph.of(network)
    inputs, outputs = graph.names[: graph.n_inputs], graph.named(graph.outputs)
    digraph = import_extra("networkx", "graph").DiGraph(inputs=[*inputs], outputs=[*outputs])
    if graph.head:
        digraph.graph["head"] = graph.head

    def attributes(key: str, number: float) -> dict[str, Any]:
        if number in graph.numbers:
            return {key: number, "exact": repr(graph.numbers[number])}
        return {key: number}

    digraph.add_nodes_from(inputs)
    for index, layer in enumerate(graph.layers):
        nodes = zip(graph.names[graph.span(index)], layer.bias.tolist(), strict=True)
        digraph.add_nodes_from(
            ((name, attributes("bias", bias)) for name, bias in nodes),
            activation=_portable(layer.activation),
        )
    for children, parents, block in graph.blocks():
        rows, columns = np.nonzero(block)
        ends = graph.named(parents.start + columns), graph.named(children.start + rows)
        weights = (attributes("weight", weight) for weight in block[rows, columns].tolist())
        digraph.add_edges_from(zip(*ends, weights, strict=True))
    return digraph


def from_networkx(digraph: Any, activation: ActivationLike | None = None) -> Network:
    """Read a `networkx.DiGraph` laid out as by `to_networkx`. Only edge weights are required.

    Args:
        activation: For the nodes that have no `activation` attribute.
    """
    if not isinstance(digraph, import_extra("networkx", "graph").DiGraph):
        raise InputError(f"Expected a networkx.DiGraph, not a {type(digraph).__name__}.")
    sources = [node for node, count in digraph.in_degree if count == 0]
    inputs = digraph.graph.get("inputs", sources)
    is_input = set(inputs)
    nodes = {node: data for node, data in digraph.nodes.items() if node not in is_input}
    edges = ((u, v, _number(data, "weight", None)) for u, v, data in digraph.edges(data=True))
    graph = _build(
        {node: {} for node in nodes} | _parents(edges),
        {node: data.get("activation", activation) for node, data in nodes.items()},
        {node: _number(data, "bias", 0.0) for node, data in nodes.items()},
        inputs,
        digraph.graph.get("outputs"),
    )
    return replace(graph, head=digraph.graph.get("head")).network()


def _portable(activation: Activation) -> ActivationLike:
    try:
        return activation.portable_spec
    except InputError:
        return activation


def _number(data: Mapping[str, Any], key: str, default: float | None) -> Any:
    """The exact number, unless the float beside it has since been changed."""
    if "exact" in data and float(exact(data["exact"])) == data.get(key):
        return data["exact"]
    return data.get(key, default)


def _parents(edges: Iterable[tuple[NodeName, NodeName, ExactLike]]) -> Parents:
    parents: Parents = {}
    for edge in edges:
        try:
            parent, child, weight = edge
            parents.setdefault(parent, {})
            incoming = parents.setdefault(child, {})
        except (TypeError, ValueError):
            raise InputError(f"An edge is (parent, child, weight), not {edge!r}.") from None
        if parent in incoming:
            raise InputError(f"The edge from {parent!r} to {child!r} is given twice.")
        incoming[parent] = _read(0 if weight is None else weight)
        if not incoming[parent]:
            raise InputError(f"The edge from {parent!r} to {child!r} needs a nonzero weight.")
    return parents


def _check_inputs(inputs: list[NodeName], parents: Parents, biases: Mapping[NodeName, Any]) -> None:
    is_input = set(inputs)
    if len(is_input) < len(inputs):
        raise InputError("An input is listed twice.")
    for node in inputs:
        if parents[node] or node in biases:
            raise InputError(f"{node!r} is an input, so it can have neither parents nor a bias.")
    for node in biases.keys() - parents.keys():
        raise InputError(f"There is a bias for {node!r}, but no edge touches it.")
    for node, incoming in parents.items():
        if not (incoming or node in is_input or node in biases):
            raise InputError(
                f"{node!r} has no parents. List it as an input, or give it a bias if it is "
                "meant to be constant."
            )


def _read(number: ExactLike) -> Number:
    plain = isinstance(number, float) or (isinstance(number, int) and abs(number) <= 2**53)
    return float(number) if plain else exact(number)


def _exact_numbers(tables: list[dict[NodeName, Number]]) -> dict[float, Exact]:
    numbers = {number for table in tables for number in table.values()}
    given = [number for number in numbers if isinstance(number, Exact)]
    rivals = numbers.intersection(map(float, given))
    return by_float([*given, *map(exact, rivals)])


def _levels(parents: Parents) -> dict[NodeName, int]:
    levels: dict[NodeName, int] = {}
    try:
        for node in TopologicalSorter(parents).static_order():
            levels[node] = 1 + max(map(levels.__getitem__, parents[node]), default=-1)
    except CycleError as error:
        cycle = " -> ".join(map(repr, error.args[1][:8]))
        raise InputError(f"The edges form a cycle: {cycle}.") from None
    return levels


def _activation_of(
    node: NodeName, given: ActivationLike | Mapping[NodeName, ActivationLike]
) -> Activation:
    activation = given.get(node) if isinstance(given, Mapping) else given
    if activation is None:
        raise InputError(f"The node {node!r} has no activation. Name one, such as 'tanh'.")
    return get_activation(activation)
