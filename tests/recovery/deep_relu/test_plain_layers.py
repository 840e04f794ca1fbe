"""Neurons that are always on, and the open weights that plain layers settle."""

from dataclasses import replace

import numpy as np
import pytest

from netident.activations import get_activation
from netident.network import Network
from netident.oracle import Oracle
from netident.recovery import recover
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.assembly import with_skips
from netident.recovery.deep_relu.least_rank import fewest_outputs
from netident.recovery.deep_relu.loose_weights import OpenOutgoing, with_outgoing_fitted
from netident.recovery.deep_relu.mending import Mender
from netident.recovery.deep_relu.plain_layers import PlainLayers
from netident.recovery.deep_relu.rows import Row, move_to_signs, robust_row
from netident.recovery.deep_relu.view import View
from tests.support.deep import mixed_scales, plain_search, wrongly_identified
from tests.support.oracles import black_box
from tests.support.plain_layers import BOX, network_with_always_on, traced_neurons, view_of

RELU = get_activation("relu")


@pytest.mark.parametrize("seed", range(4))
def test_a_row_is_found_although_some_of_its_points_are_wrong(seed):
    rng = np.random.default_rng(seed)
    features, weights = rng.normal(size=(200, 10)), rng.normal(size=10)
    features[:, -1] = 0.0
    targets = features @ weights + rng.normal(size=200) * (np.arange(200) < 10)
    row = robust_row(features, targets, np.full(200, 1e-11))
    assert row.mean[:-1] == pytest.approx(weights[:-1], abs=1e-9)
    assert np.abs(row.loose(1e-6)) == pytest.approx(np.eye(10)[:, -1:], abs=1e-9)


def test_one_sign_that_cannot_be_met_does_not_stop_the_move_to_the_others():
    heights, rates = np.append(np.full(20, -1.0), 0.5), np.append(np.ones(20), -1.0)[:, None]
    (move,) = move_to_signs(heights, rates, 1e-9)
    assert 1 < move < 1.2


@pytest.mark.parametrize("always_on", [0, 1, 3])
def test_signs_and_neurons_that_are_always_on_follow_from_readers_with_open_weights(always_on):
    found = 0
    for seed in range(6):
        rng = np.random.default_rng(seed)
        rows, is_on = rng.normal(size=(8 + always_on, 12)), rng.random(8) < 0.7
        shares = np.append(is_on, np.ones(always_on))
        readers = []
        for mixture in rng.normal(size=(12, len(rows))):
            root = np.diag(np.where(np.arange(21) == rng.integers(20), 100.0, 1e-11))
            true = np.concatenate([mixture[:8], mixture * shares @ rows, [0.0]])
            readers.append(Row(true * (root.diagonal() < 1), root, 1.0))
        view = View(plain_search(Oracle(np.sum, 1), rng))
        outputs = fewest_outputs(view, readers, [x[:, None] for x in rows[:8]])
        left = rows[8:] - rows[8:] @ outputs.always_on.T @ outputs.always_on
        right = np.allclose(np.ravel(outputs.amounts), is_on, atol=1e-6) and np.allclose(left, 0)
        found += right and len(outputs.always_on) == always_on
    # The descent may end in a local minimum, with an output too many.
    assert found >= 5


@pytest.mark.parametrize("seed", range(3))
def test_weights_that_kinks_leave_open_follow_from_plain_layers(seed):
    """The last neurons have 37 weights with skips, and only 34 kinks."""
    rng = np.random.default_rng(seed)
    truth = network_with_always_on((6, 8, 8, 8, 8, 8, 8), rng)
    view, exact = view_of(truth, rng), traced_neurons(truth, rng, 34)
    weights, inputs = exact.hinges.weights, mixed_scales(3000, 6, rng, BOX)
    spoilt = exact.with_weights(weights * (1 + 1e-8 * rng.normal(size=weights.shape)))
    layers = PlainLayers(view, spoilt, Answers.ask(view, view.sample(500)))
    network = layers.as_network(RELU)
    assert network.widths == truth.widths
    assert network(inputs) == pytest.approx(truth(inputs), abs=1e-7)
    assert (
        np.corrcoef(*(x.values(inputs)[:, -1] for x in (layers.as_traced(), exact))).min() > 0.9999
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_column_of_open_weights_is_fitted_to_the_values(seed):
    rng = np.random.default_rng(seed)
    truth = network_with_always_on((4, 6, 6, 6, 3), rng)
    view, exact = view_of(truth, rng), traced_neurons(truth, rng, 1)
    answers, weights = Answers.ask(view, view.sample(600)), exact.hinges.weights
    hinge = np.eye(len(weights.T))[exact.hinges.first]
    readers = rng.normal(size=(exact.count, 2)) * (exact.level_of > 0)[:, None]
    wrong = exact.with_weights(weights + np.outer(readers @ [0.02, -0.01], hinge))
    rough = with_skips(wrong, answers, RELU, np.ones(exact.count))
    fitted = with_outgoing_fitted(wrong, answers, rough, [OpenOutgoing(hinge, readers)], rng)
    assert fitted.hinges.weights == pytest.approx(weights, abs=1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_a_neuron_that_was_taken_to_be_always_on_comes_to_switch(seed):
    rng = np.random.default_rng(seed)
    taken = network_with_always_on((5, 8, 8, 8, 2), rng)
    points, layers = mixed_scales(3000, 5, rng, BOX), list(taken.layers)
    # The truth's neuron is off at the lowest 2% of the points, and its readers make up for that.
    shift = np.eye(8)[-1] * np.quantile(taken.trace(points)[0][1][:, -1], 0.02)
    layers[1] = replace(layers[1], bias=layers[1].bias - shift)
    layers[2] = replace(layers[2], bias=layers[2].bias + layers[2].weights[1] @ shift)
    truth = Network(5, tuple(layers))
    answers = Answers(points, truth(points), np.full(len(points), 1e-5))
    mend = Mender(taken, answers, rng).with_neuron_switched()
    assert mend.network.widths == (8, 9, 8)
    assert answers.robust_loss(mend.network) < answers.robust_loss(taken) / 5


@pytest.mark.parametrize(("precision", "error"), [(np.float64, 1e-7), (np.float32, 1e-3)])
def test_a_deep_network_with_neurons_that_are_always_on_in_its_box(precision, error):
    rng = np.random.default_rng(0)
    truth, inputs = network_with_always_on((5, 6, 6, 6, 3), rng), mixed_scales(50_000, 5, rng, BOX)
    result = recover(black_box(truth, precision), 5, box=BOX)
    assert result.success
    assert result.network(inputs) == pytest.approx(truth(inputs), abs=error * truth(inputs).std())
    assert not wrongly_identified(result, truth, BOX)
