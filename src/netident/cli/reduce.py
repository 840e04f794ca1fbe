"""`netident reduce`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from netident import formats
from netident.arrays import DEFAULT_SEED, generator
from netident.cli.cluster import Scheduler, connect
from netident.cli.options import BoxOption, Dtype, Output, ReadOptions, check_casts, parse_box
from netident.cli.report import Report, show_progress
from netident.cli.writing import Writer, check_dtype, check_format_like
from netident.errors import InputError
from netident.files import atomic_path
from netident.formats.offsets import has_folded_offset
from netident.formats.precision import fits_float32, rounded
from netident.network import FLOAT32, Network
from netident.structure import Reduction, reduce
from netident.structure.reducing.gaps import storage_bound
from netident.structure.reducing.reduction import check_against, describe_bound
from netident.structure.steps import as_record

Switch = Annotated[bool, Parameter(negative="")]


def run(
    model: Path,
    *,
    output: Output = None,
    exact: Switch = False,
    box: BoxOption = None,
    atol: float | None = None,
    skips: Switch = False,
    canonical: Switch = False,
    timeout: float = 10.0,
    full: Switch = False,
    dtype: Dtype = None,
    seed: int = DEFAULT_SEED,
    scheduler: Scheduler = None,
    read: ReadOptions = ReadOptions(),
) -> Report:
    """Write the smallest copy of a model that can be shown to compute the same function.

    Args:
        model: An ONNX, Keras, safetensors, PyTorch, npz or .nnet file.
        output: The .onnx, .safetensors, .npz or .nnet file to write. Without it, only report.
        exact: Do not merge neurons that differ by the rounding of the stored weights.
        atol: With --box, also merge near-clones while outputs provably move by less than this.
        skips: With --box, remove every always-on neuron, by adding skips past its layer.
        canonical: Give the neurons one order, sign and scale.
        timeout: Seconds for the integer programs and subset-sum searches.
        full: List every step, not only the first few.
        seed: For the inputs that are tried.
    """
    network = read.load(model)
    check_format_like(output, network)
    if output is not None:
        check_casts(network)
    with connect(scheduler) as executor, show_progress() as progress:
        result = reduce(
            network,
            exact=exact,
            box=parse_box(box, network.n_inputs),
            atol=atol,
            skips=skips,
            canonical=canonical,
            timeout=timeout,
            rng=seed,
            executor=executor,
            progress=progress,
        )
    text = result.describe(None) if full else str(result)
    data = {
        "original_layout": network.layout,
        "layout": result.network.layout,
        "neurons": result.neurons,
        "parameters": result.network.n_parameters,
        "steps": [{"step": type(step).__name__, **as_record(step)} for step in result.steps],
        "bound": result.bound,
        "observed": result.observed,
        "minimal": result.minimal,
        "least_neurons": result.least_neurons,
        "undecided": result.undecided,
        "held_back": result.held_back,
        "output": output,
    }
    if output is None:
        return Report(text + "\nAdd -o FILE to write it." * (result.network is not network), data)
    files = Writer()

    def write(path: Path) -> None:
        nonlocal text
        stored, bound = _as_stored(result, dtype, exact, atol)
        with atomic_path(path) as scratch:
            formats.save(stored, scratch, dtype=dtype)
            written = formats.load(scratch)
            observed = check_against(network, written, bound, result.box, generator(seed))
        data["file_bound"] = bound
        if bound != result.bound:
            rounding = describe_bound(bound, observed, result.box)
            text += f"\nThe file's weights are rounded to float32. {rounding}"

    if not files.file(
        output, write, ", after reading it back and checking it against the original"
    ):
        data["output"] = None
        files.rescue(output, result.network)
    return files.report(text, data)


def _as_stored(
    result: Reduction, dtype: str | None, exact: bool, atol: float | None
) -> tuple[Network, float]:
    """The network to write, and its bound. A float32 model stays one where the options allow."""
    original = result.original
    narrow = original.precision.relative >= FLOAT32.relative and fits_float32(original)
    check_dtype(result.network, dtype)
    if dtype == "float32" or (
        dtype is None and narrow and not exact and not has_folded_offset(original)
    ):
        stored = rounded(result.network, "float32")
        bound = result.bound + storage_bound(result.network, stored, result.box)
        if atol is None or bound <= atol:
            return stored, bound
        if dtype is not None:
            raise InputError(
                f"In float32 the proved bound is {bound:.2e}, above --atol. Leave out --dtype."
            )
    return result.network, result.bound
