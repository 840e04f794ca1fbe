"""Whether a traced surface is that of one true neuron, which `identified` rests on.

A surface can be traced to many digits and yet be nobody's. In the long brackets that coarse answers
need, nearly parallel neurons look like one, which lies far outside both if their outgoing weights
have opposite signs. And a span that lacks a direction shows only the projection of a neuron.
"""

import numpy as np

from netident.arrays import Floats
from netident.network.outcome import IDENTIFIED_TO
from netident.recovery.deep_relu.brackets import bracket
from netident.recovery.deep_relu.evidence import Posterior
from netident.recovery.deep_relu.measuring import locate_kinks
from netident.recovery.deep_relu.surface import project
from netident.recovery.deep_relu.view import size
from netident.recovery.hinges import Hinges

STEP = IDENTIFIED_TO / 4
"""A neuron that is too far off to be identified has a kink within this at a fifth of all sites."""
SITES, HITS = 8, 6
"""So with coarse answers it has this many hits once in a thousand times."""
CENTRED = 1e-4
"""Of that step. Exact answers need one kink this close to the middle, which is as unlikely."""
ROOMY = 2.0
"""Starts in a folded box are drawn in by this factor, which leaves room to move out of the span."""


def is_resolved(fit: Posterior, known: Hinges, starts: Floats) -> bool:
    """Look for kinks in very short brackets, which are moved out of the view's span at random."""
    view, exact = fit.view, fit.view.search.exact
    if exact and (view.basis is None or fit.base.hinges.count):
        return True
    spots, _ = project(view, fit.base.hinges, fit.row(), starts / (ROOMY if view.folded else 1))
    brackets = bracket(fit, known, spots, view.ease(spots.points) * spots.normals, STEP)
    points, steps = brackets.points[:SITES], brackets.steps[:SITES]
    aside = view.rng.normal(size=(len(points), view.search.n_inputs)) * size(points)[:, None]
    points, steps, whole = view.expand(points), view.expand(steps), view.whole
    aside -= view.expand(view.contract(aside))
    # In a box the move is shorter, so a kink must be nearer the middle to show as much.
    shares = np.minimum(whole.reach(points, aside) / 2, 1) if view.folded else np.ones(len(points))
    points = points + shares[:, None] * aside

    def hits(at: slice, within: float) -> int:
        kinks = locate_kinks(whole, points[at], steps[at], np.ones(len(points[at])))
        return int(np.sum(kinks.found & (np.abs(kinks.offsets) < within)))

    if exact:
        return any(hits(slice(k, k + 1), CENTRED * shares[k]) for k in range(len(points)))
    return len(points) >= HITS and hits(slice(None), 1.0) >= HITS
