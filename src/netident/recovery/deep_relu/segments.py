"""Which segments to scan for kinks."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.linalg import norm

from netident.arrays import Floats, Ints
from netident.network import Network
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.measuring import Segment, scan
from netident.recovery.deep_relu.partial_network import PartialNetwork
from netident.recovery.deep_relu.rounding import allow_for_corners
from netident.recovery.deep_relu.view import WALL_MARGIN, View, size
from netident.recovery.lines import CurvedError
from netident.recovery.search import radii

LINE_LENGTH = 100.0
"""Either way, in radii of an ordinary point. Further out, a line meets next to no new neuron."""
WIDEST_SPACING = 0.1
"""Over the length of a point, when the first line has too few kinks to tell."""
PREFER_WORST = 8
"""A power of the misfit. The readout spreads one point's misfit over all, so the greatest are by
far the likeliest to be at fault."""
SEGMENT_LENGTH = 4.0
"""Times the size of its start: enough to leave any region that a neuron cuts off."""
NEAR_WALL = 1e-7
"""Where such a segment may start, since a neuron may cut off the very corner only."""
OFF_CORNER = 0.9
"""The least size of a coordinate at the end of a line, which leaves room for a facet there."""


def first_line(view: View) -> tuple[View, Segment]:
    """A long segment, and the view with the spacing of its kinks."""
    start, towards = view.confine(view.search.sample(2)[:, : view.dimension])
    if view.bounded:
        # From one corner to near the opposite one, a line crosses most planes.
        start, towards = view.confine(np.sign(start) * 0.99), towards / 4 - 0.75 * np.sign(start)
    direction = (towards - start) / radii(towards - start)
    back, ahead = np.minimum(
        view.reach(np.stack([start, start]), np.outer([-1, 1], direction)), LINE_LENGTH
    )
    segment = scan(view, start, direction, -back, ahead)
    lengths = norm(np.diff(segment.corners, axis=0), axis=1) / size(segment.corners[1:])
    return replace(
        view, spacing=min(float(np.median(lengths)), WIDEST_SPACING * view.dimension**0.5)
    ), segment


def carried_over(inner: View, first: Segment) -> tuple[View, Segment]:
    """The first line in a narrower view. A folded box does not hold it, and gets its own."""
    if inner.folded:
        allow_for_corners(inner)
        return first_line(inner)
    spacing = inner.spacing * (inner.dimension / inner.search.n_inputs) ** 0.5
    corners, errors = inner.contract(first.corners), inner.contract(first.errors)
    return replace(inner, spacing=spacing), Segment(corners, errors, first.single)


def across_missing_planes(view: View, planes: PartialNetwork) -> Segment:
    """In a folded box: along directions that the known planes leave out, near where those meet.

    Training has put all planes through the data, which may lie far from the middle of the box.
    """
    rows, biases = np.split(planes.hinges.weights, [view.dimension], axis=1)
    inverse, (along,) = np.linalg.pinv(rows), view.directions(1)
    along, meeting = along - inverse @ (rows @ along), -inverse @ biases[:, 0]
    along *= (norm(meeting) + 1) * view.rng.exponential() / norm(along)
    corners = np.sign([meeting + along, meeting - along])
    start, end = view.confine(corners * view.rng.uniform(OFF_CORNER, 1, corners.shape))
    return scan(view, start, end - start, 0.0, 1.0)


def badly_matched(
    view: View, partial: PartialNetwork, answers: Answers, network: Network, *, stalled: bool
) -> Ints:
    """The places of some of the worst answers, which a missed neuron cuts off."""
    misfit = answers.misfit(network(answers.points)) + 1e-30
    odds = [(misfit / misfit.max()) ** PREFER_WORST]
    if stalled:
        # Where few answers lie, the readout fits the wrong ones and misses the right ones.
        features = partial.hinges.evaluate(answers.points)[1]
        basis = np.linalg.qr(features / answers.tolerances[:, None])[0]
        leverage = np.sum(basis**2, axis=1) + 1e-30
        odds += [(misfit * leverage) ** 2, misfit * leverage**2]
    return np.array([view.rng.choice(len(x), p=x / x.sum()) for x in odds])


def segments_from(view: View, start: Floats) -> list[Segment]:
    """Two, in about opposite directions."""
    start = view.confine(start, NEAR_WALL)
    ahead = view.rng.normal(size=view.dimension) * size(start)
    if view.bounded:
        ahead = view.confine(view.sample(1)[0]) - start
    segments = []
    for direction in (ahead, view.inward(start, -ahead / 2)):
        reach = min(SEGMENT_LENGTH, (1 - WALL_MARGIN) * view.reach(start[None], direction[None])[0])
        with suppress(CurvedError):
            segments.append(scan(view, start, direction, 0.0, reach))
    return segments
