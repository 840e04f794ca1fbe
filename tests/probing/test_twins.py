from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from netident.errors import InputError
from netident.network import INPUT, Network
from netident.numerics.exact import as_fractions
from netident.probing import twin, twin_pair
from netident.probing.twins import slack
from tests.support.networks import random_graph, random_network


def normal(count, size, seed=0):
    return np.random.default_rng(seed).normal(size=(count, size))


def assert_twin(found, network, points, extra=0):
    assert sum(found.network.widths) == sum(network.widths) + extra
    scale = 1 + np.abs(network(points)).max()
    assert np.abs(found.network(points) - network(points)).max() < 1e-12 * scale
    gap = np.abs(found.network(found.witness) - network(found.witness)).max()
    assert gap == pytest.approx(found.gap)
    assert gap > 1e-7


@given(st.integers(1, 4), st.integers(1, 5), st.integers(0, 999))
def test_too_few_points_always_leave_a_twin(d, m, seed):
    network, points = random_network((d, m, 1), rng=seed), normal(m * (d + 1), d, seed)
    found = twin(network, points)
    assert_twin(found, network, points)
    assert found.loose
    assert not found.locally_unique


@pytest.mark.parametrize(
    ("network", "count"),
    [
        (random_network((4, 6, 3)), 12),
        (random_network((4, 5, 1), "tanh"), 20),
        (random_network((4, 5, 5, 1), "leaky_relu"), 40),
        (random_graph((3, 4, 4, 2), "gelu"), 15),
        (random_network((3, 5, 1), "clipped_relu"), 18),
        (replace(random_network((3, 5, 3), "sigmoid"), head="softmax"), 10),
        (random_network((5, 2), "identity"), 3),
        (random_network((32, 26, 1)), 820),
    ],
    ids=str,
)
def test_twins_of_other_networks(network, count):
    points = normal(count, network.n_inputs)
    assert_twin(twin(network, points), network, points)


@pytest.mark.parametrize("seed", range(3))
def test_the_gap_is_as_large_as_the_activation_pattern_allows(seed):
    network, points = random_network((6, 4, 1), rng=seed, bias=0.1), normal(28, 6, seed)
    found = twin(network, points)
    hidden, output = network.layers
    rows, outgoing = np.column_stack([hidden.weights[INPUT], hidden.bias]), output.weights[0][0]
    affine = np.column_stack([np.vstack([points, found.witness]), np.ones(29)])
    heights = affine @ rows.T
    terms = ((heights > 0) * outgoing)[:, :, None] * affine[:, None]
    terms = np.column_stack([terms.reshape(29, -1), np.ones(29)])
    walls = np.einsum("nk,kl,nj->nklj", -np.sign(heights), np.eye(4), affine).reshape(116, -1)
    limits = (np.pad(walls, ((0, 0), (0, 1))), np.abs(heights).ravel(), terms[:-1], np.zeros(28))
    best = max(-linprog(sign * terms[-1], *limits, (-1, 1)).fun for sign in (1, -1))
    assert found.gap > 0.9 * best > 0


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "tanh", "arctan", "gelu", "elu"])
@pytest.mark.parametrize("d", [1, 3])
def test_many_points_show_local_uniqueness_only(activation, d):
    network, points = random_network((d, 2, 2), activation, 1, bias=0.2), 2 * normal(200, d)
    found = twin(network, points)
    assert (found.network, found.witness, found.loose) == (None, None, ())
    assert found.locally_unique
    assert "local uniqueness only" in str(found)
    assert_twin(found.wider, network, points, extra=1)


def test_only_the_neuron_that_few_points_reach_is_loose():
    weights = [[[1, 0], [0, 1], [1, 1]], [[1, 2, 3]]]
    network = Network.from_layers(weights, [[0, 0, -5], None], "relu")
    points = np.vstack([normal(100, 2).clip(-2, 2), [[3, 3]]])
    found = twin(network, points)
    assert found.loose == ("fc1[2]",)
    assert_twin(found, network, points)


@pytest.mark.parametrize("activation", ["relu", "leaky_relu(0.3)"])
def test_absolute_value_has_a_twin_on_any_points(activation):
    network = Network.from_layers([[[1], [-1]], [[1, 1]]], None, activation)
    points = np.linspace(-1, 1, 201)[:, None]
    assert_twin(twin(network, points), network, points)


@pytest.mark.parametrize("bias", [-1e5, 1e5])
def test_a_neuron_that_never_switches_gives_a_twin(bias):
    network = Network.from_layers([[[1, 0], [1, 1]], [[1, 1]]], [[0, bias], None], "relu")
    found = twin(network, normal(100, 2))
    assert_twin(found, network, normal(100, 2))
    assert found.loose == ("fc1[1]",)


def test_an_input_that_never_varies_gives_a_twin():
    network, points = random_network((3, 3, 1), "tanh"), normal(200, 3) * [1, 1, 0]
    assert_twin(twin(network, points), network, points)


@pytest.mark.parametrize("activation", ["tanh", "leaky_relu"])
def test_points_in_a_subspace_leave_a_gap_as_large_as_the_outputs(activation):
    network, points = random_network((9, 6, 6, 2), activation), normal(300, 4) @ normal(4, 9) + 1
    found = twin(network, points)
    assert_twin(found, network, points)
    assert found.gap > 0.5 * np.ptp(network(points), axis=0).max()
    assert "never vary" in found.message


def test_one_starved_neuron_of_a_wide_network_gives_the_twin():
    network, points = random_network((200, 40, 3), bias=0.1), normal(300, 200)
    assert len(slack.Unknowns(network, points, np.random.default_rng(0))) == 800
    assert_twin(twin(network, points), network, points)


def test_points_on_kinks_are_no_proof_of_uniqueness():
    network = Network.from_layers([[[-1.0]], [[1.0]]], None, "relu")
    found = twin(network, [[-1.0], [0.0], [1.0]])
    assert not found.locally_unique
    assert_twin(found, network, np.array([[-1.0], [0.0], [1.0]]))


def test_a_partial_analysis_claims_no_uniqueness(monkeypatch):
    monkeypatch.setattr(slack, "MAX_UNKNOWNS", 8)
    found = twin(random_network((3, 4, 1), bias=0.1), normal(300, 3))
    assert (found.network, found.locally_unique) == (None, False)
    assert "only 8 of the 21" in found.message


def test_the_witness_stays_in_the_box():
    found = twin(random_network((3, 5, 1)), normal(12, 3), box=(0, 0.5))
    assert ((found.witness >= 0) & (found.witness <= 0.5)).all()


@pytest.mark.parametrize("points", [[], [[1.0]], [[1, np.nan]], [["a", "b"]], [[1j, 0]]])
def test_unusable_points_are_refused(points):
    with pytest.raises(InputError, match=r"[Pp]oint"):
        twin(random_network((2, 2, 1)), points)


def exact_outputs(network, points):
    hidden, output = network.layers
    heights = as_fractions(points) @ as_fractions(hidden.weights[INPUT]).T
    return np.maximum(heights + as_fractions(hidden.bias), 0) @ as_fractions(output.weights[0][0])


@pytest.mark.parametrize("width", [2, 5])
@pytest.mark.parametrize(
    "points",
    [
        normal(50, 3),
        normal(20, 2) * [1e-8, 1e9],
        normal(20, 2) + 1e6,
        np.zeros((1, 2)),
        np.array([[0.0, 1], [0, 2]]),
        np.indices((4, 4)).reshape(2, -1).T * 1.0,
    ],
    ids=lambda points: str(points.shape),
)
def test_the_pair_agrees_in_exact_arithmetic(points, width):
    pair = twin_pair(points, width)
    rows = np.vstack([pair.witness, points])
    differences = exact_outputs(pair.first, rows) - exact_outputs(pair.second, rows)
    assert abs(differences[0]) == pair.gap > 0
    assert not differences[1:].any()
    for network in (pair.first, pair.second):
        planes = as_fractions(
            np.column_stack([*network.layers[0].weights.values(), network.layers[0].bias])
        )
        assert len({tuple(row / row[row.nonzero()[0][0]]) for row in planes}) == width


@pytest.mark.parametrize(("size", "width"), [(1, 2), (2, 1), (2, 2.5)])
def test_the_pair_needs_two_inputs_and_two_neurons(size, width):
    with pytest.raises(InputError, match="at least 2 inputs"):
        twin_pair(normal(5, size), width)


def test_a_pair_whose_time_runs_out_is_still_exact():
    lines = []
    pair = twin_pair(normal(5, 3), 4, timeout=1e-9, progress=lines.append)
    assert pair.agreement is None
    assert pair.gap == twin_pair(normal(5, 3), 4).gap
    assert "time ran out" in str(pair)
    assert "exact arithmetic" in lines[0]
