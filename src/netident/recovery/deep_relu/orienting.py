"""Which way the neurons of a level face, while the search is still under way.

A surface fixes its neuron's weights poorly beyond the neurons that it barely crosses, and the
errors grow from layer to layer. Once the layer before is oriented, a neuron has one weight for each
neuron there and no others, which its kinks fix far better. Nothing here asks the oracle.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.linalg import norm

from netident.activations import Activation
from netident.arrays import Bools, Floats
from netident.numerics.steady_svd import steady_svd
from netident.recovery.deep_relu.chains import within, within_chain
from netident.recovery.deep_relu.evidence import Posterior, fit_afresh
from netident.recovery.deep_relu.partial_network import PartialNetwork, TracedNeuron
from netident.recovery.deep_relu.settling import settled
from netident.recovery.deep_relu.signs import Readers, beyond_span, by_least_rank, orient
from netident.recovery.deep_relu.tracing import TraceResult
from netident.recovery.deep_relu.view import View

WEIGHT_NOISE = 1e-9
"""Of a weight that a deep crossing has measured, several layers in."""
LOOSE = 100 * WEIGHT_NOISE
"""A greater doubt would tilt the equations by more than `orient` allows."""
SPANNED = 1e-4
"""Readers that span a whole level this closely would span any neuron, and so show none."""
SPARE_WEIGHTS = 2
"""Of a neuron, beyond those that its readers' span can match. One may be zero by chance."""


def rechained(
    view: View, partial: PartialNetwork, level: int, activation: Activation | None
) -> tuple[list[TracedNeuron], Activation | None]:
    """The neurons up to `level`, solved anew from the level before; and the slope, if known."""
    lower = partial.up_to(level - 1)
    readers = [x for x in partial.neurons if x.level == level]
    if not (readers and lower.count):
        return [*lower.neurons, *readers], activation
    fits = [fit_afresh(view, lower.base(), x.evidence) for x in readers]
    read, chains = lower.hinges.levels[-1], [within_chain(x) for x in fits]
    if unknown := np.isnan(lower.linear_shares[read]).sum():
        lower, activation = _oriented(lower, chains, activation)
        if np.isnan(lower.linear_shares[read]).sum() < unknown:
            for fit in fits:
                fit.base = lower.base()
            chains = [within_chain(x) for x in fits]
    if activation and not activation.tails[0].slope and (read_so := _as_read(view, lower, chains)):
        lower = read_so
        fits = [fit_afresh(view, lower.base(), x.evidence) for x in readers]
        chains = [within_chain(x) for x in fits]
    rows, firm = np.array([x.row() for x in chains]), np.array([_firm(x, read) for x in chains])
    neurons = list(lower.neurons)
    for index, (old, fit) in enumerate(zip(readers, fits, strict=True)):
        fit.base = lower.base()._replace(siblings=rows[firm & (np.arange(len(fits)) != index)])
        good = fit.misfit < view.sigmas
        neurons.append(
            settled(lower, TraceResult(fit, 0, old.error), old.key, like=old) if good else old
        )
    return neurons, activation


def _firm(chain: Posterior, read: slice) -> bool:
    """Whether only bends at the level before may be loose."""
    return bool((chain.doubts[: read.start] < LOOSE).all() and chain.misfit < chain.view.sigmas)


def _facing(neuron: TracedNeuron, sign: float, slope: float) -> TracedNeuron:
    share = (slope if sign > 0 else -1.0) / (1 - slope)
    return neuron._replace(evidence=replace(neuron.evidence, linear_share=share))


def _oriented(
    lower: PartialNetwork, chains: list[Posterior], activation: Activation | None
) -> tuple[PartialNetwork, Activation | None]:
    read, neurons = lower.hinges.levels[-1], list(lower.neurons)
    groups = [_split(x, read) for x in _groups(chains, read)]
    orientation = orient(groups, activation, WEIGHT_NOISE)
    for group in groups if activation else ():
        orientation = by_least_rank(group, orientation, WEIGHT_NOISE)
    signs, sure, found, _ = orientation
    for index in read.start + np.flatnonzero(sure & np.isnan(lower.linear_shares[read])):
        neurons[index] = _facing(neurons[index], signs[index - read.start], found.tails[0].slope)
    return PartialNetwork(lower.dimension, neurons), found if sure.any() else activation


def _groups(chains: list[Posterior], read: slice) -> Iterator[list[Posterior]]:
    """Neurons that are always on cancel only in mixtures of readers, which must leave the same
    bends loose, or fewer."""
    yield from ([x] for x in chains if not _firm(x, read))
    firm = [x for x in chains if _firm(x, read)]
    loose = np.array([x.doubts[read] > LOOSE for x in firm])
    for pattern in np.unique(loose, axis=0):
        yield [firm[k] for k in np.flatnonzero((loose <= pattern).all(axis=1))]


def _split(chains: list[Posterior], read: slice) -> Readers:
    """What some neurons take of a level's absolute values, and of the features before that."""
    hinges = chains[0].base.hinges
    known = hinges.first + read.start
    # A bias is free.
    earlier = np.delete(np.arange(known), hinges.first - 1)
    preactivations = hinges.weights[read][:, earlier].T
    columns = np.hstack(
        [np.transpose([x.row() for x in chains]), *(x.row_of(x.root.T).T for x in chains)]
    )
    absolutes = columns[known:] / 2
    remainders = columns[earlier] + preactivations @ absolutes
    count = len(chains)
    loose: Bools = norm(absolutes[:, count:], axis=1) > LOOSE
    axes, doubts, _ = steady_svd(remainders[:, count:])
    free = np.hstack([axes[:, doubts > LOOSE], preactivations[:, loose]])
    return Readers(
        beyond_span(preactivations, free, WEIGHT_NOISE),
        absolutes[:, :count] * ~loose[:, None],
        beyond_span(remainders[:, :count], free, WEIGHT_NOISE),
    )


def _as_read(view: View, lower: PartialNetwork, chains: list[Posterior]) -> PartialNetwork | None:
    """With each neuron that is nearly always on, as its readers show it.

    Its own surface is too small to fix its weights or its side. But they take it for one that is
    always on, so it lies in the span of what they read besides the other neurons.
    """
    hinges, read, neurons = lower.hinges, lower.hinges.levels[-1], list(lower.neurons)
    shares, own = lower.linear_shares[read], hinges.weights[read]
    rows = np.array([x.row() for x in chains if _firm(x, read)])
    if not len(rows) or np.isnan(shares).all() or not np.isnan(shares).any():
        return None
    kinks = np.vstack([x.evidence.points for x in chains])
    sides = np.sign(np.median(lower.values(kinks)[:, read], axis=0))
    known = hinges.first + read.start
    # Only the rare side of a neuron that is not oriented counts as its output.
    linear = np.where(np.isnan(shares), -1.0 * (sides > 0), shares)
    passed: Floats = (rows - rows[:, known:] * linear @ own)[:, :known]
    constant = np.eye(known)[:, [hinges.first - 1]]
    span = np.hstack([constant, passed.T / (norm(rows, axis=1) + 1e-300)])
    others = own[~np.isnan(shares), :known].T
    if norm(beyond_span(others, span, WEIGHT_NOISE)) < SPANNED:
        return None
    for index in read.start + np.flatnonzero(np.isnan(shares)):
        old = neurons[index]
        fit = fit_afresh(view, lower.base(old.level), old.evidence)
        seen, freedom = within(fit, passed)
        if (
            seen.misfit < view.sigmas
            and freedom + SPARE_WEIGHTS <= len(fit.coefficients) - fit.open.sum()
        ):
            new = settled(lower, TraceResult(seen, 0, old.error), old.key, as_chain=False)
            side = np.median(lower.hinges.evaluate(kinks)[1] @ lower.row(new))
            neurons[index] = _facing(new, side, 0.0)
    if all(x is y for x, y in zip(neurons, lower.neurons, strict=True)):
        return None
    return PartialNetwork(lower.dimension, neurons)
