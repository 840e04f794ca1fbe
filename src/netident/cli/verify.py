"""`netident verify`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from netident import probing
from netident.cli.cluster import Scheduler, connect
from netident.cli.options import ReadOptions
from netident.cli.report import Exit, Report, show_progress
from netident.cli.sources import SourceOptions, open_source
from netident.errors import InputError
from netident.formats.tables import DecimalMark

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".npy", ".parquet", ".pq")
_EXITS = {
    probing.Outcome.PASSED: Exit.SUCCESS,
    probing.Outcome.FAILED: Exit.DIFFERENT,
    probing.Outcome.UNDECIDED: Exit.UNDECIDED,
}


def run(
    probes: Path,
    source: str | None = None,
    /,
    *,
    precision: Literal["float64", "float32", "float16", "bfloat16"] | None = None,
    atol: float | None = None,
    timeout: float | None = None,
    table: Annotated[bool, Parameter(negative="")] = False,
    columns: str | None = None,
    decimal: DecimalMark | None = None,
    header: bool | None = None,
    scheduler: Scheduler = None,
    running: SourceOptions = SourceOptions(),
    read: ReadOptions = ReadOptions(),
) -> Report:
    """Run probes against a copy of their model, or check outputs recorded elsewhere.

    Exits with 0 if all outputs match, 1 if some do not, and 3 if that is undecided.

    Args:
        probes: A file written by netident probes.
        source: A model file, module:function, or a table with one row of outputs a probe.
        precision: The arithmetic of the copy. By default it is read off the outputs.
        atol: A fixed tolerance, in place of the one that follows from the precision.
        timeout: Stop after this many seconds. The answers so far can fail, but not pass.
        table: Read SOURCE as a table, whatever its name ends in.
        columns: The table's output columns, as names, positions or FIRST:LAST, with commas between.
        decimal: The table's decimal mark, if its numbers leave that open.
        header: Whether the table has column names, if those look like numbers.
    """
    probe_set = probing.load_probes(probes)
    if source is not None and (table or columns or source.lower().endswith(_TABLE_SUFFIXES)):
        if running.command is not None:
            raise InputError("Give either a table or --command, not both.")
        names = columns.split(",") if columns else None
        outputs = probing.read_outputs(
            source, probe_set, columns=names, decimal=decimal, header=header
        )
        result = probing.verify(probe_set, outputs, precision=precision, atol=atol, timeout=timeout)
    else:
        with (
            show_progress() as progress,
            connect(scheduler) as executor,
            open_source(source, running, read) as opened,
        ):
            if opened.n_inputs not in (None, probe_set.n_inputs):
                raise InputError(
                    f"The probes are for {probe_set.subject}, but {source} has "
                    f"{opened.n_inputs} input(s)."
                )
            result = probing.verify(
                probe_set,
                opened.function,
                precision=precision,
                atol=atol,
                timeout=timeout,
                executor=executor,
                progress=progress,
            )
    return Report(str(result), asdict(result), _EXITS[result.outcome])
