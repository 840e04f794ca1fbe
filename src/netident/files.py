"""Writing files so that a failure leaves the old contents in place."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import TypeAlias

from netident.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]


def check_destination(path: PathLike) -> Path:
    """Refuse a path that cannot be written, before any long work is spent on its contents."""
    destination = Path(path)
    if destination.is_dir():
        raise InputError(f"{destination} is a folder. Name a file to write.")
    # A link is written through, and a rename would replace a device or a pipe.
    folder = Path(os.path.realpath(path)).parent if destination.is_symlink() else destination.parent
    if destination.exists() and not destination.is_file():
        raise InputError(f"Cannot write {destination}: it is not a regular file.")
    if not folder.is_dir():
        raise InputError(f"Cannot write {destination}: there is no folder {folder}.")
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {destination}: its folder is not writable.")
    return destination


def is_same_file(a: Path, b: Path) -> bool:
    """Whether two names lead to one file, through hard or symbolic links too, or will once made."""
    try:
        return a.samefile(b) if a.exists() else os.path.realpath(a) == os.path.realpath(b)
    except (OSError, ValueError):  # `b` is missing, or is no possible name.
        return False


def unused_name(path: Path) -> Path:
    """`path`, or else the first of `name-2`, `name-3` and so on that is free."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(name for name in chain([path], numbered) if not os.path.lexists(name))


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


def check_new_folder(path: PathLike) -> Path:
    """A folder is never replaced, since it may hold anything."""
    if os.path.lexists(path):
        raise InputError(f"{path} exists already. Name a new folder.")
    return check_destination(path)


@contextmanager
def atomic_folder(path: PathLike) -> Iterator[Path]:
    """Yield an empty scratch folder, and give it this name on success."""
    destination = check_new_folder(path)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".netident-") as folder:
        scratch = Path(folder, destination.name)
        scratch.mkdir()
        yield scratch
        scratch.rename(destination)
