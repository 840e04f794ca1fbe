"""One node as its operator's rule sees it, and the table of rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from netident.formats.onnx.arguments import Arguments
from netident.formats.onnx.compounds import UnsupportedError
from netident.model import Builder, Value

Held: TypeAlias = "Value | np.ndarray | list[Any] | None"
"""A tensor of the program; numbers that need no weight and no input; a sequence; or nothing."""


class Typed(NamedTuple):
    held: Held
    dtype: np.dtype | None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.held is None or isinstance(self.held, list):
            raise UnsupportedError
        return self.held.shape


@dataclass(frozen=True)
class Call(Arguments):
    """`call[k]` is input `k` as a tensor of the program."""

    b: Builder
    operator: str
    opset: int
    inputs: Sequence[Held]
    types: Sequence[np.dtype | None]
    attributes: Mapping[str, Any]
    outputs: Sequence[str]

    def __getitem__(self, place: int) -> Value:
        if (found := self.optional(place)) is None:
            raise ValueError(f"input {place} is missing")
        return found

    def optional(self, place: int) -> Value | None:
        held = self.inputs[place] if place < len(self.inputs) else None
        if isinstance(held, list):
            raise UnsupportedError
        return None if held is None else self.b.value(held)

    @property
    def tensors(self) -> list[Value]:
        return [self[place] for place in range(len(self.inputs))]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def numbers(self, place: int, attribute: str = "") -> np.ndarray | None:
        if attribute in self.attributes:
            return np.asarray(self.attributes[attribute])
        held = self.inputs[place] if place < len(self.inputs) else None
        return self.b.guard(held) if isinstance(held, Value) else held  # type: ignore[return-value]

    @property
    def shape(self) -> tuple[int, ...]:
        held = self.inputs[0]
        return held.shape if isinstance(held, np.ndarray) else self[0].shape

    def require(self, holds: object) -> None:
        if not holds:
            raise UnsupportedError

    def only(self, inputs: Sequence[int] | range, outputs: int = 1) -> None:
        """Require that no other input is given, and no further output is asked for."""
        self.require(all(x is None or k in inputs for k, x in enumerate(self.inputs)))
        self.require(not any(self.outputs[outputs:]))


OnnxRule: TypeAlias = Callable[[Call], Any]
RULES: dict[str, OnnxRule] = {}
"""By operator, with its domain in front unless that is the standard one."""


def rule(*operators: str) -> Callable[[OnnxRule], OnnxRule]:
    def register(function: OnnxRule) -> OnnxRule:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register
