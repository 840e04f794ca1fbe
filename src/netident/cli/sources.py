"""SOURCE on the command line: a model file, a Python function or a local program."""

from __future__ import annotations

import importlib
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, Literal, NamedTuple

from cyclopts import Parameter

from netident.arrays import Floats
from netident.cli.options import ReadOptions
from netident.errors import InputError
from netident.oracle import Function
from netident.oracle.adapters import RuntimeFunction, as_function
from netident.oracle.program import DEFAULT_TIME_LIMIT, Program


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


class Source(NamedTuple):
    function: Function
    n_inputs: int | None
    """Known for model files only."""


class NamedFunction:
    """`module:name` or `file.py:name`. It travels to a worker as its name."""

    def __init__(self, place: str, name: str) -> None:
        self._place = Path(place).resolve() if place.endswith(".py") else place
        self._name = name

    @cached_property
    def function(self) -> Function:
        place, (first, *rest) = self._place, self._name.split(".")
        # As when Python itself runs a script or a module, its neighbours can be imported.
        sys.path.insert(0, str(place.parent if isinstance(place, Path) else Path.cwd()))
        try:
            if isinstance(place, Path):
                names = runpy.run_path(str(place))
            else:
                names = vars(importlib.import_module(place))
        except Exception as error:
            raise InputError(f"Cannot import {place}: {type(error).__name__}: {error}") from error
        try:
            return as_function(reduce(getattr, rest, names[first]))
        except (KeyError, AttributeError) as error:
            raise InputError(f"{place} has nothing named {self._name!r}.") from error

    def __call__(self, rows: Floats) -> Any:
        return self.function(rows)

    def __getstate__(self) -> dict[str, Any]:
        return {"_place": self._place, "_name": self._name}


@contextmanager
def open_source(source: str | None, options: SourceOptions, read: ReadOptions) -> Iterator[Source]:
    if options.command is not None and source is None:
        with Program(options.command, time_limit=options.time_limit) as program:
            yield Source(program, None)
        return
    if source is None or options.command is not None:
        raise InputError("Give one source: a model file, module:function or --command.")
    place, _, name = source.rpartition(":")
    if place and name.replace(".", "_").isidentifier() and not Path(source).exists():
        yield Source(NamedFunction(place, name), None)
    elif options.runtime == "onnxruntime":
        function = RuntimeFunction(Path(source).resolve())
        yield Source(function, function.n_inputs)
    else:
        network = read.load(Path(source))
        yield Source(network, network.n_inputs)
