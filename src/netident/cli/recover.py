"""`netident recover`."""

from pathlib import Path
from typing import Annotated, Any

from netident.arrays import DEFAULT_SEED
from netident.cli.cluster import Scheduler, connect
from netident.cli.options import BoxOption, Dtype, OtherOutput, Output, Plot, ReadOptions, parse_box
from netident.cli.outcomes import interruption, outcome_of
from netident.cli.protection import Writes
from netident.cli.report import Report, show_progress
from netident.cli.sources import SourceOptions, open_source
from netident.cli.writing import Writer, check_format
from netident.errors import InputError
from netident.network.gated import GatedBlock
from netident.network.outcome import Recovery
from netident.recovery import recover


def run(
    source: str | None = None,
    /,
    *,
    output: Output = None,
    inputs: int | None = None,
    depth: int | None = None,
    width: int | None = None,
    box: BoxOption = None,
    max_queries: int | None = None,
    timeout: float | None = None,
    tolerance: float | None = None,
    log: Annotated[Path | None, Writes.LOG] = None,
    partial: OtherOutput = None,
    dtype: Dtype = None,
    plot: Plot = None,
    seed: int = DEFAULT_SEED,
    scheduler: Scheduler = None,
    running: SourceOptions = SourceOptions(),
    read: ReadOptions = ReadOptions(),
) -> Report:
    """Recover a network from its outputs alone.

    Exits with 0 if the result passed the final check, and with 3 if not. The activation is
    worked out unless --activation names one.

    Args:
        source: A model file, which is only evaluated, or module:function or file.py:function.
        output: Write the network to this file, if it passes the check.
        inputs: The number of inputs of a function or program.
        depth: The number of hidden layers, if you know it.
        width: The width of the one hidden layer, if you know it.
        max_queries: Never ask for more rows than this.
        timeout: Stop after this many seconds, with the best candidate so far.
        tolerance: Accept any network that matches to this share of the outputs' spread.
        log: Keep every answer in this file, and resume from it.
        partial: Write the best candidate to this file, if none passes the check or on Ctrl-C.
        seed: Chooses the queries.
    """
    for path in (output, partial):
        check_format(path, [_hidden_activation(read.activation)])
    with (
        connect(scheduler) as executor,
        open_source(source, running, read) as (function, size),
        show_progress() as progress,
    ):
        if size is None and inputs is None:
            raise InputError("Say how many inputs the function takes, with --inputs N.")
        if None not in (size, inputs) and size != inputs:
            raise InputError(f"{source} takes {size} inputs, but --inputs is {inputs}.")
        n_inputs = size or inputs or 0
        result, code = outcome_of(
            recover,
            function,
            n_inputs,
            activation=_hidden_activation(read.activation),
            depth=depth,
            width=width,
            box=parse_box(box, n_inputs),
            max_queries=max_queries,
            timeout=timeout,
            tolerance=tolerance,
            log=log,
            executor=executor,
            rng=seed,
            progress=progress,
        )
    text, path = str(result), output if result.success else partial
    if path is None and output is not None:
        text += f"\nNothing was written to {output}. --partial FILE keeps the best candidate."
    files = Writer()
    data = describe(result) | {"output": files.network(path, result.network, dtype)}
    files.plot(plot, result)
    return files.report(text, data | interruption(code), code)


def _hidden_activation(option: str | None) -> str | None:
    """A list with one activation per layer describes a weights file, and hints at nothing."""
    return None if option is None or "," in option.partition("(")[0] or ")," in option else option


def describe(result: Recovery) -> dict[str, Any]:
    return {
        "status": result.status,
        "success": result.success,
        "message": result.message,
        "layout": result.network.layout,
        "widths": result.network.widths,
        "activations": [layer.activation.spec for layer in result.network.layers],
        "gated": isinstance(result.network, GatedBlock),
        "queries": result.queries,
        "floor": result.floor,
        "error": result.error,
        "minimal": result.minimal,
        "identified": result.identified,
        "tolerance": result.tolerance,
    }
