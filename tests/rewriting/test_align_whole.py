"""`align` on modules, folders and ONNX graphs."""

import copy
from collections import OrderedDict
from itertools import pairwise

import numpy as np
import onnx
import pytest

import netident as ni
from netident.alignment.whole.matching import Matching
from netident.formats import open_tensors
from netident.rewriting.editable import open_editable

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch

from tests.support.whole.disguises import exported, rearranged
from tests.support.whole.symmetries import random_edits
from tests.support.whole.zoo import ZOO


def disguised(name, seed=0, **options):
    """By every symmetry that was found, the residual stream's too."""
    editable = open_editable(ZOO[name].build(), ZOO[name].example())
    return editable.rewritten(random_edits(editable.coupling, seed, **options)).model


def largest_gap(a, b):
    pairs = zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    return max((x.double() - y.double()).abs().max().item() for x, y in pairs)


def jittered(module, size, seed=0):
    module, rng = copy.deepcopy(module), torch.Generator().manual_seed(seed)
    for tensor in module.parameters():
        tensor *= 1 + size * torch.randn(tensor.shape, generator=rng)
    return module


@pytest.mark.parametrize("name", ["lenet", "temporal", "resnet", "vit", "gpt2", "llama", "t5"])
def test_a_copy_rearranged_by_hand_aligns_back(name):
    a = ZOO[name].build()
    b = rearranged(a, ZOO[name])
    before = copy.deepcopy(b)
    found = ni.align(a, b, example=ZOO[name].example())
    assert largest_gap(a, found.model) < 1e-5 < largest_gap(a, b)
    assert found.distance < 1e-6
    assert found.check.verdict is ni.Verdict.EQUIVALENT
    assert largest_gap(b, before) == 0


@pytest.mark.parametrize("name", ["unet", "torch encoder", "convnext", "gpt-neox", "qwen2"])
def test_a_shuffled_copy_comes_back_bit_for_bit_and_a_rescaled_one_to_rounding(name):
    a, example = ZOO[name].build(), ZOO[name].example()
    found = ni.align(a, disguised(name, rescale=False), example=example)
    assert largest_gap(a, found.model) == found.distance == 0
    assert largest_gap(a, ni.align(a, disguised(name), example=example).model) < 1e-5


@pytest.mark.parametrize("name", ["resnet", "llama"])
def test_a_fine_tuned_copy_is_left_as_it_is_and_found_again_in_disguise(name):
    tuned, example = ZOO[name].build(), ZOO[name].example()
    a = jittered(tuned, 0.1)
    found = ni.align(a, tuned, example=example)
    assert largest_gap(tuned, found.model) == 0
    assert (
        largest_gap(tuned, ni.align(a, disguised(name, rescale=False), example=example).model) == 0
    )
    assert ni.align(a, disguised(name), example=example).distance <= 1.05 * found.distance


def test_a_wide_copy_that_is_more_noise_than_weights_is_still_put_back():
    torch.manual_seed(0)
    nn, widths = torch.nn, (12, 160, 192, 160, 10)
    steps = (x for m, n in pairwise(widths) for x in (nn.Conv1d(m, n, 3, padding=1), nn.ReLU()))
    a, example = nn.Sequential(*steps).requires_grad_(False), torch.randn(1, 12, 4)
    noisy = open_editable(jittered(a, 1.2), example)
    b = noisy.rewritten(random_edits(noisy.coupling, rescale=False)).model
    assert largest_gap(noisy.side.source, ni.align(a, b, example=example).model) == 0


def test_the_lineage_is_that_of_the_models_as_they_were_given():
    a, b = ZOO["lenet"].build(0), ZOO["lenet"].build(1)
    found = ni.align(a, b, example=ZOO["lenet"].example())
    b.load_state_dict(a.state_dict())
    assert found.relation == "no evidence"


def test_a_new_head_is_not_matched_to_an_old_one_of_the_same_shape():
    def with_head(name, outputs):
        head = {name: torch.nn.Linear(10, 12), "relu": torch.nn.ReLU()}
        last = {f"{name}_out": torch.nn.Linear(12, outputs)}
        return torch.nn.Sequential(OrderedDict({"body": body} | head | last))

    layers = [x for _ in range(5) for x in (torch.nn.Conv1d(10, 10, 1), torch.nn.ReLU())]
    body, example = torch.nn.Sequential(*layers, torch.nn.Flatten()), torch.randn(2, 10, 1)
    a, b = with_head("tokens", 30), with_head("classes", 2)
    found = ni.align(a, b, example=example)
    assert largest_gap(b, found.model) == 0
    assert "classes.weight" in found.notes[0]


def test_dead_channels_are_told_apart_by_what_reads_them():
    architecture = ZOO["lenet"]
    a = architecture.build()
    a.fc1.weight[:6], a.fc1.bias[:6] = 0, 0
    found = ni.align(a, rearranged(a, architecture), example=architecture.example())
    assert largest_gap(a, found.model) < 1e-5


def test_16_bit_weights_are_rescaled_by_powers_of_two_only():
    architecture = ZOO["lenet"]
    a = architecture.build().bfloat16()
    b = rearranged(architecture.build(), architecture).bfloat16()
    found = ni.align(a, b, example=architecture.example())
    assert any(group.rescaled for group in found.groups)
    for old, new in zip(b.parameters(), found.model.parameters(), strict=True):
        assert new.dtype == torch.bfloat16
        assert torch.equal(*(x.float().frexp()[0].ravel().sort()[0] for x in (old, new)))


@pytest.mark.parametrize("name", ["resnet", "bert"])
def test_independent_models_come_closer_and_keep_their_gains_positive(name):
    a, b, example = ZOO[name].build(0), ZOO[name].build(1), ZOO[name].example()
    found = ni.align(a, b, example=example)

    def squared_distance(x):
        return sum(
            ((p - q) ** 2).sum() for p, q in zip(a.parameters(), x.parameters(), strict=True)
        )

    assert squared_distance(found.model) < 0.95 * squared_distance(b)
    assert found.relation == "no evidence"
    gains = (x for key, x in found.model.named_parameters() if x.ndim == 1 and "weight" in key)
    assert all((x > 0).all() for x in gains)


@pytest.mark.parametrize("name", ["resnet", "llama"])
def test_data_matches_channels_by_their_values(name):
    rng, a = np.random.default_rng(0), ZOO[name].build()
    data = {"input_ids": rng.integers(0, 40, (21, 7))}
    if name == "resnet":
        data = {"pixel_values": rng.normal(size=(21, 3, 16, 16)).astype(np.float32)}
    for b in (disguised(name, rescale=False), rearranged(a, ZOO[name])):
        assert largest_gap(a, ni.align(a, b, data=data).model) < 1e-5 < largest_gap(a, b)


def test_another_depth_gives_the_relation_and_no_model(tmp_path, cli):
    a = ZOO["bert"].build(num_hidden_layers=4)
    b = ZOO["bert"].build(num_hidden_layers=2)
    b.load_state_dict(a.state_dict(), strict=False)
    found = ni.align(a, b)
    assert (found.relation, found.model) == ("related", None)
    a.save_pretrained(tmp_path / "a")
    b.save_pretrained(tmp_path / "b")
    assert cli("align", tmp_path / "a", tmp_path / "b").code == 0
    result = cli("align", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "c", "--json")
    assert (result.code, result.json["relation"]) == (2, "related")
    assert not (tmp_path / "c").exists()


def test_the_lineage_can_be_had_alone(tmp_path, cli):
    a, b = tmp_path / "a", tmp_path / "b"
    ZOO["bert"].build().save_pretrained(a)
    disguised("bert").save_pretrained(b)
    result = cli("align", a, b, "--no-rearrange", "--json")
    assert (result.code, result.json["relation"], result.json["check"]) == (0, "related", None)
    assert "nothing for -o" in cli("align", a, b, "--no-rearrange", "-o", tmp_path / "c").err
    network = ni.Network.from_layers([np.eye(3), np.ones((1, 3))], [None] * 2, "relu")
    assert ni.align(network, network, rearrange=False).model is None


def test_a_result_that_fails_its_check_is_never_given_out(monkeypatch, tmp_path):
    edits = Matching.edits
    monkeypatch.setattr(Matching, "edits", lambda self: dict(list(edits(self).items())[1:]))
    a = ZOO["lenet"].build()
    found = ni.align(a, rearranged(a, ZOO["lenet"]), example=ZOO["lenet"].example())
    assert found.check.verdict is ni.Verdict.DIFFERENT
    assert found.model is None
    with pytest.raises(ni.InputError, match="not rearranged"):
        found.save(tmp_path / "b.pt")


def test_the_command_writes_a_folder_that_transformers_loads(tmp_path, cli):
    a = ZOO["llama"].build()
    a.save_pretrained(tmp_path / "a")
    disguised("llama", rescale=False).save_pretrained(tmp_path / "b", max_shard_size="30KB")
    result = cli("align", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "c", "--json")
    assert (result.code, result.json["distance"], result.json["check"]) == (0, 0, "equivalent")
    assert largest_gap(a, type(a).from_pretrained(tmp_path / "c")) == 0
    with open_tensors(tmp_path / "b") as old, open_tensors(tmp_path / "c") as new:
        assert old.shapes == new.shapes
    for taken in "abc":
        result = cli("align", tmp_path / "a", tmp_path / "b", "-o", tmp_path / taken)
        assert result.code == 2
        assert "exists already" in result.err


@pytest.mark.parametrize("name", ["lenet", "squeeze-excite", "bert"])
def test_the_command_keeps_an_onnx_graph(name, tmp_path, cli):
    a, b, c = (tmp_path / f"{x}.onnx" for x in "abc")
    module, example = ZOO[name].build(), ZOO[name].example()
    exported(module, example, a)
    exported(rearranged(module, ZOO[name]), example, b)
    assert cli("align", a, b, "-o", c).code == 0
    ours, found = onnx.load(a).graph, onnx.load(c).graph
    assert found.node == onnx.load(b).graph.node
    for pair in zip(ours.initializer, found.initializer, strict=True):
        assert np.allclose(*map(onnx.numpy_helper.to_array, pair), atol=1e-5)


def test_a_time_limit_gives_a_checked_result_and_says_so():
    lines = []
    a, b = ZOO["lenet"].build(0), ZOO["lenet"].build(1)
    found = ni.align(a, b, example=ZOO["lenet"].example(), timeout=1e-9, progress=lines.append)
    assert "time limit" in str(found)
    assert ni.compare(b, found.model, example=ZOO["lenet"].example()).proof
    assert lines


def test_the_search_between_strangers_has_a_limit_by_default(monkeypatch):
    monkeypatch.setattr("netident.rewriting.aligning.options._LONG_SEARCH", 1e-9)
    a, b, example = ZOO["lenet"].build(0), ZOO["lenet"].build(1), ZOO["lenet"].example()
    assert "Raise the timeout" in str(ni.align(a, b, example=example))
    assert not ni.align(a, b, example=example, timeout=np.inf).notes
    assert not ni.align(a, rearranged(a, ZOO["lenet"]), example=example).notes


class WithTrainingHead(torch.nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.first, self.last = torch.nn.Conv2d(3, 16, 3), torch.nn.Conv2d(16, 2, 1)
        self.extra = torch.nn.Parameter(torch.randn(extra))

    def forward(self, x):
        hidden = self.first(x).relu()
        if not self.training:
            return self.last(hidden)
        return (
            hidden.flatten(1) @ self.extra.T if self.extra.ndim == 2 else hidden * self.extra
        ).sum()


@pytest.mark.parametrize("extra", [(5, 64), (16, 1, 1), (1, 16, 1, 1)], ids=str)
def test_what_only_training_reads_still_fits(extra):
    torch.manual_seed(0)
    a, b, x = WithTrainingHead(extra), WithTrainingHead(extra), torch.randn(2, 3, 4, 4)
    found = ni.align(a, b, example=x)
    assert torch.allclose(found.model.train()(x), b.train()(x))
    assert "they meet extra" in found.notes[0]
    # Where no call shows how it is read, its shape has to.
    b.forward = lambda x: b.last(b.first(x).relu())
    assert "extra may read them" in open_editable(b, x).coupling.left_alone[0]


def test_a_window_over_the_channels_is_named():
    def build():
        nn = torch.nn
        return nn.Sequential(nn.Conv2d(3, 16, 3), nn.LocalResponseNorm(3), nn.Conv2d(16, 2, 1))

    found = ni.align(build(), build(), example=torch.randn(2, 3, 6, 6))
    assert found.notes == (
        "Channels of 0.weight keep their order: 1 mixes each with its neighbours.",
    )


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_state_dict_in_memory_comes_back_as_one(suffix, tmp_path):
    def build():
        nn = torch.nn
        module = nn.Sequential(nn.Linear(6, 20), nn.BatchNorm1d(20), nn.ReLU(), nn.Linear(20, 3))
        module(torch.randn(9, 6))
        return module.eval()

    torch.manual_seed(0)
    a, b, c, x = build(), build(), build(), torch.randn(5, 6)
    found = ni.align(a.state_dict(), b.state_dict(), activation="relu", layers="0+1,3")
    c.load_state_dict(found.model)
    assert torch.allclose(c(x), b(x), atol=1e-5)
    assert not torch.equal(c[0].weight, b[0].weight)
    found.save(path := tmp_path / f"c{suffix}")
    with open_tensors(path) as stored:
        assert all(np.array_equal(stored[key], w) for key, w in c.state_dict().items())


def test_added_tokens_do_not_stop_a_copy_but_another_vocabulary_stops_a_stranger():
    a, b = ZOO["bert"].build(), ZOO["bert"].build(1, vocab_size=300)
    assert "B has 300" in ni.align(a, b).obstacle
    b = rearranged(a, ZOO["bert"])
    b.resize_token_embeddings(300, mean_resizing=False)
    assert ni.align(a, b).distance < 1e-6


def test_no_scale_is_moved_that_a_spectral_norm_would_undo_in_training():
    torch.manual_seed(0)
    nn, x = torch.nn, torch.randn(2, 3, 5)
    middle = nn.utils.spectral_norm(nn.Conv1d(12, 12, 1))
    b = nn.Sequential(nn.Conv1d(3, 12, 1), nn.ReLU(), middle, nn.ReLU(), nn.Conv1d(12, 2, 1))
    editable = open_editable(b.requires_grad_(False), x)
    moved = editable.rewritten(random_edits(editable.coupling)).model
    assert torch.allclose(moved.train()(x), b.train()(x), atol=1e-5)
