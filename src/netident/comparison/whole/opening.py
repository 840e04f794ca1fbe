"""The steps that comparing and replaying share: pairing the models, and judging them."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats
from netident.comparison.whole.domain import InputValues
from netident.comparison.whole.examining import Examination, examine
from netident.comparison.whole.ports import find_domain, pair_outputs
from netident.comparison.whole.referee import WitnessJudge
from netident.comparison.whole.trials import Pair
from netident.model import Model, Tensors
from netident.numerics.device import open_device
from netident.parallel import Progress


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
    return finding
