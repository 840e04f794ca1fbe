"""The redundant neurons that can be seen in a network as it stands, before any rewriting."""

from dataclasses import dataclass

import numpy as np

from netident.arrays import Bools
from netident.network import INPUT, Network
from netident.structure.clones import Symmetry
from netident.structure.reducing.draft import BIAS, Draft
from netident.structure.reducing.merging import clone_pairs, clone_steps
from netident.structure.reducing.near import nearest_neighbours
from netident.structure.steps import MergeClones, Neuron


@dataclass(frozen=True)
class NearClones:
    """`scale` times the row of `first` misses that of `second` by `distance` times its length."""

    first: Neuron
    second: Neuron
    scale: float
    distance: float

    def __str__(self) -> str:
        return f"{self.second} is within {self.distance:.1e} of {self.scale:.4g} times {self.first}"


@dataclass(frozen=True, kw_only=True)
class Findings:
    """Redundant hidden neurons, by their original names.

    Attributes:
        constant: No path of non-zero weights leads to them from an input.
        dead: No path of non-zero weights leads from them to an output.
        clones: Under all of the activation's symmetries, exactly or up to stored rounding.
        mergeable: The exact clones whose merging leaves no linear term.
        copies: Activated neurons, outputs included, with literally equal weights and biases.
        near_clones: Closest first.
    """

    constant: tuple[Neuron, ...]
    dead: tuple[Neuron, ...]
    clones: tuple[MergeClones, ...]
    mergeable: tuple[MergeClones, ...]
    copies: tuple[MergeClones, ...]
    near_clones: tuple[NearClones, ...]


def find(network: Network, near: float) -> Findings:
    fed, read = _connected(network)
    draft = Draft(network, network.precision)
    constant, dead, clones, mergeable, copies, near_clones = [], [], [], [], [], []

    def groups(index: int, symmetry: Symmetry, exact: bool = True) -> list[MergeClones]:
        pairs = clone_pairs(draft, index, symmetry, exact=exact)
        return clone_steps(draft, index, pairs.take(fed[index][pairs.copies]))

    for index, layer in enumerate(network.hidden):
        constant += draft.neurons(index, np.flatnonzero(~fed[index]))
        dead += draft.neurons(index, np.flatnonzero(~read[index]))
        symmetry = Symmetry.of(layer.activation)
        found = groups(index, symmetry, exact=False)
        if found:
            # A group that holds up to rounding may hide exact pairs among its members.
            found = list({x.removed: x for x in (*found, *groups(index, symmetry))}.values())
            mergeable += groups(index, Symmetry.of(layer.activation, linear=False))
            copies += groups(index, Symmetry())
        clones += sorted(found, key=lambda clone: clone.removed)
        distinct = fed[index].copy()
        distinct[[clone.removed.position for clone in found]] = False
        near_clones += _near_clones(draft, index, distinct, near)
    if not network.output.activation.is_identity:
        copies += groups(len(network.hidden), Symmetry())
    return Findings(
        constant=tuple(constant),
        dead=tuple(dead),
        clones=tuple(clones),
        mergeable=tuple(mergeable),
        copies=tuple(copies),
        near_clones=tuple(sorted(near_clones, key=lambda pair: pair.distance)),
    )


def _connected(network: Network) -> tuple[dict[int, Bools], dict[int, Bools]]:
    """By layer: the neurons that an input reaches, and those that reach an output."""
    fed = {INPUT: np.ones(network.n_inputs, dtype=bool)}
    read = {index: np.zeros(layer.width, dtype=bool) for index, layer in enumerate(network.layers)}
    read[len(network.hidden)][:] = True
    for index, layer in enumerate(network.layers):
        fed[index] = np.zeros(layer.width, dtype=bool)
        for source, block in layer.weights.items():
            fed[index] |= block.any(axis=1, where=fed[source])
    for index, layer in reversed(list(enumerate(network.layers))):
        for source in layer.weights.keys() - {INPUT}:
            read[source] |= layer.weights[source].any(axis=0, where=read[index][:, None])
    return fed, read


def _near_clones(draft: Draft, index: int, among: Bools, near: float) -> list[NearClones]:
    layer, positions = draft.layers[index], np.flatnonzero(among)
    if len(positions) < 2 or not near:
        return []
    rows = draft.rows(index, [*layer.sources, BIAS])[positions]
    partner, scale, distance = nearest_neighbours(rows, Symmetry.of(layer.activation), near)
    close, everyone = distance <= near, np.arange(len(rows))
    repeated = (partner[partner] == everyone) & (partner > everyone) & close[partner]
    listed = np.flatnonzero(close & ~repeated)
    pairs = (
        draft.neurons(index, positions[partner[listed]]),
        draft.neurons(index, positions[listed]),
    )
    return list(map(NearClones, *pairs, scale[listed].tolist(), distance[listed].tolist()))
