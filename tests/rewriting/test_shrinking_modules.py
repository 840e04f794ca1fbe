"""`reduce` and `inspect` on torch modules and Hugging Face folders, judged by torch."""

import copy
import json

import pytest

import netident as ni

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import transformers
from torch import nn
from torch.nn.utils import prune

from tests.support.whole.disguises import _Flat
from tests.support.whole.masking import MASKS, RandomGraph, half_masked, masked, resnet, size
from tests.support.whole.zoo import ZOO, randomised

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
WITH_UNITS = [name for name, x in ZOO.items() if x.units]
CASES = [(name, [*MASKS][k % len(MASKS)], k) for k, name in enumerate(WITH_UNITS)]


def assert_same(first, second, example, tolerance=1e-4):
    def outputs(module):
        if isinstance(example, dict):
            return _Flat(module, list(example))(*example.values())
        return module(example)

    with torch.no_grad():
        ours, theirs = outputs(first), outputs(second)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def fresh_input(architecture):
    """Another batch than the one that `reduce` saw."""
    rng = torch.Generator().manual_seed(5)
    return {
        name: torch.randint(3, 40, (3, *x.shape[1:]), generator=rng)
        if "ids" in name
        else 3 * torch.randn((3, *x.shape[1:]), generator=rng)
        for name, x in architecture.example().items()
    }


def network(*layers):
    return randomised(nn.Sequential(*layers).eval(), 0)


@pytest.mark.parametrize(("name", "how", "seed"), CASES)
def test_what_was_masked_is_found_and_removed(name, how, seed):
    architecture = ZOO[name]
    module, total = masked(architecture.build(seed), architecture, how, seed)
    before = copy.deepcopy(module.state_dict())
    result = ni.reduce(module, example=architecture.example())
    assert sum(layer.redundant for layer in result.layers) == total
    assert all(x.removed == x.redundant or "supply" in x.stays for x in result.layers)
    assert result.check.verdict is ni.Verdict.EQUIVALENT
    assert size(module) == result.original_parameters > result.parameters == size(result.model)
    assert type(result.model) is type(module)
    assert_same(module, result.model, fresh_input(architecture))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["unet", "squeeze-excite", "resnet", "bert", "llama"])
def test_an_ordinary_model_has_nothing_to_remove(name):
    module = ZOO[name].build(3)
    result = ni.reduce(module, example=ZOO[name].example())
    assert not any(layer.redundant for layer in result.layers)
    assert (result.parameters, result.check, result.minimal) == (size(module), None, False)


def test_a_masked_resnet_becomes_the_narrow_one():
    module, narrow = half_masked(resnet(), shifts=False), resnet(narrow=True)
    small = ni.reduce(module, example=IMAGES).model
    assert str(small) == str(narrow)
    narrow.load_state_dict(small.state_dict())
    assert_same(module, narrow, torch.randn(1, 3, 45, 37))


def test_a_shift_does_not_pass_through_zero_padding():
    module = half_masked(resnet(), shifts=True)
    result = ni.reduce(module, example=IMAGES)
    for shape in ((1, 3, 8, 8), (2, 3, 45, 37)):
        assert_same(module, result.model, torch.randn(shape))
    left = {x.name.rpartition(".")[2]: x.redundant - x.removed for x in result.layers if x.stays}
    assert left == {"conv1": 1}


def test_a_border_that_the_example_is_too_small_to_show():
    pool = nn.AvgPool2d(3, 1, 1)
    module = network(nn.Conv2d(3, 4, 1), nn.Tanh(), pool, nn.Conv2d(4, 2, 1))
    module[0].weight[:2] = 0
    result = ni.reduce(module, example=torch.randn(1, 3, 1, 1))
    assert_same(module, result.model, torch.randn(1, 3, 5, 5))


def test_a_constant_goes_into_the_running_mean_so_that_training_mode_is_kept():
    module = network(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 5, bias=False), nn.BatchNorm1d(5))
    module[0].weight[:2] = 0
    small, points = ni.reduce(module, example=torch.randn(2, 4)).model, torch.randn(9, 4)
    assert small[0].out_features == small[2].in_features == 4
    assert_same(module, small, points)
    assert_same(module.train(), small.train(), points)


def test_depthwise_and_grouped_convolutions_lose_groups():
    module = network(
        *(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.ReLU()),
        *(nn.Conv2d(8, 12, 1), nn.ReLU(), nn.Conv2d(12, 6, 3, groups=3), nn.ReLU()),
        *(nn.ConvTranspose2d(6, 8, 2, 2), nn.GroupNorm(4, 8), nn.ELU(), nn.Conv2d(8, 2, 1)),
    )
    module[4].weight[:, [1, 4, 5]] = 0
    module[8].weight[2:4] = 0
    module[11].weight[:, 4:6] = 0
    small = ni.reduce(module, example=IMAGES).model
    assert (small[2].groups, small[6].groups, small[6].in_channels) == (5, 2, 8)
    assert (small[8].in_channels, small[9].num_groups, small[9].num_channels) == (4, 3, 6)
    assert_same(module, small, IMAGES)


def test_the_groups_of_a_convolution_keep_equal_widths():
    module = network(
        nn.Conv2d(3, 12, 1), nn.ReLU(), nn.Conv2d(12, 6, 3, groups=3), nn.Conv2d(6, 2, 1)
    )
    for group, dead in enumerate([[0], [1, 3], [2, 3]]):
        module[2].weight[2 * group : 2 * group + 2, dead] = 0
    result = ni.reduce(module, example=IMAGES)
    assert (result.model[2].in_channels, result.model[2].groups) == (9, 3)
    assert "same number" in str(result)
    assert_same(module, result.model, IMAGES)


def test_channels_that_only_dead_ones_read_are_dead():
    module = network(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 2))
    module[4].weight[:, 3], module[2].weight[:3, 1] = 0, 0
    assert [x.dead for x in ni.inspect(module, example=torch.randn(1, 3)).layers] == [(1,), (3,)]


@pytest.mark.parametrize(
    ("activation", "scale", "shift", "merges"),
    [
        (nn.ReLU, 2.7, 0, True),
        (nn.Tanh, -1, 0, True),
        (nn.ReLU, -1, 0, False),
        (nn.Tanh, 2, 0, False),
        (nn.ReLU6, 2, 0, False),
        (nn.ReLU, 1, 1e-3, False),
    ],
)
def test_duplicates_follow_the_symmetries_of_the_activation(activation, scale, shift, merges):
    module = network(nn.Conv2d(3, 5, 3), activation(), nn.Conv2d(5, 2, 3, padding=1))
    module[0].weight[3], module[0].bias[3] = (
        scale * module[0].weight[1],
        scale * module[0].bias[1] + shift,
    )
    result = ni.reduce(module, example=IMAGES)
    assert [sorted(pair) for pair in result.layers[0].duplicates] == [[1, 3]] * merges
    assert result.removed == merges
    assert_same(module, result.model, 5 * IMAGES)


def test_a_channel_that_rarely_fires_stays():
    module = network(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1))
    module[0].bias[:2] = -100
    assert not any(x.redundant for x in ni.inspect(module, example=IMAGES).layers)


def test_a_masked_channel_still_counts_in_a_norm():
    module = network(nn.Linear(3, 6), nn.LayerNorm(6), nn.ReLU(), nn.Linear(6, 2))
    module[3].weight[:, :2] = 0
    result = ni.reduce(module, example=torch.randn(1, 3))
    assert not result.removed
    assert "2 masked channels in 0 cannot go" in str(result)


class Hardcoded(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc1, self.fc2 = nn.Conv2d(3, 4, 31), nn.Linear(16, 6), nn.Linear(6, 2)

    def forward(self, x):
        return self.fc2(self.fc1(self.conv(x).relu().view(-1, 16)).relu())


def test_a_size_in_the_code_keeps_its_layer_and_no_other():
    module = randomised(Hardcoded(), 0)
    module.fc1.weight[:, :8], module.fc2.weight[:, 0] = 0, 0
    result = ni.reduce(module, example=IMAGES)
    assert [(x.name, x.redundant, x.removed) for x in result.layers] == [
        ("conv", 2, 0),
        ("fc1", 1, 1),
    ]
    assert "code fixes their number" in result.layers[0].stays
    assert_same(module, result.model, IMAGES)
    assert "time ran out" in str(ni.reduce(module, example=IMAGES, timeout=0))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.count, self.width, self.place = 4, 16, 8
        self.qkv, self.out = nn.Linear(10, 48), nn.Linear(16, 10)

    def forward(self, x):
        parts = self.qkv(x).split(self.width, -1)
        heads = (y.unflatten(-1, (self.count, -1)).transpose(1, 2) for y in parts)
        return self.out(
            nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        )


def test_attributes_that_count_heads_follow_them():
    module, tokens = randomised(Attention(), 0), torch.randn(2, 5, 10)
    module.out.weight[:, 4:8] = 0
    small = ni.reduce(module, example=tokens).model
    assert (small.count, small.width, small.place, small.qkv.out_features) == (3, 12, 8, 36)
    assert_same(module, small, tokens)


def test_a_removal_that_compare_does_not_confirm_is_left_out():
    class Branching(nn.Sequential):
        def forward(self, x):
            hidden = self[1](self[0](x).relu()).relu()
            return self[2](hidden) + (hidden.sum(-1, True) if len(x) > 1 else 0)

    module = randomised(Branching(nn.Linear(3, 5), nn.Linear(5, 4), nn.Linear(4, 2)), 0)
    module[1].weight[:, 0], module[2].weight[:, 1] = 0, 0
    result = ni.reduce(module, example=torch.randn(1, 3))
    assert [x.removed for x in result.layers] == [1, 0]
    assert result.layers[1].dead == ()
    assert_same(module, result.model, torch.randn(4, 3))


def test_masks_are_applied_to_a_copy():
    module = network(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 2, 3)).requires_grad_(True)
    prune.ln_structured(module[0], "weight", 0.5, 2, 0)
    small = ni.reduce(module, example=IMAGES).model
    assert prune.is_pruned(module)
    assert not prune.is_pruned(small)
    assert small[0].weight.shape == (4, 3, 3, 3)
    assert small[0].weight.requires_grad
    assert_same(module, small, IMAGES)


def test_masks_of_a_sparsifier_are_applied_to_a_copy():
    from torch.ao.pruning import FakeSparsity

    module, points = network(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 2)), torch.randn(4, 3)
    mask = FakeSparsity(torch.ones(6, 3).index_fill(0, torch.tensor([1, 2]), 0))
    nn.utils.parametrize.register_parametrization(module[0], "weight", mask)
    small = ni.reduce(module, example=points).model
    assert (type(small[0]), small[0].out_features) == (nn.Linear, 4)
    assert_same(module, small, points)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_types_are_kept(dtype):
    module, images = half_masked(resnet(), shifts=False).to(dtype), IMAGES.to(dtype)
    result = ni.reduce(module, example=images)
    assert result.parameters == size(resnet(narrow=True))
    assert {x.dtype for x in result.model.parameters()} == {dtype}
    assert_same(module, result.model, images, 16 * torch.finfo(dtype).eps)


def test_exact_changes_no_weight():
    module = network(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2))
    module[0].weight[0], module[2].weight[:, 1] = 0, 0
    result = ni.reduce(module, example=torch.randn(1, 3), exact=True)
    assert result.removed == 1
    assert torch.equal(result.model[2].bias, module[2].bias)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bert", {"intermediate_size": 24, "num_attention_heads": 4}),
        ("gpt2", {"n_inner": 64}),
        ("llama", {"intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}),
        ("qwen2", {"num_attention_heads": 2, "head_dim": 8}),
    ],
)
def test_a_folder_loads_with_what_its_configuration_can_state(name, settings, tmp_path, cli):
    architecture = ZOO[name]
    module, _ = masked(architecture.build(), architecture, "unread")
    module.save_pretrained(tmp_path / "in")
    run = cli("reduce", tmp_path / "in", "-o", tmp_path / "out", "--json")
    assert run.code == 0, run
    assert settings.items() <= json.loads((tmp_path / "out/config.json").read_text()).items()
    small = type(module).from_pretrained(tmp_path / "out")
    assert (run.json["original_parameters"], run.json["parameters"]) == (size(module), size(small))
    assert any("config.json" in (x["stays"] or "") for x in run.json["layers"]) == (name == "bert")
    assert_same(module, small, fresh_input(architecture))


def test_a_folder_shrinks_as_far_as_its_fullest_layer_allows(tmp_path):
    module = ZOO["llama"].build()
    for layer, dead in zip(module.model.layers, (slice(0, 5), slice(20, 40)), strict=True):
        layer.mlp.down_proj.weight[:, dead] = 0
    module.to(torch.bfloat16).save_pretrained(tmp_path / "in", max_shard_size="20KB")
    result = ni.reduce(tmp_path / "in")
    assert [(x.redundant, x.removed) for x in result.layers if x.redundant] == [(5, 5), (20, 5)]
    result.save(tmp_path / "out")
    small = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (small.config.intermediate_size, small.dtype) == (43, torch.bfloat16)


def test_a_transformers_module_says_whether_it_can_be_reloaded(tmp_path):
    architecture = ZOO["bert"]
    even, _ = masked(architecture.build(), architecture, "unread", heads=False)
    ni.reduce(even).model.save_pretrained(tmp_path)
    assert_same(even, type(even).from_pretrained(tmp_path), fresh_input(architecture))
    assert even.config.intermediate_size == 48
    even.encoder.layer[0].output.dense.weight[:, :40] = 0
    assert "from_pretrained cannot load" in str(ni.reduce(even))


@pytest.mark.parametrize(
    ("suffix", "dtype"), [(".pt", torch.float32), (".safetensors", torch.float16)]
)
def test_a_state_dict_with_batch_norm_loads_into_the_narrower_module(suffix, dtype, tmp_path, cli):
    from safetensors.torch import load_file, save_file

    def build(width):
        layers = nn.Linear(4, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 2)
        return network(*layers).to(dtype)

    module, narrow = build(9), build(6)
    module[1].weight[:3], module[1].bias[:3] = 0, 0
    save, load = (torch.save, torch.load) if suffix == ".pt" else (save_file, load_file)
    source, small = tmp_path / f"in{suffix}", tmp_path / f"out{suffix}"
    save(module.state_dict(), source)
    run = cli("reduce", source, "-o", small, "--layers", "0+1,3", "--activation", "relu")
    assert run.code == 0, run
    narrow.load_state_dict(load(small))
    assert load(small)["0.weight"].dtype == dtype
    assert_same(module, narrow, torch.randn(5, 4).to(dtype), 1e-2)


@pytest.mark.parametrize("seed", [*range(12), 34, 58])
def test_a_randomly_wired_network_keeps_its_function_at_other_sizes(seed):
    module, rng = RandomGraph(seed), torch.Generator().manual_seed(seed)
    result = ni.reduce(module, example=torch.randn(1, 3, 6, 6, generator=rng))
    assert (result.parameters < result.original_parameters) == (result.removed > 0)
    assert all(x.stays for x in result.layers if x.removed < x.redundant)
    for shape in ((3, 3, 9, 7), (1, 3, 2, 2)):
        assert_same(module, result.model, 3 * torch.randn(shape, generator=rng), 1e-5)


@pytest.mark.parametrize("pruned", [3, 40])
def test_constants_of_a_16_bit_model_move_into_weights_that_are_rounded_anew(pruned):
    module = network(
        *(nn.Conv2d(3, 100, 1), nn.Tanh(), nn.Conv2d(100, 100, 3, padding=1), nn.Tanh()),
        nn.Conv2d(100, 4, 1),
    ).half()
    module[0].weight[:pruned], module[2].weight[:pruned] = 0, 0
    images = IMAGES[:, :, :6, :6].half()
    result = ni.reduce(module, example=images)
    assert [x.removed for x in result.layers] == [pruned - 1, pruned]
    assert_same(module, result.model, images, 1e-2)


def test_a_head_with_constant_values_moves_into_the_bias():
    module = ZOO["bert"].build()
    attention = module.encoder.layer[0].attention.self
    attention.value.weight[: attention.attention_head_size] = 0
    result = ni.reduce(module, example=ZOO["bert"].example())
    assert result.removed == 1
    assert_same(module, result.model, fresh_input(ZOO["bert"]))


@pytest.mark.parametrize(("added", "length"), [(lambda n: n % 2, 7), (lambda n: max(0, 6 - n), 2)])
def test_a_constant_is_not_folded_where_padding_appears_only_at_other_sizes(added, length):
    class Padding(nn.Module):
        def forward(self, x):
            return nn.functional.pad(x, (0, added(x.shape[-1])))

    module = network(nn.Conv1d(3, 6, 1), nn.Tanh(), Padding(), nn.Conv1d(6, 2, 2, stride=2))
    module[0].weight[:3] = 0
    result = ni.reduce(module, example=torch.randn(1, 3, 16))
    assert result.removed == 2
    assert_same(module, result.model, torch.randn(2, 3, length))


def test_sixteen_bits_hide_no_border_that_appears_only_at_other_sizes():
    class Padding(nn.Module):
        def forward(self, x):
            return nn.functional.pad(x, (0, x.shape[-1] % 2))

    module = network(nn.Conv2d(3, 6, 1), nn.ReLU(), Padding(), nn.Conv2d(6, 2, (1, 2), 2))
    module[0].weight[:2], module[0].bias[:2] = 0, 1
    module[3].weight[:, :2], module[3].bias[:] = 0.1, 4
    result = ni.reduce(module.bfloat16(), example=torch.randn(1, 3, 4, 16).bfloat16())
    assert result.removed == 1
    assert_same(module, result.model, torch.randn(2, 3, 4, 7).bfloat16(), 1e-2)


@pytest.mark.parametrize("side", [8, 256])  # Large images are tested in one draw at first.
def test_a_masked_channel_that_is_off_even_at_the_border_goes(side):
    module = network(
        *(nn.Conv2d(1, 4, 1), nn.ReLU6(), nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.ReLU6()),
        nn.Conv2d(4, 1, 1),
    )
    module[0].weight[:2], module[0].bias[:2] = 0, 1
    module[2].weight[:2], module[2].bias[:2] = -0.3, -0.1
    result = ni.reduce(module, example=torch.randn(1, 1, side, side))
    assert result.removed == 2
    assert_same(module, result.model, torch.randn(2, 1, 5, 9))
