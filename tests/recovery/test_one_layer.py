import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import netident as ni
from netident.network import INPUT
from tests.support.networks import random_network
from tests.support.oracles import Recorder, black_box, relative_error

ACTIVATIONS = ["relu", "leaky_relu(0.1)", "elu", "softplus", "silu", "gelu", "gelu_tanh", "tanh"]


def recovered(network, error=1e-8, **options):
    result = ni.recover(black_box(network), network.n_inputs, **options)
    assert result.success, result
    assert relative_error(result.network, network) < error
    return result


@pytest.mark.parametrize("activation", [*ACTIVATIONS, "clipped_relu"])
@pytest.mark.parametrize("layout", [(12, 8, 1), (6, 20, 1), (10, 24, 5)])
def test_width_activation_and_weights_are_worked_out(activation, layout):
    network = random_network(layout, activation, rng=1)
    result = recovered(network)
    assert result.network.widths == network.widths
    assert result.network.layers[0].activation == network.layers[0].activation
    assert result.network.is_chain
    assert result.minimal
    assert ni.align(network, result.network).largest_difference < 1e-6


@pytest.mark.parametrize(("given_activation", "found"), [(None, "tanh"), ("sigmoid", "sigmoid")])
def test_sigmoid_comes_back_as_tanh_unless_named(given_activation, found):
    result = recovered(random_network((8, 6, 2), "sigmoid"), activation=given_activation)
    assert result.network.layers[0].activation.name == found


@given(
    st.sampled_from(ACTIVATIONS),
    st.tuples(st.integers(3, 12), st.integers(1, 12), st.integers(1, 4)),
    st.integers(0, 10_000),
)
def test_random_networks_are_recovered_at_every_scale(activation, layout, seed):
    network = random_network(layout, activation, seed)
    result = recovered(network, rng=seed + 1)
    assert result.network.widths == network.widths
    far = 300 * np.random.default_rng(0).normal(size=(200, layout[0]))
    assert relative_error(result.network, network, far) < 1e-5


def awkward(kind, activation):
    rng = np.random.default_rng(3)
    size, width = (1, 4) if kind == "one input" else (12, 10)
    rows, biases = rng.normal(size=(width, size)) / np.sqrt(size), rng.normal(size=width) / 2
    outgoing, constant = rng.normal(size=(3, width)) / 3, rng.normal(size=3)
    match kind:
        case "no biases":
            biases[:], constant[:] = 0, 0
        case "faint":
            outgoing[:, 0] *= 1e-6
        case "distant":
            biases[:3] = -1e6, 40, -25
        case "parallel":
            rows[1:3], biases[:3] = [[1.7], [-0.6]] * rows[0], [0.5, -1.5, 1]
        case "unused inputs":
            rows[:, ::3] = 0
        case "input scales":
            rows *= 10 ** rng.uniform(-4, 1, size)
        case "neuron scales":
            rows *= 10 ** rng.uniform(-1.5, 1.5, (width, 1))
        case "output scales":
            outgoing, constant = outgoing * [[1e-6], [1], [1e6]], constant * [1e-6, 1, 1e6]
        case "equal outgoing":
            outgoing = np.sign(outgoing[:1]) * np.ones((3, 1))
        case "separate outputs":
            outgoing *= np.arange(width) % 3 == np.arange(3)[:, None]
        case "one input":
            rows, biases = 2 * rows, 3 * biases
    return ni.Network.from_layers([rows, outgoing], [biases, constant], activation)


@pytest.mark.parametrize("activation", ["relu", "gelu", "elu", "tanh"])
@pytest.mark.parametrize(
    "kind",
    [
        *("no biases", "faint", "distant", "parallel", "unused inputs", "input scales"),
        *("neuron scales", "output scales", "equal outgoing", "separate outputs", "one input"),
    ],
)
def test_awkward_networks(kind, activation):
    network = awkward(kind, activation)
    assert recovered(network).network.widths == network.widths


def test_parallel_smooth_neurons_that_cancel_far_away():
    rows, biases = [[1, 0.5, 0], [1, 0.5, 0], [0, 1, -1]], [1, -1, 0.3]
    network = ni.Network.from_layers([rows, [[1, -1, 0.5]]], [biases, [0]], "tanh")
    result = recovered(network)
    assert result.network.widths == (3,)
    assert not result.minimal


@pytest.mark.parametrize("activation", ["silu", "tanh"])
def test_a_distant_smooth_neuron_that_leaves_the_origin_straight(activation):
    network = ni.Network.from_layers([[[300, 1, -2]], [[2]]], [[-9e4], [1]], activation)
    result = ni.recover(network, 3)
    near_its_bend = np.random.default_rng(0).normal([300, 0, 0], [0.01, 1, 1], (200, 3))
    assert result.success
    assert result.queries < 10_000
    assert relative_error(result.network, network, near_its_bend) < 1e-5


def test_a_large_constant_is_not_mistaken_for_growth():
    network = ni.Network.from_layers([[[1, 2]], [[1e-6]]], [[1], [100]], "silu")
    assert recovered(network, error=1e-5).network.widths == (1,)


def test_a_hat_is_flat_far_away_on_both_sides():
    rows = np.tile([0.6, -0.8], (3, 1))
    hat = ni.Network.from_layers([rows, [[1, -2, 1]]], [[1, 0, -1], [0]], "relu")
    assert recovered(hat).network.widths == (3,)


@pytest.mark.parametrize(
    ("function", "widths"),
    [
        (lambda x: np.full(len(x), 3.0), ()),
        (lambda x: x @ [1.0, 2.0, 3.0], (2,)),
        (lambda x: np.abs(x[:, 0]), (2,)),
        (lambda x: np.maximum(x[:, 0], 0) + x[:, 1], (3,)),
    ],
)
def test_linear_parts_cost_the_neurons_that_they_must(function, widths):
    result = ni.recover(function, 3)
    assert (result.success, result.minimal, result.network.widths) == (True, True, widths)
    assert relative_error(result.network, function) < 1e-10


def test_redundant_neurons_do_not_come_back():
    network = random_network((6, 5, 1))
    rows, outgoing = network.layers[0].weights[INPUT], network.output.weights[0]
    doubled = ni.Network.from_layers(
        [np.vstack([rows, 2 * rows]), np.hstack([outgoing, outgoing])],
        [np.append(network.layers[0].bias, 2 * network.layers[0].bias), [0]],
        "relu",
    )
    assert recovered(doubled).network.widths == (5,)


@pytest.mark.parametrize("seed", range(4))
def test_measuring_error_is_not_mistaken_for_a_needed_neuron(seed):
    assert recovered(random_network((2, 8, 1), "gelu", seed)).network.widths == (8,)


def test_a_given_width_is_held_to():
    network = random_network((6, 5, 1))
    assert "Only 5 of the 7" in recovered(network, width=7).message
    result = ni.recover(network, 6, width=4)
    assert not result.success
    assert "5 neurons, not 4" in result.message


def test_every_query_is_counted_and_runs_repeat():
    first, second = (Recorder(random_network((6, 5, 2))) for _ in range(2))
    result = ni.recover(first, 6)
    ni.recover(second, 6)
    assert result.queries == len(first.rows)
    assert (first.rows == second.rows).all()


def test_the_published_target_takes_few_queries(shared):
    network = ni.load(shared / "targets" / "64-32-1.npz", activation="relu")
    result = recovered(network, error=1e-9)
    assert result.floor == 2081
    assert result.queries <= 3000


def test_a_transformer_block(checkpoint):
    path = checkpoint("google-t5/t5-small")
    block = ni.load(path, layers=ni.list_blocks(path)[0].name, activation="relu")
    result = recovered(block, error=1e-7)
    assert result.network.widths == (2048,)
    assert result.queries <= 20_000


def test_inputs_are_not_rescaled_for_slopes_that_are_small_by_chance():
    result = recovered(random_network((784, 128, 1), rng=500_010), error=1e-9, rng=10)
    assert result.queries < 120_000


def test_a_step_met_at_a_glancing_angle_is_still_one_neuron():
    result = recovered(random_network((784, 64, 1), "tanh", rng=500_071), rng=71)
    assert result.network.widths == (64,)
    assert result.queries < 65_000
