import copy

import pytest

import netident as ni

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from tests.support.runs import lineage_of  # noqa: E402
from tests.support.whole import runs  # noqa: E402
from tests.support.whole.disguises import exported, in_16_bits, rearranged, rotated  # noqa: E402
from tests.support.whole.zoo import ZOO  # noqa: E402


@pytest.mark.parametrize("name", ["resnet", "convnext", "vit", "gpt2", "mixtral", "t5", "whisper"])
def test_a_noisy_shuffled_copy_is_related_and_another_seed_is_not(name):
    architecture = ZOO[name]
    a, example = architecture.build(), architecture.example()
    lineage = lineage_of(a, runs.with_noise(rearranged(a, architecture), 0.03), example)
    assert lineage.relation == "related"
    assert all(layer.source in (layer.name, None) for layer in lineage.layers)
    assert lineage_of(a, architecture.build(1), example).evidence == 0


def test_a_rotated_stream_in_bfloat16_hides_nothing():
    a = ZOO["llama"].build()
    b = in_16_bits(rearranged(rotated(a), ZOO["llama"]), torch.bfloat16)
    assert [layer.share for layer in lineage_of(a, b).layers] == [1, 1, 1]


@pytest.mark.parametrize("name", ["resnet", "bert"])
def test_an_onnx_export_is_traced_to_its_module(name, tmp_path):
    a, example = ZOO[name].build(), ZOO[name].example()
    exported(rearranged(a, ZOO[name]), example, tmp_path / "b.onnx")
    lineage = lineage_of(a, tmp_path / "b.onnx", example)
    assert [layer.source for layer in lineage.layers] == list(lineage.layers_of_a)
    assert lineage.most_changed == ()


def test_dropped_and_repeated_blocks_are_traced():
    a = ZOO["llama"].build(num_hidden_layers=5)
    a.model.embed_tokens.weight *= 20  # As in a trained model, one block adds little to the stream.
    b = ZOO["llama"].build(num_hidden_layers=4)
    b.load_state_dict(a.state_dict(), strict=False)
    for block, source in zip(b.model.layers, (0, 2, 2, 4), strict=True):
        block.load_state_dict(a.model.layers[source].state_dict())
    sources = [layer.source for layer in lineage_of(a, b).layers[:4]]
    assert sources == [f"model.layers.{k}.mlp.gate_proj" for k in (0, 2, 2, 4)]


def test_a_change_in_attention_shows_at_its_own_block():
    a = ZOO["bert"].build(num_hidden_layers=4)
    b = copy.deepcopy(a)
    runs.with_noise(b.encoder.layer[2].attention, 0.3)
    assert lineage_of(a, b).most_changed[0] == "encoder.layer.2.intermediate.dense"


@pytest.mark.parametrize("kind", [runs.cnn, runs.Transformer])
def test_trained_models_are_related_by_their_start_and_not_by_their_data(kind):
    a, b, example = (
        runs.train(kind, 1, steps=120),
        runs.train(kind, 2, steps=120),
        runs.example_for(kind),
    )
    assert lineage_of(a, b, example).relation == "no evidence"
    tuned = runs.train(kind, 3, steps=40, start=copy.deepcopy(a), rows=slice(300), rate=2e-3)
    assert lineage_of(a, tuned, example).relation == "related"


def test_shared_first_filters_alone_are_no_evidence():
    torch.manual_seed(0)
    a, b = runs.cnn((48, 32)), runs.cnn((48, 32))
    b[0] = a[0]
    lineage = lineage_of(a, b, runs.example_for(runs.cnn))
    assert lineage.relation == "no evidence"
    assert "first filters" in lineage.reason


def residual(width=32):
    block = runs.Residual(width).eval().requires_grad_(False)
    block[-1].weight *= 0.3  # As after a start at zero, the branch adds little.
    return block


@pytest.mark.parametrize("after", [residual, lambda: torch.nn.Conv2d(32, 32, 1, groups=32)])
def test_shared_first_filters_that_later_layers_pass_on_are_no_evidence(after):
    torch.manual_seed(0)
    stem, relu = torch.nn.Conv2d(3, 32, 5), torch.nn.ReLU()
    a, b = (
        torch.nn.Sequential(stem, relu, after(), relu, after(), relu, torch.nn.Conv2d(32, 3, 1))
        for _ in "ab"
    )
    assert lineage_of(a, b, torch.randn(2, 3, 12, 12)).evidence == 0


class Joined(torch.nn.Conv2d):
    def forward(self, x):
        return torch.cat([x, super().forward(x.relu())], 1)


def blurred(noise=0.0):
    blur = torch.nn.Conv2d(32, 32, 3, 2, groups=32)
    blur.weight.data = 1 + noise * torch.randn_like(blur.weight)
    return torch.nn.Sequential(torch.nn.ReLU(), blur)


@pytest.mark.parametrize(
    ("after", "width"), [(blurred, 32), (lambda: blurred(0.3), 32), (lambda: Joined(32, 4, 1), 36)]
)
@pytest.mark.parametrize("depth", [0, 1])
def test_shared_first_filters_that_are_blurred_or_joined_are_no_evidence(after, width, depth):
    def model():
        later = [torch.nn.Conv2d(width, width, 1), relu][: 2 * depth]
        return torch.nn.Sequential(stem, after(), relu, *later, torch.nn.Conv2d(width, 3, 1))

    torch.manual_seed(0)
    stem, relu = torch.nn.Conv2d(3, 32, 5), torch.nn.ReLU()
    a, b, example = model(), model(), torch.randn(2, 3, 12, 12)
    assert lineage_of(a, b, example).relation == "no evidence"
    assert not depth or lineage_of(a, copy.deepcopy(a), example).relation == "related"


def test_a_residual_sum_comes_from_the_block_whose_branch_it_has():
    torch.manual_seed(0)
    stem, _, relu, *head = runs.resnet(32, 0)
    one, two, new = residual(), residual(), residual()

    def sources(*blocks):
        a, b = (torch.nn.Sequential(stem, relu, *x, *head) for x in ((one, two), blocks))
        return [x.source for x in lineage_of(a, b, runs.example_for(runs.resnet)).layers[1:-1]]

    assert sources(one, new, two) == ["2.0", "2", None, None, "3.0", "3"]
    assert sources(two, one) == ["3.0", "3", "2.0", None]


def test_weights_that_are_used_again_count_once():
    class Looped(torch.nn.Linear):
        def forward(self, x):
            for _ in range(8):
                x = torch.tanh(super().forward(x))
            return x

    module = Looped(10, 10)
    lineage = lineage_of(module, module, torch.randn(3, 10))
    assert (lineage.relation, len(lineage.layers)) == ("no evidence", 1)


def test_a_published_model_is_traced_to_the_one_that_it_was_cut_from():
    hub, files = pytest.importorskip("huggingface_hub"), ["config.json", "model.safetensors"]
    names = [f"sentence-transformers/all-MiniLM-L{n}-v2" for n in (12, 6)]
    try:
        folders = [hub.snapshot_download(name, allow_patterns=files) for name in names]
    except OSError as error:
        pytest.skip(f"cannot download the models: {error}")
    sources = [layer.source for layer in lineage_of(*folders).layers[:6]]
    assert sources == [f"encoder.layer.{k}.intermediate.dense" for k in range(0, 12, 2)]


def test_the_picture_of_two_modules_has_their_lineage_and_their_groups():
    a = ZOO["bert"].build()
    figure = ni.plot(ni.align(a, rearranged(a, ZOO["bert"])))
    titles = [part.get_suptitle() for part in figure.subfigs]
    assert titles[0].startswith("RELATED")
    assert titles[1].startswith("B rearranged")


def test_another_vocabulary_is_rearranged_only_if_it_extends_the_first():
    a, b = ZOO["bert"].build(), ZOO["bert"].build(1, vocab_size=64)
    assert "60 tokens and B has 64" in ni.align(a, b).obstacle
    extended = rearranged(a, ZOO["bert"])
    extended.resize_token_embeddings(64, mean_resizing=False)
    assert ni.align(a, extended).model is not None
