"""What a command hands back, and how it reaches the terminal."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, replace
from enum import IntEnum
from pathlib import PurePath
from typing import Any

from netident.display import one_line
from netident.parallel import Heartbeat, Progress
from netident.scope import Scope, merged, qualified

JSON_VERSION = 1

_SCOPES: ContextVar[list[tuple[Scope, ...]]] = ContextVar("scopes of the models read")


class Exit(IntEnum):
    """Exit codes, after those of `diff`."""

    SUCCESS = 0
    DIFFERENT = 1
    ERROR = 2
    UNDECIDED = 3
    INTERRUPTED = 130


@dataclass(frozen=True)
class Report:
    """A command's result: `text` for people, `data` for `--json`."""

    text: str
    data: Mapping[str, Any] = field(default_factory=dict)
    exit: Exit = Exit.SUCCESS

    def as_json(self) -> str:
        return json.dumps(_plain({"version": JSON_VERSION, "exit_code": self.exit, **self.data}))


def note_scope(scope: tuple[Scope, ...]) -> None:
    """Tell the running command's report how much of a model was read."""
    _SCOPES.get([]).append(scope)


def with_scope(command: Callable[[], Report | None]) -> Report | None:
    """Run a command, and limit its report to what it read, unless it has a `scope` of its own."""
    noted: list[tuple[Scope, ...]] = []
    token = _SCOPES.set(noted)
    try:
        report = command()
    finally:
        _SCOPES.reset(token)
    if report is None or not noted or "scope" in report.data:
        return report
    scope = merged(*noted)
    data: dict[str, Any] = {**report.data, "scope": scope}
    if "message" in data:
        data["message"] = qualified(data["message"], scope)
    return replace(report, text=qualified(report.text, scope), data=data)


def _plain(value: Any) -> Any:
    """Make `value` strict JSON, which has neither arrays nor infinities."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Scope):
        value = asdict(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, PurePath) else value


@contextmanager
def show_progress() -> Iterator[Progress]:
    """A progress callback: a spinner on a terminal, otherwise plain lines on stderr."""
    if not sys.stderr.isatty():
        # Longer than a verb's own heartbeat waits, so that no line is repeated by both.
        with Heartbeat(lambda line: print(one_line(line), file=sys.stderr), quiet=2.0) as report:
            yield report
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("") as status:
        yield lambda line: status.update(Text(one_line(line)))
