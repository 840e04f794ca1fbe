"""One entry point for networks, files, folders and modules."""

import copy
import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
from torch import nn  # noqa: E402

import netident as ni  # noqa: E402
from netident import Verdict  # noqa: E402
from netident.formats.examples import read_example  # noqa: E402
from tests.support.whole.zoo import ZOO, randomised  # noqa: E402

SCRIPT = """
import copy, torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 2))
twin = copy.deepcopy(model)

def other():
    changed = copy.deepcopy(model)
    changed[2] = nn.GELU("tanh")
    return changed

def broken():
    raise KeyError("no such checkpoint")

wide = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("models.py").write_text(SCRIPT)


def mlp(*middle):
    return randomised(nn.Sequential(nn.Flatten(), nn.Linear(6, 8), *middle, nn.Linear(8, 2)), 0)


def nudged(module, name):
    changed = copy.deepcopy(module)
    changed.get_parameter(name)[-1] += 0.5
    return changed


def export(module, path, *example, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, example, path, dynamo=False, **options)
    return path


def save(name, path, **options):
    ZOO[name].build(**options).save_pretrained(path, max_shard_size="20KB")
    return Path(path)


def test_dense_models_get_a_proof_in_any_form():
    module, x = mlp(nn.ReLU()), torch.ones(1, 2, 3)
    forms = [module, export(module, "a.onnx", x), ni.from_torch(module, input_shape=(2, 3))]
    for a in forms:
        for b in forms:
            assert ni.testing.assert_equivalent(a, b, example=x).exact
    assert ni.compare(module, "a.onnx").exact


@pytest.mark.parametrize("middle", [nn.ReLU(), nn.LayerNorm(8)], ids=["dense", "whole"])
@pytest.mark.parametrize("form", [lambda x: x, lambda x: (x,), lambda x: {"input": x}])
def test_the_witness_has_the_form_of_the_example(middle, form):
    a = mlp(middle).double()
    b, example = nudged(a, "1.bias"), form(torch.ones(2, 2, 3, dtype=torch.float64))
    result = ni.compare(a, b, example=example)
    assert (result.verdict, type(result.witness)) == (Verdict.DIFFERENT, type(example))
    (x,) = torch.utils._pytree.tree_leaves(result.witness)
    assert (a(x) - b(x)).abs().max() >= 0.999 * result.gap > 0
    assert "DIFFERENT" in str(result)


@pytest.mark.parametrize("is_special", [lambda n: n == 1, lambda n: n == 5, lambda n: n > 512])
def test_a_path_for_some_batches_withholds_the_proof(is_special):
    class Special(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + is_special(len(x))

    a = mlp(nn.ReLU())
    result = ni.compare(a, Special(*a), example=torch.ones(5, 6))
    if result.verdict is not Verdict.DIFFERENT:
        assert "randomised" in result.message
        assert not any(is_special(shapes["input"][0]) for shapes in result.shapes)


def test_options_in_the_example_reach_a_dense_module():
    class Scaled(nn.Sequential):
        def forward(self, x, scaled=False):
            return super().forward(x) * (self.factor if scaled else 1)

    a, b, x = Scaled(*mlp()), Scaled(*mlp()), torch.ones(1, 6)
    a.factor, b.factor = 2, 3
    assert ni.compare(a, b, example=x).exact
    for example in ((x, True), {"x": x, "scaled": True}):
        assert ni.compare(a, b, example=example).verdict is Verdict.DIFFERENT


def test_a_tuple_goes_by_order_and_a_dictionary_by_name():
    class First(nn.Module):
        def forward(self, x, y):
            return x * y.tanh()

    class Second(nn.Module):
        def forward(self, y, x):
            return x * y.tanh()

    a, b, ones = First(), Second(), torch.ones(1, 3)
    ni.testing.assert_equivalent(a, b, example={"x": ones, "y": ones})
    witness = ni.compare(a, b, example=(ones, ones)).witness
    assert not torch.allclose(a(*witness), b(*witness))


def test_dense_inputs_are_paired_by_name():
    class Two(nn.Module):
        def __init__(self, sign):
            super().__init__()
            self.sign = sign

        def forward(self, first, second):
            return (self.sign * (first - second)).relu()

    x = torch.ones(1, 3), torch.zeros(1, 3)
    a = export(Two(1), "a.onnx", *x, input_names=["x", "y"])
    b = export(Two(-1), "b.onnx", *x, input_names=["y", "x"])
    ni.testing.assert_equivalent(a, b)


def test_a_network_meets_a_model_that_is_not_dense():
    network = ni.from_torch(mlp(nn.ReLU()), input_shape=(6,))
    result = ni.compare(network, mlp(nn.LayerNorm(8), nn.ReLU()))
    assert result.verdict is Verdict.DIFFERENT


def test_modules_on_the_command_line(cli):
    np.save("x.npy", np.ones((1, 4), dtype=np.float32))
    pair = "models.py:model", "models.py:twin", "--example", "x.npy"
    same = cli("compare", *pair, "--proof", "p.json", "--plot", "same.png", "--json")
    assert (same.code, same.json["proof"], same.json["first_difference"]) == (0, "p.json", None)
    assert cli("compare", *pair, "--replay", "p.json").code == 0

    pair = "models.py:model", "models.py:other", "--example", "x.npy"
    assert cli("compare", *pair, "--replay", "p.json").code == 3
    for _ in range(2):  # The second run writes over the first one's files.
        run = cli("compare", *pair, "--witness", "w.npz", "--plot", "depth.svg", "--json")
        assert (run.code, run.json["witness_file"]) == (1, "w.npz")
    np.testing.assert_array_equal(read_example("w.npz")[0], run.json["witness"])
    assert "first difference" in Path("depth.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("models.py:model models.py:broken", "raised KeyError"),
        ("models.py:model models.py:absent", "nothing named"),
        ("models.py:model someone/model-v1.0", "hf download"),
        ("models.py:model models.py", "models.py:model"),
        ("models.py:model models.py:torch", "not a module"),
        ("models.py:model models.py:wide", "shape"),
        ("models.py:model models.py:twin --example long.npy", r"raised RuntimeError"),
        ("models.py:model models.py:twin --example absent.npy", "no such file"),
        ("models.py:model models.py:twin --box 0:1", "dense"),
        ("models.py:model models.py:twin --proof models.py", "is an input"),
        ("models.py:model models.py:twin --witness w.txt", ".npz"),
        ("models.py:model models.py:twin --device nowhere", "nowhere"),
    ],
)
def test_bad_requests(cli, arguments, message):
    np.save("long.npy", np.ones((1, 5)))
    run = cli("compare", *arguments.split())
    assert run.code == 2
    assert message in run.err
    assert "internal error" not in run.err


def test_folders_modules_and_exports_meet(cli):
    module, folder = ZOO["bert"].build(), save("bert", "a")
    ni.testing.assert_equivalent(folder, module)

    class Hidden(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = module

        def forward(self, input_ids, token_type_ids):
            return self.bert(input_ids, token_type_ids=token_type_ids).last_hidden_state

    names, ids = ["input_ids", "token_type_ids"], torch.ones(1, 5, dtype=torch.int64)
    axes = {name: {0: "batch", 1: "tokens"} for name in names}
    export(Hidden().eval(), "a.onnx", ids, ids * 0, input_names=names, dynamic_axes=axes)
    run = cli("compare", folder, "a.onnx")
    assert (run.code, "pooler_output" in run.out) == (0, True)


def test_a_misspelt_input_is_not_ignored():
    module = ZOO["bert"].build()
    with pytest.raises(ni.InputError, match="atention_mask"):
        ni.compare(module, module, example={"input_ids": [[3, 4]], "atention_mask": [[1, 1]]})


def test_an_export_sets_the_size_of_images():
    export(ZOO["resnet"].build(), "a.onnx", torch.ones(1, 3, 20, 24))
    assert "20×24" in ni.testing.assert_equivalent(save("resnet", "a"), "a.onnx").message


def test_a_proof_of_two_folders_is_tied_to_all_their_shards(cli):
    save("llama", "a"), save("llama", "b")
    assert cli("compare", "a", "b", "--proof", "p.json").code == 0
    assert cli("compare", "b", "a", "--replay", "p.json").code == 0
    save("llama", "b", seed=1)
    assert "other files" in cli("compare", "a", "b", "--replay", "p.json").err


def test_files_that_the_models_do_not_read_are_named(cli):
    for name in "ab":
        (save("llama", name) / "tokenizer.json").write_text("{}")
    assert ni.compare("a", "b").scope == ()
    Path("b/head.safetensors").write_text("more weights")
    Path("b/tokenizer.json").write_text("[]")
    run = cli("compare", "a", "b", "--json")
    assert "only part" in run.json["message"].partition("\n")[0]
    assert run.json["scope"][-1]["left_out"] == ["head.safetensors", "tokenizer.json"]


def test_a_missing_shard_or_extra_is_an_error(cli, monkeypatch):
    save("llama", "a"), save("llama", "b", seed=1), save("llama", "c")
    shard = min(Path("c").glob("*.safetensors"))
    shard.unlink()
    run = cli("compare", "a", "c")
    assert (run.code, shard.name in run.err) == (2, True)
    monkeypatch.setitem(sys.modules, "transformers", None)
    run = cli("compare", "a", "b")
    assert (run.code, '".[transformers]"' in run.err) == (2, True)
    assert cli("compare", "a", "a").code == 0


def test_an_unknown_architecture_gets_a_diff(cli):
    for seed, name in enumerate("ab"):
        path = save("llama", name, seed=seed) / "config.json"
        path.write_text(json.dumps({"model_type": "own", "architectures": ["Own"]}))
    run = cli("compare", "a", "b")
    assert (run.code, "architecture Own" in run.out, "lm_head.weight" in run.out) == (3, True, True)


def test_weights_alone_meet_a_module_and_a_graph():
    module = ZOO["lenet"].build()
    torch.save(nn.DataParallel(module).state_dict(), "state.pt")
    assert ni.compare("state.pt", module).verdict is Verdict.EQUIVALENT
    assert ni.compare(nudged(module, "fc1.weight"), "state.pt").changed == ("fc1.weight",)
    changed = nudged(module, "fc2.bias").state_dict()
    assert ni.compare(module.state_dict(), changed).changed == ("fc2.bias",)
    result = ni.compare("state.pt", export(module, "a.onnx", torch.ones(1, 1, 14, 14)))
    assert (result.verdict, len(result.identical)) == (Verdict.UNDECIDED, 8)


def test_whole_models_are_grouped(cli):
    save("llama", "a"), save("llama", "b", seed=1), save("llama", "c"), save("resnet", "d")
    run = cli("compare", *"abcd", "--json")
    assert (run.code, run.json["groups"]) == (1, [["a", "c"], ["b"], ["d"]])


@pytest.mark.parametrize(
    ("middle", "unused"), [(nn.ReLU(), "netident.model"), (nn.LayerNorm(8), "")]
)
def test_onnx_files_need_no_torch(middle, unused):
    export(mlp(middle), "a.onnx", torch.ones(1, 6))
    code = (
        "import sys, netident as ni; ni.testing.assert_equivalent('a.onnx', 'a.onnx'); "
        f"assert not {{'torch', {unused!r}}} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
