"""`inspect`: what is redundant in a network, and what its function determines."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from netident.display import Drawable, count
from netident.errors import InputError
from netident.network import INPUT, Network
from netident.parallel import Progress, silent
from netident.scope import qualified
from netident.structure.clones import Symmetry
from netident.structure.inspecting.findings import Findings, find
from netident.structure.reducing.reduction import (
    DEFAULT_TIMEOUT,
    Reduction,
    check_request,
    reduce,
    reduce_over_reals,
)
from netident.structure.steps import are_exact
from netident.structure.theory.conditions import (
    Condition,
    fefferman,
    sussmann,
    vlacic_boelcskei,
    xia_xu,
)
from netident.structure.theory.identifiability import Identifiability, identifiability

_LISTED = 8


@dataclass(frozen=True)
class SymmetryGroup:
    """The changes of weights that keep the function of every network of one layout.

    Attributes:
        permuted: The width of each hidden layer, whose neurons can be put in any order.
        flips: Neurons whose sign can be flipped.
        scalings: Neurons that can be scaled by a positive number.
        shifts: Dimensions from adding the same to every input of a softmax.
    """

    permuted: tuple[int, ...]
    flips: int
    scalings: int
    shifts: int

    @staticmethod
    def of(network: Network) -> "SymmetryGroup":
        flips = scalings = 0
        for index, layer in enumerate(network.hidden):
            readers = (later for later in network.layers if index in later.weights)
            skipped = all(layer.weights.keys() <= later.weights.keys() for later in readers)
            symmetry = Symmetry.of(layer.activation, linear=skipped)
            flips += symmetry.flips * layer.width
            scalings += symmetry.scales * layer.width
        shifts = 1 + sum(map(network.size_of, network.output.weights))
        softmax = network.head is not None and network.output.activation.is_identity
        return SymmetryGroup(network.widths, flips, scalings, shifts * softmax)

    @property
    def dimension(self) -> int:
        return self.scalings + self.shifts

    @property
    def log10_order(self) -> float:
        """The number of digits in the count of its permutations and flips."""
        orders = sum(math.lgamma(width + 1) for width in self.permuted)
        return (orders + self.flips * math.log(2)) / math.log(10)

    def __str__(self) -> str:
        digits = self.log10_order
        order = f"about 10^{digits:.0f}" if digits > 9 else f"{round(10**digits):,}"
        parts = [" x ".join(f"S{width}" for width in self.permuted) or "no permutations"]
        others = {"sign flip": self.flips, "scaling": self.scalings, "softmax shift": self.shifts}
        parts += [count(number, noun) for noun, number in others.items() if number]
        return f"{', '.join(parts)}; discrete order {order}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Inspection(Findings, Drawable):
    """The `Findings` in a network, and what follows from them.

    Attributes:
        reduction: What `reduce` makes of the network.
        reduced_identifiability: The answer for that reduced network, where it is smaller.
    """

    picture = "network"

    network: Network
    symmetries: SymmetryGroup
    conditions: tuple[Condition, ...]
    identifiability: Identifiability
    reduction: Reduction
    reduced_identifiability: Identifiability | None

    @property
    def free_parameters(self) -> int:
        """The parameters of the reduced network, less the dimension of its symmetries."""
        reduced = self.reduction.network
        return max(reduced.n_parameters - SymmetryGroup.of(reduced).dimension, 0)

    def describe(self, most: int | None = _LISTED) -> str:
        network, reduced = self.network, self.reduction.network
        clones = [f"{clone.removed} is {clone.relation}" for clone in self.clones]
        smallest = "nothing to remove" if reduced is network else f"to {reduced.short_layout}"
        verdicts = [str(self.identifiability)]
        if self.reduced_identifiability is not None:
            verdicts.append(f"once reduced, {self.reduced_identifiability}")
        words = {True: "holds", False: "fails", None: "-"}
        conditions = [(c.source, c.name, words[c.holds], c.detail) for c in self.conditions]
        sections = {
            "layers": _table(list(_layer_rows(network))),
            "constant": _listing(self.constant, most),
            "dead": _listing(self.dead, most),
            "clones": _listing(clones, most),
            "near-clones": _listing(self.near_clones, most),
            "reduces": [smallest + ("; proved minimal" if self.reduction.minimal else "")],
            "symmetries": [str(self.symmetries)],
            "parameters": [
                f"{network.n_parameters:,} stored, at most {self.free_parameters:,} free"
            ],
            "conditions": _table(conditions),
            "determined": verdicts,
        }
        rows = [
            (title if not number else "", line)
            for title, lines in sections.items()
            for number, line in enumerate(lines)
        ]
        title = f"{network}, stored as {network.precision.name}"
        return qualified("\n".join([title, *_table(rows)]), network.scope)

    def __str__(self) -> str:
        return self.describe()

    __repr__ = __str__


def _layer_rows(network: Network) -> Iterator[tuple[str, ...]]:
    names = {INPUT: "input"} | {index: layer.name for index, layer in enumerate(network.layers)}
    for layer in network.layers:
        sources = ", ".join(names[source] for source in layer.weights) or "nothing"
        yield layer.name, str(layer.width), str(layer.activation), f"reads {sources}"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _listing(items: Sequence[object], most: int | None) -> list[str]:
    lines = [str(item) for item in items[:most]]
    if len(lines) < len(items):
        lines.append(f"and {len(items) - len(lines):,} more")
    return lines or ["none"]


def inspect(
    network: Network,
    *,
    near: float = 0.01,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress = silent,
) -> Inspection:
    """Find redundant neurons, and test the conditions of the identifiability theorems.

    Args:
        near: List neurons whose weights and bias are this close to another's, relative to
            their length and up to symmetry.
        timeout: Seconds for the subset-sum searches together.
    """
    check_request(network, timeout)
    if not 0 <= near < 1:
        raise InputError(f"near is a relative distance from 0 up to 1, not {near}.")
    near, timeout = float(near), float(timeout)
    deadline = time.monotonic() + timeout
    reduction = strict = reduce(network, timeout=timeout / 3, progress=progress)
    if reduction.held_back or not are_exact(reduction.steps):
        strict = reduce_over_reals(network, timeout=timeout / 3)
    with np.errstate(all="ignore"):
        findings = find(network, near)
        if reduction.held_back:
            answer = Identifiability(None, "it keeps neurons that only rounding makes necessary")
        else:
            answer = identifiability(reduction.network, deadline)
        if strict.steps:
            own = Identifiability(
                False, f"{strict.network.short_layout} computes the same function"
            )
        else:
            own = identifiability(network, deadline) if strict is not reduction else answer
        conditions = (
            *vlacic_boelcskei(findings),
            *fefferman(network),
            *sussmann(network, findings),
            *xia_xu(network, findings, strict.neurons if strict.steps else None, strict.minimal),
        )
    return Inspection(
        **vars(findings),
        network=network,
        symmetries=SymmetryGroup.of(network),
        conditions=conditions,
        identifiability=own,
        reduction=reduction,
        reduced_identifiability=answer if reduction.steps else None,
    )
