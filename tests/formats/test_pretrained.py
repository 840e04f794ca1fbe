"""Hugging Face folders, written here by transformers itself."""

import json
import socket

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from safetensors.torch import load_file, save_file  # noqa: E402

from netident import InputError  # noqa: E402
from netident.formats.checkpoint.config import NoArchitectureError  # noqa: E402
from netident.formats.pretrained.loading import open_pretrained  # noqa: E402
from netident.model import FreeAxis, Op, interpret  # noqa: E402
from tests.support.whole.zoo import POSITIONS, ZOO  # noqa: E402


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("opened a connection"))


def opened(folder):
    return open_pretrained(folder, example=None, like=())


def saved(folder, name="llama", dtype=torch.float32, **config):
    ZOO[name].build().to(dtype).save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def some_input(model):
    rng, inputs = np.random.default_rng(0), {}
    for port in model.inputs:
        shape = [n.usual or 5 if isinstance(n, FreeAxis) else n for n in port.shape]
        numbers = rng.normal(size=shape) if "float" in port.dtype else np.ones(shape, dtype=int)
        inputs[port.name] = rng.integers(port.values[1] + 1, size=shape) if port.values else numbers
    return inputs


@pytest.mark.parametrize("name", [name for name, x in ZOO.items() if x.is_pretrained_kind])
def test_a_folder_needs_no_example(tmp_path, name):
    ZOO[name].build().save_pretrained(tmp_path, max_shard_size="20KB")
    model = opened(tmp_path)
    assert {port.name for port in model.inputs} >= ZOO[name].shapes.keys()
    program = model.lower(inputs := some_input(model))
    assert not any(node.op is Op.OPAQUE for node in program.nodes)
    tensors = {
        port.name: torch.tensor(inputs[port.name].astype(port.dtype)) for port in model.inputs
    }
    expected = ZOO[name].build()(**tensors)
    for key, found in interpret(program, inputs).items():
        np.testing.assert_allclose(found, expected[key], atol=1e-4)


@pytest.mark.parametrize(("name", "most"), [("bert", POSITIONS), ("roberta", POSITIONS - 1)])
def test_the_longest_sequence_fits_exactly(tmp_path, name, most):
    model = opened(saved(tmp_path, name))
    assert model.inputs[0].shape[1].most == most
    model.run({port.name: np.ones((1, most), dtype=int) for port in model.inputs})
    with pytest.raises(InputError):
        model.run({port.name: np.ones((1, most + 1), dtype=int) for port in model.inputs})


def test_one_program_reads_every_expert(tmp_path):
    model = opened(saved(tmp_path, "mixtral"))
    first, second = ({"input_ids": np.array([[token]])} for token in (7, 31))
    mask = {"attention_mask": np.ones((1, 1), dtype=int)}
    found = interpret(model.lower(first | mask), second | mask)["logits"]
    np.testing.assert_allclose(found, model.run(second | mask)["logits"], atol=1e-4)


def test_weights_keep_their_stored_type(tmp_path):
    narrow = opened(saved(tmp_path / "a", dtype=torch.bfloat16))
    assert narrow.weights[0].read().dtype.name == "bfloat16"
    path = saved(tmp_path / "b") / "config.json"
    path.write_text(path.read_text().replace("float32", "bfloat16"))
    assert opened(path.parent).weights[0].read().dtype.name == "float32"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop("model.norm.weight"), "missing: model.norm.weight"),
        (lambda x: x.update(extra=torch.ones(2)), "unexpected: extra"),
        (lambda x: x.update({"model.norm.weight": torch.ones(3)}), r"is \[3\], not \[32\]"),
    ],
)
def test_every_tensor_must_fit(tmp_path, change, message):
    tensors = {k: x.clone() for k, x in load_file(saved(tmp_path) / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=message):
        opened(tmp_path)


def test_a_folders_code_and_kernels_are_not_used(tmp_path):
    settings = {
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        "attn_implementation": "someone/kernel",
        "_attn_implementation": "someone/kernel",
    }
    for name, more in (("known", {}), ("unknown", {"model_type": "own", "architectures": ["Own"]})):
        (saved(tmp_path / name, **settings, **more) / "own.py").write_text("raise SystemExit")
    model = opened(tmp_path / "known")
    assert model.run(some_input(model))["logits"].shape == (5, 5, 60)
    assert "auto_map" in model.scope[0].left_out[0]
    with pytest.raises(NoArchitectureError, match="never run"):
        opened(tmp_path / "unknown")


def test_an_adapter_is_not_ignored(tmp_path):
    (saved(tmp_path) / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="adapter"):
        opened(tmp_path)


def test_rules_for_long_inputs_are_spelled_out(tmp_path):
    rotary = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    rules = opened(saved(tmp_path, "mistral", rope_parameters=rotary)).thresholds
    assert sorted(rules.values()) == [20, POSITIONS]
    assert any("factor=2.0" in rule for rule in rules)


def test_heads_left_from_pretraining_are_named(tmp_path):
    config = transformers.BertConfig(**ZOO["bert"].config, architectures=["BertForMaskedLM"])
    torch.save(transformers.BertForPreTraining(config).state_dict(), tmp_path / "pytorch_model.bin")
    config.save_pretrained(tmp_path)
    model = opened(tmp_path)
    assert list(model.run(some_input(model))) == ["logits"]
    assert {name.split(".")[1] for name in model.scope[0].left_out} == {
        "pooler",
        "seq_relationship",
    }


def test_a_weight_that_transformers_would_quietly_draw_is_missing(tmp_path, monkeypatch):
    kind = transformers.LlamaForCausalLM
    monkeypatch.setattr(kind, "_keys_to_ignore_on_load_missing", ["lm_head"])
    tensors = {k: x.clone() for k, x in load_file(saved(tmp_path) / "model.safetensors").items()}
    del tensors["lm_head.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="missing: lm_head"):
        opened(tmp_path)
