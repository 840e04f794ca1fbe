"""Recognising the files that commands write beside their models."""

import re
import zipfile
from contextlib import suppress
from pathlib import Path

from netident.formats.examples import EXAMPLE_MARK

_RESULT_STARTS = re.compile(
    rb'\{"format": "netident proof"|PK.{28}header\.json|SQLite format 3|\x89PNG|%PDF|<\?xml'
    rb"|\x93NUMPY|[xy]0[,\n]",
    re.DOTALL,
)
"""How a proof, a probe file, a query log, a picture and an exported table begin."""


def start_of(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(4096)


def holds_a_result(path: Path) -> bool:
    """Whether a file is of a kind that commands write beside their models."""
    start = start_of(path)
    if start.startswith(b"PK"):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            if archive.comment == EXAMPLE_MARK:
                return True
    return _RESULT_STARTS.match(start) is not None
