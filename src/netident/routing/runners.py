"""Opening two sides so that each runs on the user's rows as it would be deployed."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from netident.comparison.data.running import Runner
from netident.errors import InputError
from netident.formats.data import Data, Rows
from netident.model import Model
from netident.model.dense import DenseModel
from netident.model.program import kind_of
from netident.parallel import Progress
from netident.routing.sides import Side


def open_runners(
    sides: Sequence[Side], data: Data, example: Any, as_networks: bool, progress: Progress
) -> tuple[Runner, Runner]:
    """A side that knows its inputs goes first, and shows the other what the data means.

    Args:
        as_networks: Whether an option has picked a part that only the dense readers can cut out.
    """

    def opened(side: Side, other: Runner | None) -> Model:
        if side.kind in ("folder", "onnx"):
            progress(f"Opening {side.name}")
        if as_networks and side.kind != "module":
            return DenseModel(side.network, name=side.name, deployed=True)
        if not _needs_example(side) or example is not None:
            return side.model(example, other.model.inputs if other else (), deployed=True)
        return _from_rows(side, data, other)

    models = {k: opened(x, None) for k, x in enumerate(sides) if not _needs_example(x)}
    named = {k: sum(port.name in data.first for port in x.inputs) for k, x in models.items()}
    first = min((0, 1), key=lambda k: (k not in models, -named.get(k, 0)))
    leader = Runner(models.get(first) or opened(sides[first], None), data)
    follower = Runner(models.get(1 - first) or opened(sides[1 - first], leader), data, leader)
    return (follower, leader) if first else (leader, follower)


def _needs_example(side: Side) -> bool:
    return side.kind == "module" or (side.kind == "folder" and side.is_more_than_a_chain)


def _from_rows(side: Side, data: Data, other: Runner | None) -> Model:
    """A module, with the first row for its example."""
    rows: Rows = data.first
    if other is not None:
        is_flat = isinstance(other.model, DenseModel)
        rows = {
            x.port.name: _as_given(x.source.of(rows), x.port.dtype)
            if x.moved or (is_flat and len(x.source.shape) > 1)
            else x.of(rows)
            for x in other.feeds
        }
    errors = []
    for example in _examples(rows, data.form == "dictionary" if other is None else len(rows) > 1):
        try:
            return side.model(example, (), deployed=True)
        except InputError as error:
            errors.append(error)
            if side.kind != "module" and other is None:  # A folder knows its inputs by name.
                break
    raise InputError(
        f"{errors[0]} Its example was the first row of {data.name}. Give --example for another "
        "shape or type, or leave out what is no input; for a file, with --ignore."
    ) from errors[0]


def _examples(rows: Rows, is_named: bool) -> Iterator[Any]:
    """The ways in which a module may take a row, the most literal first."""
    if is_named:
        yield rows
    wide = [x for x in rows.values() if x.ndim > 1]
    if len(rows) > 1:
        yield tuple(rows.values())
    if len(rows) == 1 or len(wide) == 1:  # Beside one array of inputs, single numbers are labels.
        only = (wide or [*rows.values()])[0]
        yield only
        if kind_of(only.dtype) != "float":
            yield only.astype(np.float32)
        # Torch looks up only wide integers. Tables hold token ids as reals, and archives as uint16.
        if (
            only.dtype != np.int64
            and (np.abs(only) < 2**53).all()
            and (only == np.rint(only)).all()
        ):
            yield only.astype(np.int64)


def _as_given(x: np.ndarray, dtype: str) -> np.ndarray:
    return x.astype(np.float32 if kind_of(dtype) == "float" else dtype)
