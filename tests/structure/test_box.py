from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
from scipy.optimize import linprog

import netident as ni
from netident.network import Network, as_box
from netident.network.integer_program import IntegerProgram
from tests.structure.references import exact_outputs
from tests.support.disguises import rescale, split
from tests.support.networks import random_graph, random_network


def corners_and_samples(box, count=2000):
    points = box.sample(count, np.random.default_rng(1))
    return np.vstack([points, np.where(points > box.centre, box.high, box.low)])


@pytest.mark.parametrize("activation", ["relu", "leaky_relu(0.1)", "clipped_relu"])
@pytest.mark.parametrize("build", [random_network, random_graph])
def test_the_function_is_kept_on_the_box(activation, build):
    for seed in range(3):
        network, box = build((2, 8, 7, 6, 2), activation, seed), as_box((0.1, 0.6), 2)
        result = ni.reduce(network, box=box, timeout=600)
        assert result.neurons < 21
        assert result.network.is_chain or not network.is_chain
        assert result.minimal == (result.neurons == 0)
        points = corners_and_samples(box)
        np.testing.assert_allclose(result.network(points), network(points), atol=1e-12)
        gaps = exact_outputs(result.network, points[::999]) - exact_outputs(network, points[::999])
        assert np.abs(gaps).max() <= result.bound < 1e-12


def test_a_layer_that_is_always_on_is_folded_even_at_the_edge_of_the_box():
    network = Network.from_layers([np.eye(2), [[1, -1]], [[2]]], None, "relu")
    assert ni.reduce(network, box=(0, 1)).network.layout == "2-1-1"


def test_neurons_that_are_always_on_shrink_to_their_rank():
    weights = np.random.default_rng(0).normal(size=(9, 5))
    network = Network.from_layers([weights, np.ones((1, 9))], [[0] + [50] * 8, None], "relu")
    assert ni.reduce(network, box=(-1, 1)).network.layout == "5-2-1"


def needs_a_program(bias, inputs=14):
    """Two ways of writing sum |x|, subtracted. Linear bounds cannot see them cancel."""
    eye = np.eye(inputs)[:3]
    first, second = np.vstack([eye, -eye, eye]), [[1] * 3 + [-1] * 3 + [-1] * 3, [1] * 9]
    biases = [[0] * 6 + [0.25] * 3, [bias, -3], None]
    return Network.from_layers([first, second, [[1, 1]]], biases, "relu")


@pytest.mark.parametrize("inputs", [3, 14])
def test_what_linear_bounds_leave_open_is_proved(inputs):
    network = needs_a_program(0.7, inputs)
    with ThreadPoolExecutor(1) as executor:
        result = ni.reduce(network, box=(-1, 1), timeout=600, executor=executor)
    assert "removed fc2[0], always off on the box" in map(str, result.steps)
    hurried = ni.reduce(network, box=(-1, 1), timeout=0)
    assert (hurried.undecided, hurried.network.widths[1]) == (1, 2)


def test_a_neuron_that_fires_only_in_a_tiny_region_stays():
    eye = np.eye(14)[:4]
    weights = [np.vstack([eye, -eye]), [[-1.0] * 8], [[1e6]]]
    network = Network.from_layers(weights, [[-0.3] * 4 + [0.3] * 4, [1e-7], None], "relu")
    result = ni.reduce(network, box=(-1, 1), timeout=600)
    assert result.network(np.full(14, 0.3))[0] == pytest.approx(0.1)


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid", "gelu", "clipped_relu"])
def test_near_clones_merge_within_the_tolerance(activation):
    for seed in range(2):
        rng, box = np.random.default_rng(seed), as_box((-1, 1), 4)
        wider = split(random_network((4, 6, 5, 2), activation, seed, bias=0.2), seed, count=4)
        weights = [layer.weights[i - 1] for i, layer in enumerate(wider.layers)]
        weights = [block + 1e-5 * rng.normal(size=block.shape) for block in weights]
        network = Network.from_layers(weights, [x.bias for x in wider.layers], activation)
        points, sizes = corners_and_samples(box), []
        for atol in (1e-9, 1e-3, 0.3):
            result = ni.reduce(network, box=box, atol=atol, timeout=0)
            gap = np.abs(result.network(points) - network(points)).max()
            assert gap - 1e-14 <= result.bound <= atol
            sizes.append(result.neurons)
        assert sizes[2] <= sizes[1] <= 11 < sizes[0]


def test_the_program_finds_the_maximum_over_all_activation_patterns():
    network, box = random_network((3, 6, 1), rng=4), as_box((-1, 2), 3)
    (a, b), v = (
        (network.layers[0].weights[-1], network.layers[0].bias),
        network.output.weights[0][0],
    )
    best = -np.inf
    for on in map(np.array, product((0, 1), repeat=6)):
        signs = 1 - 2 * on
        piece = linprog(-(v * on) @ a, signs[:, None] * a, -signs * b, bounds=(-1, 2))
        if piece.success:
            best = max(best, network(piece.x)[0])
    program = IntegerProgram(network, box)
    found = program.maximise(-1, [1.0], seconds=600)
    assert found.value == pytest.approx(best, abs=1e-6)
    assert best <= found.bound < best + 1e-3
    assert program.maximise(-1, [1.0], seconds=600, level=best + 0.01).bound <= best + 0.01
    assert program.maximise(-1, [1.0], seconds=600, level=best - 0.01).value > best - 0.01


def test_the_program_refuses_a_smooth_layer():
    with pytest.raises(ni.InputError, match="not piecewise linear"):
        IntegerProgram(random_network((2, 2, 1), "tanh"), as_box((0, 1), 2)).maximise(
            -1, [1], seconds=1
        )


def test_atol_holds_where_float64_rounding_alone_would_break_it():
    weights = [[[0.1], [0.3]], [[1e15, 1e15 / 3]]]
    network = Network.from_layers(weights, [[1.0, 1.0], None], "relu")
    assert ni.reduce(network, box=(0, 1)).bound > 1e-6
    assert ni.reduce(network, box=(0, 1), atol=1e-6).bound <= 1e-6
    with pytest.raises(ni.InputError, match="canonical"):
        ni.reduce(rescale(network), box=(-9, 9), atol=1e-6, canonical=True)


def test_a_bad_seed_is_bad_input():
    with pytest.raises(ni.InputError, match="seed"):
        ni.reduce(random_network((2, 3, 1)), rng=-1)


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "clipped_relu"])
def test_with_skips_only_neurons_that_switch_are_left(activation):
    network = random_network((2, 8, 8, 8, 3), activation, rng=3)
    result = ni.reduce(network, box=(0, 0.5), skips=True)
    assert result.neurons < ni.reduce(network, box=(0, 0.5)).neurons
    grid = np.array(list(product(np.linspace(0, 0.5, 101), repeat=2)))
    np.testing.assert_allclose(result.network(grid), network(grid), atol=1e-12)
    for layer, z in zip(result.network.hidden, result.network.trace(grid)[0], strict=False):
        assert np.ptp(layer.activation.derivative(z), axis=0).all()
