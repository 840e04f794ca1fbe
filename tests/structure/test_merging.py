from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import netident as ni
from netident.activations import NAMES
from netident.network import FLOAT32, INPUT, Layer, Network
from netident.network.storage import BFLOAT16
from netident.numerics.error_free import add_product, add_rows
from netident.structure.clones import Symmetry, find_clones
from netident.structure.reducing.draft import Draft
from netident.structure.reducing.merging import merge_clones
from tests.structure.references import exact_outputs, rational
from tests.support.disguises import disguise, flip, plant_removable, rescale, shuffle, split, store
from tests.support.networks import random_graph, random_network

POINTS = np.random.default_rng(0).normal(size=(40, 4))


def test_clones_are_those_of_an_exact_search_over_all_pairs():
    rng = np.random.default_rng(0)
    rows = rng.integers(-2, 3, (150, 3)) * rng.choice([1, 3, 5, 0.1, 2.0**-30], (150, 1))
    exact = rational(rows)
    for symmetry in (Symmetry(), Symmetry(True), Symmetry(False, True), Symmetry(True, True)):
        seen, expected = {}, []
        for index, row in enumerate(exact):
            lead = next((x for x in row if x), 1)
            divisor = (abs(lead) if symmetry.scales else 1) * (
                -1 if symmetry.flips and lead < 0 else 1
            )
            expected.append(seen.setdefault(tuple(row / divisor), index))
        assert find_clones(rows, symmetry).keeper.tolist() == expected


def test_a_ratio_that_only_rounds_alike_is_not_exact():
    rows = np.array([[0.1, 0.7], [0.1 * 3, 0.7 * 3]])
    assert not len(find_clones(rows, Symmetry(True)).copies)
    clones = find_clones(rows, Symmetry(True), 2.0**-51 * np.abs(rows))
    assert (clones.keeper[1], clones.exact[1]) == (0, False)


def test_clones_are_found_at_bfloat16():
    rng = np.random.default_rng(0)
    rows, scales = rng.normal(size=(500, 60)), rng.uniform(-9, 9, (500, 1))
    rows = np.vstack([rows, rows * scales]).astype(ml_dtypes.bfloat16).astype(float)
    clones = find_clones(rows, Symmetry(True, True), 2 * BFLOAT16.rounding(rows))
    assert clones.keeper.tolist() == [*range(500)] * 2


def test_sums_report_their_error_and_zero_when_exact():
    rows = np.array([[1e16, 0.1], [1.0, 0.2], [-1e16, 0.3]])
    sums, errors = add_rows(np.zeros((1, 2)), np.zeros(3, dtype=int), rows, np.ones(3))
    assert (sums[0, 0], errors[0, 0]) == (1, 0)
    assert 0 < abs(rational(sums)[0, 1] - rational(rows)[:, 1].sum()) <= errors[0, 1]
    base, left, right = np.random.default_rng(0).normal(size=(3, 5, 5))
    sums, errors = add_product(base, left, right)
    exact = rational(base) + rational(left) @ rational(right)
    assert (np.abs(rational(sums) - exact) <= errors).all()


@pytest.mark.parametrize("activation", [*sorted(set(NAMES) - {"identity"}), "leaky_relu(-1)"])
@pytest.mark.parametrize("build", [random_network, random_graph])
def test_disguised_networks_come_back_to_their_size(activation, build):
    for seed in range(2):
        network = build((4, 9, 8, 7, 2), activation, seed)
        wider = disguise(plant_removable(network, seed), seed)
        for stored in (wider, store(wider)):
            result = ni.reduce(stored)
            assert result.network.widths == network.widths
            np.testing.assert_allclose(result.network(POINTS), network(POINTS), atol=1e-5)
        exact = ni.reduce(shuffle(plant_removable(network, seed, exact=True)), exact=True)
        assert exact.network.widths == network.widths
        assert exact.bound < 1e-11


@pytest.mark.parametrize("activation", ["relu", "leaky_relu(0.1)", "clipped_relu(6)"])
def test_the_bound_holds_in_exact_arithmetic(activation):
    for seed in range(4):
        network = random_graph((4, 5, 4, 2), activation, seed)
        wider = flip(split(plant_removable(network, seed), seed), seed, linear=True)
        for stored in (wider, store(rescale(wider, seed))):
            points = POINTS[:4] * [[0.01], [1], [3], [1e4]]
            truth, units = exact_outputs(stored, points), np.abs(points).max(axis=1, initial=1)
            merged = merge_clones(stored, linear=True, precision=stored.precision)
            for result in (
                merged,
                ni.reduce(stored, canonical=True),
                ni.reduce(stored, exact=True),
            ):
                gaps = np.abs(exact_outputs(result.network, points) - truth).max(axis=1)
                assert (gaps <= result.bound * units).all()
                assert result.bound < 1e-4


def test_copies_stored_in_bfloat16_merge_and_distinct_neurons_stay():
    network = random_network((30, 60, 40, 2))
    stored = store(disguise(network), ml_dtypes.bfloat16, BFLOAT16)
    assert ni.reduce(stored).network.widths == network.widths


def test_exact_forbids_clones_up_to_rounding():
    stored = store(rescale(split(random_network((4, 6, 1)))))
    assert ni.reduce(stored).neurons == 6
    assert ni.reduce(stored, exact=True).neurons == 8


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_huge_neurons_one_bit_apart_are_a_real_function(activation):
    rows = np.array([[1, 2], [3, 1], [3, 1], [3, 1]], dtype=np.float32)
    rows[2:, 0] = np.nextafter(np.float32(3), np.float32(4))
    outgoing = np.array([[1, 2.0**22, -(2.0**21), -(2.0**21)]], dtype=np.float32)
    network = Network.from_layers([rows, outgoing], None, activation, precision=FLOAT32)
    result = ni.reduce(network)
    assert (result.neurons, result.bound) == (3, 0)


@pytest.mark.parametrize(("other", "neurons"), [(4, 1), (0.1, 2)])
def test_what_a_cancelling_pair_leaves_is_judged_against_the_rest(other, neurons):
    outgoing = [[other, 20, np.nextafter(np.float32(-20), np.float32(0))]]
    weights = [[[1, 2], [2, 1], [2, 1]], outgoing]
    network = Network.from_layers(weights, None, "relu", precision=FLOAT32)
    assert ni.reduce(network).neurons == neurons


def test_what_huge_exact_clones_leave_is_not_flushed_away():
    rows, outgoing = [[1, 2], [1, 2], [3, 1]], [[2.0**24, 1 - 2.0**24, 1]]
    result = ni.reduce(Network.from_layers([rows, outgoing], None, "relu", precision=FLOAT32))
    assert result.network.output.weights[0].tolist() == [[1, 1]]


def test_a_ratio_of_five_thirds_cancels_exactly():
    network = Network.from_layers([[[3, 6], [5, 10]], [[5, -3]]], [[3, 5], None], "relu")
    result = ni.reduce(network, exact=True)
    assert (result.neurons, result.bound, result.minimal) == (0, 0, True)
    assert result.steps[0].scale == pytest.approx(5 / 3)


def test_cancelling_makes_constants_that_pass_through_layers():
    weights = [[[1.0], [1.0]], [[2.0, -2.0]], [[3.0]], [[4.0]]]
    network = Network.from_layers(weights, [[1, 1], [0.5], [0.25], [1]], "tanh")
    result = ni.reduce(network)
    assert result.network.widths == ()
    assert result.network([7.0])[0] == pytest.approx(4 * np.tanh(3 * np.tanh(0.5) + 0.25) + 1)


def test_clones_merge_across_layers():
    layers = (
        Layer("a", {INPUT: [[1.0, 2.0]]}, [1.0], "sigmoid"),
        Layer("b", {INPUT: [[-1.0, -2.0], [1.0, 0.0]], 0: [[0.0], [3.0]]}, [-1.0, 0.0], "sigmoid"),
        Layer("out", {1: [[2.0, 5.0]]}, [0.0]),
    )
    network = Network(2, layers)
    merged = merge_clones(network)
    assert str(merged.steps[0]) == "merged b[0], the opposite of a[0]"
    assert [field.tolist() for field in merged.destinations[1]] == [[0, 1], [0, 0], [-1, 1]]
    np.testing.assert_allclose(merged.network(POINTS[:, :2]), network(POINTS[:, :2]))
    assert merge_clones(network, symmetries=False).network.widths == (1, 2)


def test_destinations_give_every_original_preactivation():
    network = store(disguise(random_graph((4, 6, 5, 2))))
    merged = merge_clones(network, precision=FLOAT32)
    before, after = network.trace(POINTS)[0], merged.network.trace(POINTS)[0]
    for original, where in zip(before, merged.destinations, strict=True):
        rebuilt = [scale * after[layer][:, k] for layer, k, scale in zip(*where, strict=True)]
        np.testing.assert_allclose(np.transpose(rebuilt), original, atol=1e-5)


def test_a_softmax_ignores_a_neuron_that_feeds_all_logits_alike():
    network = Network.from_layers([np.eye(2), [[1, 2], [1, 3]]], None, "relu")
    assert ni.reduce(network).neurons == 2
    result = ni.reduce(replace(network, head="softmax"))
    assert (result.neurons, result.minimal) == (1, True)


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid", "clipped_relu", "gelu", "elu"])
@pytest.mark.parametrize("build", [random_network, random_graph])
def test_disguises_share_one_canonical_form(activation, build):
    network = build((4, 12, 9, 2), activation, 1)
    first, second = (
        ni.reduce(store(disguise(network, seed)), canonical=True).network for seed in (1, 2)
    )
    for a, b in zip(first.layers, second.layers, strict=True):
        np.testing.assert_allclose(a.bias, b.bias, atol=1e-5)
        for source, block in a.weights.items():
            np.testing.assert_allclose(block, b.weights[source], atol=1e-5)
    np.testing.assert_allclose(first(POINTS), network(POINTS), atol=1e-5)


def test_only_theorems_make_a_deep_network_minimal():
    for activation, minimal in (("tanh", True), ("relu", False), ("arctan", False)):
        network = random_network((3, 4, 4, 1), activation)
        assert ni.reduce(network).minimal is minimal
    assert not ni.reduce(
        store(split(plant_removable(random_network((3, 4, 4, 1), "tanh"))))
    ).minimal


def test_weights_at_the_ends_of_the_range_prove_nothing():
    rows = np.array([[1.0, 2.0], [1.0, 2.0]]) * [[2.0**-600], [2.0**400]]
    result = ni.reduce(Network.from_layers([rows, [[1, 1]]], None, "relu"))
    assert result.neurons == 1 or not result.minimal


def test_planted_neurons_leave_acas_xu(shared):
    network = ni.load(shared / "models/acas_1_1.onnx")
    for seed in range(5):
        wider = store(shuffle(plant_removable(network, seed), seed))
        assert (sum(wider.widths), ni.reduce(wider).neurons) == (348, 300)


@pytest.mark.parametrize(
    "options", [{"atol": 0.1}, {"box": (0, 1), "atol": -1}, {"timeout": np.nan}, {"box": (1, 0)}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ni.InputError):
        ni.reduce(random_network((2, 2, 1)), **options)


@pytest.mark.parametrize("seed", range(8))
def test_the_sizes_behind_the_bound_hold_everywhere(seed):
    network = random_network((2, 5, 5, 5, 2), rng=seed)
    points = (
        np.random.default_rng(seed).normal(size=(999, 2)) * np.geomspace(0.1, 1e3, 999)[:, None]
    )
    units, sizes = np.abs(points).max(axis=1, keepdims=True, initial=1), Draft(network).sizes
    for source, values in network.trace(points)[1].items():
        assert (np.abs(values) <= sizes[source] * units).all()


def test_a_large_negative_bias_does_not_make_a_relu_large(shared):
    network = ni.load(shared / "models" / "acas_1_1.nnet")
    assert Draft(network).sizes[0].max() < 102  # Its clipping layer has a bias of -60760.
    for seed in range(3):
        assert ni.reduce(store(shuffle(plant_removable(network, seed), seed))).neurons == 310


@pytest.mark.parametrize("seed", range(12))
def test_the_check_never_reports_more_than_the_proved_bound(seed):
    network = plant_removable(random_network((4, 30, 3), rng=seed), seed, exact=seed % 2 == 0)
    result = ni.reduce(network)
    assert result.steps
    assert result.observed <= result.bound
