"""Attributes and versions of single operators, against onnxruntime or the specification."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from netident.errors import InputError
from netident.formats import load, save
from netident.formats.onnx import spelling
from netident.network import Network
from tests.support.onnx_models import assert_matches_runtime, sample_rows, write_model

ROWS = "(float[N,4] x) => (float[N,?] y)"
IMAGE = "(float[N,2,5,4] x) => (float[N,?,?,?] y)"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("seed", range(40))
def test_average_pooling(seed, path):
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    taps, strides = rng.integers(1, 4, (2, rank))
    settings = {"kernel_shape": taps, "strides": strides, "count_include_pad": rng.integers(2)}
    if seed % 4:
        settings |= {"pads": rng.integers(np.tile(taps, 2)), "ceil_mode": rng.integers(2)}
        settings["dilations"] = rng.integers(1, 3, rank)
        settings["count_include_pad"] *= 1 - settings["ceil_mode"]  # Both at once are tested below.
    else:
        settings["auto_pad"] = rng.choice(['"VALID"', '"SAME_UPPER"', '"SAME_LOWER"'])
        settings["strides"] = np.minimum(strides, taps)
    sizes = ",".join(map(str, rng.integers(5, 8, rank)))
    ports = f"(float[N,2,{sizes}] x) => (float[N,2{',?' * rank}] y)"
    attributes = ", ".join(f"{key}={value.tolist()}" for key, value in settings.items())
    write_model(path, ports, f"y = AveragePool<{attributes}>(x)", opset=19)
    assert_matches_runtime(load(path), path)


def test_what_onnxruntime_fuses_is_still_a_network(tmp_path):
    body = (
        'h = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.2>(x, A, a) '
        "m = com.microsoft.FusedMatMul<alpha=0.3, transB=1>(h, B) g = com.microsoft.BiasGelu(m, a) "
        "f = com.microsoft.FastGelu(g) y = com.microsoft.QuickGelu(f)"
    )
    ports, weights = "(float[n, 4] x) => (float[n, 5] y)", {"A": (4, 5), "a": (5,), "B": (5, 5)}
    path = write_model(tmp_path / "model.onnx", ports, body, **weights)
    assert_matches_runtime(load(path), path)


def test_a_window_counts_its_padding_but_not_its_overhang(path):
    """As PyTorch does. onnxruntime 1.22 counts the overhang too."""
    settings = "kernel_shape=[3], strides=[2], pads=[1,0], ceil_mode=1, count_include_pad=1"
    write_model(path, "(float[N,1,5] x) => (float[N,1,3] y)", f"y = AveragePool<{settings}>(x)")
    assert load(path)([3.0, 6.0, 9.0, 12.0, 2.0]) == pytest.approx([3, 9, 7])


@pytest.mark.parametrize(
    "node",
    [
        'AveragePool<kernel_shape=[2,2], strides=[2,2], auto_pad="VALID", ceil_mode=1>(x)',
        'AveragePool<kernel_shape=[2,2], dilations=[2,2], auto_pad="SAME_UPPER">(x)',
        'Conv<strides=[4,4], auto_pad="SAME_UPPER">(x, K)',
    ],
)
def test_padding_on_which_runtimes_disagree_is_refused(node, path):
    with pytest.raises(InputError, match="runtimes disagree"):
        load(write_model(path, IMAGE, f"y = {node}", opset=19, K=(1, 2, 1, 1)))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("pads", [[0, 0, 2, 1, 0, 0, 1, 3], [0, 0, -1, 1, 0, 0, 1, -1]])
def test_padding(mode, pads, path):
    write_model(path, IMAGE, f'y = Pad<mode="{mode}">(x, pads)', opset=19, pads=pads)
    assert_matches_runtime(load(path), path)


@pytest.mark.parametrize(("shape", "flip"), [((4,), 1), ((1, 3, 4), 0), ((1, 4, 4), 1)])
def test_gemm_keeps_leading_axes_from_opset_29(shape, flip, path):
    A, c = np.arange(8.0).reshape(4, 2), np.array([1.0, -2.0])
    ports = f"(float{list(shape)} x) => (float[?] y)"
    network = load(
        write_model(path, ports, f"y = Gemm<transA={flip}>(x, A, c)", opset=29, A=A, c=c)
    )
    x = sample_rows(network)[0].reshape(shape)
    expected = (x.swapaxes(-1, -2) if flip and x.ndim > 1 else x) @ A + c
    np.testing.assert_allclose(network(x.ravel()), expected.ravel())


def test_gemm_ignores_its_addend_where_beta_is_zero(path):
    write_model(path, ROWS, "y = Gemm<beta=0.0>(x, A, c)", A=(4, 2), c=[np.inf, np.nan])
    assert not load(path).output.bias.any()


def test_an_opset_whose_meaning_is_unknown_is_refused(path):
    with pytest.raises(InputError, match=r"Relu. is of opset 900.*up to 29"):
        load(write_model(path, ROWS, "y = Relu(x)", opset=900))


NORM = "y = BatchNormalization(x, v, v, v, v)"


@pytest.mark.parametrize(
    ("ports", "body", "constants"),
    [
        (IMAGE, NORM, {"v": [2.0]}),
        (IMAGE, NORM, {"v": np.ones((2, 5, 4))}),
        ("(float[N,1,4] x) => (float[N,1,4] y)", NORM, {"v": np.ones(4)}),
        (IMAGE, "y = Conv(x, K, k)", {"K": (1, 2, 2, 2), "k": (3,)}),
        (IMAGE, "y = Conv<kernel_shape=[1,1]>(x, K)", {"K": (1, 2, 2, 2)}),
        (ROWS, "y = Gemm(x, A, c)", {"A": (4, 1), "c": (3,)}),
        (ROWS, "y, z = Split<axis=1>(x, sizes)", {"sizes": [1, 1]}),
        (IMAGE, "y = ai.onnx.ml.Scaler<offset=[0.0], scale=[1.0, 2.0, 3.0, 4.0]>(x)", {}),
    ],
)
def test_sizes_that_only_numpy_would_broadcast_are_refused(ports, body, constants, path):
    with pytest.raises(InputError, match="does not fit its inputs"):
        load(write_model(path, ports, body, **constants))


def test_statistics_for_each_position_up_to_opset_8(path):
    body = "y = BatchNormalization<spatial=0>(x, g, g, g, v)"
    write_model(path, IMAGE, body, opset=8, g=(2, 5, 4), v=np.arange(1.0, 41).reshape(2, 5, 4))
    assert_matches_runtime(load(path), path)


def test_dequantising_in_blocks_and_to_another_type(path):
    q, scale = np.int8([[1, -7], [3, 5], [7, 9], [11, 13]]), np.float32([[0.1, 0.3], [0.7, 0.9]])
    body = "h = DequantizeLinear<axis=0, block_size=3, output_dtype=10>(q, s) y = MatMul(x, h)"
    ports = ROWS.replace("float", "float16")
    network = load(write_model(path, ports, body, opset=23, q=q, s=scale))
    assert (np.float16(q * scale[[0, 0, 0, 1]]) == network.output.weights[-1].T).all()


def test_only_the_largest_number_of_its_type_is_no_bound(path):
    largest = float(np.finfo(np.float32).max)
    write_model(path, ROWS, "y = Clip(x, low, high)", low=0.0, high=largest)
    assert str(load(path)) == "4-4 (relu)"
    for body in ('y = Clip(x, "", high)', "y = Min(x, high)"):
        write_model(path, ROWS.replace("float", "double"), body, dtype=float, high=largest)
        assert load(path)([2 * largest, 1, 2, 3]).tolist() == [largest, 1, 2, 3]


def test_the_switch_in_softplus_is_left_out_only_where_it_rounds_away(path):
    body = "s = Softplus(x) g = Greater(x, at) y = Where(g, x, s)"
    double = ROWS.replace("float", "double")
    assert str(load(write_model(path, ROWS, body, at=20.0))) == "4-4 (softplus)"
    assert str(load(write_model(path, double, body, dtype=float, at=40.0))) == "4-4 (softplus)"
    with pytest.raises(InputError, match="jump"):
        load(write_model(path, double, body, dtype=float, at=20.0))


def with_sparse(path, values, indices, dims, *, as_node=False):
    model = onnx.load(write_model(path, ROWS, "z = MatMul(x, A) y = Tanh(z)"))
    parts = (
        numpy_helper.from_array(np.float32(values), "A"),
        numpy_helper.from_array(np.array(indices)),
    )
    sparse = helper.make_sparse_tensor(*parts, dims)
    if as_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["A"], sparse_value=sparse))
    else:
        model.graph.sparse_initializer.append(sparse)
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("as_node", [False, True])
@pytest.mark.parametrize("indices", [[1, 5, 9], [[0, 1], [1, 2], [3, 0]]])
def test_sparse_weights(indices, as_node, path):
    network = load(with_sparse(path, [0.5, -2, 3], indices, [4, 3], as_node=as_node))
    assert network.output.weights[-1].tolist() == [[0, 0, 0, 3], [0.5, 0, 0, 0], [0, -2, 0, 0]]


@pytest.mark.parametrize(
    ("indices", "dims", "message"),
    [
        ([1, 12], [4, 3], "do not fit"),
        ([[0, 3], [1, 1]], [4, 3], "do not fit"),
        ([-1, 2], [4, 3], "do not fit"),
        ([2, 2], [4, 3], "one index of its own"),
        ([1, 2], [4, 2**22], "past the limit"),
    ],
)
def test_faulty_sparse_weights(indices, dims, message, path):
    with pytest.raises(InputError, match=message):
        load(with_sparse(path, [1, 2], indices, dims))


def test_arctan_as_the_first_release_wrote_it(path, monkeypatch):
    network = Network.from_layers([[[0.1]], [[2.0]]], None, "arctan")
    with monkeypatch.context() as patch:
        patch.setattr(spelling, "_cosine", lambda x: x.op("Cos", x))
        save(network, path)
    assert "Cos" in {node.op_type for node in onnx.load(path).functions[0].node}
    assert str(load(path)) == str(network)
