"""Live models as functions of float64 rows. They run in their own runtime and precision."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from netident.arrays import Floats
from netident.errors import InputError, import_extra

_ONNX_TYPES = {
    "tensor(float)": np.float32,
    "tensor(double)": np.float64,
    "tensor(float16)": np.float16,
}


def as_function(source: Any) -> Callable[[Floats], Any]:
    """Accept a callable, a torch module or an onnxruntime session."""
    # An object of either library implies that the library is imported already.
    torch, runtime = sys.modules.get("torch"), sys.modules.get("onnxruntime")
    if torch and isinstance(source, torch.nn.Module):
        return TorchFunction(source)
    if runtime and isinstance(source, runtime.InferenceSession):
        return RuntimeFunction(source)
    if not callable(source):
        raise InputError(f"Expected a function of input rows, not a {type(source).__name__}.")
    return source


@dataclass(frozen=True)
class TorchFunction:
    """Runs a module in evaluation mode, and leaves its mode as it was."""

    module: Any

    def __post_init__(self) -> None:
        if any(part.training for part in self.module.modules()):
            import copy

            # A copy, because threads could not share one module whose mode is being switched.
            weights = {id(weight): weight for weight in self.module.parameters()}
            object.__setattr__(self, "module", copy.deepcopy(self.module, weights).eval())

    def __call__(self, rows: Floats) -> Any:
        import torch

        like = next(self.module.parameters(), torch.zeros(0, dtype=torch.float64))
        with torch.no_grad():
            return self.module(torch.from_numpy(rows).to(like)).double().cpu().numpy()


def _open_session(path: Path) -> Any:
    runtime = import_extra("onnxruntime", "runtime")
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    try:
        return runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise InputError(f"onnxruntime cannot open {path}: {error}") from error


class RuntimeFunction:
    """Runs an ONNX model in onnxruntime. A row is all input tensors, flattened and joined."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._session = _open_session(model) if isinstance(model, Path) else model

    @cached_property
    def _ports(self) -> list[tuple[str, list[int], Any]]:
        """Each input's name, shape with -1 for a free batch axis, and type."""
        ports = []
        for port in self._session.get_inputs():
            shape = [size if isinstance(size, int) and size > 0 else -1 for size in port.shape]
            if port.type not in _ONNX_TYPES or -1 in shape[1:]:
                raise InputError(
                    f"Input {port.name!r} is {port.type} of shape {port.shape}. Only real "
                    "tensors whose sizes are fixed, but for the first, can be queried."
                )
            ports.append((port.name, shape, _ONNX_TYPES[port.type]))
        return ports

    @property
    def _sizes(self) -> list[int]:
        return [abs(math.prod(shape)) for _, shape, _ in self._ports]

    @property
    def n_inputs(self) -> int:
        return sum(self._sizes)

    def __call__(self, rows: Floats) -> Floats:
        if all(shape[:1] == [-1] for _, shape, _ in self._ports):
            return self._run(rows)
        return np.concatenate([self._run(row[None]) for row in rows])

    def _run(self, rows: Floats) -> Floats:
        parts = np.split(rows, np.cumsum(self._sizes)[:-1], axis=1)
        feed = {
            name: part.reshape(shape).astype(dtype)
            for (name, shape, dtype), part in zip(self._ports, parts, strict=True)
        }
        outputs = self._session.run(None, feed)
        return np.hstack([output.reshape(len(rows), -1) for output in outputs])

    def __reduce__(self) -> tuple[Any, ...]:
        # A session cannot be pickled; a worker opens its own from the path.
        return RuntimeFunction, (self._model,)
