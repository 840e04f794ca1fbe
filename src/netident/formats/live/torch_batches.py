"""The sizes of batch at which a module's own code could take another path.

`len(x)` is a plain integer to Python, so no tracer sees what it is compared with. But whatever it
is compared with, or sliced at, is a number that the code can name.
"""

import dis
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

_ASKS_FOR_SIZE = {"__len__", "__iter__", "shape", "size", "numel", "nelement", "split", "unbind"}
_USUAL = (*(2**k for k in range(1, 11)), 1031)
"""The sizes that people choose, and a prime past them, which leaves every chunking a remainder."""
_DEPTH = 4
"""Steps from a function to a number: enough for `self.config.limits[0]`."""
_MOST_ITEMS = 32
"""A longer list is data, and no setting."""


class OwnCode:
    """Watches the calls into PyTorch, for the functions outside it that make them.

    Attributes:
        asks_for_size: Whether any of them asks how large a computed tensor is.
        compares: Whether any of them, or a function that it names, compares two values.
    """

    def __init__(self) -> None:
        self.asks_for_size = self.compares = False
        self._caller = sys._getframe(1)
        self._ran: set[CodeType] = set()
        self._seen: set[CodeType] = set()
        self._numbers: set[int] = set()

    @property
    def has_run(self) -> bool:
        return bool(self._ran)

    def see_call(self, name: str) -> None:
        """To be called from inside a call on a computed tensor."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and _home(frame.f_globals) == "netident":
            frame = frame.f_back
        if frame is not None and name in _ASKS_FOR_SIZE:
            is_relayed = frame.f_code.co_name == name  # As by `Tensor.__len__`.
            self.asks_for_size |= is_relayed or _home(frame.f_globals) != "torch"
        while frame is not None and frame is not self._caller:
            if frame.f_code not in self._ran and _is_own(frame.f_globals):
                self._ran.add(frame.f_code)
                self._read(frame.f_code, frame.f_globals, list(frame.f_locals.values()), _DEPTH)
            frame = frame.f_back

    def batch_sizes(self) -> list[int]:
        """In ascending order. A slice of the batch shows at any size past its start."""
        if not self.asks_for_size:
            return [max(self._numbers) + 1] if self._numbers else []
        return sorted({*_USUAL, *self._numbers, *(number + 1 for number in self._numbers)})

    def _read(self, code: CodeType, scope: dict[str, Any], values: list[Any], depth: int) -> None:
        self._seen.add(code)
        self.compares |= any(x.opname == "COMPARE_OP" for x in dis.get_instructions(code))
        named = [scope[name] for name in code.co_names if name in scope]
        for value in (*code.co_consts, *named, *values):
            self._collect(value, code, scope, depth)

    def _collect(self, value: Any, code: CodeType, scope: dict[str, Any], depth: int) -> None:
        if isinstance(value, int | float):
            if 1 < value < sys.maxsize:
                self._numbers.add(int(value))
        elif isinstance(value, CodeType):
            self._read(value, scope, [], depth)
        elif isinstance(value, FunctionType):
            if depth and value.__code__ not in self._seen and _is_own(value.__globals__):
                given = [value.__defaults__, *inspect.getclosurevars(value).nonlocals.values()]
                self._read(value.__code__, value.__globals__, given, depth)
        elif depth:
            for part in _parts(value, code.co_names):
                self._collect(part, code, scope, depth - 1)


def _parts(value: Any, names: tuple[str, ...]) -> Iterator[Any]:
    """The items of a short container, or the attributes with these names. No property is run."""
    if isinstance(value, tuple | list | set | frozenset | dict):
        if len(value) <= _MOST_ITEMS:
            yield from (*value, *value.values()) if isinstance(value, dict) else value
    elif value is not None and value is not sys.modules["torch"]:
        yield from (inspect.getattr_static(value, name, None) for name in names)


def _home(scope: dict[str, Any]) -> str:
    return str(scope.get("__name__")).partition(".")[0]


def _is_own(scope: dict[str, Any]) -> bool:
    home = _home(scope)
    return home not in ("torch", "netident", "numpy") and home not in sys.stdlib_module_names
