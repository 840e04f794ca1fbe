"""An edited model comes back in its own format, and the original stays as it was."""

import json

import numpy as np
import onnx
import pytest

import netident as ni
from netident.formats import open_tensors
from netident.formats.checkpoint.editing import rewrite_tensors
from netident.rewriting.editable import open_editable

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch

from tests.support.whole.disguises import exported
from tests.support.whole.symmetries import random_edits
from tests.support.whole.zoo import ZOO


def shuffled(source, example=None, **options):
    editable = open_editable(source, example)
    return editable.rewritten(random_edits(editable.coupling, **options))


def layout(path):
    with open_tensors(path) as stored:
        return {name: (x.shape, x.dtype) for name, x in stored.items()}


def test_a_module_is_copied_and_keeps_its_ties():
    module = ZOO["gpt2"].build()
    before = {key: x.clone() for key, x in module.state_dict().items()}
    result = shuffled(module)
    assert result.check().verdict is ni.Verdict.EQUIVALENT
    assert all(torch.equal(x, before[key]) for key, x in module.state_dict().items())
    assert result.model.lm_head.weight is result.model.transformer.wte.weight
    assert not torch.equal(result.model.lm_head.weight, module.lm_head.weight)


@pytest.mark.parametrize("name", ["resnet", "vit", "gpt2", "llama", "mixtral", "t5"])
def test_a_folder_keeps_its_files_keys_and_types(name, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    module = ZOO[name].build().to(torch.bfloat16 if name == "llama" else torch.float32)
    module.save_pretrained(old, max_shard_size="30KB")
    (old / "tokenizer.json").write_text("{}")
    files = sorted(x.name for x in old.iterdir())
    (old / "model.onnx").write_bytes(b"the old weights")
    result = shuffled(old, ZOO[name].example(), rescale=name != "llama")
    result.save(new)
    assert sorted(x.name for x in new.iterdir()) == files
    assert layout(new) == layout(old)
    assert json.loads((new / "config.json").read_text()) == json.loads(
        (old / "config.json").read_text()
    )
    loaded = type(module).from_pretrained(new).state_dict()
    assert all(torch.equal(x, loaded[key]) for key, x in result.model.state_dict().items())
    assert any(not torch.equal(x, loaded[key]) for key, x in module.state_dict().items())
    for taken in (old, new):
        with pytest.raises(ni.InputError, match="exists already"):
            result.save(taken)


@pytest.mark.parametrize("is_external", [False, True])
def test_an_onnx_file_keeps_its_graph(is_external, tmp_path):
    old, new = tmp_path / "old.onnx", tmp_path / "new.onnx"
    exported(ZOO["bert"].build(), ZOO["bert"].example(), old)
    if is_external:  # Under the very name that the new data would take.
        onnx.save(onnx.load(old), old, save_as_external_data=True, location="new.onnx.data")
    before = {x: x.read_bytes() for x in tmp_path.iterdir()}
    result = shuffled(old)
    assert result.check().verdict is ni.Verdict.EQUIVALENT
    result.save(new)
    assert all(x.read_bytes() == content for x, content in before.items())
    assert onnx.load(new).graph.node == onnx.load(old).graph.node
    assert onnx.load(new).graph.initializer != onnx.load(old).graph.initializer
    assert ni.compare(new, result.model).verdict is ni.Verdict.EQUIVALENT
    with pytest.raises(ni.InputError, match="is an input"):
        result.save(old)


@pytest.mark.parametrize("is_zip", [False, True])
def test_a_state_dict_keeps_what_was_saved_with_it(is_zip, tmp_path):
    state = {
        "a": torch.ones(3, 2).t(),
        "b": torch.ones(5, dtype=torch.bfloat16),
        "c": torch.ones(1),
    }
    old, new = tmp_path / "old.pt", tmp_path / "new.pt"
    torch.save({"state_dict": state, "epoch": 7}, old, _use_new_zipfile_serialization=is_zip)
    rewrite_tensors(old, new, {"a": np.arange(6.0).reshape(2, 3), "b": np.arange(5.0)})
    found = torch.load(new, mmap=is_zip)
    assert found["epoch"] == 7
    assert found["state_dict"]["a"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert torch.equal(found["state_dict"]["b"], torch.arange(5, dtype=torch.bfloat16))
    assert found["state_dict"]["c"].item() == 1
