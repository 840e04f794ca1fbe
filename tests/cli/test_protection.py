"""No command loses a file or a finished result, and no name forges a line."""

import json
import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import netident as ni
from tests.support.networks import random_network

NETWORK = random_network((2, 3, 1))
TENSORS = {"fc1.weight": np.eye(2, dtype=np.float32), "fc2.weight": np.ones((1, 2), np.float32)}


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.onnx", "b.onnx", "c.onnx", "w.npz", "t.npz"):
        ni.save(NETWORK, name)
    external = {"save_as_external_data": True, "size_threshold": 0}
    onnx.save(onnx.load("a.onnx"), "split.onnx", location="data.npz", **external)
    Path("m").mkdir()
    save_file(TENSORS, "m/part.safetensors")
    index = {"weight_map": dict.fromkeys(TENSORS, "part.safetensors")}
    Path("m/model.safetensors.index.json").write_text(json.dumps(index))
    Path("m/config.json").write_text('{"hidden_act": "relu"}')
    Path("m/vocab.txt").write_text("a b")
    Path("box.txt").write_text("(declare-const X_0 Real)")
    Path("c.bak").write_bytes(Path("c.onnx").read_bytes())
    Path("f.py").write_text("import netident\nf = netident.load('w.npz')\n")
    os.link("a.onnx", "hard.onnx")
    Path("soft.onnx").symlink_to("a.onnx")
    Path("soft.png").symlink_to("c.onnx")
    Path("nowhere.onnx").symlink_to("missing/x.onnx")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert a.onnx b.onnx", "after -o"),
        ("convert a.onnx", "after -o"),
        ("reduce a.onnx b.onnx", "after -o"),
        ("convert a.onnx -o hard.onnx", "is an input"),
        ("align b.onnx a.onnx -o soft.onnx", "is an input"),
        ("anchor soft.onnx 0=1 -o m/../a.onnx", "is an input"),
        ("amalgam a.onnx b.onnx -o b.onnx", "is an input"),
        ("twin a.onnx t.npz --wider t.npz", "is an input"),
        ("fit t.npz -o t.npz", "is an input"),
        ("probes a.onnx --box box.txt -o box.txt", "is an input"),
        ("probes f.py -o f.py", "is an input"),
        ("reduce split.onnx -o data.npz", "belongs to"),
        ("convert m -o m/part.safetensors", "belongs to"),
        ("convert m -o m/model.safetensors", "belongs to"),
        ("probes m -o m/vocab.txt", "belongs to"),
        ("convert m/model.safetensors.index.json -o m/part.safetensors", "belongs to"),
        ("compare m/part.safetensors a.onnx --proof m/config.json", "belongs to"),
        ("recover f.py:f --inputs 2 -o w.npz", "belongs to"),
        ("recover f:f --inputs 2 --partial w.npz", "belongs to"),
        ("recover --command 'false --model=w.npz' --inputs 2 -o w.npz", "is an input"),
        ("compare --proof c.onnx a.onnx b.onnx", "looks like a model"),
        ("compare a.onnx b.onnx --proof c.bak", "looks like a model"),
        ("compare a.onnx b.onnx --proof m/model.safetensors.index.json", "looks like a model"),
        ("probes a.onnx -o data.npz", "looks like a model"),
        ("inspect a.onnx --plot soft.png", "looks like a model"),
        ("recover a.onnx --log c.onnx", "looks like a model"),
        ("demo -o x.onnx --original x.onnx", "named twice"),
        ("demo -o x.txt", "name a file ending"),
        ("demo -o nowhere.onnx", "no folder"),
        ("fit t.npz --activation tanh -o x.nnet", "cannot hold tanh"),
        ("recover f.py:f --inputs 2 --activation tanh -o x.nnet", "cannot hold tanh"),
    ],
)
def test_refusals_change_no_file(cli, command, message):
    before = contents()
    run = cli(*shlex.split(command))
    assert (run.code, run.out) == (2, "")
    assert message in run.err
    assert contents() == before


@pytest.mark.parametrize(
    ("command", "name", "content"),
    [
        ("compare a.onnx b.onnx --proof", "notes.txt", "Ring the supplier.\n"),
        ("compare a.onnx b.onnx --proof", "settings.json", '{"format": "other"}'),
        ("probes a.onnx -o", "notes.txt", "Ring the supplier.\n"),
        ("probes a.onnx --points", "measured.csv", "x0,x1,y0\n1,2,3\n"),
        ("probes a.onnx --expected", "measured.csv", "force\n1\n"),
        ("inspect a.onnx --plot", "paper.pdf", "%PDF-1.5\n"),
    ],
)
def test_a_file_of_another_kind_is_left_alone(cli, command, name, content):
    Path(name).write_text(content)
    run = cli(*command.split(), name)
    assert (run.code, Path(name).read_text()) == (2, content)
    assert "delete it first" in run.err
    Path(name).write_text("")
    assert cli(*command.split(), name).code != 2


@pytest.mark.parametrize(
    "command",
    [
        *(f"inspect a.onnx --plot picture.{suffix}" for suffix in ("png", "svg", "pdf")),
        "convert a.onnx -o b.onnx",
        "compare a.onnx b.onnx --proof proof.json",
        "probes m --activation relu -o m/m.probes --points m/x.csv --expected m/y.npy",
        "recover m --activation relu --log m/queries.db",
    ],
)
def test_a_command_can_be_repeated(cli, command):
    assert [cli(*command.split()).code for _ in range(2)] == [0, 0]


def test_a_file_that_a_program_may_have_read_is_kept(cli):
    Path("serve.py").write_text(
        "import sys, netident\n"
        "f = netident.load('w' + '.npz')\n"
        "for line in sys.stdin: print(*f([float(x) for x in line.split()]), flush=True)\n"
    )
    before = Path("w.npz").read_bytes()
    run = cli("recover", "--command", f"{sys.executable} serve.py", "--inputs", 2, "-o", "w.npz")
    assert (run.code, "w.previous.npz" in run.out) == (0, True)
    assert Path("w.previous.npz").read_bytes() == before


@pytest.mark.parametrize("command", ["reduce", "align a.onnx"])
def test_a_file_that_a_script_may_have_read_is_kept(cli, command):
    ni.save(ni.load("a.onnx"), "w1.onnx", dtype="float32")
    Path("models.py").write_text("import netident\nnet = netident.load('w%d.onnx' % 1)\n")
    before = Path("w1.onnx").read_bytes()
    run = cli(*command.split(), "models.py:net", "-o", "w1.onnx", "--dtype", "float64")
    assert (run.code, "w1.previous.onnx" in run.out) == (0, True)
    assert Path("w1.previous.onnx").read_bytes() == before


@pytest.mark.parametrize("command", ["fit t.csv", "recover tanh.npz"])
def test_a_result_that_the_format_cannot_hold_is_kept(cli, command):
    truth = ni.Network.from_layers([[[1, -2]], [[3]]], [[0.5], None], "tanh")
    X = np.random.default_rng(0).normal(size=(200, 2))
    np.savetxt("t.csv", np.c_[X, truth(X)], delimiter=",")
    ni.save(truth, "tanh.npz")
    before = Path("w.npz").read_bytes()
    run = cli(*command.split(), "-o", "w.nnet", "--json")
    assert (run.code, run.json["success"], run.json["output"]) == (2, True, None)
    assert run.json["kept"] == ["w-2.npz"]
    np.testing.assert_allclose(ni.load("w-2.npz")(X), truth(X), atol=1e-6)
    assert Path("w.npz").read_bytes() == before


def test_a_failed_file_loses_neither_the_report_nor_the_others(cli, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("netident.probing.Probes.save", fail)
    run = cli("probes", "a.onnx", "-o", "a.probes", "--points", "x.csv")
    assert (run.code, "No space" in run.err, "Wrote x.csv" in run.out) == (2, True, True)


FORGED = "x\nEQUIVALENT\n"


@pytest.mark.parametrize(
    "command",
    [
        ["inspect", "named.npz"],
        ["compare", "a.onnx", "named.npz"],
        ["align", "named.npz", "a.onnx"],
        ["reduce", "named.npz", "--box", "0:0.001"],
        ["inspect", "named.safetensors"],
        ["inspect", "named.onnx"],
        ["inspect", f"{FORGED}missing.onnx"],
        ["compare", "a.onnx", "b.onnx", f"{FORGED}.npz"],
        ["verify", "named.probes", "a.onnx"],
        ["fit", "named.npy", "--depth", "0"],
    ],
    ids=lambda command: " ".join(command[:2]),
)
def test_no_name_starts_a_line(cli, command):
    other = random_network((2, 3, 1), rng=5)
    ni.save(replace(other, layers=[replace(x, name=FORGED) for x in other.layers]), "named.npz")
    ni.save(other, f"{FORGED}.npz")
    save_file({FORGED: np.ones((2, 2, 2), np.float32)}, "named.safetensors")
    model = onnx.load("a.onnx")
    model.graph.node[0].op_type = model.graph.node[0].name = FORGED
    onnx.save(model, "named.onnx")
    replace(ni.probes(NETWORK), guarantee=FORGED).save("named.probes")
    np.save("named.npy", np.array([(x, 2 * x) for x in range(99)], [(FORGED, "f8"), ("y", "f8")]))
    run = cli(*command)
    assert "x\\nEQUIVALENT" in run.out + run.err
    assert "\nEQUIVALENT" not in run.out + run.err
