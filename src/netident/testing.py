"""Assertions for other people's test suites."""

import os
from pathlib import Path

from netident.checkpoints.pair import blame_header
from netident.checkpoints.weights import (
    CheckpointComparison,
    are_whole_checkpoints,
    compare_checkpoints,
)
from netident.comparison import Comparison, Verdict, compare
from netident.comparison.deciding import DEFAULT_TIMEOUT
from netident.display import printable
from netident.files import PathLike
from netident.formats import load
from netident.network import BoxLike, Network


def assert_equivalent(
    a: Network | PathLike,
    b: Network | PathLike,
    *,
    box: BoxLike | None = None,
    atol: float | None = None,
    exact: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Comparison | CheckpointComparison:
    """Fail, with the explanation, unless two networks or model files are proved equivalent.

    UNDECIDED fails too. The options are those of `netident.compare`. Two whole checkpoints pass
    only if all their tensors and settings are equal.
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    paths = [Path(x) if isinstance(x, str | os.PathLike) else None for x in (a, b)]
    if paths[0] and paths[1] and are_whole_checkpoints(paths[0], paths[1]):
        result = compare_checkpoints(paths[0], paths[1])
        if result.verdict is not Verdict.EQUIVALENT:
            raise AssertionError(printable(str(result)))
        return result
    first, second = (load(x) if isinstance(x, str | os.PathLike) else x for x in (a, b))
    comparison = compare(first, second, box=box, atol=atol, exact=exact, timeout=timeout)
    if comparison.verdict is not Verdict.EQUIVALENT:
        raise AssertionError(printable(str(blame_header(comparison, paths))))
    return comparison
