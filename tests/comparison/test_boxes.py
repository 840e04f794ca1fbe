import json
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from netident import load, reduce
from netident.comparison import Proof, Verdict, compare
from netident.comparison.mapping.resemblance import pair_on_box
from netident.network import INPUT, Network, as_box
from netident.network.storage import FLOAT16
from tests.support.disguises import disguise, flip, store
from tests.support.networks import random_graph, random_network
from tests.support.pairs import assert_bound_holds, edited, perturbed, quantised
from tests.support.planting import add_neurons

GRID = np.stack(np.meshgrid(*[np.linspace(-1, 1, 151)] * 2), axis=-1).reshape(-1, 2)


@pytest.mark.parametrize(
    ("activation", "head"),
    [
        ("relu", None),
        ("tanh", None),
        ("gelu", None),
        ("clipped_relu", None),
        ("relu", "log_softmax"),
        ("sigmoid", "softmax"),
    ],
)
def test_a_quantised_copy_on_both_sides_of_its_true_gap(activation, head):
    a = replace(random_graph((2, 12, 12, 3), activation), head=head)
    b = disguise(quantised(a))
    gap = np.abs(a(GRID) - b(GRID)).max()
    atol = 1.1 * gap
    within = compare(a, b, box=(-1, 1), atol=atol, timeout=600)
    assert within.verdict is Verdict.EQUIVALENT
    assert gap <= within.bound <= atol
    beyond = compare(a, b, box=(-1, 1), atol=0.9 * gap, timeout=600)
    assert beyond.verdict is Verdict.DIFFERENT
    assert np.abs(beyond.witness).max() <= 1
    assert np.abs(a(beyond.witness) - b(beyond.witness)).max() > 0.9 * gap


def test_the_difference_is_bounded_and_not_each_network():
    a = random_network((40, 60, 60, 1))
    b = disguise(quantised(a, bits=20))
    comparison = compare(a, b, box=(-0.5, 0.5), atol=1e-3, timeout=0)
    assert comparison.verdict is Verdict.EQUIVALENT


def test_a_neuron_matters_only_in_the_boxes_where_it_fires():
    a = random_network((6, 8, 2))
    b = add_neurons(a, 0, {INPUT: np.ones((1, 6))}, [-5.99], lambda block: np.ones((2, 1)))
    assert compare(a, b, box=(-1, 0.9)).verdict is Verdict.EQUIVALENT
    assert compare(a, b, box=(-1, 1)).verdict is Verdict.DIFFERENT
    assert compare(a, b, box=(-1, 1), atol=0.02).verdict is Verdict.EQUIVALENT
    assert compare(a, b, box=(-1, 1), atol=0.005).verdict is Verdict.DIFFERENT


def test_a_spike_that_no_gradient_leads_to():
    a = Network.from_layers([[[0.0]]], None, [])
    b = Network.from_layers(
        [[[1.0]] * 3, [[1e6, -2e6, 1e6]]], [-0.3 - 1e-6 * np.arange(3), [0]], "relu"
    )
    comparison = compare(a, b, box=(-1, 1), atol=0.5, timeout=600)
    assert comparison.witness == pytest.approx([0.300001], abs=1e-6)


def test_a_rounded_copy_is_not_within_a_finer_tolerance():
    a = random_network((3, 8, 2))
    assert compare(a, store(a), box=(-1, 1), atol=1e-10).verdict is Verdict.DIFFERENT
    assert compare(a, store(a), box=(-100, 100)).bound <= 100.01 * compare(a, store(a)).bound


def test_a_box_alone_gets_a_bound_that_is_worth_reading():
    a = random_network((4, *[16] * 8, 2))
    on_all_inputs, on_the_box = compare(a, store(a)), compare(a, store(a), box=(-0.2, 0.2))
    assert on_the_box.sampled_gap <= on_the_box.bound < on_all_inputs.bound / 100
    coarse = compare(a, quantised(a), box=(-0.05, 0.05))
    assert coarse.verdict is Verdict.DIFFERENT
    assert coarse.gap <= coarse.bound < 5 * coarse.sampled_gap


@pytest.mark.parametrize("seed", range(6))
def test_a_copy_that_was_reduced_on_the_box_is_proved_there(seed):
    """Some neurons are linear on the box for reasons that only cutting at others shows."""
    rng, box = np.random.default_rng(seed), (-0.2, 0.2)
    weights = [rng.normal(size=shape) / 4 for shape in [(14, 24), (14, 14), (2, 14)]]
    a = Network.from_layers(weights, [0.6 * rng.normal(size=n) for n in (14, 14, 2)], "relu")
    comparison = compare(a, reduce(a, box=box).network, box=box, timeout=120)
    assert comparison.verdict is Verdict.EQUIVALENT


@pytest.mark.parametrize("hide", [lambda network: network, disguise])
def test_partners_are_found_on_a_box_where_many_neurons_look_alike(hide):
    a, box = random_network((2, *[24] * 6, 1)), (0.3, 0.32)
    comparison = compare(a, hide(quantised(a)), box=box, atol=1e-12, timeout=0)
    assert comparison.gap <= comparison.bound < 2 * comparison.sampled_gap


def test_a_gap_just_above_float64_rounding_is_a_difference():
    a = random_network((3, 8, 2))
    b = edited(a, 1, bias=a.output.bias + 5e-12)
    assert compare(a, b, box=(-1, 1)).verdict is Verdict.DIFFERENT


def test_fixed_inputs_and_single_points():
    a = random_network((3, 8, 2))
    b = edited(a, 0, weights={INPUT: a.layers[0].weights[INPUT] * [1, 1, 5]})
    assert compare(a, b, box=([-1, -1, 0], [1, 1, 0]), atol=1e-9).verdict is Verdict.EQUIVALENT
    assert compare(a, b, box=(0, 0), atol=1e-9).verdict is Verdict.EQUIVALENT
    assert compare(a, b, box=(0.1, 0.1), atol=1e-9).verdict is Verdict.DIFFERENT


def test_unrelated_networks_are_bounded_to_their_true_gap():
    a, b = random_network((2, 5, 2)), random_network((2, 4, 2), rng=1)
    gap = np.abs(a(GRID) - b(GRID)).max()
    assert gap <= compare(a, b, box=(-1, 1), atol=1.02 * gap, timeout=600).bound <= 1.02 * gap
    assert compare(a, b, box=(-1, 1), atol=0.98 * gap, timeout=600).gap > 0.98 * gap


def test_a_proof_on_a_box_is_replayed(tmp_path):
    a = random_network((2, 8, 1), "tanh")
    b = quantised(a)
    compare(a, b, box=(-1, 1), atol=0.05).proof.save(tmp_path / "p.json")
    proof = Proof.load(tmp_path / "p.json")
    assert proof.check(a, b) <= 0.05
    assert replace(proof, atol=1e-6).check(a, b, timeout=0.05) is None
    first_version = json.loads((tmp_path / "p.json").read_text()) | {"version": 1}
    del first_version["same_class"]
    (tmp_path / "p.json").write_text(json.dumps(first_version))
    assert Proof.load(tmp_path / "p.json").check(a, b) == proof.check(a, b)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_a_recovered_copy_is_within_a_tolerance_on_all_inputs(activation, tmp_path):
    a = random_network((20, 30, 3), activation)
    b = flip(disguise(perturbed(a, 1e-9)), linear=True)
    comparison = compare(a, b, atol=1e-6)
    assert "all inputs, to within 1e-06 * max(1, |x|_inf)" in comparison.message
    assert_bound_holds(a, b, comparison.bound)
    comparison.proof.save(tmp_path / "p.json")
    proof = Proof.load(tmp_path / "p.json")
    assert proof.check(a, b) <= 1e-6
    assert not proof.holds_for(perturbed(a, 1e-7, 1), b)
    assert not replace(proof, atol=None).holds_for(a, b)
    assert 1e-8 < compare(a, b, box=(-50, 50), atol=1e-4, timeout=0).bound <= 1e-4
    beyond = compare(a, b, atol=1e-10)
    assert beyond.gap > 1e-10 * np.abs(beyond.witness).max(initial=1)


def test_running_out_of_time_reports_both_sides():
    a = random_network((30, 40, 40, 1), "tanh")
    comparison = compare(a, quantised(a), box=(-3, 3), atol=0.3, timeout=0)
    assert comparison.verdict is Verdict.UNDECIDED
    assert 0 < comparison.gap < 0.3 < comparison.bound < np.inf


def test_the_bound_keeps_falling_where_only_the_copy_has_a_kink(shared):
    """It would stall at 0.0058 on the stale bounds of neurons that no longer bend."""
    a = load(shared / "models" / "acas_1_1.onnx")
    b, rng = store(a, np.float16, FLOAT16), np.random.default_rng(0)
    box = as_box(([-0.3035, -0.0095, 0.4934, 0.3, 0.3], [-0.2986, 0.0095, 0.5, 0.5, 0.5]), 5)
    rounds = pair_on_box(a, b, box, rng, atol=0.005).rounds(a, b, np.inf)
    assert min(x.bound for x in islice(rounds, 150)) <= 0.005
