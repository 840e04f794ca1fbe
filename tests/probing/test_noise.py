"""The rounding noise behind each tolerance does not depend on the type that estimates it."""

import numpy as np
import pytest

import netident as ni
from netident.probing.designs.design import Design, Lines
from netident.probing.reference import evaluate_noisily

WIDTHS = (5, 7, 6, 2)


def noise_of(activation, scales, input_scale=1.0):
    """Each layer's values are `scales` times those of one fixed network."""
    rng = np.random.default_rng(0)
    before = (input_scale, *scales[:-1])
    weights = [
        rng.normal(size=(rows, columns)) * own / read
        for columns, rows, own, read in zip(WIDTHS[:-1], WIDTHS[1:], scales, before, strict=True)
    ]
    biases = [rng.normal(size=rows) * own for rows, own in zip(WIDTHS[1:], scales, strict=True)]
    points = Lines.of_points(rng.normal(size=(50, WIDTHS[0])) * input_scale)
    network = ni.Network.from_layers(weights, biases, activation)
    return evaluate_noisily(network, Design(points))[1] / scales[-1]


@pytest.mark.parametrize("activation", ["relu", "leaky_relu"])
@pytest.mark.parametrize("scale", [1e-80, 1e-30, 1e-21, 1e-12, 1e12, 1e19, 1e30, 1e80])
def test_noise_scales_with_a_network_in_and_out_of_the_range_of_float32(activation, scale):
    plain = noise_of(activation, (1, 1, 1))
    for scales in ((scale, 1, 1), (1, scale, 1), (1, 1, scale), (scale, scale, scale)):
        for input_scale in (1.0, scale):
            np.testing.assert_allclose(noise_of(activation, scales, input_scale), plain, rtol=1e-5)


def test_noise_of_a_smooth_network_scales_with_its_inputs_and_outputs():
    scaled = noise_of("tanh", (1, 1, 1e-40), input_scale=1e40)
    np.testing.assert_allclose(scaled, noise_of("tanh", (1, 1, 1)), rtol=1e-5)
