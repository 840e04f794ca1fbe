"""Trying one way of matching after another, until the checker accepts one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from netident.alignment.dense import align, align_quickly
from netident.arrays import Ints
from netident.comparison.checker.outputs import OutputMatch
from netident.comparison.checker.proof import Proof
from netident.comparison.checker.replay import finish, is_clip, replay
from netident.comparison.checker.steps import CloneStep, ProofStep
from netident.comparison.checker.tolerance import Tolerance
from netident.comparison.mapping.matching import Matcher
from netident.comparison.mapping.scales import refit_scales
from netident.comparison.mapping.sketching import pair_by_sketches
from netident.network import Box, Network

_MAX_UNCLIPPED_WIDTH = 2048
"""Writing a clip as ReLUs takes matrices of the square of its width."""
_MAX_ALIGNED_WIDTH = 512
"""Aligning solves assignments, whose time grows as the cube of the width."""
_MOST_BLUR = 2.0**-7
"""A neuron that is blurred more than bfloat16 would has faded, and says nothing of the others."""
_NEARLY = 2
"""The search's scales leave at most about twice the gaps that the best ones would."""
_LOOSENESS = (1e-7, 1e-5, 1e-3)
"""Tried in turn. A tight one keeps near clones apart, and a loose one finds rough copies."""


def prove(
    a: Network, b: Network, tolerance: Tolerance, box: Box | None
) -> tuple[Proof, float] | None:
    """A proof for all inputs, freshly checked, and its bound: zero if any way gives that."""
    is_quantised = a.is_quantised or b.is_quantised
    with np.errstate(all="ignore"):
        for proof in [_in_place(a)] if is_quantised else _proposals(a, b, tolerance):
            if (bound := proof.check(a, b, box=box)) is not None:
                return proof, bound
    return None


def _proposals(a: Network, b: Network, tolerance: Tolerance) -> Iterator[Proof]:
    for form in _forms(a, b):
        first, second = form.arrange(a, b)
        yield from _sketched(form, first, second, tolerance, crowded=False)
        steps, match = _attempt(first, second, tolerance, simplify=True)
        if not (match.holds and match.bound == 0):
            for plain_steps, plain in _pairings(first, second, tolerance, steps, match.holds):
                if plain.holds and (plain.bound == 0 or not match.holds):
                    yield replace(form, steps=plain_steps)
        if match.holds:
            yield replace(form, steps=steps)
        yield from _sketched(form, first, second, tolerance, crowded=True)
    if a.widths == b.widths:
        yield _in_place(a)


def _in_place(network: Network) -> Proof:
    """Converters keep the order, also of faded neurons that rounding has made unrecognisable."""
    steps = (
        CloneStep(len(network.layers) + index, places, index, places, np.ones(layer.width))
        for index, layer in enumerate(network.layers)
        if not layer.activation.is_identity and len(places := np.arange(layer.width))
    )
    return Proof(steps=tuple(steps))


def _sketched(
    form: Proof, first: Network, second: Network, tolerance: Tolerance, *, crowded: bool
) -> Iterator[Proof]:
    relative = tolerance.relative
    if tolerance.small_unit is not None:
        relative = max(relative, _absolute_blur(first), _absolute_blur(second))
    if (steps := pair_by_sketches(first, second, relative, crowded=crowded)) is not None:
        yield replace(form, steps=steps)
        if not tolerance.is_uniform and any((np.abs(step.scales) != 1).any() for step in steps):
            yield replace(form, steps=refit_scales(first, second, steps))


def _absolute_blur(network: Network) -> float:
    """The most that an absolute precision changes a neuron, relative to its weights."""
    shares = (
        own[source].precision.absolute / np.abs(block).mean(axis=1)
        for layer, own in zip(network.layers, network.roundings, strict=True)
        for source, block in layer.weights.items()
        if block.size
    )
    return max((float(x.max(initial=0.0, where=x < _MOST_BLUR)) for x in shares), default=0.0)


def is_nearly_proved(a: Network, b: Network, tolerance: Tolerance) -> bool:
    """Whether the weights match so nearly that a mapping which the search missed might pass."""
    wider = tolerance.widened(_NEARLY)
    with np.errstate(all="ignore"):
        matches = (replay(*x.arrange(a, b), x.steps, wider) for x in _proposals(a, b, wider))
        return any(match is not None and match.holds for match in matches)


def prove_within(
    a: Network, b: Network, atol: float, box: Box | None = None
) -> tuple[Proof, float] | None:
    """A proof that `|A(x) - B(x)| <= bound * max(1, |x|_inf)`, with a bound within `atol`."""
    form = next(_forms(a, b))
    for looseness in _LOOSENESS:
        steps, match = _attempt(*form.arrange(a, b), Tolerance.loose(looseness), simplify=True)
        proof = replace(form, steps=steps, atol=atol, looseness=looseness)
        if match.bound <= atol and (bound := proof.check(a, b, box=box)) is not None:
            return proof, bound
    return None


def _forms(a: Network, b: Network) -> Iterator[Proof]:
    """The smaller network goes first, since it is less likely to need simplifying."""
    form = Proof(steps=(), swapped=b.n_parameters < a.n_parameters)
    yield form
    clips = [layer.width for layer in (*a.layers, *b.layers) if is_clip(layer)]
    if clips and max(clips) <= _MAX_UNCLIPPED_WIDTH:
        yield replace(form, unclipped=True)


def _pairings(
    first: Network,
    second: Network,
    tolerance: Tolerance,
    merged: Sequence[ProofStep],
    is_proved: bool,
) -> Iterator[tuple[tuple[ProofStep, ...], OutputMatch]]:
    """Attempts that pair neurons off as they stand, where that may do better than `merged` did."""
    simplified = any(step.layer < len(first.layers) for step in merged)
    if simplified and (not is_proved or sorted(first.widths) == sorted(second.widths)):
        yield _attempt(first, second, tolerance, simplify=False)
    if (
        is_proved
        or first.widths != second.widths
        or max(first.widths, default=0) > _MAX_ALIGNED_WIDTH
    ):
        return
    # Neurons that rounding has made alike on the way in are told apart by their outgoing weights.
    # A quick alignment mixes them up too, so it may be much further off than rounding.
    rough = align_quickly(first, second)
    if rough is not None and rough.distance <= 3 * tolerance.relative**0.5:
        guide = [np.argsort(partners) for partners in align(first, second).partners]
        yield _attempt(first, second, tolerance, simplify=False, guide=guide)


def _attempt(
    first: Network,
    second: Network,
    tolerance: Tolerance,
    *,
    simplify: bool,
    guide: Sequence[Ints] = (),
) -> tuple[tuple[ProofStep, ...], OutputMatch]:
    matcher = Matcher(first, second, tolerance, simplify=simplify, guide=guide)
    matcher.run()
    with np.errstate(all="ignore"):
        return tuple(matcher.steps), finish(matcher.rewriter, matcher.steps)
