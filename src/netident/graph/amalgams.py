"""The amalgam of networks (Definition 16), and Lemma 1's reduction to one input."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from netident.activations import ActivationLike
from netident.activations.identifiable import ExactLike, exact
from netident.arrays import Ints
from netident.display import Drawable
from netident.errors import InputError
from netident.formats.tracing.tracer import unique_names
from netident.graph.view import Graph, NodeName, by_float, fresh_names, on_same_inputs
from netident.network import INPUT, Layer, Network, Precision
from netident.parallel import Heartbeat, Progress, deadline_after, silent
from netident.structure.reducing.merging import merge_clones


@dataclass(frozen=True, eq=False)
class Amalgam(Drawable):
    """One clone-free network that holds several.

    Attributes:
        network: Its outputs are those of each given network in turn.
        embeddings: For each given network, the node that each of its nodes became.
        columns: For each given network, where its outputs are.
        bound: No output is further than `bound * max(1, largest |input|)` from its original.
            It is zero unless clones inside one network had outgoing weights whose sum rounded.
        timed_out: Whether time ran out, so that later layers may still hold clones.
    """

    picture = "amalgam"

    network: Network
    embeddings: tuple[Mapping[NodeName, NodeName], ...]
    columns: tuple[slice, ...]
    bound: float
    timed_out: bool = False

    @property
    def neurons_before(self) -> int:
        return sum(len(embedding) - self.network.n_inputs for embedding in self.embeddings)

    @property
    def neurons_after(self) -> int:
        images = {node for embedding in self.embeddings for node in embedding.values()}
        return len(images) - self.network.n_inputs

    def __str__(self) -> str:
        moved = f"at most {self.bound:.1e} * max(1, largest |input|)"
        return "\n".join(
            [
                *["Time ran out, so some shared neurons may be left twice."] * self.timed_out,
                f"The amalgam has {self.neurons_after:,} neurons in place of "
                f"{self.neurons_before:,}.",
                f"network  {self.network}",
                f"outputs  {f'move by {moved}' if self.bound else 'exactly the same functions'}",
            ]
        )


def amalgam(
    *networks: Network | Iterable[Network],
    timeout: float | None = None,
    progress: Progress = silent,
) -> Amalgam:
    """Join networks on the same inputs, so that neurons they share are computed once.

    For clone-free networks this is the paper's amalgam, and each embedding is one to one.
    Clones inside one network are merged too. Networks need not be layered or alike.

    Args:
        timeout: Seconds, after which the remaining layers are joined without merging.
    """
    deadline, skipped = deadline_after(timeout), []
    graphs = on_same_inputs(_flatten(networks))
    if any(graph.head for graph in graphs):
        raise InputError(
            "A softmax spans all of a network's outputs, so it cannot be kept in an amalgam. "
            "Join the logits, with --logits or dataclasses.replace(network, head=None)."
        )
    joint, placements = side_by_side(graphs)
    # Reading the outputs, all with one sign, makes the merge's bound hold for each of them.
    is_output = joint.mask(joint.outputs)
    watch = {index: is_output[None, joint.span(index)] for index in range(len(joint.layers))}
    with Heartbeat(progress) as report:
        report(f"Merging the shared neurons of {len(joint.layers):,} layers")

        def goes_on(layer: int) -> bool:
            if time.time() > deadline:
                skipped.append(layer)
            return not skipped

        watched = joint.hidden_network(Layer("output", watch, [0.0]))
        merged = merge_clones(watched, symmetries=False, prune=False, goes_on=goes_on)
    starts = np.cumsum([joint.n_inputs, *merged.network.widths])
    moves = (starts[where.layer] + where.position for where in merged.destinations[:-1])
    images = np.concatenate([np.arange(joint.n_inputs), *moves])
    names = joint.named(np.unique(images, return_index=True)[1])
    result = replace(
        joint, layers=merged.network.hidden, outputs=images[joint.outputs], names=names
    )
    embeddings = tuple(
        dict(zip(graph.names, result.named(images[placement]), strict=True))
        for graph, placement in zip(graphs, placements, strict=True)
    )
    ends = np.cumsum([0, *(len(graph.outputs) for graph in graphs)]).tolist()
    columns = tuple(slice(*pair) for pair in pairwise(ends))
    return Amalgam(result.network(), embeddings, columns, merged.bound, bool(skipped))


def side_by_side(graphs: Sequence[Graph]) -> tuple[Graph, list[Ints]]:
    """The graphs sharing only their inputs, and the new number of each one's nodes."""
    n_inputs = size = graphs[0].n_inputs
    layers: list[Layer] = []
    placements = []
    for graph in graphs:
        offset = len(layers)
        for layer in graph.layers:
            blocks = {s if s == INPUT else s + offset: w for s, w in layer.weights.items()}
            layers.append(replace(layer, weights=blocks))
        placements.append(np.r_[:n_inputs, size : (size := size + graph.size - n_inputs)])
    titles = unique_names([layer.name for layer in layers])
    inputs = graphs[0].names[:n_inputs]
    neurons = (name for graph in graphs for name in graph.names[n_inputs:])
    joint = Graph(
        n_inputs,
        tuple(replace(layer, name=title) for layer, title in zip(layers, titles, strict=True)),
        np.concatenate([new[graph.outputs] for graph, new in zip(graphs, placements, strict=True)]),
        inputs + fresh_names(neurons, inputs),
        by_float(number for graph in graphs for number in graph.numbers.values()),
        precision=Precision.coarsest(*(graph.precision for graph in graphs)),
    )
    return joint, placements


def single_input(
    *networks: Network | Iterable[Network],
    weights: Iterable[ExactLike] | None = None,
    activation: ActivationLike | None = None,
) -> Network:
    """Lemma 1: the amalgam of the networks, with each input turned into a neuron of one new input.

    At `t`, the result is the amalgam at `activation(weights * t)`. So it keeps every linear
    dependence among the outputs, and it is clone-free.

    Args:
        weights: One for each input, distinct and nonzero. By default 1, 2, 3, and so on.
        activation: For the new neurons. By default, the one that the networks use.
    """
    graph = Graph.of(amalgam(*networks).network)
    numbers = [*map(exact, range(1, graph.n_inputs + 1) if weights is None else weights)]
    if not (all(numbers) and len(numbers) == len(set(numbers)) == graph.n_inputs):
        raise InputError(f"Give {graph.n_inputs} distinct nonzero weights, one for each input.")
    if activation is None:
        kinds = {layer.activation for layer in graph.layers if not layer.activation.is_identity}
        if len(kinds) != 1:
            raise InputError("The networks have no single activation. Pass activation=.")
        (activation,) = kinds
    column = np.array([*map(float, numbers)])[:, None]
    glued = Layer("glued", {INPUT: column}, np.zeros(graph.n_inputs), activation)
    raised = (replace(x, weights={s + 1: w for s, w in x.weights.items()}) for x in graph.layers)
    return replace(
        graph,
        n_inputs=1,
        layers=(glued, *raised),
        outputs=graph.outputs + 1,
        names=fresh_names(["t"], graph.names) + graph.names,
        numbers=by_float([*graph.numbers.values(), *numbers]),
    ).network()


def _flatten(networks: Iterable[Network | Iterable[Network]]) -> list[Network]:
    return [x for item in networks for x in (item if isinstance(item, Iterable) else [item])]
