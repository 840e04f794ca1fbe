"""A network seen neuron by neuron, as in Vlačić and Bölcskei's Definition 8.

Nodes are numbered: the inputs first, then each layer's neurons. An affine output that only
passes on one neuron (weight 1, bias 0) is no node, but marks that neuron as an output. That is
how a `Network` holds activated outputs at any level.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from netident.activations.identifiable import Exact, exact
from netident.arrays import Bools, Floats, Ints
from netident.errors import InputError
from netident.formats.tracing.tracer import unique_names
from netident.network import FLOAT64, INPUT, Head, Layer, Network, Precision

NodeName: TypeAlias = Hashable
"""A node's name. Without names of its own, a network has `x[0]`, ..., `fc1[0]`, and so on."""


class Labels(NamedTuple):
    names: tuple[NodeName, ...]
    numbers: Mapping[float, Exact]


@dataclass(frozen=True, eq=False, repr=False)
class LabelledNetwork(Network):
    """A network that remembers its nodes' names, and the exact numbers behind its floats."""

    # Not an argument, so that `dataclasses.replace` drops labels instead of misplacing them.
    labels: Labels | None = field(default=None, init=False)


@dataclass(frozen=True, eq=False)
class Graph:
    """The nodes of a network, in dense blocks.

    Attributes:
        layers: Every neuron in them is a node.
        outputs: Node numbers, in the order of the network's outputs. They may repeat.
        numbers: The exact value of each weight or bias that is not just its float.
    """

    n_inputs: int
    layers: tuple[Layer, ...]
    outputs: Ints
    names: tuple[NodeName, ...]
    numbers: Mapping[float, Exact] = field(default_factory=dict)
    head: Head | None = None
    precision: Precision = FLOAT64

    @staticmethod
    def of(network: Network) -> Graph:
        if not isinstance(network, Network):
            raise InputError(
                f"Expected a Network, not a {type(network).__name__}. Build one with "
                "netident.load, Network.from_layers, graph.from_edges or graph.from_networkx."
            )
        network.require_unquantised("take the graph of")
        starts = np.cumsum([network.n_inputs, *network.widths])
        last, outputs = network.output, _marked_nodes(network.output, starts)
        (own,) = np.nonzero(outputs < 0)
        outputs[own] = starts[-1] + np.arange(len(own))
        if len(own) < last.width:
            blocks = {source: block[own] for source, block in last.weights.items()}
            last = Layer(last.name, blocks, last.bias[own], last.activation)
        layers = (*network.hidden, last) if last.width else network.hidden
        labels = network.labels if isinstance(network, LabelledNetwork) else None
        if labels is None:
            stems = unique_names(["x", *(layer.name for layer in network.layers)])
            positions = [*map(range, (network.n_inputs, *network.widths)), own.tolist()]
            names = (f"{s}[{p}]" for s, some in zip(stems, positions, strict=True) for p in some)
            labels = Labels(tuple(names), {})
        return Graph(network.n_inputs, layers, outputs, *labels, network.head, network.precision)

    def network(self) -> Network:
        graph = self._with_outputs_last()
        last = graph.layers[-1:] if graph._ends_in_its_outputs() else ()
        layers = graph.layers if last else (*graph.layers, graph.picker(graph.outputs))
        network = LabelledNetwork(self.n_inputs, layers, head=self.head, precision=self.precision)
        object.__setattr__(network, "labels", Labels(graph.names, self.numbers))
        return network

    def hidden_network(self, last: Layer | None = None) -> Network:
        """A network in which every node is an input or hidden, as `structure` wants them."""
        return Network(self.n_inputs, (*self.layers, last or Layer("output", {}, [])))

    @cached_property
    def starts(self) -> Ints:
        """The number of each layer's first node, then the count of all nodes."""
        return np.cumsum([self.n_inputs, *(layer.width for layer in self.layers)])

    @property
    def size(self) -> int:
        return len(self.names)

    @property
    def biases(self) -> Floats:
        return np.concatenate([np.zeros(self.n_inputs), *(layer.bias for layer in self.layers)])

    def span(self, source: int) -> slice:
        """The nodes of a layer, or the inputs."""
        return slice(0 if source == INPUT else self.starts[source], self.starts[source + 1])

    def blocks(self) -> Iterator[tuple[slice, slice, Floats]]:
        """The children, the parents and the weights of each block, in topological order."""
        for index, layer in enumerate(self.layers):
            for source, block in layer.weights.items():
                yield self.span(index), self.span(source), block

    def by_layer(self, nodes: Ints) -> dict[int, tuple[Ints, Ints]]:
        """For each layer that holds some of `nodes`: their places in `nodes`, and in the layer."""
        sources = np.searchsorted(self.starts, nodes, side="right") - 1
        places = {int(s): np.flatnonzero(sources == s) for s in np.unique(sources)}
        return {s: (where, nodes[where] - self.span(s).start) for s, where in places.items()}

    def weights(self, children: Ints, parents: Ints) -> Floats:
        """The weight from each of `parents` into each of `children`; zero where no edge is."""
        matrix, columns = np.zeros((len(children), len(parents))), self.by_layer(parents)
        for index, (places, rows) in self.by_layer(children).items():
            blocks = {} if index == INPUT else self.layers[index].weights
            for source in blocks.keys() & columns.keys():
                across, picked = columns[source]
                matrix[np.ix_(places, across)] = blocks[source][rows][:, picked]
        return matrix

    def incoming(self, children: Ints) -> dict[int, Floats]:
        """Blocks for a new layer whose neurons have the same parents and weights as these."""
        blocks: dict[int, Floats] = {}
        for index, (places, rows) in self.by_layer(children).items():
            for source, block in self.layers[index].weights.items():
                if source not in blocks:
                    blocks[source] = np.zeros((len(children), block.shape[1]))
                blocks[source][places] = block[rows]
        return blocks

    def picker(self, nodes: Ints) -> Layer:
        """An affine layer that passes on the values of these nodes."""
        blocks = {}
        for source, (places, positions) in self.by_layer(nodes).items():
            blocks[source] = np.zeros((len(nodes), len(self.names[self.span(source)])))
            blocks[source][places, positions] = 1
        return Layer("output", blocks, np.zeros(len(nodes)))

    def is_affine(self, nodes: Ints) -> Bools:
        """Which of these nodes are inputs or have no activation."""
        affine = np.array([True, *(layer.activation.is_identity for layer in self.layers)])
        return affine[np.searchsorted(self.starts, nodes, side="right")]

    def mask(self, nodes: Ints | Sequence[int] | slice) -> Bools:
        mask = np.zeros(self.size, dtype=bool)
        mask[nodes] = True
        return mask

    def ancestors(self, nodes: Ints) -> Bools:
        """Marks these nodes and all from which a path leads to them."""
        found = self.mask(nodes)
        for children, parents, block in reversed([*self.blocks()]):
            found[parents] |= block[found[children]].any(axis=0)
        return found

    def descendants(self, marked: Bools) -> Bools:
        """Marks the marked nodes and all to which a path leads from them."""
        found = marked.copy()
        for children, parents, block in self.blocks():
            found[children] |= block.any(axis=1, where=found[parents])
        return found

    def levels(self) -> Ints:
        levels = np.zeros(self.size, dtype=np.intp)
        for children, parents, block in self.blocks():
            highest = np.where(block, levels[parents], -1).max(axis=1, initial=-1)
            levels[children] = np.maximum(levels[children], highest + 1)
        return levels

    def keep(self, kept: Bools) -> Graph:
        """Drop the unmarked nodes, with their edges and the outputs at them."""
        renumbered = {INPUT: INPUT}
        layers: list[Layer] = []
        for index, layer in enumerate(self.layers):
            if (rows := kept[self.span(index)]).any():
                blocks = {
                    renumbered[source]: block[rows][:, kept[self.span(source)]]
                    for source, block in layer.weights.items()
                    if source in renumbered
                }
                blocks = {source: block for source, block in blocks.items() if block.any()}
                renumbered[index] = len(layers)
                layers.append(Layer(layer.name, blocks, layer.bias[rows], layer.activation))
        return replace(
            self,
            n_inputs=int(kept[: self.n_inputs].sum()),
            layers=tuple(layers),
            outputs=(np.cumsum(kept) - 1)[self.outputs[kept[self.outputs]]],
            names=self.named(np.flatnonzero(kept)),
        )

    def with_biases(self, biases: Floats) -> Graph:
        layers = (replace(x, bias=biases[self.span(i)]) for i, x in enumerate(self.layers))
        return replace(self, layers=tuple(layers))

    def with_inputs(self, names: Sequence[NodeName], blocks: Mapping[int, Floats]) -> Graph:
        """Other inputs, with the block from them into each layer that reads any."""
        layers = []
        for index, layer in enumerate(self.layers):
            weights = {source: w for source, w in layer.weights.items() if source != INPUT}
            weights |= {INPUT: blocks[index]} if index in blocks else {}
            layers.append(replace(layer, weights=weights))
        return replace(
            self,
            n_inputs=len(names),
            layers=tuple(layers),
            outputs=self.outputs + len(names) - self.n_inputs,
            names=(*names, *self.names[self.n_inputs :]),
        )

    def named(self, nodes: Ints) -> tuple[NodeName, ...]:
        return tuple(self.names[node] for node in nodes.tolist())

    def find(self, names: Iterable[NodeName]) -> Ints:
        """The numbers of nodes given by name."""
        try:
            return np.array([self._numbering[name] for name in names], dtype=np.intp)
        except (KeyError, TypeError) as error:
            some = ", ".join(map(repr, self.names[:2] + self.names[2:][-2:]))
            raise InputError(f"There is no node {error}. Some that exist: {some}.") from None

    def find_input(self, name: NodeName) -> int:
        """An input, given by name or, if no node has that name, by position."""
        by_position = isinstance(name, Integral) and name not in self._numbering
        node = int(name) if by_position else int(self.find([name])[0])  # type: ignore[call-overload]
        if not 0 <= node < self.n_inputs:
            raise InputError(f"{name!r} is not one of the network's {self.n_inputs} inputs.")
        return node

    def exact(self, number: float) -> Exact:
        return self.numbers[number] if number in self.numbers else exact(number)

    @cached_property
    def _numbering(self) -> dict[NodeName, int]:
        return {name: node for node, name in enumerate(self.names)}

    def _ends_in_its_outputs(self) -> bool:
        last = self.layers[-1] if self.layers else None
        return (
            last is not None
            and np.array_equal(self.outputs, np.arange(self.starts[-2], self.size))
            and bool((_marked_nodes(last, self.starts) < 0).all())
        )

    def _with_outputs_last(self) -> Graph:
        """Gather the outputs in one last layer, if nothing reads them and they are alike."""
        kinds = {self.layers[index].activation for index in self.by_layer(self.outputs)}
        is_output = self.mask(self.outputs)
        if (
            len(kinds) != 1
            or is_output.sum() < len(self.outputs)
            or self._ends_in_its_outputs()
            or any(block[:, is_output[parents]].any() for _, parents, block in self.blocks())
        ):
            return self
        kind = next(iter(kinds), "identity")
        last = Layer("output", self.incoming(self.outputs), self.biases[self.outputs], kind)
        doubled = replace(
            self,
            layers=(*self.layers, last),
            outputs=self.size + np.arange(last.width),
            names=self.names + self.named(self.outputs),
        )
        return doubled.keep(~doubled.mask(self.outputs))


def _marked_nodes(layer: Layer, starts: Ints) -> Ints:
    """For each neuron of a last layer, the neuron that it only passes on, or -1."""
    marked, edges = np.full(layer.width, -1), np.zeros(layer.width, dtype=np.intp)
    if layer.activation.is_identity:
        for source, block in layer.weights.items():
            edges += np.count_nonzero(block, axis=1)
            if source != INPUT:
                rows, columns = np.nonzero(block == 1)
                marked[rows] = starts[source] + columns
    return np.where((edges == 1) & (layer.bias == 0), marked, -1)


def on_same_inputs(networks: Iterable[Network]) -> list[Graph]:
    """Graphs whose inputs are in one order: by name where names were given, else by position."""
    graphs = [Graph.of(network) for network in networks]
    if not graphs:
        raise InputError("Give at least one network.")
    order = graphs[0].names[: graphs[0].n_inputs]
    unnamed = tuple(f"x[{position}]" for position in range(len(order)))
    for place, graph in enumerate(graphs):
        names = graph.names[: graph.n_inputs]
        if len(names) != len(order):
            raise InputError(
                f"The networks must share their inputs, but the first has {len(order)} "
                f"and number {place + 1} has {len(names)}."
            )
        if names != order and set(names) == set(order):
            columns = graph.find(order)
            reading = ((i, x) for i, x in enumerate(graph.layers) if INPUT in x.weights)
            graphs[place] = graph.with_inputs(
                order, {index: layer.weights[INPUT][:, columns] for index, layer in reading}
            )
        elif names != order and unnamed not in (names, order):
            stranger = next(name for name in names if name not in order)
            raise InputError(
                f"The networks must share their inputs, but only number {place + 1} has "
                f"the input {stranger!r}. Give the inputs the same names."
            )
    return graphs


def fresh_names(wanted: Iterable[NodeName], taken: Sequence[NodeName]) -> tuple[NodeName, ...]:
    """The wanted names, with `#2`, `#3` and so on after those that are in use."""
    names: list[Any] = [*taken, *wanted]
    return tuple(unique_names(names)[len(taken) :])


def by_float(numbers: Iterable[Exact]) -> dict[float, Exact]:
    """For `Graph.numbers`: each number by its float, which must stand for no other."""
    table: dict[float, Exact] = {}
    for number in numbers:
        rounded = float(number)
        if (other := table.setdefault(rounded, number)) != number or (number and not rounded):
            raise InputError(
                f"{number} rounds to the same float as {other if other != number else 0}, so a "
                "network cannot tell them apart. Write equal numbers the same way."
            )
    return {rounded: number for rounded, number in table.items() if number != rounded}
