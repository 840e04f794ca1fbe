"""`trace_lineage`: whether two models share an origin, and which layer came from which."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from netident.arrays import DEFAULT_SEED, Seed, generator
from netident.display import count
from netident.lineage import evidence
from netident.lineage.counterparts import LayerMatch, match_layers, resemblance, tied_share
from netident.lineage.recording import FEWEST_LAYERS, Recording
from netident.lineage.result import LayerOrigin, Lineage, Relation
from netident.lineage.sampling import SAMPLES, TracedPair, record_both
from netident.lineage.weights import match_by_weights
from netident.model import Model, Tensors
from netident.model.dense import DenseModel
from netident.network import Network
from netident.parallel import Progress, deadline_after, silent

_CANDIDATES = 3
"""Layers of A that are tried in full for a layer of B, if the likeliest is not its source."""
_CROWDED = 0.6
"""Unrelated units of many inputs lie further than this from their nearest neighbours."""
_NARROW = 256
"""Up to this width that is quick. Wider layers get the further tries only in related models."""


class LayerPair(NamedTuple):
    of_a: Recording
    of_b: Recording
    match: LayerMatch

    @property
    def may_be_fixed(self) -> bool:
        return self.of_a.site.may_be_fixed and self.of_b.site.may_be_fixed

    @property
    def is_traced(self) -> bool:
        """A new head that is trained for the same task ends much like the old one."""
        if self.of_a.site.is_output and self.of_b.site.is_output:
            return evidence.is_same(self.match)
        return evidence.is_traced(self.match)


def trace_lineage(
    a: Model | Network,
    b: Model | Network,
    *,
    example: Tensors | None = None,
    rng: Seed = DEFAULT_SEED,
    timeout: float | None = None,
    progress: Progress = silent,
) -> Lineage:
    """Correlate the inputs of A's and B's units on random inputs, which no symmetry changes.

    Args:
        example: An input, by name. It gives shapes, and the sizes of real values.
        timeout: Seconds, after which later layers are left out, and `reason` says so.

    Raises:
        MismatchError: If the two do not take the same inputs. Their outputs may differ.
    """
    random = generator(rng)
    if isinstance(a, Network) and isinstance(b, Network) and example is None:
        example = {"input": random.standard_normal((SAMPLES, a.n_inputs))}
    first, second = (
        DenseModel(x, name) if isinstance(x, Network) else x for x, name in ((a, "A"), (b, "B"))
    )
    traced = TracedPair.of((first, second), example)
    return lineage_of_traced(traced, rng=random, timeout=timeout, progress=progress)


def lineage_of_traced(
    traced: TracedPair,
    *,
    rng: Seed = DEFAULT_SEED,
    timeout: float | None = None,
    progress: Progress = silent,
) -> Lineage:
    random, deadline, networks = generator(rng), deadline_after(timeout), traced.networks
    recorded = record_both(traced, random, deadline, progress)
    of_a, of_b, is_autoencoder, is_complete = recorded

    def pair_up(layer: Recording, tries: int, before: LayerPair | None = None) -> LayerPair | None:
        progress(f"Looking for the source of {layer.site.name}")
        pair = _closest(layer, of_a, _given(layer, recorded.of_b), tries, before, random)
        if pair is None:
            return None
        tied = max(_tied(pair.of_a, of_a), _tied(layer, recorded.of_b))
        return pair._replace(match=pair.match._replace(tied=tied))

    pairs: list[LayerPair | None] = []
    for layer in of_b:
        if len(pairs) >= FEWEST_LAYERS and time.time() > deadline:
            of_b, is_complete = of_b[: len(pairs)], False
            break
        pairs.append(pair_up(layer, _CANDIDATES if len(layer.units) <= _NARROW else 1))
    if len(networks) == 2 and any(map(_may_be_crowded, pairs)):
        progress("Matching the units by their weights")
        _keep_stronger(pairs, of_a, match_by_weights(networks[0], networks[1], random, deadline))
    hidden = min(sum(len(x.units) for x in own if not x.site.is_output) for own in (of_a, of_b))
    strength, reason = _verdict([*filter(None, pairs)], hidden, is_autoencoder)
    if is_related := strength >= 1:
        for index, pair in enumerate(pairs):
            is_open = pair and not pair.of_b.site.is_output and not pair.is_traced
            if pair and is_open and time.time() < deadline:
                pairs[index] = pair_up(pair.of_b, _CANDIDATES, pairs[index - 1] if index else None)
    if not is_complete:
        reason += (
            f". The time limit left only the first {count(len(of_a), 'layer')} of A and "
            f"{len(of_b)} of B to examine"
        )
    return Lineage(
        relation=Relation.RELATED if is_related else Relation.NO_EVIDENCE,
        evidence=strength,
        reason=reason,
        layers=_origins(of_b, pairs, is_related),
        layers_of_a=tuple(layer.site.name for layer in of_a),
    )


def _may_be_crowded(pair: LayerPair | None) -> bool:
    if pair is None or pair.of_b.site.is_output or not pair.of_b.site.reads:
        return False
    return pair.match.distance < _CROWDED and evidence.strength(pair.match) < 1


def _keep_stronger(
    pairs: list[LayerPair | None],
    of_a: Sequence[Recording],
    matches: Iterable[tuple[str, str, LayerMatch]],
) -> None:
    """The distance stays that of the units' values, to be comparable with the other layers'."""
    sources = {x.site.name: x for x in of_a}
    places = {pair.of_b.site.name: k for k, pair in enumerate(pairs) if pair}
    for source, name, match in matches:
        old = pairs[places[name]] if name in places else None
        if old and source in sources and evidence.strength(match) > evidence.strength(old.match):
            match = match._replace(distance=old.match.distance)
            pairs[places[name]] = LayerPair(sources[source], old.of_b, match)


def _given(layer: Recording, model: Sequence[Recording]) -> np.ndarray:
    """What a hidden layer's units may follow in any model.

    Skips and starts at the identity pass values on, and a task may call for a unit per output.
    """
    site = layer.site
    fixed = {x.site.node for x in model if x.site.may_be_fixed}
    passed = site.carries | (site.reads & fixed)
    others = (x for x in model if x.site.is_output or x.site.node in passed)
    rows = (x.units for x in others if x.site.positions == site.positions)
    return layer.inputs[:0] if site.is_output else np.vstack([layer.inputs, *rows])


def _tied(layer: Recording, model: Sequence[Recording]) -> float:
    """To the inputs, or to earlier filters that may be standard ones."""
    site = layer.site
    fixed = (x for x in model if x.site.may_be_fixed and x.site.node < site.node)
    rows = (x.units for x in fixed if x.site.positions == site.positions)
    return max(site.fixed_share, tied_share(layer.units, np.vstack([layer.inputs, *rows])))


def _closest(
    layer: Recording,
    others: Sequence[Recording],
    given: np.ndarray,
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
        match = match_layers(fitting[index].units, layer.units, given, rng)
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
    matches = [pair.match for pair in by_source if not pair.may_be_fixed]
    filters = [pair.match for pair in by_source if pair.may_be_fixed]
    if not by_source:
        return 0.0, "no hidden layer of B has the same positions as one of A"
    # With no later layer to judge by, they count, unless they alone are the same in both.
    is_copy = all(evidence.is_same(pair.match) for pair in pairs)
    if not matches and (is_copy or not any(map(evidence.is_same, filters))):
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
    sources: dict[int, int] = {}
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
        # A sum of residual branches may be like A's although its own last branch is another one.
        branch = {sources[x] for x in site.reads - site.carries if x in sources}
        is_own = not site.carries or not branch or not branch.isdisjoint(pair.of_a.site.reads)
        source = closest if is_related and pair.is_traced and is_own else None
        if source is not None:
            sources[site.node] = pair.of_a.site.node
        share, change = evidence.loosely_shared(pair.match), max(0.0, distance - inherited)
        origins.append(LayerOrigin(site.name, source, closest, share, distance, change))
    return tuple(origins)
