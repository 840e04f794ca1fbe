"""`reduce` on Keras files and state dicts, which come back in their own format."""

import json
import zipfile

import numpy as np
import pytest

import netident as ni

pytest.importorskip("h5py")

from tests.support.keras_files import layer, write_keras

POINTS = np.random.default_rng(0).normal(size=(20, 4))


def tensors(dtype=np.float32):
    """Of 200 neurons, 50 are constant, 50 are dead and one is a copy."""
    rng = np.random.default_rng(1)
    w, b, v = rng.normal(size=(4, 200)), rng.normal(size=200), rng.normal(size=(200, 2)) / 14
    w[:, :50], v[50:100], w[:, 101], b[101] = 0, 0, w[:, 100], b[100]
    return [x.astype(dtype) for x in (w, b, v, rng.normal(size=2))]


def outputs(w, b, v, c):
    return np.tanh(POINTS @ w + b) @ v + c


def keras_model(path, *between, dtype=np.float32):
    w, b, v, c = tensors(dtype)
    first = layer("Dense", "hidden", "x", weights=(w, b), units=200, activation="tanh")
    last = layer("Dense", "out", (first, *between)[-1]["name"], weights=(v, c), units=2)
    return write_keras(path, [4], [first, *between, last])


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_keras_file_comes_back_narrower(suffix, dtype, tmp_path, cli):
    model, small = keras_model(tmp_path / f"m{suffix}", dtype=dtype), tmp_path / f"small{suffix}"
    run = cli("reduce", model, "-o", small, "--json")
    assert (run.code, run.json["original_parameters"], run.json["parameters"]) == (0, 1402, 695)
    assert small.stat().st_size < model.stat().st_size
    network = ni.load(small)
    assert (network.widths, network.precision.name) == ((99,), np.dtype(dtype).name)
    tolerance = 8 * np.finfo(dtype).eps
    np.testing.assert_allclose(network(POINTS), outputs(*tensors(dtype)), atol=tolerance)
    if suffix == ".keras":
        with zipfile.ZipFile(small) as archive:
            layers = json.loads(archive.read("config.json"))["config"]["layers"]
        assert [x["config"].get("units") for x in layers] == [None, 99, 2]


def test_an_option_that_rules_out_a_keras_file_is_named(tmp_path, cli):
    model = keras_model(tmp_path / "m.keras")
    run = cli("reduce", model, "-o", tmp_path / "small.keras", "--box", "0:1", "--json")
    assert run.code == 2
    assert "--box" in run.json["error"]
    assert cli("reduce", model, "-o", tmp_path / "small.onnx", "--box", "0:1").code == 0


def test_a_keras_layer_keeps_a_width_that_a_reshape_states(tmp_path):
    model = keras_model(
        tmp_path / "m.keras",
        layer("Reshape", "grid", "hidden", target_shape=[10, 20]),
        layer("Flatten", "flat", "grid"),
    )
    result = ni.reduce(model)
    assert not result.removed
    result.save(tmp_path / "same.keras")
    assert (tmp_path / "same.keras").read_bytes() == model.read_bytes()


def test_a_keras_layer_that_cannot_be_cut_gets_advice_that_works(tmp_path, cli):
    model = keras_model(tmp_path / "m.keras", layer("Permute", "turn", "hidden", dims=[1]))
    run = cli("reduce", model, "-o", tmp_path / "small.keras", "--json")
    assert run.code == 2
    assert "export it to ONNX" in run.json["error"]
    assert "--until" not in run.json["error"]


def test_a_checkpoint_keeps_all_but_the_state_of_its_optimiser(tmp_path, cli):
    torch = pytest.importorskip("torch")
    names = "0.weight", "0.bias", "2.weight", "2.bias"
    state = {k: torch.tensor(x.T.copy()) for k, x in zip(names, tensors(), strict=True)}
    adam = {"state": {0: {"exp_avg": torch.ones(200, 4)}}, "param_groups": []}
    torch.save({"adam": adam, "model": state, "again": state, "epoch": 7}, tmp_path / "m.pt")
    run = cli("reduce", tmp_path / "m.pt", "-o", tmp_path / "small.pt", "--activation", "tanh")
    assert run.code == 0, run
    small = torch.load(tmp_path / "small.pt")
    assert (small["epoch"], small["adam"], small["again"]["0.bias"].shape) == (7, None, (99,))
    found = outputs(*(small["model"][k].numpy().T for k in names))
    np.testing.assert_allclose(found, outputs(*tensors()), atol=1e-5)


def test_weights_of_more_than_a_chain_are_sent_to_their_module(tmp_path, cli):
    np.savez(tmp_path / "m.npz", **{"a.weight": np.ones((4, 3, 3, 3)), "b.weight": np.ones((2, 4))})
    assert "torch module" in cli("reduce", tmp_path / "m.npz", "--json").json["error"]
