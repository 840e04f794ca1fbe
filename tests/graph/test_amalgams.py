from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given

from netident import Network, graph
from netident.errors import InputError
from tests.support.disguises import shuffle, split
from tests.support.graphs import clone_free_graphs, edges_of, node_values, small_graphs
from tests.support.networks import random_network

POINTS = np.random.default_rng(0).normal(size=(8, 2))


def join(*networks):
    return graph.amalgam(*networks).network


def alike(a, b):
    return graph.isomorphism(a, b, faithful=False) is not None


@given(clone_free_graphs(), clone_free_graphs(), clone_free_graphs(layered=False))
def test_the_amalgam_is_commutative_associative_and_idempotent(a, b, c):
    assert alike(join(a, b), join(b, a))
    assert alike(join(join(a, b), c), join(a, join(b, c)))
    assert alike(join(a, b, c), join(a, join(b, c)))
    assert alike(join(a, a), a)


@given(clone_free_graphs(), clone_free_graphs(layered=False))
def test_embeddings_are_one_to_one_and_keep_edges_and_maps(a, b):
    result = graph.amalgam(a, b)
    assert (graph.clone_pairs(result.network), result.bound) == ([], 0)
    edges = {}
    for part, image, columns in zip((a, b), result.embeddings, result.columns, strict=True):
        assert len(set(image.values())) == len(image)
        edges |= {(image[u], image[v]): weight for (u, v), weight in edges_of(part).items()}
        neurons = graph.nodes(part)[2:]
        found = node_values(result.network, POINTS, [image[node] for node in neurons])
        np.testing.assert_allclose(found, node_values(part, POINTS, neurons), atol=1e-14)
        np.testing.assert_allclose(result.network(POINTS)[:, columns], part(POINTS), atol=1e-14)
    assert edges == edges_of(result.network)


@given(small_graphs(layered=False, max_width=4), small_graphs())
def test_networks_with_clones_keep_their_maps(a, b):
    merged = join([a, b])
    assert graph.clone_pairs(merged) == []
    np.testing.assert_allclose(merged(POINTS), np.hstack([a(POINTS), b(POINTS)]), atol=1e-14)


def test_a_shared_trunk_is_computed_once_in_any_order():
    a, other = (random_network((2, 9, 7, 3), rng=seed) for seed in (0, 1))
    b = shuffle(replace(a, layers=(a.layers[0], *other.layers[1:])))
    result = graph.amalgam(a, b)
    assert (result.network.layout, result.neurons_before) == ("2-9-7-7-6", 38)
    np.testing.assert_allclose(
        result.network(POINTS), np.hstack([a(POINTS), b(POINTS)]), atol=1e-14
    )


def test_rounded_sums_of_weights_are_bounded():
    network = Network.from_layers([[[1], [1]], [[0.1, 0.2]]], None, "tanh")
    assert 0 < graph.amalgam(network).bound < 1e-16
    assert graph.amalgam(split(random_network((2, 3, 1)))).network.widths == (3,)


def test_named_inputs_are_matched_by_name():
    a = graph.from_edges([("x", "n", 1), ("y", "n", 2)], "tanh")
    b = graph.from_edges([("y", "m", 2), ("x", "m", 1)], "tanh")
    assert graph.amalgam(a, b).embeddings[1] == {"x": "x", "y": "y", "m": "n"}
    with pytest.raises(InputError, match="input 'z'"):
        graph.amalgam(a, graph.from_edges([("x", "n", 1), ("z", "n", 2)], "tanh"))


def test_what_cannot_be_joined_is_refused():
    network = random_network((2, 3, 2))
    for networks, reason in [
        ((), "at least one"),
        ((network, random_network((3, 3, 2))), "share their inputs"),
        ((network, replace(network, head="softmax")), "softmax"),
        ((network, "model.onnx"), "Expected a Network"),
    ]:
        with pytest.raises(InputError, match=reason):
            graph.amalgam(*networks)


@given(clone_free_graphs(), clone_free_graphs())
def test_one_input_feeds_the_old_ones_through_the_activation(a, b):
    glued, t = graph.single_input(a, b, weights=[1, "sqrt(2)"]), POINTS[:, :1]
    inner = np.tanh(t * [1, np.sqrt(2)])
    np.testing.assert_allclose(glued(t), np.hstack([a(inner), b(inner)]), atol=1e-14)
    assert graph.is_layered(glued)
    assert graph.clone_pairs(glued) == []
    assert graph.split_input(glued).basis.rank == 2


def test_equal_weights_would_make_clones_of_the_inputs():
    with pytest.raises(InputError, match="distinct"):
        graph.single_input(random_network((2, 3, 1)), weights=[1, 1])
