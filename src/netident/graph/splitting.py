"""Input splitting, from the proof of Vlačić and Bölcskei's Theorem 4."""

from dataclasses import dataclass, replace

import numpy as np

from netident.activations.identifiable import IdentifiableActivation, UnsharedPoint
from netident.arrays import Ints
from netident.errors import InputError
from netident.graph.kronecker import RationalBasis, rational_basis
from netident.graph.view import Graph, NodeName, by_float, fresh_names
from netident.network import INPUT, Network


@dataclass(frozen=True, eq=False)
class Splitting:
    """A network in which new inputs stand in for one node.

    Setting each of them to that node's value gives back every other node's value.

    Attributes:
        network: Its inputs are the old ones that are still read, then `new_inputs`.
        basis: Of the node's outgoing weights. There is a new input for each basis element.
        outputs: The old position of each output of `network`; the node is no longer one.
        witness: In the case of rank one, the point that singled out the node.
        pole: In that case, an input at which this node has a pole, while every other node of
            the first level is finite and real.
    """

    network: Network
    node: NodeName
    new_inputs: tuple[NodeName, ...]
    basis: RationalBasis
    outputs: tuple[int, ...]
    witness: UnsharedPoint | None = None
    pole: complex | None = None

    def __str__(self) -> str:
        names = ", ".join(map(str, self.new_inputs))
        pole = "" if self.pole is None else f", which alone has a pole at {self.pole:.6g},"
        return f"Split {self.node}{pole} into {names}.\nnetwork  {self.network}\n{self.basis}"


def split_input(network: Network) -> Splitting:
    """Split a clone-free layered network with one input, by whichever case applies.

    If the weights out of the input have rational rank two or more, the input is split. If they
    have rank one, as floats always do, self-avoidance picks a first-level node to split; that
    needs an identifiable activation.
    """
    graph = Graph.of(network)
    if graph.n_inputs != 1:
        raise InputError(
            f"Splitting needs one input, not {graph.n_inputs}. Use graph.single_input first."
        )
    children, basis = _outgoing(graph, 0)
    if basis.rank > 1:
        return _split(graph, 0)
    if graph.weights(children, np.arange(1, graph.size)).any():
        raise InputError("The network is not layered: a child of the input has other parents.")
    sigma, *others = {graph.layers[index].activation for index in graph.by_layer(children)}
    if others or not isinstance(sigma, IdentifiableActivation):
        raise InputError(
            "The weights out of the input have rational rank 1, as floats always do. Give exact "
            "weights such as 'sqrt(2)' to graph.from_edges, use one identifiable activation, "
            "or choose the node yourself with graph.split_node."
        )
    (denominator,) = basis.denominators
    multiples = np.array([int(q * denominator) for (q,) in basis.coordinates], dtype=object)
    # Every copy of the shifts holds a witness, so a node that has children can go first.
    has_children = np.count_nonzero(graph.weights(np.arange(graph.size), children), axis=0)
    odd = sorted(np.flatnonzero(multiples % 2), key=lambda place: not has_children[place])
    biases = graph.biases[children].tolist()
    witness = sigma.shifts.witness((multiples[place], graph.exact(biases[place])) for place in odd)
    unit = basis.basis[0] / denominator
    pole = complex(float(witness.point), sigma.shifts.period / 2) / float(unit)
    return replace(_split(graph, children[odd[witness.copy]]), witness=witness, pole=pole)


def split_node(network: Network, node: NodeName) -> Splitting:
    """Replace any node by one new input for each rationally independent weight out of it."""
    graph = Graph.of(network)
    return _split(graph, graph.find([node])[0])


def _outgoing(graph: Graph, node: int) -> tuple[Ints, RationalBasis]:
    column = graph.weights(np.arange(graph.size), np.array([node]))[:, 0]
    if not column.any():
        raise InputError(
            f"{graph.names[node]!r} has no children, so there is nothing to split. In the proof "
            "of Theorem 4, the pole of such a node already rules out a dependence (Claim 1)."
        )
    return np.flatnonzero(column), rational_basis(map(graph.exact, column[column != 0].tolist()))


def _split(graph: Graph, node: int) -> Splitting:
    if graph.head and node in graph.outputs:
        raise InputError("An output under a softmax cannot be split: the others depend on it.")
    children, basis = _outgoing(graph, node)
    weights = [[x * q for x, q in zip(basis.basis, row, strict=True)] for row in basis.coordinates]
    feeds = np.zeros((graph.size, basis.rank))
    feeds[children] = [[*map(float, row)] for row in weights]
    new_inputs = fresh_names((f"u{j + 1}" for j in range(basis.rank)), graph.names)
    blocks = {}
    for index, layer in enumerate(graph.layers):
        old = layer.weights.get(INPUT, np.zeros((layer.width, graph.n_inputs)))
        blocks[index] = np.hstack([old, feeds[graph.span(index)]])
    numbers = by_float([*graph.numbers.values(), *(weight for row in weights for weight in row)])
    wider = replace(graph, numbers=numbers).with_inputs(
        graph.names[: graph.n_inputs] + new_inputs, blocks
    )
    cut = wider.keep(~wider.mask(wider.find([graph.names[node]])))
    # An input that fed only the split node goes with it.
    read = cut.ancestors(np.arange(cut.n_inputs, cut.size))
    outputs = tuple(np.flatnonzero(graph.outputs != node).tolist())
    return Splitting(cut.keep(read).network(), graph.names[node], new_inputs, basis, outputs)
