"""Assertions for other people's test suites."""

from typing import Any

from netident.comparison import Verdict
from netident.display import printable
from netident.routing.routes import AnyComparison, compare


def assert_equivalent(a: Any, b: Any, **options: Any) -> AnyComparison:
    """Fail, with the explanation, unless two models are shown to be equivalent.

    UNDECIDED fails too. The models and the options are those of `netident.compare`.
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    result = compare(a, b, **options)
    if result.verdict is not Verdict.EQUIVALENT:
        raise AssertionError(printable(str(result)))
    return result
