"""Running a witness through the model's own file, as it would be deployed."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from netident.arrays import Floats
from netident.errors import InputError
from netident.formats.records import ClassifierSignature
from netident.network import Box, Network, Port


class OnnxRuntime:
    """The ONNX file that a network was read from, run on one sample at a time."""

    def __init__(self, path: Path, network: Network) -> None:
        assert network.signature is not None
        self.path, self.signature = path, network.signature
        self.sizes = network.n_inputs, network.n_outputs

    @staticmethod
    def of(path: Path | None, network: Network) -> "OnnxRuntime | None":
        is_onnx = path is not None and path.suffix.lower() == ".onnx" and network.signature
        if path is None or not (is_onnx and find_spec("onnxruntime")):
            return None
        return OnnxRuntime(path, network)

    @cached_property
    def _runner(self) -> Any:
        from netident.formats.onnx.whole.runtime import ReferenceRunner, open_runner

        with suppress(InputError):  # The verdict then claims no replay.
            runner = open_runner(self.path, deployed=True)
            return None if isinstance(runner, ReferenceRunner) else runner
        return None

    @cached_property
    def _literal_runner(self) -> Any:
        from netident.formats.onnx.whole.runtime import ReferenceRunner

        with suppress(Exception):  # It lacks some operators, and says so in many ways.
            return ReferenceRunner(self.path)
        return None

    def __call__(self, point: Floats) -> Floats | None:
        """The row of outputs. None if onnxruntime cannot give it."""
        return self._run(self._runner, point)

    def in_own_types(self, point: Floats) -> Floats | None:
        """The same from ONNX's reference evaluator. On a CPU, onnxruntime widens float16."""
        return self._run(self._literal_runner, point)

    def _run(self, runner: Any, point: Floats) -> Floats | None:
        shapes = [_shape(port) for port in self.signature.inputs]
        sizes = [math.prod(shape) for shape in shapes]
        if runner is None or sum(sizes) % self.sizes[0]:
            return None
        batch = sum(sizes) // self.sizes[0]  # Some files fix a batch of more than one.
        parts = np.split(point, np.cumsum(sizes)[:-1] // batch)
        feeds = {
            port.name: np.tile(part, batch).reshape(shape).astype(port.dtype)
            for port, part, shape in zip(self.signature.inputs, parts, shapes, strict=True)
        }
        labels = self.signature.labels if isinstance(self.signature, ClassifierSignature) else None
        names = [port.name for port in self.signature.outputs]
        # It has an exception class for each status. A network that is a part of its file lacks
        # the file's inputs or outputs.
        with suppress(Exception):
            results = runner(feeds)
            if labels is not None and labels.map_name:
                return np.array([results[labels.map_name][0][name] for name in labels.classes])
            rows = [np.reshape(results[name], (batch, -1))[0] for name in names]
            return np.concatenate(rows).astype(np.float64).reshape(self.sizes[1])
        return None


Runtimes = Sequence[OnnxRuntime | None]


def _shape(port: Port) -> list[int]:
    return [size if isinstance(size, int) and size > 0 else 1 for size in port.shape]


def run_as_deployed(
    networks: Sequence[Network], runtimes: Runtimes, point: Floats
) -> tuple[list[Floats], str]:
    """Both models' outputs, and the names of those that ran in onnxruntime."""
    found = [None if runtime is None else runtime(point) for runtime in runtimes]
    outputs = [x(point) if row is None else row for x, row in zip(networks, found, strict=True)]
    names = [name for name, row in zip("AB", found, strict=True) if row is not None]
    return outputs, " and ".join(names)


def may_differ_as_deployed(networks: Sequence[Network], runtimes: Runtimes) -> bool:
    """Whether onnxruntime can show a difference that the networks' functions do not have."""
    files = (x for x, runtime in zip(networks, runtimes, strict=True) if runtime)
    return any(x.runs_coarsely or x.cast or x.is_quantised for x in files)


def as_float32(points: Floats, box: Box | None) -> Floats:
    """Most runtimes take float32, so prefer points that they can be given exactly."""
    short = points.astype(np.float32)
    if box is not None:
        short = np.where(short < box.low, np.nextafter(short, np.float32(np.inf)), short)
        short = np.where(short > box.high, np.nextafter(short, np.float32(-np.inf)), short)
    points = np.where(np.isfinite(short), short, points)
    points = points if box is None else box.clip(points)
    return points[np.isfinite(points).all(axis=1)]
