import numpy as np
import pytest

import netident as ni
from netident.network.moves import PADDING, Connections, tensors_of, with_tensors


def skipping(activation, rng):
    layers = [
        ni.Layer("a", {-1: rng.normal(size=(5, 3))}, rng.normal(size=5), activation),
        ni.Layer("b", {0: rng.normal(size=(4, 5))}, rng.normal(size=4), activation),
        ni.Layer("out", {0: rng.normal(size=(2, 5)), 1: rng.normal(size=(2, 4))}, [1, 2]),
    ]
    return ni.Network(3, tuple(layers))


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid", "clipped_relu", "gelu"])
@pytest.mark.parametrize("seed", range(3))
def test_moves_keep_the_function(activation, seed):
    rng = np.random.default_rng(seed)
    network = skipping(activation, rng)
    layers, points = tensors_of(network), rng.normal(size=(50, 3))
    for index, layer in enumerate(network.hidden):
        moved = Connections.of(layers, index)
        moved.flip(np.arange(layer.width) % 2 == 0, layer.activation.reflection)
        if layer.activation.homogeneous:
            moved.rescale(rng.uniform(0.1, 9, layer.width))
        moved.reorder(rng.permutation([*range(layer.width), PADDING]))
    result = with_tensors(network, layers)
    assert result.widths == (6, 5)
    assert np.allclose(result(points), network(points))


def test_a_merged_copy_is_unread():
    network = ni.Network.from_layers([[[1, 2], [3, 6]], [[5, 7]]], [[1, 3], [0]], "relu")
    layers = tensors_of(network)
    Connections.of(layers, 0).merge(copy=1, keeper=0, factor=3.0)
    assert layers[1][0].tolist() == [[26, 0]]
