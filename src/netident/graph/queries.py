"""Questions about a network's graph: Definitions 7 to 15 of Vlačić and Bölcskei."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from netident.errors import InputError
from netident.graph.view import Graph, NodeName
from netident.network import Network, Precision
from netident.structure.clones import Symmetry
from netident.structure.reducing import merging
from netident.structure.reducing.draft import Draft
from netident.structure.theory import theorems


def nodes(network: Network) -> tuple[NodeName, ...]:
    """Every node, each after its parents."""
    return Graph.of(network).names


def inputs(network: Network) -> tuple[NodeName, ...]:
    return Graph.of(network).names[: network.n_inputs]


def outputs(network: Network) -> tuple[NodeName, ...]:
    """The node behind each output. Two outputs may share one."""
    graph = Graph.of(network)
    return graph.named(graph.outputs)


def parents(network: Network, node: NodeName) -> dict[NodeName, float]:
    """The parents of a node, each with its weight. A zero weight is no edge."""
    graph = Graph.of(network)
    (row,) = graph.weights(graph.find([node]), np.arange(graph.size))
    return dict(zip(graph.named(np.flatnonzero(row)), row[row != 0].tolist(), strict=True))


def biases(network: Network) -> dict[NodeName, float]:
    graph = Graph.of(network)
    return dict([*zip(graph.names, graph.biases.tolist(), strict=True)][graph.n_inputs :])


def levels(network: Network) -> dict[NodeName, int]:
    """The length of the longest path into each node."""
    graph = Graph.of(network)
    return dict(zip(graph.names, graph.levels().tolist(), strict=True))


def is_layered(network: Network) -> bool:
    """Whether every edge goes up exactly one level."""
    graph = Graph.of(network)
    return theorems.is_layered(graph.hidden_network(), len(graph.layers))


def is_non_degenerate(network: Network) -> bool:
    """Whether every node, inputs included, leads to an output, and only inputs lack parents."""
    graph = Graph.of(network)
    fed = graph.descendants(graph.mask(slice(graph.n_inputs)))
    return bool((graph.ancestors(graph.outputs) & fed).all())


def ancestor_subnetwork(
    network: Network, outputs: Iterable[NodeName], *, keep_inputs: bool = False
) -> Network:
    """The network that has these nodes as outputs, and only their ancestors besides.

    Args:
        keep_inputs: Also keep the inputs that lead to none of them.
    """
    graph = Graph.of(network)
    chosen = graph.find([outputs] if isinstance(outputs, str) else outputs)
    if not len(chosen) or chosen.min() < graph.n_inputs:
        raise InputError("A subnetwork needs one or more outputs, and an input cannot be one.")
    kept = graph.ancestors(chosen)
    kept[: graph.n_inputs] |= keep_inputs
    return replace(graph, outputs=chosen, head=None).keep(kept).network()


def clone_pairs(network: Network) -> list[tuple[NodeName, NodeName]]:
    """Each node that has the activation, bias and weighted parents of an earlier one, after it.

    A group of m clones gives m - 1 pairs, all starting with its first node.
    """
    graph = Graph.of(network)
    return [(graph.names[first], graph.names[clone]) for first, clone in node_clones(graph)]


def node_clones(graph: Graph, precision: Precision | None = None) -> list[tuple[int, int]]:
    """Clone pairs by number: exact ones, or also those that `precision` cannot tell apart."""
    found: list[tuple[int, int]] = []
    with np.errstate(all="ignore"):
        draft = Draft(graph.hidden_network(), precision)
        for index in draft.hidden:
            pairs = merging.clone_pairs(draft, index, Symmetry())
            firsts = graph.starts[pairs.layers] + pairs.keepers
            found += zip(
                firsts.tolist(), (graph.starts[index] + pairs.copies).tolist(), strict=True
            )
    return found
