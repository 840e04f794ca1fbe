"""A box of many inputs, folded into a cube with one coordinate for each dimension of a span.

The inputs are dealt into groups, and each coordinate moves one group. The cube then lies within the
box, and reaches about two thirds as far along the first layer's rows. For a point beyond that, the
inputs are dealt anew, and what is known moves to the new coordinates. Nothing here asks the oracle.
"""

from dataclasses import replace

import numpy as np
from numpy.linalg import norm

from netident.arrays import Floats
from netident.recovery.deep_relu.measuring import Facet
from netident.recovery.deep_relu.partial_network import PartialNetwork
from netident.recovery.deep_relu.view import History, View

INPUTS_PER_GROUP = 3
"""At least. With fewer, folding saves little and leaves the cube lopsided."""
DEALS = 12
"""Rounds of dealing the inputs to axes and turning the axes to suit. Few inputs move after that."""
FLATTENINGS = 0.0, 0.3, 0.6, 1.0
"""Powers of a point's coordinates that are tried as the inputs' gains. Low ones leave more room."""
ON_WALL = 1e-6
"""By which a point may lie outside the cube, from the errors of solving for it."""


def folded(view: View, span: Floats, gains: Floats | None = None) -> View:
    """Groups whose effects on the span are as long and as nearly orthogonal as can be found.

    Args:
        span: Orthonormal rows.
        gains: How far each input moves with its group. By default all the way, in either direction.
    """
    from scipy.linalg import polar, qr

    columns, inputs = span if gains is None else span * gains, np.arange(len(span.T))
    # Each group keeps one of some independent inputs, so that none is empty.
    founders = qr(columns, mode="r", pivoting=True)[1][: len(span)]
    effects = columns[:, founders].T
    for _ in range(DEALS):
        scores = polar(effects)[0] @ columns
        groups = (np.abs(scores) if gains is None else scores).argmax(axis=0)
        groups[founders] = np.arange(len(span))
        basis = np.zeros_like(span)
        basis[groups, inputs] = np.sign(scores[groups, inputs]) if gains is None else gains
        effects = basis @ span.T
    duals = np.asarray(np.linalg.solve(effects.T, span), dtype=np.float64)
    return replace(view, basis=basis, duals=duals, history=History())


def span_of(view: View) -> Floats:
    assert view.duals is not None
    return np.linalg.qr(view.duals.T)[0].T


def is_outside(point: Floats) -> bool:
    return bool(np.abs(point).max() > 1 + ON_WALL)


def refolded(view: View, point: Floats) -> View:
    """A cube that holds a point which lies outside this one, but within the box."""
    from scipy.optimize import lsq_linear

    span = span_of(view)
    inputs = lsq_linear(span, span @ view.expand(point), bounds=(-1, 1), tol=1e-14).x
    for power in FLATTENINGS:
        other = folded(view, span, np.sign(inputs) * np.abs(inputs / np.abs(inputs).max()) ** power)
        if not is_outside(other.contract(inputs)):
            break
    points, values, noise = view.history.rows()
    other.history.add(moved_points(points, view, other), values, noise)
    return other


def moved_points(points: Floats, old: View, new: View) -> Floats:
    return points @ new.contract(old.expand(np.eye(old.dimension)))


def moved_neurons(partial: PartialNetwork, old: View, new: View) -> PartialNetwork:
    """In the new coordinates, each scaled so that its facet's normal is a unit vector again."""
    forth = moved_points(np.eye(old.dimension), old, new)
    back = np.linalg.inv(forth).T
    scales = np.array([1 / norm(x.evidence.facet.normal @ back) for x in partial.neurons])
    neurons = []
    for neuron, scale in zip(partial.neurons, scales, strict=True):
        evidence = neuron.evidence
        point, normal, point_error, normal_error, slopes = evidence.facet
        facet = Facet(
            point @ forth,
            scale * normal @ back,
            scale * point_error,
            scale * normal_error * float(norm(back, 2)),
            slopes @ back,
        )
        evidence = replace(
            evidence,
            facet=facet,
            points=evidence.points @ forth,
            errors=scale * evidence.errors,
            slack=scale * evidence.slack,
            refuted=tuple(x @ forth for x in evidence.refuted),
        )
        read = scales[[partial.index(key) for key in neuron.reads]]
        neurons.append(
            neuron._replace(
                evidence=evidence,
                affine=scale * np.append(neuron.affine[:-1] @ back, neuron.affine[-1]),
                weights=scale * neuron.weights / read,
                error=scale * neuron.error,
            )
        )
    return PartialNetwork(partial.dimension, neurons)
