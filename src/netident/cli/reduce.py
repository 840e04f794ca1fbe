"""`netident reduce`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from netident import formats
from netident.arrays import DEFAULT_SEED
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
from netident.cli.report import Exit, Report, show_progress
from netident.cli.storing import Storing, write_network
from netident.cli.subjects import open_subject, whole_data
from netident.cli.writing import Writer, check_format_like
from netident.errors import InputError
from netident.rewriting.shrinking.routes import DenseOptions, reduce_dense, reduce_model
from netident.rewriting.shrinking.storage import (
    copy_file,
    files_with_data,
    unchanged,
    why_larger,
)
from netident.rewriting.shrinking.subject import Subject
from netident.structure import Reduction
from netident.structure.steps import as_record

if TYPE_CHECKING:
    from netident.rewriting.editable import Editable

Switch = Annotated[bool, Parameter(negative="")]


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
        output: Where to write it. In the model's own format it is never larger. A dense network
            can also go into any .onnx, .safetensors, .npz or .nnet file. Without it, only report.
        exact: Do not merge neurons that differ by the rounding of the stored weights.
        atol: With --box, also merge near-clones while outputs provably move by less than this.
        skips: With --box, remove every always-on neuron, by adding skips past its layer.
        canonical: Give the neurons one order, sign and scale.
        timeout: Seconds for the searches: by default 10, or 120 for a whole model.
        full: List every step, not only the first few.
        seed: For the inputs that are tried.
    """
    subject = open_subject(model, example, read)
    options: dict[str, Any] = {"exact": exact, "timeout": timeout, "rng": seed}
    dense = DenseOptions(None, atol, skips, canonical)
    may_stay_whole = not (box or dtype or dense.are_given)
    suffix = output.suffix.lower() if output else None
    if may_stay_whole and subject.is_cut_in_place(suffix) and (editable := _open(subject)):
        return _reduce_whole(editable, output, full, options)
    if not may_stay_whole and subject.is_keras and subject.is_cut_in_place(suffix):
        raise InputError(
            f"Cannot write {output} with --box, --atol, --skips, --canonical or --dtype. Leave "
            "them out, or name a file ending in .onnx."
        )
    network = subject.network
    formats.check_model_path(output)
    check_format_like(output, network)
    if output is not None:
        check_casts(network)
    dense = dense._replace(box=parse_box(box, network.n_inputs))
    storing = Storing(dtype, exact, atol)
    with connect(scheduler) as executor, show_progress() as progress:
        reduce = partial(reduce_dense, subject, executor=executor, progress=progress, **options)
        result = reduce(dense=dense)
        if output is not None and (spare := storing.spare_atol(result)):
            result = reduce(dense=dense._replace(atol=spare))
    text, data = result.describe(None) if full else str(result), _data(result) | {"output": output}
    if output is None:
        return Report(text + "\nAdd -o FILE to write it." * (result.network is not network), data)

    excess = None
    if dtype is None and output.suffix.lower() == model.suffix.lower():
        # A canonical form was asked for in our own spelling, which may take a few more bytes.
        in_bytes = not canonical or result.parameters > result.original_parameters
        excess = why_larger(storing.of(result)[0], model, in_bytes=in_bytes)
    if excess is None:
        return write_network(result, output, storing, seed, text, data)
    if not (canonical or any(scope.left_out for scope in network.scope)):
        if not result.steps and (copy := _copier(subject, model)):
            files = Writer()
            is_written = files.file(output, copy, ", unchanged")
            return files.report(
                text, data | ({"file_bound": 0.0} if is_written else {"output": None})
            )
        if may_stay_whole and (editable := _open(subject)):
            note = f"\nThe dense method would leave {result.network.layout}, but {excess}"
            return _reduce_whole(editable, output, full, options, note)
    failure = {"output": None, "error": f"{output} was not written: {excess}"}
    return Report(text, data | failure, Exit.ERROR)


def _copier(subject: Subject, model: Path) -> Callable[[Path], None] | None:
    """What writes the model unchanged. None for shards, which one name cannot take."""
    if files_with_data(model) == [model]:
        return partial(copy_file, model)
    editable = _open(subject)
    return None if editable is None else unchanged(editable).save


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


def _open(subject: Subject) -> "Editable | None":
    with show_progress() as progress:
        return subject.open(progress)


def _reduce_whole(
    editable: "Editable", output: Path | None, full: bool, options: dict[str, Any], note: str = ""
) -> Report:
    if output is not None:
        editable.check_destination(output)
    with show_progress() as progress:
        result = reduce_model(editable, progress=progress, **options)
    text, files = result.describe(None) if full else str(result), Writer()
    is_written = files.file(output, result.save, "" if result.removed else ", unchanged")
    text += "\nAdd -o to write it." * (output is None and result.removed > 0)
    return files.report(
        text + note, {**whole_data(result), "output": output if is_written else None}
    )
