"""Claims on a box hold in runtimes that compute in 16 or 8 bits."""

import itertools
import math

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import netident as ni
from netident import Verdict
from netident.comparison.classes import ClassRule
from netident.comparison.mapping.resemblance import pair_on_box
from netident.comparison.witnesses.runtimes import OnnxRuntime
from netident.network import as_box
from netident.network.relaxation.joint import JointNetwork
from netident.network.relaxation.tightening import relax
from tests.support.deployment import WEIGHTS, deployed, in_both_types
from tests.support.onnx_models import write_model

onnxruntime = pytest.importorskip("onnxruntime")
quantising = pytest.importorskip("tests.support.quantising")

LAST = "q = MatMul(r, V) y = Add(q, c)"
BODIES = {
    "relu": f"p = MatMul(x, W) h = Add(p, b) r = Relu(h) {LAST}",
    "shifts that cancel": f"p = MatMul(x, W) s = Add(p, far) h = Sub(s, far) r = Relu(h) {LAST}",
    "scaled inputs": f"s = Add(x, far) t = Mul(s, small) h = Gemm(t, W, b) r = Tanh(h) {LAST}",
    "silu": f"h = Gemm(x, W, b) s = Sigmoid(h) r = Mul(h, s) {LAST}",
    "skip": "h = Gemm(x, W, b) r = LeakyRelu(h) q = MatMul(r, V) s = MatMul(x, U) y = Add(q, s)",
    "last tanh": "h = Gemm(x, W, b) r = Relu(h) q = Gemm(r, V, c) y = Tanh(q)",
    "softmax": "h = Gemm(x, W, b) r = Relu(h) q = Gemm(r, V, c) y = Softmax(q)",
    "relu, log-softmax": "h = Gemm(x, W, b) r = Relu(h) q = Gemm(r, V, c) s = Relu(q) "
    "y = LogSoftmax(s)",
}


def bound_on(a, b, box, **claim):
    a, b = ni.load(a), ni.load(b)
    rounds = pair_on_box(a, b, box, np.random.default_rng(0), **claim).rounds(a, b, math.inf)
    return min(x.bound for x in itertools.islice(rounds, 2))


def assert_bounds_hold(a, b, centre, radius, runner):
    box = as_box((centre - radius, centre + radius), len(centre))
    points = box.sample(2000, np.random.default_rng(0))
    ours, theirs = (np.float64(deployed(x, points, runner)) for x in (a, b))
    assert np.abs(ours - theirs).max() <= bound_on(a, b, box, atol=0.0) + 1e-6
    scores = np.log(ours) if ni.load(a).head == "softmax" else ours
    leads = np.diff(np.sort(scores))[:, -1][ours.argmax(axis=1) != theirs.argmax(axis=1)]
    assert leads.max(initial=-np.inf) <= bound_on(a, b, box, rule=ClassRule()) + 1e-6
    return np.abs(ours - theirs).max()


def on_a_boundary(path):
    network, rng = ni.load(path), np.random.default_rng(1)
    points = rng.normal(size=(3000, network.n_inputs))
    return points[np.diff(np.sort(network(points)))[:, -1].argmin()], points[0]


@pytest.mark.parametrize("runner", [onnxruntime.InferenceSession, ReferenceEvaluator])
@pytest.mark.parametrize("body", BODIES)
def test_bounds_cover_float16_arithmetic(body, runner, tmp_path):
    a, b = in_both_types(tmp_path, BODIES[body])
    assert max(assert_bounds_hold(a, b, x, 3e-3, runner) for x in on_a_boundary(a)) > 1e-5


def test_equal_weights_in_float16_are_no_answer_to_a_sharp_question(tmp_path, cli):
    a, b = in_both_types(tmp_path, BODIES["relu"])
    assert cli("compare", a, b, "--proof", tmp_path / "p.json").code == 0
    found = ni.compare(a, b, box=(-1, 1), atol=1e-3, timeout=600)
    assert np.abs(deployed(a, found.witness) - deployed(b, found.witness)).max() > 1e-3
    assert "Replayed A and B in onnxruntime" in found.message
    found = ni.compare(a, b, box=(-1, 1), same_class=True, timeout=600)
    assert found.classes == tuple(deployed(x, found.witness).argmax() for x in (a, b))
    assert found.classes[0] != found.classes[1]
    for asked in (["--atol", "1e-3"], ["--same-class"]):
        assert cli("compare", a, b, "--box=-1:1", *asked, "--replay", tmp_path / "p.json").code == 3
    within = ni.compare(a, b, box=(-1, 1), atol=0.2, timeout=600)
    assert "B computes in float16, and that rounding is included" in within.message
    assert ni.compare(b, b, box=(-1, 1), atol=0).exact


@pytest.mark.parametrize("last", ["Softmax", "Sigmoid"])
def test_a_probability_that_is_cast_to_float16(last, tmp_path):
    width = 2 if last == "Softmax" else 1
    a, b = (
        write_model(
            tmp_path / f"{k}.onnx",
            f"(float[n, 1] x) => (float[n, {width}] y)",
            f"z = MatMul(x, W) p = {last}(z) {end}",
            W=np.float32([[1, 0][:width]]),
        )
        for k, end in enumerate(["y = Identity(p)", "h = Cast<to=10>(p) y = Cast<to=1>(h)"])
    )
    points = np.linspace(6, 7, 200)[:, None]
    gap = np.abs(deployed(a, points) - deployed(b, points)).max()
    assert gap <= bound_on(a, b, as_box((6, 7), 1), atol=0.0) < 5e-3
    # B's probability is exactly one half here, which names class 0.
    ends = (1e-4, 2e-4) if last == "Sigmoid" else (-2e-4, -1e-4)
    assert (deployed(b, ends[:1]) == 0.5).all()
    assert ni.compare(a, b, box=ends, same_class=True, timeout=0).classes == (1, 0)


def with_8_bit_weights(folder, body):
    """The same numbers as reals, and as levels that the file dequantises."""
    rng, step = np.random.default_rng(0), np.float32(2.0**-6)
    levels = {"W": (32, 16), "V": (16, 3), "U": (32, 3)}
    levels = {
        x: rng.integers(-127, 128, shape, np.int8) for x, shape in levels.items() if x in body
    }
    numbers = {name: step * x for name, x in levels.items()}
    numbers |= {"far": np.float32([3])} if "far" in body else {}
    a = write_model(folder / "a.onnx", "(float[n, 32] x) => (float[n, 3] y)", body, **numbers)
    model = onnx.load(a)
    model.graph.initializer.append(helper.make_tensor("step", TensorProto.FLOAT, [], [step]))
    for tensor in model.graph.initializer:
        if (name := tensor.name) in levels:
            tensor.CopyFrom(numpy_helper.from_array(levels[name], f"{name}8"))
            model.graph.node.insert(
                0, helper.make_node("DequantizeLinear", [f"{name}8", "step"], [name])
            )
    onnx.save(model, folder / "b.onnx")
    return a, folder / "b.onnx"


@pytest.mark.parametrize(
    "body",
    [
        "h = MatMul(x, W) r = Relu(h) y = MatMul(r, V)",
        "s = Add(x, far) h = Gemm(s, W) y = Gemm(h, V)",
        "h = MatMul(x, W) q = MatMul(h, V) s = MatMul(x, U) y = Add(q, s)",
    ],
)
def test_bounds_cover_what_onnxruntime_makes_of_quantised_weights(body, tmp_path):
    """Its newer versions run such a product as MatMulNBits, on inputs rounded to 8 bits."""
    a, b = with_8_bit_weights(tmp_path, body)
    gaps = [
        assert_bounds_hold(a, b, x, 0.01, onnxruntime.InferenceSession) for x in on_a_boundary(a)
    ]
    found = ni.compare(a, b, box=(-1, 1), atol=1e-2, timeout=0)
    assert found.verdict is (Verdict.DIFFERENT if max(gaps) > 1e-2 else Verdict.UNDECIDED)


def with_its_quantised_copy(folder, body, **options):
    ports, shapes = "(float[n, 4] x) => (float[n, 3] y)", {**WEIGHTS, "U": (8, 8), "d": (8,)}
    used = {name: x for name, x in shapes.items() if f" {name})" in body or f" {name}," in body}
    a = quantising.with_plain_opsets(write_model(folder / "a.onnx", ports, body, rng=0, **used))
    return a, quantising.quantise(a, options.pop("form", "qdq"), **options)


def assert_encloses_onnxruntime(path):
    """At the inputs where it is furthest from the function that the file states."""
    network, given = ni.load(path), quantising.inputs_for(path, 2000)
    points, outputs = (np.float64(x).reshape(len(x), -1) for x in (given, deployed(path, given)))
    rows = np.argsort(-np.abs(outputs - network(points)).max(axis=1))[:20]
    joint, worst = JointNetwork([network], as_run=True), points[rows]
    with np.errstate(all="ignore"):
        relaxed = relax(joint, joint.unbounded(worst, worst), all_of=lambda _: True)
    low, high = relaxed.values[joint.outputs[0]]
    assert (np.abs(outputs[rows] - (low + high) / 2) <= (high - low) / 2 + 1e-5).all()


@pytest.mark.parametrize("middle", ["g = Gemm(r, U, d)", "m = MatMul(r, U) g = Add(m, d)"])
@pytest.mark.parametrize(
    "options",
    [
        {"nodes_to_exclude": ["g", "m"]},
        {"nodes_to_exclude": ["g", "m"], "form": "qoperator"},
        {"extra_options": {"QuantizeBias": False}},
    ],
    ids=["a layer left out", "the same in QOperator", "real biases"],
)
def test_bounds_cover_what_onnxruntime_rounds_between_quantisers(middle, options, tmp_path):
    body = f"h = Gemm(x, W, b) r = Relu(h) {middle} s = Relu(g) y = Gemm(s, V, c)"
    _, b = with_its_quantised_copy(tmp_path, body, **options)
    assert_encloses_onnxruntime(b)


@pytest.mark.parametrize("product", ["Gemm", "Conv"])
@pytest.mark.parametrize(
    "options",
    [
        {"extra_options": {"QDQDisableWeightAdjustForInt32Bias": True}},
        {"extra_options": {"QuantizeBias": False}},
    ],
    ids=["a whole bias", "a real bias"],
)
def test_bounds_cover_a_sum_that_wraps_around_in_32_bits(product, options, tmp_path):
    """A channel with tiny weights gets so fine a step that its bias fills int32."""
    end, weights = (product == "Conv") * (1, 1), np.random.default_rng(0).normal(size=(3, 4))
    weights[0] = 1e-5, -1e-5, 0, 0
    ports = ["float" + str(["n", k, *end]).replace("'", "") for k in (4, 3)]
    a = write_model(
        tmp_path / "a.onnx",
        "({} x) => ({} y)".format(*ports),
        "y = Conv(x, W, b)" if end else "y = Gemm<transB=1>(x, W, b)",
        W=weights.reshape(3, 4, *end),
        b=[-9.0, 0.5, 0.5],
    )
    options = {"form": "qdq", "per_channel": True, "weights": "QUInt8", **options}
    assert_encloses_onnxruntime(quantising.quantise(quantising.with_plain_opsets(a), **options))


@pytest.mark.parametrize("product", ["QLinearConv", "com.microsoft.QGemm"])
def test_bounds_cover_a_fused_sum_that_wraps_around(product, tmp_path):
    end, last = ((1, 1), "t, z, b") if "Conv" in product else ((), "b, t, z")
    body = f"q = QuantizeLinear(x, s, z) p = {product}(q, s, z, W, u, z, {last}) "
    numbers = {k: np.array(x, np.float32) for k, x in {"s": 0.02, "u": 1e-7, "t": 0.05}.items()}
    path = write_model(
        tmp_path / "b.onnx",
        "(float[n, 2{0}] x) => (float[n, 2{0}] y)".format(", 1" * len(end)),
        body + "y = DequantizeLinear(p, t, z)",
        W=np.uint8([[90, 140], [170, 100]]).reshape(2, 2, *end),
        b=np.int32([2**31 - 1, 7]),
        z=np.array(128, np.uint8),
        **numbers,
    )
    assert_encloses_onnxruntime(path)


def test_bounds_cover_a_bias_whose_scale_onnxruntime_ignores(tmp_path):
    """The quantiser moves `beta` into that scale."""
    body = "h = Gemm<beta=2.0>(x, W, b) r = Relu(h) y = Gemm(r, V, c)"
    assert_encloses_onnxruntime(with_its_quantised_copy(tmp_path, body)[1])


@pytest.mark.parametrize("form", quantising.FORMS)
@pytest.mark.parametrize("kind", ["gemm", "conv"])
def test_ordinary_biases_cost_a_bound_nothing(kind, form, tmp_path):
    a = quantising.float_model(tmp_path / "a.onnx", kind)
    assert not ni.load(quantising.quantise(a, form, per_channel=True)).runs_coarsely


def test_a_grid_as_fine_as_the_error_of_a_float32_sigmoid(tmp_path):
    body = (
        "h = Sub(x, far) r = Sigmoid(h) q = QuantizeLinear(r, s, z) y = DequantizeLinear(q, t, z)"
    )
    numbers = {"s": np.array(1e-7, np.float32), "t": np.array(1, np.float32), "far": [13.0]}
    ports, zero = "(float[n, 3] x) => (float[n, 3] y)", np.array(0, np.uint8)
    assert_encloses_onnxruntime(write_model(tmp_path / "b.onnx", ports, body, z=zero, **numbers))


def test_float32_can_tip_a_tie_between_levels_of_16_bits(tmp_path):
    body = "h = MatMul(x, W) q = QuantizeLinear(h, s, z) y = DequantizeLinear(q, s, z)"
    grid = {"s": np.array(1e-3, np.float32), "z": np.array(1 << 15, np.uint16)}
    ports = "(float[n, 64] x) => (float[n, 32] y)"
    path = write_model(tmp_path / "b.onnx", ports, body, opset=21, rng=0, W=(64, 32), **grid)
    assert_encloses_onnxruntime(path)


def test_bounds_cover_two_quantisers_that_onnxruntime_merges(tmp_path):
    ports, numbers = "(float[n, 3] x) => (float[n, 3] y)", {}
    pair = "q{0} = QuantizeLinear({1}, s{0}, z{0}) {2} = DequantizeLinear(q{0}, s{0}, z{0}) "
    for k, (step, zero) in enumerate([(0.1, 10), (0.013, 200)]):
        numbers |= {f"s{k}": np.array(step, np.float32), f"z{k}": np.array(zero, np.uint8)}
    body = "m = Neg(x) " + pair.format(0, "m", "h") + pair.format(1, "h", "y")
    assert_encloses_onnxruntime(write_model(tmp_path / "b.onnx", ports, body, **numbers))


@pytest.mark.parametrize("asked", [{"atol": 2.0}, {"same_class": True}])
def test_a_runtime_that_does_something_else_refutes_the_bound(asked, tmp_path, monkeypatch):
    a, b = with_its_quantised_copy(tmp_path, "h = Gemm(x, W, b) r = Relu(h) y = Gemm(r, V, c)")
    box = on_a_boundary(a)[1] + [[-0.01], [0.01]]
    assert ni.compare(a, b, box=box, **asked).verdict is Verdict.EQUIVALENT
    run = OnnxRuntime.__call__
    monkeypatch.setattr(OnnxRuntime, "__call__", lambda x, y: run(x, y) * (1, -9)[x.path == b])
    found = ni.compare(a, b, box=box, **asked)
    assert (found.verdict, found.bound) == (Verdict.DIFFERENT, np.inf)
    assert "They agree" not in str(found)
    found = ni.compare(a, b, box=box, atol=1e6, timeout=0)
    assert (found.verdict, found.bound) == (Verdict.UNDECIDED, np.inf)


@pytest.mark.parametrize(
    ("last", "asked", "ends"),
    [
        ("Sigmoid", {}, ([20, 25], [9, 25])),
        ("Softmax", {"lowest": True}, ([-110, -120], [-9, -120])),
    ],
)
def test_outputs_that_float32_cannot_tell_apart(last, asked, ends, tmp_path):
    """Class 1 leads in both. In A it ties with class 0 when it is run, so class 0 is named."""
    a, b = (
        write_model(
            tmp_path / f"{k}.onnx",
            "(float[n, 1] x) => (float[n, 3] y)",
            f"z = Gemm(x, W, c) y = {last}(z)",
            W=np.float32([[1, 1, 1]]),
            c=np.float32([*scores, 0]),
        )
        for k, scores in enumerate(ends)
    )
    pick = np.argmin if asked else np.argmax
    found = ni.compare(a, b, box=(0, 1), same_class=True, timeout=0, **asked)
    if pick(deployed(a, [0.5])) != pick(deployed(b, [0.5])):
        assert found.verdict is Verdict.DIFFERENT
    assert found.verdict is not Verdict.EQUIVALENT


def test_what_only_16_bit_arithmetic_shows_is_said(tmp_path):
    """Networks, unlike their files, have no runtime that could confirm it."""
    a, b = map(ni.load, in_both_types(tmp_path, BODIES["relu"]))
    found = ni.compare(a, b, box=(-1, 1), atol=1e-3, timeout=0)
    assert found.verdict is Verdict.UNDECIDED
    assert "With every layer rounded to float16" in str(found)
    assert "should cancel" not in str(found)


def test_a_probability_that_is_rounded_to_zero_does_not_make_a_model_sure(tmp_path):
    ports, grid = "(float[n, 1] x) => (float[n, 2] y)", {"z": np.array(0, np.uint8)}
    body = (
        "h = MatMul(x, W) p = Softmax(h) q = QuantizeLinear(p, s, z) y = DequantizeLinear(q, s, z)"
    )
    a, b = (
        write_model(tmp_path / f"{k}.onnx", ports, body, W=row, s=np.array(2**-8, "f4"), **grid)
        for k, row in enumerate(np.float32([[[1, 0]], [[0, 1]]]))
    )
    assert deployed(a, [7.0])[0, 1] == 0
    verdicts = [ni.compare(a, b, box=(7, 8), same_class=True, margin=x).verdict for x in (6, 9)]
    assert verdicts == [Verdict.DIFFERENT, Verdict.EQUIVALENT]


def test_a_proof_says_nothing_outside_its_box(tmp_path):
    a, b = map(ni.load, in_both_types(tmp_path, BODIES["relu"]))
    proof = ni.compare(a, b, box=(-1, 1), atol=1).proof
    assert proof.check(a, b, box=(0, 1)) <= 1
    assert proof.check(a, b, box=(0, 2)) is None
