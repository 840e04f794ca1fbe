"""One ReLU layer from float32 and rounded answers, with the neurons that training leaves."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

import netident as ni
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


def test_through_a_float32_softmax():
    logits = random_network((20, 30, 5))
    function = black_box(logits, np.float32)
    result = ni.recover(lambda x: softmax(function(x).astype(np.float32), axis=1), 20)
    check(result, replace(logits, head="softmax"))
    assert result.network.widths == (30,)


def test_few_neurons_on_many_inputs_cost_about_twice_the_floor():
    network = random_network((500, 16, 1))
    result = ni.recover(black_box(network, np.float32), 500)
    check(result, network)
    assert result.queries < 2.4 * result.floor


@pytest.mark.parametrize("angle", [3e-2, 3e-3, 3e-4])
@pytest.mark.parametrize("size", [4, 30])
def test_two_nearly_parallel_neurons_are_not_passed_off_as_one(size, angle):
    rng = np.random.default_rng(0)
    rows, biases = rng.normal(size=(8, size)) / np.sqrt(size), rng.normal(size=8) / 2
    rows[1], biases[1] = rows[0] + angle * rows[1], biases[0]
    network = ni.Network.from_layers([rows, np.ones((1, 8))], [biases, None], "relu")
    result = ni.recover(black_box(network, np.float32), size)
    middle, points = (rows[0] + rows[1]) / 2, rng.normal(size=(500, size))
    points -= np.outer(points @ middle + biases[0], middle / (middle @ middle))
    assert not misidentified(result, network)
    assert not result.success or relative_error(result.network, network, points) < 4e-4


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


@pytest.mark.parametrize("name", ["trained_10-32-1", "trained_4-300-2"])
def test_trained_targets(shared, name):
    network = ni.load(shared / "targets" / f"{name}.npz", activation="relu")
    result = ni.recover(black_box(network, np.float32), network.n_inputs)
    check(result, network, error=1e-4)
