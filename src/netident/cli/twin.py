"""`netident twin`."""

from pathlib import Path
from typing import Any

from netident import probing
from netident.arrays import DEFAULT_SEED
from netident.cli.options import BoxOption, OtherOutput, Output, ReadOptions, parse_box
from netident.cli.report import Exit, Report, show_progress
from netident.cli.writing import Writer, check_format_like
from netident.errors import InputError
from netident.formats.tables import DecimalMark
from netident.network import Network
from netident.probing.recorded import read_points


def run(
    model: Path,
    points: Path | None = None,
    /,
    *,
    output: Output = None,
    wider: OtherOutput = None,
    width: int | None = None,
    second: OtherOutput = None,
    box: BoxOption = None,
    columns: str | None = None,
    decimal: DecimalMark | None = None,
    header: bool | None = None,
    timeout: float | None = None,
    seed: int = DEFAULT_SEED,
    read: ReadOptions = ReadOptions(),
) -> Report:
    """Build a network that agrees with a model on its test inputs, and differs elsewhere.

    With a table of points and --width in place of a model, build two such ReLU networks.
    Exits with 0 if a twin of the same shape is found, and with 3 if not.

    Args:
        model: The model file; with --width, the table of points.
        points: A table with one test input a row.
        output: Write the twin here; with --width, the first of the pair.
        wider: If no twin of the same shape is found, write the one with an extra neuron here.
        width: The number of neurons in each network of a pair.
        second: Write the second of the pair here.
        columns: The table's input columns, as names, positions or FIRST:LAST, with commas between.
        decimal: The table's decimal mark, if its numbers leave that open.
        header: Whether the table has column names, if those look like numbers.
        timeout: Stop after this many seconds, with the best twin so far.
        seed: For the random choices.
    """
    if (points is None) == (width is None) or (second if width is None else wider or box):
        raise InputError(
            "Use either: twin MODEL POINTS [-o FILE] [--wider FILE] [--box BOX], "
            "or: twin POINTS --width M [-o FILE] [--second FILE]."
        )
    names = columns.split(",") if columns else None

    if width is not None:
        rows = read_points(model, None, columns=names, decimal=decimal, header=header)
        with show_progress() as progress:
            pair = probing.twin_pair(rows, width, timeout=timeout, progress=progress)
        data = {"witness": pair.witness, "gap": float(pair.gap), "agreement": pair.agreement}
        return _report(str(pair), data, [(output, pair.first), (second, pair.second)], Exit.SUCCESS)

    network = read.load(model)
    for path in (output, wider):
        check_format_like(path, network)
    rows = read_points(
        points or model, network.n_inputs, columns=names, decimal=decimal, header=header
    )
    with show_progress() as progress:
        result = probing.twin(
            network,
            rows,
            box=parse_box(box, network.n_inputs),
            timeout=timeout,
            rng=seed,
            progress=progress,
        )
    data = {
        **_describe(result),
        "loose": result.loose,
        "locally_unique": result.locally_unique,
        "wider": None if result.wider is None else _describe(result.wider),
        "timed_out": result.timed_out,
    }
    text = str(result)
    if result.wider is not None and wider is None:
        text += "\nAdd --wider FILE to save that one."
    files = [
        (output, result.network),
        (wider, result.wider.network if result.wider is not None else None),
    ]
    return _report(text, data, files, Exit.SUCCESS if result.network else Exit.UNDECIDED)


def _describe(result: probing.Twin) -> dict[str, Any]:
    names = ("message", "witness", "gap", "agreement")
    return {"found": result.network is not None} | {name: getattr(result, name) for name in names}


def _report(
    text: str, data: dict[str, Any], files: list[tuple[Path | None, Network | None]], code: Exit
) -> Report:
    writer = Writer()
    for path, network in files:
        if network is not None:
            writer.network(path, network)
    return writer.report(text, {**data, "files": writer.written}, code)
