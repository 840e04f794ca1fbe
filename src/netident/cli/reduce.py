"""`netident reduce`."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from netident import formats
from netident.arrays import DEFAULT_SEED, generator
from netident.cli.cluster import Scheduler, connect
from netident.cli.options import (
    BoxOption,
    Dtype,
    Example,
    OwnOutput,
    ReadOptions,
    check_casts,
    parse_box,
)
from netident.cli.report import Report, show_progress
from netident.cli.subjects import open_subject, whole_data
from netident.cli.writing import Writer, check_dtype, check_format_like
from netident.errors import InputError
from netident.files import atomic_path
from netident.formats.checkpoint.tensors import TORCH_SUFFIXES
from netident.formats.footprint import files_of_model
from netident.formats.offsets import has_folded_offset
from netident.formats.precision import fits_float32, rounded
from netident.network import FLOAT32, Network
from netident.parallel import Progress
from netident.rewriting.shrinking.routes import reduce_model
from netident.rewriting.shrinking.subject import Subject
from netident.structure import Reduction, reduce
from netident.structure.reducing.gaps import storage_bound
from netident.structure.reducing.reduction import DEFAULT_TIMEOUT, check_against, describe_bound
from netident.structure.steps import as_record

if TYPE_CHECKING:
    from netident.rewriting.editable import Editable

Switch = Annotated[bool, Parameter(negative="")]

_DENSE_FORMATS = (".safetensors", ".npz", ".nnet")


def run(
    model: Path,
    *,
    output: OwnOutput = None,
    example: Example = None,
    exact: Switch = False,
    box: BoxOption = None,
    atol: float | None = None,
    skips: Switch = False,
    canonical: Switch = False,
    timeout: float | None = None,
    full: Switch = False,
    dtype: Dtype = None,
    seed: int = DEFAULT_SEED,
    scheduler: Scheduler = None,
    read: ReadOptions = ReadOptions(),
) -> Report:
    """Write the smallest copy of a model that can be shown to compute the same function.

    Args:
        model: A model file, a Hugging Face folder, or a torch module as file.py:name.
        output: Where to write it. A whole model keeps its format, and a dense network can go into
            any .onnx, .safetensors, .npz or .nnet file. Without it, only report.
        exact: Do not merge neurons that differ by the rounding of the stored weights.
        atol: With --box, also merge near-clones while outputs provably move by less than this.
        skips: With --box, remove every always-on neuron, by adding skips past its layer.
        canonical: Give the neurons one order, sign and scale.
        timeout: Seconds for the searches: by default 10, or 120 for a whole model.
        full: List every step, not only the first few.
        seed: For the inputs that are tried.
    """
    subject = open_subject(model, example, read)
    needs_a_network = any((box, atol is not None, skips, canonical, dtype))
    options: dict[str, Any] = {"exact": exact, "timeout": timeout, "rng": seed}
    with show_progress() as progress:
        if not needs_a_network and (editable := _in_its_own_form(subject, output, read, progress)):
            return _reduce_whole(editable, output, full, progress=progress, **options)
    formats.check_model_path(output)
    network = subject.network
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
            timeout=DEFAULT_TIMEOUT if timeout is None else timeout,
            rng=seed,
            executor=executor,
            progress=progress,
        )
    if not read.picks_a_part:
        result = replace(result, stored_parameters=subject.stored_parameters)
    text, data = result.describe(None) if full else str(result), _data(result) | {"output": output}
    if output is None:
        return Report(text + "\nAdd -o FILE to write it." * (result.network is not network), data)
    files, keeps_format = Writer(), output.suffix.lower() == model.suffix.lower()
    is_plain = not (needs_a_network or exact or read.picks_a_part)
    if is_plain and keeps_format and subject.side.kind == "onnx" and _would_grow(result, model):
        with show_progress() as progress:
            editable = subject.open(progress)
            if result.steps:
                return _reduce_whole(editable, output, full, progress=progress, **options)
        is_written = files.file(output, editable.rewritten({}).save, ", unchanged")
        return files.report(text, data | ({"file_bound": 0.0} if is_written else {"output": None}))

    def write(path: Path) -> None:
        nonlocal text
        is_grown = result.parameters > result.original_parameters and subject.is_unrolled
        if is_grown and keeps_format and not (skips or dtype):
            raise InputError(
                "these options unroll it into dense layers, which makes it larger. To write it "
                "all the same, add --dtype float32."
            )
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


def _data(result: Reduction) -> dict[str, Any]:
    plain = ("neurons", "original_parameters", "parameters", "bound", "observed", "minimal")
    return {
        "original_layout": result.original.layout,
        "layout": result.network.layout,
        **{
            key: getattr(result, key) for key in (*plain, "least_neurons", "undecided", "held_back")
        },
        "steps": [{"step": type(step).__name__, **as_record(step)} for step in result.steps],
    }


def _would_grow(result: Reduction, source: Path) -> bool:
    """Our ONNX gives every layer a bias, and may spell out what the original said in brief."""
    parts = (x for x in files_of_model(source) if x.name != "config.json")
    size = sum(x.stat().st_size for x in (source, *parts))
    with tempfile.TemporaryDirectory() as folder:
        formats.save(_as_stored(result, None, False, None)[0], trial := Path(folder, "trial.onnx"))
        return trial.stat().st_size > size


def _in_its_own_form(
    subject: Subject, output: Path | None, read: ReadOptions, progress: Progress
) -> "Editable | None":
    """The model, unless its dense layers are asked for, or would be written in the same form."""
    side, suffix = subject.side, output and output.suffix.lower()
    if side.kind == "weights" and side.source.is_file():
        own = side.source.suffix.lower()
        is_torch = own in TORCH_SUFFIXES and suffix in TORCH_SUFFIXES
        # Our own files fold BatchNorm, and hold no 16-bit numbers.
        is_whole = not any(scope.left_out for scope in subject.network.scope)
        would_change = is_whole and ("+" in (read.layers or "") or subject.is_stored_in_16_bits)
        if not (is_torch or (would_change and suffix in (None, own))):
            return None
        from netident.rewriting.stored import open_stored

        return open_stored(side, activation=read.activation, layers=read.layers)
    is_converted = side.kind == "onnx" and suffix in _DENSE_FORMATS and subject.has_a_network
    if read.picks_a_part or is_converted or subject.keeps_its_form_as_network:
        return None
    return subject.open(progress)


def _reduce_whole(editable: "Editable", output: Path | None, full: bool, **options: Any) -> Report:
    if output is not None:
        editable.check_destination(output)
    result = reduce_model(editable, **options)
    text, files = result.describe(None) if full else str(result), Writer()
    is_written = files.file(output, result.save, "" if result.removed else ", unchanged")
    text += "\nAdd -o to write it." * (output is None and result.removed > 0)
    return files.report(text, {**whole_data(result), "output": output if is_written else None})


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
