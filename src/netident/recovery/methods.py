"""Which methods suit a function, given the first look at it."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from netident.recovery.search import Search
from netident.recovery.shallow.bends import bend_candidates
from netident.recovery.shallow.candidate import Candidate
from netident.recovery.shallow.kinks import kink_candidates
from netident.recovery.shallow.steps import step_candidates
from netident.recovery.survey import MAX_NOISE, Far, Survey

Method: TypeAlias = Callable[[Search], Iterator[Candidate]]


def methods_for(findings: Survey) -> tuple[list[Method], list[Method]]:
    """The direct one-layer methods to try, and the costlier ones to fall back on."""
    search, far, g = findings.search, findings.far, findings.search.activation
    if obstacle(findings):
        return [], []
    straight = g.piecewise_linear if g else not findings.curved
    direct: list[Method] = []
    if findings.shallow and search.depth in (None, 1):
        if straight and (g is None or g.homogeneous):
            direct.append(kink_candidates)
        if far is Far.KINKS and not straight and (g is None or g.is_kink):
            direct.append(bend_candidates)
        if far is Far.STEPS and (g is None or (g.is_step and np.isfinite(g.reach))):
            direct.append(step_candidates)
    costly: list[Method] = []
    if direct and not (straight and search.exact):
        costly.append(_refit)
    if straight and search.depth != 1:
        costly.append(_deep_relu)
    if not straight:
        costly.append(_deep_smooth)
    return direct, costly


# These are imported on first use, so that one-layer recovery does not wait for them.
def _refit(search: Search) -> Iterator[Candidate]:
    from netident.recovery.shallow.refit import refit_candidates

    return refit_candidates(search)


def _deep_relu(search: Search) -> Iterator[Candidate]:
    from netident.recovery.deep_relu import deep_relu_candidates

    return map(Candidate, deep_relu_candidates(search))


def _deep_smooth(search: Search) -> Iterator[Candidate]:
    from netident.recovery.deep_smooth import deep_smooth_candidates

    return map(Candidate, deep_smooth_candidates(search))


def obstacle(findings: Survey) -> str:
    """Why no method can succeed, if the first look shows that."""
    search, g = findings.search, findings.search.activation
    if search.noise > MAX_NOISE:
        return "Its answers are too rough or too noisy: close inputs give unrelated values."
    if findings.far is Far.GROWING:
        return "It does not grow linearly far away, as networks do: is it a product or a power?"
    if findings.far is Far.RESTLESS:
        return "It never settles far away, as networks do: is it periodic?"
    if g and g.piecewise_linear and findings.curved:
        return f"It is curved, which no network of {g} is."
    if search.depth == 1 and not findings.shallow:
        return "Far away it lacks the symmetry of one hidden layer: is it a deeper network?"
    return ""
