from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, product

import numpy as np
import pytest
from flint import fmpz_mat
from scipy.optimize import linprog

from netident.errors import InputError
from netident.network import Network
from netident.network.parameters import parameter_jacobian
from netident.numerics.exact import as_fractions
from netident.probing import Strength, full_spark_frame, probes, sensitivity, separating_vector
from netident.probing.gauge import movable_parameters
from tests.support.networks import random_graph, random_network


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "softplus", "gelu", "silu", "arctan"])
def test_analytic_networks_get_random_points(activation):
    network = random_graph((3, 4, 3, 2), activation)
    result = probes(network)
    assert (len(result), result.strength) == (2 * network.n_parameters + 1, Strength.ALMOST_SURE)
    assert len(probes(network, design="random-fixed")) == network.n_parameters + 1
    np.testing.assert_allclose(result.outputs, network(result.points), atol=1e-12)
    assert result.sensitivity().at_most < np.inf


def test_random_points_avoid_saturation():
    weights = [[[50, 0], [0, 80], [30, 30]], [[1, 1, 1]]]
    network = Network.from_layers(weights, [[-500, 400, 900], None], "tanh")
    result = probes(network)
    assert ((np.abs(network.trace(result.points)[0][0]) < 3).sum(axis=0) >= 4).all()


@pytest.mark.parametrize("activation", ["tanh", "relu", "elu"])
def test_points_stay_in_a_box(activation):
    result = probes(random_network((3, 4, 1), activation), box=(0, [1, 2, 3]))
    assert (result.points >= 0).all()
    assert (result.points <= [1, 2, 3]).all()


def test_weights_that_no_probe_uses_are_named():
    # The second neuron of fc2 is on only where the first of fc1 is off.
    weights = [[[1.0], [-1.0]], [[1, 1], [-1, 1]], [[1, 1]]]
    result = probes(Network.from_layers(weights, [None, [-1, -1], None], "relu"))
    assert "uses 1 weight, where a change may pass unseen: fc2.weight[1, 0]." in result.guarantee


def test_a_flat_box_holds_no_random_points():
    with pytest.raises(InputError, match="vary in every input"):
        probes(random_network((2, 2, 1), "tanh"), box=(0, [1, 0]))


def test_results_repeat_whatever_the_executor():
    network = random_network((6, 30, 30, 1), "tanh")
    with ThreadPoolExecutor(2) as pool:
        spread = probes(network, executor=pool)
    np.testing.assert_array_equal(spread.outputs, probes(network).outputs)
    assert not np.array_equal(spread.points, probes(network, rng=1).points)


@pytest.mark.parametrize(("count", "size"), [(12, 3), (9, 5), (256, 2), (4, 1)])
def test_frames_have_full_spark(count, size):
    vectors = full_spark_frame(count, size)[:].astype(int).tolist()
    assert all(fmpz_mat(list(rows)).det() for rows in combinations(vectors, size))


def test_the_separating_vector_separates():
    vectors = np.array(list(product([-1, 0, 1], repeat=3)))
    assert len(set(vectors @ separating_vector(vectors))) == 27
    frame = np.array([[1.0, 1.0], [1.0, 0.0], [1.0, 2.0]])
    assert separating_vector([[1, 0], [0, 1], [1, 1]], frame).tolist() == [1, 2]
    assert separating_vector([[1, 0], [1, 1e-30]], frame).tolist() == [1, 1]
    with pytest.raises(InputError, match="equal"):
        separating_vector([[1, 0.0], [1, -0.0]])


def test_the_universal_design_is_exact_and_lazy():
    small = probes(random_network((2, 2, 1), "sigmoid"), design="universal")
    assert (len(small), small.strength) == (464, Strength.PROVED)
    lines = as_fractions(small.points).reshape(29, 16, 2)
    slopes = [{x / y for x, y in line} for line in lines]
    assert len(set.union(*slopes)) == sum(map(len, slopes)) == 29
    assert len(np.unique(small.points, axis=0)) == 464

    large = probes(random_network((10, 10, 1), "tanh"), design="universal")
    assert large.size == 7021 * 4**10
    assert np.abs(next(large.batches())).max() < 20
    for name in ("points", "outputs"):
        with pytest.raises(InputError, match="batches"):
            getattr(large, name)

    vast = probes(random_network((3, 40, 1), "tanh"), design="universal")
    assert (vast.size, vast.strength) == (25441 * 4**40, Strength.NONE)
    with pytest.raises(InputError, match="cannot hold"):
        next(vast.batches())


@pytest.mark.parametrize("seed", range(4))
def test_deep_probes_cross_every_boundary_that_they_do_not_list(seed):
    network = random_graph((4, 8, 8, 6, 1), "relu", seed, skip_chance=0.2)
    result = probes(network)
    assert "local uniqueness at most" in result.guarantee
    elsewhere = np.random.default_rng(1).normal(size=(5000, 4)) * 10
    for points in (result.points, np.vstack([result.points, elsewhere])):
        one_sided = [
            f"{layer.name}[{neuron}]"
            for layer, heights in zip(network.hidden, network.trace(points)[0], strict=False)
            for neuron in np.flatnonzero((heights.min(axis=0) >= 0) | (heights.max(axis=0) <= 0))
        ]
        assert one_sided == [neuron.name for neuron in result.unreached]


def test_a_tiny_active_region_is_found_and_a_dead_neuron_is_listed():
    # Neuron 0 fires only within 1e-3 of (3, 5), and neuron 1 never does.
    weights = [[[1, 0], [-1, 0], [0, 1], [0, -1]], -np.ones((2, 4)), [[1, 1]]]
    network = Network.from_layers(weights, [[-3, 3, -5, 5], [1e-3, -1], None], "relu")
    result = probes(network)
    assert result.unreached == (("fc2[1]", True),)
    assert "fc2[1]" in result.guarantee
    assert network(result.points).max() > 0


def furthest_moves(network, points):
    jacobian = parameter_jacobian(network, points).reshape(-1, network.n_parameters)
    jacobian = jacobian[:, movable_parameters(network)]
    walls = np.vstack([jacobian, -jacobian])
    return [
        -linprog(-aim, walls, np.ones(len(walls)), bounds=(None, None)).fun
        for aim in np.eye(jacobian.shape[1])
    ]


@pytest.mark.parametrize(
    ("layout", "activation", "design"),
    [
        ((3, 3, 1), "relu", "lines"),
        ((3, 3, 2), "leaky_relu(0.5)", "lines"),
        ((3, 2, 2), "relu", "compact"),
        ((1, 3, 1), "relu", "lines"),
        ((2, 2, 1), "tanh", "random"),
    ],
)
def test_sensitivity_brackets_the_linear_program(layout, activation, design, monkeypatch):
    network = random_network(layout, activation, 2)
    result = probes(network, design=design)
    moves = furthest_moves(network, result.points)
    found = result.sensitivity(1e-3)
    assert 0 < found.at_least <= 1e-3 * max(moves) * (1 + 1e-6) <= found.at_most * (1 + 1e-5)

    monkeypatch.setattr(sensitivity, "_MAX_DENSE_ENTRIES", 0)
    large = result.sensitivity(1e-3)
    assert large.at_least <= 1e-3 * max(moves) <= large.at_most * (1 + 1e-6)
    if design != "random":
        bounds = sensitivity._from_parallel_lines(network, result.geometry)
        assert (moves <= bounds[movable_parameters(network)] * (1 + 1e-6)).all()
        assert large.at_most < 100 * found.at_most


def test_sensitivity_names_a_weight_that_nothing_determines():
    network = Network.from_layers([[[1.0], [2.0]], [[1, 0]]], [[0, 1], None], "tanh")
    found = probes(network).sensitivity()
    assert found.at_least == np.inf
    assert found.parameter in ("fc1.weight[1, 0]", "fc1.bias[1]")
