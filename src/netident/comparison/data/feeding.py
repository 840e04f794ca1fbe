"""From rows of data to one model's inputs: which array goes where, and in what shape and type."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from netident.display import count, listed
from netident.errors import InputError
from netident.formats.data import Data, Rows
from netident.model import FreeAxis, InputPort
from netident.model.program import Shape, kind_of


class Source(NamedTuple):
    """An array of the data, or some of its columns, and the shape that a row stands for."""

    array: str
    shape: Shape
    columns: tuple[int, ...] | None = None

    def of(self, rows: Rows) -> np.ndarray:
        x = rows[self.array]
        x = x if self.columns is None else x[:, self.columns]
        return x.reshape(len(x), *self.shape)


@dataclass(frozen=True)
class Feed:
    """How one input is filled.

    Attributes:
        shape: Of one row, as the model takes it.
        is_batched: Whether the input has an axis for rows, or is one row in all.
        moved: The channel axis of a row and its place in the model, if they differ.
    """

    port: InputPort
    source: Source
    shape: Shape
    is_batched: bool
    moved: tuple[int, int] | None = None

    @property
    def fixed_rows(self) -> int | None:
        """How many rows each call must have."""
        size = self.port.shape[0] if self.is_batched else 1
        return size if isinstance(size, int) else None

    def of(self, rows: Rows) -> np.ndarray:
        """With an axis for rows in any case."""
        x = self.source.of(rows)
        x = x if self.moved is None else np.moveaxis(x, *self.moved)
        with np.errstate(all="ignore"):
            typed = np.ascontiguousarray(x, self.port.dtype).reshape(len(x), *self.shape)
        if kind_of(self.port.dtype) != "float" and (wrong := typed.ravel() != x.ravel()).any():
            raise InputError(
                f"The input {self.port.name} takes {self.port.dtype}, and the data has "
                f"{x.ravel()[wrong.argmax()]} for it."
            )
        return typed


def plan_feeds(
    name: str, ports: Sequence[InputPort], data: Data, other: Sequence[Feed] = ()
) -> list[Feed]:
    """
    Args:
        other: Those of the other model. Inputs that correspond get the same numbers.
    """
    sources = _sources(name, ports, data, other)
    feeds = []
    for port, source in zip(ports, sources, strict=True):
        if (feed := _fitted(port, source)) is None:
            raise InputError(_misfit(name, port, source, data))
        feeds.append(feed)
    return feeds


def _sources(
    name: str, ports: Sequence[InputPort], data: Data, other: Sequence[Feed]
) -> list[Source]:
    arrays = {key: Source(key, x.shape[1:]) for key, x in data.first.items()}
    # A flat row has no layout of its own, so the other model's says which entry is which.
    theirs = {
        x.port.name: x.source if len(x.source.shape) > 1 else x.source._replace(shape=x.shape)
        for x in other
    }
    known = (arrays if data.form == "dictionary" else {}) | theirs
    if all(port.name in known for port in ports):
        return [known[port.name] for port in ports]
    if len(ports) == len(theirs):
        left = iter(x for key, x in theirs.items() if all(key != port.name for port in ports))
        return [known.get(port.name) or next(left) for port in ports]
    if len(ports) == 1 and len(arrays) > 1:
        fitting = [x for x in arrays.values() if _fitted(ports[0], x) is not None]
        if len(fitting) == 1:
            return fitting
    elif len(ports) == len(arrays) and (data.form != "dictionary" or len(ports) == 1):
        return list(arrays.values())
    elif len(arrays) == 1:
        (table,) = arrays.values()
        if found := _split_columns(ports, table, data.columns):
            return found
    given = listed(list(arrays)) if data.form == "dictionary" else count(len(arrays), "array")
    given = f"the columns {listed(data.columns)}" if data.columns else given
    raise InputError(
        f"{name} takes {listed([port.name for port in ports])}, but {data.name} has {given}. "
        "Name the arrays or columns after the inputs, or leave out the others with --ignore."
    )


def _split_columns(
    ports: Sequence[InputPort], table: Source, names: Sequence[str]
) -> list[Source] | None:
    """By the columns' names, such as `age` and `ids[3]`, or else in order."""
    stems = [name.partition("[")[0].casefold() for name in names]
    groups = [[k for k, x in enumerate(stems) if x == port.name.casefold()] for port in ports]
    if not all(groups):
        sizes = [math.prod(n for n in port.shape[1:] if isinstance(n, int)) for port in ports]
        if any(groups) or table.shape != (sum(sizes),):
            return None
        groups = [list(range(*ends)) for ends in pairwise([0, *accumulate(sizes)])]
    return [Source(table.array, (len(group),), tuple(group)) for group in groups]


def _fitted(port: InputPort, source: Source) -> Feed | None:
    given = source.shape
    layouts = [(port.shape[1:], True)] * bool(port.shape) + [(port.shape, False)]
    for wanted, is_batched in layouts:
        if (shape := _reshaped(given, wanted)) is not None:
            return Feed(port, source, shape, is_batched)
    if len(given) > 1 and kind_of(port.dtype) == "float":
        for moved, shape in (
            ((-1, 1), (given[-1], *given[:-1])),
            ((1, -1), (*given[1:], given[0])),
        ):
            if _matches(shape, port.shape[1:]):
                return replace(Feed(port, source, shape, True), moved=moved)
    return None


def _matches(shape: Shape, wanted: Sequence[int | FreeAxis]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(isinstance(m, FreeAxis) or n == m for n, m in pairs)


def _reshaped(given: Shape, wanted: Sequence[int | FreeAxis]) -> Shape | None:
    """Only flat rows and axes of size one are reshaped: anything else could scramble an image."""
    if _matches(given, wanted):
        return given
    fixed = tuple(n for n in wanted if isinstance(n, int))
    ours, theirs = ([n for n in shape if n != 1] for shape in (given, fixed))
    is_flat = min(len(ours), len(theirs)) <= 1 and math.prod(given) == math.prod(fixed)
    return fixed if len(fixed) == len(wanted) and (is_flat or ours == theirs) else None


def _misfit(name: str, port: InputPort, source: Source, data: Data) -> str:
    wanted = ", ".join(n.name if isinstance(n, FreeAxis) else str(n) for n in port.shape)
    text = f'{name} takes "{port.name}" in the shape [{wanted}], but '
    if data.columns and source.columns is None:
        text += f"{data.name} has {count(len(data.columns), 'column')}: {listed(data.columns)}."
        if data.text_columns:
            text += f" There are no numbers in {listed(data.text_columns)}."
        is_wider = len(data.columns) > math.prod(n for n in port.shape[1:] if isinstance(n, int))
        return text + " Leave out those that are no input with --ignore." * is_wider
    return (
        f"{text}each row of {data.name} has the shape {list(source.shape)}. "
        "The first axis of the data runs over rows."
    )
