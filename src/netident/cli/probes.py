"""`netident probes`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from netident import probing
from netident.arrays import DEFAULT_SEED
from netident.cli.cluster import Scheduler, connect
from netident.cli.options import BoxOption, Plot, ReadOptions, parse_box
from netident.cli.report import Exit, Report, show_progress
from netident.files import check_distinct
from netident.plots import check_plot_path
from netident.plots import plot as draw
from netident.probing.building import DesignName
from netident.probing.storage import check_export_path, check_probe_path


def run(
    model: Path,
    /,
    *,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    design: DesignName | None = None,
    box: BoxOption = None,
    points: Path | None = None,
    expected: Path | None = None,
    within: float = 1e-6,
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
        seed: For the random choices.
    """
    check_distinct([model], [output, points, expected, plot])
    check_plot_path(plot)
    for path, check in [
        (output, check_probe_path),
        (points, check_export_path),
        (expected, check_export_path),
    ]:
        if path is not None:
            check(path)
    network = read.load(model)
    with show_progress() as progress, connect(scheduler) as executor:
        result = probing.probes(
            network,
            design=design,
            box=parse_box(box, network.n_inputs),
            rng=seed,
            executor=executor,
            progress=progress,
        )
        sensitivity = result.sensitivity(within)
        writers = {
            output: result.save,
            points: result.export_points,
            expected: result.export_outputs,
            plot: lambda path: draw(result, path),
        }
        written = [path for path in writers if path is not None]
        for path in written:
            progress(f"writing {path}")
            writers[path](path)

    closing = f"Wrote {', '.join(map(str, written))}." if written else "Add -o FILE to save them."
    data = {
        "design": result.design,
        "size": result.size,
        "strength": result.strength,
        "guarantee": result.guarantee,
        "rival_width": result.rival_width,
        "dtype": result.dtype,
        "unreached": [neuron._asdict() for neuron in result.unreached],
        "sensitivity": asdict(sensitivity),
        "files": written,
    }
    code = Exit.UNDECIDED if result.strength is probing.Strength.NONE else Exit.SUCCESS
    return Report(f"{result}\n{sensitivity}\n{closing}", data, code)
