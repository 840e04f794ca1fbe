"""Writing files so that a failure leaves the old contents in place."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from netident.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]


def check_destination(path: PathLike) -> Path:
    """Refuse a path that cannot be written, before any long work is spent on its contents."""
    destination = Path(path)
    if destination.is_dir():
        raise InputError(f"{destination} is a folder. Name a file to write.")
    if not destination.parent.is_dir():
        raise InputError(f"Cannot write {destination}: there is no folder {destination.parent}.")
    if not os.access(destination.parent, os.W_OK):
        raise InputError(f"Cannot write {destination}: its folder is not writable.")
    return destination


def check_distinct(inputs: Iterable[Path | None], outputs: Iterable[Path | None]) -> None:
    """Refuse to write over an input, or to write two results to one file."""
    taken = {path.resolve() for path in filter(None, inputs)}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(
                f"{path} is named twice, so it would be overwritten. Use another name."
            )
        taken.add(path.resolve())


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path with the same file name, and move it into place on success."""
    destination = check_destination(path)
    target = destination.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".netident-") as folder:
        scratch = Path(folder, destination.name)
        yield scratch
        if target.exists():
            scratch.chmod(target.stat().st_mode)
        scratch.replace(target)
