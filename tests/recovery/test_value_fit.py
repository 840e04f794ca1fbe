"""Wide float32 layers with many outputs, which are fitted to values instead of Jacobians."""

from dataclasses import replace

import numpy as np
import pytest

import netident as ni
from netident.recovery.noisy import rounds
from netident.recovery.noisy.descent import ValueSample, WideDescent
from netident.recovery.noisy.spares import summed
from netident.recovery.noisy.value_fit import ValueFit
from netident.recovery.shallow.neurons import Neurons
from tests.support.networks import random_network
from tests.support.oracles import black_box, misidentified, relative_error

LAYOUT = 48, 160, 64


def is_recovered(network):
    result = ni.recover(black_box(network, np.float32), network.n_inputs)
    assert not misidentified(result, network)
    if result.success:
        assert result.network.widths == network.widths
        assert relative_error(result.network, network) < 2e-4
    return result.success


def without_three(neurons, _):
    return neurons[np.arange(3, len(neurons))]


def with_false_ones(neurons, rng):
    false = neurons[np.arange(5)]
    return neurons + replace(false, outgoing=10 * rng.permuted(false.outgoing, axis=1))


def with_split_ones(neurons, rng):
    halves = replace(neurons[np.arange(4)], outgoing=neurons.outgoing[:4] / 2)
    turn, trade = rng.normal(size=halves.normals.shape) / 50, halves.outgoing[::-1]
    parts = [
        replace(halves, normals=halves.normals + x * turn, outgoing=halves.outgoing + x * trade)
        for x in (-1, 1)
    ]
    return neurons[np.arange(4, len(neurons))] + parts[0] + parts[1]


@pytest.mark.parametrize("spoil", [without_three, with_false_ones, with_split_ones])
def test_the_fit_mends_what_the_lines_misread(monkeypatch, spoil):
    class Spoilt(ValueFit):
        def __init__(self, search, neurons):
            super().__init__(search, spoil(neurons, np.random.default_rng(0)))

    monkeypatch.setattr(rounds, "ValueFit", Spoilt)
    # Without the later methods, which take over in about one run of fifty.
    monkeypatch.setattr(rounds._NoisyLayer, "rounds", lambda _: iter(()))
    monkeypatch.setattr("netident.recovery.driver.costly_methods", lambda _: [])
    assert sum(is_recovered(random_network(LAYOUT, rng=seed)) for seed in range(3)) >= 2


def test_a_close_pair_that_was_read_as_one_neuron_is_split(monkeypatch):
    class Merged(ValueFit):
        def __init__(self, search, neurons):
            twins, distances = neurons.nearest()
            super().__init__(search, summed(neurons, twins, distances, distances < 0.4))

    def with_a_pair(seed):
        network = random_network(LAYOUT, rng=seed)
        rows, biases = network.layers[0].weights[-1].copy(), network.layers[0].bias.copy()
        rows[0], biases[0] = rows[1] + rows[0] / 10, biases[1]
        return ni.Network.from_layers([rows, network.output.weights[0]], [biases, None], "relu")

    monkeypatch.setattr(rounds, "ValueFit", Merged)
    monkeypatch.setattr(rounds._NoisyLayer, "rounds", lambda _: iter(()))
    assert sum(is_recovered(with_a_pair(seed)) for seed in range(4)) >= 3


def test_jacobians_take_over_from_a_fit_that_stops_short(monkeypatch):
    monkeypatch.setattr("netident.recovery.noisy.value_fit._STAGES", 1)
    monkeypatch.setattr("netident.recovery.noisy.value_fit._STEPS", 1)
    assert is_recovered(random_network(LAYOUT, rng=0))


def test_far_more_outputs_than_neurons_are_fitted_within_their_span(monkeypatch):
    monkeypatch.setattr(rounds._NoisyLayer, "rounds", lambda _: iter(()))
    assert is_recovered(random_network((24, 66, 2100), rng=0))


def test_close_neurons_converge_as_fast_as_the_others():
    rng = np.random.default_rng(0)
    rows, outgoing = rng.normal(size=(2, 64, 48))
    rows[:8], outgoing[:8] = rows[8:16] + rows[:8] / 3, outgoing[8:16] + outgoing[:8] / 5
    true = Neurons.through(0 * rows, rows, outgoing, np.zeros(64))
    points = rng.normal(size=(1500, 48))
    table = ValueSample(points, np.maximum(points @ rows.T, 0) @ outgoing, np.float64, lambda: None)
    start = replace(true, outgoing=true.outgoing * (1 + rng.normal(size=outgoing.shape) / 100))
    descent = WideDescent(table, start)
    for _ in range(20):
        descent.step()
    errors = np.linalg.norm(descent.neurons().outgoing - true.outgoing, axis=1) / true.sizes
    assert errors.max() < 1e-4


def rough_descent():
    rng = np.random.default_rng(0)
    rows, outgoing = rng.normal(size=(2, 192, 48))
    true = Neurons.through(0 * rows, rows, outgoing, np.zeros(192))
    points = rng.normal(size=(1700, 48))
    values = np.maximum(true.heights(points), 0) @ true.outgoing
    table = ValueSample(points, values, np.float64, lambda: None)
    normals = true.normals + rng.normal(size=rows.shape) / 1000
    return WideDescent(table, replace(true, normals=normals)), table.batches(6)


def test_sweeps_in_batches_gain_more_than_as_many_whole_steps():
    (swept, batches), (stepped, _), left = rough_descent(), rough_descent(), iter(range(7))
    assert swept.sweep(batches, lambda _: next(left) < 6)
    for _ in range(7):
        stepped.step()
    assert swept.misfit < stepped.misfit / 5


def test_a_sweep_that_diverges_changes_nothing(monkeypatch):
    monkeypatch.setattr("netident.recovery.noisy.descent._OVER_RELAXATION", 30)
    descent, batches = rough_descent()
    before = descent.planes.copy()
    assert not descent.sweep(batches, lambda misfit: misfit > 1e-9)
    assert (descent.planes == before).all()
