"""Searching for a neuron mapping. Every step found here is only a proposal to the checker."""

from collections.abc import Sequence

import numpy as np

from netident.arrays import CACHE_ELEMENTS, Bools, Floats, Ints, row_batches
from netident.comparison.checker.forms import on_common_columns
from netident.comparison.checker.identities import relate, standardise
from netident.comparison.checker.rewriter import Rewriter, RewrittenLayer
from netident.comparison.checker.steps import CloneStep, LinearStep, ProofStep, Regime
from netident.comparison.checker.tolerance import Tolerance
from netident.comparison.mapping.sketching import (
    CLOSE,
    SKETCH,
    keys_of,
    random_directions,
    rounded_scales,
    with_opposites,
)
from netident.network import Network
from netident.numerics.nearest import nearest
from netident.structure.clones import Symmetry, find_clones

_NARROW = 256
"""Up to this width, comparing all pairs is quicker than looking for clones."""
_MARGIN = 256
"""How many times further apart than rounding two sketches must be, to rule out clones."""


class Matcher:
    """Takes the layers of the first network and then of the second through a rewriter.

    Each neuron is matched by its form over the atoms so far, so that the order, signs, scales,
    splits and linear remainders of earlier layers have already dropped out.

    Args:
        simplify: Merge and straighten neurons of the first network too. Without it, the second
            network's neurons can only be paired off with the first's as they stand.
        guide: Per hidden layer and neuron of the second network, its likely partner in the same
            layer of the first. By default that is the neuron in its own position.
    """

    def __init__(
        self,
        first: Network,
        second: Network,
        tolerance: Tolerance,
        *,
        simplify: bool = True,
        guide: Sequence[Ints] = (),
    ) -> None:
        self.rewriter = Rewriter(first, second, tolerance)
        self.boundary, self.simplify, self.guide = len(first.layers), simplify, guide
        self.steps: list[ProofStep] = []
        self._keys: dict[int, Floats] = {}

    def run(self) -> None:
        with np.errstate(all="ignore"):
            for index in range(len(self.rewriter.layers)):
                self.match_layer(index)

    def forget_keys(self) -> None:
        self._keys.clear()

    def match_layer(self, index: int) -> None:
        entry = self.rewriter.open()
        if not entry.standing.any() or (index < self.boundary and not self.simplify):
            return
        if self.simplify:
            self._straighten(index)
        self._pair_with_earlier(index)
        if not self.simplify:
            self._straighten(index)
        self._merge_within(index)

    def _propose(self, step: ProofStep) -> None:
        if len(step.neurons) and (accepted := self.rewriter.apply(step)).any():
            self.steps.append(step.only(accepted))

    def _straighten(self, index: int) -> None:
        """Propose the neurons whose weights on unbounded atoms all but vanish, or share a sign."""
        entry, atoms = self.rewriter.entries[index], self.rewriter.atoms
        columns, coefficients = entry.forms[:2]
        typical = atoms.typical[columns]
        noise = entry.forms.slack(self.rewriter.tolerance) @ typical + 2.0**-48 * entry.typical
        lengths, varying = np.abs(coefficients), np.append(typical[:-1], 0.0)
        spread = lengths @ varying
        candidates: dict[Regime, Bools] = {"constant": spread <= noise}
        if entry.activation.piecewise_linear:
            # Over atoms that are unbounded on one side, the signs of the weights decide.
            low, high = atoms.low[columns], atoms.high[columns]
            both = np.isinf(low) + np.isinf(high).astype(float)
            tilt = coefficients @ (typical * (np.isinf(high) - np.isinf(low).astype(float)))
            total = lengths @ (typical * both)
            candidates |= {"left": total + tilt <= 2 * noise, "right": total - tilt <= 2 * noise}
        for regime, chosen in candidates.items():
            if chosen.any():
                self._propose(LinearStep(index, np.flatnonzero(chosen & entry.standing), regime))

    def _merge_within(self, index: int) -> None:
        entry = self.rewriter.entries[index]
        if len(neurons := np.flatnonzero(entry.standing)) < 2 or self._are_far_apart(index):
            return
        forms = entry.forms if len(neurons) == len(entry.standing) else entry.forms.take(neurons)
        if not np.isfinite(entry.reach).all():
            return
        slack = forms.slack(self.rewriter.tolerance)
        clones = find_clones(forms.coefficients, Symmetry.of(entry.activation), slack)
        copies = clones.copies
        partners = neurons[clones.keeper[copies]]
        self._propose(CloneStep(index, neurons[copies], index, partners, clones.scale[copies]))

    def _are_far_apart(self, index: int) -> bool:
        """Whether no two neurons of a narrow layer point nearly the same way, or opposite ways."""
        entry = self.rewriter.entries[index]
        if len(entry.standing) > _NARROW:
            return False
        columns, coefficients = entry.forms[:2]
        typical = np.append(self.rewriter.atoms.typical[columns[:-1]], 0.0)
        blur = (
            entry.forms.slack(self.rewriter.tolerance) @ typical / (np.abs(coefficients) @ typical)
        )
        sketch = self._key(index)[:, :SKETCH]
        near = np.abs(sketch @ sketch.T) > 1 - 1e-12 - (_MARGIN * blur.max()) ** 2
        return np.count_nonzero(near) == len(near) and bool(near.diagonal().all())

    def _pair_with_earlier(self, index: int) -> None:
        entries = self.rewriter.entries
        entry = entries[index]
        targets = [other for other in range(index) if self._may_hold_clones(entry, entries[other])]
        if not targets or not len(neurons := np.flatnonzero(entry.standing)):
            return
        standing = [np.flatnonzero(entries[other].standing) for other in targets]
        layers = np.repeat(targets, [len(rows) for rows in standing])
        partners = np.concatenate(standing)
        keys = np.vstack(
            [self._key(other)[rows] for other, rows in zip(targets, standing, strict=True)]
        )
        queries, count = self._key(index)[neurons], len(keys)
        if entry.activation.reflection is not None:
            keys = with_opposites(keys)
        close = CLOSE * self.rewriter.tolerance.relative
        found = nearest(queries, keys, close)
        # Between neurons that rounding cannot tell apart, the guide decides.
        likely = np.flatnonzero(layers == index - self.boundary)
        if len(likely) == len(neurons) == len(entry.standing):
            if index - self.boundary < len(self.guide):
                found = likely[self.guide[index - self.boundary]]
                is_opposite = np.einsum("ij,ij->i", keys[found, :-1], queries[:, :-1]) < 0
                found = (found + count * is_opposite) % len(keys)
            elif (np.abs(keys[likely] - queries) <= close).all():
                found = likely
        signs, found = np.where(found < count, 1.0, -1.0), found % count
        for other in targets:
            if (rows := layers[found] == other).any():
                step = CloneStep(index, neurons[rows], other, partners[found[rows]], signs[rows])
                self._propose(self._with_scales(step) if entry.activation.homogeneous else step)

    def _may_hold_clones(self, entry: RewrittenLayer, other: RewrittenLayer) -> bool:
        ours, theirs = entry.forms.columns, other.forms.columns
        if min(len(ours), len(theirs)) > 1 and (ours[-2] < theirs[0] or theirs[-2] < ours[0]):
            return False
        relative = self.rewriter.tolerance.relative
        related = relate(entry.activation, other.activation, False, relative) is not None
        return related and bool(other.standing.any())

    def _key(self, index: int) -> Floats:
        if index in self._keys:
            return self._keys[index]
        entry, atoms = self.rewriter.entries[index], self.rewriter.atoms
        columns, coefficients = entry.forms.columns, entry.forms.coefficients
        directions = random_directions(atoms.one + 1)[columns] * atoms.typical[columns, None]
        directions[-1] = 0
        inner, shift = standardise(entry.activation)
        sketch = inner * (coefficients @ directions)
        bias = inner * coefficients[:, -1] + shift
        bias *= atoms.typical[atoms.one]
        self._keys[index] = keys_of(sketch, bias, entry.activation)
        return self._keys[index]

    def _with_scales(self, step: CloneStep) -> CloneStep:
        """Fit each scale by least squares."""
        entry, target = (self.rewriter.entries[i] for i in (step.layer, step.partner_layer))
        sizes = np.empty(len(step.neurons))
        for rows in row_batches(len(sizes), 2 * len(entry.forms.columns), CACHE_ELEMENTS):
            sizes[rows] = self._ratios(entry, step.neurons[rows], target, step.partners[rows])
        sizes = rounded_scales(sizes, self.rewriter.tolerance.relative)
        return step._replace(scales=step.scales * sizes)

    def _ratios(
        self, entry: RewrittenLayer, neurons: Ints, target: RewrittenLayer, partners: Ints
    ) -> Floats:
        ours, theirs = on_common_columns(entry.forms.take(neurons), target.forms.take(partners))
        weights = theirs.coefficients * np.square(self.rewriter.atoms.typical[ours.columns])
        if self.rewriter.tolerance.is_mixed:
            sizes = (side.terms / side.slack(self.rewriter.tolerance) for side in (ours, theirs))
            weights *= np.square(np.nan_to_num(np.minimum(*sizes)))
        products = (np.einsum("ij,ij->i", weights, side.coefficients) for side in (ours, theirs))
        return np.divide(*products)
