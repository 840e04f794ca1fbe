import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from netident.comparison import Verdict, compare
from netident.errors import InputError
from netident.formats import load
from netident.network import FLOAT32, INPUT, Network, Precision
from netident.network.storage import BFLOAT16
from tests.support.disguises import disguise, rescale, store
from tests.support.networks import random_graph, random_network
from tests.support.pairs import edited, perturbed
from tests.support.planting import add_neurons, plant_huge_pair, plant_rare


def refuted(a, b, **options):
    comparison = compare(a, b, timeout=600, **options)
    assert comparison.verdict is Verdict.DIFFERENT, comparison
    gap = np.abs(a(comparison.witness) - b(comparison.witness))[comparison.output]
    assert gap == pytest.approx(comparison.gap, rel=1e-6)
    assert gap > 0
    assert comparison.proof is None
    return comparison


@pytest.mark.parametrize("activation", ["relu", "gelu", "tanh", "sigmoid"])
@pytest.mark.parametrize("layer", [0, 1, 2])
def test_a_rarely_firing_neuron_is_found_and_named(activation, layer):
    a = store(random_graph((30, 20, 20, 20, 3), activation, layer))
    b = store(disguise(plant_rare(a, layer)))
    comparison = refuted(a, b)
    assert np.abs(comparison.witness).max() <= 32
    assert comparison.notes[0].startswith(f"B has one neuron in fc{layer + 1} with no partner")
    assert len(comparison.notes) == 1
    assert refuted(b, a).notes[0].startswith("A has one neuron")


def test_a_neuron_that_fires_in_one_corner_of_many_inputs():
    a, rng = random_network((500, 30, 2)), np.random.default_rng(1)
    row = rng.choice([-1.0, 1.0], (1, 500))
    b = add_neurons(a, 0, {INPUT: row}, [-499.5], lambda block: np.ones((2, 1)))
    assert np.array_equal(refuted(a, b).witness, row[0])


def test_a_final_relu_that_random_inputs_never_show():
    a = random_network((200, 30, 1))
    a = edited(a, 1, bias=[5.5])
    b = edited(a, 1, activation="relu")
    points = np.random.default_rng(0).normal(size=(20_000, 200))
    assert np.array_equal(a(points), b(points))
    assert refuted(a, b).notes == ("B ends in a ReLU and A does not.",)


def test_a_missing_softmax():
    a = random_network((3, 5, 3))
    assert refuted(replace(a, head="softmax"), a).notes == ("A ends in a softmax and B does not.",)


@pytest.mark.parametrize("layer", [0, 1, 5])
@pytest.mark.parametrize("size", [1e5, 1e7])
def test_two_huge_neurons_one_bit_apart(layer, size):
    a = store(random_network((4, *[10] * 6, 2), "leaky_relu(0.2)"))
    b = plant_huge_pair(a, layer, size=size)
    assert "only nearly a clone" in refuted(a, b).notes[0]
    refuted(b, a)


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "clipped_relu"])
def test_two_steep_steps_one_bit_apart_differ_in_a_thin_slab(activation):
    a = store(random_network((4, 6, 2), activation))
    assert refuted(a, plant_huge_pair(a, 0, size=1e6)).gap > 1e-3


def test_a_neuron_that_fires_only_far_away_gets_the_nearest_witness():
    a = random_network((3, 6, 2))
    b = add_neurons(a, 0, {INPUT: np.ones((1, 3))}, [-3e8], lambda block: np.ones((2, 1)))
    assert 1e8 < np.abs(refuted(a, b).witness).max() < 2e8


def test_two_huge_float64_neurons_one_bit_apart():
    a = random_network((4, 6, 2))
    b = plant_huge_pair(a, 0, size=1e15, dtype=np.float64)
    assert compare(a, b, timeout=600).verdict is Verdict.DIFFERENT


def test_an_exactly_cancelling_huge_pair_does_not_excuse_one_that_is_a_bit_apart():
    b = plant_huge_pair(store(random_network((4, 6, 2))), 0)
    rows = b.layers[0].weights[INPUT].copy()
    rows[-1] = rows[-2]
    assert compare(edited(b, 0, weights={INPUT: rows}), b, timeout=0).proof is None


def test_a_small_weight_beside_a_huge_one():
    a = Network.from_layers([[[1e9, 1.0], [1.0, 1.0]], [[1, 1]]], None, "relu", precision=FLOAT32)
    b = edited(a, 0, weights={INPUT: [[1e9, 2.0], [1.0, 1.0]]})
    assert compare(a, b, timeout=0).proof is None


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_extreme_scales_hide_nothing(size):
    a = random_network((3, 4, 2))
    b = edited(a, 1, weights={0: 1.5 * a.output.weights[0]})
    a, b = (rescale(network, low=size, high=size) for network in (a, b))
    refuted(a, b)


def test_a_faint_neuron_is_not_bfloat16_rounding():
    a = store(random_network((8, 50, 2)), ml_dtypes.bfloat16, BFLOAT16)
    b = add_neurons(a, 0, {INPUT: np.ones((1, 8))}, [0.0], lambda block: np.full((2, 1), 1e-4))
    assert compare(a, b, timeout=0).proof is None


def test_a_wild_precision_excuses_nothing():
    wild = Precision("wild", relative=1, absolute=9)
    a, b = (replace(random_network((3, 4, 2), rng=k), precision=wild) for k in (0, 1))
    assert compare(a, b, timeout=0).proof is None


def test_independent_bfloat16_networks():
    a, b = (
        store(random_network((64, 256, 64), rng=k), ml_dtypes.bfloat16, BFLOAT16) for k in (0, 1)
    )
    refuted(a, b)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_a_difference_is_certified_at_great_depth(activation):
    a = random_network((8, *[48] * 40, 2), activation)
    refuted(a, edited(a, 40, bias=a.output.bias + 1e-6))


def test_rounding_counts_when_the_weights_are_taken_as_exact():
    a = random_network((4, 6, 2))
    comparison = refuted(a, store(a), exact=True)
    assert comparison.gap < 1e-3


def test_equal_functions_with_different_forms_stay_undecided():
    # relu(relu(x) - 1) = relu(x - 1), which no pairing of neurons shows.
    a = Network.from_layers([[[1.0]], [[1.0]], [[1.0]]], [[0], [-1], [0]], "relu")
    b = Network.from_layers([[[1.0]], [[1.0]]], [[-1], [0]], "relu")
    comparison = compare(a, b)
    assert comparison.verdict is Verdict.UNDECIDED
    assert comparison.witness is comparison.proof is None
    assert comparison.gap < 1e-9
    assert "Matched 0 of" in str(comparison)
    with pytest.raises(TypeError, match="three answers"):
        bool(comparison)


def test_the_same_seed_gives_the_same_witness():
    a, b = random_network((4, 6, 2)), random_network((4, 6, 2), rng=1)
    assert np.array_equal(refuted(a, b).witness, refuted(a, b).witness)


def test_reference_models_with_a_planted_neuron(shared):
    for name in ("acas_1_1.onnx", "mnist_leaky.onnx", "mnist_sigmoid.h5", "mlperf_ad01_bn.h5"):
        a = load(shared / "models" / name)
        refuted(a, store(disguise(plant_rare(a, len(a.hidden) // 2, samples=200))))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"atol": -1, "box": (0, 1)}, "not negative"),
        ({"atol": np.nan, "box": (0, 1)}, "finite"),
        ({"atol": 1, "box": (0, 1), "exact": True}, "only one"),
        ({"box": (1, 0)}, "empty"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_bad_options(options, complaint):
    a = random_network((2, 3, 1))
    with pytest.raises(InputError, match=complaint):
        compare(a, a, **options)


def test_things_that_cannot_be_compared():
    with pytest.raises(InputError, match="2 inputs to 1 outputs"):
        compare(random_network((2, 3, 1)), random_network((3, 3, 1)))
    with pytest.raises(InputError, match=r"netident\.load"):
        compare("a.onnx", "b.onnx")


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_a_huge_cancelling_pair_in_both_networks_hides_no_change(activation):
    base, rows = store(random_network((4, 10, 10, 2), activation)), {INPUT: np.ones((2, 4))}

    def with_pair(excess):
        columns = np.tile([2.0**20, excess - 2.0**20], (10, 1))
        return add_neurons(base, 0, rows, [0, 0], lambda _: columns)

    assert compare(with_pair(0), with_pair(1), timeout=0).verdict is not Verdict.EQUIVALENT


def test_weights_on_an_input_in_huge_units_are_not_negligible():
    base = random_network((4, 10, 2))
    block = base.layers[0].weights[INPUT]
    a, b = (edited(base, 0, weights={INPUT: block * [size, 1, 1, 1]}) for size in (1e-18, 3e-18))
    refuted(a, b)


def test_a_near_copy_is_offered_a_tolerance_that_is_then_proved():
    a = random_network((20, 30, 3))
    b = disguise(perturbed(a, 1e-9))
    atol = float(re.search(r"--atol (\S+) would pass", str(compare(a, b)))[1])
    assert atol < 1e-6
    assert compare(a, b, atol=atol).verdict is Verdict.EQUIVALENT
