"""Pairing two models' inputs and outputs: by name, then by shape."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from netident.comparison.whole.domain import Domain, InputValues, Variable
from netident.display import listed
from netident.errors import InputError, MismatchError, TooLargeError
from netident.model import (
    AS_GOOD_AS_INFINITE,
    FreeAxis,
    InputPort,
    Interpreter,
    Model,
    Op,
    Program,
    Tensors,
)
from netident.model.interpreter import one_draw
from netident.model.program import MOVES, kind_of

_GUESSES = (12, 32, 64, 224)
"""AxisSizes tried in turn for free axes of which nothing is known."""
_POSITIONS = 63
"""The last position id that is tried, where no table and no example gives one."""


def _is_real(port: InputPort) -> bool:
    return kind_of(port.dtype) == "float"


def _written(port: InputPort) -> str:
    sizes = ", ".join(n.name if isinstance(n, FreeAxis) else str(n) for n in port.shape)
    return f"{port.name} ({sizes})"


def _order(a: InputPort, b: InputPort) -> tuple[int, ...] | None:
    """How B's axes come from A's: as they are, or with the channels moved. None if neither fits."""
    rank = len(a.shape)
    orders = [tuple(range(rank))]
    if rank > 2 and _is_real(a):
        orders += [(0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))]
    for order in orders if rank == len(b.shape) else ():
        pairs = zip((a.shape[k] for k in order), b.shape, strict=True)
        if all(m == n or isinstance(m, FreeAxis) or isinstance(n, FreeAxis) for m, n in pairs):
            return order
    return None


def _pair_ports(a: Model, b: Model, remarks: list[str]) -> list[Variable]:
    left = {port.name: port for port in b.inputs}
    partners = {x.name: left.pop(x.name) for x in a.inputs if x.name in left}
    for port in (x for x in a.inputs if x.name not in partners):
        fitting = [x for x in left.values() if _is_real(x) == _is_real(port)]
        fitting = [x for x in fitting if _order(port, x) is not None]
        # A mask is not taken for token ids, where the names tell.
        fitting.sort(key=lambda x: ("mask" in x.name.lower()) != ("mask" in port.name.lower()))
        is_optional = any(word in port.name.lower() for word in ("mask", "type", "position"))
        if fitting and not (is_optional and len(a.inputs) != len(b.inputs) and partners):
            partners[port.name] = left.pop(fitting[0].name)
            if len(fitting) > 1:
                remarks.append(f"{port.name} was paired with {fitting[0].name} by their order")
    if not partners or any(_order(x, partners.get(x.name, x)) is None for x in a.inputs):
        raise MismatchError(
            f"The inputs do not fit: {a.name} takes {listed([*map(_written, a.inputs)])}, and "
            f"{b.name} takes {listed([*map(_written, b.inputs)])}."
        )
    variables = []
    for port in a.inputs:
        order = _order(port, partners.get(port.name, port))
        if order == tuple(range(len(port.shape))):
            order = None
        else:
            remarks.append(f"the channels of {port.name} were moved to where B takes them")
        variables.append(Variable(port.name, (port, partners.get(port.name)), (), order=order))
    return variables + [Variable(name, (None, port), ()) for name, port in left.items()]


def _join_axes(variables: list[Variable]) -> tuple[list[Variable], dict[str, FreeAxis]]:
    """An axis is free only if it is in both models, and axes that either ties are tied."""
    classes: list[set[tuple[int, int | FreeAxis]]] = []
    columns = []
    for variable in variables:
        a, b = variable.ports
        shapes = {} if a is None else {0: a.shape}
        if b is not None:
            shapes[1] = tuple(b.shape[k] for k in np.argsort(variable.order or range(len(b.shape))))
        columns.append(
            [set(zip(shapes, n, strict=True)) for n in zip(*shapes.values(), strict=True)]
        )
        for column in columns[-1]:
            joined = [x for x in classes if _names(x) & _names(column)]
            classes = [x for x in classes if x not in joined] + [column.union(*joined)]
    axes: dict[str, FreeAxis] = {}

    def settle(column: set[tuple[int, int | FreeAxis]]) -> int | str:
        members = next((x for x in classes if _names(x) & _names(column)), column)
        own = [n for _, n in column if not isinstance(n, FreeAxis)]
        if fixed := own or [n for _, n in members if not isinstance(n, FreeAxis)]:
            return fixed[0]
        free = [(k, n) for k, n in members if isinstance(n, FreeAxis)]
        side, name = min(_names(members))
        name = name if side == 0 or all((0, name) not in _names(x) for x in classes) else f"{name}'"
        usual = min(((k, n.usual) for k, n in free if n.usual is not None), default=(0, None))[1]
        axes[name] = FreeAxis(name, usual, min((n.most for _, n in free if n.most), default=None))
        return name

    shapes_ = [tuple(map(settle, own)) for own in columns]
    return [replace(x, shape=shape) for x, shape in zip(variables, shapes_, strict=True)], axes


def _names(members: set[tuple[int, int | FreeAxis]]) -> set[tuple[int, str]]:
    return {(side, n.name) for side, n in members if isinstance(n, FreeAxis)}


def by_variable(variables: Sequence[Variable], example: Tensors) -> dict[str, np.ndarray]:
    """The example under A's names, where it uses B's."""
    point, unused = {}, set(example)
    for variable in variables:
        for port in filter(None, variable.ports):
            if port.name in unused:
                point[variable.name] = np.asarray(example[port.name])
                unused.remove(port.name)
                break
    if unused:
        raise InputError(
            f"The example has {listed(sorted(unused))}, but the inputs are "
            f"{listed([x.name for x in variables])}."
        )
    return point


def _sizes_of(variables: Sequence[Variable], example: Tensors) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for variable in (x for x in variables if x.name in example):
        given = example[variable.name].shape
        pairs = list(zip(variable.shape, given, strict=False))
        wanted = [sizes.setdefault(n, m) if isinstance(n, str) else n for n, m in pairs]
        if len(given) != len(variable.shape) or tuple(wanted) != given:
            raise InputError(
                f"The example's {variable.name} has shape {given}, but the models take "
                f"({', '.join(map(str, variable.shape))})."
            )
    return sizes


def _first_values(variable: Variable, example: np.ndarray | None) -> InputValues:
    """Before any table is known."""
    ports, name = [*filter(None, variable.ports)], variable.name.lower()
    numbers = np.zeros(0) if example is None else example.astype(np.float64).ravel()
    is_binary = bool(np.isin(numbers, (0, 1)).all())
    stated = [port.values for port in ports if port.values is not None]
    is_mask = is_binary and "mask" in name and all(x == (0, 1) for x in stated)
    # In torch's own layers, a mask of booleans is true where it hides.
    is_inverted = "key_padding" in name or (
        ports[0].dtype == "bool" and 2 * numbers.sum() < numbers.size
    )
    kept = float(not is_inverted)
    is_mask |= any(port.is_right_padded for port in ports)
    if len(ports) == 1:
        return (
            InputValues("counting")
            if "position" in name
            else InputValues("held", kept if is_mask else 0)
        )
    if is_mask and variable.shape:
        return InputValues("mask", kept)
    if all(map(_is_real, ports)):
        numbers = numbers[np.abs(numbers) < AS_GOOD_AS_INFINITE]
        if numbers.size < 2 or not numbers.std():
            return InputValues("real", float(numbers.mean()) if numbers.size else 0.0)
        return InputValues("real", float(numbers.mean()), float(numbers.std()))
    if stated:
        return InputValues("whole", max(x[0] for x in stated), min(x[1] for x in stated))
    low, high = numbers.min(initial=0), numbers.max(initial=_POSITIONS if "position" in name else 1)
    is_byte = all(port.dtype == "uint8" for port in ports)
    return InputValues("whole", float(low), 255.0 if is_byte and high > 1 else float(high))


def _table_limits(program: Program, point: Tensors) -> Iterator[tuple[str, int]]:
    """Inputs that index a stored table, each with the largest value that stays inside it."""
    nodes = program.nodes
    for node in nodes:
        if node.op is not Op.LOOKUP or nodes[node.operands[0]].varies:
            continue
        sources, stack = set(), [node.operands[1]]
        while stack:
            own = nodes[stack.pop()]
            if own.op is Op.INPUT:
                sources.add(own.detail)
            elif own.op in MOVES or own.op in (Op.ADD, Op.WHERE):
                stack.extend(x for x in own.operands[own.op is Op.WHERE :] if nodes[x].varies)
        if len(sources) == 1:
            (name,) = sources
            zeros = one_draw({**point, name: np.zeros_like(point[name])})
            start = Interpreter(program).run(zeros, node.operands[1:])[node.operands[1]]
            # Shifting puts a start token in front, which is no offset of the others.
            offset = int(np.median(start)) if start.size else 0
            yield name, nodes[node.operands[0]].shape[0] - 1 - max(0, offset)


def find_domain(
    a: Model, b: Model, example: Tensors | None
) -> tuple[Domain, dict[str, np.ndarray], list[Program]]:
    """The inputs that both models take, the example in their terms, and programs for its shapes."""
    remarks: list[str] = []
    variables, axes = _join_axes(_pair_ports(a, b, remarks))
    given = by_variable(variables, example or {})
    variables = [replace(x, values=_first_values(x, given.get(x.name))) for x in variables]
    known = {name: x.usual for name, x in axes.items() if x.usual} | _sizes_of(variables, given)
    domain = Domain(tuple(variables), axes, known)
    colours = {x.shape[1] for x in variables if len(x.shape) == 4}
    for guess in _GUESSES:
        guessed = {
            name: 1 if name in domain.batch_axes else 0 if "past" in name and "+" not in name
            else 3 if name in colours and "chan" in name else min(guess, axis.most or guess)
            for name, axis in axes.items()
        }  # fmt: skip
        domain = replace(domain, sizes=guessed | known)
        lowest = {x.name: x.values._replace(second=x.values.first) for x in variables}
        quiet = {x.name: lowest[x.name] for x in variables if x.values.role == "whole"}
        point = domain.with_values(quiet).draw(domain.sizes, np.random.default_rng(0)) | given
        feeds = [domain.feed(side, point) for side in (0, 1)]
        try:
            programs = [a.lower(feeds[0]), b.lower(feeds[1])]
            break
        except InputError as error:
            if guessed | known == known or isinstance(error, TooLargeError):
                raise
            if guess == _GUESSES[-1]:
                raise InputError(
                    f"{error} Give an example input, which fixes the shapes."
                ) from error
    limits = [[*_table_limits(*pair)] for pair in zip(programs, feeds, strict=True)]
    values = {}
    for variable in variables:
        if None in variable.ports:
            owner = "AB"[variable.ports.index(None) - 1]
            held = (
                "0, 1, 2 and so on"
                if variable.values.role == "counting"
                else f"{variable.values.first:g}"
            )
            remarks.append(f"only {owner} takes {variable.name}, which was held at {held}")
        elif variable.is_right_padded:
            remarks.append(
                f"one model takes {variable.name} as padding on the right, so no other was tried"
            )
        elif variable.values.role == "whole":
            values[variable.name] = _within_tables(variable, limits, remarks)
    return replace(domain.with_values(values), remarks=tuple(remarks)), given, programs


def _within_tables(
    variable: Variable, limits: Sequence[Sequence[tuple[str, int]]], remarks: list[str]
) -> InputValues:
    tops = []
    for port, own in zip(variable.ports, limits, strict=True):
        assert port is not None
        found = [top for name, top in own if name == port.name] + [*(port.values or ())][1:]
        tops += [min(found)] if found else []
    if len(set(tops)) > 1:
        remarks.append(f"only {'AB'[tops[1] > tops[0]]} takes {variable.name} above {min(tops)}")
    return variable.values._replace(second=min(tops)) if tops else variable.values


def pair_outputs(
    a: Mapping[str, np.ndarray], b: Mapping[str, np.ndarray]
) -> tuple[dict[str, str], list[str], list[str]]:
    """B's name for each of A's outputs, those left over, and remarks on what had to be guessed.

    Among outputs of one shape, order decides. Where one model has more of them, values do.
    """

    def fit(first: str, second: str) -> bool:
        return np.squeeze(a[first]).shape == np.squeeze(b[second]).shape

    def distance(pair: tuple[str, str]) -> float:
        x, y = (np.nan_to_num(v.astype(np.float64).ravel()) for v in (a[pair[0]], b[pair[1]]))
        return float(np.abs(x - y).sum() / (np.abs(x).sum() + np.abs(y).sum() or math.inf))

    pairs = {name: name for name in a if name in b}
    if misfit := next((name for name in pairs if not fit(name, name)), None):
        raise MismatchError(
            f"The output {misfit} has shape {a[misfit].shape} in A and {b[misfit].shape} in B."
        )
    open_pairs = [(x, y) for x in a for y in b if x not in pairs and y not in pairs and fit(x, y)]
    remarks = []

    def rivals(pair: tuple[str, str]) -> tuple[int, int]:
        return sum(x[0] == pair[0] for x in open_pairs), sum(x[1] == pair[1] for x in open_pairs)

    for pair in sorted(open_pairs, key=lambda x: distance(x) if len(set(rivals(x))) > 1 else 0):
        if pair[0] not in pairs and pair[1] not in pairs.values():
            pairs[pair[0]] = pair[1]
            if max(counts := rivals(pair)) > 1:
                how = "order" if counts[0] == counts[1] else "values"
                remarks.append(f"{pair[0]} was paired with {pair[1]} by their {how}")
    if not pairs:
        shapes = (listed([f"{name} {x.shape}" for name, x in own.items()]) for own in (a, b))
        raise MismatchError("The outputs do not fit: A gives {}, and B gives {}.".format(*shapes))
    left = [f"{name} of A" for name in a if name not in pairs]
    left += [f"{name} of B" for name in b if name not in pairs.values()]
    return {name: pairs[name] for name in a if name in pairs}, left, remarks
