"""The input box of a VNN-LIB property."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from netident.errors import InputError
from netident.files import PathLike
from netident.formats.failures import first_bytes, reading
from netident.formats.limits import MAX_DESCRIPTION_BYTES, MAX_NESTING, check_size
from netident.network import Box, as_box

_INPUT = re.compile(r"X_(\d+)", re.IGNORECASE)
_OTHER_NAME = re.compile(r"(?!Y_\d+$|(and|or|not|true|false)$)[A-Z_].*", re.IGNORECASE)
_SIDES = {
    "<=": (False, True),
    "<": (False, True),
    ">=": (True, False),
    ">": (True, False),
    "=": (True, True),
}


def read_vnnlib(path: PathLike, n_inputs: int) -> Box:
    """The bounds on `X_0`, `X_1`, and so on. Conditions on outputs alone are no part of a box."""
    path = Path(path)
    with reading(path):
        first_bytes(path)
        check_size([path.stat().st_size], MAX_DESCRIPTION_BYTES, "in bytes, the file")
        low, high = np.full(n_inputs, -np.inf), np.full(n_inputs, np.inf)
        for command in _parse(path.read_text(encoding="utf-8-sig", errors="replace")):
            match command:
                case ["assert", condition]:
                    for index, lower, upper in _bounds(condition):
                        _check_index(index, n_inputs)
                        low[index], high[index] = max(low[index], lower), min(high[index], upper)
                case ["declare-const" | "declare-fun", str(name), *_]:
                    if (declared := _input_index(name)) is not None:
                        _check_index(declared, n_inputs)
                case [
                    "set-logic" | "set-info" | "set-option" | "check-sat" | "get-model" | "exit",
                    *_,
                ]:
                    pass
                case _:
                    raise InputError(
                        f"{_show(command)} is not a command of VNN-LIB 1. Comments start with ;."
                    )
        if len(open_ := np.flatnonzero(np.isinf(low) | np.isinf(high))):
            raise InputError(
                f"X_{open_[0]} needs a lower and an upper bound, as do all {n_inputs} inputs."
            )
        return as_box((low, high), n_inputs)


def _parse(text: str) -> list[Any]:
    stack: list[list[Any]] = [[]]
    for token in re.findall(r"[()]|[^\s()]+", re.sub(r";.*", "", text)):
        if token == "(":
            stack.append([])
            check_size([len(stack)], MAX_NESTING, "the nesting of its brackets")
        elif token != ")":
            stack[-1].append(token.lower() if token.isalpha() else token)
        elif len(stack) > 1:
            stack[-2].append(stack.pop())
        else:
            raise InputError("it closes a bracket that it never opened.")
    if len(stack) > 1:
        raise InputError("a bracket is never closed. The file may be cut short.")
    return stack[0]


def _bounds(condition: Any) -> Iterator[tuple[int, float, float]]:
    """(input, lower, upper) for each bound that the condition sets."""
    if not _mentions_input(condition):
        if unknown := [word for word in _words(condition) if _OTHER_NAME.fullmatch(word)]:
            raise InputError(f"{unknown[0][:40]} is neither an input X_i nor an output Y_i.")
        return
    match condition:
        case ["and", *parts]:
            for part in parts:
                yield from _bounds(part)
            return
        case ["or", *parts]:
            boxes = {frozenset(_bounds(part)) for part in parts}
            if len(boxes) > 1:
                raise InputError("it allows several input boxes. Put each in a file of its own.")
            yield from boxes.pop()
            return
        case [str(relation), left, right] if relation in _SIDES:
            below, above = _SIDES[relation]
            if _input_index(left) is None:
                left, right, below, above = right, left, above, below
            index, value = _input_index(left), _number(right)
            if index is not None and math.isfinite(value):
                yield index, value if below else -math.inf, value if above else math.inf
                return
    raise InputError(f"{_show(condition)} does not bound one input by a number, so it is no box.")


def _input_index(term: Any) -> int | None:
    match = _INPUT.fullmatch(term) if isinstance(term, str) else None
    return int(match[1]) if match else None


def _check_index(index: int, n_inputs: int) -> None:
    if index >= n_inputs:
        raise InputError(f"it has an input X_{index}, but the model has only {n_inputs} inputs.")


def _words(term: Any) -> list[str]:
    return [word for part in term for word in _words(part)] if isinstance(term, list) else [term]


def _mentions_input(term: Any) -> bool:
    return any(_INPUT.fullmatch(word) for word in _words(term))


def _number(term: Any) -> float:
    if isinstance(term, list):
        return -_number(term[1]) if len(term) == 2 and term[0] == "-" else math.nan
    try:
        return float(term)
    except ValueError:
        return math.nan


def _show(term: Any) -> str:
    return f"({' '.join(map(_show, term))})"[:120] if isinstance(term, list) else term[:120]
