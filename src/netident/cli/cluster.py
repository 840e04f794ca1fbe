"""The `--scheduler` option."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Annotated

from cyclopts import Parameter

from netident.errors import import_extra

Scheduler = Annotated[
    str | None, Parameter(help="Address of a Dask scheduler to spread the work over.")
]


@contextmanager
def connect(scheduler: str | None) -> Iterator[Executor | None]:
    if scheduler is None:
        yield None
        return
    with import_extra("distributed", "cluster").Client(scheduler) as client:
        yield client.get_executor(pure=False)
