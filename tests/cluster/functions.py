"""Functions that workers can import, and that leave traces in a folder."""

import os
import signal
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.cluster.local import eventually
from tests.support.networks import random_network

NETWORK = random_network((4, 2, 1), rng=3)


def row_by_row(rows):
    """Rounds each row the same way in any batch."""
    return np.concatenate([NETWORK(row[None].copy()) for row in rows])


class Heavy:
    """A model of 8 MB that notes each time it is pickled and unpickled."""

    def __init__(self, folder):
        self.folder, self.ballast = folder, np.zeros(1 << 20)

    def __getstate__(self):
        (self.folder / f"packed-{uuid.uuid4()}").touch()
        return self.__dict__

    def __setstate__(self, state):
        self.__dict__ = state
        (self.folder / f"unpacked-{uuid.uuid4()}").touch()

    def __call__(self, rows):
        return rows[:, 0]


@dataclass
class DiesOnce:
    """Kills the process that first gets a far row."""

    folder: Path

    def __call__(self, rows):
        if np.abs(rows).max() > 1e3:
            try:
                (self.folder / "died").touch(exist_ok=False)
            except FileExistsError:
                pass
            else:
                os.kill(os.getpid(), signal.SIGKILL)
        return row_by_row(rows)


@dataclass
class Stumbles:
    """Notes the rows it answers. Row 0 fails or interrupts, once five others are answered."""

    folder: Path
    interrupt: int | None = None

    def __call__(self, rows):
        (number,) = rows[:, 0]
        if number == 0 and not (self.folder / "stumbled").exists():
            eventually(lambda: len(self.answered()) >= 5)
            (self.folder / "stumbled").touch()
            if self.interrupt is None:
                raise RuntimeError("out of credit")
            os.kill(self.interrupt, signal.SIGINT)
        time.sleep(0.03)
        (self.folder / f"{number:.0f}.{uuid.uuid4()}.row").touch()
        return 2 * rows

    def answered(self):
        return sorted(int(path.name.split(".")[0]) for path in self.folder.glob("*.row"))


class AwkwardError(Exception):
    def __init__(self, text, code):
        super().__init__(f"{text} ({code})")
        self.lock = threading.Lock()


def raises_awkwardly(_):
    raise AwkwardError("licence expired", 7)


def exits(_):
    raise SystemExit(5)


class CannotArrive:
    def __reduce__(self):
        return __import__, ("module_of_the_client",)

    def __call__(self, rows):
        return rows
