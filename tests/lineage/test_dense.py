from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
import pytest
from scipy.fft import dct
from scipy.linalg import hadamard

import netident as ni
from netident.lineage import trace_lineage
from tests.support.disguises import flip, rescale, shuffle, split, store
from tests.support.networks import random_network
from tests.support.runs import CONVERGENT, Recipe

pytest.importorskip("sklearn")
DIGITS = Recipe("digits", (64, 48), steps=600)


@cache
def trained(seed=0):
    return DIGITS.train(seed)


def parts(network):
    weights = [np.array(*layer.weights.values()) for layer in network.layers]
    return weights, [np.array(layer.bias) for layer in network.layers]


def noisy(network, level, layers=range(9), seed=0):
    rng, (weights, biases) = np.random.default_rng(seed), parts(network)
    for index in (k for k in layers if k < len(weights)):
        weights[index] += level * weights[index].std() * rng.normal(size=weights[index].shape)
    return ni.Network.from_layers(weights, biases, network.layers[0].activation)


def narrowed(network):
    (w0, w1, w2), (b0, b1, b2) = parts(network)
    return ni.Network.from_layers([w0[::2], w1[:, ::2], w2], [b0[::2], b1, b2], "relu")


def sparse(network):
    weights, biases = parts(network)
    weights = [w * (np.abs(w) > np.median(np.abs(w))) for w in weights]
    return ni.Network.from_layers(weights, biases, "relu")


def widened(network):
    (w0, w1, w2), (b0, b1, b2) = parts(network)
    weights = [np.tile(w0, (2, 1)), np.tile(w1, (2, 2)) / 2, np.tile(w2, 2) / 2]
    return noisy(
        ni.Network.from_layers(weights, [np.tile(b0, 2), np.tile(b1, 2), b2], "relu"), 0.03
    )


CHANGES = {
    "float16": lambda a: store(a, np.float16),
    "noise": lambda a: noisy(a, 0.3),
    "half the neurons": narrowed,
    "half the weights": sparse,
    "split neurons": split,
    "doubled widths": widened,
    "flipped": lambda a: flip(a, linear=True),
    "fine-tuned": lambda a: DIGITS.train(5, start=a, rows=slice(500), rate=2e-3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_disguised_descendant_is_related_either_way(change):
    a = trained()
    b = rescale(shuffle(CHANGES[change](a)))
    for pair in ((a, b), (b, a)):
        lineage = trace_lineage(*pair)
        assert lineage.relation == "related"
        assert lineage.evidence >= 1
        assert lineage.layers[0].source == pair[0].layers[0].name


def test_runs_from_one_seed_on_other_rows_are_related_by_their_start():
    a, b = (DIGITS.train(0, rows=rows, rate=1e-3) for rows in (slice(900), slice(900, None)))
    lineage = trace_lineage(a, b)
    assert lineage.relation == "related"
    assert "a random seed" in str(lineage)


def test_scales_beyond_float32_hide_nothing():
    lineage = trace_lineage(trained(), rescale(shuffle(trained()), low=1e-50, high=1e50))
    assert [layer.share for layer in lineage.layers] == [1, 1, 1]
    assert lineage.most_changed == ()


@pytest.mark.parametrize("changed", range(3))
def test_the_changed_layer_is_named_and_not_those_that_inherit_from_it(changed):
    lineage = trace_lineage(trained(), shuffle(noisy(trained(), 0.2, [changed])))
    assert lineage.most_changed == (trained().layers[changed].name,)


def test_layers_are_traced_across_depths_and_heads():
    a, new = trained(), parts(random_network((48, 40, 3), rng=1))
    weights, biases = parts(a)
    b = ni.Network.from_layers([*weights[:2], *new[0]], [*biases[:2], *new[1]], "relu")
    sources = [layer.source for layer in trace_lineage(a, shuffle(b)).layers]
    assert sources == [a.layers[0].name, a.layers[1].name, None, None]


@pytest.mark.parametrize(
    "recipe",
    [
        DIGITS,
        replace(CONVERGENT[0], steps=5000),
        Recipe("digits", (64, 32), "tanh", 1e-2, 600),
        Recipe("iris", (32, 16), steps=600),
        Recipe("wave", (32, 32), "tanh"),
        Recipe("teacher", (24,), decay=1e-3),
    ],
    ids=str,
)
def test_independent_runs_on_one_table_show_no_evidence(recipe):
    for pair in combinations([recipe.train(seed) for seed in (11, 12, 13)], 2):
        lineage = trace_lineage(*pair)
        assert lineage.relation == "no evidence"
        assert lineage.most_changed == ()
        assert all(layer.source is None for layer in lineage.layers)
        assert "does not show that they are unrelated" in str(lineage)


@pytest.mark.parametrize("inputs", [1, 2, 3])
@pytest.mark.parametrize(
    "widths", [(7,) * 40, (24,) * 12, (600, 30), (3000, 400), (300, 300)], ids=str
)
def test_units_that_crowd_a_few_inputs_match_only_by_chance(inputs, widths):
    a = random_network((inputs, *widths, 1), "tanh", rng=inputs)
    b = random_network((inputs, *widths[::-1], 1), "tanh", rng=9)
    assert trace_lineage(a, b).evidence < 0.6


def with_fixed(first, seed, sizes=(40, 3)):
    """These matrices, followed by layers of its own."""
    own = parts(random_network((len(first[-1]), *sizes), rng=seed))[0]
    return ni.Network.from_layers([*first, *own], [None] * (len(first) + len(own)), "relu")


STANDARD = {
    "cosine transform": [dct(np.eye(64), norm="ortho").T],
    "two Hadamard transforms": [hadamard(64)] * 2,
    "differences": [np.diff(np.eye(41), axis=0)],
    "band filters": [np.maximum(0, 2 - np.abs(np.arange(49) - np.linspace(1, 47, 32)[:, None]))],
}


@pytest.mark.parametrize("sizes", [(40, 3), (3,)], ids=str)
@pytest.mark.parametrize("name", STANDARD)
def test_a_standard_transform_is_no_evidence_and_hides_no_copy(name, sizes):
    a, b = (with_fixed(STANDARD[name], seed, sizes) for seed in (1, 2))
    assert trace_lineage(a, b).evidence == 0
    assert trace_lineage(a, shuffle(a)).relation == "related"


@pytest.mark.parametrize("change", [np.sign, lambda w: w * (np.abs(w) > 1)])
def test_binary_and_pruned_weights_are_no_standard_transform(change):
    shared = [change(np.random.default_rng(0).normal(size=(48, 64)))]
    assert trace_lineage(with_fixed(shared, 1), with_fixed(shared, 2)).relation == "related"


@pytest.mark.parametrize("spread", [0.02, 0.2, 0.6])
def test_two_starts_at_the_identity_show_no_evidence(spread):
    def started(seed):
        own = spread / 8 * np.random.default_rng(seed).normal(size=(2, 64, 64))
        return with_fixed([*(np.eye(64) + own)], seed, (3,))

    assert trace_lineage(started(1), started(2)).evidence == 0


@pytest.mark.parametrize("gain", [0.5, 2, 8])
@pytest.mark.parametrize("outputs", [1, 3])
def test_units_that_add_the_same_learned_signal_to_an_input_each_show_no_evidence(gain, outputs):
    def trained_from_the_identity(seed):
        task, own = np.random.default_rng(0), np.random.default_rng(seed)
        pulls = task.normal(size=(64, outputs)) + 0.3 * own.normal(size=(64, outputs))
        learned = gain * pulls @ task.normal(size=(outputs, 64)) + 0.1 * own.normal(size=(64, 64))
        return with_fixed([np.eye(64) + learned / 8], seed, (3,))

    a, b = trained_from_the_identity(1), trained_from_the_identity(2)
    assert trace_lineage(a, shuffle(b)).evidence == 0
    assert trace_lineage(a, shuffle(a)).relation == "related"


@pytest.mark.parametrize("inputs", [1, 2])
def test_a_noisy_copy_with_few_inputs_is_found_by_its_weights(inputs):
    a = random_network((inputs, 64, 64, 1), "tanh")
    lineage = trace_lineage(a, flip(shuffle(noisy(a, 0.3))))
    assert lineage.relation == "related"
    assert lineage.layers[1].source == a.layers[1].name


@pytest.mark.parametrize("middle", [hadamard(32) / 6, np.eye(32)], ids=["Hadamard", "identity"])
def test_a_standard_matrix_between_unrelated_layers_is_no_evidence(middle):
    def network(seed):
        first = np.random.default_rng(seed).normal(size=(32, 2))
        return with_fixed([first, middle, middle], seed, (1,))

    assert trace_lineage(network(1), network(2)).evidence == 0


def test_a_head_that_is_trained_anew_has_no_source():
    a, b = (noisy(trained(), 0.1, [2], seed) for seed in (1, 2))  # As two fits of a head differ.
    assert [x.source for x in trace_lineage(a, b).layers] == ["fc1", "fc2", None]


def test_a_time_limit_leaves_out_later_layers_and_says_so():
    a, lines = random_network((30, *[40] * 6, 2)), []
    lineage = trace_lineage(a, shuffle(a), timeout=1e-9, progress=lines.append)
    assert (lineage.relation, len(lineage.layers)) == ("related", 2)
    assert "time limit left only the first 2 layers" in lineage.reason
    assert lines


def test_outputs_are_no_evidence_since_the_task_sets_them():
    def multilabel(seed):  # The same 40 outputs from unrelated hidden units.
        rng, task = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(40, 16))
        first = rng.normal(size=(16, 16)) / 40
        hidden = ni.Layer("hidden", {-1: first}, np.zeros(16), "tanh")
        labels = ni.Layer("labels", {0: task @ np.linalg.inv(first)}, np.zeros(40), "sigmoid")
        return ni.Network(16, (hidden, labels))

    lineage = trace_lineage(multilabel(1), multilabel(2))
    assert lineage.layers[1].share == 1
    assert lineage.relation == "no evidence"


def test_two_autoencoders_that_found_the_same_features_show_no_evidence():
    def found(seed, error):
        features = np.random.default_rng(0).normal(size=(96, 32))
        features += error * np.random.default_rng(seed).normal(size=features.shape)
        return ni.Network.from_layers(
            [features, features.T], [np.full(96, -3), np.zeros(32)], "relu"
        )

    lineage = trace_lineage(found(1, 0.1), shuffle(found(2, 0.1)))
    assert lineage.relation == "no evidence"
    assert "autoencoders" in lineage.reason
    assert trace_lineage(found(1, 0.1), store(found(1, 0.1), np.float16)).relation == "related"


@pytest.mark.parametrize("layout", [(5, 8, 2), (5, 2)])
def test_a_tiny_network_is_no_evidence_even_of_itself(layout):
    lineage = trace_lineage(random_network(layout), random_network(layout))
    assert lineage.relation == "no evidence"
    assert "can end with the same weights" in lineage.reason


def test_other_inputs_are_refused():
    with pytest.raises(ni.InputError, match="inputs do not fit"):
        trace_lineage(random_network((5, 20, 2)), random_network((6, 20, 2)))


def test_the_command_reports_and_draws_the_lineage_of_another_depth(cli, tmp_path):
    weights, biases = parts(trained())
    cut = ni.Network.from_layers([weights[0], np.ones((3, 64))], [biases[0], None], "relu")
    ni.save(trained(), a := tmp_path / "a.onnx")
    ni.save(rescale(shuffle(cut)), b := tmp_path / "b.npz")
    run = cli("align", a, b, "--plot", tmp_path / "lineage.png")
    assert run.code == 0
    assert run.out.startswith("RELATED: 64 of 64 units")
    assert (tmp_path / "lineage.png").stat().st_size
    report = cli("align", a, b, "--json").json
    assert (report["relation"], report["most_changed"]) == ("related", ["fc2"])
    assert [layer["source"] for layer in report["layers"]] == ["fc1", None]
