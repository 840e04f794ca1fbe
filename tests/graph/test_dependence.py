"""Linear independence, on the examples of Vlačić and Bölcskei and beyond."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given

from netident import Network, graph, identifiable_activation
from tests.support.graphs import clone_free_graphs, zero_network
from tests.support.networks import random_network

SIGMA = identifiable_activation("clipped_relu", epsilon=0.01)
X = np.linspace(-2, 2, 401)[:, None]


def neuron(weight, bias=0.0, activation="tanh"):
    return graph.from_edges([("x", "a", weight)], activation, biases={"a": bias})


def verdict(networks):
    result = graph.independence(networks)
    return result.independent, result.proved


def test_the_zero_network_is_no_longer_zero_under_the_constructed_activation():
    clipped, constructed = zero_network("clipped_relu"), zero_network(SIGMA)
    assert graph.clone_pairs(clipped) == []
    assert np.abs(clipped(X)).max() < 1e-16
    assert np.ptp(constructed(X)) > 1e-4
    assert verdict([clipped]) == (False, False)
    assert verdict([constructed]) == (True, True)


def test_a_numerical_dependence_comes_with_its_coefficients():
    parts = [neuron(w, b, "clipped_relu") for w, b in [(1, 0), (2, 0), (2, -1)]]
    result = graph.independence(parts)
    np.testing.assert_allclose(
        [*result.coefficients, *result.constant], [1, -0.5, -0.5, 0], atol=1e-12
    )
    assert "not proved" in str(result)
    assert verdict(parts[:2]) == (True, False)


def test_four_networks_with_two_outputs_are_dependent_under_any_activation():
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=(3, 1)), rng.normal(size=(4, 3)) * (rng.random((4, 3)) < 0.8)]
    whole = Network.from_layers(weights, [rng.normal(size=3), None], [SIGMA, SIGMA])
    ends = graph.outputs(whole)
    rows = [(0, 2), (0, 3), (1, 3), (1, 2)]
    parts = [graph.ancestor_subnetwork(whole, [ends[i], ends[j]]) for i, j in rows]
    assert all(graph.is_non_degenerate(part) and not graph.clone_pairs(part) for part in parts)
    result = graph.independence(parts)
    assert (result.independent, result.proved) == (False, True)
    assert (result.coefficients * result.coefficients[0]).tolist() == [1, -1, 1, -1]
    assert verdict(parts[:3]) == verdict(whole) == (True, True)


def test_the_outgoing_weights_of_a_clone_pair_can_be_traded():
    a, b = (
        Network.from_layers([[[1.5], [1.5]], [outgoing]], [[0.2, 0.2], None], [SIGMA, SIGMA])
        for outgoing in ([0.25, 0.5], [1.0, -0.25])
    )
    assert graph.clone_pairs(a) == [("fc1[0]", "fc1[1]")]
    assert graph.isomorphism(a, b) is None
    np.testing.assert_allclose(a(X), b(X), atol=1e-14)
    assert verdict([a, b]) == (False, True)


@given(clone_free_graphs(activation=SIGMA), clone_free_graphs(activation=SIGMA))
def test_theorem_2_single_outputs_are_independent_unless_isomorphic(a, b):
    a, b = (graph.ancestor_subnetwork(x, graph.outputs(x)[:1], keep_inputs=True) for x in (a, b))
    if all(graph.parents(x, node) for x in (a, b) for node in graph.biases(x)):
        assert verdict([a, b]) == (graph.isomorphism(a, b) is None, True)


def test_symmetries_give_proved_dependences():
    result = graph.independence([neuron(2, 1, "sigmoid"), neuron(-2, -1, "sigmoid")])
    assert (result.proved, *result.coefficients, *result.constant) == (True, 1, 1, -1)
    ramps = [neuron(w, 0, "relu") for w in (1, -1)]
    line = Network.from_layers([[[4.0]]], [[1.0]], [])
    assert verdict(ramps) == (True, True)
    assert verdict([*ramps, line]) == (False, True)


@pytest.mark.parametrize(
    "networks",
    [
        [neuron(2, 0, "sigmoid"), neuron(1, 0, "tanh")],
        [neuron(1, 0, "relu"), graph.from_edges([("x", "a", 1), ("a", "b", 1)], "relu")],
        [neuron(1e-100, 0, "relu"), neuron(1e100, 0, "relu")],
        [neuron(3, 0, "clipped_relu(3)"), neuron(1, 0, "clipped_relu")],
    ],
)
def test_no_theorem_is_claimed_where_different_neurons_are_dependent(networks):
    assert not graph.independence(networks).independent


def test_a_loose_error_bound_does_not_make_deep_networks_dependent():
    deep = [random_network((2, *[12] * 60, 1), "silu", seed) for seed in range(2)]
    deep = [
        replace(
            x,
            layers=[
                replace(y, weights={s: 1.6 * w for s, w in y.weights.items()}) for y in x.layers
            ],
        )
        for x in deep
    ]
    assert graph.independence(deep, samples=100).independent


def test_outside_the_theorems_the_answer_is_labelled_numerical():
    skip = graph.from_edges([("x", "a", 1), ("a", "b", 1), ("x", "b", 1)], SIGMA)
    assert verdict([skip, neuron(1, 0, SIGMA)]) == (True, False)
    assert verdict([random_network((3, 4, 4, 1), rng=seed) for seed in range(3)]) == (True, False)
    result = graph.independence(replace(random_network((2, 4, 3)), head="softmax"))
    np.testing.assert_allclose([*result.coefficients, *result.constant], [1, 1, 1, -1])


def test_rounding_exact_weights_proves_no_independence():
    def sum_of(u, v):
        edges = [("x", "a", 1), ("x", "b", 2), ("a", "o", u), ("b", "o", v)]
        return graph.from_edges(edges, {"a": SIGMA, "b": SIGMA, "o": "identity"})

    kinks = [neuron("1/3", 1, "relu"), neuron(1, 3, "relu")]
    for pair in (kinks, [sum_of("1/3", 1), sum_of(1, 3)]):
        result = graph.independence(pair)
        assert not result.independent
        np.testing.assert_allclose(result.coefficients, [1, -1 / 3])
    assert graph.independence([neuron(w, 0, SIGMA) for w in ("1/3", "sqrt(2)")]).proved


@pytest.mark.parametrize("distance", [1e3, 1e6])
def test_a_kink_beyond_the_samples_breaks_a_dependence(distance):
    def deep(outgoing):
        weights = [[[1], [1]], [[1, outgoing]], [[1]]]
        return Network.from_layers(weights, [[0, -distance], [1], None], "relu")

    assert verdict([deep(0), deep(1)]) == (True, False)
