"""The steps that comparing and replaying share: pairing the models, and judging them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats
from netident.comparison.whole.domain import InputValues
from netident.comparison.whole.examining import Examination, examine
from netident.comparison.whole.ports import find_domain, pair_outputs
from netident.comparison.whole.referee import WitnessJudge
from netident.comparison.whole.trials import Pair
from netident.errors import InputError
from netident.model import Model, Tensors
from netident.numerics.device import open_device
from netident.parallel import Progress

_WORTH_JUDGING = 2.0**-12
"""Of an output's size. Judging takes several passes, and float32 seldom rounds by more."""


class Opening(NamedTuple):
    """
    Attributes:
        point: An ordinary input: the example, as far as there is one.
        native: Both models' outputs there.
        unpaired: The outputs that are not compared.
    """

    pair: Pair
    point: Tensors
    native: list[dict[str, Floats]]
    unpaired: list[str]


def open_pair(
    models: tuple[Model, Model],
    example: Tensors | None,
    exact: bool,
    seed: int,
    device: str | None,
    progress: Progress,
    adjust: Callable[[str, InputValues], InputValues] = lambda _, values: values,
) -> Opening:
    multiply = open_device(device).multiply
    progress("Tracing both models")
    domain, given, programs = find_domain(*models, example)
    domain = domain.with_values({x.name: adjust(x.name, x.values) for x in domain.variables})
    pair = Pair(models, domain, exact=exact, seed=seed, multiply=multiply, progress=progress)
    pair.remember(programs)
    point = domain.draw(domain.sizes, np.random.default_rng(seed))
    for x in domain.variables:
        if x.name in given and None not in x.ports:
            point[x.name] = x.representable(given[x.name])
    a, b = (model.run(domain.feed(side, point)) for side, model in enumerate(models))
    pair.outputs, unpaired, remarks = pair_outputs(a, b)
    pair.domain = replace(domain, remarks=(*domain.remarks, *remarks))
    return Opening(pair, point, WitnessJudge(pair, None).paired(a, b), unpaired)


@np.errstate(all="ignore")
def conclude(opening: Opening) -> Examination:
    """Every check that a verdict of EQUIVALENT rests on."""
    pair, point, native, _ = opening
    finding = examine(pair)
    if finding.reason is None:
        finding.outcome = None
        pair.progress("Checking our reading of each model against its own runtime")
        referee = WitnessJudge(pair, None)
        finding.reason = referee.misread(point, native)
        if finding.reason is None and (overflow := referee.lone_overflow(point)):
            finding.reason, finding.overflow = overflow
        if finding.reason is None and not pair.is_coarse:
            finding.parting = _parting(referee, opening, finding.unusual)
            if finding.parting is not None:
                finding.reason = "their units match, but their outputs do not"
    return finding


def _parting(referee: WitnessJudge, opening: Opening, points: list[Tensors]) -> Tensors | None:
    """A unit's random values have one size, and can swamp a feature that is in other units."""
    for point in (opening.point, *points):
        with suppress(InputError):  # A model may refuse an unusual input.
            native = opening.native if point is opening.point else referee.native(point)
            if referee.score(native) > _WORTH_JUDGING and referee.judge(point, native):
                return point
    return None
