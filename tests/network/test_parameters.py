from dataclasses import replace

import numpy as np
import pytest

from netident.errors import InputError
from netident.network import INPUT, Layer, Network
from netident.network.parameters import flatten, parameter_jacobian, split, unflatten
from tests.support.networks import random_graph


def test_the_vector_runs_neuron_by_neuron_with_the_bias_last():
    network = Network.from_layers([[[1, 2], [4, 5]], [[7, 8]]], [[3, 6], [9]], "tanh")
    assert flatten(network).tolist() == list(range(1, 10))
    assert [part.shape for part in split(network, flatten(network))] == [(2, 3), (1, 3)]


def test_unflatten_undoes_flatten():
    network = random_graph((3, 4, 5, 2), "tanh", skip_chance=1)
    vector = np.arange(network.n_parameters)
    assert np.array_equal(flatten(unflatten(network, vector)), vector)
    with pytest.raises(InputError, match="parameters"):
        unflatten(network, vector[1:])


@pytest.mark.parametrize("head", [None, "softmax", "log_softmax"])
def test_the_jacobian_matches_central_differences(head):
    network = replace(random_graph((3, 4, 5, 2), "gelu", skip_chance=1), head=head)
    points, vector = np.random.default_rng(0).normal(size=(6, 3)), flatten(network)
    differences = [
        unflatten(network, vector + step)(points) - unflatten(network, vector - step)(points)
        for step in 1e-6 * np.eye(len(vector))
    ]
    expected = np.stack(differences, axis=-1) / 2e-6
    np.testing.assert_allclose(parameter_jacobian(network, points), expected, atol=1e-8)


def test_a_layer_that_nothing_reads_has_no_effect():
    unread = Layer("unread", {}, [1.0], "tanh")
    network = Network(1, (unread, Layer("out", {INPUT: [[2.0]]}, [0.0])))
    assert parameter_jacobian(network, [[3.0]]).tolist() == [[[0.0, 3.0, 1.0]]]
    assert flatten(unflatten(network, [4, 5, 6])).tolist() == [4, 5, 6]
