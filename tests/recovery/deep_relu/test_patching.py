"""Neurons that switch in a small region only, put right by their exact values."""

import numpy as np
import pytest

from netident.network import Network
from netident.numerics.least_distance import shortest_move
from netident.recovery.check import Check
from netident.recovery.deep_relu.always_on import with_always_on
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.patching import Patcher
from tests.support.deep import arrays, mixed_scales
from tests.support.plain_layers import BOX, network_with_always_on, traced_neurons, view_of

LAYOUT = 6, 10, 8, 8, 8, 5


def with_bias_for(network, depth, share, points):
    """The last neuron of a layer is on at this share of the points, or with room to spare."""
    (weights, biases), heights = arrays(network), network.trace(points)[0][depth][:, -1]
    spare = 3 * np.ptp(heights) * ((share == 1) - (share == 0))
    biases[depth][-1] += spare - np.quantile(heights, 1 - share)
    return weights, biases


def steady_and_switching(layout, depth, on, share, rng, points):
    """A network in which one neuron never switches, and one in which it does at a few points."""
    network = network_with_always_on(layout, rng, 0)
    weights, biases = with_bias_for(network, depth, 1 - share if on else share, points)
    truth = Network.from_layers(weights, biases, "relu")
    weights, lifted = with_bias_for(truth, depth, int(on), points)
    lifted[depth + 1] -= on * weights[depth + 1][:, -1] * (lifted[depth] - biases[depth])[-1]
    return Network.from_layers(weights, lifted, "relu"), truth


@pytest.mark.parametrize("on", [False, True])
@pytest.mark.parametrize(
    ("layout", "depth"), [(LAYOUT, 1), (LAYOUT, 2), (LAYOUT, 3), ((6, 10, 8, 5), 1)]
)
def test_a_neuron_that_switches_in_a_corner_is_patched_in(layout, depth, on):
    solved = 0
    for seed in range(4):
        rng = np.random.default_rng(seed)
        points = mixed_scales(20_000, LAYOUT[0], rng, BOX)
        network, truth = steady_and_switching(layout, depth, on, 0.01, rng, points)
        view = view_of(truth, rng)
        answers = Answers.ask(view, points)
        right = np.flatnonzero(answers.misfit(network(points)) < 1)
        patcher = Patcher(view, network, answers.take(right[:1000]))
        for _ in range(6):
            wrong = points[np.abs(network(points) - truth(points)).max(axis=1) > 1e-7]
            if not len(wrong) or (network := patcher.patched(wrong[:2])) is None:
                break
        assert len(right) < len(points)
        solved += not len(wrong)
    assert solved >= 3


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_rare_neuron_is_patched_in_without_a_box(depth):
    solved = 0
    for seed in range(4):
        rng = np.random.default_rng(seed)
        points = mixed_scales(20_000, LAYOUT[0], rng)
        weights, biases = with_bias_for(network_with_always_on(LAYOUT, rng, 0), depth, 0.01, points)
        truth = Network.from_layers(weights, biases, "relu")
        weights[depth + 1][:, -1] = 0.0
        network, view = Network.from_layers(weights, biases, "relu"), view_of(truth, rng)
        view.search.box, view.search.noise_growth = None, view.search.noise
        answers = Answers.ask(view, points)
        right = np.flatnonzero(answers.misfit(network(points)) < 1)
        patcher = Patcher(view, network, answers.take(right[:1000]))
        for _ in range(6):
            wrong = points[answers.misfit(network(points)) > 10]
            if not len(wrong) or (network := patcher.patched(wrong[:2])) is None:
                break
        assert len(right) < len(points)
        solved += not len(wrong)
    assert solved >= 3


def test_a_fault_that_no_neuron_explains_is_not_patched():
    rng = np.random.default_rng(0)
    network = network_with_always_on(LAYOUT, rng, 0)

    def bump(x):
        return network(x) + np.maximum(x.sum(axis=1, keepdims=True) - 4, 0) ** 2

    bump.n_inputs = network.n_inputs
    view = view_of(bump, rng)
    patcher = Patcher(view, network, Answers.ask(view, rng.uniform(-0.6, 0.6, (500, 6))))
    assert patcher.patched(np.full((1, 6), 0.9)) is None


@pytest.mark.parametrize("always_on", [0, 2])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("bounded", [True, False])
def test_skips_become_the_neurons_that_they_stand_for(always_on, seed, bounded):
    rng = np.random.default_rng(seed)
    truth = network_with_always_on((5, 10, 9, 9, 9, 4), rng, always_on)
    view, points = view_of(truth, rng), mixed_scales(5000, 5, rng, BOX)
    neurons, answers = traced_neurons(truth, rng, 20), Answers.ask(view, points[:1500])
    plain = with_always_on(neurons, answers, 1e-8, bounded=bounded)
    # Without a box, each one in the two middle layers is a pair that faces both ways.
    assert sum(plain.widths) == sum(truth.widths) + 2 * always_on * (not bounded)
    assert plain(points) == pytest.approx(truth(points), abs=1e-8)


@pytest.mark.parametrize("facing", [1, -1])
def test_the_check_aims_at_both_ends_of_a_neuron_that_is_always_on(facing):
    rng, layout = np.random.default_rng(0), (24, 12, 10, 10, 4)
    network, points = network_with_always_on(layout, rng), mixed_scales(200_000, 24, rng, BOX)
    (weights, biases), heights = arrays(network), network.trace(points)[0][1][:, -1]
    # One more neuron, which is a mixture of that one and a constant, and is off at all the points.
    weights[1] = np.vstack([weights[1], facing * weights[1][-1]])
    biases[1] = np.append(biases[1], facing * biases[1][-1] - np.max(facing * heights))
    weights[2] = np.column_stack([weights[2], rng.normal(size=10)])
    search = view_of(Network.from_layers(weights, biases, "relu"), rng).search
    search.output_scale = np.ones(4)
    assert not Check(search, bounded=True).run(network)


@pytest.mark.parametrize("seed", range(5))
def test_the_shortest_move_meets_all_bounds_and_no_shorter_one_does(seed):
    rng = np.random.default_rng(seed)
    normals, inside = rng.normal(size=(30, 2)), 3 * rng.normal(size=2)
    distances = normals @ inside + rng.random(30)
    move, others = shortest_move(normals, distances), inside + rng.normal(size=(100_000, 2))
    allowed = others[(others @ normals.T <= distances).all(axis=1)]
    assert (normals @ move <= distances + 1e-9).all()
    assert np.linalg.norm(move) <= np.linalg.norm(allowed, axis=1).min()


def test_no_bounds_need_no_move_and_opposite_ones_allow_none():
    assert not shortest_move(np.empty((0, 3)), np.empty(0)).any()
    assert shortest_move(np.array([[1.0], [-1.0]]), np.array([-1.0, -1.0])) is None
