from dataclasses import replace
from fractions import Fraction
from itertools import permutations

import numpy as np
import pytest

import netident as ni
from netident.network import Network
from tests.support.disguises import plant_removable, rescale, split, store
from tests.support.networks import random_graph, random_network


def condition(result, source, name):
    (found,) = (c for c in result.conditions if c.source.startswith(source) and name in c.name)
    return found


def test_each_kind_of_redundant_neuron_is_named():
    rows = [[1, 2], [1, 2], [2, 4], [-1, -2], [0, 0], [3, 1], [1, 2.001]]
    outgoing = [[1, 2, 3, 4, 5, 0, 6]]
    network = Network.from_layers([rows, outgoing], None, "relu", names=["up", "down"])
    result = ni.inspect(network)
    assert list(map(str, result.constant + result.dead)) == ["up[4]", "up[5]"]
    assert [(str(c.removed), c.kind, c.scale) for c in result.clones] == [
        ("up[1]", "copy", 1),
        ("up[2]", "scaled", 2),
        ("up[3]", "opposite", -1),
    ]
    (pair,) = result.near_clones
    assert {str(pair.first), str(pair.second)} == {"up[0]", "up[6]"}
    assert pair.distance == pytest.approx(2e-4, rel=0.01)
    for source, name in (("Vla", "non-degenerate"), ("Vla", "no clones"), ("Xia", "admissible")):
        assert condition(result, source, name).holds is False
    assert result.identifiability.determined is False
    assert "up[3] is the opposite of up[0]" in str(result)


def test_constant_and_dead_spread_along_paths():
    weights = [[[0.0], [1.0], [2.0]], [[1, 0, 0], [0, 1, 0], [0, 0, 1]], [[1, 1, 0]]]
    result = ni.inspect(Network.from_layers(weights, None, "tanh"))
    assert list(map(str, result.constant)) == ["fc1[0]", "fc2[0]"]
    assert list(map(str, result.dead)) == ["fc1[2]", "fc2[2]"]


@pytest.mark.parametrize("activation", ["relu", "tanh", "elu"])
def test_near_clones_are_those_of_a_search_over_all_pairs(activation):
    network = random_network((2, 600, 1), activation)
    layer = network.layers[0]
    rows = np.column_stack([layer.weights[-1], layer.bias])
    if layer.activation.homogeneous:
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    signs = (1, -1) if layer.activation.reflection else (1,)
    gaps = np.min([np.linalg.norm(rows[:, None] - sign * rows, axis=2) for sign in signs], axis=0)
    np.fill_diagonal(gaps, np.inf)
    distances = gaps.min(axis=1) / np.linalg.norm(rows, axis=1)
    pairs = ni.inspect(network, near=0.05).near_clones
    listed = {neuron.position for pair in pairs for neuron in (pair.first, pair.second)}
    assert listed >= set(np.flatnonzero(distances < 0.05)) != set()
    for pair in pairs:
        assert pair.distance == pytest.approx(distances[pair.second.position], rel=1e-3)


@pytest.mark.parametrize(
    ("activation", "flips", "scalings"), [("relu", 0, 7), ("sigmoid", 7, 0), ("gelu", 0, 0)]
)
def test_symmetries_and_free_parameters(activation, flips, scalings):
    network = random_network((2, 4, 3, 2), activation)
    result = ni.inspect(split(network))
    group = ni.inspect(network).symmetries
    assert (group.permuted, group.flips, group.scalings) == ((4, 3), flips, scalings)
    assert 10**group.log10_order == pytest.approx(24 * 6 * 2**flips)
    assert result.free_parameters == 35 - scalings
    assert ni.inspect(replace(network, head="softmax")).free_parameters == 35 - scalings - 4


@pytest.mark.parametrize(
    ("layout", "activation", "determined", "words"),
    [
        ((3, 5, 1), "tanh", True, "Sussmann"),
        ((3, 5, 4, 2), "sigmoid", True, "affine symmetries"),
        ((3, 5, 4, 2), "identifiable(tanh, epsilon=0.1)", True, "Theorems 3 and 4"),
        ((9, 5, 1), "relu", True, "Theorem 5.1"),
        ((2, 20, 1), "relu", True, "Theorem 5.1"),
        ((2, 80, 1), "relu", None, "might be flipped"),
        ((9, 5, 1), "silu", True, "normal form"),
        ((3, 5, 1), "clipped_relu", True, "parallel"),
        ((1, 5, 1), "clipped_relu", None, "imitate"),
        ((3, 5, 4, 2), "relu", None, "deep relu"),
        ((3, 5, 1), "softsign", None, "no theorem"),
        ((3, 5, 1), ["tanh", "relu"], None, "output activation"),
        ((3, 5, 4, 1), ["tanh", "relu"], None, "mix"),
        ((3, 2), "relu", True, "no hidden"),
    ],
)
def test_what_the_function_determines(layout, activation, determined, words):
    answer = ni.inspect(random_network(layout, activation), timeout=600).identifiability
    assert answer.determined is determined
    assert words in str(answer)


def test_skips_into_hidden_neurons_are_outside_the_theorems():
    for activation in ("tanh", "identifiable(tanh, epsilon=0.1)"):
        network = random_graph((3, 4, 4, 1), activation, skip_chance=1)
        assert ni.inspect(network).identifiability.determined is None


def test_an_irreducible_network_need_not_be_determined():
    flippable = Network.from_layers(
        [[[1, 0], [0, 1], [-1, -1]], [[1, 1, 1]]], [[0, 0, 1], None], "relu"
    )
    identity = Network.from_layers([[[1], [-1]], [[1, -1]]], None, "relu")
    for network, words in ((flippable, "flipped together"), (identity, "moved")):
        result = ni.inspect(network)
        assert condition(result, "Xia", "irreducible").holds is True
        assert result.identifiability.determined is False
        assert words in result.identifiability.reason


def test_an_admissible_network_can_be_reducible():
    network = Network.from_layers([[[1], [-1], [1]], [[1, -1, 1]]], [[0, 0, -1], None], "relu")
    result = ni.inspect(network)
    assert condition(result, "Xia", "admissible").holds is True
    assert condition(result, "Xia", "irreducible").holds is False


def test_clones_up_to_rounding_break_no_exact_condition():
    result = ni.inspect(store(rescale(split(random_network((9, 4, 1))))))
    assert [clone.exact for clone in result.clones] == [False, False]
    assert condition(result, "Xia", "admissible").holds is True
    assert result.reduction.neurons == 4
    assert "up to rounding" in str(result.identifiability) + str(result)


def test_opposite_tanh_neurons_are_clones_for_sussmann_only():
    result = ni.inspect(Network.from_layers([[[1], [-1]], [[1, 2]]], [[1, -1], None], "tanh"))
    assert condition(result, "Vla", "no clones").holds is True
    assert condition(result, "Sussmann", "sign").holds is False
    assert condition(result, "Fefferman", "biases").holds is False


def test_feffermans_ratios_agree_with_fractions():
    rng, answers = np.random.default_rng(0), set()
    for _ in range(40):
        column = rng.integers(1, 3000, 3) * 2.0 ** rng.integers(-2, 3, 3)
        network = Network.from_layers([column[:, None], np.ones((1, 3))], None, "tanh")
        ratios = (Fraction(a) / Fraction(b) for a, b in permutations(column, 2))
        expected = all(ratio.denominator > 900 for ratio in ratios)
        assert condition(ni.inspect(network), "Fefferman", "ratios").holds is expected
        answers.add(expected)
    assert answers == {False, True}


def test_a_ratio_that_passes_by_rounding_says_how_narrowly():
    network = Network.from_layers([[[0.1], [0.3]], [[1, 1]]], None, "tanh")
    found = condition(ni.inspect(network), "Fefferman", "ratios")
    assert found.holds is True
    assert found.detail.endswith(("is 1/3, to a relative 9e-17", "is 3, to a relative 9e-17"))


def test_real_models_inspect(shared):
    for name, determined in (("acas_1_1.onnx", None), ("omlt_big.keras", True)):
        result = ni.inspect(ni.load(shared / "models" / name))
        assert result.identifiability.determined is determined
        assert not result.clones
    assert result.near_clones


def test_the_picture_marks_what_was_found():
    network = plant_removable(random_graph((3, 40, 4, 2)), count=6)
    figure = ni.plot(ni.inspect(network))
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert {"clone (6)", "constant (2)"} <= set(labels)
    assert "clone" not in str(ni.plot(network).legends[0].get_texts())
