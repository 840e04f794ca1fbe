import numpy as np
import pytest

import netident as ni
from tests.support.networks import random_network
from tests.support.oracles import Recorder, black_box, misidentified, relative_error


@pytest.mark.parametrize(
    ("layout", "bias", "queries"),
    [
        ((10, 10, 10, 1), 0.5, 3000),
        ((10, 10, 10, 1), 2.0, 3000),
        ((60, 10, 6, 4), 0.5, 3500),
        ((8, 12, 5, 1), 0.5, 3000),
    ],
    ids=["square", "large biases", "many inputs and outputs", "wider than its input"],
)
def test_the_first_layer_is_peeled(layout, bias, queries):
    truth, lines = random_network(layout, "tanh", 1, bias=bias), []
    result = ni.recover(black_box(truth), layout[0], max_queries=queries, progress=lines.append)
    assert result.success
    assert result.network.widths == truth.widths
    assert relative_error(result.network, truth) < 1e-9
    assert "Measuring the first layer" in lines


def test_steep_sigmoids_keep_their_name():
    plain = random_network((12, 9, 5, 3), "sigmoid", 2)
    weights = [
        gain * x.weights[i - 1]
        for i, (gain, x) in enumerate(zip((20, 5, 1), plain.layers, strict=True))
    ]
    truth = ni.Network.from_layers(weights, [x.bias for x in plain.layers], "sigmoid")
    result = ni.recover(black_box(truth), 12, activation="sigmoid", depth=2)
    assert result.success
    assert str(result.network) == "12-9-5-3 (sigmoid)"
    assert relative_error(result.network, truth) < 1e-9


@pytest.mark.parametrize("layout", [(4, 4, 3, 1), (60, 4, 3, 2)], ids=["few inputs", "many inputs"])
def test_a_narrow_first_layer_is_fitted(layout):
    truth = random_network(layout, "tanh", 1)
    result = ni.recover(black_box(truth), layout[0])
    assert result.success
    assert result.network.widths == truth.widths
    assert relative_error(result.network, truth) < 1e-9


def test_no_query_leaves_the_box():
    truth = random_network((40, 3, 1), "tanh", 1)
    function = Recorder(black_box(truth))
    result = ni.recover(function, 40, box=(0, 1))
    assert result.success
    assert result.network.widths == (3,)
    assert np.abs(function.rows - 0.5).max() <= 0.5


def test_steps_without_a_network_behind_them_fail():
    inner = random_network((3, 3, 1), "tanh", 1)
    result = ni.recover(lambda x: np.sin(6 * inner(x)), 3, activation="tanh", depth=2)
    assert not result.success


def wide_first_layer(gain, later_bias):
    plain = random_network((4, 24, 4, 1), "tanh", 0)
    weights = [
        scale * x.weights[i - 1]
        for i, (scale, x) in enumerate(zip((2, gain, 1), plain.layers, strict=True))
    ]
    biases = [scale * x.bias for scale, x in zip((1, later_bias, 1), plain.layers, strict=True)]
    return ni.Network.from_layers(weights, biases, "tanh")


@pytest.mark.parametrize(("gain", "later_bias"), [(1, 0.02), (0.05, 1), (1, 1)])
def test_a_first_layer_too_wide_to_fit_behind_is_measured_alone(monkeypatch, gain, later_bias):
    monkeypatch.setattr("netident.recovery.deep_smooth.candidates._WIDEST_FITTED", 16)
    truth = wide_first_layer(gain, later_bias)
    result = ni.recover(black_box(truth), 4)
    assert not result.success
    assert result.network.widths == (24,)
    assert not result.identified[0].any()
    found, true = (x.layers[0].weights[-1] for x in (result.network, truth))
    gaps = np.linalg.norm(found[:, None] - np.r_[true, -true], axis=2).min(axis=1)
    assert np.median(gaps) < 1e-8


def test_a_bias_that_the_next_layer_disguises_is_not_identified(monkeypatch):
    """`tanh(t / 20 + 0.1)` of each neuron's value looks like a bias that is larger by 0.005."""
    monkeypatch.setattr("netident.recovery.deep_smooth.candidates._WIDEST_FITTED", 16)
    rng = np.random.default_rng(0)
    first, third, last = rng.normal(size=(48, 4)), 3 * rng.normal(size=(48, 48)), np.ones((1, 48))
    biases = [rng.normal(size=48) / 20, np.full(48, 0.1), -np.tanh(0.1) * third.sum(axis=1), None]
    truth = ni.Network.from_layers([first / 2, np.eye(48) / 20, third, last], biases, "tanh")
    result = ni.recover(black_box(truth), 4)
    assert result.network.widths == (48,)
    assert not misidentified(result, truth)
