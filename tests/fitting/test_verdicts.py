"""Noise must pass as noise, and nothing else may."""

import re

import numpy as np
import pytest

import netident as ni
from netident import Status
from tests.support.networks import random_network
from tests.support.tables import sample_table

SMALL = random_network((4, 3, 1), "tanh", 1)


def quick_fit(inputs, targets, **options):
    return ni.fit(inputs, targets, **{"activation": "tanh", "depth": 1, "effort": 0.02} | options)


def small_plus(extra):
    return lambda x: SMALL(x)[:, 0] + extra(x)


@pytest.mark.parametrize(
    ("function", "n_inputs", "n_rows"),
    [
        (lambda x: np.sin(x[:, 0]) * x[:, 1], 3, 500),
        (np.sin, 1, 300),
        (lambda x: np.abs(x).max(axis=1), 3, 500),
        (random_network((4, 5, 1), "relu"), 4, 500),
        (random_network((20, 60, 1), "tanh"), 20, 300),
        (random_network((4, 30, 1), "tanh"), 4, 60),
        (small_plus(lambda x: 1e-6 * np.sin(2 * x[:, 0] * x[:, 1])), 4, 500),
        (lambda x: np.sin(1e4 * x[:, 0]), 3, 300),
    ],
    ids=["product", "sine", "maximum", "relu", "wide", "few", "ripple", "wild"],
)
def test_misfit_is_never_called_noise(function, n_inputs, n_rows):
    assert not quick_fit(*sample_table(function, n_inputs, n_rows)).success


@pytest.mark.parametrize("digits", ["%.3f", "%.6g", "%.9e", "%.13g"])
def test_rounded_cells_are_noise(digits):
    table = (np.char.mod(digits, part).astype(float) for part in sample_table(SMALL, 4, 400))
    result = quick_fit(*table, effort=0.3)
    assert result.success
    assert result.network.widths == (3,)


@pytest.mark.parametrize("row", [0, 1, 2])
def test_an_outlier_is_named(row):
    inputs, targets = sample_table(SMALL, 4, 400, 1e-3)
    targets[row] += 0.05
    result = quick_fit(inputs, targets, effort=0.3)
    assert result.status is Status.NO_FIT
    assert re.search(rf"index {row}\b", result.message)


def test_held_out_rows_play_no_part_and_have_the_last_word():
    inputs, targets = sample_table(SMALL, 4, 300)
    honest = quick_fit(inputs, targets, effort=1)
    targets[honest.held_out[0]] += 1e-6
    tampered = quick_fit(inputs, targets, effort=1)
    assert honest.success
    assert not tampered.success
    assert np.array_equal(tampered.predictions, honest.predictions)


def test_repeated_rows_are_no_new_evidence():
    inputs, targets = sample_table(random_network((6, 20, 1), "tanh"), 6, 30)
    result = quick_fit(np.tile(inputs, (40, 1)), np.tile(targets, (40, 1)))
    assert result.status is Status.TOO_FEW_ROWS


def test_stated_noise_is_the_standard():
    table = sample_table(SMALL, 4, 400, 1e-2)
    assert quick_fit(*table, noise=1e-2, effort=0.3).success
    assert "exceed the stated noise" in quick_fit(*table, noise=5e-3).message
    loud = sample_table(lambda x: x[:, 0], 2, 300, 1.0)
    assert "unexplained" in quick_fit(*loud, depth=0).message
    assert quick_fit(*loud, depth=0, noise=1.0).success


@pytest.mark.parametrize("n_rows", [1, 2, 19, 21])
def test_a_handful_of_rows_is_too_few(n_rows):
    assert quick_fit(*sample_table(SMALL, 4, n_rows)).status is Status.TOO_FEW_ROWS
