from itertools import cycle, islice

import numpy as np
import pytest

from netident.network import INPUT, Layer, Network
from netident.recovery.aiming_form import AimingForm
from netident.recovery.evaluated_points import EvaluatedPoints
from netident.recovery.extremes import Ratios, evolve
from netident.recovery.rivals import Rivals, _earliest_sources
from tests.support.deep import mixed_scales
from tests.support.networks import random_network


def as_network(form):
    hinges, rows = form.hinges, np.vstack([form.hinges.weights, form.outputs])
    layers = []
    for depth, level in enumerate([*hinges.levels, slice(hinges.count, None)]):
        read = {k: rows[level, hinges.first :][:, x] for k, x in enumerate(hinges.levels[:depth])}
        read[INPUT] = rows[level, : hinges.dimension]
        kind = "relu" if depth < len(hinges.levels) else "identity"
        layers.append(Layer(f"fc{depth}", read, rows[level, hinges.dimension], kind))
    return Network(hinges.dimension, tuple(layers))


def turned_at_random(form, rng):
    for level in form.hinges.levels:
        form = form.turned(level.start + np.flatnonzero(rng.random(level.stop - level.start) < 0.4))
    return form


@pytest.mark.parametrize("seed", range(5))
def test_turned_neurons_keep_the_function_and_are_turned_back(seed):
    rng, truth = np.random.default_rng(seed), random_network((10, 8, 8, 8, 8), rng=seed)
    turned, inputs = turned_at_random(AimingForm.of(truth), rng), mixed_scales(200, 10, rng)
    assert as_network(turned)(inputs) == pytest.approx(truth(inputs), abs=1e-9)
    restored = turned.with_fewest_skips().hinges.weights
    assert restored == pytest.approx(AimingForm.of(truth).hinges.weights, abs=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_a_neuron_is_felt_where_raising_it_moves_the_output(seed):
    rng, truth = np.random.default_rng(seed), random_network((4, 4, 3, 3, 1), rng=seed)
    plain, inputs = AimingForm.of(truth), mixed_scales(500, 4, rng)
    on = [values > 0 for values in truth.trace(inputs)[0]]
    # With random weights, a path of neurons that are on never cancels another.
    expected = on[1].any(axis=1) & on[2].any(axis=1)
    form = turned_at_random(plain, rng)
    assert (form.felt(form.hinges.evaluate(inputs)[0])[:, 0] == expected).all()


@pytest.mark.parametrize("seed", range(3))
def test_a_wild_weight_does_not_hide_the_sliver_on_which_it_is_wrong(seed):
    truth = random_network((10, 8, 8, 8, 8, 1), rng=310_017)
    form = AimingForm.of(truth)
    # Neuron 10 is kept off wherever neuron 5 is off. The true one is on there, and felt, at 3
    # inputs in a million.
    rows = form.hinges.weights
    rows[10] += 500 * (rows[5] - np.eye(len(rows.T))[form.hinges.first + 5])
    rng = np.random.default_rng(seed)
    candidate = as_network(turned_at_random(form.turned(np.array([10])), rng))
    usual = rng.normal(size=(400, 10))
    assert candidate(usual) == pytest.approx(truth(usual), abs=1e-8)

    rivals = Rivals(candidate, rng, bounded=False)
    rivals.confirm(usual)
    assert any(
        (np.abs(candidate(x) - truth(x))[:, 0] > 1e-7 * (1 + np.linalg.norm(x, axis=1))).any()
        for x in rivals.batches()
    )


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_evolution_follows_a_sharp_ridge(seed, bounded):
    def height(points):
        return -30 * np.abs(points[:, 0] - points[:, 1]) - np.abs(points.sum(axis=1) - 1)

    rng = np.random.default_rng(seed)
    found = evolve(height, rng.uniform(-1, 1, (4, 32, 2)), rng, bounded=bounded)
    assert found[height(found).argmax()] == pytest.approx([0.5, 0.5], abs=1e-2)


@pytest.mark.parametrize("seed", range(3))
def test_the_best_points_are_those_of_a_plain_search(seed):
    rng = np.random.default_rng(seed)
    features, shows = rng.random((12, 900)), rng.random((1, 900)) < 0.3
    read, anywhere = rng.random(12) < 0.5, rng.random(200) < 0.5
    ratios = Ratios(rng.normal(size=(200, 12)) * read, (1 + rng.random((200, 12))) * read)
    table = ratios.gains @ features / (ratios.costs @ features)
    table[np.ix_(~anywhere, ~shows[0])] = -np.inf
    at = EvaluatedPoints(np.arange(900.0)[:, None], features.astype(np.float32), *[shows] * 3)
    heights, places = at.best(ratios, 0, anywhere)
    assert heights == pytest.approx(table.max(axis=1), abs=1e-5)
    assert table[np.arange(200), places[:, 0].astype(int)] == pytest.approx(heights, abs=1e-5)


@pytest.mark.parametrize(
    ("skips", "expected"),
    [
        ({}, [0, 1, 2, 3]),
        ({2: 0}, [0, 0, 2, 3]),
        ({3: 1, 4: 2}, [0, 1, 1, 1]),
        ({4: INPUT}, [0] * 4),
    ],
)
def test_rivals_read_through_every_layer_that_a_skip_passes_over(skips, expected):
    layers = [
        Layer(f"fc{k}", dict.fromkeys([k - 1, skips.get(k, k - 1)], np.eye(2)), np.ones(2), kind)
        for k, kind in enumerate(["relu"] * 4 + ["identity"])
    ]
    assert _earliest_sources(Network(2, tuple(layers))) == expected


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("chain", [True, False])
def test_drawing_open_weights_in_changes_nothing_at_the_confirmed_points(seed, chain):
    network, rng = random_network((3, 40, 40, 2), rng=seed), np.random.default_rng(seed)
    form, confirmed = AimingForm.of(network), rng.uniform(-1, 1, (500, 3))
    drawn = form.with_open_weights_drawn_in(confirmed, chain=chain)
    assert not np.allclose(drawn.hinges.weights, form.hinges.weights)
    assert as_network(drawn)(confirmed) == pytest.approx(network(confirmed), abs=1e-9)


def test_rounds_end_although_the_unseen_states_come_and_go(monkeypatch):
    rivals = Rivals(random_network((3, 4, 4, 1)), np.random.default_rng(0), bounded=True)
    rivals.confirm(np.zeros((1, 3)))
    unseen = cycle([2, 1])

    def states(*_):
        return np.outer(np.arange(8) >= next(unseen), np.ones(3)), np.ones((8, 3))

    monkeypatch.setattr(rivals, "_states", states)
    monkeypatch.setattr(rivals, "_expose", lambda *_: np.empty((0, 3)))
    assert len(list(islice(rivals._rounds_of_weights(0, 0), 100))) < 20
