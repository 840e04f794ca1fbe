"""Building a folder's model with transformers: its own code only, every tensor, and no network."""

import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from netident.display import listed
from netident.errors import InputError, import_extra
from netident.formats.checkpoint.config import Config, NoArchitectureError, read_config
from netident.formats.checkpoint.folder import refuse_adapter
from netident.formats.checkpoint.tensors import open_tensors
from netident.formats.failures import reading
from netident.model import InputPort, Model
from netident.scope import Scope

_OF_PRETRAINING = re.compile(r"(\w+\.)?pooler\.dense\.\w+|cls\.seq_relationship\.\w+")
"""BERT and its kin are published with these, whichever head their configuration names."""
_NOT_WEIGHTS = ("inv_freq", "masked_bias", ".attn.bias", ".attention.bias")
"""Buffers of older versions, which transformers now computes, and whose types say nothing."""


def open_pretrained(folder: Path, *, example: Any, like: Sequence[InputPort]) -> Model:
    """A folder as a whole model. The options are those of `open_module`."""
    module, scope = load_pretrained(folder, read_config(folder / "config.json"))
    from netident.formats.aten.ports import open_module

    model = open_module(module, example=example, like=like, name=str(folder), scope=scope)
    model.surroundings = confined
    return model


def load_pretrained(folder: Path, config: Config) -> tuple[Any, tuple[Scope, ...]]:
    """The module, with its weights mapped from their files, and what of the folder it lacks."""
    with open_tensors(folder) as tensors:
        names, weights, files = set(tensors), tensors.path, tensors.files
    with reading(folder):
        refuse_adapter(folder)
    if config.get("quantization_config"):
        raise NoArchitectureError(f"{folder} is quantised, which needs kernels of its own.")
    if config.get("transformers_weights", weights.name) != weights.name:
        raise InputError(f"{folder}: config.json names other weights than {weights.name}.")
    import_extra("torch", "transformers")
    transformers = import_extra("transformers", "transformers")
    with confined():
        kind = _architecture(transformers, folder, config)
        try:
            module, found = kind.from_pretrained(
                folder,
                dtype=_stored_type(files),
                attn_implementation="eager",
                experts_implementation="eager",
                use_kernels=False,
                local_files_only=True,
                ignore_mismatched_sizes=True,  # So that they are listed, and refused below.
                output_loading_info=True,
            )
        except Exception as error:
            raise InputError(
                f"{folder}: transformers cannot load it as {kind.__name__} "
                f"({type(error).__name__}: {str(error)[:300]})."
            ) from error
    spare = sorted(filter(_OF_PRETRAINING.fullmatch, found["unexpected_keys"]))
    _check_tensors(folder, module, found, names, spare)
    left_out = (*spare, *["its own code (auto_map)"] * bool(config.get("auto_map")))
    part = f"transformers' {kind.__name__}"
    return module, (Scope(str(folder), part, left_out),) if left_out else ()


@contextmanager
def confined() -> Iterator[None]:
    """Some configurations look up a backbone or a kernel on the hub, whatever they are told."""
    import torch
    import transformers.modeling_utils  # Now, so that it keeps none of the patches.

    logging = transformers.logging
    with ExitStack() as undo:
        if "kernels" in sys.modules:  # Asking whether flash attention is there would load it.
            undo.enter_context(patch("kernels.get_kernel", side_effect=FileNotFoundError))
        undo.enter_context(patch("huggingface_hub.constants.HF_HUB_OFFLINE", True))
        undo.enter_context(patch.dict(os.environ, USE_HUB_KERNELS="NO"))
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.CRITICAL)
        if logging.is_progress_bar_enabled():
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def _architecture(transformers: Any, folder: Path, config: Config) -> Any:
    model_type, declared = str(config["model_type"]), config.get("architectures") or [None]
    kind = None
    if model_type in transformers.CONFIG_MAPPING:
        if declared[0] is None:
            kind = transformers.MODEL_MAPPING.get(transformers.CONFIG_MAPPING[model_type], None)
        else:
            # T5 was published under a name that has since changed.
            name = str(declared[0]).replace("T5WithLMHeadModel", "T5ForConditionalGeneration")
            kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise NoArchitectureError(
            f"{folder}: transformers {transformers.__version__} lacks the architecture "
            f"{listed([str(declared[0] or model_type)])}, and a folder's own code is never run."
        )
    return kind


def _stored_type(files: Sequence[Path]) -> Any:
    """The type that holds every weight. The one in config.json could round them."""
    import torch
    from transformers.modeling_utils import load_state_dict

    types = {
        tensor.dtype
        for file in files
        for name, tensor in load_state_dict(str(file), map_location="meta").items()
        if tensor.is_floating_point() and not name.endswith(_NOT_WEIGHTS)
    }
    if len(types) == 1:
        return types.pop()
    return torch.float64 if torch.float64 in types else torch.float32


def _check_tensors(
    folder: Path, module: Any, found: dict[str, Any], stored: Set[str], spare: list[str]
) -> None:
    # Marian saves no position tables, since it computes them.
    computed = {x for x in module._keys_to_ignore_on_save or () if "embed_positions" in x}
    faults = {
        "missing": sorted({*found["missing_keys"], *_quietly_missing(module, stored)} - computed),
        "unexpected": sorted(set(found["unexpected_keys"]) - set(spare)),
        "of the wrong shape": sorted(
            f"{name} is {list(actual)}, not {list(wanted)}"
            for name, actual, wanted in found["mismatched_keys"]
        ),
    }
    if any(faults.values()):
        details = "".join(f" Tensors {k}: {listed(names)}." for k, names in faults.items() if names)
        raise InputError(
            f"{folder}: the weights do not fit the {type(module).__name__} that config.json "
            f"describes.{details} For a diff of the weights alone, name their files."
        )


def _quietly_missing(module: Any, stored: Set[str]) -> Iterator[str]:
    """Some classes excuse a missing weight, and draw it at random all the same."""
    patterns, prefix = module._keys_to_ignore_on_load_missing or (), f"{module.base_model_prefix}."
    stored = {name.removeprefix(prefix) for name in stored}
    names: dict[int, list[str]] = {}
    for name, tensor in module.named_parameters(remove_duplicate=False):
        if tensor.requires_grad:  # Fixed position tables are computed.
            names.setdefault(id(tensor), []).append(name)
    for tied in names.values():
        is_excused = all(any(re.search(pattern, name) for pattern in patterns) for name in tied)
        if is_excused and not any(name.removeprefix(prefix) in stored for name in tied):
            yield tied[0]
