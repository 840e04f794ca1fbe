"""Keeping a module's elementwise steps, so that `x * sigmoid(x)` and its like can be recognised."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from netident.formats.tracing import Signal, Traced, Tracer, gates
from netident.formats.tracing.signal import as_floats

_OPERATORS = {name.lower(): name for name in gates.ELEMENTWISE - {"Where", "Greater", "Softplus"}}


class KnownOperand(NamedTuple):
    """A computed tensor. It has no value if it is only part of a spelling, as `x**3` is."""

    key: str
    value: Traced | None


@dataclass(eq=False)
class RecordedCall:
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Spellings:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._values: dict[str, Any] = {}
        self._producers: dict[str, RecordedCall] = {}
        self._order: dict[RecordedCall, int] = {}

    def add_step(
        self, name: str, operands: Iterable[KnownOperand | np.ndarray], keywords: Mapping[str, Any]
    ) -> RecordedCall | None:
        """Note a call of an ATen operator, unless it cannot be part of a spelling."""
        operator = _OPERATORS.get("sub" if name == "rsub" else name)
        if operator is None or keywords:
            return None
        keys = tuple(map(self._note, operands))
        step = RecordedCall(operator, keys[::-1] if name == "rsub" else keys, ())
        self._order[step] = len(self._order)
        self.set_result(step, f"step {len(self._order)}")
        return step

    def set_result(self, step: RecordedCall, key: str) -> None:
        step.outputs = (key,)
        self._producers[key] = step

    def recognise(self, step: RecordedCall, name: str) -> Signal | None:
        match = gates.recognise(step, self._values, self._producers, self._order)
        if match is None:
            return None
        return self._tracer.activate(match.root * match.inner, match.activation, name) * match.outer

    def _note(self, operand: KnownOperand | np.ndarray) -> str:
        if not isinstance(operand, KnownOperand):
            # In float64 a number is taken as it stands, and not for an ideal constant near it.
            number = as_floats(operand) if operand.size == 1 else operand
            operand = KnownOperand(f"constant {len(self._values)}", number)
        self._values[operand.key] = operand.value
        return operand.key
