"""What one call of `align` was asked for."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from netident.alignment.assignment import Moves
from netident.formats.data import Data, Rows, count_rows
from netident.parallel import Progress, deadline_after


@dataclass(frozen=True)
class AlignOptions:
    moves: Moves
    pad: bool
    data: Data | None
    timeout: float | None
    progress: Progress

    def __post_init__(self) -> None:
        deadline_after(self.timeout)  # Refuses a bad one before any model is opened.

    @cached_property
    def deadline(self) -> float:
        """The clock starts with the search, so that opening large models does not use it up."""
        return deadline_after(self.timeout)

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
        return (f"The time limit ended the search, so {lost}.",) * (time.time() > self.deadline)
