"""Seeded pairs of whole models whose verdict is known, for the tests and the benchmarks."""

from itertools import count

import torch

import netident as ni
from tests.support.whole.disguises import exported, in_16_bits, rearranged
from tests.support.whole.planting import PLANTS, plant
from tests.support.whole.zoo import ZOO


def _exported(module, example, folder):
    """By the quick exporter, unless the model has causal masks or fused layers that it lacks."""
    name = type(module).__name__
    if name.startswith("Mixtral"):  # Neither exporter takes its grouped products.
        module.set_experts_implementation("batched_mm")
    dynamo = "LM" in name or name in ("Encoder", "WhisperModel")
    return exported(module, example, folder / "b.onnx", dynamo=dynamo)


DISGUISES = {
    "rearranged": lambda module, example, folder: module,
    "float16": lambda module, example, folder: in_16_bits(module, torch.float16),
    "bfloat16": lambda module, example, folder: in_16_bits(module, torch.bfloat16),
    "exported": _exported,
}


def compare_disguised(name, disguise, seed, folder):
    architecture = ZOO[name]
    module, example = architecture.build(seed), architecture.example()
    copy = DISGUISES[disguise](rearranged(module, architecture, seed), example, folder)
    return ni.compare(module, copy, example=example, rng=seed)


def compare_planted(name, kind, seed):
    """The comparison and the changed layer, or None. Odd seeds hide the change in a disguise."""
    architecture = ZOO[name]
    if (planted := plant(kind, architecture.build(seed), architecture, seed)) is None:
        return None
    changed = planted.changed
    if seed % 2 and kind.__name__ != "trigger":
        changed = rearranged(changed, architecture, seed)
    found = ni.compare(planted.original, changed, example=architecture.example(), rng=seed)
    return found, planted.layer


def planted_trials(first_seed):
    """Without end: every kind of change in every architecture, seed after seed."""
    for seed in count(first_seed):
        yield from ((name, kind, seed) for name in ZOO for kind in PLANTS)


def names_the_layer(comparison, layer):
    """Whether the report gives the changed module itself. For a setting, any layer will do."""
    found = comparison.first_difference
    if found is None or layer is None:
        return found is not None
    return any(f"{name}.".startswith(f"{layer}.") for name in (found.a, found.b))
