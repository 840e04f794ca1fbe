"""The JSON files that proofs of both kinds are saved in."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from netident.errors import InputError
from netident.files import PathLike, atomic_path

MAX_BYTES = 1 << 28
"""A proof holds a few numbers for each neuron, and JSON is parsed whole."""
_Proof = TypeVar("_Proof", bound=Any)


def write_document(
    path: PathLike,
    name: str,
    version: int,
    hashes: tuple[str, str] | None,
    fields: Mapping[str, Any],
) -> None:
    document = {"format": name, "version": version, "sha256": hashes, **fields}
    with atomic_path(path) as scratch:
        scratch.write_text(json.dumps(document, default=lambda array: array.tolist()) + "\n")


def read_document(
    path: PathLike, name: str, version: int, parse: Callable[[dict[str, Any]], _Proof]
) -> _Proof:
    """A proof of the format with this name, at this version or an earlier one, with its hashes."""
    if Path(path).stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MB, which is more than any proof.")
    try:
        document = json.loads(Path(path).read_bytes())
        if document["format"] != name or document["version"] not in range(1, version + 1):
            raise ValueError(f"this netident reads {name!r} up to version {version} only")
        if document["sha256"] is None:
            return parse(document)
        first, second = document["sha256"]
        return replace(parse(document), hashes=(str(first), str(second)))
    except (LookupError, AttributeError, TypeError, ValueError, OverflowError, RecursionError) as e:
        raise InputError(
            f"{path} is not a proof that can be read ({type(e).__name__}: {e}). "
            "Write one with compare --proof."
        ) from e
