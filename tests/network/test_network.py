import pickle
from dataclasses import replace

import numpy as np
import pytest

from netident.errors import InputError
from netident.network import INPUT, Layer, Network, as_box
from netident.network.derivatives import jacobian
from tests.support.networks import random_graph


def test_a_skip_adds_to_the_output():
    hidden = Layer("h", {INPUT: [[1.0, -1.0]]}, [0.5], "relu")
    output = Layer("out", {0: [[2.0]], INPUT: [[0.0, 3.0]]}, [1.0])
    network = Network(2, (hidden, output))
    assert network([[2.0, 1.0], [0.0, 1.0]]).tolist() == [[7.0], [4.0]]
    assert (network.widths, network.is_chain) == ((1,), False)


def test_weights_cannot_change_after_construction():
    weights = np.ones((1, 1))
    network = Network.from_layers([weights], None, "relu")
    weights[0, 0] = 5
    assert network([[1.0]]).item() == 1
    with pytest.raises(ValueError, match="read-only"):
        network.output.weights[INPUT][0, 0] = 5


@pytest.mark.parametrize(
    ("weights", "biases", "cause"),
    [
        ([np.ones((3, 2)), np.ones((1, 4))], None, "shape"),
        ([[[np.nan]]], None, "NaN"),
        ([[[1j]]], None, "real"),
        ([np.ones((3, 2))], [], "one of each"),
    ],
)
def test_bad_layers_are_refused(weights, biases, cause):
    with pytest.raises(InputError, match=cause):
        Network.from_layers(weights, biases, "relu")


@pytest.mark.parametrize("head", [None, "softmax", "log_softmax"])
def test_jacobian_matches_differences(head):
    network = replace(random_graph((3, 5, 4, 2), "gelu", skip_chance=1), head=head)
    x = np.random.default_rng(0).normal(size=(6, 3))
    columns = [(network(x + step) - network(x - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(jacobian(network, x), np.stack(columns, axis=2), atol=1e-8)


def test_a_network_survives_pickling():
    network = random_graph((3, 5, 4, 2), "leaky_relu(0.2)")
    x = np.random.default_rng(0).normal(size=(6, 3))
    assert (pickle.loads(pickle.dumps(network))(x) == network(x)).all()


@pytest.mark.parametrize("box", [(1, 0), (0, np.inf), ([0, 0], [1, 1]), (0, 1, 2)])
def test_bad_boxes_are_refused(box):
    with pytest.raises(InputError, match="box"):
        as_box(box, 3)


def test_a_very_deep_network_is_described_in_few_words():
    network = Network.from_layers(
        [np.ones((3, 2)), *[np.eye(3)] * 99, np.ones((1, 3))], None, "relu"
    )
    assert str(network) == "2-3×100-1 (relu)"
    assert len(network.layout.split("-")) == 102
    widening = Network.from_layers([np.ones((n + 1, n)) for n in range(1, 20)], None, "relu")
    assert str(widening) == "1-2-3-4-...-18-19-20 (relu)"
