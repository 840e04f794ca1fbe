import shlex
import sys

import numpy as np
import onnxruntime
import pytest

import netident as ni
from tests.support.networks import random_block, random_network

NETWORK = random_network((6, 5, 2), "gelu")

SCRIPT = """
import sys
import numpy as np

def model(x):
    print("chatter")
    return np.maximum(x @ [1.0, -2.0, 0.5] + 0.3, 0) - 2 * np.maximum(x[:, 0] - 1, 0)

def wave(x):
    return np.sin(x[:, 0])

if __name__ == "__main__":
    for line in sys.stdin:
        a, b, c = map(float, line.split())
        print(max(a - 2 * b + c / 2 + 0.3, 0) - 2 * max(a - 1, 0), flush=True)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    ni.save(NETWORK, "model.onnx")
    (tmp_path / "hidden_model.py").write_text(SCRIPT)
    yield tmp_path
    sys.modules.pop("hidden_model", None)


def test_a_model_file_comes_back_and_runs_in_onnxruntime(cli):
    run = cli("recover", "model.onnx", "-o", "out.onnx", "--plot", "line.svg")
    session, x = (
        onnxruntime.InferenceSession("out.onnx"),
        np.random.default_rng(0).normal(size=(9, 6)),
    )
    (outputs,) = session.run(None, {session.get_inputs()[0].name: x})
    assert run.code == 0
    assert "6-5-2 (gelu)" in run.out
    assert "floor" in run.out
    assert "Checking" in run.err
    np.testing.assert_allclose(outputs, NETWORK(x), atol=1e-9)


@pytest.mark.parametrize(
    "source",
    [
        ["hidden_model.py:model"],
        ["hidden_model:model"],
        ["--command", shlex.join([sys.executable, "hidden_model.py"])],
    ],
)
def test_functions_and_programs(cli, source):
    run = cli("recover", *source, "--inputs", 3, "--json")
    assert (run.code, run.json["layout"], run.json["minimal"]) == (0, "3-2-1", True)


def test_onnxruntime_evaluates_in_the_files_own_precision(cli):
    ni.save(NETWORK, "single.onnx", dtype="float32")
    found = cli("recover", "single.onnx", "--runtime", "onnxruntime", "--json").json
    assert found["layout"] == "6-5-2"
    assert 1e-8 < found["error"] < 1e-4


def test_a_file_that_is_not_dense_gets_advice_that_works(cli):
    ni.save(random_block((8, 12, 8)), "gated.onnx")
    assert "add --runtime onnxruntime" in cli("recover", "gated.onnx").err
    found = cli("recover", "gated.onnx", "--runtime", "onnxruntime", "--json").json
    assert (found["success"], found["gated"]) == (True, True)


def test_a_failure_writes_no_output_unless_asked(cli, folder):
    assert cli("recover", "hidden_model.py:wave", "--inputs", 3, "-o", "out.onnx").code == 3
    assert cli("recover", "model.onnx", "--max-queries", 300, "--partial", "part.npz").code == 3
    assert not (folder / "out.onnx").exists()
    assert ni.load("part.npz").n_inputs == 6


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "one source"),
        (["missing.onnx"], "missing.onnx"),
        (["hidden_model.py:model"], "--inputs"),
        (["hidden_model.py:other", "--inputs", 3], "nothing named"),
        (["no_such_module:f", "--inputs", 3], "Cannot import"),
        (["hidden_model.py:model", "--inputs", 4], "raised ValueError"),
        (["model.onnx", "--inputs", 4], "takes 6 inputs"),
        (["model.onnx", "-o", "model.onnx"], "overwritten"),
        (["model.onnx", "-o", "nowhere/out.onnx"], "no folder"),
        (["model.onnx", "--unknown"], "--unknown"),
    ],
)
def test_bad_input_exits_with_2(cli, arguments, cause):
    run = cli("recover", *arguments, "--json")
    assert run.code == run.json["exit_code"] == 2
    assert cause in run.json["error"]


def test_the_demo_matches_every_neuron(cli):
    run = cli("demo", "--json", "--original", "digits.onnx")
    assert (run.code, run.json["matched_neurons"]) == (0, 36)
    assert run.json["largest_weight_difference"] < 1e-8
    assert ni.load("digits.onnx").layout == "64-36-10"
