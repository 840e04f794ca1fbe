from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import netident as ni
from tests.support.disguises import plant_removable, store
from tests.support.networks import random_network


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "model.onnx"
    ni.save(store(plant_removable(random_network((3, 6, 5, 2)))), path, dtype="float32")
    return path


def run_onnx(path, points):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: points.astype(np.float32)})[0]


def test_reduce_writes_a_smaller_model_that_replaces_the_original(cli, model):
    output = model.with_name("small.onnx")
    run = cli("reduce", model, "-o", output, "--json")
    assert (run.code, run.json["layout"], run.json["minimal"]) == (0, "3-6-5-2", False)
    assert len(run.json["steps"]) == 16
    assert run.json["bound"] <= run.json["file_bound"] < 1e-4
    points = np.random.default_rng(0).normal(size=(20, 3))
    np.testing.assert_allclose(run_onnx(output, points), run_onnx(model, points), atol=1e-5)
    types = {tensor.data_type for tensor in onnx.load(output).graph.initializer}
    assert onnx.TensorProto.DOUBLE not in types


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".nnet", ".onnx"])
def test_exact_writes_every_digit(cli, model, suffix):
    options = ["--exact", "--json", *["--dtype", "float64"] * (suffix == ".onnx")]
    run = cli("reduce", model, "-o", model.with_name("out" + suffix), *options)
    assert run.code == 0
    assert run.json["file_bound"] < 1e-13


def test_the_tolerance_covers_the_written_file(cli, model):
    arguments = ["reduce", model, "-o", model.with_name("out.npz"), "--box", "-0.1:0.1", "--json"]
    run = cli(*arguments, "--atol", "1e-11", "--timeout", "0")
    assert run.json["file_bound"] <= 1e-11
    run = cli(*arguments, "--atol", "1e-11", "--timeout", "0", "--dtype", "float32")
    assert run.code == 2
    assert "--dtype" in run.json["error"]


def test_an_exact_copy_in_the_same_format_stays_in_float32(cli, model):
    output, points = model.with_name("out.onnx"), np.random.default_rng(0).normal(size=(20, 3))
    run = cli("reduce", model, "-o", output, "--exact")
    assert (run.code, "add --dtype float64" in run.out) == (0, True)
    assert output.stat().st_size < model.stat().st_size
    assert onnx.TensorProto.DOUBLE not in {x.data_type for x in onnx.load(output).graph.initializer}
    np.testing.assert_allclose(run_onnx(output, points), run_onnx(model, points), atol=1e-5)


def test_the_merges_leave_room_in_the_tolerance_for_rounding_the_file(cli, tmp_path):
    path, output = tmp_path / "model.onnx", tmp_path / "out.onnx"
    ni.save(store(random_network((3, 20, 2), "tanh")), path, dtype="float32")
    spent = ni.reduce(ni.load(path), box=(0, 0.1), atol=0.05).bound
    atol = spent * (1 + 2e-6)
    run = cli("reduce", path, "-o", output, "--box", "0:0.1", "--atol", atol, "--json")
    assert run.code == 0, run
    assert run.json["file_bound"] <= atol
    assert output.stat().st_size < path.stat().st_size


def test_a_result_with_more_weights_is_written_only_on_request(cli, tmp_path):
    path, output = tmp_path / "model.npz", tmp_path / "out.npz"
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=shape) for shape in [(3, 200), (200, 3), (1, 200)]]
    biases = [np.array([1e3, 0, 0]), -1e3 * weights[1][:, 0], None]
    ni.save(ni.Network.from_layers(weights, biases, "relu"), path)
    arguments = ["reduce", path, "-o", output, "--box", "-1:1", "--skips", "--timeout", "0"]
    run = cli(*arguments, "--json")
    assert (run.code, list(tmp_path.iterdir())) == (2, [path])
    assert "--dtype float64" in run.json["error"]
    assert cli(*arguments, "--dtype", "float64").code == 0


def test_reduce_without_a_destination_only_reports(cli, model):
    run = cli("reduce", model, "--canonical")
    assert (run.code, list(model.parent.iterdir())) == (0, [model])
    assert "3-14-13-2 -> 3-6-5-2" in run.out


def test_a_copy_that_fails_the_check_is_not_written(cli, model, monkeypatch):
    stranger = replace(
        store(random_network((3, 6, 5, 2), rng=9)), signature=ni.load(model).signature
    )
    monkeypatch.setattr("netident.cli.storing.rounded", lambda *_: stranger)
    monkeypatch.setattr("netident.cli.storing.storage_bound", lambda *_: 0.0)
    run = cli("reduce", model, "-o", model.with_name("out.onnx"))
    assert (run.code, list(model.parent.iterdir())) == (2, [model])


def test_inspect_reports_and_draws(cli, model):
    picture = model.with_name("graph.svg")
    run = cli("inspect", model, "--plot", picture, "--json")
    assert (run.code, run.json["reduced_layout"]) == (0, "3-6-5-2")
    assert run.json["identifiability"]["determined"] is False
    assert {clone["kind"] for clone in run.json["clones"]} == {"copy", "scaled"}
    assert picture.stat().st_size
    assert "more" not in cli("inspect", model, "--full").out.split("near-clones")[0]
    assert cli("inspect", model, "--near", "2").code == 2
