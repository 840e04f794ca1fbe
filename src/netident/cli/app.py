"""The entry point: the list of commands, and the one place where errors become exit codes."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from functools import partial
from inspect import signature
from typing import TextIO

from cyclopts import App, CycloptsError, UnusedCliTokensError

from netident.cli.report import Exit, Report, with_scope
from netident.display import one_line, printable
from netident.errors import InputError, NetidentError

# Each command is the function `run` of the module with its name, imported only when called.
COMMANDS = {
    "demo": "Hide a trained network, recover it and show the match.",
    "recover": "Recover a network from its outputs.",
    "fit": "Find the smallest network that explains a table.",
    "compare": "Prove models equivalent, or find an input where they differ.",
    "align": "Say how two models are related, and rearrange one to match the other.",
    "inspect": "Say what is redundant and what is identifiable in a model.",
    "reduce": "Write the smallest exact copy of a model that can be found.",
    "convert": "Write a model in another format.",
    "probes": "Build the few inputs that pin a model down.",
    "verify": "Run probes against a model, a function or recorded outputs.",
    "twin": "Build a network that agrees on given inputs and differs elsewhere.",
    "activation": "Build an activation under which clone-free networks are identifiable.",
    "amalgam": "Run several models as one, with their identical neurons computed once.",
    "anchor": "Fix inputs of a model and remove what becomes constant.",
}

_HELP = """What a neural network's function says about its weights.

Add --json to any command to get one JSON object.
Exit codes: 0 success or equivalent, 1 different, 2 bad input, 3 undecided.
"""


def _build_app(called: Sequence[str]) -> App:
    app = App(name="netident", help=_HELP, help_format="markdown")
    for position, (name, summary) in enumerate(COMMANDS.items()):
        # The summary spares the overview an import; the called command has its docstring.
        text = None if name in called else summary
        app.command(f"netident.cli.{name}:run", name=name, help=text, sort_key=position)
    return app


def _failure(message: str, code: Exit = Exit.ERROR) -> Report:
    return Report("", {"error": message}, code)


def _call(tokens: Sequence[str]) -> Report | None:
    app = _build_app(tokens[:1])
    try:
        command, bound, _ = app.parse_args(tokens, exit_on_error=False, print_error=False)
    except UnusedCliTokensError as error:
        if error.target is not None and "output" in signature(error.target).parameters:
            raise InputError(f"{error} A file to write is named after -o.") from error
        raise
    if command.__module__.startswith(f"{__package__}."):  # Not --help or --version.
        from netident.cli.protection import run_protected

        return run_protected(command, bound)
    return command(*bound.args, **bound.kwargs)


def _run(tokens: Sequence[str]) -> Report | None:
    try:
        return with_scope(partial(_call, tokens))
    except (NetidentError, CycloptsError, OSError) as error:
        return _failure(str(error))
    except KeyboardInterrupt:
        return _failure("interrupted", Exit.INTERRUPTED)
    except SystemExit as stop:
        if isinstance(stop.__context__, BrokenPipeError):  # The reader of the help has left.
            return Report("")
        return _failure(f"the code being run called exit({stop.code!r})")
    except Exception as error:
        # Python would exit with 1, which reads as "different".
        if os.environ.get("NETIDENT_TRACEBACK"):
            raise
        return _failure(
            f"internal error, {type(error).__name__}: {error}. "
            "Set NETIDENT_TRACEBACK=1 to see where."
        )


def main(argv: Sequence[str] | None = None) -> int:
    tokens = list(sys.argv[1:] if argv is None else argv)
    wants_json = "--json" in tokens
    # Whatever a user's function prints must not end up inside the JSON.
    with redirect_stdout(sys.stderr) if wants_json else nullcontext():
        report = _run([token for token in tokens if token != "--json"])
    if report is None:
        return Exit.SUCCESS
    if wants_json:
        _show(report.as_json(), sys.stdout)
        return report.exit
    text = report.text
    for path in (token.split("=")[-1] for token in tokens if "\n" in token.strip()):
        text = text.replace(path, one_line(path))
    if text:
        _show(printable(text), sys.stdout)
    if "error" in report.data and report.exit in (Exit.ERROR, Exit.INTERRUPTED):
        # An error goes on only in indented items. Any other line break came with a name.
        lines = re.split(r"\n(?=  )", f"netident: {report.data['error']}")
        _show("\n".join(map(one_line, lines)), sys.stderr)
    return report.exit


def _show(text: str, stream: TextIO) -> None:
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would flush again at exit, and fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
