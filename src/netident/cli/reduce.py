"""`netident reduce`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, cast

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
from netident.cli.report import Exit, Report, show_progress
from netident.cli.subjects import open_subject, whole_data
from netident.cli.writing import Writer, check_dtype, check_format_like
from netident.errors import InputError
from netident.files import atomic_path
from netident.formats.checkpoint.tensors import TORCH_SUFFIXES
from netident.formats.dispatch import KERAS_SUFFIXES
from netident.formats.offsets import has_folded_offset
from netident.formats.precision import fits_float32, rounded
from netident.network import FLOAT32, Network
from netident.rewriting.shrinking.routes import reduce, reduce_model
from netident.rewriting.shrinking.storage import (
    copy_file,
    files_with_data,
    unchanged,
    why_larger,
    widest_type,
)
from netident.rewriting.shrinking.subject import Subject
from netident.structure import Reduction
from netident.structure.reducing.gaps import storage_bound
from netident.structure.reducing.reduction import check_against, describe_bound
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
    needs_a_network = any((box, atol is not None, skips, canonical, dtype))
    options: dict[str, Any] = {"exact": exact, "timeout": timeout, "rng": seed}
    is_whole = not needs_a_network and _is_cut_in_place(subject, output, read)
    if is_whole and (editable := _open(subject, read)):
        return _reduce_whole(editable, output, full, options)
    network = subject.network
    formats.check_model_path(output)
    check_format_like(output, network)
    if output is not None:
        check_casts(network)
    region, storing = parse_box(box, network.n_inputs), _Storing(dtype, exact, atol)
    with connect(scheduler) as executor, show_progress() as progress:
        within = partial(reduce, network, box=region, skips=skips, canonical=canonical, **options)
        result = cast(Reduction, within(atol=atol, executor=executor, progress=progress))
        if output is not None and (spare := storing.spare_atol(result)):
            result = cast(Reduction, within(atol=spare, executor=executor, progress=progress))
    if not read.picks_a_part:
        result = replace(result, stored_parameters=subject.stored_parameters)
    text, data = result.describe(None) if full else str(result), _data(result) | {"output": output}
    if output is None:
        return Report(text + "\nAdd -o FILE to write it." * (result.network is not network), data)

    excess = None
    if dtype is None and output.suffix.lower() == model.suffix.lower():
        # A canonical form was asked for in our own spelling, which may take a few more bytes.
        in_bytes = not canonical or result.parameters > result.original_parameters
        excess = why_larger(storing.of(result)[0], model, in_bytes=in_bytes)
    if excess is None:
        return _write_network(result, output, storing, seed, text, data)
    if not (canonical or any(scope.left_out for scope in network.scope)):
        if not result.steps and (copy := _copier(subject, model, read)):
            files = Writer()
            is_written = files.file(output, copy, ", unchanged")
            return files.report(
                text, data | ({"file_bound": 0.0} if is_written else {"output": None})
            )
        if not needs_a_network and (editable := _open(subject, read)):
            note = f"\nThe dense method would leave {result.network.layout}, but {excess}"
            return _reduce_whole(editable, output, full, options, note)
    failure = {"output": None, "error": f"{output} was not written: {excess}"}
    return Report(text, data | failure, Exit.ERROR)


class _Storing(NamedTuple):
    """The options that decide in which type a network is written."""

    dtype: str | None
    exact: bool
    atol: float | None

    def of(self, result: Reduction) -> tuple[Network, float]:
        """The network to write, and its bound. A float32 model stays one where that is allowed."""
        check_dtype(result.network, self.dtype)
        if (narrow := self._in_float32(result)) is not None:
            if self.atol is None or narrow[1] <= self.atol:
                return narrow
            if self.dtype is not None:
                raise InputError(
                    f"In float32 the proved bound is {narrow[1]:.2e}, above --atol. "
                    "Leave out --dtype."
                )
        return result.network, result.bound

    def spare_atol(self, result: Reduction) -> float | None:
        """A smaller `atol` that leaves room for rounding the result, if this one left none."""
        if self.atol is None or (narrow := self._in_float32(result)) is None:
            return None
        spare = self.atol - 2 * (narrow[1] - result.bound)  # Other steps round by about as much.
        return spare if narrow[1] > self.atol and spare > 0 else None

    def _in_float32(self, result: Reduction) -> tuple[Network, float] | None:
        original = result.original
        is_narrow = original.precision.relative >= FLOAT32.relative and fits_float32(original)
        stays = is_narrow and not self.exact and not has_folded_offset(original)
        if self.dtype != "float32" and not (self.dtype is None and stays):
            return None
        stored = rounded(result.network, "float32")
        return stored, result.bound + storage_bound(result.network, stored, result.box)


def _write_network(
    result: Reduction, output: Path, storing: _Storing, seed: int, text: str, data: dict[str, Any]
) -> Report:
    def write(path: Path) -> None:
        nonlocal text
        stored, bound = storing.of(result)
        with atomic_path(path) as scratch:
            formats.save(stored, scratch, dtype=storing.dtype)
            written = formats.load(scratch)
            observed = check_against(result.original, written, bound, result.box, generator(seed))
        data["file_bound"] = bound
        if bound != result.bound:
            rounding = describe_bound(bound, observed, result.box)
            text += f"\nThe file's weights are rounded to float32. {rounding}"

    files, note = Writer(), ", after reading it back and checking it against the original"
    if not files.file(output, write, note):
        data["output"] = None
        files.rescue(output, result.network)
    return files.report(text, data)


def _copier(subject: Subject, model: Path, read: ReadOptions) -> Callable[[Path], None] | None:
    """What writes the model unchanged. None for shards, which one name cannot take."""
    if files_with_data(model) == [model]:
        return partial(copy_file, model)
    editable = _open(subject, read)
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


def _is_cut_in_place(subject: Subject, output: Path | None, read: ReadOptions) -> bool:
    """Unless its dense layers are asked for, or would be written in the same form."""
    side, suffix = subject.side, output and output.suffix.lower()
    if subject.is_keras:
        return suffix in KERAS_SUFFIXES and read.until is None
    if side.kind == "weights" and side.source.is_file():
        own = side.source.suffix.lower()
        if own in TORCH_SUFFIXES and suffix in TORCH_SUFFIXES:
            return True
        # Our own files fold BatchNorm, and hold no 16-bit numbers.
        is_entire = not any(scope.left_out for scope in subject.network.scope)
        would_change = "+" in (read.layers or "") or widest_type(side.source) == 2
        return is_entire and would_change and suffix in (None, own)
    is_converted = side.kind == "onnx" and suffix in _DENSE_FORMATS and subject.has_a_network
    return not (read.picks_a_part or is_converted or subject.keeps_its_form_as_network)


def _open(subject: Subject, read: ReadOptions) -> "Editable | None":
    with show_progress() as progress:
        return subject.open(progress, read.activation, read.layers)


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
