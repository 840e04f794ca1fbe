"""Isomorphisms of networks: Definitions 4 and 14, and Fefferman's, which allows signs.

Merging clones settles the question only for clone-free networks; in general it is graph
isomorphism. So nodes get colours that any isomorphism must keep, ties are broken by trying each
choice, and the map found is checked weight by weight. Without clones there are no ties.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from netident.activations import Activation, Reflection
from netident.arrays import CACHE_ELEMENTS, Floats, Ints, row_batches
from netident.errors import InputError, NetidentError
from netident.graph.view import Graph, NodeName, fresh_names, on_same_inputs
from netident.network import Network

Hashes: TypeAlias = NDArray[np.int64]

_MIXERS = np.random.default_rng(0).integers(1 << 61, 1 << 62, 5) | 1


class SearchLimitError(NetidentError):
    """A search ended without an answer, where returning None would have claimed one."""


@dataclass(frozen=True)
class Isomorphism:
    """A one-to-one map between the nodes of two networks.

    Attributes:
        nodes: For each node of the first network, its image in the second.
        flipped: The nodes of the first whose value is minus that of their image.
    """

    nodes: Mapping[NodeName, NodeName]
    flipped: frozenset[NodeName] = frozenset()

    def __str__(self) -> str:
        return "\n".join(
            f"{node} -> {'-' * (node in self.flipped)}{image}" for node, image in self.nodes.items()
        )


def isomorphism(
    a: Network, b: Network, *, faithful: bool = True, signs: bool = False, max_steps: int = 2_000
) -> Isomorphism | None:
    """A map from the nodes of `a` to those of `b` that fixes the inputs; None if there is none.

    It keeps activations, biases and weights exactly, and takes edges to edges in both directions.

    Args:
        faithful: Take each output to the output at the same position, so that the networks
            compute the same function. Otherwise the isomorphism is extensional: it takes the
            set of output nodes to the set of output nodes.
        signs: Let a node that is no output change sign, as Fefferman does for tanh.
        max_steps: How many choices among clones to try before raising `SearchLimitError`.
    """
    graphs = on_same_inputs([a, b])
    if signs and any(graph.is_affine(graph.outputs).any() for graph in graphs):
        graphs = [_with_affine_outputs(graph, faithful) for graph in graphs]
    first, second = graphs
    kinds = {x.activation: None for graph in graphs for x in graph.layers}
    if signs and (uneven := [g for g in kinds if g.reflection != Reflection(sign=-1.0)]):
        raise InputError(f"Signs pass only through an odd activation, and {uneven[0]} is not one.")
    if _invariants(first, faithful) != _invariants(second, faithful):
        return None
    left, right = (_ColourRefiner(graph, [*kinds], faithful, signs) for graph in graphs)
    choices = [iter([(left.initial, right.initial)])]
    for _ in range(max_steps):
        while (choice := next(choices[-1], None)) is None:
            choices.pop()
            if not choices:
                return None
        ours, theirs = left.refine(choice[0]), right.refine(choice[1])
        if not np.array_equal(np.sort(ours.kind), np.sort(theirs.kind)):
            continue
        # Ties that are left are often harmless, as between neurons that nothing tells apart.
        images = np.empty(first.size, dtype=np.intp)
        images[np.argsort(ours.kind, kind="stable")] = np.argsort(theirs.kind, kind="stable")
        flips = np.where((ours.side < 0) != (theirs.side[images] < 0), -1.0, 1.0)
        if _holds(left, right, images, flips):
            nodes = dict(zip(first.names, second.named(images), strict=True))
            return Isomorphism(nodes, frozenset(first.named(np.flatnonzero(flips < 0))))
        choices.append(_break_a_tie(ours, theirs))
    raise SearchLimitError(
        f"Undecided after {max_steps:,} choices among clones. Raise max_steps, or merge the "
        "clones first with graph.amalgam(network).network."
    )


def _with_affine_outputs(graph: Graph, faithful: bool) -> Graph:
    """Give activated outputs a node with weight 1, which a flip can turn into the weight -1."""
    outputs = graph.outputs.copy() if faithful or graph.head else np.unique(graph.outputs)
    (places,) = np.nonzero(~graph.is_affine(outputs))
    picker = graph.picker(outputs[places])
    outputs[places] = graph.size + np.arange(len(places))
    names = graph.names + fresh_names((f"output[{place}]" for place in places), graph.names)
    return replace(graph, layers=(*graph.layers, picker), outputs=outputs, names=names)


def _invariants(graph: Graph, faithful: bool) -> tuple[object, ...]:
    edges = sum(np.count_nonzero(block) for _, _, block in graph.blocks())
    # Under a softmax, an output that is listed twice changes the others.
    return graph.size, edges, graph.head, (faithful or graph.head) and len(graph.outputs)


class _Colours(NamedTuple):
    """Changing a node's sign keeps its `kind` and negates its `side`, which is 0 while unknown."""

    kind: Hashes
    side: Hashes

    @property
    def progress(self) -> int:
        return len(np.unique(self.kind)) + int(np.count_nonzero(self.side))

    def single_out(self, node: int, sign: int) -> "_Colours":
        kind, side = self.kind.copy(), self.side.copy()
        kind[node : node + 1] += _MIXERS[0]
        side[node] = side[node] or sign
        return _Colours(kind, side)


class _ColourRefiner:
    """Colours the nodes of one graph, by their roles and then by their weighted neighbours."""

    def __init__(self, graph: Graph, kinds: list[Activation], faithful: bool, signs: bool) -> None:
        self.graph = graph
        self.upward = [(to, source, _hash(block)) for to, source, block in graph.blocks()]
        self.downward = [(source, to, block.T) for to, source, block in reversed(self.upward)]
        self.fixed = graph.mask(graph.outputs) | graph.mask(slice(graph.n_inputs)) | (not signs)
        places = np.full(graph.size, -1)
        places[graph.outputs] = 0
        self.faithful_outputs = graph.outputs if faithful else graph.outputs[:0]
        np.maximum.at(places, self.faithful_outputs, np.arange(len(self.faithful_outputs)))
        if graph.head and not faithful:
            np.add.at(places, graph.outputs, 1)
        activations = [np.full(x.width, -1 - kinds.index(x.activation)) for x in graph.layers]
        self.roles = np.array([np.concatenate([np.arange(graph.n_inputs), *activations]), places])
        self.initial = _Colours(
            _mix(_mix(self.roles[0] + _MIXERS[0]) + places),
            _hash(graph.biases) + self.fixed * _MIXERS[1],
        )

    def refine(self, colours: _Colours) -> _Colours:
        """Sweep up and down until the colours tell no more nodes apart."""
        for _ in range(2 * self.graph.size):
            before = colours.progress
            colours = _refined(_refined(colours, self.upward), self.downward)
            if colours.progress in (before, 2 * self.graph.size):
                break
        return colours


def _refined(colours: _Colours, blocks: list[tuple[slice, slice, Hashes]]) -> _Colours:
    """Refine each colour by its neighbours on one side, after theirs were refined."""
    kind, side = _mix(colours.kind), _mix(colours.side)
    for to, source, block in blocks:
        heard = _mix(kind[source] + _mix(np.abs(side[source]))) | 1
        kind[to] += np.einsum("ij,j->i", np.abs(block), heard)
        side[to] += np.einsum("ij,j->i", block, _mix(heard) * np.sign(side[source]))
    return _Colours(kind + _mix(np.abs(side)), side)


def _mix(numbers: Hashes) -> Hashes:
    """Scramble 64-bit integers, with wrap-around, so that `_mix(-n) == -_mix(n)`."""
    mixed = np.abs(numbers)
    for mixer in _MIXERS[2:]:
        mixed ^= (mixed >> 32) & 0xFFFFFFFF
        mixed *= mixer
    return mixed * np.sign(numbers)


def _hash(weights: Floats) -> Hashes:
    """An odd function of each weight, so zero where there is no edge."""
    flat = weights.ravel()
    hashes = np.empty(len(flat), dtype=np.int64)
    for batch in row_batches(len(flat), 4, CACHE_ELEMENTS):
        hashes[batch] = _mix(np.abs(flat[batch]).view(np.int64)) * np.sign(flat[batch]).astype(int)
    return hashes.reshape(weights.shape)


def _break_a_tie(ours: _Colours, theirs: _Colours) -> Iterator[tuple[_Colours, _Colours]]:
    """Single out one of our nodes that is in doubt, with each image and sign it may have."""
    _, classes, sizes = np.unique(ours.kind, return_inverse=True, return_counts=True)
    options = sizes[classes] * np.where(ours.side == 0, 2, 1)
    (doubtful,) = np.nonzero(options > 1)
    if len(doubtful):
        node = int(doubtful[np.argmin(options[doubtful])])
        for image in np.flatnonzero(theirs.kind == ours.kind[node]).tolist():
            for sign in (1,) if ours.side[node] else (1, -1):
                yield ours.single_out(node, 1), theirs.single_out(image, sign)


def _holds(left: _ColourRefiner, right: _ColourRefiner, images: Ints, flips: Floats) -> bool:
    """Check a map exactly. The edges were counted, so none is left over on either side."""
    first, second = left.graph, right.graph
    return (
        np.array_equal(left.roles, right.roles[:, images])
        and np.array_equal(images[left.faithful_outputs], right.faithful_outputs)
        and bool((flips[left.fixed] > 0).all())
        and np.array_equal(first.biases, flips * second.biases[images])
        and all(
            np.array_equal(
                block, flips[to, None] * second.weights(images[to], images[source]) * flips[source]
            )
            for to, source, block in first.blocks()
        )
    )
