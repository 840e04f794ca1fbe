"""Attacks on the verdicts and on the bounds behind them."""

import math
from dataclasses import replace

import ml_dtypes
import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netident.activations import get_activation
from netident.comparison import Verdict, compare
from netident.comparison.checker.identities import as_floats, relate
from netident.comparison.checker.outputs import conclude
from netident.comparison.checker.rational import evaluate_exactly
from netident.comparison.checker.rewriter import Rewriter
from netident.comparison.checker.steps import LinearStep
from netident.comparison.checker.tolerance import Tolerance
from netident.comparison.witnesses.search import WitnessSearch
from netident.comparison.witnesses.witness import WitnessChecker
from netident.network import FLOAT32, INPUT, Layer
from netident.network.storage import BFLOAT16
from netident.parallel import silent
from tests.support.arbitrary import ACTIVATIONS, any_clones, any_graph, nudged, seeds
from tests.support.disguises import disguise, flip, plant_removable, rescale, shuffle, store
from tests.support.networks import random_graph
from tests.support.pairs import assert_bound_holds, certain_gaps


@settings(max_examples=120)
@given(seeds)
def test_a_disguise_is_proved_and_its_bound_holds(seed):
    rng = np.random.default_rng(seed)
    a = any_graph(rng)
    b = store(flip(disguise(plant_removable(a, rng, count=5), rng), rng, linear=True))
    comparison = compare(a, b, timeout=0)
    assert comparison.verdict is Verdict.EQUIVALENT
    assert comparison.proof.holds_for(a, b)
    assert_bound_holds(a, b, comparison.bound)


@settings(max_examples=120)
@given(seeds, st.sampled_from([1e-8, 1e-6, 1e-4, 1e-1]))
def test_a_change_of_any_size_gets_no_false_verdict(seed, size):
    rng = np.random.default_rng(seed)
    a = store(any_graph(rng))
    b = store(disguise(nudged(a, rng, size), rng))
    comparison = compare(a, b, timeout=0)
    if comparison.verdict is Verdict.EQUIVALENT:
        assert_bound_holds(a, b, comparison.bound)
        assert certain_gaps(a, b, rng.uniform(-1, 1, (100, a.n_inputs))).max() < 1e-4
    elif comparison.verdict is Verdict.DIFFERENT:
        assert size > 1e-8
        assert certain_gaps(a, b, comparison.witness[None]) > 0


@settings(max_examples=30)
@given(seeds, st.sampled_from([(np.float32, FLOAT32), (ml_dtypes.bfloat16, BFLOAT16)]))
def test_rounding_alone_yields_no_witness(seed, storage):
    rng = np.random.default_rng(seed)
    original = any_graph(rng)
    a, b = store(original, *storage), store(disguise(original, rng), *storage)
    checker = WitnessChecker(a, b, Tolerance.between(a, b))
    WitnessSearch(checker, (), rng, math.inf, silent).run(until=1)
    assert checker.witness is None


@settings(max_examples=200)
@given(seeds)
def test_the_bound_holds_even_for_a_senseless_mapping(seed):
    rng = np.random.default_rng(seed)
    a = any_graph(rng)
    b = nudged(a, rng, 0.1)
    rewriter = Rewriter(a, b, Tolerance("anything", relative=2.0, floor=0.0, stored=0.0))
    for index, layer in enumerate(rewriter.layers):
        rewriter.open()
        rewriter.apply(any_clones(rewriter.layers, index, rng, latest=index))
        regime = ("constant", "left", "right")[rng.integers(3)]
        rewriter.apply(LinearStep(index, np.flatnonzero(rng.random(layer.width) < 0.1), regime))
    assert_bound_holds(a, b, conclude(rewriter).bound)


@settings(max_examples=100)
@given(seeds)
def test_exactness_and_tiny_bounds_against_rational_arithmetic(seed):
    rng = np.random.default_rng(seed)
    a = any_graph(rng, ["relu", "leaky_relu(0.25)", "leaky_relu(0.1)", "clipped_relu(6)"], [None])
    a = replace(store(a, np.float16), precision=a.precision)
    b = shuffle(flip(plant_removable(a, rng, count=3, exact=rng.random() < 0.7), rng, linear=True))
    b = rescale(b, rng) if rng.random() < 0.3 else b
    comparison = compare(a, b, timeout=0)
    for point in rng.normal(size=(4, a.n_inputs)) * [[0.1], [1], [3], [1e6]]:
        gaps = np.subtract(evaluate_exactly(a, point), evaluate_exactly(b, point))
        assert max(map(abs, gaps)) <= comparison.bound * np.abs(point).max(initial=1)


@pytest.mark.parametrize("flipped", [False, True])
def test_every_identity_between_activations(flipped):
    z, found = np.linspace(-9, 9, 181), 0
    near = ["leaky_relu(0.10000001)", "elu(2.0000002)", "clipped_identity(3)"]
    activations = [get_activation(name) for name in (*ACTIVATIONS, *near)]
    for own in activations:
        for other in activations:
            if (identity := relate(own, other, flipped, 1e-6)) is not None:
                size = np.array([1.7 if own.homogeneous else 1.0])
                scale, shift, gain, slope, offset = as_floats(identity, size)
                error = np.abs(own(scale * z + shift) - (gain * other(z) + slope * z + offset))
                rate, constant = identity.mismatch
                assert (error <= rate * np.abs(scale * z) + constant + 1e-13).all(), (own, other)
                assert (scale < 0) == flipped
                found += 1
    assert found > 40


def test_a_float64_bound_against_high_precision():
    a = random_graph((3, 5, 4, 1), "sigmoid")
    b = disguise(a)
    bound = compare(a, b).bound

    def precisely(network, point):
        values = {INPUT: mpmath.matrix(point.tolist())}
        for index, layer in enumerate(network.layers):
            total = mpmath.matrix(layer.bias.tolist())
            for source, block in layer.weights.items():
                total += mpmath.matrix(block.tolist()) * values[source]
            values[index] = total.apply(mpmath.sigmoid)
        return total[0]

    with mpmath.workdps(60):
        points = np.random.default_rng(0).uniform(-1, 1, (10, 3))
        assert 0 < max(abs(precisely(a, x) - precisely(b, x)) for x in points) <= bound < 1e-11


def test_products_that_underflow_are_not_exact():
    def chain(weight):
        layers = [Layer("in", {INPUT: [[weight]]}, [0.0]), Layer("on", {0: [[1e-200]]}, [0.0])]
        return replace(random_graph((1, 1)), layers=(*layers, Layer("out", {1: [[1e300]]}, [0.0])))

    comparison = compare(chain(1e-200), chain(2e-200), timeout=0)
    assert not comparison.exact
    assert comparison.bound >= 1e-100
