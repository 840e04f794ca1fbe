"""When no proof is found: which neurons have no partner, and how to say so."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from heapq import nlargest
from typing import NamedTuple

import numpy as np

from netident.alignment.dense import align_quickly
from netident.arrays import Bools
from netident.comparison.checker.forms import TYPICAL
from netident.comparison.checker.outputs import conclude
from netident.comparison.checker.steps import CloneStep, ProofStep
from netident.comparison.checker.tolerance import Tolerance
from netident.comparison.mapping.matching import Matcher
from netident.display import listed
from netident.network import Layer, Network

_LISTED_NEURONS = 4
_LISTED_LAYERS = 6
_CLOSE = 0.1
"""Of the weights' size: more than 8-bit rounding moves them, and far less than retraining."""


class Orphan(NamedTuple):
    """A neuron that reaches an output and has no partner. `side` is 0 for A and 1 for B."""

    side: int
    layer: int
    neuron: int


@dataclass(frozen=True)
class PartialMapping:
    """The mapping that remains when differences are overlooked, and what it leaves out.

    Attributes:
        orphans: Those of the layers with fewest come first, since a lone one is the best lead.
        near_clones: The neurons that lost most in being merged with another of their layer.
        outputs_agree: Whether the outputs have the same weights on the neurons with partners.
        is_loose: Whether partners are merely close.
    """

    steps: tuple[ProofStep, ...]
    orphans: tuple[Orphan, ...]
    near_clones: tuple[Orphan, ...]
    outputs_agree: bool
    is_loose: bool = False


def match_partly(a: Network, b: Network, tolerance: Tolerance) -> PartialMapping:
    matcher = _LenientMatcher(a, b, tolerance)
    matcher.run()
    with np.errstate(all="ignore"):
        outputs_agree = conclude(matcher.rewriter).agree

    def named(index: int, neuron: int) -> Orphan:
        side = int(index >= len(a.layers))
        return Orphan(side, index - side * len(a.layers), int(neuron))

    lonely = [alone & live for alone, live in zip(matcher.alone(), matcher.live(), strict=True)]
    orphans = [
        named(index, neuron)
        for index in np.argsort([mask.sum() for mask in lonely], kind="stable").tolist()
        for neuron in np.flatnonzero(lonely[index]).tolist()
    ]
    merged = [
        (matcher.rewriter.entries[step.layer].values.errors[neuron, TYPICAL], step.layer, neuron)
        for step in matcher.steps
        if isinstance(step, CloneStep) and step.partner_layer == step.layer
        for neuron in step.neurons
    ]
    near_clones = [named(*place) for error, *place in nlargest(_LISTED_NEURONS, merged) if error]
    return PartialMapping(tuple(matcher.steps), tuple(orphans), tuple(near_clones), outputs_agree)


class _LenientMatcher(Matcher):
    """Matches each layer by its weights on partnered neurons alone, so that one odd neuron does
    not make orphans of all that follow. What it finds proves nothing.
    """

    def match_layer(self, index: int) -> None:
        super().match_layer(index)
        if index < self.boundary or index == len(self.rewriter.layers) - 1:
            return
        steps = [step for step in self._across() if step.layer == index]
        alone = self.alone()
        for layer in {index, *(step.partner_layer for step in steps)}:
            entry = self.rewriter.entries[layer]
            # With most of a layer unknown, anything would seem to match.
            if alone[layer].any() and not _is_most(alone[layer].sum(), len(alone[layer])):
                self.rewriter.atoms.typical[entry.first_atom + np.flatnonzero(alone[layer])] = 0
                if entry.activation.is_step:
                    # What a saturated neuron adds to the next layer may sit in its biases instead.
                    self.rewriter.atoms.typical[self.rewriter.atoms.one] = 0
                self.forget_keys()

    def _across(self) -> Iterator[CloneStep]:
        for step in self.steps:
            if isinstance(step, CloneStep) and step.partner_layer < self.boundary <= step.layer:
                yield step

    def alone(self) -> list[Bools]:
        """Per layer, the standing neurons that no neuron of the other network is a clone of."""
        alone = [entry.standing.copy() for entry in self.rewriter.entries]
        for step in self._across():
            alone[step.partner_layer][step.partners] = False
        return alone

    def live(self) -> list[Bools]:
        """Per layer, the neurons that reach an output through weights that do not cancel."""
        rewriter, live = self.rewriter, []
        read = np.zeros(rewriter.atoms.one + 1, dtype=bool)
        for index, entry in reversed(list(enumerate(rewriter.entries))):
            is_output = index in (self.boundary - 1, len(rewriter.entries) - 1)
            live.append(read[entry.values.atoms] & (entry.values.gains != 0) | is_output)
            forms = entry.forms.take(np.flatnonzero(live[-1]))
            is_read = np.abs(forms.coefficients) > forms.slack(rewriter.tolerance)
            read[forms.columns] |= is_read.any(axis=0)
        return live[::-1]


def pair_loosely(a: Network, b: Network, mapping: PartialMapping) -> PartialMapping | None:
    """Where most of a layer is unmatched only because every weight moved a little, as in a
    recovered or fine-tuned copy: the pairing that aligning finds.
    """
    counts = Counter(orphan[:2] for orphan in mapping.orphans)
    widths = [[layer.width for layer in network.layers] for network in (a, b)]
    is_crowd = any(_is_most(count, widths[side][k]) for (side, k), count in counts.items())
    steps = aligned_steps(a, b) if is_crowd and _ending(a) == _ending(b) else None
    if steps is None:
        return None
    orphans = [
        Orphan(side, index, k)
        for index, step in enumerate(steps)
        for side, paired in enumerate((step.partners, step.neurons))
        for k in np.setdiff1d(range(widths[side][index]), paired).tolist()
    ]
    return PartialMapping(tuple(steps), tuple(orphans), (), outputs_agree=False, is_loose=True)


def aligned_steps(a: Network, b: Network) -> list[CloneStep] | None:
    """For each hidden layer, the pairs that aligning finds. None unless the weights come close."""
    alignment = align_quickly(a, b)
    if alignment is None or not alignment.distance < _CLOSE:
        return None
    return [
        CloneStep(len(a.layers) + k, neurons, k, np.arange(len(neurons)), 1 / scales).only(
            neurons >= 0
        )
        for k, (neurons, scales) in enumerate(
            zip(alignment.partners, alignment.scales, strict=True)
        )
    ]


def changed_activations(
    a: Network, b: Network, mapping: PartialMapping, tolerance: Tolerance
) -> tuple[str, bool] | None:
    """A sentence on hidden activations that keep neurons apart, and whether nothing else does."""
    if len(a.layers) != len(b.layers):
        return None
    pairs = list(zip(a.hidden, b.hidden, strict=True))
    changed = [k for k, (x, y) in enumerate(pairs) if x.activation != y.activation]
    # A sigmoid layer can match a tanh one, with other weights.
    if not {orphan.layer for orphan in mapping.orphans} & set(changed):
        return None
    layers = [Layer(y.name, y.weights, y.bias, x.activation, y.rounding) for x, y in pairs]
    swapped = match_partly(a, replace(b, layers=(*layers, b.output)), tolerance)
    ours, theirs = (layer.activation for layer in pairs[changed[0]])
    names = [
        b.layers[k].name
        for k in changed
        if pairs[k][1].activation == theirs and pairs[k][0].activation == ours
    ]
    is_all = swapped.outputs_agree and not swapped.orphans
    ending = " The weights match." if is_all else ""
    return f"The activation of {listed(names, 3)} is {ours} in A and {theirs} in B.{ending}", is_all


def explain(a: Network, b: Network, mapping: PartialMapping) -> list[str]:
    """Sentences on how the weights differ."""
    notes, endings = [], (_ending(a), _ending(b))
    if endings[0] != endings[1] and not mapping.outputs_agree:
        notes.append(_contrast(*endings))
    by_layer = defaultdict(list)
    for side, layer, neuron in mapping.orphans:
        if not notes or layer < len((a, b)[side].hidden):
            by_layer[layer, side].append(str(neuron))
    for (layer, side), neurons in sorted(by_layer.items())[:_LISTED_LAYERS]:
        own = (a, b)[side].layers[layer]
        amount = "one neuron" if len(neurons) == 1 else f"{len(neurons)} of {own.width} neurons"
        which = f": {own.name}[{', '.join(neurons)}]" if len(neurons) <= _LISTED_NEURONS else ""
        notes.append(f"{'AB'[side]} has {amount} in {own.name} with no partner{which}.")
        if side == 1 and _is_most(len(neurons), own.width):
            break
    if mapping.is_loose:
        who = "Every other neuron" if notes else "Every neuron"
        notes.append(f"{who} has a close partner, but their weights differ by more than rounding.")
    if notes:
        return notes
    if not mapping.outputs_agree:
        return [f"Every neuron has a partner, but the weights of {b.output.name} differ."]
    note = "Every neuron has a partner, but large terms that should cancel leave more than rounding"
    for side, layer, neuron in mapping.near_clones[:1]:
        name = (a, b)[side].layers[layer].name
        note += f": {name}[{neuron}] of {'AB'[side]} is only nearly a clone"
    return [note + "."]


def _is_most(count: int, width: int) -> bool:
    return count > max(2, width / 2)


def _ending(network: Network) -> str:
    last = network.output.activation
    name = "" if last.is_identity else last.spec.replace("relu", "ReLU")
    return " then ".join(filter(None, [name, network.head]))


def _contrast(ours: str, theirs: str) -> str:
    if ours and theirs:
        return f"A ends in {ours} and B in {theirs}."
    has, lacks = "AB" if ours else "BA"
    return f"{has} ends in a {ours or theirs} and {lacks} does not."
