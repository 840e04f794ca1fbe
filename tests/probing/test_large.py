"""Wide and deep networks, many outputs, and what a timeout may claim."""

import json
import time
import tracemalloc
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import netident as ni
from netident.network.derivatives import backpropagate
from netident.probing import Outcome, storage
from netident.probing.designs.bends import list_bends
from netident.probing.designs.shifted import ShiftedRows
from tests.support.networks import random_graph, random_network

INSTANT = 1e-9
SMALL = random_network((5, 6, 2), rng=1)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def test_shifted_rows_act_as_their_dense_matrix():
    places = np.array([[1, 2], [3, 0], [3, 2], [3, 3]])
    rows, matrix = ShiftedRows(normal(4), 5, *places.T, normal(8)[4:]), normal(4, 3)
    dense = np.tile(rows.base, (5, 1))
    for (row, axis), shift in zip(places, rows.shifts, strict=True):
        dense[row, axis] += shift
    for part in (slice(None), slice(1, 4), slice(2, 3), slice(None, -1)):
        assert (np.asarray(rows[part]) == dense[part]).all()
        np.testing.assert_allclose(rows[part] @ matrix, dense[part] @ matrix, atol=1e-14)
    assert (np.asarray(rows.squares()) >= dense**2 - 1e-14).all()


def test_lines_take_memory_in_proportion_to_the_inputs():
    network = random_network((4000, 3, 1))
    tracemalloc.start()
    try:
        built = ni.probes(network)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert built.strength == "proved"
    assert peak < 8 * 4000**2 / 2
    for index in (0, 9, built.size // 2, built.size - 1):
        point = built.geometry.single(index).points()
        np.testing.assert_allclose(built.outputs[index], network(point)[0], rtol=1e-9)


@pytest.mark.parametrize("design", ["lines", "compact"])
@pytest.mark.parametrize(("limit", "version"), [(1 << 20, 1), (20, 2)])
def test_both_versions_of_the_file_hold_the_points(tmp_path, monkeypatch, design, limit, version):
    monkeypatch.setattr(storage, "_MAX_DENSE_ORIGINS", limit)
    built = ni.probes(SMALL, design=design)
    built.save(tmp_path / "m.probes")
    with zipfile.ZipFile(tmp_path / "m.probes") as archive:
        assert json.loads(archive.read("header.json"))["version"] == version
    loaded = ni.load_probes(tmp_path / "m.probes")
    assert (loaded.points == built.points).all()
    assert ni.verify(loaded, SMALL).passed


@pytest.mark.parametrize("activation", ["relu", "clipped_relu", "tanh"])
def test_one_pass_gives_each_point_the_slope_of_its_own_neuron(activation):
    network, points = random_graph((3, 4, 5, 3, 2), activation), normal(40, 3)
    bends = list_bends(network)
    owners = np.random.default_rng(1).integers(len(bends.levels), size=len(points))
    totals, _ = network.trace(points)
    for row, (height, slope) in enumerate(zip(*bends.own_slopes(points, owners), strict=True)):
        layer, neuron = bends.layers[owners[row]], bends.neurons[owners[row]]
        seed = np.tile(np.eye(network.layers[layer].width)[neuron], (len(points), 1))
        assert height == pytest.approx(totals[layer][row, neuron] - bends.levels[owners[row]])
        assert slope == pytest.approx(backpropagate(network, totals, layer, seed)[-1][row])


def test_probes_that_were_cut_short_say_so_and_list_what_they_miss():
    network = random_network((4, *[12] * 6, 1))
    built = ni.probes(network, timeout=INSTANT)
    assert built.timed_out
    assert "timeout" in built.guarantee
    assert built.size < ni.probes(network).size
    one_sided = {
        f"{layer.name}[{neuron}]"
        for layer, totals in zip(network.hidden, network.trace(built.points)[0], strict=False)
        for neuron in np.flatnonzero((totals >= 0).all(axis=0) | (totals <= 0).all(axis=0))
    }
    assert {neuron.name for neuron in built.unreached} == one_sided
    assert ni.verify(built, network).passed


def test_a_design_with_a_theorem_is_never_cut_short(cli, tmp_path):
    built = ni.probes(SMALL, timeout=INSTANT)
    assert built.timed_out
    assert (built.outputs == ni.probes(SMALL).outputs).all()
    ni.save(SMALL, tmp_path / "m.npz")
    run = cli("probes", tmp_path / "m.npz", "-o", tmp_path / "m.probes", "--timeout", INSTANT)
    assert run.code == 3
    assert not (tmp_path / "m.probes").exists()


@pytest.mark.parametrize("source", [SMALL, SMALL.__call__])
def test_a_verification_that_runs_out_of_time_cannot_pass(source):
    built = ni.probes(SMALL)
    result = ni.verify(built, source, timeout=INSTANT)
    assert (result.outcome, result.timed_out) == (Outcome.UNDECIDED, True)
    assert 0 < result.checked < built.size
    with pytest.raises(TypeError, match="neither true nor false"):
        bool(result)
    assert ni.verify(built, source, timeout=600)


def test_a_slow_copy_is_left_at_the_deadline_and_can_still_fail():
    built, asked = ni.probes(SMALL), []

    def slow(rows):
        asked.append(len(rows))
        time.sleep(0.05 * len(rows))
        return SMALL(rows) + 0.125

    result = ni.verify(built, slow, timeout=0.1)
    assert (result.outcome, result.timed_out) == (Outcome.FAILED, True)
    assert sum(asked) == result.checked <= 7


def test_a_copy_that_answers_zero_everywhere_fails():
    last = SMALL.output
    small = replace(last, weights={0: last.weights[0] / 100}, bias=last.bias * 0)
    built = ni.probes(replace(SMALL, layers=(*SMALL.hidden, small)), box=(-3, 3))
    assert np.abs(built.outputs).max() < 0.5
    result = ni.verify(built, lambda rows: np.zeros((len(rows), 2)))
    assert result.outcome is Outcome.FAILED
    assert "What a match shows" not in str(result)


def test_a_network_of_all_zeros_can_be_verified():
    zero = ni.Network.from_layers([np.zeros((3, 2)), np.zeros((1, 3))], None, "relu")
    built = ni.probes(zero)
    assert ni.verify(built, zero)
    assert ni.verify(built, lambda rows: np.zeros(len(rows), np.float32))
    assert not ni.verify(built, lambda rows: np.full(len(rows), 0.25))


def assert_twin(found, network, points):
    assert found
    assert found.network.layout == network.layout
    np.testing.assert_allclose(found.network(points), network(points), rtol=0, atol=1e-11)
    gap = np.abs(found.network(found.witness) - network(found.witness)).max()
    assert gap == pytest.approx(found.gap)
    assert gap > 1e-7


@pytest.mark.parametrize("seed", range(3))
def test_a_twin_of_a_network_so_deep_that_its_input_fades(seed):
    network, points = random_network((5, *[16] * 80, 1), rng=seed), normal(30, 5)
    assert_twin(ni.twin(network, points), network, points)


@pytest.mark.parametrize("head", [None, "softmax"])
@pytest.mark.parametrize("seed", range(3))
def test_twins_with_many_outputs(head, seed):
    network = replace(random_network((3, 8, 400), "tanh", rng=seed), head=head)
    assert_twin(ni.twin(network, normal(6, 3)), network, normal(6, 3))
    held = ni.twin(network, normal(60, 3))
    assert held.network is None
    assert held.locally_unique == (head is None)
    with pytest.raises(TypeError, match="neither true nor false"):
        bool(held)


def test_mixed_outputs_still_show_that_weights_are_determined():
    network = random_network((2, 12, 24), rng=3)
    plain, mixed = (ni.twin(network, normal(count, 2) * 3) for count in (200, 2000))
    assert mixed.locally_unique >= plain.locally_unique
    assert mixed.locally_unique or mixed.network is not None


def test_a_twin_search_that_runs_out_of_time_shows_nothing():
    assert ni.twin(SMALL, normal(500, 5)).locally_unique
    result = ni.twin(SMALL, normal(500, 5), timeout=INSTANT)
    assert result.timed_out
    assert not result.locally_unique
    assert result.network is None
