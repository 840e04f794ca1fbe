"""Long-running work: spreading it over an executor, and reporting its progress."""

from collections.abc import Callable
from typing import TypeAlias

from netident.parallel.backends import WorkerError
from netident.parallel.job import Job, spread
from netident.parallel.pacing import Heartbeat, deadline_after, time_left

__all__ = [
    "Heartbeat",
    "Job",
    "Progress",
    "WorkerError",
    "deadline_after",
    "silent",
    "spread",
    "time_left",
]

Progress: TypeAlias = Callable[[str], None]
"""Receives one short line each time the work moves on."""


def silent(_: str) -> None:
    """The default progress callback."""
