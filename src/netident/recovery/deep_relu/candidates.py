"""The search as a whole: trace neurons, assemble a network, and hunt for what it gets wrong."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from netident.activations import get_activation
from netident.arrays import Floats
from netident.network import Network
from netident.oracle import BudgetSpent
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.assembly import layered, lift, with_skips
from netident.recovery.deep_relu.atlas import Atlas
from netident.recovery.deep_relu.hunting import boundary_points
from netident.recovery.deep_relu.measuring import kinks_on_line, restrict_to_span
from netident.recovery.deep_relu.polishing import polished
from netident.recovery.deep_relu.surface import scatter
from netident.recovery.deep_relu.view import View, size
from netident.recovery.lines import CurvedError
from netident.recovery.search import Search

NEARLY = 100.0
"""A misfit below this many tolerances is put down to lost digits, which polishing restores."""
MAX_NEURONS = 600
AUDIT_EVERY = 5
"""Idle lines between audits. A line is idle if the number of neurons reaches no new height."""
MAX_AUDITS = 4
MAX_REJECTIONS = 12
HIDDEN_SHARE = 0.3
"""From the second audit on, a surface may go unseen at this share of its points."""
LENIENT_WORK = 3
"""That lets wrong neurons in too, so it may only multiply the queries spent by this much."""


def deep_relu_candidates(search: Search) -> Iterator[Network]:
    """Networks of ReLU or leaky ReLU layers that match every point asked, hard ones included.

    Keeps `search.best` up to date, and sets `search.reason` when it gives up.
    """
    if search.activation and not search.activation.homogeneous:
        search.reason = f"Deep networks of {search.activation} are not supported."
    elif not search.exact:
        search.reason = "A deep ReLU network can only be recovered from float64 answers."
    else:
        try:
            try:
                yield from _Recovery(search, narrow=search.box is None)
            except _SpanTooSmallError:
                yield from _Recovery(search, narrow=False)
        except CurvedError:
            search.reason = "Its kinks are too many, or it is not piecewise linear."
        else:
            search.reason = "Some of its kinks lie on no neuron that could be traced."


class _SpanTooSmallError(Exception):
    """The function depends on a direction that none of the sampled gradients showed."""


class _Recovery:
    def __init__(self, search: Search, *, narrow: bool) -> None:
        self.search, self.rejections = search, 0
        # Rounding differs from one linear piece to another, so allow for more than was measured.
        view = View(replace(search, noise=2 * search.noise, noise_growth=2 * search.noise_growth))
        # This line comes first because it turns a curved function away cheaply.
        corners = kinks_on_line(view, *view.confine(search.sample(2)), reach=100.0)
        self.view = view = restrict_to_span(view) if narrow else view
        self.first_corners = view.contract(corners)
        self.atlas = Atlas(view)
        self.answers = Answers.ask(view, view.sample(50 + 2 * view.dimension))

    def __iter__(self) -> Iterator[Network]:
        try:
            yield from self._candidates()
        except BudgetSpent:
            self._assemble(stalled=False)
            raise

    def _candidates(self) -> Iterator[Network]:
        corners = self.first_corners
        for idle in self._rounds():
            known = self.atlas.sketch.count
            self.atlas.study(corners)
            self._ask_around(corners, known)
            forms = self._assemble(stalled=idle > 0)
            network = forms[0]
            if self.answers.worst(network) < NEARLY:
                self._hunt()
            if self.answers.worst(network) < NEARLY:
                finished = (polished(form, self.answers) for form in forms)
                if exact := next((x for x in finished if self.answers.worst(x) < 1), None):
                    self.search.best = lift(exact, self.view)
                    yield self.search.best
                self._take_rejection()
            corners = self._line_through_misfit(network, idle)

    def _rounds(self) -> Iterator[int]:
        """The number of idle lines before each round, for as long as going on is worthwhile."""
        atlas, oracle = self.atlas, self.search.oracle
        most, idle, limit = 0, 0, np.inf
        while most < MAX_NEURONS and oracle.queries < limit and self.rejections < MAX_REJECTIONS:
            yield idle
            idle = 0 if atlas.sketch.count > most else idle + 1
            most = max(most, atlas.sketch.count)
            audits, remainder = divmod(idle, AUDIT_EVERY)
            if idle and not remainder:
                if audits == MAX_AUDITS:
                    return
                if audits == 2:
                    atlas.tolerance, limit = HIDDEN_SHARE, min(limit, LENIENT_WORK * oracle.queries)
                atlas.audit()

    def _take_rejection(self) -> None:
        """After a narrow failure, or one in the caller's check."""
        view, failures = self.view, self.search.failures
        self.rejections += 1
        if failures is None or not len(failures):
            self.atlas.audit()
            return
        failures, self.search.failures = failures[:20], None
        self._ask(view.contract(failures))
        if view.basis is not None:
            inside = Answers(*(column[-len(failures) :] for column in self.answers))
            far = size(failures) / size(inside.points)
            if (inside.misfit(self.search(failures)) > NEARLY * far).any():
                raise _SpanTooSmallError

    def _hunt(self) -> None:
        self._ask(np.vstack([boundary_points(self.view, self.atlas), self.view.sample(1000)]))

    def _ask(self, points: Floats) -> None:
        self.answers = self.answers.joined(Answers.ask(self.view, points))

    def _ask_around(self, corners: Floats, known: int) -> None:
        """Ask in every piece of the line, and on both sides of each new neuron's surface."""
        new = self.atlas.evidence[known:]
        beside = [scatter(self.view, evidence.points, 8) for evidence in new]
        self._ask(self.view.confine(np.vstack([(corners[1:] + corners[:-1]) / 2, *beside])))

    def _assemble(self, *, stalled: bool) -> list[Network]:
        """Networks for the neurons found so far, the plainest first."""
        atlas, answers, activation = self.atlas, self.answers, self.search.activation
        forms = [with_skips(atlas.sketch, answers, activation or get_activation("relu"))]
        # Layers also extend a neuron better than the sketch does past hinges that it never crossed.
        if answers.worst(forms[0]) < NEARLY or (stalled and atlas.unreached.any()):
            rough = answers.loosened(NEARLY)
            plain = layered(atlas.sketch, atlas.unreached, atlas.kinks, rough, activation)
            forms = [plain, *forms] if rough.worst(plain) < 1 else forms
        self.search.best = lift(forms[0], self.view)
        self.search.progress(f"Traced {atlas.sketch.count} neurons: {self.search.best.layout}")
        return forms

    def _line_through_misfit(self, network: Network, idle: int) -> Floats:
        """The corners of a line through one of the worst points, which a missed neuron cuts off."""
        view, misfit = self.view, self.answers.misfit(network(self.answers.points))
        start = self.answers.points[view.rng.choice(np.argsort(misfit)[-1 - idle :])]
        towards = view.contract(self.search.sample(1)[0]) * (1.0 if view.bounded else size(start))
        return kinks_on_line(view, start, towards, reach=5.0)
