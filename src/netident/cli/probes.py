"""`netident probes`."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from netident import probing
from netident.arrays import DEFAULT_SEED
from netident.cli.cluster import Scheduler, connect
from netident.cli.options import BoxOption, Plot, ReadOptions, parse_box
from netident.cli.protection import Writes
from netident.cli.report import Exit, Report, show_progress
from netident.cli.writing import Writer
from netident.errors import InputError
from netident.parallel import deadline_after, time_left
from netident.probing.building import DesignName


def run(
    model: Path,
    /,
    *,
    output: Annotated[Path | None, Writes.PROBES, Parameter(alias="-o")] = None,
    design: DesignName | None = None,
    box: BoxOption = None,
    points: Annotated[Path | None, Writes.TABLE] = None,
    expected: Annotated[Path | None, Writes.TABLE] = None,
    within: float = 1e-6,
    timeout: float | None = None,
    plot: Plot = None,
    seed: int = DEFAULT_SEED,
    scheduler: Scheduler = None,
    read: ReadOptions = ReadOptions(),
) -> Report:
    """Build the few inputs that pin a model down, and say what matching them shows.

    The expected outputs can give the weights away, so guard the probe file like the model.

    Args:
        model: The model file.
        output: The probe file to write, for netident verify.
        design: By default lines for one ReLU layer, random for analytic activations, and
            otherwise boundaries.
        points: Export the inputs to this .npy or .csv file.
        expected: Export the expected outputs to this .npy or .csv file.
        within: Report how far weights could move while outputs stay within this.
        timeout: Seconds. The design boundaries then has fewer points. The others are left
            unwritten, with exit code 3.
        seed: For the random choices.
    """
    if not 0 < within < math.inf:
        raise InputError(f"--within is a positive number, not {within}.")
    deadline = deadline_after(timeout)
    network = read.load(model)
    with show_progress() as progress, connect(scheduler) as executor:
        result = probing.probes(
            network,
            design=design,
            box=parse_box(box, network.n_inputs),
            timeout=timeout,
            rng=seed,
            executor=executor,
            progress=progress,
        )
        if result.timed_out and result.stored is None:
            message = (
                f"Ran out of time while computing the outputs of {result.size:,} probes, so "
                "nothing was written. Raise --timeout, or take fewer with --design boundaries."
            )
            return Report(message, {"message": message, "timed_out": True}, Exit.UNDECIDED)
        progress("Bounding the sensitivity")
        sensitivity = result.sensitivity(within, timeout=time_left(deadline))
        files = Writer()
        writers = {
            output: result.save,
            points: result.export_points,
            expected: result.export_outputs,
        }
        for path in filter(None, writers):
            progress(f"Writing {path}")
            files.file(path, writers[path])
        files.plot(plot, result)

    advice = "" if output or points or expected else "\nAdd -o FILE to save them."
    data = {
        "design": result.design,
        "size": result.size,
        "strength": result.strength,
        "guarantee": result.guarantee,
        "rival_width": result.rival_width,
        "dtype": result.dtype,
        "unreached": [neuron._asdict() for neuron in result.unreached],
        "sensitivity": asdict(sensitivity),
        "timed_out": result.timed_out,
        "files": files.written,
    }
    code = Exit.UNDECIDED if result.strength is probing.Strength.NONE else Exit.SUCCESS
    return files.report(f"{result}\n{sensitivity}{advice}", data, code)
