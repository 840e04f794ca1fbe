"""`netident demo`."""

from importlib.resources import as_file, files

from netident.alignment.dense import align
from netident.cli.options import OtherOutput, Output
from netident.cli.recover import describe
from netident.cli.report import Exit, Report
from netident.cli.writing import Writer
from netident.formats import load
from netident.network import Network
from netident.recovery import recover


def digits_network() -> Network:
    """A trained classifier of 8 by 8 images, with pixels from 0 to 16."""
    with as_file(files("netident") / "data" / "digits.npz") as path:
        return load(path)


def run(*, output: Output = None, original: OtherOutput = None) -> Report:
    """Hide a classifier trained on handwritten digits, recover it and show the match.

    Args:
        output: Write the recovered network to this file.
        original: Write the hidden network to this file, to try the other commands on.
    """
    hidden = digits_network()
    result = recover(lambda rows: hidden(rows), hidden.n_inputs)
    assert isinstance(result.network, Network)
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
    writer = Writer()
    writer.network(output, result.network)
    writer.network(original, hidden)
    data = describe(result) | {
        "matched_neurons": match.matched,
        "largest_weight_difference": match.largest_difference,
    }
    return writer.report("\n".join(lines), data, Exit.SUCCESS if result.success else Exit.UNDECIDED)
