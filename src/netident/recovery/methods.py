"""Which methods suit a function, given the first look at it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np

from netident.activations import get_activation
from netident.network.gated import GatedBlock
from netident.recovery.candidate import Candidate
from netident.recovery.search import Search
from netident.recovery.shallow.bends import bend_candidates
from netident.recovery.shallow.kinks import DEEPER, kink_candidates, one_line_candidate
from netident.recovery.shallow.steps import residual_step_candidates, step_candidates
from netident.recovery.survey import MAX_NOISE, Far, Survey, keeps_bending

Method: TypeAlias = Callable[[Search], Iterator[Candidate | GatedBlock]]

LABELS = (
    "Its answers are labels: a few whole numbers, with jumps between them. Recovery needs the "
    "scores behind them, such as logits or probabilities."
)
SATURATED = (
    "Its answers saturate away from the origin, where no neuron can be read. Give a box, or leave "
    "out the last softmax, sigmoid or tanh."
)
MOSTLY_SATURATED = (
    "Most of its answers are 0 or ±1 but for rounding. Leave out the last softmax, "
    "sigmoid or tanh, if there is one."
)
_COARSE = 1e-6
"""Noise beyond that of float32."""
_FEW_INPUTS = 64
"""With more, a fit within a subspace is as cheap as reading each neuron from one line."""
_ROUGH = "Its answers are too rough or too noisy: close inputs give unrelated values."
_DROWNED = (
    "Its answers are so great beside their changes that their rounding hides those. Take out the "
    "constant before they are rounded, or compute them in float64."
)
_ROUNDINGS = 10.0
"""Of an answer: the most noise that a long sum's own rounding makes."""
_PERIODIC = "It keeps bending far away, where networks settle: is it periodic?"


def direct_methods(findings: Survey) -> list[Method]:
    """The methods that read one hidden layer neuron by neuron."""
    search, far, g = findings.search, findings.far, findings.search.activation
    if obstacle(findings) or not findings.shallow or search.depth not in (None, 1):
        return []
    if far is Far.QUADRATIC:
        return [_gated]
    methods: list[Method] = []
    if g is None and not findings.curved and far is Far.STEPS:
        methods.append(partial(step_candidates, g=get_activation("clipped_relu")))
    # Coarse answers need long stretches to show a curve, and on those many kinks look like one.
    ambiguous = search.noise > _COARSE and far is Far.KINKS
    if (not findings.curved or ambiguous) and (g is None or g.homogeneous):
        small = search.n_inputs <= _FEW_INPUTS and search.noise <= _COARSE and search.box is None
        if small and not search.exact:
            methods.append(one_line_candidate)
        methods.append(kink_candidates if search.exact else _noisy)
    # Distant smooth neurons leave a function straight near the origin. Under noise, though, a
    # sharp enough bend would pass for a kink.
    if not (findings.curved or search.exact or g):
        return methods
    # A sigmoid network is a tanh network with other weights, and no query can tell them apart.
    step = g or get_activation("tanh")
    if far is Far.STEPS and step.is_step and np.isfinite(step.reach):
        methods.append(partial(step_candidates, g=step))
    if far is Far.KINKS and (g is None or (g.is_kink and not g.homogeneous)):
        methods.append(bend_candidates if findings.curved or g else _distant_bends)
    if (
        far is Far.KINKS
        and findings.curved
        and search.exact
        and step.is_step
        and np.isfinite(step.reach)
    ):
        methods.append(partial(residual_step_candidates, g=step))
    return methods


def costly_methods(findings: Survey) -> list[Method]:
    """What is left to try once the direct methods have failed."""
    search, g = findings.search, findings.search.activation
    straight = g.piecewise_linear if g else not findings.curved
    if findings.far is Far.QUADRATIC:
        return []
    methods: list[Method] = []
    if search.best is not None and any(search.best.widths) and not straight:
        methods.append(_refit)
    # Tracing a deep network from noisy answers takes minutes, so heed the far view.
    unlikely = findings.one_layer and not search.exact and search.depth is None
    if straight and not unlikely and search.depth != 1:
        methods.append(_deep_relu)
    if not straight:
        methods.append(_deep_smooth)
    return methods


def late_obstacle(findings: Survey) -> str:
    """Like `obstacle`, but it costs queries, so it waits until the direct methods have failed."""
    g = findings.search.activation
    straight = (g.piecewise_linear if g else not findings.curved) or findings.far is Far.QUADRATIC
    return obstacle(findings) or (
        _PERIODIC if not straight and keeps_bending(findings.search) else ""
    )


def _distant_bends(search: Search) -> Iterator[Candidate]:
    """No bend has been seen, so a failure to read some says nothing about the function."""
    yield from bend_candidates(search)
    search.reason = ""


# These are imported on first use, so that one-layer recovery does not wait for them.
def _noisy(search: Search) -> Iterator[Candidate]:
    from netident.recovery.noisy import noisy_candidates

    return noisy_candidates(search)


def _gated(search: Search) -> Iterator[GatedBlock]:
    from netident.recovery.gated import gated_candidates

    return gated_candidates(search)


def _refit(search: Search) -> Iterator[Candidate]:
    from netident.recovery.shallow.refit import refit_candidates

    return refit_candidates(search)


def _deep_relu(search: Search) -> Iterator[Candidate]:
    from netident.recovery.deep_relu import deep_relu_candidates

    return (x if isinstance(x, Candidate) else Candidate(x) for x in deep_relu_candidates(search))


def _deep_smooth(search: Search) -> Iterator[Candidate]:
    from netident.recovery.deep_smooth import deep_smooth_candidates

    return deep_smooth_candidates(search)


def _is_drowned(search: Search) -> bool:
    size = np.abs(search(np.zeros((1, search.n_inputs)))).max()
    return bool(search.noise < _ROUNDINGS * search.rounding * size)


def obstacle(findings: Survey) -> str:
    """Why no method can succeed, if the first look shows that."""
    search, g = findings.search, findings.search.activation
    if search.noise > MAX_NOISE:
        return _DROWNED if _is_drowned(search) else _ROUGH
    if search.tolerance < search.noise:
        return f"Its answers carry noise of {search.noise:.0e}, which is above the tolerance."
    if findings.far is Far.GROWING:
        return "It grows faster than any network: is it a product or a power?"
    if findings.far is Far.OSCILLATING:
        return _PERIODIC
    if findings.far is Far.ROUND:
        return "It stays curved far away, where networks straighten: is it a norm?"
    if findings.far is Far.QUADRATIC:
        return (
            "" if search.depth in (None, 1) else "It grows like a product, as no deep network does."
        )
    if g and g.piecewise_linear and findings.curved and search.noise <= _COARSE:
        return f"It is curved, which no network of {g} is."
    if search.depth == 1 and not findings.shallow:
        lacking = "Far away it lacks the symmetry of one hidden layer: is it a deeper network?"
        return lacking if search.box is None else DEEPER
    return ""
