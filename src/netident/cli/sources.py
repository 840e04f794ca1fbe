"""SOURCE on the command line: a model file, a Python function or a local program."""

from __future__ import annotations

import importlib
import inspect
import runpy
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from cyclopts import Parameter

from netident.arrays import Floats
from netident.cli.options import ReadOptions
from netident.errors import InputError
from netident.formats.failures import NotDenseError
from netident.oracle import BlackBox
from netident.oracle.adapters import RuntimeFunction, as_function
from netident.oracle.program import DEFAULT_TIME_LIMIT, LocalProgram


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """How to run the source.

    Args:
        runtime: What evaluates a model file: netident in float64, or onnxruntime as stored.
        command: A program to query instead of SOURCE: one line of numbers in, one line out.
        time_limit: Seconds to wait for each line of the program.
    """

    runtime: Literal["netident", "onnxruntime"] = "netident"
    command: str | None = None
    time_limit: float = DEFAULT_TIME_LIMIT


class OpenedSource(NamedTuple):
    function: BlackBox
    n_inputs: int | None
    """Known for model files only."""


class NamedFunction:
    """`module:name` or `file.py:name`. It travels as its name, and is imported where it runs."""

    _importing = threading.Lock()
    _neighbours: ClassVar[set[str]] = set()
    """The user's own modules that were imported for the last function."""

    def __init__(self, place: str, name: str, folder: Path) -> None:
        self._place, self._name, self._folder = place, name, folder
        self._function: BlackBox | None = None

    def __call__(self, rows: Floats) -> Any:
        if self._function is None:
            with self._importing:
                if self._function is None:
                    self._function = as_function(self.find({}))
        return self._function(rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return NamedFunction, (self._place, self._name, self._folder)

    def find(self, imported: dict[str, dict[str, Any]]) -> Any:
        """The named object. `imported` keeps each place's names, so that none runs twice."""
        first, *rest = self._name.split(".")
        try:
            if self._place not in imported:
                imported[self._place] = self._import()
        except Exception as error:
            raise InputError(
                f"Cannot import {self._place}: {type(error).__name__}: {error}"
            ) from error
        try:
            return reduce(getattr, rest, imported[self._place][first])
        except (KeyError, AttributeError) as error:
            raise InputError(f"{self._place} has nothing named {self._name!r}.") from error

    def _import(self) -> dict[str, Any]:
        file = (self._folder / self._place).resolve() if self._place.endswith(".py") else None
        # As when Python itself runs a script or a module, its neighbours can be imported.
        home = file.parent if file else self._folder
        sys.path.insert(0, str(home))
        # A worker outlives a run, and must not answer with code that has since been edited.
        while self._neighbours:
            sys.modules.pop(self._neighbours.pop(), None)
        importlib.invalidate_caches()
        before = set(sys.modules)
        try:
            return runpy.run_path(str(file)) if file else vars(importlib.import_module(self._place))
        finally:
            self._neighbours.update(x for x in set(sys.modules) - before if _lives_in(home, x))


def _lives_in(folder: Path, module: str) -> bool:
    """Whether `module` is Python source that was found through `folder`."""
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    top = folder / module.partition(".")[0]
    return file.suffix == ".py" and (file.with_suffix("") == top or file.is_relative_to(top))


def _as_named(source: str) -> NamedFunction | None:
    place, _, name = source.rpartition(":")
    if place and name.replace(".", "_").isidentifier() and not Path(source).exists():
        return NamedFunction(place, name, Path.cwd())
    return None


def open_models(paths: Sequence[Path]) -> list[Any]:
    """Each path as it is, or for `file.py:name` the model, built first if `name` builds one."""
    imported: dict[str, dict[str, Any]] = {}

    def model(path: Path) -> Any:
        if (named := _as_named(str(path))) is None:
            if path.suffix == ".py":
                raise InputError(f"Say which model in {path} is meant, as in {path}:model.")
            return path
        found = named.find(imported)
        if not (isinstance(found, type | partial) or inspect.isroutine(found)):
            return found
        try:
            return found()
        except Exception as error:
            raise InputError(f"{path}() raised {type(error).__name__}: {error}") from error

    return [model(path) for path in paths]


@contextmanager
def open_source(
    source: str | None, options: SourceOptions, read: ReadOptions
) -> Iterator[OpenedSource]:
    if options.command is not None and source is None:
        with LocalProgram(options.command, options.time_limit) as program:
            yield OpenedSource(program, None)
        return
    if source is None or options.command is not None:
        raise InputError("Give one source: a model file, module:function or --command.")
    if (named := _as_named(source)) is not None:
        yield OpenedSource(named, None)
    elif options.runtime == "onnxruntime":
        function = RuntimeFunction(Path(source).resolve())
        yield OpenedSource(function, function.n_inputs)
    else:
        try:
            network = read.load(Path(source))
        except NotDenseError as error:
            advice = "To query all of it, add --runtime onnxruntime."
            raise InputError(f"{error.reason} {advice}") from error
        yield OpenedSource(network, network.n_inputs)
