"""Recognising the files that commands write beside their models."""

import re
import zipfile
from contextlib import suppress
from pathlib import Path

from netident.formats.examples import EXAMPLE_MARK

_STARTS = {
    "proof": rb'\{\s*"format": "netident [a-z -]*proof"',
    "probe file": rb"PK.{28}header\.json",
    "query log": rb"SQLite format 3",
    "plot": rb"\x89PNG|%PDF|<\?xml",
    "table": rb"\x93NUMPY|x0(,x\d+)*(\r?\n|,?x?$)|y0(,y\d+)*(\r?\n|,?y?$)",
    "witness": rb"\x93NUMPY",
}
"""How each kind of file begins. A long header of a table is cut off."""


def start_of(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(4096)


def holds(path: Path, kind: str) -> bool:
    """Whether a file begins as those of this kind do, such as "proof"."""
    start = start_of(path)
    if kind == "witness" and start.startswith(b"PK"):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return archive.comment == EXAMPLE_MARK
    return re.match(_STARTS[kind], start, re.DOTALL) is not None


def holds_a_result(path: Path) -> bool:
    return any(holds(path, kind) for kind in _STARTS)
