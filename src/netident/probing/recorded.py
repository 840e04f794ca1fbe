"""Which columns of a table are the outputs recorded on probes, or a network's test inputs."""

from collections.abc import Sequence

import numpy as np

from netident.arrays import Floats
from netident.errors import InputError
from netident.files import PathLike
from netident.formats.tables import DecimalMark, Table, read_table
from netident.network import FLOAT32
from netident.probing.probe_set import Probes
from netident.probing.tolerance import format_of_values, sample


def read_outputs(
    path: PathLike,
    probes: Probes,
    *,
    columns: Sequence[str] | None = None,
    decimal: DecimalMark | None = None,
    header: bool | None = None,
) -> Floats:
    """The outputs in a table with one row a probe, in order.

    The table holds the outputs alone, or the inputs and then the outputs, perhaps after a column
    of row numbers. In any other, `columns` names the outputs.
    """
    table = read_table(path, decimal=decimal, header=header)
    if columns:
        return table.numbers(_find(table, columns))
    d, p = probes.n_inputs, probes.n_outputs
    kept = _without_row_numbers(table, (p, d + p))
    if len(kept) not in (p, d + p):
        raise InputError(
            f"{table.source} has {len(table.names)} columns. Expected the {p} output(s), or the "
            f"{d} input(s) and then the outputs. Name the outputs with --columns."
        )
    if len(kept) > p:
        _check_inputs(table, table.numbers(kept[:d]), probes)
    return table.numbers(kept[-p:])


def read_points(
    path: PathLike,
    n_inputs: int | None,
    *,
    columns: Sequence[str] | None = None,
    decimal: DecimalMark | None = None,
    header: bool | None = None,
) -> Floats:
    """The inputs in a table: its `columns`, or else all but a first column of row numbers."""
    table = read_table(path, decimal=decimal, header=header)
    widths = () if n_inputs is None else (n_inputs,)
    kept = _find(table, columns) if columns else _without_row_numbers(table, widths)
    if widths and len(kept) != n_inputs:
        raise InputError(
            f"{table.source} gives {len(kept)} column(s), but the model has {n_inputs} input(s). "
            "Name the inputs with --columns."
        )
    return table.numbers(kept)


def _find(table: Table, columns: Sequence[str]) -> list[int]:
    return [index for name in columns for index in table.find(name)]


def _without_row_numbers(table: Table, widths: Sequence[int]) -> list[int]:
    """All columns, but for a first that counts the rows if the rest have one of the `widths`."""
    count, first = len(table.names), table.cells[:, 0] - np.arange(len(table))
    counts_rows = len(table) > 1 and first[0] in (0, 1) and (first == first[0]).all()
    return list(range(int(counts_rows and count - 1 in widths), count))


def _check_inputs(table: Table, inputs: Floats, probes: Probes) -> None:
    """Rows in another order would make an honest copy fail."""
    form, start = format_of_values(sample(inputs)), 0
    for batch in probes.batches():
        listed = inputs[start : start + len(batch)]
        points = batch[: len(listed)]
        allowed = 4 * FLOAT32.rounding(points) + 2 * form.text.rounding(points)
        wrong = np.flatnonzero((np.abs(listed - points) > allowed).any(axis=1))
        if len(wrong):
            row = start + int(wrong[0])
            raise InputError(
                f"{table.source}, {table.locate(row)}: the inputs are not those of probe {row}. "
                "Keep the rows in the order of the probes."
            )
        start += len(batch)
