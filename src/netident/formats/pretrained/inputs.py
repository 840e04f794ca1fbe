"""The inputs of a transformers model, worked out from its signature and its configuration."""

import inspect
from contextlib import suppress
from typing import Any

from netident.model import FreeAxis, InputPort

_BATCH = FreeAxis("batch")
_USUAL_IMAGE = 224
"""Convolutional models name no size, and were nearly all trained at this one."""
_USUAL_SOUND = 4000
"""Samples: a quarter of a second, which gives wav2vec 2.0 a dozen frames."""
_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len")


def known_ports(module: Any) -> dict[str, InputPort]:
    """Empty if the model's main input is of a kind that is not known here."""
    config, takes = module.config, inspect.signature(module.forward).parameters
    main = module.main_input_name
    main = main if isinstance(main, str) else main[0]
    has_decoder = "decoder_input_ids" in takes
    ports = []
    if "pixel_values" in takes and (main == "pixel_values" or hasattr(config, "vision_config")):
        # A language model reads images only at special tokens, which an example must place.
        if "input_ids" in takes and module.can_generate():
            return {}
        ports.append(_image(_part(config, "vision_config", "encoder")))
    if main == "input_features" and hasattr(config, "max_source_positions"):
        ports.append(_spectrogram(config))
    if main == "input_values" and hasattr(config, "conv_kernel"):
        ports.append(InputPort(main, (_BATCH, FreeAxis("samples", _USUAL_SOUND)), "float32"))
    elif main == "input_values" and hasattr(config, "num_mel_bins"):
        ports.append(InputPort(main, (_BATCH, config.max_length, config.num_mel_bins), "float32"))
    if "input_ids" in takes and (main == "input_ids" or hasattr(config, "text_config")):
        text = _part(config, "text_config", "encoder")
        ports += _text(module, text, takes)
    if has_decoder and ports:
        text = _part(config, "decoder")
        longest = getattr(text, "max_target_positions", None) or _longest(module, text)
        shape = _BATCH, FreeAxis("decoder_sequence", most=longest)
        size = getattr(text, "decoder_vocab_size", None) or text.vocab_size
        ports.append(InputPort("decoder_input_ids", shape, "int64", (0, size - 1)))
    return {port.name: port for port in ports} if any(x.name == main for x in ports) else {}


def fixed_arguments(module: Any) -> dict[str, Any]:
    """Named outputs, and no cache of keys and values among them."""
    takes = inspect.signature(module.forward).parameters
    is_open = any(x.kind is x.VAR_KEYWORD for x in takes.values())
    wanted = {"use_cache": False, "return_dict": True}
    return {key: x for key, x in wanted.items() if key in takes or (is_open and x)}


def _part(config: Any, *names: str) -> Any:
    return next((part for name in names if (part := getattr(config, name, None))), config)


def _image(config: Any) -> InputPort:
    size = getattr(config, "image_size", None) or _USUAL_IMAGE
    sides = (size, size) if isinstance(size, int) else tuple(size)
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    shape = _BATCH, *frames, getattr(config, "num_channels", 3), *sides
    return InputPort("pixel_values", shape, "float32")


def _spectrogram(config: Any) -> InputPort:
    if hasattr(config, "num_mel_bins"):  # Whisper, whose second convolution halves the frames.
        shape: Any = _BATCH, config.num_mel_bins, 2 * config.max_source_positions
    else:
        shape = (
            _BATCH,
            FreeAxis("frames", 64),
            config.input_feat_per_channel * config.input_channels,
        )
    return InputPort("input_features", shape, "float32")


def _text(module: Any, config: Any, takes: Any) -> list[InputPort]:
    if not getattr(config, "vocab_size", None):
        return []
    shape = _BATCH, FreeAxis("sequence", most=_longest(module, config))
    ports = [InputPort("input_ids", shape, "int64", (0, config.vocab_size - 1))]
    if "attention_mask" in takes:
        ports.append(InputPort("attention_mask", shape, "int64"))
    if "token_type_ids" in takes and (kinds := getattr(config, "type_vocab_size", 0)) > 1:
        ports.append(InputPort("token_type_ids", shape, "int64", (0, kinds - 1)))
    return ports


def _longest(module: Any, config: Any) -> int | None:
    """The longest sequence that the configuration allows, if it sets a limit."""
    most = next(filter(None, (getattr(config, key, None) for key in _POSITIONS)), None)
    rotary = getattr(config, "rope_parameters", None) or {}
    if most is None or most < 0 or rotary.get("rope_type") == "dynamic":
        return None
    with suppress(AttributeError, TypeError):  # RoBERTa counts positions on from its padding token.
        most -= module.base_model.embeddings.position_embeddings.padding_idx + 1
    return most
