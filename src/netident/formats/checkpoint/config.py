"""The activation that a Hugging Face `config.json` gives a block, where that can be told."""

import re
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any, TypeAlias

from netident.errors import InputError
from netident.formats.checkpoint.tensors import read_json

Config: TypeAlias = Mapping[str, Any]

QUICK_GELU = "quick_gelu"
OWN_ACTIVATIONS = {
    # Some block has another activation than the rules below would give it.
    *("axk2", "clvp", "conditional_detr", "d_fine", "dab-detr", "grounding-dino", "llama4"),
    *("llama4_vision_model", "lw_detr", "mm-grounding-dino", "pp_doclayout_v2"),
    *("pp_doclayout_v3", "pp_doclayout_v4", "rf_detr", "rt_detr", "rt_detr_v2", "sam3"),
    *("sam3_lite_text", "sam3_video", "seamless_m4t", "seamless_m4t_v2", "voxtral_realtime"),
    # These could not be built, and so not be checked.
    *("aya_vision", "chameleon", "cohere_compass", "cohere_compass_text", "dbrx"),
    *("deepseek_ocr2", "deepseek_ocr2_text", "diffusion_gemma", "diffusion_gemma_text", "dinat"),
    *("dots1", "edgetam", "emu3", "fast_vlm", "gemma3n", "gemma4_assistant", "granite4_vision"),
    *("hunyuan_v1_dense", "hunyuan_v1_moe", "hunyuan_vl", "hunyuan_vl_text", "layoutlmv2"),
    *("lfm2_moe", "ministral", "moonshine_streaming", "nemotron", "pe_audio_video"),
    *("pe_audio_video_encoder", "pe_video", "pe_video_encoder", "perception_lm"),
    *("pp_ocrv5_server_det", "pp_ocrv6_medium_det", "qwen3_omni_moe_talker_text", "qwen4_exp"),
    *("qwen4_exp_text", "t5gemma2_encoder", "timm_backbone", "timm_wrapper", "vitmatte"),
}
"""The model types of transformers 5.27 that scripts/configured_activations.py reports."""

_KEYS = (
    *("dense_act_fn", "feed_forward_proj", "hidden_activation", "hidden_act"),
    *("activation_function", "activation"),
)
_NAMES = {
    **{x: x for x in ("relu", "gelu", "silu", "tanh", "sigmoid", "leaky_relu", QUICK_GELU)},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"), "gelu_tanh"),
    "gelu_python": "gelu",
    "swish": "silu",
    "relu6": "clipped_relu(6)",
}
_DEFAULTS = {"t5": "relu", "git_vision_model": QUICK_GELU}
"""For configurations that are commonly saved without the key."""
_SYNONYMS = {"visual": "vision", "image": "vision", "language": "text"}
_NOT_PARTS = {"quantization_config", "generation_config"}
_OUTSIDE_THE_STACK = re.compile(
    r"head|pool|classifier|projector|projection|merger|connector|adapter|embed|predict"
)
"""Such modules choose an activation for themselves."""


class NoArchitectureError(InputError):
    """transformers alone cannot build a folder's model, so only its weights are known."""


def read_config(checkpoint: Path) -> Config:
    """The `config.json` beside a checkpoint. Empty if there is none from Hugging Face."""
    path = checkpoint.with_name("config.json")
    if not path.is_file():
        return {}
    try:
        config = read_json(path)
    except (ValueError, RecursionError):  # It may belong to something else entirely.
        return {}
    return config if isinstance(config, dict) and "model_type" in config else {}


def words_of(name: str) -> list[str]:
    return [_SYNONYMS.get(word, word) for word in re.findall("[a-z]+", name.lower())]


def configured_activation(config: Config, block: str, vocabulary: Set[str]) -> str | None:
    """None where the configuration leaves it open.

    Args:
        vocabulary: The words in the names of all the checkpoint's tensors.
    """
    if _OUTSIDE_THE_STACK.search(block.lower()) or str(config.get("model_type")) in OWN_ACTIVATIONS:
        return None
    parts = {
        tuple(words_of(key.removesuffix("_config"))): part
        for key, part in config.items()
        if isinstance(part, dict) and _is_part(key, part)
    }
    words = words_of(block)
    if named := [key for key in parts if key and set(key) <= set(words)]:
        outermost = min(named, key=lambda key: (words.index(key[0]), -len(key)))
        return configured_activation(parts[outermost], block, vocabulary)
    # The block may yet lie in a part that no tensor is named after.
    own = _own_activation(config)
    unplaced = [part for key, part in parts.items() if not set(key) <= vocabulary]
    return own if all(_own_activation(part) == own for part in unplaced) else None


def _is_part(key: str, value: Config) -> bool:
    """Whether a setting is the configuration of a part of the model, such as a vision tower."""
    is_named = key.endswith("_config") and key not in _NOT_PARTS
    return is_named or any(name in value for name in ("model_type", *_KEYS))


def _own_activation(config: Config) -> str | None:
    names = {_NAMES.get(str(config[key])) for key in _KEYS if config.get(key)}
    if not names:
        return _DEFAULTS.get(str(config.get("model_type")))
    return names.pop() if len(names) == 1 else None
