import numpy as np
import pytest

from netident.network import Network
from netident.oracle import Oracle
from netident.parallel import silent
from netident.recovery.lines import CurvedError, find_kinks
from netident.recovery.search import Search
from tests.support.networks import random_network


def kinks_of(function, origins, directions, **options):
    size = origins.shape[1]
    oracle = Oracle(function, size)
    oracle(origins)
    search = Search(
        oracle=oracle,
        rng=np.random.default_rng(0),
        progress=silent,
        centre=np.zeros(size),
        input_scale=np.ones(size),
        output_scale=np.ones(oracle.n_outputs),
        noise=1e-15,
        noise_growth=1e-15,
    )
    return find_kinks(search, origins, directions, -1e12, 1e12, **options)


@pytest.mark.parametrize("outputs", [1, 2, 20])
def test_kinks_are_where_the_weights_put_them(outputs):
    network = random_network((10, 200, outputs))
    rows, biases = network.layers[0].weights[-1], network.layers[0].bias
    origins, directions = np.random.default_rng(1).normal(size=(2, 3, 10))
    for pieces in kinks_of(network, origins, directions):
        expected = np.sort(-(rows @ pieces.origin + biases) / (rows @ pieces.direction))
        np.testing.assert_allclose(pieces.kinks, expected, rtol=1e-6, atol=1e-8)
        assert pieces.single.all()


def test_two_opposite_kinks_cannot_hide_beside_a_meeting_point():
    network = Network.from_layers([[[1], [1]], [[-1, 2]]], [[-0.05, -0.051], [0]], "relu")
    (pieces,) = kinks_of(network, np.zeros((1, 1)), np.ones((1, 1)))
    np.testing.assert_allclose(pieces.kinks, [0.05, 0.051], atol=1e-11)


def test_a_curve_is_given_up_on():
    with pytest.raises(CurvedError):
        kinks_of(np.tanh, np.zeros((1, 1)), np.ones((1, 1)), max_samples=2000)
