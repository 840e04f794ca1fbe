"""A block as it looks from far away: ReLU gates, and no biases."""

from typing import NamedTuple

import numpy as np

from netident.arrays import Floats, Ints
from netident.recovery.circles import on_circle
from netident.recovery.gated.circle import Switches, scan_circle
from netident.recovery.gated.regression import regress
from netident.recovery.gated.repairs import SHARP, repaired_rows, settled_ups, sharpened_outgoing
from netident.recovery.search import Search, radii

_ATTEMPTS = 4
"""Of a step that crossed a gate, each at a quarter of the length."""
_CHECK_LENGTH = 0.5
"""Of a step: the check must cross no gate itself."""
_USABLE_OUTPUT = 1e-3
"""Of the strongest mixture of outputs. Telling gates apart by a weaker one costs too many
digits."""
_NARROW = 1.25
"""Gates for each usable output. So few share no quadratic form, and each needs two sites on either
side of it, which only opposite sites ensure."""
_LEAST_WEIGHT = 1e-5
"""Of an arc. Normal equations square it, and must keep some digits."""
_WEIGHT_RANGE = 30
"""Between the Jacobians' weights, since even a rough one is needed to tell its gates apart."""
_CROSSED_SIGMAS = 6
"""Of one answer. The check is a difference of two, less a mixture of others."""


class FarBlock(NamedTuple):
    """`(relu(x @ gates.T) * (x @ ups.T)) @ outgoing`, with incoming rows of length one."""

    gates: Floats
    ups: Floats
    outgoing: Floats

    def __call__(self, points: Floats) -> Floats:
        return (np.maximum(points @ self.gates.T, 0) * (points @ self.ups.T)) @ self.outgoing


class _Measured(NamedTuple):
    """The Jacobians at some angles of the circle."""

    angles: Floats
    jacobians: Floats
    errors: Floats


def find_far_block(far: Search) -> FarBlock:
    """From a search that is homogeneous of degree two. It has no rows if no gate switches."""
    plane = far.sample(2)
    if far.n_inputs > 1:
        plane = np.linalg.qr(plane.T)[0].T * np.sqrt(far.n_inputs)
    switches = scan_circle(lambda t: far(on_circle(plane, t)), far.noise, far.rng)
    if not len(switches.angles):
        return FarBlock(plane[:0], plane[:0], switches.slopes)
    far.progress(f"Measuring the {len(switches.angles)} gates of a circle")
    outgoing = switches.slopes / (np.linalg.norm(switches.slopes, axis=1, keepdims=True) + 1e-300)
    strengths = np.linalg.svd(outgoing, compute_uv=False)
    sites = _site_angles(switches.angles, int(np.sum(strengths > _USABLE_OUTPUT * strengths[0])))
    room = np.abs(np.sin(sites[:, None] - switches.angles)).min(axis=1)
    measured = _Measured(sites, *_jacobians(far, on_circle(plane, sites), room))
    distant = _solve(measured, switches, outgoing)
    # A narrow arc blurs the outgoing weights beside it, and the solution magnifies that.
    relative_errors = switches.slope_errors / radii(switches.slopes)
    if far.n_outputs > 1 and relative_errors.max() > SHARP:
        far.progress(
            f"Measuring the outgoing weights of {np.sum(relative_errors > SHARP)} gates again"
        )
        anchors = on_circle(plane, switches.angles)
        outgoing = sharpened_outgoing(far, *distant[:2], outgoing, relative_errors, anchors)
        distant = _solve(measured, switches, outgoing)
    distant = _oriented(far, distant)
    return FarBlock(*repaired_rows(far, *distant, radii(switches.slopes)), distant.outgoing)


def _up_slopes(switches: Switches, outgoing: Floats) -> Floats:
    """Each up value's derivative by the angle, at its switch.

    Half of it is added to the level of every later arc. Narrow arcs say little about their
    level, so all are fitted at once.
    """
    weights = 1 / switches.level_errors
    weights = np.maximum(weights / weights.max(), _LEAST_WEIGHT)
    later = np.tri(len(weights), len(outgoing), -1) / 2
    features, levels = (
        (x - weights**2 @ x / np.sum(weights**2)) * weights[:, None]
        for x in (later, switches.levels)
    )
    return regress(features[:, None], outgoing, levels[..., None])[0, :, 0]


def _site_angles(angles: Floats, rank: int) -> Floats:
    """Angles in wide arcs, with few enough switches between them for the outputs to tell apart."""
    edges = np.r_[angles, angles[0] + np.pi]
    widths = np.diff(edges)
    chunks = np.array_split(np.arange(len(angles)), -(-len(angles) // max(1, rank // 3)))
    arcs = np.array([chunk[widths[chunk].argmax()] for chunk in chunks])
    # Each neuron has two unknown rows, and the quadratic form that all arcs share has two more.
    each = -(-3 // rank)
    shares = np.array([0.5] if each == 1 else [0.25, 0.75, 0.5][:each])
    sites = (edges[arcs, None] + widths[arcs, None] * shares).ravel()
    sites += np.pi * (np.arange(len(sites)) % 2)
    widest = np.argsort(-widths)[np.arange(3) % len(widths)]
    sites = np.r_[sites, edges[widest] + widths[widest] * [0.4, 0.6, 0.45] + [np.pi, 0, np.pi]]
    return np.r_[sites, sites + np.pi] if len(angles) <= _NARROW * rank else sites


def _solve(measured: _Measured, switches: Switches, outgoing: Floats) -> FarBlock:
    """On the circle, gate and up values are known. So Jacobians there are linear in the rows."""
    sites, jacobians, errors = measured
    apart = sites[:, None] - switches.angles
    gate = np.sin(apart)
    up = np.sum(switches.slopes * outgoing, axis=1) * np.cos(apart)
    up += _up_slopes(switches, outgoing) * gate
    # relu(z) is (|z| + z) / 2. The second halves add up to one quadratic form, whichever way the
    # gates face, and its Jacobian is linear on the plane. Projecting that out leaves the first.
    weights = errors.min() / np.clip(errors, 0, _WEIGHT_RANGE * errors.min())
    shared = np.linalg.qr(np.c_[np.cos(sites), np.sin(sites)] * weights[:, None])[0]
    keep = (np.eye(len(sites)) - shared @ shared.T) * weights
    features = np.stack([np.sign(gate) * up, np.abs(gate)], axis=1) / 2
    gates, ups = regress(
        np.tensordot(keep, features, 1), outgoing, np.tensordot(keep, jacobians, 1)
    )
    lengths = [np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-150) for x in (gates, ups)]
    return FarBlock(gates / lengths[0], ups / lengths[1], outgoing * lengths[0] * lengths[1])


def _jacobians(far: Search, points: Floats, room: Floats) -> tuple[Floats, Floats]:
    """Central differences, which are exact for a quadratic, and their errors up to a factor."""
    size, sigmas = far.n_inputs, 1.5 + 4 / np.sqrt(far.n_outputs)
    jacobians, errors = np.zeros((len(points), far.n_outputs, size)), np.zeros(len(points))
    for index, point in enumerate(points):
        # A gate that barely tilts out of the plane is much nearer than its angle suggests.
        step = room[index] * max(np.sqrt(size) / 30, 0.1)
        errors[index], pending = 1 / step, np.arange(size)
        jacobians[index] = _differences(far, point, pending, step)
        shares = far.rng.choice([-1.0, 1.0], size) * _CHECK_LENGTH / np.sqrt(size)
        ahead, behind = far(point + np.outer([step, -step], shares))
        if (
            radii(ahead - behind - 2 * step * jacobians[index] @ shares)
            < _CROSSED_SIGMAS * far.noise
        ):
            continue
        # Some input's step has crossed a gate. The others keep their longer, more precise steps.
        for _ in range(_ATTEMPTS):
            step /= 4
            again = _differences(far, point, pending, step)
            apart = radii((again - jacobians[index][:, pending]).T) > sigmas * far.noise / step
            pending = pending[apart]
            jacobians[index][:, pending] = again[:, apart]
    return jacobians, errors


def _differences(far: Search, point: Floats, axes: Ints, step: float) -> Floats:
    moves = np.zeros((len(axes), len(point)))
    moves[np.arange(len(axes)), axes] = step
    return (far(point + moves) - far(point - moves)).T / (2 * step)


def _oriented(far: Search, distant: FarBlock) -> FarBlock:
    """Turn around the gates that face the wrong way, and settle what the circle saw worst."""
    gates, ups, outgoing = distant
    points = far.sample(sample_size(outgoing, 2))
    ahead, behind = np.split(far(np.vstack([points, -points])), 2)
    ups = settled_ups(gates, ups, outgoing, points, ahead - behind)
    terms = (points @ gates.T) * (points @ ups.T)
    signs = np.sign(regress(terms[:, None], outgoing, (ahead + behind)[..., None])[0])
    return FarBlock(gates * signs, ups, outgoing)


def sample_size(outgoing: Floats, kinds: int) -> int:
    """Enough points for a regression with this many unknowns to a neuron."""
    return 48 + 8 * kinds * len(outgoing) // min(outgoing.shape)
