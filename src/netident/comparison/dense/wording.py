"""Putting the outcome of a comparison into words, and into its record."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from functools import partial

import numpy as np

from netident.arrays import DEFAULT_SEED, generator
from netident.comparison.checker.lost_digits import part_when_run
from netident.comparison.checker.proof import Proof
from netident.comparison.checker.tolerance import Tolerance
from netident.comparison.dense.citation import cite_theorem
from netident.comparison.mapping.partial import (
    PartialMapping,
    changed_activations,
    explain,
    pair_loosely,
)
from netident.comparison.mapping.proving import prove_within
from netident.comparison.verdict import Comparison, Verdict
from netident.comparison.witnesses.overflow import Overflow
from netident.comparison.witnesses.witness import WitnessChecker
from netident.errors import InputError
from netident.network import FLOAT32, FLOAT64, Box, Network, Precision
from netident.network.arithmetic import is_coarse
from netident.network.own_types import own_types, run_in_own_types
from netident.network.storage import FLOAT16, LARGEST

_GROWTH = " * max(1, |x|_inf)"
_COARSER = "far more coarsely than float32 usually does"
_SAMPLES = 1000
"""For a note only. No verdict rests on them."""
_WORTH_SUGGESTING = 1e-3
"""Beyond this gap the two are no near copies, and a tolerance is not what the user needs."""


def rounded_up(bound: float) -> str:
    """A bound in two digits must still be a bound."""
    return f"{float(Context(2, ROUND_CEILING).create_decimal(repr(float(bound)))):.2g}"


def describe_proof(
    a: Network, b: Network, bound: float, atol: float | None, on_box: bool, tolerance: Tolerance
) -> str:
    """The sentences for an EQUIVALENT verdict."""
    caveats = on_arithmetic(a, b, is_sharp=atol is not None, on_box=on_box)
    return "\n".join([_claim(a, b, bound, atol, on_box, tolerance.name), *caveats])


def on_overflow(overflows: Sequence[Precision | None], box: Box | None) -> list[str]:
    return [
        f"{name} may overflow {dtype.name} on {'the box' if box else 'inputs of size 1'}."
        for name, dtype in zip("AB", overflows, strict=True)
        if dtype is not None
    ]


def on_arithmetic(a: Network, b: Network, *, is_sharp: bool, on_box: bool) -> Iterator[str]:
    """The claim is about real numbers, which 16-bit arithmetic visibly departs from, and which
    float32 arithmetic can by more than a claim that `is_sharp` allows. Such a claim on a box
    covers all that is coarser than float32.
    """
    if is_sharp and (a.is_quantised or b.is_quantised):
        yield "The rounding and saturation of quantised values are included."
    if is_sharp and {x.arithmetic.sums for x in (*a.layers, *b.layers)} - {None, FLOAT64} == {
        FLOAT32
    }:
        yield "This concerns exact arithmetic. A float32 runtime adds rounding of its own."
    for name, network in zip("AB", (a, b), strict=True):
        types = {layer.arithmetic.sums for layer in network.layers}
        types |= {dtype for layer in network.layers for dtype in layer.arithmetic.reads.values()}
        coarsest = Precision.coarsest(*filter(None, types))
        if is_sharp and on_box and network.runs_coarsely:
            yield (
                f"{name} computes in {coarsest.name}, and that rounding is included."
                if is_coarse(coarsest)
                else f"A runtime may round {name} {_COARSER}, and that is included."
            )
        elif network.runs_coarsely and not is_coarse(coarsest):
            yield f"This concerns exact arithmetic. A runtime may round {name} {_COARSER}."
        elif is_coarse(coarsest):
            limit = f", and overflows where a value passes {LARGEST[FLOAT16]:.0f}"
            yield (
                f"This concerns exact arithmetic. {name} computes in {coarsest.name}, which adds "
                f"rounding of its own{limit * (FLOAT16 in types and not on_box)}."
            )


def _may_differ_in_constants(a: Network, b: Network) -> bool:
    """A file's slope of 0.1 is read as 0.1 in any type, and its GELU as the ideal one."""
    types = {layer.arithmetic.sums for layer in (*a.layers, *b.layers)}
    return types != {None} and any(
        layer.activation.name.startswith(("gelu", "softplus"))
        or (len(types) > 1 and bool(layer.activation.parameters))
        for layer in a.layers
    )


def _claim(
    a: Network, b: Network, bound: float, atol: float | None, on_box: bool, precision: str
) -> str:
    if bound == 0:
        folded = any("folded" in network.precision.name for network in (a, b))
        readings = ["affine steps folded in float64"] * folded
        readings += ["the activations' constants taken as written"] * _may_differ_in_constants(a, b)
        caveat = f" as loaded, with {' and '.join(readings)}" if readings else ""
        return f"EQUIVALENT on all inputs, exactly{caveat}."
    gap = f"No output differs by more than {rounded_up(bound)}"
    if not on_box:
        how = f"up to rounding ({precision})" if atol is None else f"to within {atol:g}{_GROWTH}"
        return f"EQUIVALENT on all inputs, {how}.\n{gap}{_GROWTH}."
    how = f"up to rounding ({precision})" if atol is None else f"to within {atol:g}"
    return f"EQUIVALENT on the box, {how}.\n{gap} there."


@dataclass(frozen=True)
class Wording:
    """What was asked, and the answers put into words."""

    a: Network
    b: Network
    box: Box | None
    atol: float | None
    tolerance: Tolerance

    def equivalent(self, proof: Proof, bound: float) -> Comparison:
        atol = self.atol if proof.box is None else proof.atol
        return Comparison(
            verdict=Verdict.EQUIVALENT,
            message=describe_proof(
                self.a, self.b, bound, atol, self.box is not None, self.tolerance
            ),
            notes=(f"Proof: {proof}.",),
            exact=bound == 0,
            bound=bound,
            proof=proof,
            box=self.box,
            networks=(self.a, self.b),
        )

    def overflowed(self, overflow: Overflow) -> Comparison:
        values = [float(row[overflow.output]) for row in overflow.outputs]
        (ours, theirs), gap = (f"{value:.9g}" for value in values), abs(values[0] - values[1])
        return Comparison(
            verdict=Verdict.DIFFERENT,
            message=(
                f"DIFFERENT: at the witness, output {overflow.output} is {ours} in A and {theirs} "
                f"in B.\n{'AB'[overflow.side]} overflows there: its values leave the range of "
                f"{overflow.dtype.name}, the type that it holds them in."
            ),
            witness=overflow.point,
            output=overflow.output,
            gap=math.inf if math.isnan(gap) else gap,
            box=self.box,
            networks=(self.a, self.b),
        )

    def _suggest_atol(self, mapping: PartialMapping, largest_gap: float) -> list[str]:
        is_near = self.box is None and largest_gap < _WORTH_SUGGESTING
        if is_near and (within := prove_within(self.a, self.b, _WORTH_SUGGESTING)):
            gap = rounded_up(within[1])
            return [f"No output differs by more than {gap}{_GROWTH}, so --atol {gap} would pass."]
        if mapping.is_loose and self.box is None:
            return ["To accept a gap of a given size on a range of inputs, use --atol and --box."]
        return []

    def _on_weights(
        self,
        checker: WitnessChecker,
        mapping: PartialMapping,
        weights_match: bool | None,
        overflows: list[str],
        activations: tuple[str, bool] | None,
    ) -> list[str]:
        notes = explain(self.a, self.b, mapping)
        if activations is not None:
            sentence, is_all = activations
            notes = [sentence] if is_all else [sentence, *notes]
        if (overflows or weights_match is None) and mapping.outputs_agree and not mapping.orphans:
            notes = []
        if weights_match:
            notes = [f"The weights match up to rounding ({self.tolerance.name})."]
        notes += overflows
        notes += [
            f"{name} rounds computed values to {network.cast.name}, which is never exact."
            for name, network in zip("AB", (self.a, self.b), strict=True)
            if network.cast is not None and (self.atol is not None or not self.tolerance.stored)
        ]
        if self.atol is None:
            notes += self._suggest_atol(mapping, checker.largest_gap)
        if checker.witness is None:
            networks, neurons = (self.a, self.b), sum(self.a.widths + self.b.widths)
            alone = sum(o.layer < len(networks[o.side].hidden) for o in mapping.orphans)
            notes.insert(
                0, f"Matched {neurons - alone} of the two networks' {neurons} hidden neurons."
            )
        return notes + cite_theorem(self.a, self.b)

    def _on_16_bits(self) -> list[str]:
        """No witness comes of it, since onnxruntime on a CPU computes in float32."""
        types = [x for network in (self.a, self.b) for x in own_types(network) if is_coarse(x)]
        if self.box is None or self.atol is None or not types:
            return []
        points = self.box.sample(_SAMPLES, generator(DEFAULT_SEED))
        with suppress(InputError), np.errstate(all="ignore"):
            ours, theirs = (run_in_own_types(x, points) for x in (self.a, self.b))
            if (gap := np.abs(ours - theirs).max()) > self.atol:
                return [
                    f"With every layer rounded to {types[0].name}, as on a GPU, the gap reaches "
                    f"{gap:.2g} on {_SAMPLES:,} random inputs. So this tolerance cannot be proved."
                ]
        return []

    def unproved(
        self,
        checker: WitnessChecker,
        mapping: PartialMapping | None,
        bound: float,
        *,
        weights_match: bool | None,
        overflows: Sequence[Precision | None],
    ) -> Comparison:
        """
        Args:
            mapping: None for quantised networks, whose neurons match nothing exactly.
            weights_match: None if that was not tried.
        """
        notes = on_overflow(overflows, self.box)
        if mapping is not None:
            activations = changed_activations(self.a, self.b, mapping, self.tolerance)
            mapping = pair_loosely(self.a, self.b, mapping) or mapping
            notes = self._on_weights(checker, mapping, weights_match, notes, activations)
        result = partial(
            Comparison,
            bound=bound,
            box=self.box,
            orphans=mapping.orphans if mapping else (),
            pairing=mapping.steps if mapping else (),
            networks=(self.a, self.b),
        )
        limit = f"rounding ({self.tolerance.name})" if self.atol is None else f"{self.atol:g}"
        limit += _GROWTH if self.atol is not None and self.box is None else ""
        if (witness := checker.witness) is not None:
            size = abs(witness.values[0])
            digits = next((n for n in range(9, 17) if witness.gap > 10.0 ** (2 - n) * size), 17)
            ours, theirs = (f"{value:.{digits}g}" for value in witness.values)
            message = (
                f"DIFFERENT: at the witness, output {witness.output} is {ours} in A and {theirs} "
                f"in B.\nThe gap is {witness.gap:.3g}"
            )
            if self.atol is not None:
                message += f", which is over {limit}"
            elif witness.allowance:
                message += f", where {limit} accounts for {witness.allowance:.2g}"
            if witness.replayed:
                message += f". Replayed {witness.replayed} in onnxruntime"
            if self.box is not None and self.atol is None and bound < math.inf:
                gap = rounded_up(bound)
                notes.append(
                    f"No output differs by more than {gap} on the box, so --atol {gap} would pass."
                )
            return result(
                verdict=Verdict.DIFFERENT,
                message=message + ".",
                notes=tuple(notes),
                witness=witness.point,
                output=witness.output,
                gap=witness.gap,
            )
        if self.atol is None and self.tolerance.stored and checker.largest_gap:
            notes.append("To count any gap at all as a difference, use --exact.")
        message = (
            f"UNDECIDED: found no proof, and no gap that is beyond {limit}.\n"
            f"The largest gap found is {checker.largest_gap:.3g}"
        )
        growth = _GROWTH if self.box is None else ""
        message += growth
        if bound < math.inf:
            message += f", and none is over {rounded_up(bound)}{growth or ' on the box'}"
        if sixteen := self._on_16_bits():
            notes += sixteen
        elif not checker.is_quantised and part_when_run(self.a, self.b, self.box):
            notes.append(
                "Run in their own types they are far apart, because a layer's values underflow or "
                "are swamped by an offset. --data measures that."
            )
        if self.box is None and self.atol is not None and weights_match:
            notes.append("The bound is much sharper on a given range of inputs: add --box.")
        return result(
            verdict=Verdict.UNDECIDED,
            message=message + ".",
            notes=tuple(notes),
            gap=checker.largest_gap,
        )
