"""The span of the first layer's rows, to which the search keeps when there are more inputs."""

from dataclasses import replace

import numpy as np
from numpy.linalg import norm

from netident.arrays import Bools, Floats
from netident.recovery.corners import draw_corners
from netident.recovery.deep_relu.answers import SHARE_OF_TOLERANCE
from netident.recovery.deep_relu.folding import INPUTS_PER_GROUP, folded
from netident.recovery.deep_relu.measuring import measure_slopes
from netident.recovery.deep_relu.tilts import Tilt
from netident.recovery.deep_relu.view import FAR, MANY_DIMENSIONS, History, View, size

SPAN_PAIRS = 3
"""Of opposite points, which are tested at a time for a gradient outside the span."""
CORNER_PAIRS = 30
"""The same in a box, where a neuron may be on at few corners."""
NEAR_CORNER, OFF_WALL = 0.9, 1e-3
"""Room for steps across the span: at those corners, and at a point where a check failed."""
SPAN_STEP = 1e-3
"""Of the point's length. A tilt of the span that this does not show costs about 1e-10."""
IDLE_GRADIENTS = 6
"""In a row that add nothing, before the span counts as whole. The final check finds the rest."""
GREAT_ANSWERS = 100.0
"""Spreads. With answers as great as this, that tilt would use up a tenth of the tolerance."""
FAR_STEP = 0.02
"""The first try for a Jacobian far out, over the size of the point: a usual spacing of kinks."""
MOST_PASSES = 6
"""Across a span from coarse answers. Each adds its strongest missing directions, or two digits."""
TEST_POINTS, MORE_SITES = 120, 3
"""At which a pass is tested; and the worst, which the next one measures too. A direction that one
site alone shows would pass for a tilt."""
FAR_OFF = 30.0
"""Times what noise and the tolerance allow. The first pass leaves a whole span less tilted."""


def restrict_to_span(view: View, sites: Floats) -> View:
    """Drop the directions along which the function is constant, far out and at the `sites`.

    A first layer narrower than the input confines every gradient to the span of its rows.
    """
    most = view.dimension // INPUTS_PER_GROUP if view.bounded else view.dimension - 1
    if view.bounded and not (view.search.exact and view.dimension > MANY_DIMENSIONS):
        return view
    rows, visited = np.empty((0, view.dimension)), list[tuple[Floats, Floats]]()
    rank, idle, axes, sites = 0, 0, rows, view.confine(sites, OFF_WALL)
    while idle < IDLE_GRADIENTS and rank <= most:
        points = _outlying_points(view, rows)
        if rank and view.search.exact:
            points = points[leaves_span(view, axes[:rank], points)]
        points = np.vstack([sites, points[:2]])
        if not len(points):
            idle += 2
            continue
        jacobians, errors = measure_slopes(view, points, FAR_STEP * size(points))
        rows, sites = np.vstack([rows, *(jacobians.mT / errors[:, None, None])]), sites[:0]
        visited += [(points[k], jacobians[k]) for k in np.flatnonzero(np.isfinite(errors))]
        _, strengths, axes = np.linalg.svd(rows, full_matrices=False)
        found = int(np.sum(strengths > view.sigmas * np.sqrt(sum(rows.shape))))
        # With several outputs, a Jacobian tests more than a gradient does.
        rank, idle = (
            found,
            0 if found > rank else idle + min(view.search.n_outputs, IDLE_GRADIENTS // 2),
        )
    if not 0 < rank <= most:
        return view
    basis, (points, jacobians) = axes[:rank], map(np.array, zip(*visited, strict=True))
    if not view.search.exact:
        basis = _completed(view, basis, points, jacobians.mT)
    elif view.bounded and np.abs(view.history.rows()[1]).max() > GREAT_ANSWERS:
        # The check in a box allows the same error everywhere, however great the answers are.
        tilt = Tilt(view.search, basis)
        tilt.measure(points, jacobians.mT @ basis.T, 1.0)
        basis = np.linalg.qr(tilt.rows.T)[0].T
    if view.bounded:
        return folded(view, basis)
    return view if len(basis) > most else replace(view, basis=basis, history=History())


def _outlying_points(view: View, gradients: Floats) -> Floats:
    """Far out, each first-layer neuron is on at one of two opposite points."""
    if view.bounded:
        corners = NEAR_CORNER * draw_corners(gradients, CORNER_PAIRS, view.rng)
        return np.vstack([corners, -corners])
    return FAR * np.kron(view.rng.normal(size=(SPAN_PAIRS, view.dimension)), [[1], [-1]])


def leaves_span(view: View, basis: Floats, points: Floats) -> Bools:
    """Whether a step across the span changes the function. Two queries spare a whole Jacobian."""
    changes, noises, lengths = _stepped_across(view, basis, points, SPAN_STEP)
    # In a box no move is longer than about one, so a slight tilt cannot add up to much.
    slight = view.bounded * SHARE_OF_TOLERANCE * view.search.tolerance * lengths
    return changes > np.maximum(view.sigmas * noises, slight)


def _stepped_across(
    view: View, basis: Floats, points: Floats, share: float
) -> tuple[Floats, Floats, Floats]:
    """What steps of this share of the points' lengths change; the noise; and the steps' sizes."""
    moves = view.rng.normal(size=points.shape)
    moves -= moves @ basis.T @ basis
    points = view.confine(points, OFF_WALL)
    lengths = np.minimum(share * size(points), view.reach(points, moves))
    values, noises = view.ask(np.stack([points, points + lengths[:, None] * moves]))
    return norm(values[1] - values[0], axis=1), noises[0], lengths


def _completed(view: View, basis: Floats, points: Floats, jacobians: Floats) -> Floats:
    """From coarse answers, whose short steps leave it tilted and lose its weak directions."""
    # The last steps are as long as the point, beyond which the noise would grow with them.
    length, longest = 1.0, np.sqrt(view.dimension)
    for _ in range(MOST_PASSES):
        tilt = Tilt(view.search, basis)
        jacobians = tilt.measure(points, jacobians @ basis.T, length)
        basis = np.linalg.qr(np.vstack([tilt.rows, tilt.lacking()]).T)[0].T
        if len(basis) == view.dimension:
            break
        tests = view.sample(TEST_POINTS)
        changes, noises, sizes = _stepped_across(view, basis, tests, 1.0)
        changes /= view.sigmas * noises + SHARE_OF_TOLERANCE * view.search.tolerance * sizes
        if (added := len(basis) - len(tilt.basis)) or changes.max() > FAR_OFF:
            sites = tests[np.argsort(-changes)[: MORE_SITES + added]]
            slopes, errors = measure_slopes(view, sites, FAR_STEP * size(sites))
            points = np.vstack([points, sites[np.isfinite(errors)]])
            jacobians = np.vstack([jacobians, slopes[np.isfinite(errors)].mT])
            length = 1.0
        elif length == longest:
            break
        else:
            length = longest
    return basis
