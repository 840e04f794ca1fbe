"""What the outputs of a copy are held against: expected values, and the tolerance for each."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from netident.arrays import CACHE_ELEMENTS, Floats, Ints, row_batches
from netident.network import FLOAT32, FLOAT64, Network, Precision
from netident.probing.designs.design import Design
from netident.probing.probe_set import Probes
from netident.probing.reference import evaluate_noisily, storage_noise
from netident.probing.thresholds import CANCELLING, DEVIATIONS, NOISIER
from netident.probing.tolerance import (
    Format,
    Text,
    format_of_network,
    format_of_values,
    named_precision,
    sample,
    unresolved_outputs,
)


class Standard(NamedTuple):
    """One way in which outputs may be right.

    Attributes:
        inferred: Whether it was guessed from the source.
        given: Whether the user named it, and so accepts how coarse it is.
        text: The rounding to a number of digits that it allows for.
        ceiling: Larger deviations are not passed, even where the tolerance explains them.
    """

    name: str
    expected: Floats
    tolerance: Floats
    inferred: bool = False
    text: Text = Text()
    given: bool = False
    ceiling: Floats | float = math.inf

    def ratios(self, observed: Floats) -> Floats:
        """Deviations in tolerances; zero where there is no value."""
        ratios = np.empty(observed.shape)
        with np.errstate(over="ignore"):
            for rows in row_batches(len(observed), observed.shape[1], CACHE_ELEMENTS):
                deviations = np.abs(observed[rows] - self.expected[rows])
                deviations /= self.tolerance[rows] + 1e-300
                ratios[rows] = np.where(np.isnan(observed[rows]), 0.0, deviations)
        return ratios

    def unresolved(self, observed: Floats) -> Ints:
        """The outputs on whose own scale a match shows little."""
        if self.given and not self.text.rounds:
            return np.zeros(0, dtype=np.intp)
        coarse = unresolved_outputs(
            self.expected, observed, None if self.given else self.tolerance, self.text
        )
        return np.flatnonzero(coarse)


def list_standards(
    probes: Probes, source: Any, observed: Floats, precision: str | None
) -> Iterator[Standard]:
    """What to hold the outputs against, the strictest first."""
    outputs, noise, rounded = probes.reference

    def standards_for(form: Format, noise: Floats, *, inferred: bool) -> Iterator[Standard]:
        tolerance, given = form.tolerance(noise, outputs), precision is not None
        standard = Standard(str(form), outputs, tolerance, inferred, form.text, given)
        yield standard
        if precision is None and form.arithmetic == FLOAT64 and rounded is not outputs:
            yield standard._replace(name=f"{form} on float32 weights", expected=rounded)

    strict = list(standards_for(Format(FLOAT64), noise, inferred=False))
    yield from strict
    if isinstance(source, Network):
        if precision is None and not _is_plain(source):
            yield _by_tensor(probes, source)
            return
        form = format_of_network(source)
    else:
        # Exact outputs can be short numbers by chance, so those that deviate get an equal say.
        deviating = observed[(strict[0].ratios(observed) > 1) & np.isfinite(observed)]
        form = format_of_values(
            np.append(sample(observed[np.isfinite(observed)]), sample(deviating))
        )
    if precision is not None:
        form = form._replace(arithmetic=named_precision(precision))
    yield from standards_for(form, noise, inferred=precision is None)
    if not isinstance(source, Network):
        return

    # An equal function that cancels large terms rounds more than the original does. But a copy
    # must not buy itself any tolerance it likes that way.
    worst = int(strict[0].ratios(observed).max(axis=1).argmax())
    _, own = evaluate_noisily(source, Design(probes.geometry.single(worst)))
    if (own > NOISIER * noise[worst]).any():
        usual = Format(Precision.coarsest(form.arithmetic, FLOAT32)).tolerance(noise, outputs)
        noise = np.fmax(noise, evaluate_noisily(source, probes.geometry)[1])
        for standard in standards_for(form, noise, inferred=precision is None):
            name = f"{standard.name}, widened for the copy's own rounding"
            yield standard._replace(name=name, ceiling=CANCELLING * usual)


def _is_plain(network: Network) -> bool:
    """Whether one type, float32 or float64, explains all its rounding."""
    roundings = (own for layer in network.roundings for own in layer.values())
    return all(own.slack is None and own.precision in (FLOAT32, FLOAT64) for own in roundings)


def _by_tensor(probes: Probes, source: Network) -> Standard:
    """Allow each tensor its own rounding, so that a coarse one loosens no other."""
    outputs, noise, _ = probes.reference
    coarsest = Precision.coarsest(*(x.precision for own in source.roundings for x in own.values()))
    # Converters compute in float32, unless the numbers show more digits than it has.
    arithmetic = FLOAT32 if coarsest.relative + coarsest.absolute >= FLOAT32.relative else FLOAT64
    usual = Format(arithmetic).tolerance(noise, outputs)
    tolerance = usual + DEVIATIONS * storage_noise(source, probes.geometry)
    # A copy must not buy itself any tolerance it likes with large terms that cancel.
    unit = coarsest.relative + coarsest.absolute
    ceiling = CANCELLING * (usual + DEVIATIONS * unit * noise)
    return Standard(coarsest.name, outputs, tolerance, inferred=True, ceiling=ceiling)


def closest(standards: Iterator[Standard], observed: Floats, clear: float) -> Standard:
    """The first standard that is met, or else the one that the fewest values miss."""
    misses = []
    for standard in standards:
        ratios = standard.ratios(observed)
        if ratios.max() <= 1:
            return standard
        worst = ratios.max()
        misses.append(((worst > clear, (ratios > 1).sum(), np.round(np.log10(worst))), standard))
    return min(misses, key=lambda miss: miss[0])[1]
