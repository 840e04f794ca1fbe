from dataclasses import replace
from itertools import permutations, product

import numpy as np
import pytest

from netident import Network, graph
from netident.errors import InputError
from tests.support.disguises import flip, shuffle, split
from tests.support.graphs import edges_of
from tests.support.networks import random_graph, random_network


def check(found, a, b):
    sign = {node: -1 if node in found.flipped else 1 for node in graph.nodes(a)}
    image = found.nodes
    edges = {(image[u], image[v]): sign[u] * sign[v] * w for (u, v), w in edges_of(a).items()}
    assert edges == edges_of(b)
    assert {image[v]: sign[v] * bias for v, bias in graph.biases(a).items()} == graph.biases(b)


def test_a_shuffled_network_is_isomorphic_with_or_without_clones():
    generic = random_graph((3, 6, 5, 2), "tanh")
    for a in (generic, split(generic, count=4)):
        b = shuffle(a, rng=1)
        check(graph.isomorphism(a, b), a, b)
        flipped = flip(b, rng=2)
        assert graph.isomorphism(a, flipped) is None
        check(graph.isomorphism(a, flipped, signs=True), a, flipped)


def brute_force(a, b, signs):
    """Definition 4 and Fefferman's relation, for two hidden layers of three."""
    (u, v, w), wanted = ([x.layers[k].weights[k - 1] for k in range(3)] for x in (a, b))
    moves = [
        np.eye(3)[list(order)] * flips
        for order in permutations(range(3))
        for flips in product((1, -1) if signs else (1,), repeat=3)
    ]
    firsts = [p for p in moves if (p @ u == wanted[0]).all()]
    seconds = [q for q in moves if (w @ q.T == wanted[2]).all()]
    return any((q @ v @ p.T == wanted[1]).all() for p in firsts for q in seconds)


@pytest.mark.parametrize("signs", [False, True])
def test_verdicts_match_brute_force_on_networks_full_of_ties(signs):
    rng, answers = np.random.default_rng(3), []
    for trial in range(150):
        ends = [rng.choice([0, 1, 1], shape) * (trial % 3 > 0) for shape in [(3, 1), (1, 3)]]
        middle = rng.choice([-1, 0, 1], (3, 3))
        other = middle if trial % 2 else rng.permuted(middle, axis=trial % 4 // 2)
        a, b = (
            Network.from_layers([ends[0], m, 2 * ends[1]], None, "tanh") for m in (middle, other)
        )
        b = shuffle(flip(b, rng) if signs else b, rng)
        found = graph.isomorphism(a, b, signs=signs)
        answers.append(found is not None)
        assert answers[-1] == brute_force(a, b, signs)
        if found:
            check(found, a, b)
    assert 20 < sum(answers) < 140


def cycles(*lengths):
    """Two levels of clones joined in cycles, which colours alone cannot tell apart."""
    edges = []
    for cycle, length in enumerate(lengths):
        for k in range(length):
            edges += [("x", f"a{cycle}{k}", 1), (f"b{cycle}{k}", "out", 1)]
            edges += [(f"a{cycle}{j % length}", f"b{cycle}{k}", 1) for j in (k, k + 1)]
    return graph.from_edges(edges, "tanh")


def test_regular_graphs_need_the_search():
    assert graph.isomorphism(cycles(6), cycles(3, 3)) is None
    check(graph.isomorphism(cycles(2, 4), cycles(4, 2)), cycles(2, 4), cycles(4, 2))
    with pytest.raises(graph.SearchLimitError):
        graph.isomorphism(cycles(6), cycles(3, 3), max_steps=2)


def test_an_extra_edge_breaks_it_in_both_directions():
    edges = [("x", "a", 1), ("y", "b", 1), ("a", "c", 1), ("b", "c", 2)]
    a, b = graph.from_edges(edges, "tanh"), graph.from_edges([*edges, ("x", "b", 1)], "tanh")
    assert graph.isomorphism(a, b) is graph.isomorphism(b, a) is None


def test_only_an_extensional_isomorphism_may_reorder_outputs():
    edges = [("x", "a", 1), ("x", "b", 2)]
    a, b, twice = (graph.from_edges(edges, "tanh", outputs=[*o]) for o in ("ab", "ba", "aba"))
    assert graph.isomorphism(a, b) is graph.isomorphism(a, twice) is None
    assert graph.isomorphism(a, b, faithful=False)
    assert graph.isomorphism(a, twice, faithful=False)
    assert graph.isomorphism(twice, graph.from_edges(edges, "tanh", outputs=[*"bba"])) is None


def test_outputs_keep_their_sign_and_activations_and_heads_count():
    a, b = (graph.from_edges([("x", "a", w)], "tanh") for w in (1, -1))
    assert graph.isomorphism(a, b, signs=True) is None
    network = random_network((2, 3, 2), "tanh")
    assert graph.isomorphism(network, random_network((2, 3, 2), "arctan")) is None
    assert graph.isomorphism(network, replace(network, head="softmax")) is None
    with pytest.raises(InputError, match="odd"):
        graph.isomorphism(network, random_network((2, 3, 2), "sigmoid"), signs=True)


def test_a_readout_of_one_may_become_minus_one():
    a, b = (Network.from_layers([[[2 * s]], [[s]]], None, "tanh") for s in (1, -1))
    assert graph.isomorphism(a, b, signs=True).flipped == {"fc1[0]"}


def test_one_bit_matters():
    a, b = (graph.from_edges([("x", "a", w)], "tanh") for w in (1.0, np.nextafter(1.0, 2)))
    assert graph.isomorphism(a, b) is None
