"""Long tables are searched on a pilot sample, and must lose nothing by it."""

import numpy as np
import pytest

import netident as ni
from netident.fitting import restarts
from netident.fitting.assessment import Assessment
from tests.support.networks import random_network
from tests.support.tables import sample_table, standard_scores


@pytest.fixture(autouse=True)
def small_pilot(monkeypatch):
    monkeypatch.setattr(restarts, "_PILOT_ROWS", 400)


@pytest.mark.parametrize("seed", range(3))
def test_errors_are_those_of_all_the_rows(seed):
    truth = random_network((3, 3, 1), "tanh", seed)
    result = ni.fit(*sample_table(truth, 3, 8000, 1e-4, seed), activation="tanh")
    assert result.success
    assert result.network.widths == (3,)
    assert np.abs(standard_scores(result, truth)).max() < 5


@pytest.mark.parametrize("seed", range(3))
def test_a_neuron_that_only_all_the_rows_show_is_found(seed):
    truth = ni.Network.from_layers([[[1.5, 0], [0, 2]], [[1, 0.006]]], [[0, 0.5], None], "tanh")
    # The weak neuron is a third of the noise, which the pilot's rows hardly show.
    inputs, targets = sample_table(truth, 2, 30_000, 2e-2, seed)
    assert ni.fit(inputs, targets, activation="tanh").network.widths == (2,)


def test_a_timeout_in_the_pilot_gives_no_success_that_the_rows_do_not_bear_out():
    truth = random_network((4, 6, 1), "tanh")
    result = ni.fit(*sample_table(truth, 4, 5000), timeout=1e-9)
    assert result.status is ni.Status.BUDGET_SPENT


def test_a_failure_in_the_pilot_is_not_judged_on_all_rows(monkeypatch):
    counts, assess = [], Assessment.__init__

    def counting(self, chain, rows, *rest):
        counts.append(len(rows))
        assess(self, chain, rows, *rest)

    monkeypatch.setattr(Assessment, "__init__", counting)
    inputs = np.random.default_rng(0).normal(size=(50_000, 4))
    assert not ni.fit(inputs, np.sin(3 * inputs).sum(axis=1), timeout=1e-9).success
    assert 0 < max(counts) < 20_000
