"""A verdict on part of a model, or on an assumed chain, says so wherever it is given."""

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import netident as ni
from tests.support.networks import random_network

RNG = np.random.default_rng(0)
HEAD = {"fc1.weight": RNG.normal(size=(5, 3)), "fc2.weight": RNG.normal(size=(2, 5))}
PART, ASSUMED = "only part of the model", "assumed chain"
READ = ("--layers", "fc1,fc2", "--activation", "relu")


@pytest.fixture
def files(tmp_path):
    """Models with one head, and other convolutions ahead of it."""
    paths = [tmp_path / f"{k}.safetensors" for k in range(3)]
    for k, path in enumerate(paths):
        save_file({**HEAD, "conv.weight": np.full((3, 2, 3, 3), float(k))}, path)
    return paths


def assert_scoped(text, *limits, left_out):
    first, second, *_ = text.splitlines()
    assert [limit for limit in (PART, ASSUMED) if limit in first] == list(limits)
    assert left_out in second
    assert text.count(limits[0]) == 1


def test_every_command_names_what_it_left_out(files, tmp_path, cli):
    a, b, _ = files
    proof, probes, points = tmp_path / "proof.json", tmp_path / "a.probes", tmp_path / "x.npy"
    np.save(points, RNG.normal(size=(4, 3)))
    for command in [
        ("compare", a, b, "--proof", proof),
        ("compare", a, b, "--replay", proof),
        ("compare", *files),
        ("probes", a, "-o", probes),
        ("verify", probes, b),
        ("inspect", a),
        ("reduce", a),
        ("align", a, b),
        ("twin", a, points),
        ("amalgam", a, b),
        ("convert", a, "-o", tmp_path / "a.npz"),
    ]:
        assert_scoped(cli(*command, *READ).out, PART, ASSUMED, left_out="conv.weight")
        scope = cli(*command, *READ, "--json").json["scope"][0]
        assert (scope["model"], scope["left_out"]) == (str(a), ["conv.weight"])


def test_results_in_python_say_so(files, tmp_path):
    a, b, _ = (ni.load(path, layers="fc1,fc2", activation="relu") for path in files)
    whole = ni.Network.from_layers(list(HEAD.values()), None, "relu")
    ni.probes(a).save(tmp_path / "a.probes")
    for text in [
        ni.compare(a, b).message,
        ni.compare(random_network((3, 5, 2)), b).message,
        ni.testing.assert_equivalent(whole, ni.reduce(b).network),
        ni.verify(tmp_path / "a.probes", whole).message,
        ni.verify(ni.probes(whole), b),
        ni.align(a, b),
        ni.twin(a, RNG.normal(size=(4, 3))),
        ni.inspect(a),
        ni.reduce(a),
    ]:
        assert_scoped(str(text), PART, ASSUMED, left_out="conv.weight")
    assert ni.compare(whole, whole).scope == ()


def test_without_layers_the_whole_files_are_compared(files, cli):
    assert cli("compare", files[0], files[0]).code == 0
    run = cli("compare", *files[:2], "--json")
    assert (run.code, run.json["changed"]) == (3, ["conv.weight"])


def test_a_whole_file_of_weights_is_an_assumed_chain(tmp_path, cli):
    save_file(HEAD, path := tmp_path / "a.safetensors")
    run = cli("compare", path, path, "--activation", "tanh")
    assert_scoped(run.out, ASSUMED, left_out="fc1 -> fc2, 3-5-2 (tanh)")


def test_until_names_the_nodes_after_it(tmp_path):
    ni.save(random_network((3, 4, 4, 2)), path := tmp_path / "a.onnx")
    nodes = onnx.load(path).graph.node
    cut = ni.load(path, until=nodes[1].output[0])
    assert_scoped(str(ni.compare(cut, cut)), PART, left_out=nodes[-1].name or nodes[-1].output[0])
    assert ni.load(path, until=nodes[-1].output[0]).scope == ni.load(path).scope == ()


def test_raw_leaves_out_only_a_header_that_is_there(tmp_path):
    for header, count in [(["-1", "1", "0,0", "2,1"], 1), ("0000", 0)]:
        (path := tmp_path / "a.nnet").write_text("\n".join(["1,1,1,1", "1,1", "0", *header, *"10"]))
        assert (len(ni.load(path, raw=True).scope), ni.load(path).scope) == (count, ())


def test_a_left_out_name_cannot_start_a_line(tmp_path):
    save_file({**HEAD, "x\nEQUIVALENT": np.ones(7)}, path := tmp_path / "a.safetensors")
    part = ni.load(path, layers="fc1,fc2", activation="relu")
    assert "\nEQUIVALENT" not in str(ni.compare(part, random_network((3, 5, 2))))
