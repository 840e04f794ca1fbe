"""`trace_lineage`: whether two models share an origin, and which layer came from which."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netident.arrays import DEFAULT_SEED, Seed, generator
from netident.display import count
from netident.lineage import evidence
from netident.lineage.counterparts import LayerMatch, match_layers, resemblance
from netident.lineage.recording import Recording
from netident.lineage.result import LayerOrigin, Lineage, Relation
from netident.lineage.sampling import SAMPLES, record_both
from netident.model import Model, Tensors
from netident.model.dense import DenseModel
from netident.network import Network
from netident.parallel import Progress, silent

_CANDIDATES = 3
"""Layers of A that are tried in full for a layer of B, if the likeliest is not its source."""
_NARROW = 256
"""Up to this width that is quick. Wider layers get the further tries only in related models."""


class LayerPair(NamedTuple):
    of_a: Recording
    of_b: Recording
    match: LayerMatch


def trace_lineage(
    a: Model | Network,
    b: Model | Network,
    *,
    example: Tensors | None = None,
    rng: Seed = DEFAULT_SEED,
    progress: Progress = silent,
) -> Lineage:
    """Correlate the inputs of A's and B's units on random inputs, which no symmetry changes.

    Args:
        example: An input, by name. It gives shapes, and the sizes of real values.

    Raises:
        MismatchError: If the two do not take the same inputs. Their outputs may differ.
    """
    random = generator(rng)
    if isinstance(a, Network) and isinstance(b, Network) and example is None:
        example = {"input": random.standard_normal((SAMPLES, a.n_inputs))}
    first, second = (
        DenseModel(x, name) if isinstance(x, Network) else x for x, name in ((a, "A"), (b, "B"))
    )
    of_a, of_b, is_autoencoder = record_both((first, second), example, random, progress)

    def pair_up(layer: Recording, tries: int, before: LayerPair | None = None) -> LayerPair | None:
        progress(f"Looking for the source of {layer.site.name}")
        return _closest(layer, of_a, tries, before, random)

    pairs = [pair_up(x, _CANDIDATES if len(x.units) <= _NARROW else 1) for x in of_b]
    hidden = min(sum(len(x.units) for x in own if not x.site.is_output) for own in (of_a, of_b))
    strength, reason = _verdict([*filter(None, pairs)], hidden, is_autoencoder)
    if is_related := strength >= 1:
        for index, pair in enumerate(pairs):
            if pair and not evidence.is_traced(pair.match):
                pairs[index] = pair_up(pair.of_b, _CANDIDATES, pairs[index - 1] if index else None)
    return Lineage(
        relation=Relation.RELATED if is_related else Relation.NO_EVIDENCE,
        evidence=strength,
        reason=reason,
        layers=_origins(of_b, pairs, is_related),
        layers_of_a=tuple(layer.site.name for layer in of_a),
    )


def _closest(
    layer: Recording,
    others: Sequence[Recording],
    tries: int,
    before: LayerPair | None,
    rng: np.random.Generator,
) -> LayerPair | None:
    """`before` is the previous layer of B with its own closest, whose successor is tried too."""
    fitting = [x for x in others if x.site.positions == layer.site.positions and len(x.units)]
    if not fitting or not len(layer.units):
        return None
    scores = resemblance(layer.units, [x.units for x in fitting], rng)
    later = [k for k, x in enumerate(fitting) if before and x.site.node > before.of_a.site.node]
    pairs = []
    for index in dict.fromkeys([*np.argsort(-scores, kind="stable")[:tries], *later[:1]]):
        match = match_layers(fitting[index].units, layer.units, rng)
        pairs.append(LayerPair(fitting[index], layer, match))
        if evidence.is_traced(match):
            return pairs[-1]
    return max(pairs, key=lambda pair: evidence.loosely_shared(pair.match) * len(pair.match.ratios))


def _verdict(pairs: Sequence[LayerPair], hidden: int, is_autoencoder: bool) -> tuple[float, str]:
    """The strength of the evidence, and the reason in words."""
    if hidden < evidence.FEWEST_SHARED:
        return 0.0, (
            f"one model has {count(hidden, 'hidden unit')} that random inputs move, and "
            f"independent runs with under {evidence.FEWEST_SHARED} can end with the same weights"
        )
    # A layer of A that B repeats is evidence once.
    by_source = {
        pair.of_a.site.node: pair
        for pair in sorted(pairs, key=lambda pair: -pair.match.distance)
        if not pair.of_a.site.is_output and not pair.of_b.site.is_output
    }.values()
    matches = [pair.match for pair in by_source if not pair.of_b.site.may_be_fixed]
    filters = [pair.match for pair in by_source if pair.of_b.site.may_be_fixed]
    if not by_source:
        return 0.0, "no hidden layer of B has the same positions as one of A"
    if not matches:  # There is no later layer to judge by.
        matches, filters = filters, []
    found = evidence.weigh(matches, filters)
    if found.strength < 1 <= evidence.weigh(filters, []).strength:
        return found.strength, "they share only first filters, which may be standard ones"
    if found.strength < 1:
        return found.strength, "independent runs may share as many units"
    if is_autoencoder and (found := evidence.weigh(matches, [], evidence.NEAR_COPIES)).strength < 1:
        return found.strength, "they share units, but so do independent autoencoders of one layer"
    return found.strength, (
        f"{found.shared:,} of {found.examined:,} units examined in {count(found.layers, 'layer')} "
        f"of B have a clear counterpart in A, {found.strength:.1f} times the evidence needed"
    )


def _origins(
    layers: Sequence[Recording], pairs: Sequence[LayerPair | None], is_related: bool
) -> tuple[LayerOrigin, ...]:
    distances: dict[int, float] = {}
    origins = []
    for layer, pair in zip(layers, pairs, strict=True):
        site = layer.site
        inherited = max((distances.get(node, 0.0) for node in site.reads), default=0.0)
        if pair is None:
            distances[site.node] = inherited
            origins.append(LayerOrigin(site.name, None, None, 0.0, 1.0, 0.0))
            continue
        distance = distances[site.node] = pair.match.distance
        closest = pair.of_a.site.name
        source = closest if is_related and evidence.is_traced(pair.match) else None
        share, change = evidence.loosely_shared(pair.match), max(0.0, distance - inherited)
        origins.append(LayerOrigin(site.name, source, closest, share, distance, change))
    return tuple(origins)
