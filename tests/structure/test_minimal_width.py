import json
from dataclasses import replace

import numpy as np
import pytest

import netident as ni
from netident.numerics.subset_sums import subset_sum
from netident.structure.theory.width import narrowest
from tests.structure.references import exact_minimal_width, exact_outputs, fits_with
from tests.support.disguises import rescale, store
from tests.support.networks import random_network


def shallow(a, b, s, activation="relu", **options):
    return ni.Network.from_layers([a, np.atleast_2d(s)], [b, None], activation, **options)


def tangled(rng, outputs, activation="relu"):
    """Small integer weights on few hyperplanes, so that coincidences are common."""
    inputs, planes = rng.integers(1, 4), rng.integers(1, 5)
    rows = rng.integers(-2, 3, (planes, inputs + 1))
    rows = np.vstack([rows, -rows])[rng.integers(2 * planes, size=2 * planes + 1)]
    rows = rows * rng.choice([1, 1, 2, 3, 5], (len(rows), 1))
    return shallow(rows[:, :-1], rows[:, -1], rng.integers(-2, 3, (outputs, len(rows))), activation)


@pytest.mark.parametrize("exact", [False, True])
def test_reference_cases(shared, exact):
    for case in json.loads((shared / "cases/minimal_width.json").read_text()):
        result = ni.reduce(shallow(case["a"], case["b"], case["s"]), exact=exact)
        assert (result.neurons, result.minimal) == (case["minimal_width"], True), case["name"]


@pytest.mark.parametrize("outputs", [1, 2, 3])
@pytest.mark.parametrize("activation", ["relu", "leaky_relu(0.25)", "leaky_relu(-0.5)"])
def test_width_is_that_of_exact_enumeration(outputs, activation):
    rng = np.random.default_rng(outputs)
    for trial in range(30):
        network = tangled(rng, outputs, activation)
        result = ni.reduce(network, exact=bool(trial % 2))
        assert result.neurons == exact_minimal_width(network)
        assert result.minimal or result.bound > 0
        points = rng.uniform(-1, 1, (3, network.n_inputs))
        gaps = exact_outputs(result.network, points) - exact_outputs(network, points)
        assert np.abs(gaps).max() <= result.bound < 1e-11


def test_no_smaller_set_from_a_dictionary_of_neurons_fits():
    rng = np.random.default_rng(5)
    for _ in range(25):
        network = tangled(rng, 1)
        result = ni.reduce(network)
        if not 0 < result.neurons <= 4:
            continue
        layers = network.layers[0], result.network.layers[0]
        rows = np.vstack([np.column_stack([x.weights[-1], x.bias]) for x in layers])
        rows = rows[rows[:, :-1].any(axis=1)]
        rows = rows / np.abs(rows).max(axis=1, keepdims=True)
        dictionary = np.unique(np.vstack([rows, -rows]).round(14), axis=0)
        assert fits_with(network, result.neurons, dictionary, rng)
        assert not fits_with(network, result.neurons - 1, dictionary, rng)


@pytest.mark.parametrize(
    ("a", "b", "s"),
    [
        ([[1], [-1], [1]], [0, 0, -1], [1, -1, 1]),
        ([[1, 0], [-1, 0], [0, 1], [0, -1]], [0, 0, 0, 0], [1, -1, 1, -1]),
    ],
)
def test_the_printed_theorem_calls_these_irreducible(a, b, s):
    result = ni.reduce(shallow(a, b, s), exact=True)
    assert (result.neurons, result.minimal, result.bound) == (2, True, 0)


def test_exact_means_that_a_tenth_and_a_fifth_are_not_three_tenths():
    network = shallow([[1], [1], [1], [-1]], [-1, -2, 0, 0], [0.1, 0.2, -0.3, 0.3])
    assert exact_minimal_width(network) == 3
    assert ni.reduce(network, exact=True).neurons == 3
    assert ni.reduce(network).neurons == 2


def test_minimal_is_never_claimed_above_the_exact_width_of_the_original():
    rng = np.random.default_rng(0)
    for _ in range(40):
        network = tangled(rng, 1)
        outgoing = network.output.weights[0] * rng.choice([0.1, 1 / 3, 2.0**-60, 1], network.widths)
        network = shallow(network.layers[0].weights[-1], network.layers[0].bias, outgoing)
        for exact in (False, True):
            result = ni.reduce(network, exact=exact)
            assert result.least_neurons <= exact_minimal_width(network)
            if result.neurons:
                assert result.least_neurons <= exact_minimal_width(result.network)


def flipped_and_restored(network, count):
    """Flip the first neurons of the first layer, and restore their linear terms with pairs."""
    first, second, *rest = network.layers
    rows, outgoing = np.column_stack([first.weights[-1], first.bias]), second.weights[0]
    moved = rows[:count] + np.eye(rows.shape[1])[-1]
    rows = np.vstack([-rows[:count], rows[count:], moved, -moved])
    bias = second.bias - outgoing[:, :count].sum(axis=1)
    outgoing = np.hstack([outgoing, outgoing[:, :count], -outgoing[:, :count]])
    first = ni.Layer(first.name, {-1: rows[:, :-1]}, rows[:, -1], first.activation)
    second = ni.Layer(second.name, {0: outgoing}, bias, second.activation)
    return replace(network, layers=(first, second, *rest))


@pytest.mark.parametrize("activation", ["relu", "softplus", "silu", "gelu"])
@pytest.mark.parametrize("layout", [(6, 20, 1), (40, 20, 3), (5, 30, 20, 20, 2)])
def test_linear_terms_moved_between_neurons_are_put_back(activation, layout):
    network = random_network(layout, activation, 3)
    wider = store(rescale(flipped_and_restored(network, 5)))
    result = ni.reduce(wider)
    assert result.network.widths == network.widths
    assert result.network.is_chain
    assert result.minimal == (len(layout) == 3)
    points = np.random.default_rng(0).normal(size=(50, layout[0]))
    np.testing.assert_allclose(result.network(points), network(points), atol=1e-5)


def test_a_search_that_cannot_finish_reports_an_interval():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(200, 3)), rng.normal(size=200)
    network = shallow(np.vstack([a, -a[:5]]), np.append(b, -b[:5]), rng.normal(size=205) / 9)
    result = ni.reduce(network, timeout=0)
    assert (result.least_neurons, result.neurons, result.minimal) == (200, 202, False)
    assert "between 200 and 202" in str(result)


@pytest.mark.parametrize(
    ("n", "d", "p"),
    [(128, 784, 1), (200, 64, 64), (128, 30, 2), (100, 20, 1), (100, 1, 1), (30, 2, 1), (0, 3, 2)],
)
def test_noisy_orientations_are_found(n, d, p):
    rng = np.random.default_rng(n + d)
    normals, offsets, outgoing = (
        rng.normal(size=(n, d)),
        rng.normal(size=n),
        rng.normal(size=(p, n)),
    )
    flipped = rng.random(n) < 0.5
    remainder = -outgoing[:, flipped] @ normals[flipped]
    normals = normals * (1 + 1e-10 * rng.normal(size=(n, d)))
    g, tolerance = ni.get_activation("silu"), 1e-9 * np.sqrt(n * d * p)
    found = narrowest(normals, offsets, outgoing, remainder, g, tolerance=tolerance, seconds=600)
    assert (found.extra, found.minimal) == (0, True)
    x = rng.normal(size=(9, d))
    np.testing.assert_allclose(
        g(x @ found.weights.T + found.biases) @ found.outgoing.T + found.constant,
        g(x @ normals.T + offsets) @ outgoing.T + x @ remainder.T,
        atol=1e-6,
    )


@pytest.mark.parametrize(("doubled", "pairs"), [(1, 0), (3, 0), (0, 1), (0, 2), (2, 1)])
def test_a_remainder_gets_the_fewest_extra_neurons(doubled, pairs):
    rng = np.random.default_rng(1)
    normals, offsets, outgoing = (
        rng.normal(size=(20, 40)),
        rng.normal(size=20),
        rng.normal(size=(8, 20)),
    )
    carriers = np.vstack([normals[:doubled], rng.normal(size=(pairs, 40))])
    remainder = rng.normal(size=(8, len(carriers))) @ carriers - outgoing[:, 9:] @ normals[9:]
    g = ni.get_activation("relu")
    found = narrowest(normals, offsets, outgoing, remainder, g, tolerance=1e-9, seconds=600)
    assert found.fewest_extra <= found.extra == doubled + 2 * pairs
    x = rng.normal(size=(9, 40))
    np.testing.assert_allclose(
        g(x @ found.weights.T + found.biases) @ found.outgoing.T + found.constant,
        g(x @ normals.T + offsets) @ outgoing.T + x @ remainder.T,
        atol=1e-9,
    )


def test_subset_sums_are_refuted_only_when_there_is_none():
    rng = np.random.default_rng(0)
    subsets = (np.arange(1 << 14)[:, None] >> np.arange(14)) & 1
    answers = set()
    for _ in range(60):
        terms = rng.integers(-9, 10, (rng.choice([1, 3, 12, 20]), 14)).astype(float)
        target = terms @ rng.integers(0, 2, 14) + rng.integers(0, 2) * np.eye(len(terms))[0]
        exists = (subsets @ terms.T == target).all(axis=1).any()
        outcome = subset_sum(terms, target, 1e-9, np.inf)
        assert (outcome.chosen is not None, outcome.refuted) == (exists, not exists)
        answers.add(exists)
    assert answers == {False, True}
