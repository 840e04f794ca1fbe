"""The check that comes before every command: no file that matters can be written over.

A parameter that names a file to write has a `Writes` in its annotation. Every other argument that
names a file is an input, so a new option is protected without anyone remembering to.
"""

import ast
import filecmp
import os
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass, replace
from enum import Enum
from inspect import BoundArguments, get_annotations
from pathlib import Path

from netident import formats
from netident.cli.report import Report
from netident.errors import InputError
from netident.files import check_destination, check_new_folder, is_same_file, unused_name
from netident.formats.examples import check_example_path
from netident.formats.footprint import check_not_part_of, holds_a_model
from netident.formats.results import holds
from netident.plots import check_plot_path


class Writes(Enum):
    """What an option writes."""

    MODEL = "model"
    REWRITTEN = "rewritten model"
    """In the input's own format, which may be a folder. The command checks the name."""
    PLOT = "plot"
    PROOF = "proof"
    PROBES = "probe file"
    TABLE = "table"
    LOG = "query log"
    WITNESS = "witness"


_FILES_AS_TEXT = ("source", "box")
"""The text options that may name a file. `command` may name several."""
_MAY_HOLD_WEIGHTS = (Writes.MODEL, Writes.REWRITTEN, Writes.TABLE, Writes.WITNESS)


def run_protected(command: Callable[..., Report], bound: BoundArguments) -> Report:
    """The user's own code may read any file, so what a command replaces after it is kept."""
    kinds = {
        name: note
        for name, hint in get_annotations(command, eval_str=True).items()
        for note in getattr(hint, "__metadata__", ())
        if isinstance(note, Writes)
    }
    arguments = bound.arguments.items()
    outputs = [(x, kinds[k]) for k, x in arguments if k in kinds and isinstance(x, Path)]
    others = {k: x for k, x in arguments if k not in kinds}
    _check_outputs(outputs, list(_named_paths(others)))
    at_risk = [x for x, kind in outputs if kind in _MAY_HOLD_WEIGHTS and _runs_code(others)]
    copies = {
        path: Path(shutil.copy2(path, unused_name(path.with_stem(f"{path.stem}.previous"))))
        for path in at_risk
        if path.is_file() and path.stat().st_size
    }
    try:
        report = command(*bound.args, **bound.kwargs)
    finally:
        for path in [x for x, copy in copies.items() if filecmp.cmp(x, copy, shallow=False)]:
            copies.pop(path).unlink()
    lines = (f"\nKept the earlier {path} as {copy}." for path, copy in copies.items())
    return replace(report, text=report.text + "".join(lines))


def _runs_code(arguments: Mapping[str, object]) -> bool:
    """Whether a program or a `module:name` is among them."""
    for name, value in arguments.items():
        if is_dataclass(value) and _runs_code(vars(value)):
            return True
        words = value if isinstance(value, tuple | list) else [value]
        for word in (str(x) for x in words if isinstance(x, str | Path)):
            is_object = ":" in word and word.rpartition(":")[2].partition(".")[0].isidentifier()
            if name == "command" or (is_object and not os.path.exists(word)):
                return True
    return False


def _check_outputs(outputs: list[tuple[Path, Writes]], inputs: list[Path]) -> None:
    """Refuse outputs that cannot be written, or that would replace an input or one another."""
    for position, (path, kind) in enumerate(outputs):
        (check_new_folder if kind is Writes.REWRITTEN and path.is_dir() else check_destination)(
            path
        )
        if any(is_same_file(path, earlier) for earlier, _ in outputs[:position]):
            raise InputError(f"{path} is named twice, so it would be overwritten.")
        for source in inputs:
            _check_not_read(path, source)
        if kind not in (Writes.MODEL, Writes.REWRITTEN) and holds_a_model(path):
            raise InputError(
                f"{path} looks like a model, and would be overwritten by a {kind.value}. "
                "Use another name."
            )
        _check_name(path, kind)
        if kind not in (Writes.MODEL, Writes.REWRITTEN) and not _may_replace(path, kind):
            raise InputError(
                f"{path} exists and is no {kind.value} of netident's, so it is left alone. "
                "Use another name, or delete it first."
            )


def _may_replace(path: Path, kind: Writes) -> bool:
    """A command can be repeated, but a slip in a file's name must cost no other work."""
    if not path.is_file() or not path.stat().st_size:
        return True
    if not holds(path, kind.value):
        return False
    # Matplotlib signs all three formats, which tells a plot from a paper or a photograph.
    return kind is not Writes.PLOT or b"atplotlib" in path.read_bytes()


def _named_paths(arguments: Mapping[str, object]) -> Iterator[Path]:
    for name, value in arguments.items():
        if is_dataclass(value):
            yield from _named_paths(vars(value))
        elif isinstance(value, Path | tuple | list):
            values = [value] if isinstance(value, Path) else value
            for path in (path for path in values if isinstance(path, Path)):
                yield path
                yield from _scripts_of(str(path))
        elif name == "command" and isinstance(value, str):
            with suppress(ValueError):  # Starting the program reports unbalanced quotes.
                yield from _files_among([word.split("=")[-1] for word in shlex.split(value)])
        elif name in _FILES_AS_TEXT and isinstance(value, str):
            yield Path(value)
            yield from _scripts_of(value)


def _scripts_of(source: str) -> Iterator[Path]:
    """The file behind `file.py:name` or `module:name`."""
    place = source.rpartition(":")[0]
    module = place.replace(".", "/")
    return _files_among([place, f"{module}.py", f"{module}/__init__.py"] if place else [])


def _files_among(names: list[str]) -> Iterator[Path]:
    for name in names:
        with suppress(OSError, ValueError):  # Not every word is short enough to be a name.
            if Path(name).is_file():
                yield Path(name)


def _check_not_read(output: Path, source: Path) -> None:
    is_script = source.suffix == ".py" and output.exists()
    check_not_part_of(output, source, _mentioned_in(source) if is_script else None)


def _mentioned_in(script: Path) -> Iterator[Path]:
    """The files that a script's strings could name, such as the weights that it loads."""
    try:
        tree = ast.parse(script.read_bytes())
    except (OSError, SyntaxError, ValueError):  # Importing it reports the cause.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from (Path(node.value), script.parent / node.value)


def _check_name(path: Path, kind: Writes) -> None:
    if kind is Writes.MODEL:
        formats.check_model_path(path)
    elif kind is Writes.PLOT:
        check_plot_path(path)
    elif kind is Writes.WITNESS:
        check_example_path(path)
    elif kind in (Writes.PROBES, Writes.TABLE):
        from netident.probing.storage import check_export_path, check_probe_path

        (check_probe_path if kind is Writes.PROBES else check_export_path)(path)
