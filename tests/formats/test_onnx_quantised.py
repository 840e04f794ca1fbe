"""Quantised ONNX on both routes, against onnxruntime."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import netident as ni
from netident.formats.onnx.whole import OnnxModel
from netident.model import Op, interpret
from netident.model.dense import DenseModel
from tests.support.onnx_models import run_rows, write_model
from tests.support.quantising import FORMS, float_model, inputs_for, quantise, with_plain_opsets

ROWS = "(float[n, 3] x) => (float[n, 3] y)"


def assert_same_steps(ours, theirs):
    """Near a tie a runtime may take the other step, so a few rows may differ."""
    gaps = np.abs(ours - theirs).reshape(len(ours), -1).max(axis=1)
    assert (gaps < 1e-4).mean() >= 0.95


def assert_read_like_the_runtime(path, x, *, dense=True):
    model, rows = OnnxModel(path), x.reshape(len(x), -1)
    program = model.lower({"x": x})
    assert all(node.op is not Op.OPAQUE for node in program.nodes)
    assert_same_steps(interpret(program, {"x": x})["y"], model.run({"x": x})["y"])
    if dense:
        network, expected = ni.load(path), run_rows(path, rows, optimise=False)
        assert network.is_quantised
        assert_same_steps(pickle.loads(pickle.dumps(network))(rows), expected)
        as_whole = DenseModel(network).lower({"input": rows})
        assert_same_steps(interpret(as_whole, {"input": rows})["output"], expected)


@pytest.mark.parametrize("kind", ["gemm", "matmul", "conv", "pooled"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options",
    [{}, {"activations": "QInt8", "per_channel": True}, {"weights": "QUInt8", "per_channel": True}],
)
def test_what_the_quantiser_writes_is_read_with_its_rounding(tmp_path, kind, form, options):
    if (kind, form) in [("conv", "dynamic"), ("pooled", "dynamic")]:
        options = {**options, "weights": "QUInt8"}  # Older runtimes have no other ConvInteger.
    has_signed_softmax = (kind, form) == ("matmul", "qoperator") and "activations" in options
    if has_signed_softmax and onnxruntime.__version__.startswith("1.22."):
        pytest.skip("This onnxruntime wraps a probability of 1 around to 0 in int8.")
    original = float_model(tmp_path / "model.onnx", kind)
    x = 1.5 * inputs_for(original, 100, rng=1)  # Past the calibrated range, so it saturates.
    assert_read_like_the_runtime(quantise(original, form, **options), x, dense=kind != "pooled")


@pytest.mark.parametrize("form", ["qdq", "dynamic"])
def test_the_forms_that_onnxruntime_fuses_are_read(tmp_path, form):
    original = float_model(tmp_path / "model.onnx", "gemm" if form == "qdq" else "matmul")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 4
    onnxruntime.InferenceSession(quantise(original, form), options)
    assert any(x.domain == "com.microsoft" for x in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert_read_like_the_runtime(tmp_path / "fused.onnx", inputs_for(original, 100))


def test_fused_embeddings_and_attention_are_seen_into(tmp_path):
    ports = "(int32[n, 5] ids, int32[n, 5] mask) => (float[n, 5, 8] y)"
    body = (
        'e, lengths = com.microsoft.EmbedLayerNormalization(ids, "", T, P, "", g, b, mask) '
        "y = com.microsoft.Attention<num_heads=2>(e, W, c, lengths)"
    )
    weights = {"T": (20, 8), "P": (5, 8), "g": (8,), "b": (8,), "W": (8, 24), "c": (24,)}
    original = with_plain_opsets(write_model(tmp_path / "m.onnx", ports, body, **weights))
    copy = quantise(original, "dynamic", extra_options={"DefaultTensorType": 1})
    assert "QAttention" in {node.op_type for node in onnx.load(copy).graph.node}
    model, rng = OnnxModel(copy), np.random.default_rng(0)
    assert [port.is_right_padded for port in model.inputs] == [False, True]
    feeds = [
        {"ids": x, "mask": np.int32([[1, 1, 1, 0, 0]])} for x in rng.integers(20, size=(40, 1, 5))
    ]
    program = model.lower(feeds[0])
    assert all(node.op is not Op.OPAQUE for node in program.nodes)
    ours, theirs = zip(
        *((interpret(program, x)["y"], model.run(x)["y"]) for x in feeds), strict=True
    )
    assert_same_steps(np.array(ours), np.array(theirs))


def test_a_quantised_operator_that_is_not_seen_into_is_still_run(tmp_path):
    ports = "(float[3, 1, 4] x) => (float[3, 1, 1, 6] y)"
    body, weights = "y = LSTM<hidden_size=6>(x, W, R)", {"W": (1, 24, 4), "R": (1, 24, 6)}
    original = with_plain_opsets(write_model(tmp_path / "m.onnx", ports, body, **weights))
    copy = quantise(original, "dynamic")
    assert ni.compare(original, copy, timeout=2).verdict is not ni.Verdict.EQUIVALENT
    x = np.random.default_rng(0).normal(size=(5, 3, 1, 4))
    assert 0 < ni.compare(original, copy, data=x).gap < 0.5


def test_four_bit_weights_in_blocks_are_read(tmp_path):
    rng = np.random.default_rng(0)
    q, z = (rng.integers(-8, 8, shape).astype(ml_dtypes.int4) for shape in [(3, 3), (2, 3)])
    body = "W = DequantizeLinear<axis=0, block_size=2>(q, s, z) y = MatMul(x, W)"
    path = write_model(tmp_path / "m.onnx", ROWS, body, opset=21, q=q, z=z, s=(2, 3))
    x = rng.normal(size=(5, 3)).astype(np.float32)
    expected, program = run_rows(path, x, optimise=False), OnnxModel(path).lower({"x": x})
    assert all(node.op is not Op.OPAQUE for node in program.nodes)
    np.testing.assert_allclose(ni.load(path)(x), expected, atol=1e-4)
    np.testing.assert_allclose(interpret(program, {"x": x})["y"], expected, atol=1e-4)


def test_sixteen_bit_activations_are_read(tmp_path):
    original = float_model(tmp_path / "model.onnx")
    options = {"activations": "QInt16", "weights": "QInt16"}
    copy = quantise(original, "qdq", extra_options={"UseQDQContribOps": True}, **options)
    x = inputs_for(original, 50)
    expected = run_rows(copy, x, optimise=False)
    np.testing.assert_allclose(ni.load(copy)(x), expected, atol=2e-3)
    program = OnnxModel(copy).lower({"x": x})
    np.testing.assert_allclose(interpret(program, {"x": x})["y"], expected, atol=2e-3)


def test_ties_go_to_the_even_step_before_the_zero_point_is_added(tmp_path):
    body = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
    path = write_model(tmp_path / "m.onnx", ROWS, body, s=0.5, z=np.uint8(3))
    x = np.array([[0.25, 0.75, 1.25], [-0.25, -0.75, -9], [126.25, 200, 0]], np.float32)
    expected = [[0, 1, 1], [0, -1, -1.5], [126, 126, 0]]
    assert ni.load(path)(x).tolist() == run_rows(path, x).tolist() == expected
    assert interpret(OnnxModel(path).lower({"x": x}), {"x": x})["y"].tolist() == expected


@pytest.mark.parametrize(
    "body",
    [
        "q = QuantizeLinear(x, many, zeros) y = DequantizeLinear(q, many, zeros)",
        "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, many)",
        "q = QuantizeLinear(x, s, z) c = Clip(q, z, top) y = Cast<to=1>(c)",
        "q, a, o = DynamicQuantizeLinear(x) y = DequantizeLinear(q, a, o)",
        "q = QuantizeLinear(x, s, z) w = QuantizeLinear(W, s, z) p = MatMulInteger(q, w, z, z) "
        "t = Add(p, bias) y = Cast<to=1>(t)",
    ],
)
def test_other_uses_of_levels_follow_the_specification(tmp_path, body):
    constants = {"s": 0.03, "z": np.uint8(90), "top": np.uint8(120), "W": (3, 3)}
    constants |= {
        "many": [0.02, 0.05, 0.1],
        "zeros": np.uint8([7] * 3),
        "bias": np.int32([1, 2, 3]),
    }
    path = write_model(tmp_path / "m.onnx", ROWS, body, **constants)
    x = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
    x[0] = 0
    assert_read_like_the_runtime(path, x)


@pytest.mark.parametrize(
    "node",
    [
        "QLinearAveragePool<kernel_shape=[3,3], channels_last=1>(q, s, z, t, z)",
        "QLinearGlobalAveragePool<channels_last=1>(q, s, z, t, z)",
        "QLinearConv<channels_last=1>(q, s, z, K, each, zeros, t, z, bias)",
        "QLinearSoftmax<axis=1, opset=13>(q, s, z, share, none)",
        "QLinearWhere(mask, q, s, z, q, t, none, t, z)",
    ],
)
def test_onnxruntimes_own_layouts_and_axes_are_followed(tmp_path, node):
    rng, scale = np.random.default_rng(0), "share, none" if "Softmax" in node else "t, z"
    body = f"q = QuantizeLinear(x, s, z) r = com.microsoft.{node} y = DequantizeLinear(r, {scale})"
    constants = {"s": 0.03, "t": 0.0413, "share": 1 / 256, "z": np.uint8(90), "none": np.uint8(0)}
    constants |= {"K": rng.integers(256, size=(2, 2, 2, 2), dtype="u1"), "each": [0.003, 0.004]}
    constants |= {"zeros": np.uint8([128] * 2), "bias": np.int32([500, -70]), "mask": [True, False]}
    ports = "(float[n, 3, 3, 2] x) => (float[n, h, w, c] y)"
    path = write_model(tmp_path / "m.onnx", ports, body, **constants)
    x = rng.normal(size=(100, 3, 3, 2)).astype(np.float32)
    assert_read_like_the_runtime(path, x, dense="Pool" in node or "Conv" in node)


@pytest.mark.parametrize(
    "body",
    [
        "q = QuantizeLinear(x, s) w = Add(q, q) y = DequantizeLinear(w, s)",
        "q, a, o = DynamicQuantizeLinear(x) y = DequantizeLinear(q, a)",
        "q, a, o = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, o)",
        "q, a, o = DynamicQuantizeLinear(x) d = DequantizeLinear(q, s, o) g = Sigmoid(d) "
        "y = Mul(d, g)",
        "q, a, o = DynamicQuantizeLinear(x) n = Neg(x) r, b, p = DynamicQuantizeLinear(n) "
        "y = DequantizeLinear(q, b, o)",
    ],
)
def test_levels_that_wrap_or_keep_their_step_are_no_network(tmp_path, body):
    with pytest.raises(ni.InputError, match=r"without dequantising|is a computed value"):
        ni.load(write_model(tmp_path / "m.onnx", ROWS, body, s=0.1))


def test_dynamic_quantisation_is_read_for_the_batch_that_the_file_allows(tmp_path):
    body = "q, a, o = DynamicQuantizeLinear(x) y = DequantizeLinear(q, a, o)"
    free = ni.load(write_model(tmp_path / "free.onnx", ROWS, body))
    assert [x.condition for x in free.scope] == ["for batches of one sample"]
    path = write_model(tmp_path / "fixed.onnx", ROWS.replace("n,", "2,"), body)
    x = np.random.default_rng(0).normal(size=(40, 6))
    assert_same_steps(ni.load(path)(x), run_rows(path, x))


def test_weights_that_a_processor_may_saturate_limit_the_scope(tmp_path):
    original = float_model(tmp_path / "model.onnx")
    assert not ni.load(quantise(original, "qoperator")).scope
    (scope,) = ni.load(quantise(original, "qoperator", reduce_range=False)).scope
    assert "VNNI" in scope.describe()


def test_the_image_of_a_dynamic_quantiser_holds_its_values():
    from netident.activations import dynamic_quantiser

    rng = np.random.default_rng(0)
    low = rng.normal(size=5)
    high = low + rng.uniform(size=5)
    values = dynamic_quantiser()(rng.uniform(low, high, (2000, 5)))
    least, most = dynamic_quantiser().image(low, high)
    assert ((least <= values) & (values <= most)).all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["matmul", "pooled"])
def test_a_quantised_copy_differs_from_its_original_and_not_from_itself(tmp_path, kind, form):
    original = float_model(tmp_path / "model.onnx", kind)
    copy = quantise(original, form, weights="QUInt8")
    result = ni.compare(original, copy)
    assert result.verdict is ni.Verdict.DIFFERENT
    a, b = (OnnxModel(path).run(result.witness)["y"] for path in (original, copy))
    assert np.abs(a - b).max() >= 0.99 * result.gap > 0
    assert ni.compare(copy, copy).verdict is ni.Verdict.EQUIVALENT
    assert ni.compare(copy, copy, atol=1e-4).verdict is ni.Verdict.UNDECIDED


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_dequantised_weights_are_granted_no_rounding_of_their_own(tmp_path, whole, dtype):
    """Levels of 8 bits, in steps that are powers of two, lie on the grid of bfloat16."""
    rng = np.random.default_rng(0)
    steps = 2.0 ** -rng.integers(7, 12, 24)
    levels = rng.integers(128, 255, (3, 24))
    weights = (levels + rng.uniform(-0.45, 0.45, levels.shape)) * steps
    ports = ROWS.replace("float", "float16") if dtype == np.float16 else ROWS
    rest = "h = MatMul(x, W) r = Tanh(h) y = MatMul(r, V)"
    settings = {"opset": 19, "dtype": dtype, "V": (24, 3)}
    a = write_model(tmp_path / "a.onnx", ports, rest, **settings, W=weights)
    body = f"W = DequantizeLinear(q, s) {rest}"
    b = write_model(tmp_path / "b.onnx", ports, body, **settings, q=levels.astype("u1"), s=steps)
    pair = map(onnx.load, (a, b)) if whole else (a, b)
    assert ni.compare(*pair, timeout=1).verdict is not ni.Verdict.EQUIVALENT


def test_the_verbs_that_need_continuous_activations_name_the_cause(tmp_path):
    original = float_model(tmp_path / "model.onnx")
    plain, network = ni.load(original), ni.load(quantise(original, "qdq"))
    probes = ni.probes(plain)
    for verb in (
        *(ni.inspect, ni.reduce, ni.probes, ni.to_torch, ni.graph.nodes),
        lambda x: ni.verify(probes, x),
        lambda x: ni.twin(x, np.zeros((3, 6))),
        lambda x: ni.save(x, tmp_path / "saved.npz"),
    ):
        with pytest.raises(ni.InputError, match="quantised network"):
            verb(network)
    assert "not rearranged" in str(ni.align(plain, network))
