"""Files of named tensors: finding their layers, their order and their blocks."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from netident.errors import InputError
from netident.formats import list_blocks, load, open_tensors

RNG = np.random.default_rng(0)
W, V, b, c = (RNG.normal(size=shape) for shape in [(6, 3), (2, 6), 6, 2])
UP, DOWN, d = (RNG.normal(size=shape) for shape in [(6, 3), (3, 6), 3])
X = RNG.normal(size=(5, 3))


def write(path, tensors):
    if path.suffix == ".npz":
        np.savez(path, **tensors)
    else:
        save_file({name: np.ascontiguousarray(array) for name, array in tensors.items()}, path)
    return path


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
@pytest.mark.parametrize(
    "tensors",
    [
        {"W0": W, "b0": b, "W1": V, "b1": c},
        {"w1": W.T, "w2": V.T, "b1": b[None], "b2": c[None]},
        {"net.9.weight": W, "net.9.bias": b, "net.10.weight": V, "net.10.bias": c},
        {"stem.weight": W, "stem.bias": b, "head.weight": V, "head.bias": c},
        {"dense/kernel": W.T, "dense/bias": b, "dense_1/kernel": V.T, "dense_1/bias": c},
        {"coefs_0": W.T, "coefs_1": V.T, "intercepts_0": b, "intercepts_1": c},
        {"arr_0": W.T, "arr_1": b, "arr_2": V.T, "arr_3": c},
        {"W_out": V, "b_out": c, "W_in": W, "b_in": b},
    ],
    ids=lambda tensors: next(iter(tensors)),
)
def test_common_naming_schemes(suffix, tensors, tmp_path):
    network = load(write(tmp_path / f"model{suffix}", tensors), activation="tanh")
    np.testing.assert_allclose(network(X), np.tanh(X @ W.T + b) @ V.T + c, atol=1e-13)


def test_activations_per_layer_and_a_head(tmp_path):
    path = write(tmp_path / "model.npz", {"W0": W, "W1": V})
    assert (
        str(load(path, activation="leaky_relu(0.5),tanh")) == "3-6-2 (leaky_relu(slope=0.5), tanh)"
    )
    assert str(load(path, activation=["relu", "softmax"])) == "3-6-2 (relu, softmax)"
    with pytest.raises(InputError, match="3 activations do not fit 2 layers"):
        load(path, activation="relu,relu,relu")


@pytest.mark.parametrize(
    ("tensors", "layers", "message"),
    [
        ({"a.weight": UP, "b.weight": DOWN}, None, "order of its layers"),
        ({"W0": W, "W1": V, "mean": d}, None, "it holds mean"),
        ({"w1.weight": UP, "w2.weight": DOWN, "w3.weight": UP}, None, "gated"),
        ({"m.fc1.weight": np.vstack([UP, UP]), "m.fc2.weight": DOWN}, "m", "gated"),
        ({"m.fc1.weight": UP, "m.ln.weight": b, "m.fc2.weight": DOWN}, "m", "m.ln.weight"),
        ({"fc1.weight": W, "fc2.weight": V}, "fc2,fc1", "do not feed one another"),
        ({"fc1.weight": W, "fc2.weight": V}, "fc1,fc3", '"fc3" is no block or layer'),
        ({"fc1.weight": W.astype("i1"), "fc2.weight": V}, None, "quantised"),
        ({"fc1.weight": W * np.inf, "fc2.weight": V}, None, "'fc1' contain NaN"),
    ],
)
def test_nothing_is_guessed_or_skipped(tensors, layers, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path / "model.safetensors", tensors), activation="relu", layers=layers)


def test_pickled_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "model.npz", weights=np.array([b, c], dtype=object))
    with pytest.raises(InputError, match="could run code"):
        load(tmp_path / "model.npz")


TRANSFORMER = {
    "h.0.mlp.c_fc.weight": UP.T,
    "h.0.mlp.c_fc.bias": b,
    "h.0.mlp.c_proj.weight": DOWN.T,
    "h.0.mlp.c_proj.bias": d,
    "h.0.attn.c_proj.weight": np.eye(3),
    "h.0.ln_1.weight": d,
    "h.2.intermediate.dense.weight": UP,
    "h.2.intermediate.dense.bias": b,
    "h.2.output.dense.weight": DOWN,
    "h.2.output.dense.bias": d,
    "h.2.attention.output.dense.weight": np.eye(3),
    "h.2.output.LayerNorm.weight": d,
    **{f"h.10.ff.{name}.weight": x for name, x in [("wi_0", UP), ("wi_1", UP), ("wo", DOWN)]},
    "embedding.weight": np.full((9, 3), np.nan),
}


@pytest.mark.parametrize("sharded", [False, True])
def test_blocks_are_listed_and_loaded_one_at_a_time(sharded, tmp_path):
    if sharded:
        homes = {name: f"part{index % 2}.safetensors" for index, name in enumerate(TRANSFORMER)}
        for part in set(homes.values()):
            write(tmp_path / part, {k: x for k, x in TRANSFORMER.items() if homes[k] == part})
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    else:
        write(tmp_path / "model.safetensors", TRANSFORMER)
    (tmp_path / "config.json").write_text('{"model_type": "x", "activation_function": "gelu_new"}')

    gpt2, bert, gated = list_blocks(tmp_path)
    assert (str(gpt2), str(bert)) == ("h.0.mlp (3-6-3, gelu_tanh)", "h.2 (3-6-3, gelu_tanh)")
    assert gpt2.tensors == tuple(TRANSFORMER)[:4]
    assert "gated" in gated.refusal
    for name in ("h.0", "h.2", "h.2.intermediate.dense, h.2.output.dense"):
        found = load(tmp_path, layers=name, activation="tanh")(X)
        np.testing.assert_allclose(found, np.tanh(X @ UP.T + b) @ DOWN.T + d, atol=1e-13)
    assert str(load(tmp_path, layers="h.2")) == "3-6-3 (gelu_tanh)"
    with pytest.raises(InputError, match=r"Pick a block with --layers:\n  h.0.mlp \(3-6-3"):
        load(tmp_path)


def test_tensors_come_in_their_stored_type(tmp_path):
    path = write(tmp_path / "model.safetensors", {"fc.weight": W.astype(ml_dtypes.bfloat16)})
    with open_tensors(path) as tensors:
        assert tensors.shapes == {"fc.weight": (6, 3)}
        assert tensors["fc.weight"].dtype == ml_dtypes.bfloat16
    assert load(path).precision.name == "bfloat16"


def test_a_block_of_t5(checkpoint):
    path = checkpoint("google-t5/t5-small")
    network = load(path, layers="encoder.block.3", activation="relu")
    assert (network.layout, len(list_blocks(path))) == ("512-2048-512", 12)
    with open_tensors(path) as tensors:
        stored = tensors["encoder.block.3.layer.1.DenseReluDense.wo.weight"]
    assert (network.output.weights[0] == stored).all()


def test_the_configured_activation_is_for_feed_forward_blocks_only(tmp_path):
    tensors = {"ff.wi.weight": UP, "ff.wo.weight": DOWN, "head.0.weight": W, "head.2.weight": V}
    path = write(tmp_path / "model.safetensors", tensors)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "hidden_act": "gelu"}))
    assert str(load(path, layers="ff")) == str(load(path, layers="ff.wi,ff.wo")) == "3-6-3 (gelu)"
    for layers in ("head", "ff.wo,head.0"):
        with pytest.raises(InputError, match="--activation"):
            load(path, layers=layers)


@pytest.mark.parametrize(
    "names", [["b.0.fc1", "b.0.fc2", "b.1.fc1", "b.1.fc2"], ["first", "res.up", "res.down"]]
)
def test_signs_of_skips_need_the_chain_to_be_spelled_out(names, tmp_path):
    matrices = [UP, DOWN] * 2
    path = write(tmp_path / "m.npz", {f"{x}.weight": matrices[k] for k, x in enumerate(names)})
    with pytest.raises(InputError, match="suggests skips"):
        load(path, activation="relu")
    assert len(load(path, activation="relu", layers=names).layers) == len(names)


def test_commands_say_what_they_assumed(cli, capsys, tmp_path):
    path = write(tmp_path / "m.npz", {"W0": W, "b0": b, "W1": V, "b1": c})
    run = cli("inspect", path, "--activation", "tanh", "--json")
    assert run.json["layout"] == "3-6-2"
    assert "taken as the chain W0 -> W1, 3-6-2 (tanh)" in run.err
    load(path, activation="tanh")
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("verb", ["convert", "reduce"])
def test_commands_do_not_write_over_their_input(verb, cli, tmp_path):
    shard = write(tmp_path / "part.safetensors", {"W0": W, "W1": V})
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(["W0", "W1"], shard.name)}))
    before = shard.read_bytes()
    for model in (shard, index, tmp_path):
        run = cli(verb, model, "-o", shard, "--activation", "relu")
        assert (run.code, shard.read_bytes()) == (2, before)
        assert "overwritten" in run.err
