"""A first look: the function's scales and noise, and which kind of network it could be."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

import numpy as np

from netident.arrays import Floats
from netident.errors import OracleError
from netident.network import FLOAT32, Box
from netident.oracle.counting import OTHER_FUNCTION
from netident.recovery.heads import PLAIN, OutputMap, is_whole_roundings, possible_heads
from netident.recovery.lines import count_curved
from netident.recovery.noise import FEW_VALUES, rounding_of
from netident.recovery.parallel_lines import is_deeper
from netident.recovery.scales import (
    DISTINCT,
    HUGE_RADII,
    ORDINARY_POINTS,
    at_origin,
    level_inputs,
    level_outputs,
    power_of_two,
    zoom,
)
from netident.recovery.search import Search

MAX_NOISE = 1e-2
"""Repeated answers that differ by more than this share of the outputs' spread are refused."""

_MANY_INPUTS = 100
"""With fewer and exact answers, trying one layer in a box costs little more than ruling it out."""
_CLEAR_JUMPS = 3e-6
"""With more noise, so many kinks blur together that one layer could look deeper."""
_MOST_LABELS = 100_000
"""About the vocabulary of a language model."""
_LABEL_BISECTIONS = 40
"""A step that is still a jump at this resolution is no neuron's."""
_RARE_LABEL_RADII = np.geomspace(2, 200, 64)
"""Of more points, if the ordinary ones all have one label. Others are far more common out here."""
_LOSS_IN_FLOAT64, _LOSS_IN_FLOAT32 = 400, 6
"""The factors on the noise that undoing an output map may cost, and still leave enough digits."""
_FAR_SIGMAS, _LEAST_BLUR = 100.0, 1e-9
"""Far values agree within this many times the noise, or this share. Other shapes are off by 1."""
_ODD_SIGMAS = 60.0
"""For a sum of six far values, at the worst of all outputs, from a rough estimate of the noise."""
_BOUNDED = 100.0
"""Times the spread. What neither settles nor grows past this at the horizon oscillates."""
_SMOOTH_IN_BOX = 1e-11
"""In a box a small smooth network imitates any smooth function, a sine too, to eight digits."""
_REPEAT_ROUNDINGS = 16
"""Two answers may differ by this many roundings, since a sum's order can change with the batch."""
_CANCELLATION = 16
"""Outputs may all be this much smaller than their terms, which are rounded all the same."""
_OTHER_MACHINE = 1e-5, 1e-3
"""Of the spread, for answers in float64 and in float32. A run may resume where float32 sums are
rounded otherwise, by far less, and such sums may lie behind answers in float64."""
_SATURATED_ROUNDINGS = 1000.0
"""This close to 0 or ±1, a logit has too few digits left for more than a small, shallow network."""
_SATURATING = 1e6
"""A radius at which any output map is saturated, unless the logits are bounded."""
_AT_LIMIT = 1e-6
"""Of the greatest answer. This close to 0 or ±1, far ones are a saturated sigmoid's or tanh's."""
_SMALLEST_CUBE = 2.0**-20
"""The least scale of input that is searched."""
_WIDEST_BLUR = 0.1
"""Of the far values. However noisy they are, a greater mismatch is another shape."""
_PAST_BIASES = 1024.0
"""A mismatch below the inverse of this may be a huge bias, which fades this much further out."""
_BENT_EVERYWHERE = 4
"""Of six far stretches. A network's bends are so sparse there that it seldom has one."""
_FAR_LOSS = 30
"""A further factor on that loss, which bounded logits are allowed since far queries serve them so
well."""
_WIDEST_CUBE = 16
"""Times the function's own scale, where the search for an unsaturated cube starts."""
_LEAST_ZOOM = 256.0
"""A function whose kinks all lie within the inverse of this is looked at on its own scale."""
_PAST_KINKS = 256.0, 4.0
"""Times that scale, for exact answers and for coarse ones, which would lose the biases."""
_PAST_ALL_BENDS = 2.0**22
"""A radius at which a bend of unit width is a speck, and float64 still resolves a period."""


class Far(Enum):
    """How the function looks from far away."""

    KINKS = auto()
    STEPS = auto()
    UNSEEN = auto()
    """A box, or a saturating output, keeps the queries near."""
    QUADRATIC = auto()
    GROWING = auto()
    OSCILLATING = auto()
    ROUND = auto()
    """It grows linearly, but stays curved."""


@dataclass(frozen=True)
class Survey:
    """What the first look found.

    Attributes:
        shallow: False when the far view, or a strip of the box, rules out a single hidden layer.
    """

    search: Search
    curved: bool
    far: Far
    shallow: bool

    @property
    def one_layer(self) -> bool:
        """Whether the far view was had, and is that of a single hidden layer."""
        return self.shallow and (self.far is Far.KINKS or (self.far is Far.STEPS and self.curved))


def output_maps(search: Search) -> tuple[list[OutputMap], Floats]:
    """Check that answers repeat. Returns the final maps to try, likeliest first, and answers."""
    points = search.sample(ORDINARY_POINTS)
    values = search(points)
    search.rounding = rounding = rounding_of(values)
    _check_repeats(search, points[:4], values)
    seen = values
    for radius in (_SATURATING, HUGE_RADII[-1]) if search.box is None else ():
        if len(np.unique(seen, axis=0)) <= FEW_VALUES:
            # All neurons may be off at most points, and a constant does not show its precision.
            seen = np.vstack([seen, search(radius * np.vstack([points, -points]))])
            search.rounding = rounding = rounding_of(seen)
    heads = possible_heads(values, rounding)
    if heads and search.box is None:
        far = search(_SATURATING * points[:4])
        heads = possible_heads(both := np.vstack([values, far]), rounding)
        if np.abs(far - far.round()).max() < _AT_LIMIT * np.abs(both).max():
            return [*heads, PLAIN], values
    if heads and heads[0].name.endswith("softmax"):
        return [*heads, PLAIN], values
    return [PLAIN, *heads], values


def _check_repeats(search: Search, points: Floats, values: Floats) -> None:
    """Ask the function itself, so that another one's log is refused before it is added to."""
    rows, first = search.to_inputs(points), values[: len(points)]
    resumed = search.oracle.resumed
    vet = partial(_need_repeats, first, values.std(axis=0), search.rounding, resumed=resumed)
    search.oracle.ask_anew(len(rows), lambda batch: rows[batch].copy(), vet)


def _need_repeats(
    first: Floats, spread: Floats, rounding: float, again: Floats, logged: Floats, *, resumed: bool
) -> None:
    gaps, least = np.abs(again - first), _REPEAT_ROUNDINGS * rounding * abs(first[0])
    if not np.isnan(logged).any():
        noise = np.abs(logged - first).max(axis=0)
        elsewhere = _OTHER_MACHINE[rounding >= FLOAT32.relative] * spread
        allowed = np.maximum(DISTINCT * noise, np.maximum(elsewhere, least))
        # One row may be rounded the other way, which does not show in the noise.
        if (np.sort(gaps, axis=0)[-2] > allowed).any():
            raise OracleError(OTHER_FUNCTION)
    drift = gaps.max(axis=0)
    # Answers that hardly vary do not show their precision, and may be small by cancellation.
    rounded = _CANCELLATION * _REPEAT_ROUNDINGS * FLOAT32.relative * np.abs(first[0]).max()
    unsteady = drift > np.maximum(3 * MAX_NOISE * spread, rounded)
    if unsteady.any() and resumed and not (np.abs(logged - first) > least).any():
        raise OracleError(OTHER_FUNCTION)
    if unsteady.any():
        raise OracleError(
            f"The function is not deterministic: asked twice, output {unsteady.argmax()} moved by "
            f"{drift[unsteady.argmax()]:.3g}, too much to treat as noise. Switch off dropout and "
            "sampling, or collect a table and use fit."
        )


def gives_labels(search: Search, values: Floats) -> bool:
    """Whether the answers jump between a few whole numbers, with nothing in between."""
    if (values != values.round()).any() or np.abs(values).max() > _MOST_LABELS:
        return False
    points = search.sample(ORDINARY_POINTS)
    if (values == values[0]).all():
        more = search.sample(len(_RARE_LABEL_RADII)) * _RARE_LABEL_RADII[:, None]
        points = np.vstack([points, more if search.box is None else search.box.clip(more)])
    answers = search(points)
    other = np.argmax((answers != answers[0]).any(axis=1))
    if not other:
        return False
    # A network that saturates at whole numbers still passes through the values between them.
    inside, outside = points[0], points[other]
    for _ in range(_LABEL_BISECTIONS):
        middle = (inside + outside) / 2
        (value,) = search(middle[None])
        if (value != value.round()).any():
            return False
        inside, outside = (middle, outside) if (value == answers[0]).all() else (inside, middle)
    # Rounded answers are whole numbers too, but many different ones.
    return len(np.unique(answers)) <= ORDINARY_POINTS * 3 // 4


def mostly_saturated(search: Search, values: Floats) -> bool:
    """Whether most ordinary answers have lost their logits, if an output map made them."""
    if np.abs(values).max() > 1:
        return False
    # So few different answers need not have shown their precision.
    rounding = FLOAT32.relative if (np.float32(values) == values).all() else search.rounding
    close = np.abs(values - values.round()) < _SATURATED_ROUNDINGS * rounding
    at_limit = close & is_whole_roundings(values, rounding)
    return bool(at_limit.all(axis=1).mean() >= 1 / 2)


def survey(search: Search) -> Survey:
    """Classify the function, in a search with scales and noise that suit it."""
    search = replace(search)
    search.progress("Measuring scales and noise")
    level_outputs(search)
    if search.box is not None:
        curved = _is_curved(search)
        search.finest = _SMOOTH_IN_BOX if curved else search.finest
        worth_telling = search.n_inputs > _MANY_INPUTS or not search.exact
        worth_telling &= not curved and search.noise < _CLEAR_JUMPS
        return Survey(search, curved, Far.UNSEEN, not (worth_telling and is_deeper(search)))

    unit = level_inputs(search)
    if search.head is not PLAIN and _saturates(
        search, _SATURATING * search.sample(8), slack=_FAR_LOSS
    ):
        _confine(search, _WIDEST_CUBE * max(unit, 1.0))
        return Survey(search, _is_curved(search), Far.UNSEEN, shallow=True)

    unzoomed = replace(search)
    zoom(search, unit)
    curved = _is_curved(search)
    if not curved and unit < 1:
        # Kinks have no scale of their own, so go out until the constant term costs no digits.
        constant = at_origin(search)
        if max(_LEAST_ZOOM, constant) * unit >= 1:
            search = unzoomed
        else:
            zoom(search, power_of_two(max(_PAST_KINKS[not search.exact], constant)))
    far, shallow = _far_view(search, curved=curved)
    if far is Far.QUADRATIC and unit < 1:
        # A product never levels off, so that scale was only the one of its small biases.
        search = unzoomed
        far, shallow = _far_view(search, curved=curved)
    if curved and far is Far.KINKS and _is_curved(search.from_afar(search.horizon)):
        far = Far.ROUND
    return Survey(search, curved, far, shallow)


def _saturates(search: Search, points: Floats, slack: float = 1.0) -> bool:
    """Whether undoing the output map often costs many more digits there than at the origin."""
    logits = search(np.vstack([np.zeros(search.n_inputs), points])) * search.output_scale
    lost = search.head.noise(logits).max(axis=1)
    coarse = search.single_precision or search.head.step
    affordable = _LOSS_IN_FLOAT32 if coarse else _LOSS_IN_FLOAT64
    return bool(np.quantile(lost[1:], 0.75) > slack * affordable * lost[0])


def _confine(search: Search, radius: float) -> None:
    """Keep to the largest cube in which the output map can mostly be undone."""
    corners = np.sign(search.sample(12))
    while radius > _SMALLEST_CUBE and _saturates(search, radius * corners):
        radius /= 2
    search.box = Box(-np.ones(search.n_inputs), np.ones(search.n_inputs))
    search.input_scale = search.input_scale * radius
    level_outputs(search)


def _is_curved(search: Search) -> bool:
    spacing = min(3 * search.noise ** (1 / 3), 0.1)
    count = _evenly_bent(search, 0.8, spacing)
    if search.exact or count != 2:
        return count >= 2 - search.exact
    # Over the long stretches that noise calls for, kinks can look even twice by chance.
    return _evenly_bent(search, 0.8, spacing) > 0


def keeps_bending(search: Search) -> bool:
    """Whether it is curved almost everywhere far away, where the bends of a network are sparse."""
    if not search.exact or search.box is not None:
        return False
    return _evenly_bent(search, _PAST_ALL_BENDS, 0.02) >= _BENT_EVERYWHERE


def _evenly_bent(search: Search, radius: float, spacing: float) -> int:
    """How many of six short stretches at this radius are curved."""
    sites = radius * search.sample(3)
    return count_curved(search, np.vstack([sites, -sites]), spacing * search.sample(6))


def _far_view(search: Search, *, curved: bool, further: float = 1.0) -> tuple[Far, bool]:
    """Far away, one layer of kinks has a linear odd part, and one of steps a constant even part."""
    horizon = further * search.horizon
    first, second = search.sample(2), search.sample(2)
    rays = np.vstack([first, second, first + second])
    points = horizon * np.vstack([rays, -rays])
    near, far = np.split(search(np.vstack([points, 3 * points])), 2)
    size, blur = np.abs(near).max(), _FAR_SIGMAS * search.noise
    # Even where kinks cancel, their terms grow, and so does the rounding of those.
    least_growth = 0.0 if curved else search.rounding

    if np.abs(far - near).max() <= max(blur, _LEAST_BLUR) * max(size, 1.0):
        search.noise_growth = 4 * least_growth
        even = near[:6] + near[6:]
        return Far.STEPS, not curved or bool(np.ptp(even, axis=0).max() <= blur * max(size, 1.0))
    mismatch = np.sqrt(np.mean((far / 3 - near) ** 2))
    if mismatch > min(max(blur, _LEAST_BLUR), _WIDEST_BLUR) * size:
        if further == 1 and mismatch < size / _PAST_BIASES:
            return _far_view(search, curved=curved, further=_PAST_BIASES)
        if mismatch > blur * horizon:
            squared = np.sqrt(np.mean((far / 9 - near) ** 2))
            if squared <= max(blur, _LEAST_BLUR) * size and search.head is PLAIN:
                least = search.rounding * np.sqrt(np.mean(near**2))
                search.noise_growth = float(max(squared, least) / horizon**2)
                return Far.QUADRATIC, True
            return Far.GROWING, False
        if curved and size < _BOUNDED:
            return Far.OSCILLATING, False
    rounding = search.rounding * np.sqrt(np.mean(near**2))
    search.noise_growth = max(float(max(mismatch, rounding) / horizon), least_growth)
    odd = (near[:6] - near[6:]).reshape(3, -1) / horizon
    return Far.KINKS, bool(
        np.abs(odd[0] + odd[1] - odd[2]).max() <= _ODD_SIGMAS * search.noise_growth
    )
