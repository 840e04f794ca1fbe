from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import netident as ni
from netident import graph
from netident.network import Port, Signature
from tests.support.disguises import shuffle
from tests.support.networks import random_network

X = np.random.default_rng(0).normal(size=(5, 3))


def run_onnx(path, x):
    session = onnxruntime.InferenceSession(path)
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, session.run(None, {session.get_inputs()[0].name: x}), strict=True))


@pytest.fixture
def model(tmp_path):
    ni.save(random_network((3, 6, 4, 2)), tmp_path / "a.onnx")
    return tmp_path / "a.onnx"


def test_activation_prints_its_constants_and_draws(cli, tmp_path):
    done = cli("activation", "clipped_relu", "--epsilon", "1e-3", "--plot", tmp_path / "s.png")
    assert done.code == 0
    assert all(
        text in done.out for text in ("693.147", "0.0005", "9.592e-04", "5.069e-04", "ideal")
    )
    assert (tmp_path / "s.png").stat().st_size > 10_000
    data = cli("activation", "isru(2)", "--json").json
    assert data["measured_error"] <= data["error_bound"] < data["epsilon"]
    assert ni.get_activation(data["activation"]).identifiable
    refused = cli("activation", "gelu")
    assert (refused.code, "unbounded" in refused.err) == (2, True)


def test_amalgam_writes_one_model_with_every_output(cli, model, tmp_path):
    a = ni.load(model)
    b = shuffle(replace(a, layers=(*a.hidden, random_network((3, 6, 4, 1), rng=1).output)))
    ports = Port("features", ("n", 3), "float64"), Port("score", ("n", 1), "float64")
    ni.save(replace(b, signature=Signature(ports[:1], ports[1:])), tmp_path / "b.onnx")
    out, picture = tmp_path / "both.onnx", tmp_path / "both.svg"
    data = cli("amalgam", model, tmp_path / "b.onnx", "-o", out, "--plot", picture, "--json").json
    assert (data["layout"], data["neurons_before"], data["neurons_after"]) == ("3-6-4-3", 23, 13)
    outputs = run_onnx(out, X)
    np.testing.assert_allclose(outputs["a.output"], a(X), atol=1e-14)
    np.testing.assert_allclose(outputs["b.score"], b(X), atol=1e-14)
    assert picture.exists()
    assert cli("amalgam", model).code == 2


def test_amalgam_drops_a_softmax_only_when_asked(cli, model, tmp_path):
    classifier, out = tmp_path / "c.onnx", tmp_path / "both.onnx"
    ni.save(replace(ni.load(model), head="softmax"), classifier)
    assert "--logits" in cli("amalgam", model, classifier, "-o", out).err
    assert cli("amalgam", model, classifier, "-o", out, "--logits").code == 0
    np.testing.assert_allclose(run_onnx(out, X)["c.logits"], ni.load(model)(X), atol=1e-14)


def test_anchor_keeps_the_types_of_a_float32_model(cli, model, tmp_path):
    ni.save(ni.load(model), model, dtype="float32")
    assert cli("anchor", model, "0=0.1", "-o", tmp_path / "fixed.onnx").code == 0
    found = run_onnx(tmp_path / "fixed.onnx", X[:, 1:].astype(np.float32))["output"]
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, ni.load(model)(X * [0, 1, 1] + [0.1, 0, 0]), atol=1e-6)


def test_anchor_specialises_a_model(cli, model, tmp_path):
    out = tmp_path / "fixed.onnx"
    assert cli("anchor", model, "0=-1.5", "x[2]=2e-1", "-o", out).code == 0
    expected = ni.load(model)(X * [0, 1, 0] + [-1.5, 0, 0.2])
    np.testing.assert_allclose(run_onnx(out, X[:, [1]])["output"], expected, atol=1e-14)
    assert cli("anchor", model, "--search", 1, "--json").json["clones"] == []


def test_anchor_keeps_outputs_in_place_unless_told(cli, tmp_path):
    path = tmp_path / "m.npz"
    ni.save(graph.from_edges([("x", "a", 1), ("y", "b", 2)], "tanh"), path)
    kept = cli("anchor", path, "0=1", "--json").json
    assert (kept["outputs"], kept["constant_outputs"]) == ([0, 1], {"0": np.tanh(1)})
    assert cli("anchor", path, "0=1", "--drop-constant-outputs", "--json").json["outputs"] == [1]


def test_a_failed_search_writes_nothing(cli, tmp_path):
    edges = [
        ("y", "p", 1),
        ("y", "q", -1),
        ("x", "a", 1),
        ("x", "b", 1),
        ("p", "a", 1),
        ("q", "a", 1),
    ]
    ni.save(graph.from_edges(edges, "tanh"), tmp_path / "m.npz")
    assert cli("anchor", tmp_path / "m.npz", "--search", 0, "-o", tmp_path / "out.npz").code == 3
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.parametrize(
    "values", [[], ["0"], ["a=1"], ["0=1,5"], ["0=nan"], ["7=1"], ["0=1", "0=2"]]
)
def test_bad_values_are_refused(cli, model, values):
    done = cli("anchor", model, *values)
    assert (done.code, "internal" in done.err) == (2, False)


def test_no_command_overwrites_its_model(cli, model):
    before = model.read_bytes()
    for command in (("amalgam", model, model), ("anchor", model, "0=1")):
        assert cli(*command, "-o", model).code == 2
    assert model.read_bytes() == before
