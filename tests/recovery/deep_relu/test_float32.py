"""Deep ReLU networks from coarse answers: the fits that finish them, and what tracing needs."""

from dataclasses import replace

import numpy as np
import pytest

from netident.network import INPUT, Network
from netident.network.parameters import flatten, rows_of, unflatten
from netident.oracle import Oracle
from netident.recovery import recover
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.descending import descended
from netident.recovery.deep_relu.evidence import Evidence
from netident.recovery.deep_relu.fewer_skips import needed_reaches, with_reaches
from netident.recovery.deep_relu.growing import grown, pruned, with_faint_neurons
from netident.recovery.deep_relu.layering import layered
from netident.recovery.deep_relu.measuring import Facet
from netident.recovery.deep_relu.mending import Mender
from netident.recovery.deep_relu.partial_network import PartialNetwork, TracedNeuron
from netident.recovery.deep_relu.span import restrict_to_span
from netident.recovery.deep_relu.view import View, size
from tests.support.deep import arrays, mixed_scales, plain_search, wrongly_identified
from tests.support.networks import random_network
from tests.support.oracles import black_box


def answers_of(truth, rng, count=3000):
    points = 2 * rng.normal(size=(count, truth.n_inputs))
    return Answers(points, truth(points), 1e-5 * size(points))


def view_of(truth, rng):
    """For steps that ask nothing."""
    return View(plain_search(Oracle(truth, truth.n_inputs, max_queries=0), rng))


def with_bias_for(network, depth, share, points):
    """The first neuron of a layer is on at this share of the points."""
    weights, biases = arrays(network)
    biases[depth][0] -= np.quantile(network.trace(points)[0][depth][:, 0], 1 - share)
    return Network.from_layers(weights, biases, network.layers[0].activation)


def far_error(network, truth, box=None):
    inputs = mixed_scales(30_000, truth.n_inputs, np.random.default_rng(7), box)
    spread = truth(np.random.default_rng(8).normal(size=(1000, truth.n_inputs))).std()
    return (np.abs(network(inputs) - truth(inputs)).max(axis=1) / size(inputs)).max() / spread


@pytest.mark.parametrize("activation", ["relu", "leaky_relu(0.1)"])
@pytest.mark.parametrize("seed", range(3))
def test_a_fit_of_all_weights_removes_the_errors_of_tracing(activation, seed):
    truth, rng = random_network((5, 12, 10, 2), activation, rng=seed), np.random.default_rng(seed)
    answers, weights = answers_of(truth, rng), flatten(truth)
    traced = unflatten(truth, weights + 3e-5 * rng.normal(size=len(weights)))
    assert answers.worst(traced) > 5
    assert answers.worst(descended(view_of(truth, rng), traced, answers)) < 1


@pytest.mark.parametrize("seed", range(3))
def test_a_fit_moves_neurons_that_are_much_alike_in_concert(seed):
    rng, (weights, biases) = np.random.default_rng(seed), arrays(random_network((3, 16, 12, 1)))
    weights[1] = weights[1][0] + 0.15 * weights[1]
    truth = Network.from_layers(weights, biases, "relu")
    answers = answers_of(truth, rng)
    traced = unflatten(truth, flatten(truth) + 1e-3 * rng.normal(size=truth.n_parameters))
    fitted = descended(view_of(truth, rng), traced, answers)
    assert answers.robust_loss(fitted) < 1e-3 * answers.robust_loss(traced)


def test_several_faint_neurons_are_added_and_no_spare_one():
    found = 0
    for seed in range(6):
        rng, (weights, biases) = np.random.default_rng(seed), arrays(random_network((4, 10, 9, 2)))
        weights[2][:, :2] *= 2e-3
        truth = Network.from_layers(weights, biases, "relu")
        weights[1], biases[1], weights[2] = weights[1][2:], biases[1][2:], weights[2][:, 2:]
        lacking, answers = Network.from_layers(weights, biases, "relu"), answers_of(truth, rng)
        view = view_of(truth, rng)
        network = grown(view, with_faint_neurons(view, lacking, answers), answers)
        network = pruned(network, answers, lacking.widths)
        found += answers.worst(network) < 2 < answers.worst(lacking) and sum(network.widths) <= 21
    assert found >= 4


def test_the_readers_of_a_neuron_that_is_dropped_take_its_copy():
    rng, (weights, biases) = np.random.default_rng(0), arrays(random_network((4, 6, 5, 2)))
    weights[0][5], biases[0][5] = 2 * weights[0][1], 2 * biases[0][1]
    network = Network.from_layers(weights, biases, "relu")
    answers = answers_of(network, rng)
    fewer = pruned(network, answers, (3, 3))
    assert fewer.widths[0] == 5
    assert answers.worst(fewer) < 0.01


def finds_faint_neuron(depth, seed):
    rng = np.random.default_rng(seed)
    whole = random_network((4, 10, 8, 2), rng=seed)
    weights, biases = arrays(with_bias_for(whole, depth, 0.3, 2 * rng.normal(size=(1000, 4))))
    weights[depth + 1][:, 0] *= 2e-3
    answers = answers_of(Network.from_layers(weights, biases, "relu"), rng)
    weights[depth], biases[depth] = weights[depth][1:], biases[depth][1:]
    weights[depth + 1] = weights[depth + 1][:, 1:]
    lacking = Network.from_layers(weights, biases, "relu")
    mend = Mender(lacking, answers, rng).with_neuron_added([0, 1])
    placed = mend.network.widths == whole.widths
    return placed and answers.worst(mend.network) < min(1, answers.worst(lacking) / 10)


def mends_rare_neuron(depth, seed):
    rng = np.random.default_rng(seed)
    network, points = random_network((5, 10, 8, 8, 2), rng=seed), 2 * rng.normal(size=(3000, 5))
    truth, wrong = (with_bias_for(network, depth, share, points) for share in (0.05, 0.0))
    answers = Answers(points, truth(points), 1e-5 * size(points))
    mend = Mender(wrong, answers, rng).with_suspect_refitted()
    # The layers after it were linearised, so it takes a second fit.
    mend = Mender(mend.network, answers, rng).with_one_refitted([mend.place])
    fallen = answers.robust_loss(mend.network) < answers.robust_loss(wrong) / 10
    return fallen and mend.place == (depth, 0)


# Each is one attempt from random starts, which works about nine times in ten.
@pytest.mark.parametrize("depth", [0, 1])
def test_a_faint_neuron_is_found_in_its_layer(depth):
    assert sum(finds_faint_neuron(depth, seed) for seed in range(10)) >= 6


@pytest.mark.parametrize("depth", [1, 2])
def test_a_rare_neuron_is_switched_on_where_it_was_wrongly_off(depth):
    assert sum(mends_rare_neuron(depth, seed) for seed in range(10)) >= 6


@pytest.mark.parametrize("seed", range(3))
def test_only_a_layer_with_a_neuron_that_is_always_on_keeps_a_skip(seed):
    rng, network = np.random.default_rng(seed), random_network((6, 8, 8, 8, 2), rng=seed)
    first, second, third, output = network.layers
    passed = np.outer(rng.normal(size=8), rng.normal(size=8))
    third = replace(third, weights={**third.weights, 0: passed})
    truth = Network(6, (first, second, third, output))
    layers = [
        replace(layer, weights={**layer.weights, INPUT: 1e-7 * rng.normal(size=(layer.width, 6))})
        for layer in truth.layers[1:]
    ]
    skipping, answers = Network(6, (first, *layers)), answers_of(truth, rng)
    assert needed_reaches(skipping, answers) == [1, 1, 2]
    shorter = with_reaches(skipping, answers, [1, 1, 2, 1])
    assert [list(x.weights) for x in shorter.layers] == [list(x.weights) for x in truth.layers]
    assert answers.worst(shorter) < 1


@pytest.mark.parametrize("seed", range(3))
def test_a_span_gains_a_direction_that_short_steps_do_not_show(seed):
    rng, (weights, biases) = np.random.default_rng(seed), arrays(random_network((40, 6, 5, 2)))
    weights[1][:, 0] *= 3e-4
    truth = Network.from_layers(weights, biases, "relu")
    with Oracle(black_box(truth, np.float32), 40) as oracle:
        search = plain_search(oracle, rng)
        search.noise, search.noise_growth, search.rounding = 2e-7, 2e-7, 2.0**-24
        basis = restrict_to_span(View(search), np.empty((0, 40))).basis
    rows = weights[0] * np.abs(weights[1]).max(axis=0)[:, None]
    assert 6 <= len(basis) <= 8
    assert np.abs(rows - rows @ basis.T @ basis).max() < 1e-6


@pytest.mark.parametrize("seed", range(3))
def test_a_neuron_with_a_small_surface_gets_a_bound_that_covers_its_error(seed):
    # Kinks within 0.01 of one point fix a normal a hundred times worse than their own place.
    rng, none = np.random.default_rng(seed), np.empty(0, dtype=np.intp)
    truth, neurons = random_network((3, 3, 3), rng=seed, bias=0.1), []
    rows = rows_of(truth.layers[0])
    for key, (row, extent) in enumerate(zip(rows, (0.01, 3, 3), strict=True)):
        row = row / np.linalg.norm(row[:3])
        points = extent * rng.normal(size=(12, 3))
        points -= np.outer(points @ row[:3] + row[3], row[:3])
        normal = row[:3] + np.cross(row[:3], rng.normal(size=3)) * 3e-6 / extent
        facet = Facet(points[0], normal, 3e-6, 1e-2, np.zeros((2, 3)))
        evidence = Evidence(facet, points, np.full(12, 3e-6), resolved=True)
        affine = np.append(normal, -normal @ points[0])
        neurons.append(TracedNeuron(key, evidence, affine, none, none, none, 0, 3e-6))
    with Oracle(truth, 3) as oracle:
        search = plain_search(oracle, rng)
        search.noise = 2e-7
        answers = answers_of(truth, rng, 300).loosened(100)
        layering = layered(View(search), PartialNetwork(3, neurons), answers)
    assert layering.doubts[0] > 1e-3 > layering.doubts[1:].max()


def test_two_inputs_whose_surfaces_crowd():
    successes = 0
    for seed in range(5):
        truth = random_network((2, 12, 10, 1), rng=seed)
        result = recover(black_box(truth, np.float32), 2, max_queries=80_000)
        successes += result.success
        assert not result.success or far_error(result.network, truth) < 2e-4
        assert not wrongly_identified(result, truth)
    assert successes >= 3


@pytest.mark.parametrize("box", [None, (-1, 1)])
@pytest.mark.parametrize("seed", range(2))
def test_neurons_that_are_too_faint_to_trace(box, seed):
    weights, biases = arrays(random_network((5, 10, 8, 1), rng=seed))
    weights[2][:, :2] *= 1e-3
    truth = Network.from_layers(weights, biases, "relu")
    result = recover(black_box(truth, np.float32), 5, box=box)
    assert result.success
    assert far_error(result.network, truth, box) < 2e-4
    assert not wrongly_identified(result, truth, box)
