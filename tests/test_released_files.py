"""Files that release 0.1.0 saved keep opening, whole."""

import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import netident as ni
from netident.oracle.log import open_log


@pytest.fixture(autouse=True)
def among_copies(tmp_path, monkeypatch):
    """Opening a log writes to it."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "data" / "0.1.0", tmp_path / "saved"))


@pytest.mark.parametrize(
    ("file", "key", "layout", "precision", "error"),
    [
        ("a.onnx", "a", "3-5-2", "float32", 1e-12),
        # A shuffled and rescaled copy of a.onnx, rounded to float32 again.
        ("b.safetensors", "a", "3-5-2", "float32", 1e-5),
        ("skips.npz", "skips", "3-5-4-2", "float64", 1e-12),
        ("skips.onnx", "skips", "3-5-4-2", "float64", 1e-12),
        ("skips.safetensors", "skips", "3-5-4-2", "float64", 1e-12),
    ],
)
def test_networks_give_the_recorded_outputs(file, key, layout, precision, error):
    network = ni.load(file)
    assert (network.layout, network.precision.name) == (layout, precision)
    assert network.is_chain == (key == "a")
    with np.load("expected.npz") as expected:
        np.testing.assert_allclose(network(expected["X"]), expected[key], rtol=0, atol=error)


def test_probes_pass_copies_and_fail_a_change(cli):
    probes = ni.load_probes("a.probes")
    assert (probes.size, probes.design, probes.rival_width) == (48, "lines", 5)
    np.testing.assert_allclose(ni.load("a.onnx")(probes.points), probes.outputs, atol=1e-10)
    for copy in (["a.onnx"], ["b.safetensors"], ["a.onnx", "--runtime", "onnxruntime"]):
        assert cli("verify", "a.probes", *copy).code == 0
    assert ni.verify(probes, probes.outputs * 1.001).outcome == "failed"


def test_the_proof_replays(cli):
    run = cli("compare", "a.onnx", "b.safetensors", "--replay", "proof.json", "--json")
    assert (run.code, run.json["verdict"]) == (0, "equivalent")


def test_the_log_recalls_every_answer():
    with closing(sqlite3.connect("queries.log")) as database:
        packed = database.execute("SELECT inputs FROM batches").fetchall()
    rows = np.frombuffer(b"".join(zlib.decompress(x) for (x,) in packed)).reshape(-1, 3)
    with open_log("queries.log", 3) as log:
        known, answers = log.recall(rows)
    assert known.sum() == len(rows) == 358
    np.testing.assert_allclose(answers, ni.load("a.onnx")(rows), rtol=1e-9, atol=1e-9)


def test_the_log_resumes():
    network, asked = ni.load("a.onnx"), []

    def function(rows):
        asked.append(len(rows))
        return network(rows)

    result = ni.recover(function, 3, log="queries.log")
    assert result.success
    assert sum(asked) < result.queries
    with np.load("expected.npz") as expected:
        np.testing.assert_allclose(result.network(expected["X"]), expected["a"], atol=1e-8)
