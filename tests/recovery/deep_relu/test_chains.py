"""What the structure of layers tells about neurons that their own surfaces leave open."""

import numpy as np
import pytest

from netident import load
from netident.activations import get_activation
from netident.network import INPUT, Layer, Network
from netident.oracle import Oracle
from netident.recovery import recover
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.components import other_part
from netident.recovery.deep_relu.evidence import Evidence
from netident.recovery.deep_relu.fewer_skips import with_reaches
from netident.recovery.deep_relu.loose_weights import _Readout
from netident.recovery.deep_relu.measuring import Facet
from netident.recovery.deep_relu.partial_network import PartialNetwork, TracedNeuron
from netident.recovery.deep_relu.signs import Orientation, Readers, by_least_rank
from netident.recovery.deep_relu.view import View
from tests.support.deep import mixed_scales, plain_search, wrongly_identified
from tests.support.networks import random_network


@pytest.mark.parametrize("always_on", [0, 1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_signs_are_told_from_neurons_that_are_always_on(always_on, seed):
    rng = np.random.default_rng(seed)
    signs, outgoing = rng.choice([-1.0, 1.0], 6), rng.normal(size=(6, 8))
    traced, unseen = rng.normal(size=(8, 6)), rng.normal(size=(8, always_on))
    remainders = traced * signs @ outgoing + unseen @ rng.normal(size=(always_on, 8))
    unknown = Orientation(np.ones(6), np.zeros(6, dtype=bool), get_activation("relu"))
    found = by_least_rank(Readers(traced, outgoing, remainders), unknown, 1e-9)
    assert found.sure.all()
    assert (found.signs == signs).all()


def test_one_reader_and_a_neuron_that_is_always_on_tell_no_sign():
    rng = np.random.default_rng(0)
    readers = Readers(rng.normal(size=(8, 6)), rng.normal(size=(6, 1)), rng.normal(size=(8, 1)))
    unknown = Orientation(np.ones(6), np.zeros(6, dtype=bool), get_activation("relu"))
    assert not by_least_rank(readers, unknown, 1e-9).sure.any()


def traced(key, level, affine, points, weights=(), is_open=()):
    facet = Facet(points[0], affine[:-1], 1e-13, 1e-12, np.zeros((2, len(affine) - 1)))
    evidence = Evidence(facet, points, np.full(len(points), 1e-13))
    reads, is_open = np.arange(len(weights)), np.array(is_open, dtype=np.intp)
    return TracedNeuron(key, evidence, affine, reads, np.array(weights), is_open, level, 1e-13)


@pytest.mark.parametrize(("on", "twin"), [(1, None), (3, 8)])
@pytest.mark.parametrize("seed", range(3))
def test_surfaces_are_one_neuron_s_only_if_others_would_differ(on, twin, seed):
    """Two third-layer surfaces lie where `on` first-layer neurons of four are on."""
    rng = np.random.default_rng(seed)
    points = np.abs(rng.normal(size=(20, 4))) * np.where(np.arange(4) < on, 1, -1)
    first = [traced(k, 0, np.eye(5)[k], points) for k in range(4)]
    second = [traced(4 + k, 1, np.eye(5)[4], points, rng.random(4)) for k in range(4)]
    weights = np.append(np.zeros(4), rng.normal(size=4))
    known, new = (
        traced(key, 2, scale * np.eye(5)[4], points, scale * weights, range(on, 8))
        for key, scale in ((8, 1.0), (9, -2.0))
    )
    with Oracle(lambda x: x[:, 0], 4) as oracle:
        view = View(plain_search(oracle, rng))
        assert other_part(view, PartialNetwork(4, [*first, *second, known]), new) == twin


@pytest.mark.parametrize("seed", range(2))
def test_four_layers_with_neurons_that_are_always_on(seed):
    plain = random_network((8, 6, 6, 6, 6, 2), rng=seed)
    weights = [layer.weights[k - 1].copy() for k, layer in enumerate(plain.layers)]
    biases = [layer.bias.copy() for layer in plain.layers]
    for level in (1, 2):
        weights[level][0], biases[level][0] = np.abs(weights[level][0]), 0.5
    truth = Network.from_layers(weights, biases, "relu")
    result = recover(truth, 8)
    assert result.success
    assert not wrongly_identified(result, truth)
    inputs = mixed_scales(20_000, 8, np.random.default_rng(0))
    assert result.network(inputs) == pytest.approx(truth(inputs), rel=1e-6, abs=1e-6)


def test_loose_directions_that_repeat_each_other_are_solved_for():
    readout, rng = _Readout.__new__(_Readout), np.random.default_rng(0)
    for _ in range(3000):
        columns = 1e7 * rng.normal(size=(500, 2)) @ rng.normal(size=(2, 3))
        readout.residuals = 1e-8 * columns[:, 0]
        assert readout.solve(columns)[1] < 1e-6


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_neuron_is_freed_of_skips_that_stand_for_its_weights(seed):
    """It is on only where its first input is, whose preactivation then serves as well."""
    rng = np.random.default_rng(seed)
    first = Layer("a", {INPUT: np.eye(3)}, np.zeros(3), "relu")
    rare = Layer("b", {0: np.array([[0, -2.0, -1]]), INPUT: np.eye(1, 3)}, -np.ones(1), "relu")
    skipping = Network(3, (first, rare, Layer("c", {1: np.ones((1, 1))}, np.zeros(1))))
    points, fresh = 2 * rng.normal(size=(2, 500, 3))
    chain = with_reaches(skipping, Answers(points, skipping(points), np.full(500, 1e-6)), [1] * 3)
    assert chain.is_chain
    assert chain(fresh) == pytest.approx(skipping(fresh), abs=1e-9)


def test_a_rare_neuron_mostly_comes_back_without_a_skip(shared):
    """Two of TaxiNet's are on so seldom that skips can stand in for their weights."""
    truth = load(shared / "models" / "taxinet_conv.onnx")
    results = [recover(truth, truth.n_inputs, rng=seed) for seed in range(4)]
    assert all(x.success and not wrongly_identified(x, truth) for x in results)
    assert sum(x.network.is_chain for x in results) >= 3
