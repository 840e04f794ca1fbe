import numpy as np
import pytest
from numpy.polynomial import chebyshev

import netident as ni
from netident.recovery.deep_smooth import hyperplanes
from netident.recovery.deep_smooth.poles import ORDERS, nearest_poles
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


def test_a_step_that_spreads_over_two_gaps_is_one_neuron():
    for seed in range(4):
        truth, lines = random_network((3, 150, 2, 1), "tanh", seed), []
        ni.recover(truth, 3, depth=2, max_queries=12_000, progress=lines.append)
        assert "The first layer has 150 neurons. Fitting the layers after it" in lines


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


@pytest.fixture
def first_layer_errors(monkeypatch):
    """Of each neuron's weights and bias, in a small layer that counts as too wide to fit behind."""
    monkeypatch.setattr("netident.recovery.deep_smooth.candidates._WIDEST_FITTED", 8)
    monkeypatch.setattr("netident.recovery.deep_smooth.pole_biases._SURVEYED", 200)

    def run(weights, biases, activation="tanh"):
        truth = ni.Network.from_layers(weights, biases, activation)
        result = ni.recover(black_box(truth), truth.n_inputs, activation=truth.hidden[0].activation)
        assert not result.success
        assert not misidentified(result, truth)
        assert not result.identified[0].any()
        layer, true = result.network.layers[0], np.c_[weights[0], biases[0]]
        gaps = np.c_[layer.weights[-1], layer.bias][:, None] - np.r_[true, -true]
        nearest = np.linalg.norm(gaps[..., :-1], axis=2).argmin(axis=1)
        gaps = gaps[np.arange(len(gaps)), nearest]
        return np.linalg.norm(gaps[:, :-1], axis=1), np.abs(gaps[:, -1])

    return run


def gaussian_layers(layout, gains):
    rng = np.random.default_rng(0)
    shapes = list(zip(layout[1:], layout, strict=False))
    weights = [g * rng.normal(size=x) / x[1] ** 0.5 for g, x in zip(gains, shapes, strict=True)]
    return weights, [rng.normal(size=len(x)) / 2 for x in weights]


@pytest.mark.parametrize(
    ("activation", "gains"),
    [("tanh", (1, 1, 1)), ("sigmoid", (2, 5, 1)), (["tanh"] * 3, (1, 1, 0.5))],
    ids=["tanh", "sigmoid", "tanh on the outputs"],
)
def test_poles_give_the_biases_of_a_first_layer(first_layer_errors, activation, gains):
    in_weights, in_biases = first_layer_errors(*gaussian_layers((4, 20, 12, 2), gains), activation)
    assert len(in_weights) == 20
    assert np.median(in_weights) < 1e-8
    assert np.median(in_biases) < 3e-4


@pytest.mark.parametrize("layout", [(2, 20, 8, 1), (4, 20, 12, 12, 1)], ids=["2 inputs", "deeper"])
def test_without_poles_a_first_layer_still_has_its_weights(first_layer_errors, layout):
    in_weights, _ = first_layer_errors(*gaussian_layers(layout, [1] * (len(layout) - 1)))
    assert np.median(in_weights) < 1e-8


def test_a_bias_that_the_next_layer_disguises_is_not_identified(first_layer_errors):
    """`tanh(gain * t + c)` of a neuron's value t looks like a bias off by `gain * tanh(c)`."""
    gain = 0.005
    weights, biases = gaussian_layers((4, 20, 20, 8, 2), (1, 1, 2 / gain, 1))
    weights[1], biases[1] = gain * np.eye(20), np.ones(20)
    biases[2] -= weights[2] @ np.tanh(biases[1])
    assert np.median(first_layer_errors(weights, biases)[1]) > gain / 2


def test_twins_with_close_biases_are_not_identified_as_one_neuron(first_layer_errors):
    weights, biases = gaussian_layers((4, 24, 8, 2), (1, 1, 1))
    weights[0][:6], biases[0][:6] = weights[0][6:12], biases[0][6:12] + 0.005
    weights[1][:, :6] = weights[1][:, 6:12]
    assert len(first_layer_errors(weights, biases)[0]) == 18


def test_a_hyperplane_that_one_circle_loses_is_found_on_the_next(first_layer_errors, monkeypatch):
    whole, lost = hyperplanes._sharpened, iter([3])
    monkeypatch.setattr(hyperplanes, "_sharpened", lambda *args: whole(*args)[next(lost, 0) :])
    assert len(first_layer_errors(*gaussian_layers((2, 20, 8, 1), (1, 1, 1)))[0]) == 20


def test_the_nearest_pole_of_a_sum_of_tanh():
    nodes, offsets = chebyshev.chebpts1(ORDERS), np.linspace(-0.4, 0.4, 3)[:, None]
    values = np.tanh(0.9 * nodes + offsets) - 2 * np.tanh(0.2 * nodes + 1)
    coefficients = chebyshev.chebfit(nodes, values.T, ORDERS - 1).T
    places = nearest_poles(coefficients[None, :, None]).places[0]
    np.testing.assert_allclose(places, (0.5j * np.pi - offsets[:, 0]) / 0.9, atol=1e-4)


def test_a_function_without_poles_has_an_infinite_error():
    assert np.isinf(nearest_poles(np.zeros((1, 1, 1, ORDERS))).errors).all()
