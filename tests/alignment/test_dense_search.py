import numpy as np
import pytest

from netident import align
from netident.network import Network
from tests.support.disguises import flip, rescale, shuffle
from tests.support.networks import random_graph, random_network
from tests.support.pairs import perturbed
from tests.support.weight_matching import weight_distance, weight_matching

ACTIVATIONS = ["relu", "leaky_relu(0.1)", "gelu", "elu", "tanh", "sigmoid", "clipped_relu(6)"]


def assert_same_function(a, b):
    points = 3 * np.random.default_rng(0).normal(size=(50, a.n_inputs))
    np.testing.assert_allclose(a(points), b(points), atol=1e-10)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("build", [random_network, random_graph])
def test_a_recovered_network_is_matched_neuron_by_neuron(build, activation):
    a = build((6, 10, 9, 8, 3), activation)
    b = shuffle(rescale(flip(perturbed(a, 1e-9), linear=True)))
    alignment = align(a, b)
    assert 1e-10 < alignment.largest_difference < 1e-8
    assert alignment.distance < 1e-8
    assert alignment.matched == 27
    assert alignment.network.is_chain == a.is_chain
    assert_same_function(alignment.network, b)


def test_partners_and_scales_describe_the_moves():
    a = random_network((4, 6, 2))
    b = shuffle(rescale(a))
    alignment = align(a, b)
    moved = b.layers[0].bias[alignment.partners[0]] * alignment.scales[0]
    np.testing.assert_allclose(moved, a.layers[0].bias)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_unequal_widths_keep_the_function(activation):
    a, b = random_graph((5, 9, 6, 2), activation), random_graph((5, 7, 8, 2), activation, 1)
    alignment, padded = align(a, b), align(a, b, pad=True)
    assert (alignment.network.widths, padded.network.widths) == ((7, 8), (9, 8))
    assert alignment.matched == 13
    assert_same_function(alignment.network, b)
    assert_same_function(padded.network, b)


def test_a_pruned_copy_finds_the_neurons_that_it_kept():
    a, kept = random_network((8, 12, 3)), np.array([7, 2, 9, 0, 5])
    (first, last), biases = a.layers, [a.layers[0].bias[kept], a.output.bias]
    b = rescale(
        Network.from_layers([first.weights[-1][kept], last.weights[0][:, kept]], biases, "relu")
    )
    alignment = align(a, b)
    assert alignment.partners[0][kept].tolist() == [0, 1, 2, 3, 4]
    assert alignment.largest_difference < 1e-9


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid"])
def test_the_distance_ignores_symmetries_and_tells_tuning_from_retraining(activation):
    a = random_network((20, 40, 40, 5), activation)
    tuned, other = perturbed(a, 0.1), random_network((20, 40, 40, 5), activation, 1)
    distance = align(a, tuned).distance
    disguised = (shuffle(rescale(flip(x, k), k), k) for k, x in enumerate((a, tuned)))
    assert align(*disguised).distance == pytest.approx(distance, rel=0.02)
    assert distance < 0.1 < 0.5 < align(a, other).distance


@pytest.mark.parametrize("layout", [(10, 30, 3), (20, 32, 32, 4), (5, 30, 30, 30, 30, 5)])
@pytest.mark.parametrize("seed", range(3))
def test_at_least_as_close_as_weight_matching(layout, seed):
    a = random_network(layout, rng=seed)
    for b in (random_network(layout, rng=seed + 10), shuffle(perturbed(a, 1.0, seed + 20))):
        theirs = weight_distance(a, weight_matching(a, b))
        permuted = align(a, b, flip=False, rescale=False)
        assert all((scales == 1).all() for scales in permuted.scales)
        assert weight_distance(a, permuted.network) <= theirs * (1 + 1e-12)
        assert weight_distance(a, align(a, b).network) <= theirs * (1 + 1e-12)


def test_unrelated_relu_networks_gain_no_skips():
    a, b = random_network((1, 80, 20, 1)), random_network((1, 80, 20, 1), rng=1)
    assert align(a, b).network.is_chain


def test_different_depths_cannot_be_rearranged():
    found = align(random_network((2, 3, 1)), random_network((2, 3, 3, 1)))
    assert found.model is None
    assert "same depth" in found.obstacle
