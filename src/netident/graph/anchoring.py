"""Fixing inputs of a network: Definition 17 and Lemma 2 of Vlačić and Bölcskei."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from netident.activations.identifiable import ExactLike, exact
from netident.arrays import DEFAULT_SEED, Bools, Floats, Seed, generator
from netident.display import listed
from netident.errors import InputError
from netident.graph.queries import node_clones
from netident.graph.view import Graph, NodeName
from netident.network import Box, Network, Precision
from netident.network.intervals import interval_bounds
from netident.parallel import Progress, deadline_after, silent

_SEARCH_SCALES = (1.0, 0.1, 10.0)
"""Taken in turn, since a value of the wrong size can saturate neurons into clones."""


@dataclass(frozen=True, eq=False)
class Anchoring:
    """A network with some inputs fixed.

    Attributes:
        network: It takes the other inputs, in their old order.
        values: The fixed inputs.
        removed: The other nodes that became constant, with their values.
        outputs: The old position of each output of `network`.
        constant_outputs: By old position, the outputs that became constant (before any softmax).
        clones: Pairs of nodes that are now clones, or are within rounding of being clones.
        obstacle: After a search that found only clones, the network of Lemma 2's second case.
            It reads the anchored input alone. At the values tried, its two outputs were equal,
            or its one output was constant.
        timed_out: Whether time ended a search before its attempts did.
    """

    network: Network
    values: Mapping[NodeName, float]
    removed: Mapping[NodeName, float]
    outputs: tuple[int, ...]
    constant_outputs: Mapping[int, float]
    clones: tuple[tuple[NodeName, NodeName], ...]
    obstacle: Network | None = None
    timed_out: bool = False

    @property
    def clone_free(self) -> bool:
        """True only if no clones would appear in exact arithmetic either."""
        return not self.clones

    def __str__(self) -> str:
        constants = [f"{place} = {value:.6g}" for place, value in self.constant_outputs.items()]
        pairs = [f"{first} and {second}" for first, second in self.clones]
        lines = {
            "fixed": listed([f"{name} = {value!r}" for name, value in self.values.items()]),
            "network": self.network,
            "removed neurons": f"{len(self.removed):,}",
            "constant outputs": listed(constants) or "none",
            "clones": listed(pairs) or "none",
        }
        return "\n".join(f"{key:<18}{text}" for key, text in lines.items())


def anchor(
    network: Network, values: Mapping[NodeName, ExactLike], *, keep_outputs: bool = False
) -> Anchoring:
    """Fix some inputs, and fold every node that becomes constant into its children's biases.

    Args:
        values: By input name or position.
        keep_outputs: Keep constant outputs in their places. A softmax always keeps them.
    """
    graph = Graph.of(network)
    if not isinstance(values, Mapping) or not values:
        raise InputError("Name the inputs to fix and their values, as in {0: 1.5}.")
    fixed = {graph.find_input(name): float(exact(value)) for name, value in values.items()}
    if len(fixed) < len(values):
        raise InputError("An input is fixed twice, by name and by position.")
    return _anchor(graph, fixed, keep_outputs)


def anchor_clone_free(
    network: Network,
    node: NodeName,
    *,
    attempts: int = 30,
    keep_outputs: bool = False,
    timeout: float | None = None,
    rng: Seed = DEFAULT_SEED,
    progress: Progress = silent,
) -> Anchoring:
    """Lemma 2: search for a value of one input that leaves a clone-free network clone-free.

    For an analytic activation, either almost every value does or none does. If no attempt
    succeeds, the result is the last one, with `clone_free` false and an `obstacle`.

    Args:
        timeout: Seconds, after which no attempt is started. There is then no `obstacle`.
    """
    deadline, graph = deadline_after(timeout), Graph.of(network)
    chosen, rng = graph.find_input(node), generator(rng)
    if attempts < 1:
        raise InputError(f"The search needs at least one attempt, not {attempts}.")
    if pairs := node_clones(graph):
        first, second = graph.named(np.array(pairs[0]))
        raise InputError(
            f"{first!r} and {second!r} are clones already, so no value can help. "
            "Merge them first, with reduce."
        )
    seen: Counter[tuple[NodeName, NodeName]] = Counter()
    for attempt, scale in enumerate(np.resize(_SEARCH_SCALES, attempts), 1):
        progress(f"Trying value {attempt} of at most {attempts}")
        result = _anchor(graph, {chosen: float(scale * rng.normal())}, keep_outputs)
        if result.clone_free:
            return result
        if attempt < attempts and time.time() > deadline:
            return replace(result, timed_out=True)
        seen.update(result.clones)
    ((pair, _),) = seen.most_common(1)
    return replace(result, obstacle=_obstacle(graph, chosen, pair, rng))


def _anchor(graph: Graph, fixed: Mapping[int, float], keep_outputs: bool) -> Anchoring:
    varying = _varying(graph, [*fixed])
    point = np.zeros(graph.n_inputs)
    point[[*fixed]] = [*fixed.values()]
    with np.errstate(all="ignore"):
        _, values = graph.hidden_network().trace(point[None])
        constants = np.where(varying, 0.0, np.hstack([*values.values()])[0])
        biases = graph.biases
        for children, parents, block in graph.blocks():
            biases[children] += block @ constants[parents]
    if not np.isfinite(biases).all():
        raise InputError("These values overflow inside the network. Choose smaller ones.")

    kept = varying | (graph.mask(graph.outputs) & (keep_outputs or graph.head is not None))
    anchored = _cut_edges_from(graph, ~varying).with_biases(biases).keep(kept)
    live = anchored.keep(varying[kept])
    rounding = Precision("anchored", 0.0, _bias_error(graph, varying, point))
    gone = np.flatnonzero(~kept)[len(fixed) :]
    places = np.flatnonzero(~varying[graph.outputs])
    return Anchoring(
        anchored.network(),
        {graph.names[node]: value for node, value in fixed.items()},
        dict(zip(graph.named(gone), constants[gone].tolist(), strict=True)),
        tuple(np.flatnonzero(kept[graph.outputs]).tolist()),
        dict(zip(places.tolist(), constants[graph.outputs[places]].tolist(), strict=True)),
        tuple((live.names[a], live.names[b]) for a, b in node_clones(live, rounding)),
    )


def _varying(graph: Graph, fixed: list[int]) -> Bools:
    free = graph.mask(slice(graph.n_inputs)) & ~graph.mask(fixed)
    if not free.any():
        raise InputError("That fixes every input. Leave one free, or just evaluate the network.")
    return graph.descendants(free)


def _cut_edges_from(graph: Graph, marked: Bools) -> Graph:
    layers = (
        replace(x, weights={s: w * ~marked[graph.span(s)] for s, w in x.weights.items()})
        for x in graph.layers
    )
    return replace(graph, layers=tuple(layers))


def _bias_error(graph: Graph, varying: Bools, point: Floats) -> float:
    """How far rounding may have moved any new bias."""
    # Without the edges from what still varies, each preactivation is that node's new bias.
    with np.errstate(all="ignore"):
        bounds = interval_bounds(
            _cut_edges_from(graph, varying).hidden_network(), Box(point, point)
        )
    return max(float((high - low).max(initial=0)) for low, high in bounds)


def _obstacle(
    graph: Graph, fixed: int, pair: tuple[NodeName, NodeName], rng: np.random.Generator
) -> Network | None:
    """The paths from the anchored input into a pair of nodes that anchoring made clones."""
    ends = graph.find(pair)
    carriers = graph.ancestors(ends) & ~_varying(graph, [fixed])
    ends = ends[graph.weights(ends, np.flatnonzero(carriers)).any(axis=1)]
    if not len(ends):
        return None  # They differ by less than rounding, whatever the input.
    # A common shift keeps the pair's dependence, and parts them from any clone among the rest.
    shifted = graph.with_biases(graph.biases + rng.uniform(0, 1) * graph.mask(ends))
    return replace(shifted, outputs=ends, head=None).keep(carriers | graph.mask(ends)).network()
