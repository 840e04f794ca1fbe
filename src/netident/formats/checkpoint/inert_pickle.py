"""Reading a pickle as plain data. Nothing that it names is imported or called."""

import pickletools
from dataclasses import dataclass
from typing import IO, Any

from netident.errors import InputError

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINSTRING", "SHORT_BINSTRING"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES", "BYTEARRAY8"),
}


@dataclass(frozen=True, eq=False, repr=False)
class PickledCall:
    """A call that the pickle asks for, of a function given by its dotted name."""

    function: str
    arguments: Any


def read_pickle(file: IO[bytes], external: list[PickledCall] | None = None) -> Any:
    """Containers and literals come back as such, globals as names, the rest as `PickledCall`.

    Args:
        external: Collects the references to data that lies outside the pickle.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def pop_from(start: int) -> list[Any]:
        items = stack[start:]
        del stack[start:]
        return items

    for opcode, argument, _ in pickletools.genops(file):
        match name := opcode.name:
            case _ if name in _LITERALS or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else int(argument)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])  # type: ignore[index]
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_TUPLE" | "EMPTY_SET":
                stack.append([])
            case "TUPLE" | "FROZENSET":
                stack.append(pop_from(marks.pop()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(pop_from(-int(name[-1])))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = pop_from(-1 if name == "APPEND" else marks.pop())
                if isinstance(stack[-1], list):
                    stack[-1] += items
            case "SETITEM" | "SETITEMS":
                items = pop_from(-2 if name == "SETITEM" else marks.pop())
                if isinstance(stack[-1], dict):
                    pairs = zip(items[::2], items[1::2], strict=True)
                    stack[-1].update(pair for pair in pairs if isinstance(pair[0], str | int))
            case "GLOBAL":
                stack.append(str(argument).replace(" ", "."))
            case "STACK_GLOBAL":
                stack.append(".".join(pop_from(-2)))
            case "REDUCE" | "NEWOBJ":
                function, arguments = pop_from(-2)
                function = function if isinstance(function, str) else ""
                is_dict = function == "collections.OrderedDict" and not arguments
                stack.append({} if is_dict else PickledCall(function, arguments))
            case "BINPERSID":
                stack.append(PickledCall("external", stack.pop()))
                if external is not None:
                    external.append(stack[-1])
            case "BUILD":
                state, target = stack.pop(), stack[-1]
                if isinstance(target, PickledCall) and isinstance(target.arguments, list):
                    target.arguments.append(state)
            case _:
                raise InputError(f"it is no file from torch.save: its pickle uses {name}.")
    return stack.pop()
