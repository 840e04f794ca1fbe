"""The hypotheses of the published identifiability theorems, tested in exact arithmetic."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from netident.answers import truth
from netident.arrays import Floats, row_batches
from netident.display import listed
from netident.network import Layer, Network
from netident.structure.inspecting.findings import Findings
from netident.structure.steps import MergeClones, Neuron
from netident.structure.theory.normal_form import has_skip, is_shallow
from netident.structure.theory.theorems import is_relu_like, is_tanh_like

_MAX_RATIOS = 1 << 22
"""Ratios grow with the cube of the width. Past this many the condition can fail, but not pass."""
_QUICK_RATIOS = 1 << 17
"""Up to the first all ratios are tested, and up to the second the closest is also named.
Each takes a continued fraction, and `inspect` should stay within seconds."""


@dataclass(frozen=True)
class Condition:
    """One hypothesis of a theorem. `holds` is None where it was not decided or does not apply."""

    source: str
    name: str
    holds: bool | None
    detail: str = ""

    def __bool__(self) -> bool:
        return truth(self.holds, "Test `holds is True`.")


def _unless(source: str, name: str, faults: Sequence[str]) -> Condition:
    return Condition(source, name, not faults, listed(faults, 3))


def _degeneracies(findings: Findings) -> list[str]:
    faults = [f"{neuron} is constant" for neuron in findings.constant]
    return faults + [f"{neuron} reaches no output" for neuron in findings.dead]


def _exact(clones: Sequence[MergeClones]) -> list[str]:
    return [f"{clone.removed} is {clone.relation}" for clone in clones if clone.exact]


def vlacic_boelcskei(findings: Findings) -> list[Condition]:
    source = "Vlačić-Bölcskei"
    return [
        _unless(source, "non-degenerate", _degeneracies(findings)),
        _unless(source, "no clones", _exact(findings.copies)),
    ]


def sussmann(network: Network, findings: Findings) -> list[Condition]:
    names = ("no zero outgoing weight", "no neurons equal up to sign", "no constant neuron")
    if not (is_shallow(network) and is_tanh_like(network.layers[0].activation)):
        return [Condition("Sussmann", "all three", None, "for one hidden layer of tanh or sigmoid")]
    faults = (
        list(map(str, findings.dead)),
        _exact(findings.clones),
        list(map(str, findings.constant)),
    )
    return [_unless("Sussmann", name, found) for name, found in zip(names, faults, strict=True)]


def xia_xu(
    network: Network, findings: Findings, narrower: int | None, minimal: bool
) -> list[Condition]:
    """Admissibility, and irreducibility by the corrected rule.

    Args:
        narrower: The width of a narrower network with exactly this function, if one was found.
        minimal: Whether there is proved to be none.
    """
    source, activation = "Xia-Xu", network.layers[0].activation
    if (
        not is_shallow(network)
        or has_skip(network)
        or not (is_relu_like(activation) or is_tanh_like(activation))
    ):
        reason = "for one hidden layer of ReLU, tanh or sigmoid, without a skip"
        return [Condition(source, "admissible, irreducible", None, reason)]
    admissible = _unless(source, "admissible", _degeneracies(findings) + _exact(findings.mergeable))
    if narrower is not None:
        return [admissible, Condition(source, "irreducible", False, f"width {narrower} is enough")]
    detail = "" if minimal else "no narrower network was found, and none ruled out"
    return [admissible, Condition(source, "irreducible", minimal or None, detail)]


def fefferman(network: Network) -> list[Condition]:
    source = "Fefferman"
    if not network.is_chain:
        return [Condition(source, "all three", None, "for networks without skips")]
    return [
        _unless(source, "biases non-zero, distinct in size", list(_bias_faults(network))),
        _unless(source, "weights non-zero", list(_weight_faults(network))),
        Condition(source, "no simple weight ratios", *_ratios(network)),
    ]


def _block(layer: Layer) -> Floats:
    (block,) = layer.weights.values()
    return block


def _bias_faults(network: Network) -> Iterator[str]:
    for index, layer in enumerate(network.layers):
        order = np.argsort(np.abs(layer.bias), kind="stable")
        sizes = np.abs(layer.bias)[order]
        if not sizes.all():
            yield f"{Neuron(index, layer.name, order[0])} has no bias"
        elif len(ties := np.flatnonzero(np.diff(sizes) == 0)):
            first, second = (Neuron(index, layer.name, k) for k in order[ties[0] : ties[0] + 2])
            yield f"{first} and {second} have biases of one size"


def _weight_faults(network: Network) -> Iterator[str]:
    for layer in network.layers:
        if zeros := np.count_nonzero(_block(layer) == 0):
            yield f"{zeros:,} zero in {layer.name}"


def _ratios(network: Network) -> tuple[bool | None, str]:
    """Whether no two weights from one source are in a ratio with a small denominator."""
    total = sum(
        layer.width * (layer.width - 1) // 2 * _block(layer).shape[1] for layer in network.layers
    )
    budget = total if total <= _MAX_RATIOS else _QUICK_RATIOS
    closest = (np.inf, "")
    for index, layer in enumerate(network.layers):
        block, limit = _block(layer), 100 * layer.width**2
        for row in range(1, layer.width):
            for columns in row_batches(block.shape[1], row, _QUICK_RATIOS):
                if budget <= 0:
                    return None, f"{total:,} ratios are too many to test"
                a, b = np.broadcast_arrays(block[row, columns], block[:row, columns])
                budget -= a.size
                sides = np.stack([a, b]), np.stack([b, a])
                misses = np.where(_denominators(*sides) <= limit, -1.0, np.inf)
                if total <= _QUICK_RATIOS and misses.min() > 0:
                    misses = _distances(np.abs(sides[0] / sides[1]), limit)
                where = np.unravel_index(misses.argmin(), misses.shape)
                if misses[where] < closest[0]:
                    rows = (row, int(where[1]))[:: -1 if where[0] else 1]
                    names = [Neuron(index, layer.name, k) for k in rows]
                    weights = (
                        f"weight {columns.start + where[2]} of {names[0]} over that of {names[1]}"
                    )
                    closest = (
                        misses[where],
                        f"{weights} is {_nearest(sides[0][where], sides[1][where], limit)}",
                    )
                if closest[0] < 0:
                    return False, closest[1]
    return True, closest[1] and f"closest: {closest[1]}"


def _denominators(a: Floats, b: Floats) -> Floats:
    """The denominator of each `a / b` in lowest terms; infinite where `b` is zero."""
    (a_digits, a_power), (b_digits, b_power) = _odd_parts(a), _odd_parts(b)
    odd = b_digits // np.maximum(np.gcd(a_digits, b_digits), 1)
    denominators = np.ldexp(odd.astype(np.float64), np.clip(b_power - a_power, 0, 100))
    return np.where(b == 0, np.inf, np.where(a == 0, 1.0, denominators))


def _odd_parts(values: Floats) -> tuple[np.ndarray, np.ndarray]:
    """`|values|` as odd integers times powers of two."""
    fractions, powers = np.frexp(np.abs(values))
    digits = np.ldexp(fractions, 53).astype(np.int64)
    twos = np.frexp(np.maximum(digits & -digits, 1))[1] - 1
    return digits >> twos, powers + twos


def _distances(ratios: Floats, limit: int) -> Floats:
    """Relative distances to the last convergents whose denominators are within `limit`."""
    best, rest = np.full(ratios.shape, np.inf), ratios
    older, denominators = np.zeros_like(ratios), np.ones_like(ratios)
    # Denominators grow at least as fast as the Fibonacci numbers.
    while (within := denominators <= limit).any():
        scaled = ratios * denominators
        best = np.where(within, np.fmin(best, np.abs(scaled - np.rint(scaled)) / scaled), best)
        rest = 1 / (rest - np.floor(rest))
        older, denominators = denominators, np.floor(rest) * denominators + older
    return best


def _nearest(a: float, b: float, limit: int) -> str:
    ratio = Fraction(a) / Fraction(b)
    fraction = ratio.limit_denominator(limit)
    if fraction == ratio:
        return f"exactly {fraction}" if abs(fraction) < 10**20 else "a whole number"
    return f"{fraction}, to a relative {float(abs(fraction / ratio - 1)):.0e}"
