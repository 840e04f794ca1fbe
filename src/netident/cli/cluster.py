"""The `--scheduler` option."""

import logging
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Annotated

from cyclopts import Parameter

from netident.errors import InputError, import_extra

Scheduler = Annotated[
    str | None, Parameter(help="Address of a Dask scheduler to spread the work over.")
]

_EXAMPLE = "as in tcp://127.0.0.1:8786"


@contextmanager
def connect(scheduler: str | None) -> Iterator[Executor | None]:
    if scheduler is None:
        yield None
        return
    # Given no address, Dask would pick a cluster itself.
    if not scheduler.strip():
        raise InputError(f"--scheduler needs an address, {_EXAMPLE}.")
    distributed = import_extra("distributed", "cluster")
    from netident.parallel.dask import patience

    # The client logs a page of traceback for a lost scheduler, which we report in one line.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    seconds = patience()
    try:
        client = distributed.Client(scheduler, timeout=seconds, set_as_default=False)
    except Exception as error:
        raise InputError(
            f"Found no Dask scheduler at {scheduler}: {error}. Give the address that "
            f"`dask scheduler` prints, {_EXAMPLE}."
        ) from error
    with client:
        yield client.get_executor()
