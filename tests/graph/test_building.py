import pickle
from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
from hypothesis import given

from netident import Network, graph
from netident.errors import InputError
from tests.support.graphs import edges_of, small_graphs
from tests.support.networks import random_graph, random_network

EDGES = [("u", "a", 2), ("v", "a", -1), ("a", "b", 0.5), ("v", "b", "sqrt(2)"), ("u", "c", 3)]


@pytest.fixture
def network():
    return graph.from_edges(EDGES, "tanh", biases={"a": 0.25}, outputs=["b", "a", "c"])


def test_outputs_are_activated_and_sit_at_any_level(network):
    u, v = 0.3, -0.7
    a = np.tanh(2 * u - v + 0.25)
    expected = [np.tanh(a / 2 + np.sqrt(2) * v), a, np.tanh(3 * u)]
    np.testing.assert_allclose(network([u, v]), expected, rtol=1e-15)
    assert (graph.inputs(network), graph.outputs(network)) == (("u", "v"), ("b", "a", "c"))
    assert graph.parents(network, "b") == {"v": np.sqrt(2), "a": 0.5}
    assert graph.levels(network) == {"u": 0, "v": 0, "a": 1, "c": 1, "b": 2}
    assert graph.biases(network) == {"a": 0.25, "b": 0, "c": 0}
    assert graph.is_non_degenerate(network)
    assert not graph.is_layered(network)


def test_names_survive_pickling_but_not_rebuilding(network):
    assert graph.nodes(pickle.loads(pickle.dumps(network))) == graph.nodes(network)
    assert graph.inputs(replace(network, layers=network.layers)) == ("x[0]", "x[1]")


def test_an_ancestor_subnetwork_drops_other_inputs_unless_asked(network):
    assert graph.nodes(graph.ancestor_subnetwork(network, ["c"])) == ("u", "c")
    kept = graph.ancestor_subnetwork(network, ["c"], keep_inputs=True)
    assert kept([0.3, 5.0]) == pytest.approx(np.tanh(0.9))
    assert not graph.is_non_degenerate(kept)


def test_zero_rows_and_columns_are_degenerate():
    for first, second in [([[1], [0]], [[1, 1]]), ([[1], [2]], [[3, 0]])]:
        assert not graph.is_non_degenerate(Network.from_layers([first, second], None, "tanh"))
    dense = random_network((3, 4, 2))
    assert graph.is_non_degenerate(dense)
    assert graph.is_layered(dense)
    assert graph.outputs(dense) == ("fc2[0]", "fc2[1]")


@given(small_graphs(layered=False))
def test_queries_agree_with_networkx_and_the_definitions(network):
    digraph, levels, edges = graph.to_networkx(network), graph.levels(network), edges_of(network)
    assert nx.get_edge_attributes(digraph, "weight") == edges
    assert levels == {n: k for k, ns in enumerate(nx.topological_generations(digraph)) for n in ns}
    assert graph.is_layered(network) == all(levels[v] == levels[u] + 1 for u, v in edges)
    ends = graph.outputs(network)
    used = set(ends).union(*(nx.ancestors(digraph, node) for node in ends))
    assert graph.is_non_degenerate(network) == (used == set(digraph))
    assert set(graph.nodes(graph.ancestor_subnetwork(network, ends))) == used

    firsts, expected = {}, []
    for node, bias in graph.biases(network).items():
        first = firsts.setdefault((bias, *graph.parents(network, node).items()), node)
        expected += [(first, node)] * (first != node)
    assert graph.clone_pairs(network) == expected


def test_networkx_round_trips(network):
    softmax = replace(random_graph((3, 4, 5, 2), "elu(2)", rng=1), head="softmax")
    constant = Network.from_layers([[[1], [0]], [[1, 1], [1, 0]]], [[0, 1], [0, 0]], "tanh")
    for original in (network, softmax, constant):
        copy = graph.from_networkx(graph.to_networkx(original))
        assert graph.isomorphism(original, copy).nodes == {n: n for n in graph.nodes(original)}
        x = np.random.default_rng(0).normal(size=(5, original.n_inputs))
        np.testing.assert_allclose(copy(x), original(x), atol=1e-14)
    assert graph.split_node(graph.from_networkx(graph.to_networkx(network)), "v").basis.rank == 2


def test_a_plain_networkx_graph_and_an_edited_weight(network):
    digraph = nx.DiGraph()
    digraph.add_weighted_edges_from([(0, 1, 2.0), (1, 2, -1)])
    assert graph.from_networkx(digraph, "tanh")([1.0]) == pytest.approx(np.tanh(-np.tanh(2)))
    with pytest.raises(InputError, match="no activation"):
        graph.from_networkx(digraph)
    edited = graph.to_networkx(network)
    edited["v"]["b"]["weight"] = 7.0
    assert graph.parents(graph.from_networkx(edited), "b")["v"] == 7


@pytest.mark.parametrize(
    ("edges", "options", "reason"),
    [
        ([("x", "a", 1), ("a", "b", 1), ("b", "a", 1)], {}, "cycle"),
        ([("x", "a", 1), ("x", "a", 2)], {}, "twice"),
        ([("x", "a", 0)], {}, "nonzero"),
        ([("x", "a")], {}, "parent, child, weight"),
        ([("x", "a", np.nan)], {}, "NaN"),
        ([("x", "a", "two")], {}, "exact number"),
        ([("x", "a", "1/3"), ("x", "b", 1 / 3)], {}, "same float"),
        ([("x", "a", 1)], {"biases": {"x": 1}}, "is an input"),
        ([("x", "a", 1)], {"biases": {"b": 1}}, "no edge"),
        ([("x", "a", 1)], {"biases": {"b": 1}, "inputs": ["x"]}, "no edge"),
        ([("x", "a", 1)], {"outputs": ["x"]}, "cannot be one"),
        ([("x", "a", 1)], {"outputs": ["b"]}, "no node 'b'"),
        ([("x", "a", 1), ("y", "a", 1)], {"inputs": ["x"]}, "no parents"),
        ([], {}, "one or more outputs"),
    ],
)
def test_bad_graphs_are_refused(edges, options, reason):
    with pytest.raises(InputError, match=reason):
        graph.from_edges(edges, "tanh", **options)
