from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import netident as ni
from netident.fitting import polish
from netident.fitting.search import GrowFitPrune
from netident.network.parameters import flatten, unflatten
from tests.support.networks import random_graph, random_network
from tests.support.oracles import relative_error
from tests.support.tables import sample_table, standard_scores

SMALL = random_network((4, 3, 1), "tanh", 1)
KNOWN = {"activation": "tanh", "depth": 1}


@pytest.mark.parametrize(
    ("layout", "activation", "bias"),
    [
        ((8, 8, 1), "tanh", 0.5),
        ((6, 5, 1), "tanh", 2.0),
        ((5, 6, 3), "sigmoid", 0.5),
        ((6, 5, 1), "relu", 0.5),
        ((6, 4, 2), "gelu", 0.5),
        ((5, 4, 3, 2), "tanh", 0.5),
    ],
)
def test_exact_rows_give_the_network(layout, activation, bias):
    truth = random_network(layout, activation, 2, bias=bias)
    result = ni.fit(
        *sample_table(truth, layout[0], 600), activation=activation, depth=len(layout) - 2
    )
    assert result.success
    assert result.network.widths == truth.widths
    assert result.network.hidden[0].activation == truth.hidden[0].activation
    assert relative_error(result.network, truth) < 1e-9
    assert (result.undetermined, result.queries, len(result.held_out)) == ((), 600, 60)


def test_the_activation_and_the_depth_are_worked_out():
    truth = random_network((4, 3, 1), "relu", 1)
    assert str(ni.fit(*sample_table(truth, 4, 300, 1e-3), effort=0.3).network) == "4-3-1 (relu)"
    assert str(ni.fit(*sample_table(lambda x: x @ [1, 2, 3], 3, 50)).network) == "3-1 (affine)"


def test_relu_is_searched_again_when_an_imitation_leads(monkeypatch):
    run, starved = GrowFitPrune.run, []

    def first_relu_search_stalls(search, activation, depth, start):
        if activation.name == "relu" and not starved:
            starved.append(depth)
            search.descent.work = 0
        return run(search, activation, depth, start)

    monkeypatch.setattr(GrowFitPrune, "run", first_relu_search_stalls)
    truth = random_network((4, 3, 1), "relu", 1)
    result = ni.fit(*sample_table(truth, 4, 600, 1e-3), effort=0.3)
    assert starved
    assert (result.success, str(result.network)) == (True, "4-3-1 (relu)")


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_intervals_cover_the_truth_under_uneven_noise(activation):
    truth, scores = random_network((4, 3, 2), activation, 1), []
    for seed in range(6):
        inputs, targets = sample_table(truth, 4, 600, rng=seed)
        noise = np.random.default_rng(seed).normal(size=targets.shape) * np.exp(inputs[:, :1] / 4)
        result = ni.fit(inputs, targets + noise * [1e-3, 1e-4], activation=activation, depth=1)
        assert result.success
        scores.extend(standard_scores(result, truth))
    assert 0.88 <= np.mean(np.abs(scores) < 1.96) <= 0.995
    assert 0.8 < np.std(scores) < 1.25


def test_symmetries_are_fixed_so_that_seeds_agree():
    first, second = (ni.fit(*sample_table(SMALL, 4, 200), **KNOWN, rng=rng) for rng in (1, 2))
    np.testing.assert_allclose(flatten(first.network), flatten(second.network), atol=1e-9)


def test_unscaled_and_correlated_inputs():
    inputs, targets = sample_table(SMALL, 4, 300)
    mixed = inputs @ (np.eye(4) + 5) * [1e6, 1, 1e-6, 10] + [3e6, 20, 0, -4]
    result = ni.fit(mixed, 1e5 * targets + 7e5, **KNOWN)
    assert result.success
    assert result.network.widths == (3,)
    np.testing.assert_allclose(result.network(mixed), 1e5 * targets + 7e5, rtol=1e-11)


def test_weights_on_redundant_inputs_are_left_open():
    inputs, targets = sample_table(SMALL, 4, 300, 1e-3)
    result = ni.fit(np.c_[inputs, inputs[:, 0] + inputs[:, 1], np.ones(300)], targets, **KNOWN)
    assert result.success
    assert np.isinf(result.weight_errors[0][0]).tolist() == [True, True, False, False, True, True]
    assert "4 input(s)" in result.message


def test_a_nearly_linear_neuron_is_named():
    weights = [[[1.5, 0, 0], [0, 1.5, 0], [0, 0, 0.01]], [[1, 1, 50]]]
    truth = ni.Network.from_layers(weights, None, "tanh")
    result = ni.fit(*sample_table(truth, 3, 400, 3e-3), **KNOWN, effort=0.3)
    slight = np.abs(result.network.hidden[0].weights[-1]).max(axis=1).argmin()
    assert result.success
    assert result.undetermined == (f"fc1[{slight}]",)


def test_the_result_is_the_same_for_any_number_of_workers():
    table = sample_table(SMALL, 4, 150, 1e-3)
    alone = ni.fit(*table, effort=0.1)
    with ThreadPoolExecutor(3) as executor:
        spread = ni.fit(*table, effort=0.1, executor=executor)
    assert np.array_equal(flatten(alone.network), flatten(spread.network))


@pytest.mark.parametrize("layout", [(4, 3, 2), (3, 3, 2, 2)])
def test_the_same_loop_runs_in_torch(layout):
    pytest.importorskip("torch")
    truth = random_network(layout, "tanh", 1)
    table = sample_table(truth, layout[0], 300)
    result = ni.fit(*table, activation="tanh", depth=len(layout) - 2, device="cpu")
    assert result.success
    assert relative_error(result.network, truth) < 1e-9
    with pytest.raises(ni.InputError, match="device 'abacus'"):
        ni.fit(*table, device="abacus")


@pytest.mark.parametrize(
    ("inputs", "targets", "options", "message"),
    [
        (np.ones((5, 2)), np.ones(4), {}, "5 rows but y has 4"),
        ([[1, 2], [3, np.nan]], [1, 2], {}, "first at index 1"),
        (np.ma.masked_equal([[1, 2], [3, 4]], 1), [1, 2], {}, "first at index 0"),
        ([["a"]], [1], {}, "real numbers"),
        ([[1], [2]], [1, 2], {"rng": -1}, "seed"),
        ([[0], [1e-170]], [1, 2], {}, "Rescale"),
        ([[1j]], [1], {}, "complex"),
        (np.ones((0, 2)), [], {}, "shape"),
        (np.ones((2, 3000)), [1, 2], {}, "limit"),
        ([[1]], [1], {"depth": -1}, "depth"),
        ([[1]], [1], {"noise": [1, 2]}, "noise"),
        ([[1]], [1], {"effort": 0}, "effort"),
        ([[1]], [1], {"activation": "identity"}, "depth 0"),
    ],
)
def test_bad_input(inputs, targets, options, message):
    with pytest.raises(ni.InputError, match=message):
        ni.fit(inputs, targets, **options)


@pytest.mark.parametrize("activation", ["sigmoid", ["clipped_identity", "silu"]])
def test_polish_restores_disturbed_weights(activation):
    truth = random_network((4, 5, 3, 2), activation)
    jolt = 1e-3 * np.random.default_rng(0).normal(size=truth.n_parameters)
    polished = polish(unflatten(truth, flatten(truth) + jolt), *sample_table(truth, 4, 300))
    assert relative_error(polished, truth) < 1e-10
    with pytest.raises(ni.InputError, match="plain chain"):
        polish(random_graph((4, 3, 2), skip_chance=1), *sample_table(truth, 4, 30))
