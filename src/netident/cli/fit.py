"""`netident fit`."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from cyclopts import Parameter

from netident.arrays import DEFAULT_SEED, Floats
from netident.cli.cluster import Scheduler, connect
from netident.cli.options import Dtype, OtherOutput, Output, Plot
from netident.cli.outcomes import interruption, outcome_of
from netident.cli.report import Exit, Report, show_progress
from netident.cli.writing import Writer, check_format
from netident.display import one_line
from netident.errors import InputError
from netident.fitting import Fit, fit
from netident.formats.tables import DecimalMark, Table, read_table

Columns = Annotated[list[str] | None, Parameter(negative="", allow_leading_hyphen=True)]

_MOST_PRINTED = 200
"""Parameters. A longer list would scroll the verdict away."""


def run(
    table: Path,
    *,
    target: Columns = None,
    inputs: Columns = None,
    ignore: Columns = None,
    activation: str | None = None,
    depth: int | None = None,
    noise: float | None = None,
    timeout: float | None = None,
    tolerance: float | None = None,
    output: Output = None,
    partial: OtherOutput = None,
    dtype: Dtype = None,
    picture: Annotated[Plot, Parameter(name="--plot")] = None,
    decimal: DecimalMark | None = None,
    header: bool | None = None,
    effort: float = 1.0,
    seed: int = DEFAULT_SEED,
    device: str | None = None,
    scheduler: Scheduler = None,
) -> Report:
    """Find the smallest network that explains a table down to its noise.

    Columns are given by name or by position from 1, with commas between.

    Args:
        table: A CSV, TSV, Parquet, .npy or .npz file.
        target: The output columns. By default the column y, or else the last one.
        inputs: The input columns. By default all the others that hold numbers.
        ignore: Columns to leave out, such as row numbers.
        activation: By default the common ones are tried.
        depth: The number of hidden layers. By default none to three are tried.
        noise: The standard deviation of the noise in the targets, if you know it.
        timeout: Stop searching after this many seconds, and judge the best network so far.
        tolerance: Accept any network that is within this share of the targets' spread on every row.
        output: Write the network to this file, if the fit succeeds.
        partial: Write the best network to this file, if the fit fails or on Ctrl-C.
        decimal: The decimal mark of a text file, where its numbers leave that open.
        header: Whether a text file has column names, where those look like numbers.
        effort: Multiplies the work that each search may spend.
        seed: Chooses the held-out rows and the random starts.
        device: A torch device for the fitting loop, such as cuda.
    """
    for path in (output, partial):
        check_format(path, [activation])
    if seed < 0:
        raise InputError("The seed must not be negative.")
    data = read_table(table, decimal=decimal, header=header)
    read, written = _choose_columns(data, inputs, target, ignore)
    values = data.numbers(read + written)
    _refuse_totals(data, values)
    with connect(scheduler) as executor, show_progress() as progress:
        result, code = outcome_of(
            fit,
            *np.hsplit(values, [len(read)]),
            activation=activation,
            depth=depth,
            noise=noise,
            effort=effort,
            timeout=timeout,
            tolerance=tolerance,
            rng=seed,
            executor=executor,
            device=device,
            progress=progress,
            locate=data.locate,
        )
    names = [data.names[i] for i in read], [data.names[i] for i in written]
    lines = [
        str(result),
        f"inputs        {_listed(names[0])}",
        f"targets       {_listed(names[1])}",
    ]
    if unused := [name for i, name in enumerate(data.names) if i not in {*read, *written}]:
        lines.append(f"left out      {_listed(unused)}")
    if result.success:
        lines += ["", *_weight_lines(result, *names)]
    path = output if code is Exit.SUCCESS else partial
    if path is None and output is not None:
        lines.append(f"Nothing was written to {output}. --partial FILE keeps the best network.")
    files = Writer()
    output = files.network(path, result.network, dtype)
    files.plot(picture, result)
    described = _describe(result) | {"inputs": names[0], "targets": names[1]}
    described["output"] = output
    return files.report("\n".join(lines), described | interruption(code), code)


def _choose_columns(
    table: Table, inputs: list[str] | None, target: list[str] | None, ignore: list[str] | None
) -> tuple[list[int], list[int]]:
    def find(options: list[str] | None) -> list[int]:
        names = [
            n for text in options or () for n in ([text] if table.has(text) else text.split(","))
        ]
        return list(dict.fromkeys(index for name in names for index in table.find(name)))

    ignored = find(ignore)
    rest = [index for index in range(len(table.names)) if index not in ignored]
    written = find(target or (["y"] if table.has("y") else None)) or rest[-1:]
    read = [index for index in find(inputs) if index in rest] if inputs else rest
    if inputs and (both := set(read) & set(written)):
        raise InputError(f"Column {table.names[min(both)]!r} is both an input and a target.")
    read = [index for index in read if index not in written]
    if not inputs:
        read = table.without_text(read)
    if not read:
        raise InputError(f"{table.source} has no column left as an input, beside the target.")
    return read, written


def _refuse_totals(table: Table, values: Floats) -> None:
    """A spreadsheet's last row often adds up the others, and would be fitted as one of them."""
    rows, last = values[:-1], values[-1]
    # Totals are printed to no fewer digits than this, and measured rows do not agree by chance.
    adds_up = np.abs(rows.sum(axis=0) - last) <= 1e-4 * np.abs(rows).sum(axis=0)
    is_labelled = np.isnan(table.cells[-1]).any()
    if is_labelled and len(rows) > 2 and last.all() and adds_up.all():
        raise InputError(
            f"{table.source}, {table.locate(len(rows))}: this row is the sum of all the others. "
            "Delete the row of totals."
        )


def _listed(names: list[str]) -> str:
    return one_line(", ".join(names if len(names) <= 12 else [*names[:10], "...", names[-1]]))


def _weight_lines(result: Fit, inputs: list[str], targets: list[str]) -> list[str]:
    """One line per parameter: the neuron, what it reads, the weight and its standard error."""
    network = result.network
    if network.n_parameters > _MOST_PRINTED:
        return ["--json lists the weights with their standard errors."]
    neurons = [[f"{x.name}[{i}]" for i in range(x.width)] for x in network.hidden] + [targets]
    rows = [("neuron", "reads", "weight", "standard error")]
    for index, (layer, sources) in enumerate(zip(network.layers, [inputs, *neurons], strict=False)):
        weights = np.c_[layer.weights[index - 1], layer.bias]
        errors = np.c_[result.weight_errors[index], result.bias_errors[index]]
        for (i, j), weight in np.ndenumerate(weights):
            source = sources[j] if j < len(sources) else "(bias)"
            labels = one_line(neurons[index][i]), one_line(source)
            rows.append((*labels, f"{weight:.6g}", f"{errors[i, j]:.1e}"))
    a, b, c, d = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [f"{row[0]:{a}}  {row[1]:{b}}  {row[2]:>{c}}  {row[3]:>{d}}" for row in rows]


def _describe(result: Fit) -> dict[str, Any]:
    return {
        "status": result.status,
        "success": result.success,
        "message": result.message,
        "layout": result.network.layout,
        "rows": result.queries,
        "held_out": len(result.held_out),
        "error": result.error,
        "noise": result.noise,
        "identified": result.identified,
        "tolerance": result.tolerance,
        "undetermined": result.undetermined,
        "layers": [
            {
                "name": layer.name,
                "activation": layer.activation.spec,
                "weights": layer.weights[index - 1],
                "weight_errors": result.weight_errors[index],
                "bias": layer.bias,
                "bias_errors": result.bias_errors[index],
            }
            for index, layer in enumerate(result.network.layers)
        ],
    }
