import json
import multiprocessing
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

from netident.checkpoints import compare_checkpoints, group_files
from netident.comparison import Verdict
from netident.formats import save
from netident.testing import assert_equivalent
from tests.support.disguises import disguise, store
from tests.support.keras_files import layer as keras_layer
from tests.support.keras_files import write_keras
from tests.support.networks import random_network
from tests.support.planting import plant_rare

BLOCKS = [store(random_network((8, 24, 8), rng=k)) for k in range(3)]
OTHERS = {"embed.weight": np.arange(40.0).reshape(5, 8), "h.0.norm.weight": np.ones(8)}


def write(folder, blocks=BLOCKS, others=OTHERS, **config):
    tensors = dict(others)
    for index, block in enumerate(blocks):
        for name, (source, layer) in zip(("fc1", "fc2"), enumerate(block.layers, -1), strict=True):
            tensors[f"h.{index}.mlp.{name}.weight"] = layer.weights[source].astype(np.float32, "C")
            tensors[f"h.{index}.mlp.{name}.bias"] = layer.bias.astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "toy", "hidden_act": "relu", **config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def original(tmp_path):
    return write(tmp_path / "a")


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        yield executor


def test_equal_tensors_and_settings_are_equivalent(original, tmp_path, cli):
    others = {name: array.astype(np.float32) for name, array in OTHERS.items()}
    copy = write(tmp_path / "b", others=others, dtype="float32")
    assert assert_equivalent(original, copy).exact
    run = cli("compare", original, copy, "--json")
    assert (run.code, run.json["exact"], len(run.json["identical"])) == (0, True, 14)
    assert "--layers" in cli("compare", original, copy, "--box", "0:1").err


def test_disguised_weights_are_never_different(original, tmp_path, pool):
    copy = write(tmp_path / "b", [BLOCKS[0], *map(disguise, BLOCKS[1:])])
    result = compare_checkpoints(original, copy)
    assert result.verdict is Verdict.UNDECIDED
    assert {name[:3] for name in result.changed} == {"h.1", "h.2"}
    assert str(compare_checkpoints(original, copy, executor=pool)) == str(result)
    with pytest.raises(AssertionError, match=r"file\.py:name"):
        assert_equivalent(original, copy)


@pytest.mark.parametrize(
    "name",
    [
        *("adapter_model.safetensors", "modeling.py", "1_Pooling/config.json", "head.safetensors"),
        *("vae/model.safetensors", "vae/model.bin", "classifier.npz", "preprocessor_config.json"),
    ],
)
def test_other_files_that_are_loaded_count_as_settings(original, tmp_path, name):
    copy = write(tmp_path / "b")
    (copy / "README.md").write_text("Changes nothing.")
    assert compare_checkpoints(original, copy).exact
    (copy / name).parent.mkdir(exist_ok=True)
    (copy / name).write_text("{}")
    assert compare_checkpoints(original, copy).settings == (name,)


def test_a_missing_configuration_is_not_borrowed(original, tmp_path):
    copy = write(tmp_path / "b")
    (copy / "config.json").unlink()
    result = compare_checkpoints(original, copy)
    assert result.settings == ("config.json, which only A has",)


def test_settings_saved_with_the_tensors_count(tmp_path):
    torch = pytest.importorskip("torch")
    state = {"conv.weight": torch.ones(2, 1, 3)}
    extras = {
        "a": {"args": Namespace(stride=1), "hyper_parameters": {"act": "relu"}},
        "b": {"args": Namespace(stride=2), "hyper_parameters": {"act": "tanh"}},
        "hidden": {"teacher": torch.nn.Linear(1, 1)},
    }
    for name, extra in extras.items():
        torch.save({"state_dict": state, **extra}, tmp_path / f"{name}.pt")
    a, b, hidden = (tmp_path / f"{name}.pt" for name in extras)
    assert compare_checkpoints(a, a).exact
    assert compare_checkpoints(a, b).settings == ("args().0.stride", "hyper_parameters.act")
    assert compare_checkpoints(hidden, hidden).verdict is Verdict.UNDECIDED


def test_one_block_under_other_settings_is_not_taken_for_a_chain(tmp_path, cli):
    a, b = (write(tmp_path / x, BLOCKS[:1], {}, residual=x == "a") for x in "ab")
    assert cli("compare", a, b).code == 3
    assert cli("compare", a, b, "--activation", "relu").code == 0


def test_a_missing_file_is_named(original, tmp_path, cli):
    assert "absent: there is no such file" in cli("compare", original, tmp_path / "absent").err


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"others": OTHERS | {"h.0.norm.weight": np.ones(8) + 1e-12}}, "changed"),
        ({"others": OTHERS | {"h.0.norm.weight": np.ones((8, 1))}}, "changed"),
        ({"others": OTHERS | {"extra": np.ones(1)}}, "only_in_b"),
        ({"blocks": BLOCKS[:2]}, "only_in_a"),
        ({"num_heads": 2}, "settings"),
        ({"window": None}, "settings"),
    ],
)
def test_anything_uncovered_withholds_the_claim(original, tmp_path, changes, field):
    result = compare_checkpoints(original, write(tmp_path / "b", **changes))
    assert result.verdict is Verdict.UNDECIDED
    assert getattr(result, field)[0] in str(result)


def test_a_real_checkpoint_against_itself(checkpoint):
    path = checkpoint("google-t5/t5-small")
    result = compare_checkpoints(path, path)
    assert result.exact


def test_many_files_are_grouped_in_few_comparisons(tmp_path, pool, cli):
    base = random_network((20, 12, 2))
    functions = [base, *(plant_rare(base, 0, k) for k in range(6))]
    functions += [random_network((20, 12, 2), rng=k) for k in range(1, 5)] + [BLOCKS[0]]
    paths = [tmp_path / f"{k}.npz" for k in range(2 * len(functions))]
    for k, path in enumerate(paths):
        save(store(disguise(functions[k % len(functions)], k)), path, dtype="float32")
    grouping = group_files(paths)
    assert sorted(grouping.groups) == sorted(zip(paths[:12], paths[12:], strict=True))
    assert grouping.undecided == ()
    assert grouping.comparisons <= len(paths) + 2
    assert str(group_files(paths, executor=pool)) == str(grouping)
    assert cli("compare", *paths[:3]).code == 1
    assert cli("compare", paths[0], paths[12], paths[0]).code == 0


def test_assert_equivalent_explains_a_failure(tmp_path):
    save(BLOCKS[0], tmp_path / "a.npz")
    assert assert_equivalent(tmp_path / "a.npz", disguise(BLOCKS[0])).bound < 1e-9
    with pytest.raises(AssertionError, match=r"(?s)DIFFERENT.*one neuron in fc1.*Witness"):
        assert_equivalent(BLOCKS[0], plant_rare(BLOCKS[0], 0))


@pytest.mark.parametrize("layers", [[], ["--layers", "h.0"]])
def test_a_chain_is_not_read_without_the_adapter_beside_it(tmp_path, cli, layers):
    a, b = (write(tmp_path / name, BLOCKS[:1], {}) for name in "ab")
    save_file({"lora_A.weight": np.ones((1, 8))}, b / "adapter_model.safetensors")
    run = cli("compare", a, b, *layers)
    assert run.code == (2 if layers else 3)
    assert "adapter_model.safetensors" in run.out + run.err


@pytest.mark.parametrize("kind", ["LayerNormalization", "LSTM"])
def test_a_keras_model_that_is_not_dense_is_sent_to_onnx(tmp_path, cli, kind):
    path = tmp_path / "model.keras"
    write_keras(path, (3, 4), [keras_layer(kind, "only")], sequential=True)
    run = cli("compare", path, path)
    assert (run.code, 'format="onnx"' in run.err, kind in run.err) == (2, True, True)
