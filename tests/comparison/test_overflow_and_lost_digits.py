"""No verdict hides a step that overflows or loses its digits when the file is run."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import netident as ni
from netident import Verdict
from tests.support.deployment import deployed, in_both_types
from tests.support.onnx_models import write_model


@pytest.mark.parametrize("asked", [{"atol": 1e9}, {"same_class": True, "margin": 1e9}])
@pytest.mark.parametrize(
    ("body", "end"),
    [
        ("s = Mul(x, far) t = Mul(s, small) y = MatMul(t, U)", 2000),
        ("q = MatMul(x, apart) y = LogSoftmax(q)", 4e4),
    ],
    ids=["a folded step", "a log-softmax"],
)
def test_an_overflow_outside_the_layers_is_a_difference(body, end, asked, tmp_path):
    apart = np.float16([[1, -1, 0], *np.zeros((3, 3))])
    a, b = in_both_types(tmp_path, body, apart=apart)
    found = ni.compare(a, b, box=(0, end), **asked)
    assert (found.verdict, found.gap) == (Verdict.DIFFERENT, np.inf)
    assert not np.isfinite(deployed(b, found.witness, ReferenceEvaluator)).all()


@pytest.mark.parametrize("asked", [{"atol": 0.1}, {"same_class": True, "margin": 0.1}, {}])
def test_an_overflow_that_tanh_turns_into_a_wrong_number(asked, tmp_path):
    body = "s = MatMul(x, U) t = Mul(s, small) h = Tanh(t) y = Add(h, c)"
    numbers = {"U": 200 * np.eye(4, 3, dtype=np.float16), "c": np.float16([0, 0.7, 0])}
    a, b = in_both_types(tmp_path, body, {}, small=np.float16([2.0**-18]), **numbers)
    found = ni.compare(a, b, box=([0] * 4, [400, 0, 0, 0]), **asked)
    ours, theirs = (deployed(x, found.witness, ReferenceEvaluator)[0] for x in (a, b))
    assert "B overflows there" in found.message
    assert found.gap == pytest.approx(np.abs(ours - theirs).max())
    assert found.classes == ((1, 0) if "margin" in asked else None)


def test_an_overflow_in_the_inside_of_the_box(tmp_path):
    """A narrow peak, which neither a corner nor the centre shows."""
    body = "h = Gemm(x, W, b) r = Tanh(h) y = MatMul(r, V)"
    steep = np.float16(np.repeat(np.eye(4), 2, axis=1) * 4)
    numbers = {"W": steep, "b": np.float16([-1, -3] * 4), "V": np.float16([[11e3], [-11e3]] * 4)}
    a, b = in_both_types(tmp_path, body, {}, 1, **numbers)
    found = ni.compare(a, b, box=(-1, 1), atol=1e9, timeout=0)
    assert not np.isfinite(deployed(b, found.witness, ReferenceEvaluator)).all()


@pytest.mark.parametrize(
    "middle",
    [
        "s = Add(z, big) u = Sub(s, big)",
        "p = Relu(z) s = Add(p, big) t = Relu(s) u = Sub(t, big)",
        "s = Mul(z, e) t = Mul(s, e) q = Div(t, e) u = Div(q, e)",
        "s = Mul(z, one) t = Mul(s, one) q = Div(t, one) u = Div(q, one)",
        "s = MatMul(z, E) t = MatMul(s, E) q = MatMul(t, F) u = MatMul(q, F)",
        "s = Mul(z, e) p = Relu(s) t = Mul(p, e) m = Relu(t) q = Div(m, e) k = Relu(q) "
        "u = Div(k, e)",
        "s = Div(z, e) t = Div(s, e) q = Mul(t, e) u = Mul(q, e)",
        "p = MatMul(x, B) s = Add(z, p) u = Sub(s, p)",
        "p = MatMul(x, B) s = Add(z, p) t = Concat<axis=1>(s, p) u = MatMul(t, D)",
    ],
    ids=[
        *("offset", "offset neurons", "tiny", "one tiny", "tiny products", "tiny neurons", "huge"),
        *("large term", "large term in a product"),
    ],
)
def test_no_proof_hides_a_step_that_float32_cannot_take(middle, tmp_path):
    tiny, eye = 2.0**-100, np.eye(8)
    known = {
        "big": [2.0**30],
        "e": [tiny],
        "one": [tiny, *[1.0] * 7],
        "E": eye * tiny,
        "F": eye / tiny,
        "B": 2.0**30 * np.ones((4, 8)),
        "D": np.vstack([eye, -eye]),
    }
    numbers = {name: x for name, x in known.items() if f" {name})" in middle}
    ports, shapes = "(float[n, 4] x) => (float[n, 3] y)", {"W": (4, 8), "V": (8, 3)}
    a, b = (
        write_model(tmp_path / f"{k}.onnx", ports, f"{x} r = Relu(u) y = MatMul(r, V)", rng=0, **y)
        for k, (x, y) in enumerate(
            [("u = MatMul(x, W)", shapes), (f"z = MatMul(x, W) {middle}", shapes | numbers)]
        )
    )
    for asked in ({}, {"box": (-1, 1)}, {"box": (-1, 1), "same_class": True}):
        assert ni.compare(a, b, timeout=0, **asked).verdict is not Verdict.EQUIVALENT
    found = ni.compare(a, b, box=(-1, 1), atol=0.05)
    assert not np.abs(deployed(a, found.witness) - deployed(b, found.witness)).max() <= 0.05


def test_zero_times_an_overflow_is_not_zero(tmp_path):
    ports, shapes = "(float[n, 4] x) => (float[n, 3] y)", {"W": (4, 3)}
    a = write_model(tmp_path / "a.onnx", ports, "r = Relu(x) y = MatMul(r, W)", rng=0, **shapes)
    body = (
        "r = Relu(x) z = MatMul(r, W) p = Gather<axis=1>(x, one) s = Mul(p, big) t = Mul(s, big) "
    )
    numbers = {"one": np.int64([1]), "big": [2.0**100], "zero": [0.0]}
    body += "u = Mul(t, zero) y = Add(z, u)"
    b = write_model(tmp_path / "b.onnx", ports, body, rng=0, **shapes, **numbers)
    assert ni.compare(a, b).gap == np.inf


def test_a_large_mean_that_was_folded_into_a_bias(tmp_path, cli):
    ports, mean = "(float[n, 2] x) => (float[n, 1] y)", np.float32([2**23, 2**23])
    weights = np.float32([[1.7], [-0.9]])
    a = write_model(tmp_path / "a.onnx", ports, "s = Sub(x, m) y = MatMul(s, W)", m=mean, W=weights)
    bias = np.float32(-mean.astype(float) @ weights)
    b = write_model(tmp_path / "b.onnx", ports, "y = Gemm(x, W, c)", W=weights, c=bias)
    box = 2**23, 2**23 + 50
    assert np.abs(ni.load(a)(mean) - ni.load(b)(mean)) < 0.01
    found = ni.compare(a, b, box=box, atol=0.05)
    assert np.abs(deployed(a, found.witness) - deployed(b, found.witness)).max() > 0.05
    assert ni.compare(a, b, box=box, atol=20).verdict is Verdict.EQUIVALENT
    assert ni.compare(b, b, box=box, atol=0).exact


def test_a_loose_bound_on_the_values_is_no_overflow(tmp_path):
    """The second layer subtracts a ReLU from its own copy, which one pass does not see."""
    body = "h = MatMul(x, W) r = Relu(h) y = MatMul(r, V)"
    twice = np.float16(np.eye(4)[:, [0, 0]] * 300)
    a, b = in_both_types(tmp_path, body, {}, 1, W=twice, V=np.float16([[300], [-300]]))
    assert ni.compare(a, b, box=(-1.5, 1), atol=1e9).verdict is Verdict.EQUIVALENT
