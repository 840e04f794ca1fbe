"""What a module holds besides tensors of real numbers, and the lengths at which rules set in."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from netident.formats.aten.memory import is_plain, kind_of, numbers_of
from netident.formats.aten.state import named_parts, own_name

_NO_BEARING = re.compile(
    r"_.*|transformers_version|(torch_)?dtype|architectures|id2label|label2id|use_cache|return_dict"
    r"|output_(attentions|hidden_states)|initializer_\w+|init_std|\w*(dropout|pdrop|layerdrop)\w*"
    r"|gradient_checkpointing|task_specific_params|problem_type|training|inplace|chunk_size_feed_\w+"
)
"""Keys that say how a model was saved or trained, or what it returns."""
_LENGTH = re.compile(r".*(window|chunk_size|block_size|max_distance|max_relative|radius).*")
_LAYER_PATTERN = re.compile(
    r".*(layer_types|window_pattern|window_layers|attention_(layers|types))"
)
_STATIC_ROTARY = (None, "default", "linear", "yarn", "llama3")
"""These rescale every position alike. The others change their rule beyond some length."""


def is_pretrained_kind(module: Any) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def settings_of(module: Any) -> dict[str, Any]:
    """A transformers model's configuration, or else the plain attributes of each part."""
    settings: dict[str, Any] = {}
    configured: list[str] = []
    for name, part in named_parts(module):
        prefix = f"{name}." if name else ""
        if any(prefix.startswith(outer) for outer in configured):
            continue
        if is_pretrained_kind(part):
            configured.append(prefix)
            settings.update(_flattened(part.config.to_dict(), prefix))
        elif not isinstance(part, torch.nn.modules.dropout._DropoutNd):
            plain = {key: item for key, item in vars(part).items() if _is_plain(item)}
            settings.update(_flattened(plain, prefix))
    for name, tensor in module.named_buffers():
        if is_plain(tensor) and kind_of(tensor) != "float" and "num_batches_tracked" not in name:
            digest = hashlib.sha256(numbers_of(tensor).tobytes()).hexdigest()[:16]
            settings[own_name(name)] = f"a table of shape {list(tensor.shape)}, hashed to {digest}"
    return settings


def _is_plain(item: Any) -> bool:
    items = item if isinstance(item, tuple | list) else [item]
    return all(isinstance(x, int | float | str) for x in items)


def _flattened(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, item in settings.items():
        if _NO_BEARING.fullmatch(str(key)):
            continue
        if isinstance(item, Mapping):
            yield from _flattened(item, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", item


def thresholds_of(settings: Mapping[str, Any]) -> dict[str, int]:
    """Each rule is spelled with all the settings that it rests on."""

    def spelled(keys: list[str]) -> str:
        return ", ".join(f"{key}={json.dumps(settings[key], default=str)}" for key in sorted(keys))

    def matching(pattern: re.Pattern[str]) -> list[str]:
        return [key for key in settings if pattern.fullmatch(key.rpartition(".")[2])]

    patterns = matching(_LAYER_PATTERN)
    buckets = [key for key in settings if key.endswith("buckets")]
    rules = {
        spelled([key, *patterns, *buckets]): settings[key]
        for key in matching(_LENGTH)
        if key not in patterns and type(settings[key]) is int and settings[key] > 1
    }
    if any(key.endswith("rope_type") and x not in _STATIC_ROTARY for key, x in settings.items()):
        lengths = [key for key in settings if key.endswith("max_position_embeddings")]
        rule = spelled([*lengths, *(key for key in settings if "rope" in key)])
        rules[rule] = min((settings[key] for key in lengths if settings[key]), default=0)
    return rules
