"""One ReLU layer from float32 and rounded answers, with the neurons that training leaves."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

import netident as ni
from netident.recovery import driver
from netident.recovery.candidate import Candidate
from tests.support.networks import random_network
from tests.support.oracles import black_box, misidentified, relative_error


def as_trained(size, width, outputs, seed):
    """Neurons in a few tight bundles, with sizes over two decades, and two that seldom switch."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(4, size))[rng.integers(4, size=width)]
    rows = (rows + 0.2 * rng.normal(size=rows.shape)) / np.sqrt(size)
    biases = np.r_[4, 6, rng.normal(size=width - 2) / 2]
    outgoing = rng.normal(size=(outputs, width)) * 10 ** rng.uniform(-2, 0, width)
    return ni.Network.from_layers([rows, outgoing], [biases, None], "relu")


def check(result, network, points=None, error=2e-4):
    assert result.success, result
    assert relative_error(result.network, network, points) < error
    assert not misidentified(result, network)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("layout", [(3, 40, 1), (8, 30, 2), (24, 40, 4), (40, 90, 40)])
def test_float32(layout, seed):
    network = as_trained(*layout, seed)
    result = ni.recover(black_box(network, np.float32), layout[0], timeout=60)
    check(result, network)


@pytest.mark.parametrize("layout", [(4, 20, 1), (20, 24, 3)])
def test_four_decimals(layout):
    network = as_trained(*layout, 0)
    check(ni.recover(lambda x: network(x).round(4), layout[0]), network, error=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", [(3, 30, 1), (16, 24, 3)])
def test_in_a_box(layout, dtype):
    network = as_trained(*layout, 1)
    result = ni.recover(black_box(network, dtype), layout[0], box=(-1, 1))
    check(result, network, np.random.default_rng(0).uniform(-1, 1, (2000, layout[0])))


@pytest.mark.parametrize("seed", range(8))
def test_rounding_that_many_outputs_share_is_not_read_as_kinks(seed):
    rng = np.random.default_rng(seed)
    outgoing = rng.normal(size=(200, 2)) @ rng.normal(size=(2, 6))
    weights = [rng.normal(size=(6, 32)) / 6, outgoing + 0.002 * rng.normal(size=(200, 6))]
    network = ni.Network.from_layers(weights, [0.4 * rng.normal(size=6), None], "relu")
    result = ni.recover(black_box(network, np.float32), 32, box=(-1, 1), max_queries=40_000)
    check(result, network, rng.uniform(-1, 1, (2000, 32)))


def with_far_biases(layout, count, distance, seed):
    rng = np.random.default_rng(seed)
    size, width, outputs = layout
    biases = np.r_[distance * rng.uniform(0.5, 1.5, count), 0.4 * rng.normal(size=width - count)]
    weights = [rng.normal(size=(width, size)) / np.sqrt(size), rng.normal(size=(outputs, width))]
    return ni.Network.from_layers(weights, [biases, None], "relu")


@pytest.mark.parametrize(
    ("layout", "count", "distance"),
    [
        ((32, 50, 3), 1, -2000),
        ((32, 50, 1), 25, -250),
        ((32, 50, 1), 25, 80),
        ((3, 6, 70), 6, -100),
    ],
    ids=["one", "half", "half always on", "all off"],
)
def test_far_off_biases(layout, count, distance):
    points, recovered = abs(distance) * np.random.default_rng(0).normal(size=(1000, layout[0])), 0
    for seed in range(5):
        network = with_far_biases(layout, count, distance, seed)
        result = ni.recover(black_box(network, np.float32), layout[0])
        if result.success:
            check(result, network, points)
            recovered += 1
    assert recovered >= 4


def test_a_failure_blames_far_off_biases_where_there_are_some(monkeypatch):
    monkeypatch.setattr("netident.recovery.noisy.rounds._ROUNDS", 0)
    for distance in (1, 3000):
        network = with_far_biases((70, 30, 2), 3, distance, 0)
        result = ni.recover(black_box(network, np.float32), 70)
        assert ("far-off biases" in result.message) == (distance > 1), result


@pytest.mark.parametrize("seed", range(3))
def test_a_huge_bias_is_not_taken_for_growth(seed):
    first, last = random_network((4, 6, 1), rng=seed).layers
    bias = np.append(-5e5, first.bias[1:])
    network = ni.Network.from_layers([first.weights[-1], last.weights[0]], [bias, None], "relu")
    assert "grows" not in ni.recover(black_box(network, np.float32), 4, max_queries=20_000).message


def test_through_a_float32_softmax():
    logits = random_network((20, 30, 5))
    function = black_box(logits, np.float32)
    result = ni.recover(lambda x: softmax(function(x).astype(np.float32), axis=1), 20)
    check(result, replace(logits, head="softmax"))
    assert result.network.widths == (30,)


def test_a_small_layer_is_read_from_one_line():
    networks = [random_network((10, 12, 1), rng=seed) for seed in range(5)]
    results = [ni.recover(black_box(network, np.float32), 10) for network in networks]
    for result, network in zip(results, networks, strict=True):
        check(result, network)
    assert np.median([result.queries for result in results]) < 1300


def test_few_neurons_on_many_inputs_cost_about_twice_the_floor():
    network = random_network((500, 16, 1))
    result = ni.recover(black_box(network, np.float32), 500)
    check(result, network)
    assert result.queries < 2.4 * result.floor


def with_a_pair(size, outputs, angle, sign, seed):
    """The first two neurons are nearly parallel. With points on and between their planes."""
    rng = np.random.default_rng(seed)
    rows, biases = rng.normal(size=(8, size)) / np.sqrt(size), rng.normal(size=8) / 2
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    rows[1], biases[1] = rows[0] + angle * rows[1], biases[0]
    outgoing = rng.normal(size=(outputs, 8))
    outgoing[:, 0], outgoing[:, 1] = 1.0, 0.7 * sign
    normals = rows[0] + np.outer(np.resize([0, 0.5, 1], 600), rows[1] - rows[0])
    points = rng.normal(size=(600, size))
    points -= normals * (np.sum(points * normals, axis=1, keepdims=True) + biases[0])
    return ni.Network.from_layers([rows, outgoing], [biases, None], "relu"), points


def error_in_wedge(found, network, points):
    spread = network(np.random.default_rng(0).normal(size=points.shape)).std(axis=0)
    return (np.abs(found(points) - network(points)) / spread).max()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("angle", [3e-2, 3e-3, 1e-3, 3e-4, 1e-4])
@pytest.mark.parametrize(("size", "outputs"), [(4, 1), (30, 1), (50, 3)])
def test_two_nearly_parallel_neurons_are_right_in_the_wedge_between(size, outputs, angle, sign):
    network, points = with_a_pair(size, outputs, angle, sign, 0)
    result = ni.recover(black_box(network, np.float32), size)
    check(result, network)
    assert error_in_wedge(result.network, network, points) < 1e-4


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("seed", range(10))
def test_a_pair_read_as_one_neuron_is_no_success_whichever_method_offers_it(
    monkeypatch, sign, seed
):
    network, points = with_a_pair(20, 1, 1e-3, sign, seed)
    rows, biases = network.layers[0].weights[-1].copy(), network.layers[0].bias
    outgoing = network.output.weights[0].copy()
    rows[1] = outgoing[0, :2] @ rows[:2] / outgoing[0, :2].sum()
    outgoing[0, 1] += outgoing[0, 0]
    merged = ni.Network.from_layers([rows[1:], outgoing[:, 1:]], [biases[1:], None], "relu")
    assert error_in_wedge(merged, network, points) > 1.5e-4

    def offer(search):
        weights = [rows[1:] * search.input_scale, outgoing[:, 1:] / search.output_scale]
        yield Candidate(ni.Network.from_layers(weights, [biases[1:], None], "relu"))

    monkeypatch.setattr(driver, "direct_methods", lambda _: [offer])
    monkeypatch.setattr(driver, "costly_methods", lambda _: [])
    assert not ni.recover(black_box(network, np.float32), 20, rng=seed).success


def test_a_spare_neuron_that_rounding_hides_is_not_proved_necessary(monkeypatch):
    network = random_network((4, 3, 2), "tanh")
    rows = np.vstack([network.layers[0].weights[-1], np.ones(4)])
    biases = [np.append(network.layers[0].bias, 0.1), network.output.bias]
    outgoing = np.c_[network.output.weights[0], [1e-4, 1e-4]]

    def offer(search):
        weights = [rows * search.input_scale, outgoing / search.output_scale[:, None]]
        levels = [biases[0], biases[1] / search.output_scale]
        yield Candidate(ni.Network.from_layers(weights, levels, "tanh"), separate=True)

    monkeypatch.setattr(driver, "direct_methods", lambda _: [offer])
    result = ni.recover(lambda x: network(x).round(3), 4)
    assert (result.success, result.network.widths, result.minimal) == (True, (4,), False)


@pytest.mark.parametrize("seed", [2, 5, 11])
def test_two_neurons_for_one_beyond_a_saturated_softmax_are_not_minimal(seed):
    rng = np.random.default_rng(seed)
    rows, biases, outgoing = rng.normal(size=(5, 4)), rng.normal(size=5), rng.normal(size=(3, 5))
    biases[0], outgoing[:, 0] = 3000, 0.003 * outgoing[:, 0]
    logits = ni.Network.from_layers([rows, outgoing], [biases, -3000 * outgoing[:, 0]], "relu")
    result = ni.recover(lambda x: softmax(logits(x), axis=1), 4)
    assert not result.minimal or result.network.widths == (5,)


@pytest.mark.parametrize("size", [1, 5, 100])
def test_a_float32_linear_function(size):
    result = ni.recover(lambda x: np.float32(1.1) * x.astype(np.float32).sum(axis=1), size)
    assert result.success
    assert relative_error(result.network, lambda x: 1.1 * x.sum(axis=1)) < 1e-4


def test_a_failure_of_one_layer_does_not_blame_depth():
    network = random_network((6, 8, 1))
    function = black_box(network, np.float32)
    result = ni.recover(lambda x: function(x) + 0.01 * (x[:, :1] > 0), 6)
    assert not result.success
    assert "deep" not in result.message


@pytest.mark.parametrize(
    ("name", "most"), [("trained_10-32-1", 20_000), ("trained_4-300-2", 100_000)]
)
def test_trained_targets(shared, name, most):
    network = ni.load(shared / "targets" / f"{name}.npz", activation="relu")
    result = ni.recover(black_box(network, np.float32), network.n_inputs, max_queries=most)
    check(result, network, error=1e-4)
