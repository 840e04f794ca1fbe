"""`compare` on whole models, beside Polygraphy."""

import json
from collections import Counter
from functools import partial
from itertools import islice, product

import numpy as np

import netident as ni
from benchmarks.comparison import expect
from benchmarks.harness import Case, require

SEED = 2027
SAME, DIFFERENT = ni.Verdict.EQUIVALENT, ni.Verdict.DIFFERENT
MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = {"input_ids": (1, 8), "attention_mask": (1, 8), "token_type_ids": (1, 8)}
TRIALS = 1000


def support(name):
    require("transformers")
    return require(f"tests.support.whole.{name}")


def folder_of(name):
    files = ["config.json", "model.safetensors"]
    return require("huggingface_hub").snapshot_download(name, allow_patterns=files)


def pretrained(name, kind="AutoModel"):
    loader = getattr(require("transformers"), kind)
    module = loader.from_pretrained(folder_of(name), dtype=require("torch").float32)
    return module.eval().requires_grad_(False)


def published_onnx():
    return require("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def minilm(_):
    return folder_of(MINILM), published_onnx()


def minilm_files(folder, *, changed=False):
    """Two ONNX files, which is what Polygraphy takes."""
    onnx = require("onnx")
    model = onnx.load(published_onnx())
    if changed:
        table = next(x for x in model.graph.initializer if "word_embeddings" in x.name)
        rows = onnx.numpy_helper.to_array(table).copy()
        rows[12345] = rows[23456]
        table.CopyFrom(onnx.numpy_helper.from_array(rows, table.name))
    onnx.save(model, folder / "b.onnx")
    return published_onnx(), folder / "b.onnx"


def disguised_resnet(folder):
    zoo, disguises, torch = support("zoo"), support("disguises"), require("torch")
    convolution, norm = "#.layer.{}.convolution".format, "#.layer.{}.normalization".format
    units = tuple(
        zoo.Units(f"{convolution(k)} {norm(k)}", convolution(k + 1), norm(k)) for k in (0, 1)
    )
    module = pretrained(RESNET, "AutoModelForImageClassification")
    copy = disguises.rearranged(module, zoo.Architecture("", {}, units), SEED)
    example = {"pixel_values": torch.zeros(1, 3, 224, 224)}
    return module, example, disguises.exported(copy, example, folder / "b.onnx")


def resnet(folder):
    return folder_of(RESNET), disguised_resnet(folder)[2]


def resnet_files(folder):
    module, example, copy = disguised_resnet(folder)
    return support("disguises").exported(module, example, folder / "a.onnx"), copy


def shuffled_llama(module):
    zoo = support("zoo")
    heads = zoo.attention(
        ".q_proj", ".k_proj", ".v_proj", ".o_proj", groups=module.config.num_key_value_heads
    )
    return zoo.Architecture("", {}, (zoo.ZOO["llama"].units[0], heads))


def smollm(folder):
    disguises, module = support("disguises"), pretrained(SMOLLM, "AutoModelForCausalLM")
    disguises.rearranged(
        disguises.rotated(module, SEED), shuffled_llama(module), SEED
    ).save_pretrained(folder)
    return folder_of(SMOLLM), folder


def in_16_bits(name, kind, dtype, folder):
    pretrained(name, kind).to(getattr(require("torch"), dtype)).save_pretrained(folder)
    return folder_of(name), folder


def random_llama(folder, *, layers, width=3072):
    """Written a layer at a time, so that building it takes little memory."""
    torch, save = require("torch"), require("safetensors.torch").save_file
    inner, words, rng = width * 8 // 3, 32_000, torch.Generator().manual_seed(SEED)
    config = require("transformers").LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=width // 384,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )

    def matrix(rows, columns=width):
        return (torch.randn(rows, columns, generator=rng) / columns**0.5).bfloat16()

    def gains():
        return (0.2 * torch.randn(width, generator=rng)).exp().bfloat16()

    def shards():
        ends = {
            "model.embed_tokens": matrix(words),
            "model.norm": gains(),
            "lm_head": matrix(words),
        }
        yield ends, ends
        for layer in range(layers):
            attention = {"q": width, "k": width // 3, "v": width // 3, "o": width}
            own = {f"self_attn.{key}_proj": matrix(rows) for key, rows in attention.items()}
            own |= {"input_layernorm": gains(), "post_attention_layernorm": gains()}
            own |= {"mlp.gate_proj": matrix(inner), "mlp.up_proj": matrix(inner)}
            own["mlp.down_proj"], order = matrix(width, inner), torch.randperm(inner, generator=rng)
            moved = {
                key: x[:, order] if "down" in key else x[order]
                for key, x in own.items()
                if "mlp" in key
            }
            yield tuple(
                {f"model.layers.{layer}.{key}": x for key, x in side.items()}
                for side in (own, own | moved)
            )

    paths, places = (folder / "a", folder / "b"), {}
    for path in paths:
        config.save_pretrained(path)
    for number, sides in enumerate(shards()):
        name = f"model-{number}.safetensors"
        places |= {f"{key}.weight": name for key in sides[0]}
        for path, side in zip(paths, sides, strict=True):
            save(
                {f"{key}.weight": x.contiguous() for key, x in side.items()},
                path / name,
                {"format": "pt"},
            )
    for path in paths:
        index = {"metadata": {}, "weight_map": places}
        (path / "model.safetensors.index.json").write_text(json.dumps(index))
    return paths


def comparing(verdict, pair, folder):
    a, b = pair(folder)
    return lambda: {"sensitivity": expect(verdict, ni.compare(a, b)).sensitivity or 0.0}


def by_polygraphy(verdict, pair, folder):
    """Its default tolerances, on 100 random inputs. Tokens are drawn from the whole vocabulary."""
    backend, comparator = require("polygraphy.backend.onnxrt"), require("polygraphy.comparator")
    logger = require("polygraphy.logger").G_LOGGER
    logger.module_severity = logger.CRITICAL
    paths, rng = pair(folder), np.random.default_rng(SEED)
    data = comparator.DataLoader(iterations=100)
    if paths[0] == published_onnx():
        data = [
            {
                name: np.full(shape, name == "attention_mask", np.int64)
                for name, shape in TOKENS.items()
            }
            | {"input_ids": rng.integers(30_522, size=TOKENS["input_ids"])}
            for _ in range(100)
        ]

    def job():
        runners = [backend.OnnxrtRunner(backend.SessionFromOnnx(str(path))) for path in paths]
        passed = bool(
            comparator.Comparator.compare_accuracy(comparator.Comparator.run(runners, data))
        )
        return {"right": passed == (verdict is SAME)}

    return job


def honest_disguises(folder):
    trials = support("trials")
    plan = product(range(SEED, SEED + TRIALS), trials.DISGUISES, trials.ZOO)

    def job():
        found = Counter(
            trials.compare_disguised(name, disguise, seed, folder).verdict
            for seed, disguise, name in islice(plan, TRIALS)
        )
        return {"undecided": found[ni.Verdict.UNDECIDED], "different": found[DIFFERENT]}

    return job


def planted_changes(_):
    trials = support("trials")

    def job():
        results = filter(None, (trials.compare_planted(*x) for x in trials.planted_trials(SEED)))
        found = Counter()
        for comparison, layer in islice(results, TRIALS):
            found[comparison.verdict.value] += 1
            found["wrong layer"] += not trials.names_the_layer(comparison, layer)
        return {key: found[key] for key in ("equivalent", "undecided", "wrong layer")}

    return job


def cases():
    for name, pair, seconds in (
        ("MiniLM and its published ONNX export", minilm, 4),
        ("ResNet-50 and its export, folded, shuffled and rescaled", resnet, 10),
        ("SmolLM2-135M, rotated, with heads and gates shuffled", smollm, 12),
    ):
        yield Case(name, partial(comparing, SAME, pair), {"seconds": seconds}, repeats=2)
    for name, kind, dtype in (
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM", "float16"),
        ("openai-community/gpt2", "AutoModelForCausalLM", "bfloat16"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", "float16"),
        ("google/vit-base-patch16-224", "AutoModelForImageClassification", "bfloat16"),
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", "bfloat16"),
    ):
        job = partial(comparing, SAME, partial(in_16_bits, name, kind, dtype))
        yield Case(f"{name} and its {dtype} copy", job, repeats=1, slow=True)
    for name, verdict, pair in (
        ("two ONNX files of MiniLM", SAME, minilm_files),
        ("the same, with one token's row replaced", DIFFERENT, partial(minilm_files, changed=True)),
        ("two ONNX files of ResNet-50, one disguised", SAME, resnet_files),
    ):
        rivals = {"Polygraphy": partial(by_polygraphy, verdict, pair)}
        yield Case(name, partial(comparing, verdict, pair), rivals=rivals, repeats=1)
    for layers, size, limit in ((3, "0.5", {}), (28, "3", {"seconds": 180})):
        job = partial(comparing, SAME, partial(random_llama, layers=layers))
        yield Case(f"a bfloat16 Llama of {size} billion weights", job, limit, repeats=1, slow=True)
    limits = {"undecided": 10, "different": 0}
    yield Case("1,000 honest disguises", honest_disguises, limits, repeats=1, slow=True)
    limits = {"equivalent": 0, "wrong layer": 10}
    yield Case("1,000 planted changes", planted_changes, limits, repeats=1, slow=True)
