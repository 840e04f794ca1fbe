from dataclasses import replace

import numpy as np
import pytest

from netident.activations import get_activation
from netident.network import INPUT, Layer, Network
from netident.network.outcome import Status
from netident.oracle import Oracle
from netident.recovery import recover
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.assembly import with_skips
from netident.recovery.deep_relu.evidence import Evidence
from netident.recovery.deep_relu.fewer_skips import as_chain
from netident.recovery.deep_relu.levels import with_one_raised
from netident.recovery.deep_relu.loose_weights import (
    with_loose_weights_fitted,
    with_open_bends_reset,
)
from netident.recovery.deep_relu.measuring import Facet
from netident.recovery.deep_relu.partial_network import PartialNetwork, TracedNeuron
from netident.recovery.deep_relu.tilts import Tilt
from netident.recovery.deep_relu.view import MOST_REMEMBERED, History, View
from tests.support.deep import mixed_scales, plain_search, wrongly_identified
from tests.support.networks import random_network
from tests.support.oracles import black_box


@pytest.mark.parametrize("activation", ["relu", "leaky_relu(0.2)"])
@pytest.mark.parametrize("seed", range(3))
def test_skips_that_stand_for_turned_neurons_are_removed(activation, seed):
    truth = random_network((5, 4, 3, 2), activation, rng=seed)
    first, second, output = truth.layers
    rng, gain = np.random.default_rng(seed), 1 + first.activation.tails[0].slope
    # Turn some neurons of both layers around by hand, using g(z) = g(-z) + gain * z.
    one, two = (rng.random(width) < 0.6 for width in truth.widths)
    W0, W1, W2 = first.weights[INPUT], second.weights[0], output.weights[1]
    skip, bias = gain * (W1 * one) @ W0, second.bias + gain * (W1 * one) @ first.bias
    s0, s1, through = 1 - 2.0 * one, 1 - 2.0 * two, gain * W2 * two
    layers = (
        Layer("a", {INPUT: s0[:, None] * W0}, s0 * first.bias, first.activation),
        Layer("b", {INPUT: s1[:, None] * skip, 0: s1[:, None] * W1}, s1 * bias, first.activation),
        Layer("c", {INPUT: through @ skip, 0: through @ W1, 1: W2}, output.bias + through @ bias),
    )
    turned, inputs = Network(5, layers), rng.normal(size=(200, 5))
    assert turned(inputs) == pytest.approx(truth(inputs))

    chain = as_chain(turned)
    assert chain.is_chain
    assert chain(inputs) == pytest.approx(truth(inputs))


def test_the_history_keeps_a_bounded_even_sample():
    history, total = History(), 5 * MOST_REMEMBERED
    for batch in np.array_split(np.arange(float(total)), 997):
        history.add(batch[:, None], 2 * batch[:, None], 3 * batch)
    points, values, noise = history.rows()
    assert MOST_REMEMBERED / 3 < len(points) <= MOST_REMEMBERED
    assert (values == 2 * points).all()
    assert (noise == 3 * points[:, 0]).all()
    assert np.histogram(points, 10, (0, total))[0] == pytest.approx(len(points) / 10, rel=0.01)


def test_a_budget_that_ends_in_the_final_check_leaves_the_layers():
    truth = random_network((10, 10, 10, 1), rng=4)
    whole = recover(truth, 10)
    result = recover(truth, 10, max_queries=whole.queries - 20)
    assert result.status is Status.BUDGET_SPENT
    assert result.identified[0].tolist() == [True] * 10
    assert not wrongly_identified(result, truth)


@pytest.mark.parametrize("seed", range(2))
def test_a_box_with_many_more_inputs_than_neurons(seed):
    truth = random_network((40, 6, 5, 2), rng=seed)
    result = recover(truth, 40, box=(-1, 1), depth=2)
    inputs = mixed_scales(20_000, 40, np.random.default_rng(0), (-1, 1))
    assert result.success
    assert result.network(inputs) == pytest.approx(truth(inputs), abs=1e-7)
    assert not wrongly_identified(result, truth, (-1, 1))


@pytest.mark.parametrize("seed", range(3))
def test_a_weight_on_a_neuron_that_a_surface_never_meets_is_not_taken_for_zero(seed):
    # The first layer's third neuron is on for x > 3 only, and the second layer reads it. Their
    # surfaces keep to x < 3, so only the output can tell how much.
    rng = np.random.default_rng(seed)
    weights = [
        np.array([[1.0, 0.3, 0], [0.2, 1, 0.4], [1, 0.3, 0], [0, -0.5, 1]]),
        np.array([[3.0, 0.2, 1, 0.3], [2, 0.5, 2, 0.1]]) * rng.uniform(0.8, 1.2, (2, 4)),
        rng.uniform(0.5, 1, (2, 2)) * [[1, -1], [1, 1]],
    ]
    biases = [np.array([0, 0.1, -3, -0.2]), np.array([-1.0, -1.5]), np.zeros(2)]
    truth = Network.from_layers(weights, biases, "relu")
    result = recover(truth, 3, max_queries=30_000)
    assert result.success
    assert not wrongly_identified(result, truth)


@pytest.mark.parametrize("seed", range(3))
def test_a_tilted_span_is_corrected_from_float32_answers(seed):
    truth, rng = random_network((40, 6, 5, 2), rng=seed), np.random.default_rng(seed + 10)
    first = truth.layers[0]
    rows = first.weights[INPUT]
    basis = np.linalg.qr((rows + 1e-4 * rng.normal(size=rows.shape)).T)[0].T
    within = Network(6, (replace(first, weights={INPUT: rows @ basis.T}), *truth.layers[1:]))
    with Oracle(black_box(truth, np.float32), 40) as oracle:
        tilt = Tilt(plain_search(oracle, rng), basis)
        tilt.measure_with(within, np.empty((0, 6)))
    before, after = (np.abs(rows @ basis.T @ x - rows).max() for x in (basis, tilt.rows))
    assert after < before / 10


def evidence(points, normal):
    facet = Facet(points[0], np.array(normal), 1e-13, 1e-12, np.zeros((2, 2)))
    return Evidence(facet, points, np.full(len(points), 1e-13))


@pytest.mark.parametrize("seed", range(3))
def test_a_neuron_that_was_placed_too_low_comes_to_read_its_layer(seed):
    # The last neuron switches at x = 1, and reads one that is on for |x| > 2.
    rng, none, first = np.random.default_rng(seed), np.empty(0, dtype=np.intp), np.array([0])

    def truth(points):
        outer = np.maximum(np.abs(points[:, :1]) - 2, 0)
        return 0.3 * outer + np.maximum(points[:, :1] - 1 + outer / 2, 0)

    def kinks(*places):
        return evidence(np.column_stack([np.resize(places, 20), rng.normal(size=20)]), [1.0, 0])

    neurons = [
        TracedNeuron(0, kinks(0.0), np.array([1.0, 0, 0]), none, none, none, 0, 1e-13),
        TracedNeuron(
            1, kinks(2.0, -2), np.array([-1.0, 0, -2]), first, first + 2.0, none, 1, 1e-13
        ),
        TracedNeuron(2, kinks(1.0), np.array([1.0, 0, -1]), none, none, first, 1, 1e-13),
    ]
    partial, points = PartialNetwork(2, neurons), 3 * rng.normal(size=(300, 2))
    with Oracle(truth, 2) as oracle:
        answers = Answers.ask(View(plain_search(oracle, rng)), points)

    def assembled(neurons):
        return with_skips(neurons, answers, get_activation("relu"), np.ones(3))

    rough = assembled(partial)
    fits = [
        with_loose_weights_fitted(x, answers, rough, rng) for x in with_one_raised(partial, rng)
    ]
    assert answers.worst(rough) > 1e6
    assert min(answers.worst(assembled(x)) for x in fits if x) < 1


@pytest.mark.parametrize("seed", range(3))
def test_a_neuron_that_only_grazes_the_box_is_traced(seed):
    first, second, last = random_network((3, 5, 4, 1), rng=seed).layers
    rows = np.vstack([first.weights[INPUT], np.ones(3)])
    weights = [rows, np.column_stack([second.weights[0], np.ones(4)]), last.weights[1]]
    # It cuts 3e-5 off one corner, where the second layer is on.
    truth = Network.from_layers(weights, [[*first.bias, 3e-5 - 3], second.bias + 1, None], "relu")
    result = recover(truth, 3, box=(-1, 1), depth=2)
    points = 1 - 2e-5 * np.random.default_rng(0).random((100, 3))
    assert result.success
    assert result.network(points) == pytest.approx(truth(points), abs=1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_an_open_bend_that_was_pushed_the_wrong_way_is_reset(seed):
    # The last neuron switches at x = 2, and was traced for y < 0 only.
    rng, none = np.random.default_rng(seed), np.empty(0, dtype=np.intp)
    truth = Network.from_layers([np.eye(2), [[1.0, 0]], [[1.0]]], [None, [-2.0], None], "relu")

    planes = [
        TracedNeuron(
            k, evidence(row[None, ::-1], row), np.append(row, 0), none, none, none, 0, 1e-13
        )
        for k, row in enumerate(np.eye(2))
    ]
    kinks = evidence(np.column_stack([np.full(20, 2.0), -rng.uniform(1, 5, 20)]), [1.0, 0])
    reads, bends = np.arange(2), np.array([1.0, 7])
    wrong = TracedNeuron(2, kinks, np.array([0, 0, -2.0]), reads, bends, reads, 1, 1e-13)
    partial, points = PartialNetwork(2, [*planes, wrong]), 3 * rng.normal(size=(300, 2))
    with Oracle(truth, 2) as oracle:
        view = View(plain_search(oracle, rng))
        answers = Answers.ask(view, points)

    def assembled(neurons):
        return with_skips(neurons, answers, truth.layers[0].activation, np.ones(3))

    assert answers.worst(assembled(partial)) > 1e6
    reset = with_open_bends_reset(view, partial, answers, assembled(partial))
    assert assembled(reset)(points) == pytest.approx(truth(points), abs=1e-9)
