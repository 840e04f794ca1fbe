"""The search as a whole: trace neurons, assemble a network, and hunt for what it gets wrong."""

from collections.abc import Iterator

import numpy as np

from netident.arrays import Floats
from netident.network import Network
from netident.recovery.deep_relu.assembly import Answers, assemble, lift
from netident.recovery.deep_relu.hunting import corner_points
from netident.recovery.deep_relu.measuring import restrict_to_span
from netident.recovery.deep_relu.surface import scatter
from netident.recovery.deep_relu.survey import Survey
from netident.recovery.deep_relu.view import View, size
from netident.recovery.lines import CurvedError, find_kinks
from netident.recovery.search import Search

MAX_NOISE = 1e-11
MAX_SAMPLES_PER_LINE = 8000
MAX_IDLE_LINES = 16


def deep_relu_candidates(search: Search) -> Iterator[Network]:
    if search.noise > MAX_NOISE:
        search.reason = "Deep ReLU networks need answers with float64 precision."
        return
    try:
        yield from _candidates(search)
    except CurvedError:
        search.reason = "The function is not piecewise linear."


def _corners(view: View, start: Floats, towards: Floats, reach: float) -> Floats:
    """The two ends of a line and the kinks between them, in order."""
    direction = towards - start
    direction *= size(start) / np.sqrt(np.mean(direction**2))
    low, high = -reach, reach
    if view.bounded:
        with np.errstate(divide="ignore"):
            walls = np.sort((np.array([[-1.0], [1.0]]) - start) / direction, axis=0)
        low, high = walls[0].max(), walls[1].min()
    origins, directions = view.expand(start[None]), view.expand(direction[None])
    (line,) = find_kinks(view.search, origins, directions, low, high, max_samples=MAX_SAMPLES_PER_LINE)
    return start + np.array([low, *line.kinks, high])[:, None] * direction


def _observe(view: View, points: Floats, answers: Answers | None = None) -> Answers:
    values, noise = view.ask(points)
    new = Answers(points, values, np.maximum(1e-9 * size(points), 1e3 * noise))
    return new if answers is None else Answers(*map(np.concatenate, zip(answers, new, strict=True)))


def _candidates(search: Search) -> Iterator[Network]:
    view = View(search)
    corners = _corners(view, *view.confine(search.sample(2)), 100.0)
    if not view.bounded:
        view = restrict_to_span(view)
    corners = view.contract(corners)
    survey = Survey(view)
    answers = _observe(view, view.sample(50 + 2 * view.dimension))
    idle = 0
    while idle < MAX_IDLE_LINES:
        known = survey.sketch.count
        survey.study(corners)
        idle = 0 if survey.sketch.count > known else idle + 1
        fresh = [(corners[1:] + corners[:-1]) / 2, view.sample(2 * max(1, survey.sketch.count - known))]
        fresh += [view.confine(scatter(view, t.points, 6)) for t in survey.evidence[known:]]
        answers = _observe(view, np.vstack(fresh), answers)
        if idle and idle % 4 == 0:
            survey.tolerance = 0.3 * (idle > 4)
            survey.extend(survey.unreached.any(axis=1))

        for hunt in range(6):
            network, misfit = _best_network(survey, answers)
            search.best = lift(network, view)
            search.progress(f"{network} idle {idle} leads {len(survey._leads)} unreached {survey.unreached.sum()} misfit {misfit.max():.1e} q {search.oracle.queries}")
            if misfit.max() >= 1:
                break
            count = len(answers.points)
            answers = _observe(view, np.vstack([corner_points(view, network), view.sample(200)]), answers)
            misfit = answers.misfit(network(answers.points))
            if misfit.max() < 1:
                yield search.best
                answers = _observe(view, view.contract(search.failure[None]), answers)
                idle += 4
        suspect = view.rng.choice(np.argsort(misfit)[-1 - 2 * idle :])
        start = answers.points[suspect]
        corners = _corners(view, start, view.confine(view.contract(search.sample(1))[0] * (1 if view.bounded else size(start))), 5.0)
    search.reason = "No deep ReLU network was found to explain every kink."


def _best_network(survey: Survey, answers: Answers) -> tuple[Network, Floats]:
    for chain in (False, True):
        network = assemble(survey.sketch, survey.unreached, survey.kinks, answers, survey.view.search.activation, chain=chain)
        misfit = answers.misfit(network(answers.points))
        if not chain:
            plain = network, misfit
            if misfit.max() >= 1 and not survey.unreached.any():
                break
        elif misfit.max() < 1:
            return network, misfit
    return plain
