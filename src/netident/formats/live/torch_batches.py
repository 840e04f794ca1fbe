"""The sizes of batch at which a module's own code could take another path.

A size from `shape` reports what it is compared with. `len(x)` is a plain integer to Python, so for
that, and for slices, the numbers that the code names are tried.
"""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

BATCH = 3
"""In a trace: more than one sample, so that mixing them shows."""
SIZES = {"shape", "size", "numel", "nelement"}
_COUNTS = {"__len__", "__iter__", "split", "unbind"}
_USUAL = (*(2**k for k in range(1, 11)), 1031)
"""The sizes that people choose, and a prime past them, which leaves every chunking a remainder."""
_DEPTH = 4
"""Steps from a function to a number: enough for `self.config.limits[0]`."""
_MOST_ITEMS = 32
"""A longer list is data, and no setting."""


def call_name(function: Any) -> str:
    """A property, such as `shape`, arrives as its descriptor's method."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


class OwnCode:
    """Watches the calls into PyTorch, for the functions outside it that make them.

    Attributes:
        branches: Whether one of them was seen to compare the size of the batch.
    """

    def __init__(self) -> None:
        self.branches = self._asks_for_size = False
        self._counts = self._compares = self._compares_derived = False
        self._caller = sys._getframe(1)
        self._ran: set[CodeType] = set()
        self._seen: set[CodeType] = set()
        self._numbers: set[int] = set()

    @property
    def has_run(self) -> bool:
        return bool(self._ran)

    @property
    def may_branch_unseen(self) -> bool:
        """Whether a size that `batch_sizes` lacks could take a path of its own."""
        return self._compares_derived or (self._counts and self._compares)

    def watched(self, name: str, shape: tuple[int, ...], result: Any) -> Any:
        """The answer to one of `SIZES`, for a tensor of this shape."""
        if not (size := next((n for n in shape if n and n % BATCH == 0), 0)):
            return result
        if isinstance(result, tuple):
            axis = shape.index(size)
            return type(result)((*shape[:axis], _Size(size, self._compared), *shape[axis + 1 :]))
        return _Size(result, self._compared) if result == size or name != "size" else result

    def _compared(self, size: "_Size", other: Any) -> None:
        if isinstance(other, _Size) or not isinstance(other, int | float):
            return
        self.branches = True
        if size.is_batch:
            self._note(other)
        else:
            self._compares_derived = True

    def see_call(self, name: str) -> None:
        """To be called from inside a call on a computed tensor."""
        frame: FrameType | None = sys._getframe(1)
        relays = "handle_torch_function", name  # As in `Tensor.__len__`, which is Python.
        while frame and (_home(frame.f_globals) == "netident" or frame.f_code.co_name in relays):
            frame = frame.f_back
        if frame and (name in SIZES or name in _COUNTS) and _home(frame.f_globals) != "torch":
            self._asks_for_size = True
            self._counts |= name in _COUNTS
        while frame is not None and frame is not self._caller:
            if frame.f_code not in self._ran and _is_own(frame.f_globals):
                self._ran.add(frame.f_code)
                self._read(frame.f_code, frame.f_globals, list(frame.f_locals.values()), _DEPTH)
            frame = frame.f_back

    def batch_sizes(self) -> list[int]:
        """In ascending order. A slice of the batch shows at any size past its start."""
        if not (self.branches or self._counts or (self._asks_for_size and self._compares)):
            return [max(self._numbers) + 1] if self._numbers else []
        return sorted({*_USUAL, *self._numbers, *(number + 1 for number in self._numbers)})

    def _read(self, code: CodeType, scope: dict[str, Any], values: list[Any], depth: int) -> None:
        self._seen.add(code)
        self._compares |= any(x.opname == "COMPARE_OP" for x in dis.get_instructions(code))
        named = [scope[name] for name in code.co_names if name in scope]
        for value in (*code.co_consts, *named, *values):
            self._collect(value, code, scope, depth)

    def _note(self, number: float) -> None:
        if 1 < number < sys.maxsize:
            self._numbers.add(int(number))

    def _collect(self, value: Any, code: CodeType, scope: dict[str, Any], depth: int) -> None:
        if isinstance(value, int | float):
            self._note(value)
        elif isinstance(value, CodeType):
            self._read(value, scope, [], depth)
        elif isinstance(value, FunctionType):
            if depth and value.__code__ not in self._seen and _is_own(value.__globals__):
                given = [value.__defaults__, *inspect.getclosurevars(value).nonlocals.values()]
                self._read(value.__code__, value.__globals__, given, depth)
        elif depth:
            for part in _parts(value, code.co_names):
                self._collect(part, code, scope, depth - 1)


class _Size(int):
    """A whole number that depends on the size of the batch, and says when it is compared."""

    report: Callable[["_Size", Any], None]
    is_batch: bool

    def __new__(cls, value: int, report: Any = lambda *_: None, derived: bool = False) -> "_Size":
        size = super().__new__(cls, value)
        size.report, size.is_batch = report, value == BATCH and not derived
        return size

    def __bool__(self) -> bool:
        if not self.is_batch and _is_own(sys._getframe(1).f_globals):
            self.report(self, 0)
        return int(self) != 0


def _reporting(name: str) -> Callable[[_Size, Any], Any]:
    def operator(size: _Size, other: Any) -> Any:
        result = getattr(int, name)(size, other)
        if type(result) is int:
            return _Size(result, size.report, derived=True)
        if isinstance(result, bool) and _is_own(sys._getframe(1).f_globals):
            size.report(size, other)
        return result

    return operator


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "floordiv", "mod", "and"):
    for _method in (x for x in (f"__{_name}__", f"__r{_name}__") if hasattr(int, x)):
        setattr(_Size, _method, _reporting(_method))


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
