import numpy as np
import pytest

from netident.network import Network
from netident.network.outcome import Status
from netident.recovery import recover
from tests.support.deep import arrays, mixed_scales, wrongly_identified
from tests.support.networks import random_graph, random_network
from tests.support.oracles import black_box


def error(network, truth, low=None, high=None):
    rng = np.random.default_rng(99)
    shape = 30_000, truth.n_inputs
    inputs = rng.normal(size=shape) if low is None else rng.uniform(low, high, shape)
    values = truth(inputs)
    return np.abs(network(inputs) - values).max() / values.std()


@pytest.mark.parametrize(
    ("layout", "activation", "bias"),
    [
        ((10, 10, 10, 1), "relu", 0.5),
        ((10, 10, 10, 1), "relu", 0.0),
        ((10, 10, 10, 1), "relu", 10.0),
        ((6, 12, 14, 1), "relu", 0.5),
        ((30, 10, 10, 3), "relu", 0.5),
        ((12, 12, 10, 6, 1), "relu", 0.5),
        ((8, 8, 8, 2), "leaky_relu(0.1)", 0.5),
    ],
)
def test_the_function_the_layout_and_the_activation_are_found(layout, activation, bias):
    truth = random_network(layout, activation, rng=1, bias=bias)
    result = recover(truth, truth.n_inputs, max_queries=40_000)
    assert result.success
    assert error(result.network, truth) < 1e-8
    assert repr(result.network) == repr(truth)
    assert result.identified[0].all()
    assert not wrongly_identified(result, truth)


def test_the_weights_are_the_true_ones_up_to_order_and_positive_scale():
    truth = random_network((10, 10, 10, 1), rng=2)
    found = recover(truth, 10).network
    inputs = np.random.default_rng(0).normal(size=(500, 10))
    for ours, theirs in zip(found.trace(inputs)[0][:-1], truth.trace(inputs)[0], strict=False):
        cosines = (ours / np.linalg.norm(ours, axis=0)).T @ (
            theirs / np.linalg.norm(theirs, axis=0)
        )
        assert cosines.max(axis=0) == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize(("layout", "limit"), [("10-10-10-1", 14_000), ("40-20-10-10-1", 60_000)])
def test_reference_networks_take_few_queries(shared, layout, limit):
    with np.load(shared / "targets" / f"{layout}.npz") as saved:
        weights, biases = ([saved[f"{x}{k}"] for k in range(len(saved) // 2)] for x in "Wb")
    truth = Network.from_layers(weights, biases, "relu")
    result = recover(truth, truth.n_inputs, max_queries=limit)
    assert result.success
    assert error(result.network, truth) < 1e-8


@pytest.mark.parametrize("seed", range(3))
def test_a_neuron_that_random_inputs_hardly_ever_switch_is_found(seed):
    weights, biases = arrays(random_network((10, 10, 10, 1), rng=seed))
    # It is on only where the first layer's neuron 0 is on nearly alone.
    weights[1][0], biases[1][0] = np.append(0.05, -np.ones(9)), -0.1
    truth = Network.from_layers(weights, biases, "relu")
    rng = np.random.default_rng(seed)
    assert (truth.trace(rng.normal(size=(50_000, 10)))[0][1][:, 0] > 0).mean() < 1e-3
    first = np.column_stack([rng.uniform(3, 6, 50), rng.uniform(-1, -0.1, (50, 9))])
    awake = np.linalg.solve(weights[0], (first - biases[0]).T).T
    assert (truth.trace(awake)[0][1][:, 0] > 0).all()

    result = recover(truth, 10)
    assert result.success
    assert result.network(awake) == pytest.approx(truth(awake), abs=1e-8)


def test_a_direction_that_only_a_rare_neuron_reads_is_found():
    weights, biases = arrays(random_network((16, 10, 8, 1), rng=0))
    weights[1][:, 0] = 0.0
    weights[1][0], biases[1][0] = np.append([0.1, 0.1], -np.ones(8)), -0.1
    truth = Network.from_layers(weights, biases, "relu")
    rng = np.random.default_rng(0)
    first = np.column_stack([rng.uniform(1, 6, (50, 2)), rng.uniform(-1, -0.1, (50, 8))])
    awake = (first - biases[0]) @ np.linalg.pinv(weights[0]).T

    result = recover(truth, 16)
    assert result.success
    assert result.network(awake) == pytest.approx(truth(awake), abs=1e-8)


def test_a_neuron_that_is_always_on_becomes_a_skip():
    weights, biases = arrays(random_network((8, 8, 6, 1), rng=3))
    weights[1][0], biases[1][0] = np.abs(weights[1][0]), 1.0
    truth = Network.from_layers(weights, biases, "relu")
    result = recover(truth, 8)
    assert result.success
    assert (result.network.widths, result.network.is_chain) == ((8, 5), False)
    assert not wrongly_identified(result, truth)
    assert error(result.network, truth) < 1e-8


def test_skip_connections_are_recovered():
    truth = random_graph((8, 8, 8, 2), rng=1, skip_chance=1.0)
    result = recover(truth, 8)
    assert result.success
    assert result.network.widths == truth.widths
    assert error(result.network, truth) < 1e-8


@pytest.mark.parametrize("seed", range(2))
def test_no_query_leaves_the_box(seed):
    truth = random_network((8, 8, 8, 1), rng=seed)
    low, high = np.linspace(-2, -1, 8), np.linspace(0.5, 2, 8)

    def guarded(inputs):
        assert ((low <= inputs) & (inputs <= high)).all()
        return truth(inputs)

    result = recover(guarded, 8, box=(low, high), depth=2)
    assert result.success
    assert error(result.network, truth, low, high) < 1e-8


def test_a_spent_budget_leaves_the_first_layer():
    truth = random_network((10, 10, 10, 1), rng=4)
    result = recover(truth, 10, max_queries=3000)
    assert (result.status, result.success) == (Status.BUDGET_SPENT, False)
    assert result.queries <= 3000
    assert result.identified[0].tolist() == [True] * 10
    assert not wrongly_identified(result, truth)


def test_a_network_deeper_than_stated_is_no_success():
    result = recover(random_network((8, 8, 6, 6, 1), rng=1), 8, depth=2, max_queries=30_000)
    assert not result.success


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.max(axis=1),
        lambda x: random_network((5, 6, 6, 1))(x)[:, 0] + (x[:, 0] > 0.3),
        lambda x: random_network((5, 6, 6, 1))(x).round(3),
    ],
    ids=["maximum", "jump", "rounded"],
)
def test_other_functions_are_given_up_soon(function):
    result = recover(function, 5, activation="relu", depth=2, max_queries=50_000)
    assert result.status is Status.NO_FIT


def test_runs_repeat():
    truth = random_network((6, 6, 6, 1), rng=5)
    first, second = (recover(truth, 6, rng=7) for _ in range(2))
    inputs = np.random.default_rng(0).normal(size=(100, 6))
    assert first.queries == second.queries
    assert np.array_equal(first.network(inputs), second.network(inputs))


def far_error(network, truth):
    inputs = mixed_scales(100_000, truth.n_inputs, np.random.default_rng(0))
    return np.abs(network(inputs) - truth(inputs)).max()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", [(2, 8, 8, 1), (2, 20, 12, 2), (5, 8, 8, 8, 1)])
def test_surfaces_that_meet_few_earlier_ones_leave_no_sliver(layout, seed):
    truth = random_network(layout, rng=seed)
    result = recover(truth, layout[0])
    assert result.success
    assert far_error(result.network, truth) < 1e-6
    assert not wrongly_identified(result, truth)


@pytest.mark.parametrize("seed", range(2))
def test_near_parallel_neurons_are_told_apart(seed):
    weights, biases = arrays(random_network((3, 10, 6, 2), rng=seed))
    weights[0][:6] = weights[0][0] + 1e-3 * weights[0][4:]
    truth = Network.from_layers(weights, biases, "relu")
    result = recover(truth, 3)
    assert result.success
    assert result.network.widths[0] == 10
    assert far_error(result.network, truth) < 1e-6


def test_neurons_that_weight_decay_has_faded_do_not_get_in_the_way():
    weights, biases = arrays(random_network((6, 12, 10, 2), rng=0))
    weights[1][:, :5] *= [1e-3, 1e-6, 1e-9, 1e-11, 1e-14]
    weights[2][:, :3] *= [1e-4, 1e-8, 1e-12]
    truth = Network.from_layers(weights, biases, "relu")
    result = recover(truth, 6)
    assert result.success
    assert error(result.network, truth) < 1e-7
    assert not wrongly_identified(result, truth)


@pytest.mark.parametrize("layout", [(8, 8, 8, 3), (12, 10, 6, 6, 4)])
def test_float32_answers_will_do(layout):
    truth = random_network(layout, rng=1)
    result = recover(black_box(truth, np.float32), layout[0])
    assert result.success
    assert error(result.network, truth) < 1e-4
    assert not wrongly_identified(result, truth)


def test_a_blend_of_nearly_parallel_neurons_is_not_identified():
    identified = 0
    for seed in range(5, 10):
        weights, biases = arrays(random_network((20, 10, 8, 1), rng=seed))
        # With these outgoing weights, the pair looks like one neuron that lies far outside it.
        weights[0][1], biases[0][1] = (x[0] + 1e-3 * x[1] for x in (weights[0], biases[0]))
        weights[1][:, 1] = -0.7 * weights[1][:, 0]
        truth = Network.from_layers(weights, biases, "relu")
        result = recover(black_box(truth, np.float32), 20, max_queries=20_000)
        assert not wrongly_identified(result, truth)
        identified += sum(map(np.sum, result.identified))
    assert identified


@pytest.mark.parametrize("seed", range(2))
def test_all_five_layers_of_a_leaky_network_are_identified(seed):
    truth = random_network((8, 6, 6, 6, 6, 6, 3), "leaky_relu(0.1)", rng=seed)
    result = recover(truth, 8, max_queries=100_000)
    assert result.success
    assert far_error(result.network, truth) < 1e-6
    assert [marks.sum() for marks in result.identified] == [6] * 5
    assert not wrongly_identified(result, truth)


def test_a_small_difference_inside_a_thin_strip_is_not_missed():
    # One second-layer neuron is on at 1 input in 5,000, in a strip that runs out to infinity.
    truth = random_network((5, 8, 8, 8, 1), rng=90020)
    result = recover(truth, 5, max_queries=150_000)
    inputs = mixed_scales(1_000_000, 5, np.random.default_rng(0))
    assert not result.success or np.abs(result.network(inputs) - truth(inputs)).max() < 1e-6
