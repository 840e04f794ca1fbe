from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from netident import graph
from netident.errors import InputError
from tests.support.graphs import small_graphs
from tests.support.networks import random_graph

T = np.linspace(-2, 2, 9)[:, None]


@given(small_graphs(layered=False), st.sampled_from([0.0, 0.5, -1.3]))
def test_anchoring_keeps_the_varying_outputs_and_reports_the_constant_ones(network, value):
    expected = network(np.column_stack([T, np.full_like(T, value)]))
    result = graph.anchor(network, {"y": value})
    assert sorted([*result.outputs, *result.constant_outputs]) == [*range(network.n_outputs)]
    np.testing.assert_allclose(result.network(T), expected[:, result.outputs], atol=1e-14)
    for place, constant in result.constant_outputs.items():
        np.testing.assert_allclose(expected[:, place], constant, atol=1e-14)
    assert {*graph.nodes(result.network), *result.removed, "y"} == set(graph.nodes(network))
    assert len(result.clones) >= len(graph.clone_pairs(result.network))
    whole = graph.anchor(network, {1: value}, keep_outputs=True).network
    np.testing.assert_allclose(whole(T), expected, atol=1e-14)


@given(small_graphs())
def test_a_layered_network_stays_layered(network):
    assert graph.is_layered(graph.anchor(network, {"x": 0.3}).network)


def test_several_inputs_under_a_softmax():
    network = replace(random_graph((4, 6, 5, 3)), head="softmax")
    x = np.random.default_rng(0).normal(size=(7, 4)) * [0, 1, 0, 1] + [1.5, 0, -2, 0]
    result = graph.anchor(network, {2: -2, "x[0]": 1.5})
    np.testing.assert_allclose(result.network(x[:, [1, 3]]), network(x), atol=1e-14)


def test_the_search_avoids_the_value_that_makes_clones():
    edges = [("x", "a", 1), ("y", "a", 1), ("x", "b", 1), ("y", "b", 2)]
    network = graph.from_edges(edges, "tanh")
    assert graph.anchor(network, {"y": 0}).clones == (("a", "b"),)
    found = graph.anchor_clone_free(network, "y")
    assert (found.clone_free, found.obstacle) == (True, None)
    assert graph.clone_pairs(found.network) == []


@pytest.mark.parametrize("reaches_both", [False, True])
def test_where_every_value_fails_the_obstacle_has_a_dependence(reaches_both):
    # sigmoid(y) + sigmoid(-y) is 1, but in floats only up to rounding.
    edges = [("y", "p", 1), ("y", "q", -1), ("x", "r", 1), ("r", "a", 1), ("r", "b", 1)]
    edges += [("p", "a", 3), ("q", "b", -3) if reaches_both else ("q", "a", 3)]
    network = graph.from_edges(edges, "sigmoid", biases={"b": 3})
    result = graph.anchor_clone_free(network, "y")
    assert not result.clone_free
    values = result.obstacle(T)
    assert values.shape[1] == 1 + reaches_both
    assert np.ptp(values, axis=int(reaches_both)).max() < 1e-15
    assert graph.inputs(result.obstacle) == ("y",)
    assert graph.clone_pairs(result.obstacle) == []
    assert graph.is_non_degenerate(result.obstacle)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({}, "Name the inputs"),
        ({2: 1.0}, "not one of"),
        ({-1: 1.0}, "not one of"),
        ({"fc1[0]": 1.0}, "not one of"),
        ({0: np.nan}, "finite"),
        ({0: 1, 1: 1}, "every input"),
        ({0: 1, "x[0]": 2}, "twice"),
    ],
)
def test_bad_anchors_are_refused(values, reason):
    with pytest.raises(InputError, match=reason):
        graph.anchor(random_graph((2, 3, 1)), values)
