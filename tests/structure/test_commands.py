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
    run = cli("reduce", model, "-o", model.with_name("out" + suffix), "--exact", "--json")
    assert run.code == 0
    assert run.json["file_bound"] < 1e-13


def test_the_tolerance_covers_the_written_file(cli, model):
    arguments = ["reduce", model, "-o", model.with_name("out.npz"), "--box", "-0.1:0.1", "--json"]
    run = cli(*arguments, "--atol", "1e-11", "--timeout", "0")
    assert run.json["file_bound"] <= 1e-11
    run = cli(*arguments, "--atol", "1e-11", "--timeout", "0", "--dtype", "float32")
    assert run.code == 2
    assert "--dtype" in run.json["error"]


def test_reduce_without_a_destination_only_reports(cli, model):
    run = cli("reduce", model, "--canonical")
    assert (run.code, list(model.parent.iterdir())) == (0, [model])
    assert "3-14-13-2 -> 3-6-5-2" in run.out


def test_a_copy_that_fails_the_check_is_not_written(cli, model, monkeypatch):
    monkeypatch.setattr(
        "netident.cli.reduce.rounded", lambda *_: random_network((3, 6, 5, 2), rng=9)
    )
    monkeypatch.setattr("netident.cli.reduce.storage_bound", lambda *_: 0.0)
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
