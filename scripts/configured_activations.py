"""Check the activations read from `config.json` against the architectures in transformers.

Each architecture is built without weights, once as it comes and once with other activations in
its configuration. Prints the model types for which netident names a wrong activation, or one that
could not be checked. They belong in `OWN_ACTIVATIONS`. Takes about five minutes.

    python scripts/configured_activations.py [MODEL_TYPE ...]
"""

import importlib
import inspect
import itertools
import json
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"  # Some default configurations would fetch a backbone.

import torch
import transformers
from transformers.activations import ACT2FN

from netident.formats.checkpoint.blocks import blocks_of
from netident.formats.checkpoint.config import OWN_ACTIVATIONS
from netident.formats.checkpoint.layers import common_module

POINTS = torch.linspace(-8, 8, 64, dtype=torch.float64)
KNOWN = {
    "gelu_tanh": "gelu_new",
    "clipped_relu(6)": "relu6",
    **{x: x for x in ("relu", "gelu", "silu", "tanh", "sigmoid", "leaky_relu", "quick_gelu")},
}
CURVES = {ours: ACT2FN[theirs](POINTS.clone()) for ours, theirs in KNOWN.items()}
UNUSUAL = ["tanh", "sigmoid", "relu6", "leaky_relu", "silu", "relu"]
PLAIN_HEADS = re.compile("For(Sequence|Token)Classification|ForQuestionAnswering|ForMultipleChoice")


class NotBuiltError(Exception):
    pass


class ReachedError(Exception):
    """Carries the second layer's input out of the forward pass."""


def name_of(values: Any) -> str:
    """The activation that maps `POINTS`, repeated as often as needed, to these values."""
    flat = values.flatten().double()
    for name, curve in CURVES.items():
        if torch.allclose(flat, curve[torch.arange(len(flat)) % len(POINTS)], atol=1e-5):
            return name
    return "other"


def observe(model: Any, first: str, second: str, width: int) -> str:
    """What lies between two layers: from a run of their parent, or else from its attributes."""
    parent = model.get_submodule(common_module(first, second).rstrip("."))
    one, two = model.get_submodule(first), model.get_submodule(second)

    def inject(_: Any, __: Any, output: Any) -> Any:
        return POINTS[torch.arange(output.numel()) % len(POINTS)].reshape(output.shape).float()

    def capture(_: Any, arguments: Any) -> None:
        raise ReachedError(arguments[0])

    with ExitStack() as hooks:
        hooks.enter_context(one.register_forward_hook(inject))
        hooks.enter_context(two.register_forward_pre_hook(capture))
        x = torch.empty(1, 4, width, device="meta")
        for arguments in ([x], [x, None], [x, x]):
            try:
                parent(*arguments)
            except ReachedError as reached:
                if not reached.args[0].is_meta:
                    return name_of(reached.args[0])
            except Exception:  # It needs masks, positions or images.
                continue
    holder = model.get_submodule(first.rpartition(".")[0])
    members = {**vars(holder), **dict(holder.named_children())}
    if isinstance(holder, torch.nn.Sequential | torch.nn.ModuleList):
        members = {f"act{key}": x for key, x in holder.named_children()}
    found = set()
    for key, member in members.items():
        if re.search("act|[gr]elu|silu", key) and callable(member):
            with suppress(Exception):
                if not isinstance(member, torch.nn.Dropout):
                    found.add(name_of(member(POINTS.clone())))
    return found.pop() if len(found) == 1 else "unobserved"


def vary(config: Any, names: Iterator[str]) -> None:
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            vary(value, names)
        elif isinstance(value, str) and value in ACT2FN:
            setattr(config, key, next(name for name in names if name != value))


def build(architecture: Any, is_varied: bool) -> Any:
    backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    completions = {"backbone_config": backbone}, {"prediction_length": 8}, {"vocab_size": 33}
    for settings in ({}, *completions):
        with suppress(Exception):  # Its defaults are incomplete, or it takes no such activation.
            config = architecture.config_class(**settings)
            if is_varied:
                vary(config, itertools.cycle(UNUSUAL))
            with torch.device("meta"):
                return architecture(config).eval()
    return None


def examples(model_type: str) -> Iterator[tuple[dict[str, Any], dict[str, Any], dict[str, str]]]:
    """Saved configurations, the shapes of their tensors, and the activation of each block."""
    kind = transformers.CONFIG_MAPPING[model_type]
    module = importlib.import_module(kind.__module__.replace(".configuration_", ".modeling_"))
    is_built = False
    classes = [
        member
        for name, member in inspect.getmembers(module, inspect.isclass)
        if getattr(member, "config_class", None) is kind
        and not (name.endswith("PreTrainedModel") or PLAIN_HEADS.search(name))
        and name in module.__all__
    ]
    for architecture, is_varied in itertools.product(classes, (False, True)):
        if (model := build(architecture, is_varied)) is None:
            continue
        config, is_built = model.config, True
        shapes = {name: tuple(x.shape) for name, x in model.state_dict().items()}
        truth, seen = {}, set()
        for block in blocks_of(shapes, {}):
            sizes, pattern = block.layout.split("-"), re.sub(r"\d+", "", block.name)
            if len(block.layers) == 2 and sizes[0] == sizes[-1] and pattern not in seen:
                seen.add(pattern)
                names = (layer.name for layer in block.layers)
                try:
                    truth[block.name] = observe(model, *names, int(sizes[0]))
                except AttributeError:  # The matrices are bare parameters.
                    truth[block.name] = "unobserved"
        yield json.loads(config.to_json_string()), shapes, truth
    if classes and not is_built:
        raise NotBuiltError


def mistakes(config: dict[str, Any], shapes: dict[str, Any], truth: dict[str, str]) -> list[str]:
    return [
        f"{block.name}: read as {block.activation}, is {truth[block.name]}"
        for block in blocks_of(shapes, config)
        if block.name in truth
        and block.refusal is None
        and block.activation not in (None, truth[block.name])
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    for model_type in sys.argv[1:] or sorted(transformers.CONFIG_MAPPING):
        try:
            wrong = [line for example in examples(model_type) for line in mistakes(*example)]
        except NotBuiltError:
            wrong = [] if model_type in OWN_ACTIVATIONS else ["could not be built"]
        except ImportError:  # An alias of another type, or one that needs more packages.
            continue
        if wrong:
            print(f"{model_type}: {wrong[0]}", flush=True)
