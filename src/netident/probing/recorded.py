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

    Columns named as in an export (`x0`, `y0`, ...) go by name. Otherwise the table holds the
    outputs alone, or the inputs and then the outputs, perhaps after a column of row numbers. In any
    other, `columns` names the outputs.
    """
    table = read_table(path, decimal=decimal, header=header)
    if columns:
        return table.numbers(_find(table, columns), answers=True)
    d, p = probes.n_inputs, probes.n_outputs
    named = table.numbered("y", p)
    kept = table.numbered("x", d) + named if named else _without_row_numbers(table, (p, d + p))
    if len(kept) not in (p, d + p):
        raise InputError(
            f"{table.source} has {len(table.names)} column(s). Expected the {p} output(s), or the "
            f"{d} input(s) and then the outputs. Name the outputs with --columns."
        )
    if len(kept) > p:
        _check_inputs(table, table.numbers(kept[:d], answers=True), probes)
    return table.numbers(kept[-p:], answers=True)


def read_points(
    path: PathLike,
    n_inputs: int | None,
    *,
    columns: Sequence[str] | None = None,
    decimal: DecimalMark | None = None,
    header: bool | None = None,
) -> Floats:
    """The inputs in a table: its `columns`, or those named as in an export, or else all.

    Columns of text, such as remarks, are left out if that leaves one for each input.
    """
    table = read_table(path, decimal=decimal, header=header)
    kept = _find(table, columns) if columns else table.numbered("x", n_inputs or 0)
    kept = kept or list(range(len(table.names)))
    if not columns and n_inputs is not None and len(kept) > n_inputs:
        numeric = table.without_text(kept, "--columns")
        kept = numeric if len(numeric) == n_inputs else kept
    if n_inputs not in (None, len(kept)):
        raise InputError(
            f"{table.source} gives {len(kept)} column(s), but the model has {n_inputs} input(s). "
            f"Name the inputs, as in --columns 1:{n_inputs}."
        )
    return table.numbers(kept)


def _find(table: Table, columns: Sequence[str]) -> list[int]:
    """Each entry is a name, a position, or a range `first:last` of either."""
    found: list[int] = []
    for name in columns:
        first, colon, last = name.partition(":")
        if colon and name not in table.names:
            found += range(table.find(first)[0], table.find(last)[-1] + 1)
        else:
            found += table.find(name)
    if not found:
        raise InputError(f"{table.source} has no columns in the range {columns[0]!r}.")
    return found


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
