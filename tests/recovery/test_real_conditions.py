from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from scipy.special import expit, softmax

import netident as ni
from netident.cli.demo import digits_network
from netident.network import INPUT, Layer, Network
from netident.oracle import Oracle
from netident.recovery.scales import level_inputs, level_outputs
from tests.support.deep import plain_search
from tests.support.networks import random_network
from tests.support.oracles import Recorder, black_box, relative_error


@pytest.mark.parametrize(
    ("activation", "layout"),
    [("relu", (64, 24, 1)), ("relu", (8, 16, 1)), ("tanh", (30, 16, 1)), ("gelu", (20, 12, 2))],
)
def test_float32_answers_in_a_float64_array(activation, layout):
    network = random_network(layout, activation, rng=2)
    result = ni.recover(black_box(network, np.float32), layout[0])
    assert result.success
    assert result.network.widths == network.widths
    assert result.error / 3 < relative_error(result.network, network) < 1.5e-4
    assert "noise" in result.message


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("noise", [1e-9, 1e-4])
def test_noisy_answers(activation, noise):
    network, rng = random_network((10, 6, 1), activation), np.random.default_rng(0)
    result = ni.recover(lambda x: network(x) + noise * rng.normal(size=(len(x), 1)), 10)
    assert result.success
    assert result.network.widths == (6,)
    assert relative_error(result.network, network) < min(3000 * noise, 1e-3)


def test_answers_printed_with_six_decimals():
    network = random_network((10, 6, 1))
    result = ni.recover(lambda x: network(x).round(6), 10)
    assert result.success
    assert relative_error(result.network, network) < 1.5e-4


def test_an_onnxruntime_session(tmp_path):
    network = digits_network()
    ni.save(network, tmp_path / "model.onnx", dtype="float32")
    result = ni.recover(onnxruntime.InferenceSession(tmp_path / "model.onnx"), 64)
    assert result.success
    assert result.network.widths == (36,)
    assert relative_error(result.network, network) < 1e-4


def test_a_torch_module_runs_without_dropout_and_keeps_its_mode():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nn = torch.nn
    module = nn.Sequential(nn.Linear(10, 6), nn.ReLU(), nn.Dropout(), nn.Linear(6, 2))
    result = ni.recover(module, 10)
    assert module.training
    assert result.success
    assert relative_error(result.network, ni.from_torch(module.eval())) < 1e-4


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("head", ["softmax", "log_softmax", "sigmoid", "tanh"])
def test_a_final_squashing_is_seen_through(activation, head):
    logits = random_network((12, 8, 3), activation, rng=3)
    if head.endswith("softmax"):
        network = replace(logits, head=head)
    else:
        last = ni.Layer("out", logits.output.weights, logits.output.bias, head)
        network = replace(logits, layers=(*logits.hidden, last))
    result = ni.recover(network, 12)
    assert result.success
    assert repr(result.network) == repr(network)
    assert relative_error(result.network, network) < 1e-8


def test_no_query_leaves_the_box():
    network = random_network((6, 8, 2))
    low, high = np.array([0, -3, 10, 0.1, 2, -1e-3]), np.array([1, 3, 11, 0.7, 2, 1e-3])
    function = Recorder(network)
    result = ni.recover(function, 6, box=(low, high))
    assert result.success
    assert not result.minimal
    assert ((low <= function.rows) & (function.rows <= high)).all()
    points = np.random.default_rng(0).uniform(low, high, (2000, 6))
    assert relative_error(result.network, network, points) < 1e-8


def test_neurons_that_never_switch_in_the_box_become_a_linear_part():
    rows = [[1, -1, 0], [0, 1, -1], [1, 1, 1], [-1, -2, -1]]
    network = ni.Network.from_layers([rows, [[1, 2, 3, 4]]], [[0.1, 0.2, 5, -1], [0]], "relu")
    result = ni.recover(network, 3, box=(0, 1))
    assert result.success
    assert result.network.widths == (2,)
    assert "never switch" in result.message


def test_the_demo_network_in_its_pixel_range():
    network = digits_network()
    result = ni.recover(network, 64, box=(0, 16))
    rows = network.layers[0].weights[-1]
    hardest = 16.0 * (np.vstack([rows, -rows]) > 0)
    assert result.success
    assert result.queries <= 20_000
    assert relative_error(result.network, network, hardest) < 1e-8


def test_a_smooth_layer_in_a_box():
    network = random_network((4, 3, 1), "tanh")
    result = ni.recover(network, 4, box=(-1, 1))
    assert result.success
    assert result.network.widths == (3,)


@pytest.mark.parametrize("layout", [(12, 10, 2), (12, 8, 5, 2)])
@pytest.mark.parametrize("decades", [(-3.5, 3.5), (-9, 9), (-9, -9), (-4, -4)])
@pytest.mark.parametrize("seed", range(2))
def test_float32_features_in_any_units_are_all_read(layout, decades, seed):
    units, standard = np.logspace(*decades, 12), random_network(layout, rng=seed)
    first = standard.layers[0]
    first = Layer(first.name, {INPUT: first.weights[INPUT] / units}, first.bias, "relu")
    truth = Network(12, (first, *standard.layers[1:]))
    result = ni.recover(black_box(truth, np.float32), 12)
    inputs = units * np.random.default_rng(0).normal(size=(5000, 12))
    assert result.success
    assert result.network(inputs) == pytest.approx(truth(inputs), abs=3e-3 * truth(inputs).std())


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize("unit", [1e9, 1e14])
def test_a_network_made_for_huge_inputs_is_not_taken_for_a_constant(precision, unit):
    standard, inputs = (
        random_network((6, 5, 2), rng=0),
        np.random.default_rng(0).normal(size=(99, 6)),
    )
    function = black_box(standard, precision)
    result = ni.recover(lambda x: function(x / unit), 6)
    assert result.success
    assert result.network(unit * inputs) == pytest.approx(standard(inputs), abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_float32_output_that_is_mostly_flat_is_not_said_to_grow(seed):
    inner = random_network((8, 6, 1), rng=seed)
    level = np.quantile(inner(np.random.default_rng(0).normal(size=(5000, 8))), 0.9)
    result = ni.recover(
        lambda x: np.maximum(inner(x).astype(np.float32), np.float32(level)), 8, max_queries=30_000
    )
    assert "grows" not in result.message
    assert "noise" in result.message or not result.success


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize("layout", [(5, 4, 2), (5, 6, 4, 2)])
def test_an_input_that_is_not_read_may_be_huge(layout, precision):
    first, *rest = random_network(layout, rng=1).layers
    read = np.arange(5) > 0
    truth = Network(
        5, (Layer("fc1", {INPUT: first.weights[INPUT] * read}, first.bias, "relu"), *rest)
    )
    result = ni.recover(black_box(truth, precision), 5)
    inputs = np.random.default_rng(0).normal(size=(1000, 5)) * np.where(read, 1, 1e15)
    assert result.success
    assert result.network(inputs) == pytest.approx(truth(inputs), abs=1e-3)


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize("unit", [1e-8, 1e-14])
def test_an_affine_function_of_tiny_inputs_keeps_its_constant(precision, unit):
    slopes, inputs = np.array([0.7, -1.3, 0.4]), np.random.default_rng(0).normal(size=(99, 3))
    result = ni.recover(lambda x: (x / unit @ slopes + 0.6).astype(precision), 3)
    assert result.success
    assert result.network(unit * inputs)[:, 0] == pytest.approx(inputs @ slopes + 0.6, abs=1e-3)


@pytest.mark.parametrize(
    ("units", "offset", "decimals"), [([1e-5, 1, 1], 0, 4), ([0.1, 1e-9, 1e-11], 30, 15)]
)
def test_steep_steps_do_not_hide_the_other_inputs(units, offset, decimals):
    inputs, errors = np.random.default_rng(0).normal(size=(1000, 3)), []
    for standard in (random_network((3, 2, 1), "tanh", rng=seed) for seed in range(10)):
        result = ni.recover(
            lambda x, f=standard: np.round(f(x / units) + offset, decimals), 3, depth=1
        )
        if result.success:
            errors.append(np.abs(result.network(inputs * units) - offset - standard(inputs)).max())
    assert max(errors) < max(1e-6, 300 * 10.0**-decimals)


@pytest.mark.parametrize("seed", range(5))
def test_one_tiny_bias_does_not_set_the_scale_of_the_inputs(seed):
    first, *rest = random_network((6, 8, 6, 2), rng=seed, bias=0.3).layers
    first = Layer("fc1", first.weights, np.append(1e-4, first.bias[1:]), "relu")
    with Oracle(Network(6, (first, *rest)), 6) as oracle:
        search = plain_search(oracle, np.random.default_rng(seed))
        search(np.zeros((1, 6)))
        level_outputs(search)
        assert level_inputs(search) >= 1 / 64


@pytest.mark.parametrize("box", [None, (-1, 1)])
@pytest.mark.parametrize("seed", range(4))
def test_constant_outputs_are_recovered_however_their_mean_is_rounded(box, seed):
    constants = np.random.default_rng(seed).normal(size=12)
    result = ni.recover(lambda x: np.tile(constants, (len(x), 1)), 3, box=box)
    assert result.success
    assert result.network(np.ones((1, 3)))[0] == pytest.approx(constants, rel=1e-12)


@pytest.mark.parametrize("unit", [1e3, 1e4, 1e5])
def test_a_neuron_near_the_origin_does_not_hide_that_float32_inputs_are_large(unit):
    rng = np.random.default_rng(4)
    weights = [1.4 * rng.normal(size=(q, p)) / np.sqrt(p) for p, q in [(5, 7), (7, 6), (6, 2)]]
    biases, weights[0] = [rng.normal(size=len(x)) / 2 for x in weights], weights[0] / unit
    truth = ni.Network.from_layers(weights, biases, "relu")
    result = ni.recover(black_box(truth, np.float32), 5)
    points = unit * np.random.default_rng(0).normal(size=(1000, 5))
    assert result.success
    assert relative_error(result.network, truth, points) < 1e-3


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("decimals", [4, 6])
@pytest.mark.parametrize("head", ["softmax", "sigmoid"])
def test_probabilities_that_are_rounded_to_decimals(head, decimals, seed):
    truth = random_network((6, 8, 3), rng=seed)

    def probabilities(x):
        return softmax(truth(x), axis=1) if head == "softmax" else expit(truth(x))

    result = ni.recover(lambda x: probabilities(x).round(decimals), 6, box=(-1, 1))
    points = np.random.default_rng(0).uniform(-1, 1, (1000, 6))
    assert result.success
    assert result.network(points) == pytest.approx(probabilities(points), abs=10 * 10.0**-decimals)
