"""Whether a traced surface is that of one true neuron, which `identified` rests on.

A surface can be traced to many digits and yet be nobody's. In the long brackets that coarse answers
need, nearly parallel neurons look like one, which lies far outside both if their outgoing weights
have opposite signs. And a span that lacks a direction shows only the projection of a neuron.
"""

from dataclasses import replace

import numpy as np

from netident.arrays import Floats
from netident.network.outcome import IDENTIFIED_TO
from netident.recovery.deep_relu.brackets import bracket
from netident.recovery.deep_relu.evidence import Posterior
from netident.recovery.deep_relu.measuring import locate_kinks
from netident.recovery.deep_relu.surface import project
from netident.recovery.deep_relu.view import History, size
from netident.recovery.hinges import Hinges

STEP = IDENTIFIED_TO / 4
"""A neuron that is too far off to be identified has a kink within this at a fifth of all sites."""
SITES, HITS = 8, 6
"""So with coarse answers it has this many hits once in a thousand times."""
CENTRED = 1e-4
"""Of that step. Exact answers need one kink this close to the middle, which is as unlikely."""


def is_resolved(fit: Posterior, known: Hinges, starts: Floats) -> bool:
    """Look for kinks in very short brackets, which are moved out of the view's span at random."""
    view, exact = fit.view, fit.view.search.exact
    if exact and (view.basis is None or fit.base.hinges.count):
        return True
    spots, _ = project(view, fit.base.hinges, fit.row(), starts)
    brackets = bracket(fit, known, spots, view.ease(spots.points) * spots.normals, STEP)
    points, steps = brackets.points[:SITES], brackets.steps[:SITES]
    aside = view.rng.normal(size=(len(points), view.search.n_inputs)) * size(points)[:, None]
    points = view.expand(points) + (aside - view.expand(view.contract(aside)))
    whole = view if view.basis is None else replace(view, basis=None, history=History())

    def hits(at: slice, within: float) -> int:
        kinks = locate_kinks(whole, points[at], view.expand(steps[at]), np.ones(len(points[at])))
        return int(np.sum(kinks.found & (np.abs(kinks.offsets) < within)))

    if exact:
        return any(hits(slice(k, k + 1), CENTRED) for k in range(len(points)))
    return len(points) >= HITS and hits(slice(None), 1.0) >= HITS
