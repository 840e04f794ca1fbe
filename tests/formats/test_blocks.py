"""A block is read in full, with the activation that is its own, or it is refused."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from netident.errors import InputError
from netident.formats import list_blocks, load

RNG = np.random.default_rng(0)
UP, DOWN, X = (RNG.normal(size=shape) for shape in [(6, 3), (3, 6), (5, 3)])


def block(prefix):
    return {f"{prefix}.fc1.weight": UP, f"{prefix}.fc2.weight": DOWN}


def write(folder, tensors, **config):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", **config}))
    return folder


@pytest.mark.parametrize("layers", ["mlp", "mlp.fc1,mlp.fc2"])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("fc1.lora_A.default.weight", (2, 3)),
        ("fc2.weight_scale", ()),
        ("fc2.bias_orig", (3,)),
        ("fc1.weight_mask", (6, 3)),
        ("act.weight", (1,)),
        ("act.weight", (6,)),
        ("grn.gamma", (1, 1, 1, 6)),
        ("dwconv.weight", (6, 1, 3, 3)),
        ("adapter.down.weight", (2, 6)),
        ("mid.weight_v", (6, 6)),
    ],
)
def test_a_tensor_inside_the_chain_is_refused(name, shape, layers, tmp_path):
    write(tmp_path, block("mlp") | {f"mlp.{name}": np.ones(shape)}, hidden_act="relu")
    with pytest.raises(InputError, match=name):
        load(tmp_path, layers=layers)


def test_a_norm_around_the_layers_is_left_out_only_on_request(tmp_path):
    write(tmp_path, block("mlp") | {"mlp.norm.weight": np.ones(3)}, hidden_act="relu")
    with pytest.raises(InputError, match=r"mlp\.norm"):
        load(tmp_path, layers="mlp")
    assert load(tmp_path, layers="mlp.fc1,mlp.fc2").scope[0].left_out == ("mlp.norm.weight",)


@pytest.mark.parametrize(
    ("tensors", "layers", "message"),
    [
        ({"0.weight": UP, "1.weight": np.ones(1), "2.weight": DOWN}, "0,2", "1.weight may act"),
        ({"fc.base_layer.weight": UP, "fc.lora_A.weight": UP}, "fc.base_layer", "Merge the"),
        ({"w1.weight": UP, "w3.weight": UP, "w2.weight": DOWN}, "w1,w2", "gated"),
    ],
)
def test_naming_the_layers_hides_nothing(tensors, layers, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, tensors), layers=layers, activation="relu")


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_pruned_checkpoint_is_read_with_its_masks(suffix, tmp_path):
    torch = pytest.importorskip("torch")
    from torch.nn.utils import prune

    module = torch.nn.Sequential(torch.nn.Linear(3, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))
    for index, name in [(0, "weight"), (0, "bias"), (2, "bias")]:
        prune.l1_unstructured(module[index], name, 0.5)
    path = tmp_path / f"model{suffix}"
    if suffix == ".pt":
        torch.save(module.state_dict(), path)
    else:
        save_file({name: x.numpy() for name, x in module.state_dict().items()}, path)
    network = load(path, activation="tanh")
    assert (network.precision.name, network.scope[0].left_out) == ("float32", ())
    np.testing.assert_allclose(network(X), module.double()(torch.tensor(X)).detach(), atol=1e-14)


@pytest.mark.parametrize("kind", ["weight_norm", "spectral_norm", "orthogonal", "old spectral"])
@pytest.mark.parametrize("layers", [None, "0,4"])
def test_a_reparametrised_layer_is_never_skipped(kind, layers, tmp_path):
    torch = pytest.importorskip("torch")
    nn = torch.nn
    wrap = getattr(nn.utils.parametrizations, kind, nn.utils.spectral_norm)
    steps = nn.Linear(3, 6), nn.Tanh(), wrap(nn.Linear(6, 6)), nn.Tanh(), nn.Linear(6, 2)
    torch.save(nn.Sequential(*steps).state_dict(), tmp_path / "model.pt")
    with pytest.raises(InputError, match="Remove the weight norm"):
        load(tmp_path / "model.pt", activation="tanh", layers=layers)


TOWERS = block("encoder.0.mlp") | block("image_encoder.vision_model.0.mlp")


@pytest.mark.parametrize(
    ("config", "activations"),
    [
        ({"hidden_act": "gelu"}, ["gelu", "gelu"]),
        ({"hidden_act": "gelu", "vision_config": {"hidden_act": "relu"}}, ["gelu", "relu"]),
        ({"hidden_act": "gelu", "vision_config": {}}, ["gelu", None]),
        ({"hidden_act": "gelu", "backbone_config": {"hidden_act": "relu"}}, [None, None]),
        ({"hidden_act": "gelu", "activation_function": "relu"}, [None, None]),
        ({"hidden_act": "gelu", "quantization_config": {"bits": 8}}, ["gelu", "gelu"]),
        ({"model_type": "rt_detr", "activation_function": "silu"}, [None, None]),
        ({"hidden_act": "mish"}, [None, None]),
    ],
)
def test_each_block_takes_the_activation_of_its_own_part(config, activations, tmp_path):
    assert [x.activation for x in list_blocks(write(tmp_path, TOWERS, **config))] == activations


def test_the_vision_blocks_of_git_use_quick_gelu(tmp_path):
    vision = {"model_type": "git_vision_model"}
    write(tmp_path, TOWERS, model_type="git", hidden_act="gelu", vision_config=vision)
    hidden = X @ UP.T
    expected = hidden / (1 + np.exp(-1.702 * hidden)) @ DOWN.T
    np.testing.assert_allclose(load(tmp_path, layers="image_encoder")(X), expected, atol=1e-13)


@pytest.mark.parametrize("kind", ["git", "clip", "bert"])
def test_blocks_match_those_of_transformers(kind, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "intermediate_size": 6, "num_attention_heads": 1}
    text, vision = (
        {**sizes, "num_hidden_layers": 1, "hidden_act": x} for x in ("relu", "quick_gelu")
    )
    settings = {
        "git": {**text, "vision_config": vision},
        "clip": {"text_config": text, "vision_config": vision},
        "bert": text,
    }
    config = transformers.AutoConfig.for_model(kind, **settings[kind])
    model = transformers.AutoModel.from_config(config).double()
    config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    blocks, x = list_blocks(tmp_path), torch.tensor(RNG.normal(size=(5, 4)) * 50)
    assert len(blocks) == (1 if kind == "bert" else 2)
    for found in blocks:
        part = model.get_submodule(found.name)
        expected = part.output.dense(part.intermediate(x)) if hasattr(part, "output") else part(x)
        np.testing.assert_allclose(load(tmp_path, layers=found.name)(x), expected.detach(), 1e-9)
