"""Long-running work: spreading it over an executor, and reporting its progress."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeAlias, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

Progress: TypeAlias = Callable[[str], None]
"""Receives one short line each time the work moves on."""

MAX_PENDING = 64


def silent(_: str) -> None:
    """The default progress callback."""


def spread(
    function: Callable[[Item], Result], items: Iterable[Item], executor: Executor | None
) -> Iterator[Result]:
    """Map `function` over `items` in order, in process when there is no executor.

    Unlike `Executor.map`, this draws `items` lazily, so that their memory stays bounded.
    """
    if executor is None:
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) >= MAX_PENDING:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
