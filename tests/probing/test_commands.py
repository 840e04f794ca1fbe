import sys

import numpy as np
import pytest

from netident.formats import load, save
from netident.network.parameters import flatten, unflatten
from netident.plots import plot
from netident.probing import load_probes, probes
from tests.support.networks import random_network

NETWORK = random_network((3, 4, 1), bias=0.1)


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(NETWORK, "model.onnx")


def test_probes_then_verify(cli, tmp_path, monkeypatch):
    # The script's folder joins the path, where later process pools would take it for `copy`.
    monkeypatch.setattr(sys, "path", [*sys.path])
    built = cli("probes", "model.onnx", "-o", "m.probes", "--points", "x.csv", "--json")
    assert (built.code, built.json["size"], built.json["strength"]) == (0, 40, "proved")
    assert 0 < built.json["sensitivity"]["at_most"] < 1

    save(NETWORK, "single.onnx", dtype="float32")
    save(unflatten(NETWORK, flatten(NETWORK) * (1 + 1e-6)), "changed.onnx")
    outputs = NETWORK(np.loadtxt("x.csv", delimiter=",", skiprows=1)).astype(np.float32)
    np.savetxt("y.csv", outputs, "%.9g", header="score", comments="")
    np.save("few.npy", outputs[:30])
    (tmp_path / "copy.py").write_text("import netident\nf = netident.load('single.onnx').__call__")
    codes = {"single.onnx": 0, "y.csv": 0, "copy.py:f": 0, "changed.onnx": 1, "few.npy": 3}
    for source, code in codes.items():
        run = cli("verify", "m.probes", source)
        assert run.code == code
        assert "Worst: probe" in run.out
        assert ("What a match shows" in run.out) == (code == 0)
    failed = cli("verify", "m.probes", "changed.onnx", "--json").json
    assert (failed["outcome"], len(failed["worst"]["point"])) == ("failed", 3)
    assert cli("verify", "model.onnx", "m.probes").code == 2
    assert cli("verify", "m.probes").code == 2


def test_inputs_are_never_overwritten(cli, tmp_path):
    before = (tmp_path / "model.onnx").read_bytes()
    np.save("x.npy", np.eye(3))
    assert cli("probes", "model.onnx", "-o", "model.onnx").code == 2
    assert cli("twin", "model.onnx", "x.npy", "-o", "model.onnx").code == 2
    assert (tmp_path / "model.onnx").read_bytes() == before


def test_a_lazy_design_reports_its_size_and_refuses_to_be_saved(cli, tmp_path):
    save(random_network((10, 10, 1), "tanh"), "tanh.onnx")
    assert "7,362,052,096" in cli("probes", "tanh.onnx", "--design", "universal").out
    assert cli("probes", "tanh.onnx", "--design", "universal", "-o", "u.probes").code == 2
    assert not (tmp_path / "u.probes").exists()


def test_twin(cli, tmp_path):
    points = np.random.default_rng(0).normal(size=(300, 3))
    save(NETWORK, "single.onnx", dtype="float32")
    original = load("single.onnx")
    np.savetxt("few.csv", points[:12], delimiter=",")
    found = cli("twin", "single.onnx", "few.csv", "-o", "twin.onnx", "--json")
    saved, witness = load("twin.onnx"), np.array(found.json["witness"])
    assert found.code == 0
    np.testing.assert_allclose(saved(points[:12]), original(points[:12]), rtol=0, atol=1e-12)
    assert abs(saved(witness) - original(witness)) == pytest.approx(found.json["gap"])

    np.savetxt("labelled.csv", np.column_stack([np.arange(12), points[:12]]), delimiter=",")
    assert cli("twin", "model.onnx", "labelled.csv").code == 2
    assert cli("twin", "model.onnx", "labelled.csv", "--columns", "2:4").code == 0
    lines = (tmp_path / "few.csv").read_text().splitlines()
    (tmp_path / "remarks.csv").write_text("a,b,c,note\n" + "".join(f"{x},seen\n" for x in lines))
    remarked = cli("twin", "single.onnx", "remarks.csv", "--json")
    assert remarked.json["witness"] == found.json["witness"]

    np.save("many.npy", points)
    none = cli("twin", "model.onnx", "many.npy", "-o", "same.onnx", "--wider", "wider.onnx")
    assert (none.code, load("wider.onnx").widths) == (3, (5,))
    assert not (tmp_path / "same.onnx").exists()

    assert cli("twin", "many.npy", "--width", 3, "-o", "a.onnx", "--second", "b.onnx").code == 0
    np.testing.assert_allclose(load("a.onnx")(points), load("b.onnx")(points), atol=1e-13)
    assert cli("twin", "model.onnx").code == 2


@pytest.mark.parametrize("layout", [(1, 3, 1), (2, 3, 3, 1), (5, 3, 1)])
def test_pictures(layout):
    pytest.importorskip("matplotlib")
    result = probes(random_network(layout))
    result.save("m.probes")
    for shown, has_boundaries in [(result, True), (load_probes("m.probes"), False)]:
        labels = plot(shown).axes[0].get_legend_handles_labels()[1]
        assert "probes" in labels
        assert ("neuron boundaries" in labels) == has_boundaries
