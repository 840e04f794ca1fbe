"""One call of an ATen operator, and the table of rules that lower such calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from netident.formats.aten.memory import kind_of, layout_of, numbers_of
from netident.formats.live.torch_arrays import as_tensor
from netident.formats.live.torch_shadow import tensors_in, written_by
from netident.model import Builder, Operand, Value

AtenRule: TypeAlias = Callable[..., "Operand | Sequence[Operand | None]"]
"""Takes the `AtenCall`, then the operator's arguments with values for tensors. It gives a value for
each result, or None for one that stays opaque, and raises `NotImplementedError` to give none."""

_Rule = TypeVar("_Rule", bound=AtenRule)

RULES: dict[str, AtenRule] = {}
"""By the operator's name, which serves its in-place and `out=` forms too."""


def rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


@dataclass(frozen=True)
class AtenCall:
    """An operator that has just run.

    Attributes:
        arguments: With the real tensors, as `keywords` and `results` are.
        results: The tensors that it returned, and then any others that it wrote into.
    """

    b: Builder
    operator: Any
    arguments: Sequence[Any]
    keywords: dict[str, Any]
    results: list[Any]

    @property
    def name(self) -> str:
        return name_of(self.operator)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.results[0].shape)

    def guard(self, x: Value, tensor: Any) -> np.ndarray:
        """The numbers in a tensor that steers the call. The program then holds only for those."""
        self.b.guard(x, numbers := numbers_of(tensor).copy())
        return numbers

    def opaque(self, operands: Sequence[Value], position: int) -> Value:
        """One result, as a function of the tensors among the arguments, that runs the operator."""
        leaves, tree = tree_flatten((tuple(self.arguments), self.keywords))
        slots = [_Slot(x.dtype) if isinstance(x, torch.Tensor) else x for x in leaves]
        operator, result = self.operator, self.results[position]
        device = result.device

        def attempt(arrays: Sequence[np.ndarray], widen: bool) -> np.ndarray:
            remaining = iter(arrays)
            given = [
                x.fill(next(remaining), widen, device) if isinstance(x, _Slot) else x for x in slots
            ]
            arguments, keywords = tree_unflatten(given, tree)
            returned = operator(*arguments, **keywords)
            return numbers_of(results_of(operator, arguments, keywords, returned)[position])

        def function(*arrays: np.ndarray) -> np.ndarray:
            try:
                return attempt(arrays, True)
            except (RuntimeError, TypeError):  # It has no float64 kernel.
                return attempt(arrays, False)

        spelled = ", ".join(map(_spelled, [*slots, *self.keywords]))
        label = f"{operator}({spelled})" + f"[{position}]" * (len(self.results) > 1)
        return self.b.opaque(label, function, operands, layout_of(result).shape, kind_of(result))


@dataclass(frozen=True)
class _Slot:
    dtype: Any

    def fill(self, array: np.ndarray, widen: bool, device: Any) -> Any:
        real = self.dtype.to_real()
        tensor = as_tensor(
            array, torch.float64 if widen and real.is_floating_point else real, device
        )
        return torch.view_as_complex(tensor) if self.dtype.is_complex else tensor


def _spelled(argument: Any) -> str:
    """Equal only for equal arguments. An object may hide weights, and so equals only itself."""
    if isinstance(argument, _Slot):
        dtype = argument.dtype
        return "real" if dtype.is_floating_point else "complex" if dtype.is_complex else str(dtype)
    plain = bool, int, float, complex, str, torch.dtype, torch.device, torch.layout
    if argument is None or isinstance(argument, (*plain, torch.memory_format)):
        return str(argument)
    return f"object {id(argument)}"


@cache
def name_of(operator: Any) -> str:
    name = operator.overloadpacket.__name__
    if operator.namespace != "aten":
        return f"{operator.namespace}::{name}"
    return name if name.endswith("__") else name.removesuffix("_")


def results_of(operator: Any, arguments: Any, keywords: Any, returned: Any) -> list[Any]:
    tensors = [*tensors_in(returned), *written_by(operator, arguments, keywords)]
    return list({id(tensor): tensor for tensor in tensors}.values())
