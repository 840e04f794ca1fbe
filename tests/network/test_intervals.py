from dataclasses import replace

import mpmath
import numpy as np
import pytest

from netident.activations import NAMES
from netident.network import Box, Network, as_box
from netident.network.intervals import forward_error, interval_bounds
from netident.network.relaxation.tightening import linear_bounds
from tests.structure.references import exact_outputs, rational
from tests.support.networks import random_graph, random_network


@pytest.mark.parametrize("activation", [*NAMES, "leaky_relu(-0.5)", "leaky_relu(3)"])
def test_bounds_hold_and_linear_ones_are_tighter(activation):
    network, rng = random_graph((3, 7, 6, 5, 2), activation, 1), np.random.default_rng(0)
    for box in (as_box((-2, 2), 3), as_box(([0.3, 0, -1], [0.4, 0, -0.9]), 3)):
        points = box.sample(3000, rng)
        points[::2] = np.where(points[::2] > box.centre, box.high, box.low)
        bounds = interval_bounds(network, box), linear_bounds(network, box)
        for seen, plain, linear in zip(network.trace(points)[0], *bounds, strict=True):
            assert (plain.low - 1e-12 <= linear.low).all() & (linear.low <= seen).all()
            assert (seen <= linear.high).all() & (linear.high <= plain.high + 1e-12).all()
    assert np.ptp(bounds[1][-1], axis=0).sum() < np.ptp(bounds[0][-1], axis=0).sum()


def test_bounds_on_a_point_hold_the_exact_value():
    network = random_graph((3, 7, 6, 2), "leaky_relu(0.1)")
    points = np.random.default_rng(0).normal(size=(10, 3))
    exact = exact_outputs(network, points)
    low, high = interval_bounds(network, Box(points, points))[-1]
    assert ((low <= exact) & (exact <= high) & (high - low < 1e-12)).all()
    low, high = linear_bounds(network, Box(points[0], points[0]))[-1]
    assert ((low <= exact[0]) & (exact[0] <= high)).all()


def test_overflow_gives_no_bound():
    network = Network.from_layers([[[1e300], [1e300]], [[1e300, -1e300]]], None, "relu")
    low, high = linear_bounds(network, as_box((1, 2), 1))[-1]
    assert (low[0], high[0]) == (-np.inf, np.inf)
    assert forward_error(network, [[1.0]])[0, 0] == np.inf


def test_forward_error_covers_cancellation():
    network = random_graph((3, 30, 20, 2))
    points = np.random.default_rng(0).normal(size=(4, 3)) * [[1e-3], [1], [1e3], [1e12]]
    errors = np.abs(rational(network(points)) - exact_outputs(network, points))
    bounds = forward_error(network, points)
    assert (
        (errors <= bounds) & (bounds < 1e-11 * (1 + np.abs(points).max(1, keepdims=True)))
    ).all()


@pytest.mark.parametrize("head", [None, "softmax", "log_softmax"])
@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("tanh", mpmath.tanh),
        ("gelu", lambda z: z * mpmath.ncdf(z)),
        ("softplus", lambda z: mpmath.log1p(mpmath.exp(z))),
    ],
)
def test_forward_error_against_high_precision(activation, function, head):
    network = replace(random_network((2, 5, 3), activation), head=head)
    precise = np.vectorize(mpmath.mpf, otypes=[object])
    for point in ([0.3, -1.0], [40.0, 3.0]):
        with mpmath.workdps(50):
            z = precise(network.layers[0].weights[-1]) @ precise(point) + network.layers[0].bias
            truth = network.output.weights[0] @ np.array([*map(function, z)]) + network.output.bias
            if head:
                truth = truth - mpmath.log(sum(map(mpmath.exp, truth)))
                truth = np.array([*map(mpmath.exp, truth)]) if head == "softmax" else truth
            errors = np.abs(truth - network(point))
        bound = forward_error(network, [point])[0]
        assert ((errors <= bound) & (bound < 1e-10)).all()
