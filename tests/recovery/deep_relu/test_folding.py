"""Deep networks in a box with far more inputs than first-layer neurons."""

import numpy as np
import pytest

import netident as ni
from netident.network import Box
from netident.oracle import Oracle
from netident.recovery.deep_relu.folding import folded, is_outside, moved_points, refolded
from netident.recovery.deep_relu.view import View
from netident.recovery.parallel_lines import is_deeper
from tests.support.deep import mixed_scales, plain_search, wrongly_identified
from tests.support.networks import random_network
from tests.support.oracles import black_box


def cube_search(oracle, seed):
    search, ones = plain_search(oracle, np.random.default_rng(seed)), np.ones(oracle.n_inputs)
    search.box = search.limits = Box(-ones, ones)
    search.noise = 1e-15
    search(search.sample(1))  # Tells the number of outputs.
    return search


def with_rare_neuron(network, layer, corners):
    """Its first neuron is on at a tenth of these corners, and at no ordinary point."""
    weights = [x.weights[k - 1] for k, x in enumerate(network.layers)]
    biases = [x.bias.copy() for x in network.layers]
    biases[layer][0] -= np.quantile(network.trace(corners)[0][layer][:, 0], 0.9)
    return ni.Network.from_layers(weights, biases, "relu")


def inside_only(network):
    def guarded(rows):
        assert np.abs(rows).max() <= 1
        return network(rows)

    return guarded


@pytest.mark.parametrize("seed", range(4))
def test_a_folded_cube_lies_in_the_box_and_can_be_made_to_hold_any_corner(seed):
    truth = random_network((90, 9, 4, 1), rng=seed)
    rows = truth.layers[0].weights[-1]
    with Oracle(truth, 90) as oracle:
        view = folded(View(cube_search(oracle, seed)), np.linalg.qr(rows.T)[0].T)
        points = view.sample(50)
        values = view(points)
    assert np.abs(view.basis).sum(axis=0).max() <= 1
    assert np.median(np.abs(rows @ view.basis.T).sum(axis=1) / np.abs(rows).sum(axis=1)) > 0.55
    for corner in np.sign(rows[:3]):
        assert is_outside(view.contract(corner))
        other = refolded(view, view.contract(corner))
        assert np.abs(other.basis).sum(axis=0).max() <= 1
        assert not is_outside(other.contract(corner))
        assert truth(other.expand(moved_points(points, view, other))) == pytest.approx(values)


@pytest.mark.parametrize("seed", range(2))
def test_many_inputs_cost_few_queries_in_a_box(seed):
    truth = random_network((150, 10, 6, 3), rng=seed)
    result = ni.recover(inside_only(truth), 150, box=(-1, 1), max_queries=50_000)
    points = mixed_scales(5000, 150, np.random.default_rng(0), (-1, 1))
    assert result.success
    assert result.network(points) == pytest.approx(truth(points), abs=1e-7)
    assert result.identified[0].all()
    assert not wrongly_identified(result, truth, (-1, 1))


@pytest.mark.parametrize("seed", range(3))
def test_a_neuron_beyond_the_folded_cube_is_traced(seed):
    plain = random_network((60, 6, 5, 2), rng=seed)
    rng = np.random.default_rng(seed)
    corners = np.sign(rng.normal(size=(2000, 6)) @ plain.layers[0].weights[-1])
    truth = with_rare_neuron(plain, 1, corners)
    result = ni.recover(inside_only(truth), 60, box=(-1, 1))
    assert result.success
    assert result.network(corners) == pytest.approx(truth(corners), abs=1e-7)
    assert not wrongly_identified(result, truth, (-1, 1))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("outputs", [1, 4])
def test_one_layer_is_never_taken_for_more(seed, outputs):
    truth = random_network((120, 5 + 20 * seed, outputs), "leaky_relu(0.1)", rng=seed)
    with Oracle(truth, 120) as oracle:
        assert not is_deeper(cube_search(oracle, seed))


def test_most_deeper_networks_are_told_from_one_layer():
    told = 0
    for seed in range(20):
        with Oracle(random_network((120, 20, 20, 1), rng=seed), 120) as oracle:
            told += is_deeper(cube_search(oracle, seed))
    assert told >= 17


@pytest.mark.parametrize(("inputs", "dtype"), [(120, np.float64), (10, np.float32)])
def test_a_wrong_depth_is_named_in_a_box_at_little_cost(inputs, dtype):
    function = black_box(random_network((inputs, 30, 30, 1)), dtype)
    result = ni.recover(function, inputs, box=(-1, 1), depth=1, max_queries=5000)
    assert not result.success
    assert "deeper" in result.message
