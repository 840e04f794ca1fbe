"""Precision belongs to each tensor, and a small weight is excused only if its effect is small."""

from dataclasses import replace
from functools import partial
from itertools import cycle, permutations

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node
from safetensors.numpy import save_file

import netident as ni
from netident.comparison import Proof, Verdict, compare
from netident.comparison.checker.steps import CloneStep
from netident.network import BIAS, INPUT, Layer, Network, Precision
from netident.network.storage import BFLOAT16, FLOAT16
from tests.support.disguises import disguise, rescale, shuffle, store
from tests.support.networks import random_network
from tests.support.onnx_models import save_graph
from tests.support.pairs import assert_bound_holds, edited
from tests.support.planting import add_neurons

BF16 = ml_dtypes.bfloat16
SEEDS = pytest.mark.parametrize("seed", range(4))


def typed(network, weights, biases=None):
    """With each layer's tensors in the next of these types."""
    kinds = zip(network.layers, cycle(weights), cycle(biases or weights), strict=False)
    layers = [
        Layer(
            x.name,
            {s: w.astype(own) for s, w in x.weights.items()},
            x.bias.astype(of),
            x.activation,
        )
        for x, own, of in kinds
    ]
    return Network(network.n_inputs, tuple(layers))


def moved(network, index, share, seed):
    ((source, block),) = network.layers[index].weights.items()
    signs = np.random.default_rng(seed).choice([-1, 1], block.shape)
    return edited(network, index, weights={source: block * (1 + share * signs)})


def verdict(a, b, **options):
    """Also checks that the plain pairing passes the checker only where compare agrees."""
    found = compare(a, b, timeout=5, **options)
    if found.verdict is Verdict.EQUIVALENT:
        assert_bound_holds(a, b, found.bound)
    elif a.widths == b.widths and not options:
        assert not in_place(a).holds_for(a, b)
    return found.verdict


def in_place(network):
    count = len(network.layers)
    return Proof(
        steps=tuple(
            CloneStep(count + k, np.arange(width), k, np.arange(width), np.ones(width))
            for k, width in enumerate(network.widths)
        )
    )


@pytest.mark.parametrize("suffix", ["onnx", "npz", "safetensors", "nnet"])
@pytest.mark.parametrize(
    "claim",
    [
        Precision("float32", 1 / 16, 0.0),
        Precision("float32", 0, 9.0),
        BFLOAT16,
        Precision.of_decimals(3),
    ],
)
def test_a_file_cannot_widen_its_precision(suffix, claim, tmp_path):
    a = store(random_network((4, 16, 2)))
    ni.save(replace(store(moved(a, 0, 1e-3, 0)), precision=claim), path := tmp_path / f"b.{suffix}")
    assert verdict(a, ni.load(path)) is Verdict.DIFFERENT


@pytest.mark.parametrize("suffix", ["onnx", "npz", "nnet"])
@pytest.mark.parametrize(("dtype", "precision"), [(BF16, BFLOAT16), (np.float16, FLOAT16)])
@pytest.mark.parametrize("layout", [(1, 2, 1), (9, 30, 3)])
def test_a_wider_file_keeps_the_precision_of_its_numbers(
    suffix, dtype, precision, layout, tmp_path
):
    a = random_network(layout)
    ni.save(store(a, dtype, precision), path := tmp_path / f"b.{suffix}")
    assert ni.load(path).precision.name == precision.name
    assert verdict(a, ni.load(path)) is Verdict.EQUIVALENT


@SEEDS
def test_numbers_show_the_type_that_they_were_widened_from(seed):
    a = random_network((9, 30, 3), rng=seed)
    widened = typed(typed(a, [BF16]), [np.float32])
    assert {own.precision for layer in widened.roundings for own in layer.values()} == {BFLOAT16}
    assert verdict(a, widened) is Verdict.EQUIVALENT


@SEEDS
def test_a_fixed_point_grid_is_not_bfloat16(seed):
    rng = np.random.default_rng(seed)
    levels = [rng.integers(-255, 256, shape) for shape in [(30, 9), (3, 30)]]
    a = Network.from_layers([np.float32(x / 256) for x in levels], None, "relu")
    levels[1] += np.abs(levels[1]) > 200
    b = Network.from_layers([np.float32(x / 256) for x in levels], None, "relu")
    assert verdict(a, b) is Verdict.DIFFERENT


@SEEDS
@pytest.mark.parametrize("changed", [0, 2])
def test_a_coarse_tensor_loosens_no_other(seed, changed):
    a = store(random_network((4, 16, 16, 2), rng=seed))
    layers = [np.float32, BF16, np.float32]
    assert verdict(a, typed(a, layers)) is Verdict.EQUIVALENT
    assert verdict(a, typed(moved(a, changed, 1e-3, seed), layers)) is not Verdict.EQUIVALENT
    assert (
        verdict(a, typed(moved(a, changed, 1e-3, seed), [np.float32], [BF16])) is Verdict.DIFFERENT
    )


@SEEDS
@pytest.mark.parametrize(
    "types",
    [([BF16], [np.float32]), ([np.float32], [BF16]), ([BF16, np.float32],), ([np.float32, BF16],)],
)
def test_a_disguised_copy_in_mixed_precision(seed, types):
    a = store(random_network((6, 20, 20, 20, 3), rng=seed))
    assert verdict(a, typed(disguise(a, seed), *types)) is Verdict.EQUIVALENT


@SEEDS
@pytest.mark.parametrize(
    ("dtype", "small", "large"), [(np.float32, 2e-7, 1e7), (np.float64, 1e-16, 1e17)]
)
@pytest.mark.parametrize("key", [INPUT, BIAS])
def test_a_small_weight_ahead_of_a_large_one_counts(seed, dtype, small, large, key):
    base = random_network((3, 8, 1), rng=seed)

    def with_neuron(size):
        row, bias = [[1, 1, size * (key == INPUT)]], [size * (key == BIAS)]
        grown = add_neurons(base, 0, {INPUT: row}, bias, lambda _: [[large]])
        return typed(grown, [dtype])

    assert verdict(with_neuron(0), with_neuron(small)) is not Verdict.EQUIVALENT


@SEEDS
def test_a_weight_that_float16_flushes_counts_if_its_effect_is_large(seed):
    base = random_network((3, 8, 8, 1), rng=seed)

    def with_gain(gain):
        grown = add_neurons(base, 0, {INPUT: [[0, 0, 2e-8]]}, [0], lambda w: np.zeros((8, 1)))
        grown = add_neurons(grown, 1, {0: np.eye(9)[-1:] * gain}, [0], lambda _: [[gain]])
        return store(grown), typed(grown, [np.float16])

    assert verdict(*with_gain(1.0)) is Verdict.EQUIVALENT
    assert verdict(*with_gain(3e4)) is not Verdict.EQUIVALENT


@pytest.mark.parametrize("activation", ["relu", "tanh", "gelu"])
def test_the_checker_sees_a_cancelling_pair_that_a_proof_leaves_unmerged(activation):
    base = store(random_network((4, 10, 10, 2), activation))

    def with_pair(excess):
        # Off at every ordinary input, so that no sample shows it.
        columns = np.tile([2.0**20, excess - 2.0**20], (10, 1))
        return add_neurons(base, 0, {INPUT: np.ones((2, 4))}, [-1e5] * 2, lambda _: columns)

    assert in_place(with_pair(0)).holds_for(with_pair(0), with_pair(0))
    assert not in_place(with_pair(0)).holds_for(with_pair(0), with_pair(0.125 * 1e5 / 2**14))


@SEEDS
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize("units", [0.5, 2, 3.5, 10, 25, 60])
def test_a_replay_passes_nothing_that_compare_refutes(seed, dtype, units):
    a = typed(random_network((2, 4, 2), "tanh" if seed % 2 else "relu", rng=seed), [dtype])
    b = typed(moved(a, seed // 2, units * float(ml_dtypes.finfo(dtype).eps) / 2, seed), [dtype])
    assert compare(a, b).verdict is not Verdict.DIFFERENT or not in_place(a).holds_for(a, b)


def test_compare_asks_the_checker_before_it_says_equivalent(monkeypatch):
    a = random_network((3, 5, 2))
    monkeypatch.setattr(Proof, "check", lambda *_, **__: None)
    for options in ({}, {"atol": 1.0}, {"exact": True}):
        assert compare(a, shuffle(a), timeout=0, **options).verdict is Verdict.UNDECIDED


def as_nnet(network, style, path):
    sizes = [network.n_inputs, *network.widths, network.n_outputs]
    lines = [
        f"{len(network.layers)},{sizes[0]},{sizes[-1]},{max(sizes)}",
        ",".join(map(str, sizes)),
    ]
    lines += "00000"
    for index, layer in enumerate(network.layers):
        rows = (*layer.weights[index - 1], *layer.bias[:, None])
        lines += [",".join(map(style, row.tolist())) for row in rows]
    path.write_text("\n".join(lines) + "\n")
    return ni.load(path)


@SEEDS
@pytest.mark.parametrize(
    ("style", "name"),
    [
        ("{:.5f}".format, "5 decimals"),
        (lambda x: repr(round(x, 5)), "5 decimals"),
        ("{:.5e}".format, "6 digits"),
        ("{:g}".format, "6 digits"),
    ],
)
def test_text_has_the_precision_that_it_is_written_in(seed, style, name, tmp_path):
    a = store(rescale(random_network((2, 25, 25, 1), rng=seed), seed, low=0.3, high=1))
    b = as_nnet(shuffle(a), style, tmp_path / "b.nnet")
    assert (b.precision.name, verdict(a, b)) == (name, Verdict.EQUIVALENT)
    ni.save(b, tmp_path / "b.onnx", dtype="float32")
    assert verdict(a, ni.load(tmp_path / "b.onnx")) is Verdict.EQUIVALENT
    changed = as_nnet(moved(a, 1, 0.01, seed), style, tmp_path / "c.nnet")
    assert verdict(a, changed) is Verdict.DIFFERENT


def test_fixed_decimals_do_not_excuse_the_loss_of_a_whole_layer(tmp_path):
    a = random_network((2, 25, 1))
    a = edited(a, 0, weights={INPUT: 1e-6 * a.layers[0].weights[INPUT]})
    assert verdict(a, as_nnet(a, "{:.5f}".format, tmp_path / "b.nnet")) is not Verdict.EQUIVALENT


@SEEDS
def test_a_mean_that_cancels_a_bias_is_no_difference_and_hides_none(seed, tmp_path):
    rng = np.random.default_rng(seed)
    W, V = (np.float32(rng.normal(size=shape)) for shape in [(3, 8), (8, 2)])
    bias, mean, gain = (np.float32(rng.normal(at, size=8)) for at in (1000, 1000, 0))
    nodes = [
        make_node("Gemm", ["x", "W", "bias"], ["z"]),
        make_node("Sub", ["z", "mean"], ["c"]),
        make_node("Mul", ["c", "gain"], ["n"]),
        make_node("Tanh", ["n"], ["h"]),
        make_node("MatMul", ["h", "V"], ["y"]),
    ]
    a = ni.load(
        save_graph(tmp_path / "a.onnx", nodes, 3, W=W, V=V, bias=bias, mean=mean, gain=gain)
    )
    folded = Network.from_layers([(W * gain).T, V.T], [bias * gain - mean * gain, None], "tanh")
    assert verdict(a, folded) is not Verdict.DIFFERENT
    exact = edited(folded, 0, bias=(bias - mean) * gain)
    assert verdict(a, exact) is Verdict.EQUIVALENT
    shifted = edited(folded, 0, bias=exact.layers[0].bias.astype(np.float32) + np.float32(2e-4))
    assert verdict(a, shifted) is not Verdict.EQUIVALENT


@SEEDS
@pytest.mark.parametrize("spread", [3e-7, 3e-6, 3e-5])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_duplicates_and_nearly_parallel_neurons_keep_their_partners(seed, spread, activation):
    rng = np.random.default_rng(seed)
    a = random_network((1, 128, 128, 128, 1), activation, rng=seed)
    slopes, bias = a.layers[0].weights[INPUT].copy(), a.layers[0].bias.copy()
    if activation == "tanh":
        slopes[30:90] = 1 + spread * rng.normal(size=(60, 1))
    bias[:30], bias[30:90] = 0, slopes[30:90, 0] * (0.7 + spread * rng.normal(size=60))
    a = store(edited(a, 0, weights={INPUT: slopes}, bias=bias))
    assert compare(a, store(disguise(a, seed)), timeout=0).verdict is Verdict.EQUIVALENT


def test_groups_do_not_depend_on_the_order_of_files(tmp_path):
    a = store(random_network((3, 8, 8, 2)))
    changed, f32 = moved(a, 0, 2e-3, 0), np.float32
    for family in (
        [typed(a, [BF16]), typed(a, [f32]), typed(changed, [f32])],
        [typed(a, [BF16, f32, f32]), typed(a, [f32], [BF16]), typed(changed, [f32], [BF16])],
    ):
        paths = [tmp_path / f"{name}.safetensors" for name in "abc"]
        for network, path in zip(family, paths, strict=True):
            tensors = {}
            for layer, own in zip(network.layers, network.roundings, strict=True):
                for key, tensor in layer.tensors.items():
                    name, shape = ("bias", -1) if key == BIAS else ("weight", tensor.shape)
                    dtype = BF16 if own[key].precision == BFLOAT16 else f32
                    tensors[f"{layer.name}.{name}"] = tensor.reshape(shape).astype(dtype)
            save_file(tensors, path)
        read = partial(ni.load, activation="relu")
        found = {frozenset(ni.group_files(x, read=read).groups) for x in permutations(paths)}
        ((*groups,),) = found
        assert not any(set(paths[1:]) <= set(group) for group in groups)


def test_a_numpy_tolerance_is_a_number_like_any_other():
    a = random_network((12, 8, 1))
    b = edited(a, 0, weights={INPUT: a.layers[0].weights[INPUT].round(1)})
    messages = {
        compare(a, b, box=(-1, 1), atol=kind(0.75)).message
        for kind in (float, np.float64, np.float32)
    }
    assert len(messages) == 1


@SEEDS
def test_fixed_decimals_are_judged_on_the_box_asked_about(seed, tmp_path):
    a = random_network((3, 8, 1), rng=seed)
    a = edited(a, 0, weights={INPUT: a.layers[0].weights[INPUT].clip(-1, 1) * [4e-6, 1, 1]})
    b = as_nnet(a, "{:.5f}".format, tmp_path / "b.nnet")
    assert compare(a, b, box=(-1, 1)).verdict is Verdict.EQUIVALENT
    assert compare(a, b, box=([0, -1, -1], [1e7, 1, 1]), timeout=0).proof is None


@SEEDS
@pytest.mark.parametrize("style", ["{:.5f}".format, lambda x: repr(round(x, 5))])
def test_faded_neurons_in_fixed_decimals_and_then_in_float32(seed, style, tmp_path):
    a = random_network((6, 24, 12, 2), rng=seed)
    fading = np.where(np.arange(24) % 2, 1.0, np.geomspace(1e-9, 1e-4, 24))
    first, second = a.layers[:2]
    a = edited(
        a, 0, weights={INPUT: first.weights[INPUT] * fading[:, None]}, bias=first.bias * fading
    )
    a = store(edited(a, 1, weights={0: second.weights[0] * fading}))
    b = as_nnet(a, style, tmp_path / "b.nnet")
    ni.save(b, tmp_path / "c.onnx", dtype="float32")
    assert verdict(a, b) is verdict(b, ni.load(tmp_path / "c.onnx")) is Verdict.EQUIVALENT
