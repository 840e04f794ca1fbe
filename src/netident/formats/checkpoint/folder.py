"""The files of a model's folder, besides its configuration and the weights that were read."""

import re
from collections.abc import Iterable
from pathlib import Path

from netident.display import listed
from netident.errors import InputError
from netident.formats.results import holds_a_result

_NO_BEARING = re.compile(
    r"(.*/)?(\..*|(readme|licen[cs]e|notice)(\.txt)?|__pycache__/.*)"
    r"|.*\.(md|png|jpe?g|svg|gif|pdf|log|probes|tflite)|(onnx|openvino|coreml|runs)/.*"
    r"|(pytorch_|tf_|flax_|rust_)model(-\d+-of-\d+)?\.(bin|h5|msgpack|ot)(\.index\.json)?"
    r"|(optimizer|scheduler|scaler|rng_state(_\d+)?|training_args)\.(pth?|bin)"
    r"|model\.onnx|trainer_state\.json|\w+_results\.json",
    re.IGNORECASE,
)
"""Documents, the same model for other runtimes, and what a trainer keeps in order to resume."""


def other_files(folder: Path, read: Iterable[Path]) -> list[str]:
    """Those that some loader may add to the model: heads, code, tokenizers, pooling and so on."""
    known = {"config.json", *(path.name for path in read)}
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(
        name
        for name in names
        if name not in known
        and not _NO_BEARING.fullmatch(name)
        and (name.endswith(".npy") or not holds_a_result(folder / name))
    )


def refuse_adapter(folder: Path) -> None:
    """transformers applies an adapter that lies beside the weights, so they are not the model."""
    if adapters := sorted(path.name for path in folder.glob("adapter_*")):
        raise InputError(
            f"the folder also holds an adapter ({listed(adapters)}). Merge it into the weights, "
            "or load both in Python and pass the module."
        )
