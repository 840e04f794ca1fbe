from fractions import Fraction

import ml_dtypes
import numpy as np
import onnx
import pytest

from netident.errors import InputError
from netident.formats import load, save
from netident.formats.onnx.whole import OnnxModel
from netident.network import FLOAT32, FLOAT64
from tests.support.onnx_models import (
    assert_matches_runtime,
    ports_of,
    sample_rows,
    session,
    write_model,
)

ROWS = "(float[N,4] x) => (float[N,?] y)"
IMAGE = "(float[N,2,5,4] x) => (float[N,?] y)"
DENSE = {"A": (4, 5), "a": (5,), "B": (5, 3)}
STATISTICS = {"g": (5,), "s": (5,), "m": (5,), "v": [0.5, 1.0, 2.0, 3.0, 0.1]}


def around(nodes, **constants):
    """Nodes from `z` to `h`, between two dense layers."""
    return ROWS, f"z = Gemm(x, A, a)\n{nodes}\ny = MatMul(h, B)", {**DENSE, **constants}


def convolution(attributes, kernel):
    body = f"c = Conv<{attributes}>(x, K, k) r = Relu(c) y = Flatten(r)"
    return IMAGE, body, {"K": kernel, "k": kernel[:1]}


GRAPHS = {
    "gemm attributes": (
        ROWS,
        "t = Transpose(x) y = Gemm<transA=1, transB=1, alpha=0.3, beta=-2.0>(t, A, a)",
        {"A": (5, 4), "a": (1, 5)},
    ),
    "gemm with the weights first and a computed addend": (
        "(float[4,N] x) => (float[4,N] y)",
        "h = Tanh(x) y = Gemm<transA=1, beta=0.5>(A, h, x)",
        {"A": (4, 4)},
    ),
    "no batch axis": (
        "(float[4] x) => (float[3] y)",
        "z = MatMul(A, x) h = Relu(z) y = MatMul(h, B)",
        {"A": (5, 4), "B": (5, 3)},
    ),
    "a column": ("(float[4,1] x) => (float[5,1] y)", "y = MatMul(A, x)", {"A": (5, 4)}),
    "a vector of weights": ("(float[N,4] x) => (float[N] y)", "y = MatMul(x, w)", {"w": (4,)}),
    "a free batch that must be one": (
        "(float[N,2,2] x) => (float[1,5] y)",
        "f = Reshape(x, s) y = MatMul(f, A)",
        {"s": [1, 4], "A": (4, 5)},
    ),
    "a dense layer as a convolution": convolution("kernel_shape=[5,4]", (3, 2, 5, 4)),
    "strides and pads": convolution("strides=[2,1], pads=[1,0,2,1]", (3, 2, 3, 2)),
    "groups and dilations": convolution("group=2, dilations=[2,1]", (4, 1, 2, 2)),
    "same upper": convolution('auto_pad="SAME_UPPER", strides=[2,2]', (2, 2, 2, 3)),
    "same lower": convolution('auto_pad="SAME_LOWER"', (2, 2, 2, 2)),
    "pad and pool": (
        IMAGE,
        "p = Pad(x, pads, fill) t = Tanh(p) g = GlobalAveragePool(t) y = Flatten(g)",
        {"pads": [0, 1, 1, 0, 0, 0, 0, 2], "fill": 0.5},
    ),
    "batch norm": around("n = BatchNormalization(z, g, s, m, v) h = Relu(n)", **STATISTICS),
    "batch norm between transposes": around(
        "u = Unsqueeze(z, one) t = Transpose<perm=[0,2,1]>(u) "
        "n = BatchNormalization<epsilon=0.01>(t, g, s, m, v) "
        "b = Transpose<perm=[0,2,1]>(n) q = Squeeze(b, one) h = Tanh(q)",
        one=[1],
        **STATISTICS,
    ),
    "normalisation": around(
        "c = Sub(m, z) d = Div(c, v) e = Mul(g, d) n = Neg(e) h = Sigmoid(n)", **STATISTICS
    ),
    "centring": around("m = ReduceMean<axes=[1]>(z) c = Sub(z, m) h = Relu(c)"),
    "shape arithmetic": around(
        "s = Shape(z) n = Gather(s, zero) u = Unsqueeze(n, axis) five = Div(ten, two) "
        "t = Concat<axis=0>(u, five) r = Reshape(z, t) h = Relu(r)",
        zero=0,
        axis=[0],
        ten=[11],
        two=[2],
    ),
    "constant nodes, cast and dropout": around(
        "k = Constant<value=double[1] {1.5}>() c = Cast<to=1>(k) m = Mul(z, c) "
        "d = Dropout(m) h = Softsign(d)"
    ),
    "residual": around("r = Relu(z) h = Sum(r, z, a)"),
    "split and concat": around(
        "p, q = Split<axis=1>(z, sizes) r = Relu(p) t = Tanh(q) h = Concat<axis=-1>(t, r)",
        sizes=[2, 3],
    ),
    "reversed slice": around(
        "s = Slice(z, start, end, axis, step) r = Relu(s) h = Add(r, z)",
        start=[-1],
        end=[-(2**63) + 1],
        axis=[1],
        step=[-1],
    ),
    "repeated gather": around("r = Relu(z) h = Gather<axis=1>(r, i)", i=[0, 0, 4, -1, 2]),
    "several ports": (
        "(float[N,4] x, float[N,2,2] u) => (float[N,5] y, float[N,2,2] w)",
        "f = Flatten(u) s = Add(x, f) z = MatMul(s, A) y = Relu(z) w = Tanh(u)",
        {"A": (4, 5)},
    ),
    "the input as it is": (ROWS, "y = Identity(x)", {}),
    "softmax": (ROWS, "z = MatMul(x, A) s = Softmax(z) y = Identity(s)", {"A": (4, 5)}),
    "log of softmax": (ROWS, "z = MatMul(x, A) s = Softmax(z) y = Log(s)", {"A": (4, 5)}),
    **{
        name: around(f"h = {name}(z)")
        for name in ("Selu", "Celu<alpha=2.0>", "HardSigmoid", "Abs", "Atan", "Elu<alpha=0.3>")
    },
    "an activation of weights": around("p = Softplus(a) h = Mul(z, p)"),
    "prelu": around("h = PRelu(z, a)"),
    "clip": around("h = Clip(z, low, high)", low=-0.5, high=2.0),
    "a distant bound": around("h = Clip(z, low, high)", low=-1e30, high=0.5),
    "distant bounds": around("h = Min(z, high)", high=[1e30, np.inf, 0.0, 1.0, -1.0]),
    "clip from above": around('h = Clip(z, "", high)', high=0.5),
    "max and min": around("n = Mul(z, a) m = Max(zero, z, n) h = Min(m, a)", zero=0.0),
    "quantised weights": (
        ROWS,
        "A = DequantizeLinear(q, scale, zero) z = MatMul(x, A) y = Tanh(z)",
        {"q": np.int8([[1, -7]] * 4), "scale": [0.1, 0.02], "zero": np.int8([3, 0])},
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_and_its_rewrite_match_onnxruntime(name, tmp_path):
    ports, body, constants = GRAPHS[name]
    path = write_model(tmp_path / "model.onnx", ports, body, **constants)
    network = load(path)
    if name == "quantised weights":  # onnxruntime's fused kernel rounds the inputs to 8 bits.
        expected = np.tanh(sample_rows(network) @ ([[-0.2, -0.14]] * 4))
        np.testing.assert_allclose(network(sample_rows(network)), expected, atol=1e-6)
    else:
        assert_matches_runtime(network, path)
    save(network, tmp_path / "copy.onnx")
    assert_matches_runtime(network, tmp_path / "copy.onnx")
    if name != "a free batch that must be one":  # Its rewrite runs on any batch.
        assert load(tmp_path / "copy.onnx").signature == network.signature


NUMBERS = {"half": 0.5, "one": 1.0, "root": 2**0.5, "gain": (2 / np.pi) ** 0.5, "c": 0.044715}
SPELLED = [
    ("gelu", "d = Div(z, root) e = Erf(d) p = Add(e, one) m = Mul(z, p) h = Mul(m, half)"),
    ("gelu", "m = Mul(half, z) d = Div(z, root) e = Erf(d) p = Add(one, e) h = Mul(m, p)"),
    (
        "gelu",
        "n = Neg(z) d = Div(n, root) e = Erf(d) p = Sub(one, e) m = Mul(p, half) h = Mul(m, z)",
    ),
    ("gelu", "r = Reciprocal(root) d = Mul(z, r) e = Erf(d) m = Mul(e, z) h = Add(z, m)"),
    (
        "gelu_tanh",
        "q = Mul(z, z) k = Mul(q, z) m = Mul(k, c) s = Add(z, m) g = Mul(s, gain) t = Tanh(g) "
        "p = Add(t, one) u = Mul(z, half) h = Mul(u, p)",
    ),
    ("softsign", "b = Abs(z) p = Add(b, root) h = Div(z, p)"),
    ("silu", "s = Sigmoid(z) h = Mul(s, z)"),
    ("silu", "k = Mul(z, root) s = Sigmoid(k) h = Mul(z, s)"),
]


@pytest.mark.parametrize(("activation", "nodes"), SPELLED)
def test_spelled_out_activations_are_recognised(activation, nodes, tmp_path):
    ports, body, constants = around(nodes, **NUMBERS)
    network = load(write_model(tmp_path / "model.onnx", ports, body, **constants))
    assert [layer.activation.spec for layer in network.hidden] == [activation]
    assert_matches_runtime(network, tmp_path / "model.onnx")


REFUSED = {
    'node "m" .Mul.*multiplies two computed values.*--until': "m = Mul(z, z) h = Relu(m)",
    'node "h" .Sin': "h = Sin(z)",
    'node "h" .Cast.*int32': "h = Cast<to=6>(z)",
    'node "h" .Div.*divides': "h = Div(a, z)",
    'node "e" .Erf': "d = Div(z, root) e = Erf(d) p = Add(e, half) h = Mul(z, p)",
    'node "q" .Mul': SPELLED[4][1].replace("Mul(k, c)", "Mul(k, half)"),
    'node "h" .Mul': "s = Sigmoid(z) r = Relu(z) h = Mul(r, s)",
    "softmax 'h' is not the last step": "h = Softmax(z)",
    'node "h" .Softmax.*mixes the samples': "h = Softmax<axis=0>(z)",
    'node "m" .ReduceMean.*mixes the samples': "m = ReduceMean<axes=[0]>(z) h = Sub(z, m)",
    "size of the batch": "n = Size(z) f = Cast<to=1>(n) h = Div(z, f)",
    'needs the tensor "nowhere"': "h = Add(z, nowhere)",
    "contains a cycle": "k = Relu(h) h = Add(z, k)",
    "defined twice": "h = Relu(z) h = Tanh(z)",
    'node "h" .MatMul. does not fit': "h = MatMul(z, A)",
    "NaN or infinity": "k = Div(z, zero) h = Relu(k)",
    "past the limit": "h = Expand(z, huge)",
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_represented_is_refused(message, tmp_path):
    ports, body, constants = around(REFUSED[message], zero=0.0, huge=[10**9, 1, 1], **NUMBERS)
    with pytest.raises(InputError, match=f"model.onnx: .*{message}"):
        load(write_model(tmp_path / "model.onnx", ports, body, **constants))


def test_until_stops_before_a_refused_node(tmp_path):
    ports, body, constants = around("r = Relu(z) h = Sin(r)")
    path = write_model(tmp_path / "model.onnx", ports, body, **constants)
    assert str(load(path, until="r")) == "4-5 (relu)"
    with pytest.raises(InputError, match="the tensors are y, h, r, z"):
        load(path, until="relu")


def test_opset_6_has_its_own_broadcasting_and_attributes(tmp_path):
    A, shift = np.arange(8.0).reshape(2, 4), np.array([1.0, -2.0])
    body = (
        "s = Add<broadcast=1, axis=1>(x, shift) z = Gemm<broadcast=1, transB=1>(s, A, shift) "
        "c = Clip<min=0.0, max=6.0>(z) y = Slice<starts=[1], ends=[2], axes=[1]>(c)"
    )
    ports = "(float[1,2,1,2] x) => (float[1,1] y)"
    network = load(write_model(tmp_path / "m.onnx", ports, body, opset=6, A=A, shift=shift))
    rows = sample_rows(network)
    expected = np.clip((rows + np.repeat(shift, 2)) @ A.T + shift, 0, 6)[:, 1:]
    np.testing.assert_allclose(network(rows), expected, atol=1e-12)


@pytest.mark.parametrize("batch", ["6", "N,T"])
def test_samples_may_span_a_fixed_axis_or_several(batch, tmp_path):
    ports = f"(float[{batch},4] x) => (float[{batch},3] y)"
    body = "z = MatMul(x, A) h = Relu(z) y = MatMul(h, B)"
    network = load(write_model(tmp_path / "model.onnx", ports, body, **DENSE))
    save(network, tmp_path / "copy.onnx")
    assert network.layout == "4-5-3"
    assert ports_of(tmp_path / "copy.onnx") == ports_of(tmp_path / "model.onnx")
    rows = sample_rows(network, 6)
    feed = {"x": rows.reshape((6, 4) if batch == "6" else (2, 3, 4)).astype(np.float32)}
    (first,), (second,) = (
        session(tmp_path / x).run(None, feed) for x in ("model.onnx", "copy.onnx")
    )
    np.testing.assert_allclose(first.reshape(6, 3), network(rows), atol=1e-5)
    np.testing.assert_allclose(second, first, atol=1e-5)


def test_rows_that_are_treated_differently_are_one_sample(tmp_path):
    ports = "(float[2,4] x) => (float[2,4] y)"
    path = write_model(tmp_path / "model.onnx", ports, "z = Add(x, A) y = Relu(z)", A=(2, 4))
    assert load(path).layout == "8-8"
    assert_matches_runtime(load(path), path)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_the_stored_type_sets_the_precision_and_the_ports(dtype, tmp_path):
    name = np.dtype(dtype).name
    kind = {"float32": "float", "float64": "double"}.get(name, name)
    A = np.random.default_rng(0).normal(size=(4, 5)).astype(dtype)
    ports, body = f"({kind}[N,4] x) => ({kind}[N,5] y)", "z = MatMul(x, A) y = Tanh(z)"
    network = load(write_model(tmp_path / "model.onnx", ports, body, dtype=dtype, A=A))
    assert network.precision.name == name
    assert (network.output.weights[-1] == A.T.astype(float)).all()
    save(network, tmp_path / "copy.onnx")
    copy = load(tmp_path / "copy.onnx")
    assert (copy.signature, copy.precision) == (network.signature, network.precision)
    assert ports_of(tmp_path / "copy.onnx")[0] == ("x", ["N", 4], f"tensor({kind})")


def test_folding_is_admitted_and_its_bound_holds(tmp_path):
    rng = np.random.default_rng(0)
    A, B, m = rng.normal(size=(4, 30)), rng.normal(size=(30, 3)), 1e3 * rng.normal(size=4)
    ports, body = (
        "(double[N,4] x) => (double[N,3] y)",
        "c = Sub(x, m) z = MatMul(c, A) y = MatMul(z, B)",
    )
    network = load(write_model(tmp_path / "model.onnx", ports, body, dtype=float, A=A, B=B, m=m))
    exact = np.vectorize(Fraction, otypes=[object])
    truth = np.vstack([exact(A), -exact(m) @ exact(A)]) @ exact(B)
    found = np.vstack([network.output.weights[-1].T, network.output.bias])
    assert network.precision.name == "float64, folded"
    assert (abs(exact(found) - truth) <= network.precision.rounding(found)).all()
    assert FLOAT64.relative < network.precision.relative < 1e-14
    assert network.precision.absolute < 1e-9


def test_unsorted_nodes_listed_weights_and_external_data(tmp_path):
    ports, body, constants = around("h = Relu(z)")
    path = write_model(tmp_path / "model.onnx", ports, body, **constants)
    model = onnx.load(path)
    model.graph.node.reverse()
    model.graph.input.append(onnx.helper.make_tensor_value_info("A", 1, [4, 5]))
    onnx.save(
        model, tmp_path / "x.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    assert_matches_runtime(load(tmp_path / "x.onnx"), path)
    assert load(tmp_path / "x.onnx").precision == FLOAT32
    (tmp_path / "w").unlink()
    with pytest.raises(InputError, match="separate data file"):
        load(tmp_path / "x.onnx")


def test_external_data_stays_in_the_models_folder(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "private").write_bytes(bytes(16))
    (tmp_path / "inner" / "link").symlink_to(tmp_path / "private")
    path = write_model(tmp_path / "inner" / "model.onnx", ROWS, "y = Add(x, a)", a=(4,))
    for location in ("../private", str(tmp_path / "private"), "link"):
        model = onnx.load(path, load_external_data=False)
        tensor = model.graph.initializer[0]
        tensor.ClearField("raw_data")
        tensor.ClearField("external_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=location)
        path.write_bytes(model.SerializeToString())
        with pytest.raises(InputError, match="separate data file"):
            load(path)


def test_local_functions_are_expanded_but_not_for_ever(tmp_path):
    ports, body, constants = around("h = local.F<slope=0.25>(z)")
    head = '<domain: "local", opset_import: ["": 17, "local": 1]> F <slope> (p) => (q)'
    extra = head + "{ t = LeakyRelu<alpha: float = @slope>(p) q = Add(t, p) }"
    path = write_model(tmp_path / "model.onnx", ports, body, extra=extra, **constants)
    assert_matches_runtime(load(path), path)
    write_model(path, ports, body, extra=head + "{ q = local.F(p) }", **constants)
    with pytest.raises(InputError, match="nesting"):
        load(path)


def test_functions_that_multiply_are_refused_before_they_are_inlined(tmp_path):
    head = '<domain: "local", opset_import: ["": 17, "local": 1]> F{} (p) => (q)'
    extra = head.format(0) + "{ q = Relu(p) }"
    for k in range(1, 30):
        extra += head.format(k) + f"{{ t = local.F{k - 1}(p) q = local.F{k - 1}(t) }}"
    path = write_model(tmp_path / "model.onnx", ROWS, "y = local.F29(x)", extra=extra)
    for read in (load, OnnxModel):
        with pytest.raises(InputError, match="list of nodes"):
            read(path)


def test_a_wide_input_needs_no_square_matrix(tmp_path):
    ports = "(float[N,100000] x) => (float[N,2] y)"
    body = "c = Sub(x, m) d = Mul(c, m) y = MatMul(d, A)"
    path = write_model(tmp_path / "model.onnx", ports, body, m=(100_000,), A=(100_000, 2))
    assert_matches_runtime(load(path), path, 1e-4)


def test_the_reference_models_match_onnxruntime(shared, tmp_path):
    paths = sorted((shared / "models").glob("*.onnx"))
    assert paths
    for path in paths:
        network = load(path)
        assert_matches_runtime(network, path)
        save(network, tmp_path / "copy.onnx")
        assert_matches_runtime(network, tmp_path / "copy.onnx")
        assert ports_of(tmp_path / "copy.onnx") == ports_of(path)


@pytest.mark.parametrize("batch", ["N", "3"])
@pytest.mark.parametrize("last", ["Identity(h)", "Transpose(h)"])
def test_a_batch_merged_with_another_axis(batch, last, tmp_path):
    ports = f"(float[{batch},2,4] x) => (float[?,?] y)"
    body = f"r = Reshape(x, rows) h = MatMul(r, A) y = {last}"
    path = write_model(tmp_path / "m.onnx", ports, body, rows=[-1, 4], A=(4, 5))
    network = load(path)
    if batch == "N":
        assert_matches_runtime(network, path)
    if (batch, last) != ("N", "Transpose(h)"):
        save(network, tmp_path / "copy.onnx")
        feed = {"x": np.arange(24, dtype="f4").reshape(3, 2, 4)}
        copied, expected = (session(x).run(None, feed)[0] for x in (tmp_path / "copy.onnx", path))
        np.testing.assert_allclose(copied, expected, atol=1e-4)


def test_a_celu_with_a_negative_alpha_is_not_an_elu(tmp_path):
    with pytest.raises(InputError, match="positive alpha"):
        load(write_model(tmp_path / "m.onnx", ROWS, "y = Celu<alpha=-0.5>(x)"))


def test_gelu_as_tf2onnx_spells_it(tmp_path):
    body = "h = Mul(half, x) n = Neg(x) s = Mul(n, root) e = Erfc(s) y = Mul(h, e)"
    network = load(write_model(tmp_path / "m.onnx", ROWS, body, half=0.5, root=0.5**0.5))
    assert str(network) == "4-4 (gelu)"
    assert (network.output.weights[-1] == np.eye(4)).all()
