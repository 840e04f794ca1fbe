"""`reduce` and `inspect` on ONNX files, judged by onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

import netident as ni
from tests.support.onnx_models import session

RNG = np.random.default_rng(0)


def write(path, ports, body, dtype=np.float32, **tensors):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {ports} {{ {body} }}')
    for name, array in tensors.items():
        whole = np.asarray(array).dtype.kind == "i"
        model.graph.initializer.append(
            numpy_helper.from_array(np.asarray(array, np.int64 if whole else dtype), name)
        )
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


def assert_same(first, second, feeds, tolerance=1e-4):
    onnx.checker.check_model(second, full_check=True)
    pairs = zip(*(session(x).run(None, feeds) for x in (first, second)), strict=True)
    for ours, theirs in pairs:
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def stored(path):
    return sum(np.prod(x.dims) for x in onnx.load(path).graph.initializer if x.data_type != 7)


def cnn(path, dtype=np.float32, padding=1):
    """Of six channels, one is dead, two are constant and one is a copy."""
    rng = np.random.default_rng(1)
    w, b, v = (
        rng.normal(size=(6, 1, 3, 3)),
        rng.uniform(size=6),
        rng.normal(size=(3, 6, 4 * (2 + padding) ** 2)),
    )
    v[:, 0], w[1:3], w[4], b[4] = 0, 0, w[3], b[3]
    kind = "float16" if dtype == np.float16 else "float"
    body = f"""c = Conv<pads = [{", ".join([str(padding)] * 4)}]>(x, w, b) r = Relu(c)
        f = Reshape(r, flat) y = Gemm<transB = 1>(f, v, d)"""
    tensors = {
        "w": w,
        "b": b,
        "v": v.reshape(3, -1) / 9,
        "d": rng.normal(size=3),
        "flat": [-1, v[0].size],
    }
    return write(path, f"({kind}[n, 1, 6, 6] x) => ({kind}[n, 3] y)", body, dtype, **tensors)


IMAGES = {"x": RNG.normal(size=(4, 1, 6, 6)).astype(np.float32)}


@pytest.mark.parametrize("padding", [0, 1])
def test_a_convolution_stays_one_and_the_counts_are_those_of_the_files(padding, tmp_path, cli):
    model, small = cnn(tmp_path / "cnn.onnx", padding=padding), tmp_path / "small.onnx"
    run = cli("reduce", model, "-o", small, "--json")
    assert (run.code, run.json["removed"], run.json["check"]["verdict"]) == (0, 4, "equivalent")
    assert (run.json["original_parameters"], run.json["parameters"]) == (
        stored(model),
        stored(small),
    )
    assert small.stat().st_size < model.stat().st_size / 2
    assert [x.op_type for x in onnx.load(small).graph.node] == ["Conv", "Relu", "Reshape", "Gemm"]
    assert_same(model, small, IMAGES)
    (layer,) = cli("inspect", model, "--json").json["layers"]
    assert (layer["dead"], layer["constant"], layer["duplicates"]) == ([0], [1, 2], [[4, 3]])
    assert "found nothing to remove" in cli("reduce", small, "-o", tmp_path / "same.onnx").out
    assert (tmp_path / "same.onnx").read_bytes() == small.read_bytes()


def test_a_box_does_not_quietly_unroll_a_convolution(tmp_path, cli):
    model, small = cnn(tmp_path / "cnn.onnx"), tmp_path / "small.onnx"
    run = cli("reduce", model, "-o", small, "--box", "-9:9", "--timeout", "0")
    assert (run.code, small.exists()) == (2, False)
    assert f"{stored(model):,} ->" in run.out
    assert "larger than the original" in run.out
    assert (
        cli(
            "reduce", model, "-o", small, "--box", "-9:9", "--timeout", "0", "--dtype", "float32"
        ).code
        == 0
    )
    assert cli("reduce", model, "-o", tmp_path / "dense.npz").code == 0


def test_external_data_and_models_in_memory(tmp_path):
    model = cnn(tmp_path / "cnn.onnx")
    onnx.save(
        onnx.load(model), tmp_path / "split.onnx", save_as_external_data=True, size_threshold=200
    )
    ni.reduce(tmp_path / "split.onnx").save(tmp_path / "small.onnx")
    assert_same(model, tmp_path / "small.onnx", IMAGES)
    proto = onnx.load(model)
    small = ni.reduce(proto).model
    assert proto == onnx.load(model)
    assert small.ByteSize() < proto.ByteSize() / 2


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("norm", [False, True])
def test_a_dense_file_keeps_its_batch_norm_and_its_types(norm, dtype, tmp_path, cli):
    rng, kind = np.random.default_rng(2), "float16" if dtype == np.float16 else "float"
    tensors = {"w": rng.normal(size=(5, 40)), "v": rng.normal(size=(40, 2)) / 6}
    tensors |= {name: rng.uniform(0.5, 1, 40) for name in ("g", "s", "m", "q")} if norm else {}
    tensors["v"][::2] = 0
    step = "BatchNormalization(a, g, s, m, q)" if norm else "Identity(a)"
    body = f"a = MatMul(x, w) n = {step} r = Relu(n) y = MatMul(r, v)"
    model = write(
        tmp_path / "m.onnx", f"({kind}[k, 5] x) => ({kind}[k, 2] y)", body, dtype, **tensors
    )
    small = tmp_path / "small.onnx"
    assert cli("reduce", model, "-o", small).code == 0
    graph = onnx.load(small).graph
    assert ("BatchNormalization" in {x.op_type for x in graph.node}) == norm
    assert {numpy_helper.to_array(x).dtype for x in graph.initializer} == {np.dtype(dtype)}
    assert ni.load(small).widths == (20,)
    assert small.stat().st_size < model.stat().st_size
    assert_same(model, small, {"x": rng.normal(size=(3, 5)).astype(dtype)}, 1e-2)


def test_a_bias_that_the_exporter_stored_once_does_not_tie_two_layers(tmp_path):
    w, v, u = (RNG.normal(size=shape) for shape in [(8, 1, 1, 1), (8, 8, 1, 1), (2, 8, 1, 1)])
    v[:, :3], u[:, 6:] = 0, 0
    body = """same = Identity(b) a = Conv(x, w, b) r = Relu(a) c = Conv(r, v, same) s = Relu(c)
        y = Conv(s, u)"""
    ports = "(float[n, 1, 6, 6] x) => (float[n, 2, 6, 6] y)"
    model = write(tmp_path / "m.onnx", ports, body, w=w, v=v, u=u, b=np.ones(8))
    result = ni.reduce(model)
    assert [x.width - x.removed for x in result.layers] == [5, 6]
    result.save(tmp_path / "small.onnx")
    assert_same(model, tmp_path / "small.onnx", IMAGES)


def test_groups_splits_and_slices_follow(tmp_path):
    shapes = {
        "w": (20, 1, 1, 1),
        "k": (20, 1, 3, 3),
        "u": (2, 8, 1, 1),
        "v": (2, 6, 1, 1),
        "z": (2, 6, 1, 1),
    }
    tensors = {name: RNG.normal(size=shape) for name, shape in shapes.items()}
    tensors["u"][:, :3], tensors["v"][:, 1:5], tensors["z"][:, 0] = 0, 0, 0
    body = """a = Conv(x, w) r = Relu(a) d = Conv<group = 20>(r, k) t = Tanh(d)
        p, q = Split<axis = 1>(t, parts) e = Slice(q, zero, middle, one)
        f = Slice(q, back, end, one)
        g = Conv(p, u) h = Conv(e, v) i = Conv(f, z) y = Sum(g, h, i)"""
    numbers = {"parts": [8, 12], "zero": [0], "middle": [6], "one": [1], "back": [-6], "end": [99]}
    ports = "(float[n, 1, 6, 6] x) => (float[n, 2, 4, 4] y)"
    model = write(tmp_path / "m.onnx", ports, body, **tensors, **numbers)
    result = ni.reduce(model)
    assert result.removed == 8
    result.save(tmp_path / "small.onnx")
    assert_same(model, tmp_path / "small.onnx", IMAGES)


def test_the_output_is_checked_before_the_work(tmp_path, cli):
    model = cnn(tmp_path / "cnn.onnx")
    for name in ("cnn.onnx", "small.txt", "missing/small.onnx"):
        assert cli("reduce", model, "-o", tmp_path / name).code == 2
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize(
    ("name", "how", "dynamo"),
    [
        ("lenet", "duplicated", False),
        ("resnet", "zeroed_filters", False),
        ("convnext", "unread", False),
        ("bert", "zeroed_filters", False),
        ("t5", "duplicated", False),
        ("llama", "unread", True),
    ],
)
def test_exports_shrink_and_keep_their_free_axes(name, how, dynamo, tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("onnxscript")
    from tests.support.whole.disguises import exported
    from tests.support.whole.masking import masked
    from tests.support.whole.zoo import ZOO

    module, total = masked(ZOO[name].build(), ZOO[name], how)
    example = ZOO[name].example()
    free = None if dynamo else {key: {0: "batch"} for key in example}
    model = exported(module, example, tmp_path / "m.onnx", dynamo=dynamo, free=free)
    result = ni.reduce(model)
    assert all(x.removed == x.redundant or "supply" in x.stays for x in result.layers)
    result.save(tmp_path / "small.onnx")
    feeds = {
        key: np.repeat(x.numpy()[..., ::-1], 1 if dynamo else 3, 0) for key, x in example.items()
    }
    assert_same(model, tmp_path / "small.onnx", feeds)
    assert sum(layer.redundant for layer in result.layers) == total


def test_both_results_are_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    report = ni.inspect(cnn(tmp_path / "cnn.onnx"))
    labels = [
        [x.get_text() for x in ni.plot(x).legends[0].texts] for x in (report, report.reduction)
    ]
    assert labels[0] == ["dead (1)", "constant (2)", "duplicate (1)", "other (2)"]
    assert labels[1] == ["removed (4)", "other (2)"]


@pytest.mark.parametrize("dead", [0, 1])
def test_a_small_dense_file_never_grows(dead, tmp_path, cli):
    w, v = RNG.normal(size=(3, 4)), RNG.normal(size=(4, 2))
    v[:dead] = 0
    body = "a = MatMul(x, w) r = Relu(a) y = MatMul(r, v)"
    model = write(tmp_path / "m.onnx", "(float[n, 3] x) => (float[n, 2] y)", body, w=w, v=v)
    assert cli("reduce", model, "-o", tmp_path / "small.onnx").code == 0
    assert (tmp_path / "small.onnx").stat().st_size <= model.stat().st_size - 20 * dead
    assert_same(model, tmp_path / "small.onnx", {"x": np.ones((2, 3), np.float32)})


def test_a_quantised_file_is_not_passed_as_free_of_redundancy(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(cnn(tmp_path / "cnn.onnx"), tmp_path / "int8.onnx")
    assert "It is quantised" in str(ni.inspect(tmp_path / "int8.onnx"))
