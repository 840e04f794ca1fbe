"""The one model of rounding: how far each stored weight may be from the weight that was meant.

Precision belongs to a tensor and follows from its numbers. A format counts if the tensor has that
type, or if its numbers lie on that format's grid, as they do after a widening cast. Nothing that a
file merely states makes it coarser.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from netident.arrays import Floats
from netident.network.storage import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, PRECISIONS, Precision

BIAS = -2
"""The key of a layer's bias among its tensors, where it is one column."""

FLOAT64_NOISE = 2.0**-47
"""Allowed to any weight, for the arithmetic that made it and the arithmetic that compares it."""
FLOAT32_NOISE = 2.0**-20
"""Converters fold and rescale in float32, which rounds several times before the last."""

_SAMPLE = 256
"""Numbers examined for signs of a narrower format, before a whole tensor is."""
_BINADES = 3
"""A fixed-point grid uses a format's last digit in its top binade only; a float does in many."""
_WITNESSES = 8
"""Numbers that must use the last digit of a 16-bit format. Fewer may have been typed in."""
_SPARE_DIGITS = 4
"""No one types 20 binary digits, so one number that long shows float32."""
_TEXT = re.compile(r"(\d{1,2}) (digits|decimals)")


class Rounding(NamedTuple):
    """Of one tensor.

    Attributes:
        slack: For a tensor folded from several, how far their rounding may have moved each entry.
    """

    precision: Precision
    slack: Floats | None = None

    def of(self, weights: Floats) -> Floats:
        """How far storing may have moved each weight."""
        return self.precision.rounding(weights) if self.slack is None else self.slack

    def widened(self, sizes: Floats, unit: float, times: float) -> Floats:
        """For weights of these magnitudes: `unit` of each, and `times` what else `of` allows."""
        if self.slack is None:
            return unit * sizes + times * self.precision.absolute
        return np.maximum(unit * sizes, times * self.slack)


def stored_unit(precision: Precision) -> float:
    """The relative error of a stored weight, with one earlier pass through float32 or finer."""
    return precision.relative + min(precision.relative, FLOAT32.relative)


def converted_unit(precision: Precision) -> float:
    """That of a weight which a converter computed before storing it."""
    return 2 * precision.relative + min(14 * precision.relative, FLOAT32_NOISE) + FLOAT64_NOISE


def declared_precision(numbers: Any) -> Precision | None:
    """That of the type of an array or a torch tensor, if it is narrower than float64."""
    found = PRECISIONS.get(str(getattr(numbers, "dtype", "")).removeprefix("torch."))
    return None if found is FLOAT64 else found


def named_format(name: str) -> Precision | None:
    """The format that a precision's name begins with."""
    name = name.partition(",")[0]
    if text := _TEXT.fullmatch(name):
        return (Precision.of_digits if text[2] == "digits" else Precision.of_decimals)(int(text[1]))
    return PRECISIONS.get(name)


def fits(numbers: Floats, precision: Precision, *, then: Precision = FLOAT64) -> bool:
    """Whether rounding to this format can have given these numbers.

    Args:
        then: For decimal text, the type that it was read into.
    """
    with np.errstate(all="ignore"):
        if text := _TEXT.fullmatch(precision.name):
            places: Any = int(text[1])
            if text[2] == "digits":
                places -= 1 + np.floor(np.log10(np.where(numbers == 0, 1.0, np.abs(numbers))))
            whole = numbers * 10.0**places
            error = (then.relative + 4 * FLOAT64.relative) * np.abs(whole)
            return bool((np.abs(whole - np.round(whole)) <= error).all())
        narrow = numbers.astype(np.float32 if precision == BFLOAT16 else precision.name)
    if precision == BFLOAT16 and (narrow.view(np.uint32) & 0xFFFF).any():
        return False
    return bool((narrow == numbers).all())


def shown_precision(tensors: Sequence[Floats], known: Precision = FLOAT64) -> Precision:
    """The narrower type that all these tensors were widened from, or else `known`."""
    # Nearly always, the first number already has too many digits.
    first = next((float(x.flat[0]) for x in tensors if x.size), 0.0)
    narrower = FLOAT32 if known.relative < FLOAT32.relative else FLOAT16
    if not (math.frexp(first)[0] / narrower.relative).is_integer():
        return known
    share = -(-_SAMPLE // max(1, len(tensors)))
    samples = [x.flat[:: max(1, x.size // share) | 1] for x in tensors]
    fractions, exponents = np.frexp(np.concatenate([np.zeros(0), *samples]))
    # The lowest set bit of each significand, as a share of its binade.
    digits = np.ldexp(np.nan_to_num(fractions, posinf=0.0, neginf=0.0), 53).astype(np.int64)
    last = np.ldexp(digits & -digits, -53)
    finest = last.min(initial=1.0, where=digits != 0)
    is_fraction = np.ldexp(last, exponents) < 1
    for candidate in (BFLOAT16, FLOAT16, FLOAT32):
        if finest < candidate.relative or candidate.relative <= known.relative:
            continue
        if candidate == FLOAT32:
            shown = (is_fraction & (digits != 0) & (last <= 2.0 ** (_SPARE_DIGITS - 24))).any()
        else:
            using = is_fraction & (last == candidate.relative)
            shown = using.sum() >= _WITNESSES and len(set(exponents[using].tolist())) >= _BINADES
        if shown and all(fits(x, candidate) for x in tensors):
            return candidate
    return known


def resolve(
    tensors: Sequence[Mapping[int, Floats]],
    records: Sequence[Mapping[int, Rounding]],
    stated: Precision,
) -> tuple[dict[int, Rounding], ...]:
    """The rounding of every tensor of every layer.

    Args:
        records: What the layers know of their tensors.
        stated: The network's precision, for tensors that were computed since it was read. Beyond
            float32 it counts only if all the numbers fit it.
    """
    everything = [tensor for layer in tensors for tensor in layer.values()]
    known = [own.get(key) for layer, own in zip(tensors, records, strict=True) for key in layer]
    default = FLOAT64
    if any(record is None for record in known) and (named := named_format(stated.name)):
        is_credible = Precision.coarsest(FLOAT32, named) is FLOAT32 or all(
            fits(tensor, named) for tensor in everything
        )
        default = named if is_credible else FLOAT32
    finest = _finest(default if record is None else record.precision for record in known)
    common = shown_precision(everything, finest)

    def settle(tensor: Floats, record: Rounding | None) -> Rounding:
        if record is not None and record.slack is not None:
            return record
        own = default if record is None else record.precision
        if common is not finest:
            own = Precision.coarsest(own, common)
        return Rounding(own if _TEXT.fullmatch(own.name) else shown_precision([tensor], own))

    return tuple(
        {key: settle(tensor, own.get(key)) for key, tensor in layer.items()}
        for layer, own in zip(tensors, records, strict=True)
    )


def _finest(precisions: Iterable[Precision]) -> Precision:
    return min(precisions, key=lambda each: each.relative + each.absolute, default=FLOAT64)


def summarise(roundings: Iterable[tuple[Floats, Rounding]]) -> Precision:
    """One precision that covers all these tensors, named after the coarsest."""
    pairs = list(roundings)
    precisions = [rounding.precision for _, rounding in pairs]
    name, relative = Precision.coarsest(*precisions).name, max(x.relative for x in precisions)
    absolute = max(x.absolute for x in precisions)
    if folded := [(weights, own.slack) for weights, own in pairs if own.slack is not None]:
        name, relative = f"{name}, folded", 2 * relative
        excess = (slack - relative * np.abs(weights) for weights, slack in folded)
        absolute = max(float(each.max(initial=absolute)) for each in excess)
    return Precision(name, relative, absolute)
