"""What `reduce` and `align` give must work in floating point, as onnxruntime computes it."""

import numpy as np
import onnx
import pytest

import netident as ni
from tests.support.networks import random_network

runtime = pytest.importorskip("onnxruntime")
X = np.array([[0.3], [-2.5], [0.01]])


def run(path, points):
    session = runtime.InferenceSession(path)
    port = session.get_inputs()[0]
    dtype = np.float32 if port.type == "tensor(float)" else np.float64
    return session.run(None, {port.name: points.astype(dtype)})[0]


def far_kink(distance, activation="relu"):
    """The identity, near zero."""
    weights = [[[1], [-1], [1]], [[1, -1, 1]]]
    return ni.Network.from_layers(weights, [[0, 0, -distance], [0]], activation)


@pytest.mark.parametrize("activation", ["relu", "softplus"])
@pytest.mark.parametrize("distance", [1e3, 1e8, 1e17])
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-6), ("float64", 1e-14)])
def test_a_far_kink_is_not_turned_around(activation, distance, dtype, error, cli, tmp_path):
    network, a, b = far_kink(distance, activation), tmp_path / "a.onnx", tmp_path / "b.onnx"
    ni.save(network, a, dtype=dtype)
    assert cli("reduce", a, "-o", b).code == 0
    np.testing.assert_allclose(run(b, X), X, rtol=0, atol=error)
    result = ni.reduce(network, exact=True)
    ni.save(result.network, b, dtype=dtype)
    np.testing.assert_allclose(run(b, X), X, rtol=0, atol=error)
    assert (result.held_back, result.minimal, result.least_neurons) == (True, False, 2)


def test_a_near_kink_still_is():
    result = ni.reduce(far_kink(10))
    assert (result.neurons, result.minimal, result.held_back) == (2, True, False)


def test_harmless_steps_are_still_taken():
    weights = [[[1], [-1], [1], [2], [0]], [[1, -1, 1, 1, 1]]]
    result = ni.reduce(ni.Network.from_layers(weights, [[0, 0, -1e8, 0, 1], [0]], "relu"))
    assert result.neurons == 3


def test_theory_counts_the_steps_that_were_left_out():
    report = ni.inspect(far_kink(1e8))
    assert report.identifiability.determined is False
    assert [c.holds for c in report.conditions if c.name == "irreducible"] == [False]


def test_a_merge_does_not_overflow_float32(cli, tmp_path):
    weights = [[[2.0**-100], [2.0**40]], [[1, 2.0**-5]]]
    network, a, b = (
        ni.Network.from_layers(weights, None, "relu"),
        *(tmp_path / f"{x}.onnx" for x in "ab"),
    )
    ni.save(network, a, dtype="float32")
    assert cli("reduce", a, "-o", b).code == 0
    np.testing.assert_allclose(run(b, X), network(X), rtol=1e-6)


def test_a_wide_box_does_not_drown_small_inputs(tmp_path):
    # Two always-on neurons of a large bias and a small effect, beside two that switch.
    weights = [[[1], [1], [1], [-1]], [[1e-9, 1e-9, 1, 1]]]
    network = ni.Network.from_layers(weights, [[2e8, 3e8, 0, 0], [0]], "relu")
    ni.save(ni.reduce(network, box=(-1e8, 1e8)).network, tmp_path / "b.onnx", dtype="float32")
    np.testing.assert_allclose(run(tmp_path / "b.onnx", X), network(X), atol=1e-5)


def test_align_does_not_flip_onto_a_far_kink(tmp_path):
    b = far_kink(1e8)
    a = ni.Network.from_layers([[[1], [-1], [-1]], [[1, -1, 1]]], [[0, 0, 1e8], [0]], "relu")
    ni.save(ni.align(a, b).network, tmp_path / "b.onnx", dtype="float32")
    np.testing.assert_allclose(run(tmp_path / "b.onnx", X), X, atol=1e-6)


def test_a_numpy_tolerance_is_a_number_like_any_other():
    network = random_network((2, 30, 1), "tanh")
    narrow, wide = (
        ni.reduce(network, box=(0, 0.1), atol=kind(0.125), timeout=kind(5))
        for kind in (np.float16, float)
    )
    assert (narrow.steps, narrow.bound) == (wide.steps, wide.bound)


@pytest.mark.parametrize("box", ["-1e308:1e308", "1e300:1e301", "0:1e-310"])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize(
    "command", ["reduce", "reduce --atol 1", "probes", "twin x.npy", "recover", "compare b.npz"]
)
def test_an_extreme_box_is_no_internal_error(cli, command, activation, box, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        ni.save(random_network((2, 3, 1), activation, seed), f"{name}.npz")
    np.save("x.npy", np.eye(2))
    verb, *rest = command.split()
    limit = ["--timeout", 0.2] * (verb in ("reduce", "compare"))
    run = cli(verb, "a.npz", *rest, f"--box={box}", *limit)
    assert run.code != 2 or "The box must" in run.err


@pytest.mark.parametrize("command", ["convert a.onnx", "reduce a.onnx", "align a.onnx a.onnx"])
def test_a_folded_mean_is_not_taken_off_in_float32(cli, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 20]>
        g (float[n, 1] x) => (float[n, 1] y)
        <float[1] mean = {8388608}, float[1, 2] A = {0.7, -1.3}, float[2, 1] B = {1.1, 0.6}>
        { c = Sub(x, mean) z = MatMul(c, A) h = Relu(z) y = MatMul(h, B) }"""
    )
    onnx.save(model, "a.onnx")
    points = 2.0**23 + np.arange(-5, 5)[:, None]
    assert cli(*command.split(), "-o", "b.onnx").code == 0
    np.testing.assert_allclose(run("b.onnx", points), run("a.onnx", points), atol=1e-5)
    refused = cli(*command.split(), "-o", "c.onnx", "--dtype", "float32")
    assert (refused.code, "Leave out --dtype" in refused.err) == (2, True)
    assert not (tmp_path / "c.onnx").exists()
