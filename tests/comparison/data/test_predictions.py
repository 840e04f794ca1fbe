"""Which outputs `same_class` asks about, and how it reads them."""

import numpy as np
import pytest

import netident as ni
from netident.cli.app import main
from tests.support.onnx_models import session, write_model
from tests.support.quantising import quantise, with_plain_opsets

EQUIVALENT, DIFFERENT, UNDECIDED = ni.Verdict
X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)


def pair(tmp_path, ports, body, values, **shared):
    """Two models that differ in the constant `k`."""
    return [
        write_model(tmp_path / f"{side}.onnx", ports, body, k=value, **shared)
        for side, value in zip("ab", values, strict=True)
    ]


@pytest.mark.parametrize("names", [("p", "q"), ("start_logits", "end_logits")])
def test_every_head_is_asked_about(tmp_path, names):
    first, second = names
    ports = f"(float[n, 3] x) => (float[n, 3] {first}, float[n, 3] {second})"
    a, b = pair(tmp_path, ports, f"{first} = Identity(x) {second} = Mul(x, k)", (1.0, -1.0))
    result = ni.compare(a, b, data=X, same_class=True)
    assert (result.verdict, result.failures, result.agreement) == (DIFFERENT, 40, 0)
    assert f"class of {second} differs" in result.message
    row = X[result.worst_rows[0].row]
    assert result.worst_rows[0].classes == (row.argmax(), row.argmin())
    assert result.layers
    part = ni.compare(a, b, data=X, same_class=True, only=first)
    assert (part.verdict, part.exact) == (EQUIVALENT, False)
    assert f"covers only {first}" in part.message
    with pytest.raises(ni.InputError, match=f"They share {first}, {second}"):
        ni.compare(a, b, data=X, only="other")
    np.save(tmp_path / "x.npy", X)
    command = ["compare", str(a), str(b), "--data", str(tmp_path / "x.npy"), "--atol", "0"]
    assert (main(command), main([*command, "--only", first])) == (1, 0)


def test_features_beside_logits_have_no_class_but_their_gap_is_explained(tmp_path):
    ports = "(float[n, 3] x) => (float[n, 3] hidden, float[n, 3] logits)"
    a, b = pair(tmp_path, ports, "logits = Identity(x) hidden = Mul(x, k)", (1.0, -1.0))
    result = ni.compare(a, b, data=X, same_class=True)
    assert "only: the top class of logits agrees" in result.message
    assert result.layers


def test_the_label_beside_the_scores_must_agree_too(tmp_path):
    ports = "(float[n, 3] x) => (int64[n] label, float[n, 3] probs)"
    body = "probs = Softmax(x) s = Add(x, k) label = ArgMax<axis=1, keepdims=0>(s)"
    a, b = pair(tmp_path, ports, body, ([0.0] * 3, [0.5, 0.0, 0.0]))
    flips = X.argmax(1) != (X + np.array([0.5, 0, 0])).argmax(1)
    result = ni.compare(a, b, data=X, same_class=True)
    assert result.failures == flips.sum() > 0
    assert "how the two are run" not in str(result)
    assert ni.compare(a, b, data=X, same_class=True, margin=0.51).verdict is EQUIVALENT


@pytest.mark.parametrize(
    ("sizes", "order"),
    [((5,), "0, 1, 2"), ((5,), "0, 2, 1"), ((1,), "0, 1, 2"), ((4, 5), "0, 1, 2, 3"),
     ((4, 5), "0, 2, 3, 1"), ((2, 4, 5), "0, 1, 2, 3, 4")],
)  # fmt: skip
@pytest.mark.parametrize("classes", [1, 3])
def test_classes_run_along_the_channels_in_any_layout(tmp_path, sizes, order, classes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 2, *sizes)).astype(np.float32)
    weights = rng.normal(size=(2, classes, 2))
    free = ", ".join(f"d{k}" for k in range(len(sizes) + 1))
    ports = f"(float[n, 2, {', '.join(map(str, sizes))}] x) => (float[n, {free}] y)"
    kernels = [w.reshape(classes, 2, *[1] * len(sizes)) for w in weights]
    a, b = pair(tmp_path, ports, f"c = Conv(x, k) y = Transpose<perm=[{order}]>(c)", kernels)
    scores = np.einsum("sci,ni...->scn...", weights, x)
    named = scores.argmax(axis=1) if classes > 1 else scores[:, 0] > 0
    result = ni.compare(a, b, data=x, same_class=True)
    assert result.agreement == pytest.approx((named[0] == named[1]).mean())


@pytest.mark.parametrize(("kind", "code"), [("bool", 9), ("uint8", 2)])
def test_a_mask_is_compared_entry_by_entry(tmp_path, kind, code):
    ports = f"(float[n, 2, 2] x) => ({kind}[n, 2, 2] y)"
    a, b = pair(tmp_path, ports, f"g = Greater(x, k) y = Cast<to={code}>(g)", (0.0, 1.5))
    result = ni.compare(a, b, data=[[[2.0, 1.0], [2.0, 1.0]]], same_class=True)
    assert (result.verdict, result.agreement) == (DIFFERENT, 0.5)


def test_one_number_behind_a_hard_sigmoid_is_a_probability(tmp_path):
    ports = "(float[n, 1] x) => (float[n, 1] y)"
    a, b = pair(tmp_path, ports, "m = MatMul(x, k) y = HardSigmoid(m)", ([[1.0]], [[-1.0]]))
    result = ni.compare(a, b, data=[[1.0], [-1.0]], same_class=True)
    assert result.failures == 2
    assert "above 0.5 or not" in result.message


def test_one_logit_of_a_dynamically_quantised_model_is_no_probability(tmp_path):
    ports, body = "(float[n, 2] x) => (float[n, 1] y)", "t = Tanh(x) y = MatMul(t, W)"
    a = write_model(tmp_path / "a.onnx", ports, body, W=[[0.5], [0.4]])
    b, x = quantise(with_plain_opsets(a), "dynamic"), np.abs(X[:, :2])
    assert "class (above 0 or not) agrees" in ni.compare(a, b, data=x, same_class=True).message


def test_the_first_rows_do_not_decide_what_a_probability_is(tmp_path):
    ports = "(float[n, 2] x) => (float[n, 2] y)"
    a, b = pair(tmp_path, ports, "y = Add(x, k)", ([0.0, 0.0], [0.0, 0.01]))
    x = np.array([[0.7, 0.3]] * 5000 + [[-1.0, -1.005]])
    for rows in (x, x[::-1]):
        result = ni.compare(a, b, data=rows, same_class=True)
        assert (result.rows, result.failures) == (5001, 1)


def test_confidence_is_the_probability_that_a_gives(tmp_path):
    ports, x = "(float[n, 2] x) => (float[n, 2] y)", np.array([[5.0, 4.0]], np.float32)
    a, b = pair(tmp_path, ports, "s = Add(x, k) y = Sigmoid(s)", ([0.0, 0.0], [0.0, 2.0]))
    chance = float(session(a).run(None, {"x": x})[0].max())
    asked = {"data": x, "same_class": True}
    assert ni.compare(a, b, **asked, confidence=chance - 1e-3).verdict is DIFFERENT
    assert ni.compare(a, b, **asked, confidence=chance + 1e-3).verdict is UNDECIDED
