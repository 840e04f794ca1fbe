from dataclasses import replace

import numpy as np
import pytest

from netident import align
from netident.comparison import Proof, compare
from netident.formats import load, save
from netident.network import Layer, Network
from netident.plots import as_svg
from tests.support.disguises import disguise, rescale, shuffle
from tests.support.networks import random_network
from tests.support.pairs import quantised
from tests.support.planting import plant_rare

A = random_network((3, 8, 6, 2))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    networks = {"a": A, "copy": disguise(A), "planted": plant_rare(A, 0), "coarse": quantised(A)}
    for name, network in networks.items():
        save(network, f"{name}.onnx", dtype="float32")
    return tmp_path


def test_a_proof_is_saved_and_replayed_for_its_own_files_only(cli, files):
    made = cli("compare", "a.onnx", "copy.onnx", "--proof", "p.json", "--json")
    assert (made.code, made.json["verdict"]) == (0, "equivalent")
    replayed = cli("compare", "copy.onnx", "a.onnx", "--replay", "p.json", "--json")
    assert replayed.json["bound"] == pytest.approx(made.json["bound"], rel=1e-3)
    assert cli("compare", "a.onnx", "copy.onnx", "--replay", "p.json", "--exact").code == 3
    stranger = cli("compare", "a.onnx", "planted.onnx", "--replay", "p.json")
    assert stranger.code == 2
    assert "SHA-256 of planted.onnx" in stranger.err


def test_a_difference_gives_a_witness_and_no_proof(cli, files):
    run = cli("compare", "a.onnx", "planted.onnx", "--proof", "p.json", "--json")
    assert run.code == 1
    witness = np.array(run.json["witness"])
    gap = np.abs(load("a.onnx")(witness) - load("planted.onnx")(witness))[run.json["output"]]
    assert gap == pytest.approx(run.json["gap"])
    assert not (files / "p.json").exists()


def test_boxes(cli, files):
    pair = "compare", "a.onnx", "coarse.onnx", "--box", "-1:1"
    assert cli(*pair, "--atol", "1e-5").code == 1
    assert cli(*pair, "--atol", "0.1", "--proof", "p.json").code == 0
    replay = *pair[:3], "--replay", "p.json"
    assert cli(*replay, "--box", "0:1", "--atol", "0.1").code == 0
    assert cli(*replay, "--box", "0:1", "--atol", "1e-5").code == 3
    for asked in ([], ["--atol", "0.1"], ["--box", "-1:1"], ["--atol", "0.1", "--box", "-1:2"]):
        run = cli(*replay, *asked)
        assert run.code == 2
        assert "--atol 0.1 --box=-1.0:1.0" in run.err


def test_a_proof_cannot_choose_its_own_tolerance(cli, files):
    Proof(steps=(), atol=1e9).save("p.json")
    replay = "compare", "a.onnx", "planted.onnx", "--replay", "p.json"
    assert cli(*replay).code == 2
    assert cli(*replay, "--atol", "1e-3").code == 3


@pytest.mark.parametrize("name", ["a.onnx", "coarse.onnx"])
def test_align_does_not_overwrite_a_model(cli, files, name):
    before = (files / name).read_bytes()
    assert cli("align", "a.onnx", "coarse.onnx", "-o", name).code == 2
    assert (files / name).read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["a.onnx"], "at least two"),
        (["a.onnx", "missing.onnx"], "missing.onnx"),
        (["a.onnx", "copy.onnx", "--proof", "a.onnx"], "overwritten"),
        (["a.onnx", "copy.onnx", "--replay", "a.onnx"], "not a proof"),
        (["a.onnx", "copy.onnx", "--atol", "1", "--exact"], "only one"),
        (["a.onnx", "copy.onnx", "a.onnx", "--box", "0:1"], "more than two"),
    ],
)
def test_bad_requests(cli, files, arguments, complaint):
    run = cli("compare", *arguments)
    assert run.code == 2
    assert complaint in run.err


@pytest.mark.parametrize(
    ("names", "flags", "code", "words"),
    [
        (("mnist_sigmoid.onnx", "mnist_sigmoid.h5"), [], 0, "exactly"),
        (("acas_1_1.onnx", "acas_1_1.nnet"), [], 1, "Only the .nnet header differs"),
        (("acas_1_1.onnx", "acas_1_1.nnet"), ["--raw"], 0, "up to rounding"),
        (("omlt_131_sigmoid.onnx", "omlt_131_sigmoid.keras"), [], 1, "DIFFERENT"),
    ],
)
def test_pairs_with_a_known_answer(cli, shared, names, flags, code, words):
    run = cli("compare", *(shared / "models" / name for name in names), *flags)
    assert run.code == code
    assert words in run.out


def test_align_writes_the_rearranged_model(cli, files):
    save(shuffle(rescale(A)), "b.npz")
    run = cli("align", "a.onnx", "b.npz", "-o", "out.npz", "--plot", "out.png", "--json")
    assert run.json["distance"] < 1e-6
    np.testing.assert_allclose(load("out.npz").layers[1].bias, A.layers[1].bias, rtol=1e-6)
    assert (files / "out.png").stat().st_size > 1000


def test_pictures_keep_names_as_text():
    first = A.layers[0]
    a = replace(A, layers=(Layer("<b>$x$\x1b", first.weights, first.bias, "relu"), *A.layers[1:]))
    affine = Network.from_layers([np.ones((2, 3))], None, [])
    results = compare(a, disguise(a)), compare(a, affine, box=(0, 1)), align(affine, affine)
    for result in results:
        svg = as_svg(result)
        assert "</svg>" in svg
        assert "\x1b" not in svg
