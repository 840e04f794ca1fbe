"""What `recover` and `fit` share: a result even after Ctrl-C, and its exit code."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from netident.cli.report import Exit
from netident.network.outcome import Interrupted, Recovery

Options = ParamSpec("Options")
Result = TypeVar("Result", bound=Recovery)


def outcome_of(
    verb: Callable[Options, Result], *args: Options.args, **kwargs: Options.kwargs
) -> tuple[Result, Exit]:
    try:
        result = verb(*args, **kwargs)
    except Interrupted as stop:
        return cast(Result, stop.result), Exit.INTERRUPTED
    return result, Exit.SUCCESS if result.success else Exit.UNDECIDED


def interruption(code: Exit) -> dict[str, str]:
    """As for every command, `error` in the JSON then names the cause."""
    return {"error": "interrupted"} if code is Exit.INTERRUPTED else {}
