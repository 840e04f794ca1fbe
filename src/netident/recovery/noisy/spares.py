"""Neurons that a fit does not need: those that have vanished, and the parts of one that split."""

from dataclasses import replace

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.recovery.shallow.neurons import Neurons

TELLING_OUTPUTS = 32
"""From here on, the outgoing weights of two neurons are nearly orthogonal unless they are one."""

_SIGMAS = 2.0
"""Sizes and angles below this many standard errors count as zero. Later fits correct mistakes."""
_PARALLEL, _SIGMAS_IF_ALIKE = 0.9, 30.0
"""With such a cosine between their outgoing weights, two parts trade weights beyond any error."""
_WIDEST_SPLIT = 0.3
"""The angle between two parts of one neuron; twice that if their outgoing weights are alike."""


def without_spares(neurons: Neurons, faintest: float) -> Neurons:
    """Drop what has shrunk to its own error, and add up the parts of a neuron that has split."""
    neurons = neurons[neurons.sizes > np.maximum(_SIGMAS * neurons.errors, faintest)]
    if len(neurons) < 2:
        return neurons
    (twins, distances), sizes = neurons.nearest(), neurons.sizes
    shares = np.mean(neurons.outgoing * neurons.outgoing[twins], axis=1) / sizes[twins] ** 2
    # Among many outputs, parallel outgoing weights are no coincidence.
    alike = np.abs(shares) * sizes[twins] > _PARALLEL * sizes
    sigmas = np.where(
        alike & (neurons.outgoing.shape[1] >= TELLING_OUTPUTS), _SIGMAS_IF_ALIKE, _SIGMAS
    )
    same = distances < np.minimum(
        sigmas * (neurons.relative_errors + neurons.relative_errors[twins]),
        np.where(sigmas > _SIGMAS, 2, 1) * _WIDEST_SPLIT,
    )
    return summed(neurons, twins, distances, same)


def summed(neurons: Neurons, twins: Ints, distances: Floats, same: Bools) -> Neurons:
    """Add each neuron that is the `same` as its twin, at these `distances`, to a larger twin."""
    sizes = neurons.sizes
    same = same & (sizes < sizes[twins])
    same &= ~same[twins]
    parts, wholes = np.flatnonzero(same), twins[same]
    planes, errors = np.c_[neurons.normals, neurons.offsets], neurons.errors.copy()
    signs = np.sign(np.sum(planes[parts] * planes[wholes], axis=1))
    outgoing = neurons.outgoing.copy()
    np.add.at(outgoing, wholes, outgoing[parts])
    # The sum of two nearly equal terms of rank one, to first order in their difference.
    pulls = np.sum(neurons.outgoing[parts] * outgoing[wholes], axis=1)
    pulls = np.clip(pulls / (np.sum(outgoing[wholes] ** 2, axis=1) + 1e-300), -1, 1)
    np.add.at(planes, wholes, pulls[:, None] * (signs[:, None] * planes[parts] - planes[wholes]))
    np.maximum.at(errors, wholes, (distances * sizes)[parts] / 2)
    return with_planes(replace(neurons, outgoing=outgoing), planes, errors)[~same]


def with_planes(neurons: Neurons, planes: Floats, errors: Floats) -> Neurons:
    lengths = np.maximum(np.linalg.norm(planes[:, :-1], axis=1, keepdims=True), 1e-300)
    planes, outgoing = planes / lengths, neurons.outgoing * lengths
    return Neurons(planes[:, :-1], planes[:, -1], outgoing, errors, neurons.measured_alone)
