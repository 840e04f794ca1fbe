"""Turning whatever goes wrong with a file into an error that names the file."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from netident.errors import InputError, NetidentError


class NotDenseError(InputError):
    """A sound model that a `Network` cannot represent."""

    @property
    def reason(self) -> str:
        return str(self.args[0])

    def __str__(self) -> str:
        advice = "A model that is not dense can go whole to compare, align, inspect or reduce."
        return f"{self.reason} {advice}"


class OtherPathError(InputError):
    """A module that gives a sample other values in another kind of call.

    Attributes:
        batch: The size of batch that showed it, or None for a mode of gradients.
    """

    def __init__(self, message: str, batch: int | None = None) -> None:
        super().__init__(message)
        self.batch = batch


def until_advice(name: str) -> str:
    """A sentence to append. The name is quoted for a shell."""
    option = "--until=" if name.startswith("-") else "--until "
    return f" Read the part before it with {option}{shlex.quote(name)}."


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Parsers report damage with every kind of exception, so all of them are bad input here."""
    try:
        # Overflow leaves an infinity, which `Layer` refuses under the layer's name.
        with np.errstate(all="ignore"):
            yield
    except InputError as error:
        if str(error).startswith(f"{path}: "):
            raise
        if isinstance(error, NotDenseError):
            raise NotDenseError(f"{path}: {error.reason}") from error
        raise InputError(f"{path}: {error}") from error
    except (NetidentError, ImportError):
        raise
    except Exception as error:
        raise InputError(
            f"{path}: the file is cut short, damaged or not what its name says "
            f"({type(error).__name__}: {str(error)[:200]}). Download or export it again."
        ) from error


def first_bytes(path: Path) -> bytes:
    """The start of a file, after refusing the usual things that stand in for a model."""
    if not path.is_file():
        raise InputError("it is not a regular file." if path.exists() else "there is no such file.")
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"it cannot be opened: {error.strerror}.") from error
    if not start:
        raise InputError("the file is empty.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError("this is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise InputError("this is a web page, not the model. Download the raw file.")
    return start
