"""What one call of `align` was asked for."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from netident.alignment.assignment import Moves
from netident.formats.data import Data, Rows, count_rows
from netident.parallel import Progress, deadline_after

_LONG_SEARCH = 60.0
"""Seconds. Without a limit, whoever only asks whether two large models are related would wait for
many minutes for an order that they do not need."""


@dataclass(frozen=True)
class AlignOptions:
    moves: Moves
    pad: bool
    data: Data | None
    timeout: float | None
    progress: Progress
    rearrange: bool = True

    def __post_init__(self) -> None:
        deadline_after(self.timeout)  # Refuses a bad one before any model is opened.

    @cached_property
    def deadline(self) -> float:
        """The clock starts at its first use, so that opening large models does not use it up."""
        return deadline_after(self.timeout)

    def started(self) -> "AlignOptions":
        self.deadline  # noqa: B018
        return self

    @property
    def lineage_timeout(self) -> float | None:
        """The search gets the other half."""
        return self.timeout / 2 if self.timeout and self.rearrange else self.timeout

    def for_a_long_search(self) -> "AlignOptions":
        return self if self.timeout else replace(self, timeout=_LONG_SEARCH)

    def batches(self, size: int) -> Iterator[Rows]:
        """Of the data: the first, and as many more as there is time for."""
        assert self.data is not None
        done, deadline = 0, self.deadline
        for rows in self.data.batches(size):
            if done and time.time() > deadline:
                return
            self.progress(f"Running both models on the data, from row {done + 1:,}")
            yield rows
            done += count_rows(rows)

    def notes_on_time(self) -> tuple[str, ...]:
        """To be asked as soon as the search has ended."""
        lost = "a closer order may exist" if self.data is None else "some rows may be unused"
        note = f"The time limit of {self.timeout or 0:g} s ended the search, so {lost}."
        return (f"{note} Raise the timeout.",) * (time.time() > self.deadline)
