"""Which way the neurons of a level face, while the search is still under way.

A surface fixes its neuron's weights poorly beyond the neurons that it barely crosses, and the
errors grow from layer to layer. Once the layer before is oriented, a neuron has one weight for each
neuron there and no others, which its kinks fix far better. Nothing here asks the oracle.
"""

from dataclasses import replace

import numpy as np

from netident.activations import Activation
from netident.recovery.deep_relu.evidence import Posterior, fit_afresh
from netident.recovery.deep_relu.partial_network import PartialNetwork, TracedNeuron
from netident.recovery.deep_relu.settling import settled
from netident.recovery.deep_relu.signs import Readers, beyond_span, orient
from netident.recovery.deep_relu.tracing import TraceResult
from netident.recovery.deep_relu.view import View

WEIGHT_NOISE = 1e-9
"""Of a weight that a deep crossing has measured, several layers in."""
LOOSE = 100 * WEIGHT_NOISE
"""A greater doubt would tilt the equations by more than `orient` allows."""


def oriented(
    view: View, partial: PartialNetwork, level: int, activation: Activation | None
) -> tuple[list[TracedNeuron], Activation] | None:
    """The neurons up to `level`, if its surfaces orient more of the level before; and the slope."""
    base, (*_, read) = partial.base(level), partial.base(level).hinges.levels
    readers = [x for x in partial.neurons if x.level == level]
    fits = [fit_afresh(view, base, x.evidence) for x in readers]
    chains = [x for fit in fits if (x := fit.within(read) if read.start else fit)]
    if not chains:
        return None
    signs, sure, activation = orient([_split(x, read) for x in chains], activation, WEIGHT_NOISE)
    if not (new := read.start + np.flatnonzero(sure & np.isnan(base.linear_shares[read]))).size:
        return None
    slope, neurons = activation.tails[0].slope, partial.neurons[: read.stop]
    for index in new:
        share = (slope if signs[index - read.start] > 0 else -1.0) / (1 - slope)
        evidence = replace(neurons[index].evidence, linear_share=share)
        neurons[index] = neurons[index]._replace(evidence=evidence)
    lower = PartialNetwork(partial.dimension, neurons)
    for old, fit in zip(readers, fits, strict=True):
        fit.base = lower.base()
        if fit.within(read):
            neurons.append(settled(lower, TraceResult(fit, 0, old.error), old.key, like=old))
        else:
            neurons.append(old)
    return neurons, activation


def _split(fit: Posterior, read: slice) -> Readers:
    """What one neuron takes of a level's absolute values, and of the features before that."""
    known = fit.first + read.start
    # A bias is free.
    earlier = np.delete(np.arange(known), fit.first - 1)
    preactivations = fit.base.hinges.weights[read][:, earlier].T
    columns = np.column_stack([fit.row(), fit.row_of(fit.root.T).T])
    absolutes = columns[known:] / 2
    remainders = columns[earlier] + preactivations @ absolutes
    loose = np.linalg.norm(absolutes[:, 1:], axis=1) > LOOSE
    axes, doubts, _ = np.linalg.svd(remainders[:, 1:], full_matrices=False)
    free = np.hstack([axes[:, doubts > LOOSE], preactivations[:, loose]])
    return Readers(
        beyond_span(preactivations, free, WEIGHT_NOISE),
        absolutes[:, :1] * ~loose[:, None],
        beyond_span(remainders[:, :1], free, WEIGHT_NOISE),
    )
