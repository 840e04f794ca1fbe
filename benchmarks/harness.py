"""What a benchmark case is, and how one is measured."""

import importlib
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

SHARED = Path(__file__).parents[2] / "shared"
"""Reference networks that may lie beside the checkout."""


class UnavailableError(Exception):
    """A case needs a file or a rival that this machine lacks."""


@dataclass(frozen=True)
class Case:
    """One measurement, taken in a process of its own. Listing cases must cost nothing.

    Attributes:
        prepare: Given a scratch folder, builds the inputs and returns the job. Only the job is
            timed. It returns figures by name (`queries`, `error`, ...), and raises on a wrong
            answer. A figure that is a function is called after the clock has stopped.
        targets: Upper limits by figure name, `seconds` and `megabytes` included.
        rivals: By name, `prepare` functions that do the same job with another tool.
        repeats: The fastest of this many runs is reported.
        slow: Left out unless `--slow` is given.
    """

    name: str
    prepare: Callable[[Path], Callable[[], Mapping | None]]
    targets: Mapping[str, float] = field(default_factory=dict)
    rivals: Mapping[str, Callable[[Path], Callable[[], Mapping | None]]] = field(
        default_factory=dict
    )
    repeats: int = 3
    slow: bool = False


def shared(relative):
    if not (SHARED / relative).exists():
        raise UnavailableError(f"needs ../shared/{relative}")
    return SHARED / relative


def require(module):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(f"needs {module}") from error


def checkpoint(name):
    return Path(require("huggingface_hub").hf_hub_download(name, "model.safetensors"))


def command(*arguments, expect=0):
    """A job that runs the command line as a whole process."""

    def job():
        tokens = [sys.executable, "-m", "netident", *map(str, arguments)]
        done = subprocess.run(tokens, capture_output=True, text=True)
        if done.returncode != expect:
            raise RuntimeError(f"exit code {done.returncode}: {done.stdout}{done.stderr}")

    return job


def measure(prepare, repeats, folder):
    """Run one job in this process and return its figures."""
    import resource

    def usage():
        return [resource.getrusage(x) for x in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]

    def clocks():
        return time.perf_counter(), sum(x.ru_utime + x.ru_stime for x in usage())

    job = prepare(folder)
    runs = []
    for _ in range(repeats):
        start = clocks()
        figures = job() or {}
        runs.append([after - before for before, after in zip(start, clocks(), strict=True)])
    wall, processor = map(min, zip(*runs, strict=True))
    kilobytes = max(x.ru_maxrss for x in usage())
    figures = {name: value() if callable(value) else value for name, value in figures.items()}
    return {"seconds": wall, "CPU seconds": processor, "megabytes": kilobytes / 1024, **figures}


def all_cases(module):
    return list(getattr(importlib.import_module(f"benchmarks.{module}"), "cases", tuple)())


def measure_here(module, index, rival):
    case = all_cases(module)[index]
    with tempfile.TemporaryDirectory() as folder:
        return measure(case.rivals[rival] if rival else case.prepare, case.repeats, Path(folder))


def measure_alone(module, index, rival=None):
    """Figures, or the reason for having none. A new process keeps peak memory the case's own."""
    # A spawned process would inherit the runner's peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        try:
            return pool.submit(measure_here, module, index, rival).result()
        except UnavailableError as error:
            return f"skipped: {error}"
        except Exception as error:
            return f"FAILED: {error!r}"[:300]
