"""`netident demo`."""

from importlib.resources import as_file, files
from pathlib import Path

from netident.cli.recover import Output, describe
from netident.cli.report import Exit, Report
from netident.comparison import align
from netident.files import check_distinct
from netident.formats import load, save
from netident.network import Network
from netident.recovery import recover


def digits_network() -> Network:
    """A trained classifier of 8 by 8 images, with pixels from 0 to 16."""
    with as_file(files("netident") / "data" / "digits.npz") as path:
        return load(path)


def run(*, output: Output = None, original: Path | None = None) -> Report:
    """Hide a classifier trained on handwritten digits, recover it and show the match.

    Args:
        output: Write the recovered network to this file.
        original: Write the hidden network to this file, to try the other commands on.
    """
    check_distinct([], [output, original])
    hidden = digits_network()
    result = recover(lambda rows: hidden(rows), hidden.n_inputs)
    match = align(hidden, result.network)
    lines = [
        f"Hid a trained digit classifier, {hidden}, behind a function.",
        "Only that function and its number of inputs were handed over.",
        "",
        str(result),
        "",
        "Against the hidden weights, which were not seen until now:",
        str(match),
    ]
    for network, path in ((result.network, output), (hidden, original)):
        if path is not None:
            save(network, path)
            lines.append(f"Wrote {path}.")
    data = describe(result) | {
        "matched_neurons": match.matched,
        "largest_weight_difference": match.largest_difference,
    }
    return Report("\n".join(lines), data, Exit.SUCCESS if result.success else Exit.UNDECIDED)
