"""`identified`, `timeout`, `tolerance`, Ctrl-C and progress."""

import json
import time
from itertools import count

import numpy as np
import pytest
from scipy.special import expit

import netident as ni
from netident.cli.app import main
from netident.recovery.noise import measure_noise
from tests.support.networks import random_network
from tests.support.oracles import Recorder, black_box, misidentified, relative_error

RELU = random_network((40, 16, 1))


@pytest.mark.parametrize("activation", ["relu", "gelu", "tanh"])
@pytest.mark.parametrize("layout", [(5, 6, 2), (60, 12, 1)])
def test_ordinary_neurons_are_identified(activation, layout):
    network = random_network(layout, activation, rng=4)
    result = ni.recover(network, layout[0])
    assert [marks.tolist() for marks in result.identified] == [[True] * layout[1]]
    assert not misidentified(result, network)
    assert f"{layout[1]} of {layout[1]} identified" in str(result)


def test_deep_smooth_neurons_are_identified():
    network = random_network((4, 3, 3, 1), "tanh", rng=1)
    result = ni.recover(network, 4)
    assert [marks.all() for marks in result.identified] == [True, True]
    assert not misidentified(result, network)


def test_neurons_that_only_carry_a_linear_part_are_not_identified():
    result = ni.recover(lambda x: np.maximum(x[:, 0], 0) + x[:, 1], 3)
    assert result.identified[0].tolist() == [True, False, False]
    assert "2 of its neurons are not identified" in result.message


def test_a_box_that_fixes_an_input_leaves_every_neuron_open():
    result = ni.recover(random_network((3, 4, 1)), 3, box=([-2, -2, 1], [2, 2, 1]))
    assert result.success
    assert not result.identified[0].any()


def test_a_timeout_holds_against_a_slow_function():
    function = Recorder(lambda x: (time.sleep(0.01 * len(x)), RELU(x))[1])
    result = ni.recover(function, 40, timeout=0.5)
    assert result.status is ni.Status.BUDGET_SPENT
    assert "timeout" in result.message
    assert result.queries == len(function.rows) <= 100
    assert len(result.identified) == len(result.network.hidden)


def interrupted_after(rows):
    function = Recorder(RELU)

    def stop(x):
        if sum(map(len, function.batches)) + len(x) > rows:
            raise KeyboardInterrupt
        return function(x)

    return stop


late = interrupted_after(1000)


def test_ctrl_c_stays_an_interrupt_and_carries_what_was_found():
    with pytest.raises(KeyboardInterrupt) as stop:
        ni.recover(interrupted_after(1000), 40)
    assert not stop.value.result.success
    assert 4 <= stop.value.result.network.widths[0] < 16


def test_ctrl_c_writes_the_partial_file_only(tmp_path, capsys):
    full, partial = tmp_path / "full.npz", tmp_path / "partial.npz"
    options = ["--inputs", "40", "-o", str(full), "--partial", str(partial), "--json"]
    assert main(["recover", f"{__file__}:late", *options]) == 130
    assert json.loads(capsys.readouterr().out)["identified"] == [
        [False] * ni.load(partial).widths[0]
    ]
    assert not full.exists()


def test_a_tolerance_accepts_an_imitation_and_says_so():
    def function(x):
        return np.sin(x[:, 0] + x[:, 1])

    result = ni.recover(function, 2, box=(-1, 1), tolerance=1e-3)
    assert (result.success, result.tolerance, result.minimal) == (True, 1e-3, False)
    assert result.message.startswith("Matched to the tolerance 0.001, and only to that")
    assert not any(marks.any() for marks in result.identified)
    points = np.random.default_rng(0).uniform(-1, 1, (2000, 2))
    assert relative_error(result.network, function, points) < 1.2e-3


def test_a_tolerance_below_the_noise_is_not_met():
    result = ni.recover(black_box(RELU, np.float32), 40, tolerance=1e-10)
    assert not result.success
    assert "above the tolerance" in result.message


@pytest.mark.parametrize(
    "options", [{"timeout": 0}, {"timeout": "1"}, {"tolerance": 0}, {"tolerance": np.nan}]
)
def test_bad_limits_are_refused(options):
    with pytest.raises(ni.InputError):
        ni.recover(RELU, 40, **options)
    with pytest.raises(ni.InputError):
        ni.fit(np.eye(30), np.arange(30), **options)


def test_progress_moves_while_the_function_is_busy():
    lines, calls = [], count()

    def function(x):
        if not next(calls):
            while not lines:
                time.sleep(0.05)
        return RELU(x)

    assert ni.recover(function, 40, progress=lines.append).success
    assert "0 queries" in lines[0]


@pytest.mark.parametrize("encode", [lambda k: k, lambda k: np.eye(4)[k]])
def test_labels_are_named_as_the_cause(encode):
    scores = random_network((6, 8, 4), bias=0.0)
    result = ni.recover(lambda x: encode(scores(x).argmax(axis=1)), 6)
    assert "labels" in result.message
    assert result.queries < 200


@pytest.mark.parametrize("box", [None, (-1, 1)])
def test_a_rare_label_is_named_as_the_cause(box):
    result = ni.recover(lambda x: x[:, :3].sum(axis=1) > (6 if box is None else 2.7), 5, box=box)
    assert "labels" in result.message


@pytest.mark.parametrize("shift", [15, 19])
def test_a_box_of_saturated_answers_is_named_as_the_cause(shift):
    truth = random_network((6, 8, 6, 1))

    def probability(x):
        return expit(10 * (truth(x) - truth(0 * x)) + shift).astype(np.float32)

    result = ni.recover(probability, 6, box=(-1, 1), max_queries=20_000)
    assert "0 or ±1" in result.message


def test_a_constant_that_drowns_float32_answers_is_named_as_the_cause():
    truth = random_network((4, 6, 1))
    result = ni.recover(lambda x: (truth(x) + 2e5).astype(np.float32), 4)
    assert "their rounding hides" in result.message
    rough = ni.recover(lambda x: np.sin(1e9 * x[:, 0]).astype(np.float32), 4)
    assert "rounding hides" not in rough.message


def test_rounding_shows_although_all_sites_but_one_are_flat():
    sites, directions = np.array([[1.0], [-1], [-2], [-3]]), np.full((4, 1), 0.9)
    noise = measure_noise(lambda x: np.round(np.pi * np.maximum(x, 0), 8), sites, directions)
    assert 3e-10 < noise[0] < 1e-8


def test_smooth_bends_are_not_blamed_where_none_was_seen(monkeypatch):
    def no_kinks(search):
        search.reason = "The kinks are to blame."
        yield from ()

    def no_bends(search):
        search.reason = "The bends are to blame."
        yield from ()

    monkeypatch.setattr("netident.recovery.methods.kink_candidates", no_kinks)
    monkeypatch.setattr("netident.recovery.methods.bend_candidates", no_bends)
    assert "kinks are to blame" in ni.recover(random_network((4, 6, 1)), 4, depth=1).message


def table(function, rows=400):
    X = np.random.default_rng(0).uniform(-2, 2, (rows, 2))
    return X, function(X)


def test_fit_identifies_what_its_errors_allow():
    truth = random_network((2, 2, 1), "tanh", rng=3)
    X, y = table(truth)
    exact = ni.fit(X, y, activation="tanh", depth=1)
    noisy = y + 0.01 * y.std() * np.random.default_rng(1).normal(size=y.shape)
    assert exact.identified[0].all()
    assert not misidentified(exact, truth)
    assert not ni.fit(X, noisy, activation="tanh", depth=1).identified[0].any()


def test_fit_to_a_tolerance():
    X, y = table(lambda x: np.sin(x[:, 0]) * x[:, 1])
    result = ni.fit(X, y, tolerance=0.02)
    assert (result.success, result.tolerance) == (True, 0.02)
    assert "only to that" in result.message
    assert np.abs(result.network(X)[:, 0] - y).max() <= 0.0205 * y.std()


def test_fit_returns_its_best_at_the_timeout_and_on_ctrl_c():
    X, y = table(lambda x: np.sin(5 * x[:, 0]) * x[:, 1])
    assert ni.fit(X, y, timeout=1e-3).status is ni.Status.BUDGET_SPENT
    stages = count()

    def progress(line):
        if "residual" in line and next(stages) == 2:
            raise KeyboardInterrupt

    with pytest.raises(ni.Interrupted) as stop:
        ni.fit(X, y, progress=progress)
    assert stop.value.result.network.widths
    assert stop.value.result.message.startswith("Interrupted")


def test_a_factorisation_that_fails_keeps_what_was_verified(monkeypatch):
    def fail(*_, **__):
        raise np.linalg.LinAlgError("SVD did not converge")

    monkeypatch.setattr("netident.recovery.deep_relu.finishing.Finisher.candidate", fail)
    result = ni.recover(random_network((10, 8, 6, 2)), 10)
    assert result.status is ni.Status.NO_FIT
    assert "did not converge" in result.message
    assert result.identified[0].any()
