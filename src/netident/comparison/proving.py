"""Trying one way of matching after another, until the checker accepts one."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from netident.comparison.alignment import align_quickly, why_not_alignable
from netident.comparison.checker.outputs import Finding
from netident.comparison.checker.proof import Proof
from netident.comparison.checker.replay import finish, is_clip
from netident.comparison.checker.steps import Clones, Step
from netident.comparison.checker.tolerance import Tolerance
from netident.comparison.matching import Matcher
from netident.network import Network

_MAX_UNCLIPPED_WIDTH = 2048


def prove(a: Network, b: Network, tolerance: Tolerance) -> tuple[Proof, float] | None:
    """A proof for all inputs and its bound, with a bound of zero if any way gives one."""
    for form in _forms(a, b):
        first, second = form.arrange(a, b)
        steps, finding = _attempt(first, second, tolerance, simplify=True)
        simplified = any(step.layer < len(first.layers) for step in steps)
        may_pair_off = not finding.holds or sorted(first.widths) == sorted(second.widths)
        if simplified and may_pair_off and not (finding.holds and finding.bound == 0):
            plain_steps, plain = _attempt(first, second, tolerance, simplify=False)
            # Leaving near clones unmerged must not excuse what merging them has exposed.
            if plain.holds and (plain.bound == 0 or not finding.agree):
                steps, finding = plain_steps, plain
        if finding.holds:
            return replace(form, steps=steps), finding.bound
    return None


def _forms(a: Network, b: Network) -> Iterator[Proof]:
    """The smaller network goes first, since it is less likely to need simplifying."""
    form = Proof(steps=(), swapped=b.n_parameters < a.n_parameters)
    yield form
    clips = [layer.width for layer in (*a.layers, *b.layers) if is_clip(layer)]
    if clips and max(clips) <= _MAX_UNCLIPPED_WIDTH:
        yield replace(form, unclipped=True)


def _attempt(
    first: Network, second: Network, tolerance: Tolerance, *, simplify: bool
) -> tuple[tuple[Step, ...], Finding]:
    matcher = Matcher(first, second, tolerance, simplify=simplify)
    matcher.run()
    with np.errstate(all="ignore"):
        return tuple(matcher.steps), finish(matcher.ledger, matcher.steps)


def guide(a: Network, b: Network, steps: tuple[Step, ...]) -> tuple[Clones, ...]:
    """Partners for bounding on a box: the clones in `steps`, and for the rest the most similar."""
    clones = [
        step for step in steps if isinstance(step, Clones) and step.partner_layer < step.layer
    ]
    if why_not_alignable(a, b):
        return tuple(clones)
    alignment = align_quickly(a, b)
    pairs = [*zip(alignment.partners, alignment.scales, strict=True)]
    pairs.append((np.arange(a.n_outputs), np.ones(a.n_outputs)))
    for index, (neurons, scales) in enumerate(pairs):
        layer = len(a.layers) + index
        taken = [neuron for step in clones if step.layer == layer for neuron in step.neurons]
        partners = np.flatnonzero((neurons >= 0) & ~np.isin(neurons, taken))
        if len(partners) and not b.layers[index].activation.is_identity:
            clones.append(Clones(layer, neurons[partners], index, partners, 1 / scales[partners]))
    return tuple(clones)
