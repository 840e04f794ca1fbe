from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from netident.activations import NAMES
from netident.comparison import Verdict, compare
from netident.formats import load
from netident.network import FLOAT32, INPUT, Layer, Network
from netident.network.storage import BFLOAT16, FLOAT16
from tests.support.disguises import disguise, flip, plant_removable, rescale, shuffle, split, store
from tests.support.networks import random_graph, random_network
from tests.support.pairs import assert_bound_holds, edited, perturbed
from tests.support.planting import add_neurons, plant_huge_pair


def proved(a, b, **options):
    comparison = compare(a, b, timeout=0, **options)
    assert comparison.verdict is Verdict.EQUIVALENT, comparison
    assert comparison.proof.check(a, b) <= comparison.bound * (1 + 1e-9)
    assert comparison.exact == (comparison.bound == 0)
    assert_bound_holds(a, b, comparison.bound)
    return comparison


@pytest.mark.parametrize("activation", NAMES)
def test_every_activation_through_every_disguise(activation):
    a = store(random_graph((4, 7, 6, 5, 3), activation, 1))
    b = store(flip(disguise(plant_removable(a, 2), 3), 4, linear=True))
    assert proved(a, b).bound < 1e-3
    assert proved(b, a).bound < 1e-3


@pytest.mark.parametrize(
    ("dtype", "precision"), [(np.float16, FLOAT16), (ml_dtypes.bfloat16, BFLOAT16)]
)
@pytest.mark.parametrize("layout", [(20, 600, 30, 4), (1, 100, 100, 1)])
def test_a_copy_in_half_precision(layout, dtype, precision):
    a = store(random_network(layout, "relu"))
    comparison = proved(a, store(a, dtype, precision))
    assert precision.name in comparison.message
    assert not comparison.exact


def test_a_disguised_copy_in_bfloat16():
    a = random_network((20, 600, 30, 4), "relu")
    proved(a, store(disguise(a), ml_dtypes.bfloat16, BFLOAT16))


@pytest.mark.parametrize("activation", ["relu", "tanh", "gelu"])
def test_moves_that_round_nothing_are_exact(activation):
    a = store(random_network((300, 600, 400, 3), activation))
    assert proved(a, shuffle(flip(a), 1)).exact


def test_a_scale_that_no_float_holds_is_exact():
    a = Network.from_layers([[[3.0, 6.0]], [[1.0]]], [[-9.0], [2.0]], "relu")
    b = Network.from_layers([[[1.0, 2.0]], [[3.0]]], [[-3.0], [2.0]], "relu")
    assert proved(a, b).exact
    assert proved(b, a, exact=True).exact


def test_rounding_is_not_called_exact():
    a = Network.from_layers([[[3.0]], [[1 / 3]]], None, "relu")
    b = Network.from_layers([[[1.0]], [[1.0]]], None, "relu")
    assert not proved(a, b).exact


def test_a_linear_remainder_moved_between_neurons():
    # The weighted normals sum to zero, so all three neurons can turn round at once.
    normals, outgoing = np.array([[1.0, 0.0], [0.0, 1.0], [-1.0, -1.0]]), np.ones((1, 3))
    a = Network.from_layers([normals, outgoing], [[1.0, 2.0, 3.0], [0.0]], "relu")
    b = Network.from_layers([-normals, outgoing], [[-1.0, -2.0, -3.0], [6.0]], "relu")
    assert proved(a, b).exact


def test_a_cancelling_pair_is_a_linear_term():
    a = Network.from_layers([[[1.0], [-1.0], [1.0]], [[1, -1, 1]]], [[0, 0, -1], [0]], "relu")
    b = Network.from_layers([[[1.0], [-1.0]], [[2, -1]]], [[-1, 1], [1]], "relu")
    assert proved(a, b).exact


def test_tanh_written_as_sigmoid():
    a = random_network((5, 8, 2), "tanh")
    (first, second), outgoing = a.layers, a.layers[1].weights[0]
    b = Network.from_layers(
        [2 * first.weights[INPUT], 2 * outgoing],
        [2 * first.bias, second.bias - outgoing.sum(axis=1)],
        "sigmoid",
    )
    assert proved(a, flip(b)).bound < 1e-10


def test_a_leaky_slope_stored_in_two_precisions():
    a = random_network((5, 8, 8, 2), "leaky_relu(0.1)")
    b = store(random_network((5, 8, 8, 2), f"leaky_relu({float(np.float32(0.1))})"))
    assert 0 < proved(a, disguise(b)).bound < 1e-4


def test_a_leaky_relu_written_as_two_relus():
    a = Network.from_layers([[[2.0, 1.0]], [[1.0]]], [[1.0], [0.0]], "leaky_relu(0.25)")
    b = Network.from_layers([[[2, 1], [-2, -1]], [[1, -0.25]]], [[1, -1], [0]], "relu")
    assert proved(a, b).exact


def test_a_clip_written_as_two_smaller_clips():
    a = Network.from_layers([[[1.0]], [[1.0]]], None, "clipped_relu")
    b = Network.from_layers([[[2.0], [2.0]], [[0.5, 0.5]]], [[0, -1], [0]], "clipped_relu")
    assert proved(a, b).exact


@pytest.mark.parametrize("head", ["softmax", "log_softmax"])
def test_a_shift_before_a_softmax(head):
    a = replace(random_network((5, 8, 4)), head=head)
    last = a.output
    shifted = edited(a, 1, weights={0: last.weights[0] + np.arange(8)}, bias=last.bias + 3)
    assert proved(a, shifted).bound < 1e-10
    assert compare(replace(a, head=None), replace(shifted, head=None)).verdict is Verdict.DIFFERENT


def test_batch_normalisation_folded_in_float32():
    rng, a = np.random.default_rng(0), store(random_network((30, 200, 3), "tanh"))
    gain, mean, shift = rng.normal(size=(3, 200)).astype(np.float32)
    variance = rng.uniform(0.1, 2, 200).astype(np.float32)

    def folded(dtype):
        scale = gain.astype(dtype) / np.sqrt(variance.astype(dtype))
        weights, bias = a.layers[0].weights[INPUT].astype(dtype), a.layers[0].bias.astype(dtype)
        return edited(
            a, 0, weights={INPUT: scale[:, None] * weights}, bias=scale * (bias - mean) + shift
        )

    proved(folded(np.float64), folded(np.float32))


def test_depth_padded_with_layers_that_change_nothing():
    a = random_network((4, 6, 2))
    hidden, output = a.layers
    layers = hidden, Layer("pass", {0: 3 * np.eye(6)}, np.zeros(6), "relu")
    b = Network(4, (*layers, Layer("out", {1: output.weights[0] / 3}, output.bias)))
    proved(a, b)


def test_a_neuron_that_can_never_fire_is_dead():
    a = random_network((4, 6, 5, 2))
    b = add_neurons(a, 1, {0: -np.ones((1, 6))}, [-0.1], lambda block: np.ones((2, 1)))
    assert proved(a, b).exact


def test_nearly_parallel_rows_keep_their_own_partners():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=8) + 1e-5 * rng.normal(size=(400, 8))
    a = Network.from_layers([rows, rng.normal(size=(2, 400))], None, "relu", precision=FLOAT32)
    proved(a, store(disguise(a)))


def test_errors_do_not_derail_the_matching_at_depth():
    a = store(random_network((6, *[12] * 60, 2), "leaky_relu(0.3)"))
    proved(a, store(disguise(a)))


def test_an_ill_conditioned_network_equals_its_own_shuffle():
    a = plant_huge_pair(store(random_network((4, 6, 2))), 0)
    assert proved(a, shuffle(a)).exact


@pytest.mark.parametrize("layout", [(3, 2), (3, 0, 2), (1, 1, 1, 1), (2, 3, 600)])
@pytest.mark.parametrize("last", ["identity", "tanh"])
def test_odd_shapes(layout, last):
    with np.errstate(divide="ignore"):
        a = random_network(layout, ["relu"] * (len(layout) - 2) + [last])
    assert proved(a, shuffle(a)).exact
    proved(a, store(rescale(a)))


def test_reference_models_against_disguised_copies(shared):
    for seed, path in enumerate(sorted((shared / "models").glob("*_*"))):
        a = load(path)
        proved(a, store(disguise(a, seed)))


def test_a_recovered_copy_shows_its_largest_weight_difference():
    a = random_network((5, 8, 2))
    b = rescale(shuffle(edited(a, 1, bias=a.output.bias + 1e-9)))
    comparison = compare(a, b)
    assert comparison.verdict is Verdict.DIFFERENT
    assert comparison.weight_difference == pytest.approx(1e-9, rel=1e-3)
    assert "Largest weight difference after aligning: 1e-09" in str(comparison)
    noisy = compare(a, rescale(shuffle(perturbed(a, 1e-9))))
    assert noisy.notes[0].startswith("Every neuron has a close partner")
    assert not noisy.orphans
    assert compare(a, split(a)).weight_difference is None


def test_a_loose_bound_is_set_beside_the_gap_on_random_inputs():
    a = random_network((5, *[50] * 6, 5))
    comparison = compare(a, store(a))
    assert 0 < comparison.sampled_gap < 1e-5 < comparison.bound
    assert f"the largest gap is {comparison.sampled_gap:.2g}" in str(comparison)


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid"])
@pytest.mark.parametrize("seed", range(3))
def test_neurons_that_bfloat16_makes_alike_do_not_derail_the_matching(activation, seed):
    a = random_network((1, 200, 30, 1), activation, rng=seed)
    b = store(rescale(shuffle(a, seed), seed), ml_dtypes.bfloat16, BFLOAT16)
    assert compare(a, b, timeout=0).verdict is Verdict.EQUIVALENT
