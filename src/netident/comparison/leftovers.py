"""When no proof is found: which neurons have no partner, and how to say so."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools
from netident.comparison.checker.outputs import conclude
from netident.comparison.checker.steps import Clones, Step
from netident.comparison.checker.tolerance import Tolerance
from netident.comparison.matching import Matcher
from netident.network import Network

_LISTED_NEURONS = 4
_LISTED_LAYERS = 3


class Orphan(NamedTuple):
    """A neuron that reaches an output and has no partner. `side` is 0 for A and 1 for B."""

    side: int
    layer: int
    neuron: int


@dataclass(frozen=True)
class Leftovers:
    """The mapping that remains when differences are overlooked, and what it leaves out.

    Attributes:
        orphans: Those of the layers with fewest come first, since a lone one is the best lead.
        outputs_agree: Whether the outputs have the same weights on the neurons with partners.
    """

    steps: tuple[Step, ...]
    orphans: tuple[Orphan, ...]
    outputs_agree: bool


def find_leftovers(a: Network, b: Network, tolerance: Tolerance) -> Leftovers:
    matcher = _Overlooking(a, b, tolerance)
    matcher.run()
    with np.errstate(all="ignore"):
        outputs_agree = conclude(matcher.ledger).agree
    lonely = [alone & live for alone, live in zip(matcher.alone(), matcher.live(), strict=True)]
    orphans = [
        Orphan(
            int(index >= len(a.layers)), index - len(a.layers) * (index >= len(a.layers)), int(n)
        )
        for index in np.argsort([mask.sum() for mask in lonely], kind="stable").tolist()
        for n in np.flatnonzero(lonely[index])
    ]
    return Leftovers(tuple(matcher.steps), tuple(orphans), outputs_agree)


class _Overlooking(Matcher):
    """Matches each layer by its weights on partnered neurons alone, so that one odd neuron does
    not make orphans of all that follow. What it finds proves nothing.
    """

    def match_layer(self, index: int) -> None:
        super().match_layer(index)
        if index < self.boundary or index == len(self.ledger.layers) - 1:
            return
        steps = [step for step in self._across() if step.layer == index]
        alone = self.alone()
        for layer in {index, *(step.partner_layer for step in steps)}:
            entry = self.ledger.entries[layer]
            # With most of a layer unknown, anything would seem to match.
            if alone[layer].sum() <= max(2, len(alone[layer]) / 2) and alone[layer].any():
                self.ledger.atoms.typical[entry.first_atom + np.flatnonzero(alone[layer])] = 0
                if entry.activation.is_step:
                    # What a saturated neuron adds to the next layer may sit in its biases instead.
                    self.ledger.atoms.typical[self.ledger.atoms.one] = 0
                self.forget_keys()

    def _across(self) -> Iterator[Clones]:
        for step in self.steps:
            if isinstance(step, Clones) and step.partner_layer < self.boundary <= step.layer:
                yield step

    def alone(self) -> list[Bools]:
        """Per layer, the standing neurons that no neuron of the other network is a clone of."""
        alone = [entry.standing.copy() for entry in self.ledger.entries]
        for step in self._across():
            alone[step.partner_layer][step.partners] = False
        return alone

    def live(self) -> list[Bools]:
        """Per layer, the neurons that reach an output through weights that do not cancel."""
        ledger, live = self.ledger, []
        read = np.zeros(ledger.atoms.one + 1, dtype=bool)
        for index, entry in reversed(list(enumerate(ledger.entries))):
            is_output = index in (self.boundary - 1, len(ledger.entries) - 1)
            live.append(read[entry.values.atoms] & (entry.values.gains != 0) | is_output)
            columns, coefficients, terms, _ = entry.forms.take(np.flatnonzero(live[-1]))
            read[columns] |= (np.abs(coefficients) > ledger.tolerance.relative * terms).any(axis=0)
        return live[::-1]


def explain(a: Network, b: Network, leftovers: Leftovers) -> list[str]:
    """Sentences on how the weights differ."""
    networks, notes = {"A": a, "B": b}, []
    if (a.head, a.output.activation) != (
        b.head,
        b.output.activation,
    ) and not leftovers.outputs_agree:
        notes.append(_endings(a, b))
    counts = Counter(
        (orphan.layer, orphan.side)
        for orphan in leftovers.orphans
        if not notes or orphan.layer < len((a, b)[orphan.side].hidden)
    )
    for layer, side in sorted(counts)[: 2 * _LISTED_LAYERS]:
        name = "AB"[side]
        own = networks[name].layers[layer]
        neurons = [str(o.neuron) for o in leftovers.orphans if o[:2] == (side, layer)]
        amount = "one neuron" if len(neurons) == 1 else f"{len(neurons)} of {own.width} neurons"
        which = f": {own.name}[{', '.join(neurons)}]" if len(neurons) <= _LISTED_NEURONS else ""
        notes.append(f"{name} has {amount} in {own.name} with no partner{which}.")
        if len(neurons) > max(2, own.width / 2) and side == 1:
            break
    if notes:
        return notes
    if leftovers.outputs_agree:
        return [
            "Every neuron has a partner, but some near clones with large opposite outgoing "
            "weights do not cancel to within rounding."
        ]
    return [f"Every neuron has a partner, but the weights of {b.output.name} differ."]


def _endings(a: Network, b: Network) -> str:
    ours, theirs = (
        " then ".join(
            [
                *([] if n.output.activation.is_identity else [n.output.activation.spec]),
                *([n.head] if n.head else []),
            ]
        )
        for n in (a, b)
    )
    if ours and theirs:
        return f"A ends in {ours} and B in {theirs}."
    return (
        f"A ends in a {ours} and B does not." if ours else f"B ends in a {theirs} and A does not."
    )
