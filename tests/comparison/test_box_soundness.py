"""Bounds and witnesses on a box, against brute force."""

import itertools
import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netident.activations import Grid
from netident.activations.quantisers import dynamic_quantiser, quantiser
from netident.comparison import Proof, Verdict, compare
from netident.comparison.checker.rational import evaluate_exactly
from netident.comparison.classes import ClassRule
from netident.comparison.mapping.resemblance import pair_on_box
from netident.comparison.scores import scores_of
from netident.network import Box, Layer, Network
from netident.network.relaxation.joint import JointNetwork
from netident.network.relaxation.points import enclosures
from netident.network.relaxation.tightening import relax
from tests.support.arbitrary import any_clones, any_graph, nudged, seeds
from tests.support.disguises import disguise
from tests.support.networks import random_network
from tests.support.pairs import quantised

radii = st.sampled_from([0.0, 1e-3, 0.3, 3.0])
KINKS = ["relu", "leaky_relu(0.1)", "leaky_relu(-1)", "leaky_relu(3)", "clipped_relu"]
ROUNDS = 5


def any_box(rng, size, radius):
    centre = rng.normal(size=size)
    return Box(centre - radius * rng.random(size), centre + radius * rng.random(size))


def crowd(box, rng, count=2000):
    """Corners, faces and the inside."""
    return box.clip(box.centre + box.radius * rng.uniform(-2, 2, (count, len(box.low))).clip(-1, 1))


def with_quantisers(network, rng):
    """A chain that rounds its inputs and its layers, coarsely and with early saturation."""

    def any_quantiser(low=None):
        if low is None and rng.random() < 0.3:
            return dynamic_quantiser()
        low = -int(rng.integers(40)) if low is None else low
        return quantiser(Grid(float(rng.choice([0.01, 0.05, 0.3])), low, int(rng.integers(3, 200))))

    parts = [(np.eye(network.n_inputs), np.zeros(network.n_inputs), any_quantiser())]
    for layer in network.layers:
        is_folded = layer.activation.name == "relu" and rng.random() < 0.7
        activation = any_quantiser(0) if is_folded else layer.activation
        parts.append((*layer.weights.values(), layer.bias, activation))
        if not is_folded and rng.random() < 0.7:
            parts.append((np.eye(layer.width), np.zeros(layer.width), any_quantiser()))
    layers = [Layer(f"q{k}", {k - 1: w}, b, g) for k, (w, b, g) in enumerate(parts)]
    grid = Grid(1 / 256, 0, 255) if network.head == "softmax" and rng.random() < 0.5 else None
    return Network(network.n_inputs, layers, head=network.head, head_grid=grid)


def any_pair(rng):
    kind = rng.integers(4)
    if kind == 0:
        a = any_graph(rng)
        return a, disguise(nudged(a, rng, rng.choice([1e-3, 0.05, 1.0])), rng)
    # Enough inputs that neurons are cut, and few enough neurons that samples reach the extremes.
    layout = (rng.choice([1, 2, 20]), *rng.integers(2, 7, rng.integers(1, 4)), rng.integers(1, 5))
    a = random_network(layout, str(rng.choice([*KINKS, "relu", "relu", "tanh"])), rng)
    a = replace(a, head=rng.choice([None, "softmax", "log_softmax"]) if layout[-1] > 1 else None)
    b = quantised(a, bits=rng.choice([3, 6]))
    if kind == 1:
        return a, disguise(b, rng)
    return (with_quantisers(a, rng) if rng.random() < 0.3 else a), with_quantisers(b, rng)


def bounds_and_suspects(claim, a, b):
    rounds = list(itertools.islice(claim.rounds(a, b, math.inf), ROUNDS))
    return [x.bound for x in rounds], [claim.box.clip(x.suspects) for x in rounds]


@settings(max_examples=40, deadline=None)
@given(seeds, radii)
def test_no_gap_is_above_its_bound(seed, radius):
    rng = np.random.default_rng(seed)
    a, b = any_pair(rng)[:: rng.choice([1, -1])]
    box = any_box(rng, a.n_inputs, radius)
    bounds, suspects = bounds_and_suspects(pair_on_box(a, b, box, rng, atol=0.0), a, b)
    points = np.vstack([crowd(box, rng), *suspects])
    assert np.abs(a(points) - b(points)).max() <= min(bounds) + 1e-13 < np.inf


@settings(max_examples=25, deadline=None)
@given(seeds, radii)
def test_the_bound_holds_whatever_the_pairing_and_the_heads(seed, radius):
    rng = np.random.default_rng(seed)
    a = any_graph(rng)
    b = replace(nudged(a, rng, 0.05), head=rng.choice([a.head, a.head, "softmax", None]))
    layers, box = (*a.layers, *b.layers), any_box(rng, a.n_inputs, radius)
    steps = [any_clones(layers, k, rng, latest=k) for k in range(len(a.layers), len(layers))]
    bounds, suspects = bounds_and_suspects(Proof(steps=tuple(steps), box=box, atol=0.0), a, b)
    points = np.vstack([crowd(box, rng), *suspects])
    assert np.abs(a(points) - b(points)).max() <= min(bounds) + 1e-13 < np.inf


@settings(max_examples=20, deadline=None)
@given(seeds)
def test_bounds_at_the_level_of_float64_against_rational_arithmetic(seed):
    rng = np.random.default_rng(seed)
    a = any_graph(rng, KINKS, [None])
    b, box = disguise(a, rng), any_box(rng, a.n_inputs, rng.choice([0.0, 1e-15, 1.0]))
    bounds, suspects = bounds_and_suspects(pair_on_box(a, b, box, rng, atol=0.0), a, b)
    for point in np.vstack([crowd(box, rng, 4), suspects[0][:4]]):
        ours, theirs = evaluate_exactly(a, point), evaluate_exactly(b, point)
        assert max(abs(x - y) for x, y in zip(ours, theirs, strict=True)) <= Fraction(min(bounds))
        for low, high in enclosures(a, point[None]):
            assert all(x <= y <= z for x, y, z in zip(low[0], ours, high[0], strict=True))


def any_rule(rng, network):
    lowest = bool(rng.random() < 0.3)
    if rng.random() < 0.4 and network.output.activation.is_identity:
        return ClassRule(confidence=float(rng.choice([0.2, 0.45, 0.55, 0.9])), lowest=lowest)
    return ClassRule(margin=float(rng.choice([0, 0.01, 0.3])), lowest=lowest)


def leads_where_classes_differ(a, b, rule, points):
    ours, theirs = scores_of(a, rule), scores_of(b, rule)
    scores = rule.scores(ours.network(points))
    differ = ours.classes(rule, points) != theirs.classes(rule, points)
    return rule.lead(scores, scores.argmax(axis=1))[differ]


@settings(max_examples=50, deadline=None)
@given(seeds, st.sampled_from([0.1, 1.0, 5.0]))
def test_classes_differ_at_no_lead_above_the_bound(seed, radius):
    rng = np.random.default_rng(seed)
    a, b = any_pair(rng)[:: rng.choice([1, -1])]
    if a.n_outputs == 1:
        a, b = replace(a, head=None), replace(b, head=None)
    box, rule = any_box(rng, a.n_inputs, radius), any_rule(rng, a)
    rule = (
        rule if b.output.activation.is_identity or b.is_quantised else ClassRule(lowest=rule.lowest)
    )
    bounds, suspects = bounds_and_suspects(pair_on_box(a, b, box, rng, rule=rule), a, b)
    leads = leads_where_classes_differ(a, b, rule, np.vstack([crowd(box, rng), *suspects]))
    assert leads.max(initial=-np.inf) <= min(bounds, default=np.inf) + 1e-13

    comparison = compare(a, b, box=box, rule=rule, timeout=0)
    if comparison.verdict is Verdict.EQUIVALENT:
        assert (leads < rule.least_lead).all()
    elif comparison.verdict is Verdict.DIFFERENT:
        assert np.array_equal(box.clip(comparison.witness), comparison.witness)
        (lead,) = leads_where_classes_differ(a, b, rule, comparison.witness[None])
        assert lead >= rule.least_lead


@settings(max_examples=20, deadline=None)
@given(seeds)
def test_a_point_is_enclosed_through_quantisers(seed):
    rng = np.random.default_rng(seed)
    network = with_quantisers(random_network((3, 5, 4, 2), rng=rng), rng)
    points = rng.normal(size=(50, 3))
    ((low, high),) = enclosures(network, points)
    assert ((low <= network(points)) & (network(points) <= high)).all()
    assert np.median(high - low) < 1e-10


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_products_that_underflow_or_overflow_give_no_false_bound(size):
    def chain(last):
        weights = [[[size]], [[size]], [[last / size]], [[1 / size]]]
        return Network.from_layers(weights, None, "relu")

    box = Box(np.zeros(1), np.ones(1))
    bounds, _ = bounds_and_suspects(Proof(steps=(), box=box, atol=0.0), chain(1.0), chain(2.0))
    assert min(bounds) >= 1


@settings(max_examples=25, deadline=None)
@given(seeds, radii)
def test_every_neuron_stays_within_its_bounds(seed, radius):
    rng = np.random.default_rng(seed)
    network = any_graph(rng)
    box, joint = any_box(rng, network.n_inputs, radius), JointNetwork([network])
    with np.errstate(all="ignore"):
        relaxed = relax(
            joint, joint.unbounded(box.low[None], box.high[None]), all_of=lambda _: True
        )
    sums, _ = network.trace(crowd(box, rng, 300))
    for index, z in enumerate(sums):
        low, high = relaxed.sums(index)
        assert ((low <= z) & (z <= high)).all()
