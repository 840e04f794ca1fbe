"""Lineage: published models with a known history, and independent runs that must not be related."""

import copy
from dataclasses import replace
from functools import partial
from itertools import combinations

import netident as ni
from benchmarks.harness import Case, require
from benchmarks.whole_models import folder_of, pretrained, support

BERT, DISTILBERT = "google-bert/bert-base-uncased", "distilbert/distilbert-base-uncased"
CASED, MINILM = "google-bert/bert-base-cased", "sentence-transformers/all-MiniLM-L6-v2"
DISTILLED = (0, 2, 4, 7, 9, 11)
PAIRS = [
    (DISTILBERT, f"{DISTILBERT}-finetuned-sst-2-english", range(6)),
    (CASED, "dslim/bert-base-NER", range(12)),
    (MINILM, "cross-encoder/ms-marco-MiniLM-L6-v2", range(6)),
    ("sentence-transformers/all-MiniLM-L12-v2", MINILM, range(0, 12, 2)),
    (BERT, DISTILBERT, DISTILLED),
    ("openai-community/gpt2", "distilbert/distilgpt2", DISTILLED),
    (BERT, MINILM, None),
    (BERT, CASED, None),
]
"""A, B, and the block of A that each block of B came from."""
SEEDS = range(100, 103)
"""The thresholds were set on seeds 0 to 2."""


def disguised(name, folder):
    """Neurons and heads shuffled, heads rescaled, 5% of noise, the smallest fifth pruned."""
    module, zoo = pretrained(name), support("zoo")
    architecture = zoo.ZOO[module.config.model_type]
    heads = module.config.num_attention_heads
    units = [replace(x, groups=heads if x.groups else 0) for x in architecture.units]
    module = support("disguises").rearranged(module, replace(architecture, units=units))
    for tensor in (x for x in support("runs").with_noise(module, 0.05).parameters() if x.ndim > 1):
        tensor *= tensor.abs() > tensor.ravel()[::97].abs().quantile(0.2)
    module.save_pretrained(folder)
    return folder


def published(a, b, blocks, disguise, folder, *, rearrange=True):
    a, b = folder_of(a), disguised(b, folder) if disguise else folder_of(b)
    require("transformers").PreTrainedModel  # noqa: B018 (importing it is not timed)

    def job():
        lineage = ni.align(a, b, rearrange=rearrange).lineage
        if (lineage.relation == "related") != (blocks is not None):
            raise RuntimeError(str(lineage))
        found = [(x.source, lineage.layers_of_a[k]) for x, k in zip(lineage.layers, blocks or ())]  # noqa: B905 (heads follow the blocks)
        return {
            "evidence": lineage.evidence,
            "layers traced": sum(source == truth for source, truth in found),
            "closest right": sum(
                x.closest == truth for x, (_, truth) in zip(lineage.layers, found, strict=False)
            ),
            "wrong sources": sum(source not in (truth, None) for source, truth in found),
        }

    return job


def judged(groups, copies):
    """Figures for groups of independent runs, and for pairs that are related."""
    lineage_of = require("tests.support.runs").lineage_of
    strengths = [
        lineage_of(*pair, x).evidence for runs, x in groups for pair in combinations(runs, 2)
    ]
    found = [lineage_of(*each).relation == "related" for each in copies]
    return {
        "pairs": len(strengths),
        "called related": sum(x >= 1 for x in strengths),
        "strongest evidence": max(strengths),
        "fine-tuned copies": len(found),
        "found": sum(found),
    }


def dense_runs(_):
    runs = require("tests.support.runs")
    groups, copies = [], []
    for recipe in (*runs.RECIPES, *runs.CONVERGENT):
        groups.append(([recipe.train(seed) for seed in SEEDS], None))
        if not recipe.decay:
            start, tuning = groups[-1][0][0], replace(recipe, steps=300)
            copies.append((start, tuning.train(0, start=start, rows=slice(0, None, 2), rate=3e-3)))
    return partial(judged, groups, copies)


def whole_runs(_):
    runs = support("runs")
    require("torch").set_flush_denormal(True)  # Decayed weights would slow training tenfold.
    groups, copies = [], []
    for kind in (runs.cnn, runs.resnet, runs.Transformer):
        for decay in (0.0, 1e-3, 1e-2):
            example = runs.example_for(kind)
            groups.append(([runs.train(kind, seed, decay, 600) for seed in SEEDS], example))
            start = groups[-1][0][0]
            if not decay:
                tuned = runs.train(kind, 0, steps=100, start=copy.deepcopy(start), rate=3e-3)
                copies.append((start, tuned, example))
    return partial(judged, groups, copies)


def cases():
    for a, b, blocks in PAIRS:
        for disguise in (False, True):
            name = f"{a.split('/')[1]} and {b.split('/')[1]}{', disguised' * disguise}"
            limits = {"seconds": 20, "wrong sources": 0}
            job = partial(published, a, b, blocks, disguise)
            alone = {"the lineage alone": partial(job, rearrange=False)} if a == CASED else {}
            yield Case(name, job, limits, alone, repeats=1, slow=disguise or a != MINILM)
    for name, job in (("dense networks", dense_runs), ("CNNs and transformers", whole_runs)):
        yield Case(f"independent {name}", job, {"called related": 0}, repeats=1, slow=True)
