"""A joint network with planes in place of its activations, and the backward pass through it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.network.intervals import Interval, activate
from netident.network.network import INPUT
from netident.network.relaxation.joint import JointLayer, JointNetwork, Partners, times, unrounded
from netident.network.relaxation.planes import (
    difference_planes,
    is_bent,
    own_planes,
    values_at,
)
from netident.numerics.float64 import TINY, UNIT

# How thick the planes that follow a partner may be, against those of both neurons apart. These
# were tuned on 8-bit copies of MNIST and ACAS Xu networks, and change no bound's validity.
_WORTH_OFFERING, _WORTH_PREFERRING = 1.5, 0.3
_SMALL_GAP = 0.1
"""Of a neuron's range. Below this, planes that ignore the partner would only unsettle a mixture."""


class LinearForms(NamedTuple):
    """Linear functions of layers' values and preactivations, with the axes (boxes, rows)."""

    on_values: Mapping[int, Floats]
    on_sums: Mapping[int, Floats]
    constant: Floats


Substitution: TypeAlias = Callable[[int, Floats], tuple[Floats, list[Floats]]]
"""From a layer and the coefficients on its values: a constant, and coefficients for each slope."""


class RelaxedLayer(NamedTuple):
    """Each array ends in the axes (boxes, neurons).

    Attributes:
        planes: All candidates.
        best: Each side's candidate that is tightest in the middle of the bounds.
        thickness: Of each candidate there.
        bent: Where the candidates differ.
        follows: Where some candidate reads the partner. None if nowhere.
    """

    planes: Floats
    best: Floats
    thickness: Floats
    bent: Bools
    follows: Bools | None


def _relaxed_layer(
    planes: Floats, heights: Floats, bent: Bools, follows: Bools | None
) -> RelaxedLayer:
    choice = (_OUTWARDS * heights).argmin(axis=1)[:, None, None]
    best = np.take_along_axis(planes, choice, axis=2)[:, :, 0]
    return RelaxedLayer(planes, best, heights[0] - heights[1], bent, follows)


def substitute_planes(planes: Floats, coefficients: Floats) -> tuple[Floats, list[Floats]]:
    """Take the plane above where a coefficient is positive, and elsewhere the one below."""
    rising = np.maximum(coefficients, 0.0)
    falling = coefficients - rising
    (top, *above), (bottom, *below) = planes[:, :, :, None]
    constant = np.vecdot(rising, top) + np.vecdot(falling, bottom)
    return constant, [rising * x + falling * y for x, y in zip(above, below, strict=True)]


@dataclass(eq=False)
class RelaxedNetwork:
    """Over a batch of boxes. It is filled in a layer at a time, by `tightening.relax`.

    Attributes:
        bounds: Of shape (boxes, 2, joint.size): low and high.
        noise: By layer, how far rounding can move its preactivations from their sums.
        read_noise: By layer and source, how far a runtime's rounding can move the values read.
        values, sizes: By source, bounds on its values and on their magnitudes.
        alone: The layers again, with no neuron following its partner.
        largest: For each box, a bound on every preactivation and value.
    """

    joint: JointNetwork
    bounds: Floats
    noise: dict[int, Floats] = field(default_factory=dict)
    read_noise: dict[tuple[int, int], Floats] = field(default_factory=dict)
    values: dict[int, Interval] = field(default_factory=dict)
    sizes: dict[int, Floats] = field(default_factory=dict)
    layers: dict[int, RelaxedLayer] = field(default_factory=dict)
    alone: dict[int, RelaxedLayer] = field(default_factory=dict)
    largest: Floats = field(default_factory=lambda: np.ones(1))

    def __post_init__(self) -> None:
        if INPUT not in self.values:
            self.values[INPUT] = self.at(self.joint.inputs)
            self.sizes[INPUT] = self.values[INPUT].magnitude + TINY
            self.largest = self.sizes[INPUT].max(axis=1, initial=1.0)

    def at(self, columns: slice | None) -> Interval:
        return Interval(self.bounds[:, 0, columns], self.bounds[:, 1, columns])

    def sums(self, index: int) -> Interval:
        return self.at(self.joint.layers[index].columns)

    @property
    def is_empty(self) -> Bools:
        return np.asarray((self.bounds[:, 0] > self.bounds[:, 1]).any(axis=1))

    def take(self, boxes: Ints) -> RelaxedNetwork:
        if np.array_equal(boxes, np.arange(len(self.bounds))):
            return self
        return replace(
            self,
            bounds=self.bounds[boxes],
            largest=self.largest[boxes],
            alone={},
            noise={index: noise[boxes] for index, noise in self.noise.items()},
            read_noise={key: noise[boxes] for key, noise in self.read_noise.items()},
            values={k: Interval(x.low[boxes], x.high[boxes]) for k, x in self.values.items()},
            sizes={index: sizes[boxes] for index, sizes in self.sizes.items()},
            layers={
                index: RelaxedLayer._make(x if x is None else x.take(boxes, -2) for x in layer)
                for index, layer in self.layers.items()
            },
        )

    @property
    def apart(self) -> RelaxedNetwork:
        """For forms of one network only, in which nothing would cancel."""
        return replace(self, layers=self.alone)

    def expected(self, layer: JointLayer) -> Interval:
        """Bounds on what the partners predict for a layer's preactivations."""
        partners = layer.partners
        assert partners is not None
        ends = partners.scale * partners.gather(np.array(self.sums(partners.layer)))
        error = 4 * UNIT * (np.abs(ends).max(axis=0) + np.abs(partners.shift)) + TINY
        ends += partners.shift
        return Interval(ends.min(axis=0) - error, ends.max(axis=0) + error)

    def add_planes(self, index: int) -> None:
        """Relax a layer over the bounds that it has now."""
        layer, z = self.joint.layers[index], self.sums(index)
        activation = layer.activation
        if activation.is_quantiser:
            self.values[index] = Interval(*values_at(activation, np.array(z)))
        else:
            self.values[index] = activate(activation, z)
        self.sizes[index] = size = self.values[index].magnitude + TINY
        self.largest = np.maximum(self.largest, (size + z.magnitude).max(axis=1, initial=1.0))
        if activation.is_identity or activation.dynamic_steps:
            return
        bent = is_bent(activation, z)
        if activation.homogeneous:
            bent |= (z.low == 0) | (z.high == 0)  # These were cut at their kinks.
        leads = self.bent_partners(layer)
        planes = own_planes(activation, z, bool(bent.any() or leads.any()))
        middle = z.low / 2 + z.high / 2
        heights = planes[:, 0] + planes[:, 1] * middle
        error = np.abs(planes[:, 0]) + np.abs(planes[:, 1]) * z.magnitude + size
        planes[:, 0] += _OUTWARDS * (layer.rounding * error + TINY)
        self.layers[index] = self.alone[index] = _relaxed_layer(planes, heights, bent, None)
        if layer.partners is not None and (bent | leads).any():
            self.layers[index] = self._following(layer, self.alone[index], heights, bent | leads)

    def bent_partners(self, layer: JointLayer) -> Bools:
        if layer.partners is None:
            return np.zeros((), dtype=bool)
        activation = self.joint.layers[layer.partners.layer].activation
        return layer.partners.gather(is_bent(activation, self.sums(layer.partners.layer)))

    def _following(
        self, layer: JointLayer, alone: RelaxedLayer, heights: Floats, wanted: Bools
    ) -> RelaxedLayer:
        """With planes around the difference from the partner: all three where the gap is small, and
        the best of them in the place of the chord where it is not.
        """
        partners = layer.partners
        assert partners is not None
        z, y, gap = self.at(layer.columns), self.expected(layer), self.at(layer.gap_columns)
        paired = difference_planes(layer.activation, z, y, gap)
        middle = z.low / 2 + z.high / 2
        shared = paired[:, 0] + paired[:, 1] * middle
        shared += paired[:, 2] * (middle - gap.low / 2 - gap.high / 2)
        apart = heights[0].min(axis=0) - heights[1].max(axis=0)
        theirs = self.layers[partners.layer].thickness.min(axis=0)
        apart += np.abs(partners.gain) * partners.gather(theirs)
        thickness = shared[0].min(axis=0) - shared[1].max(axis=0)
        follows = wanted & (partners.scale != 0) & (thickness < _WORTH_OFFERING * apart)
        source = self.sums(partners.layer)
        if (other := self.joint.layers[partners.layer].activation).grid is not None:
            follows &= partners.gather(source.high <= other.breakpoints[1])
        if not follows.any():
            return alone
        # Saturation and a leak each add a term of the steepest slope to a plane's own two.
        steepest = 4 * max(1.0, unrounded(layer.activation).lipschitz)
        error = steepest * (z.magnitude + y.magnitude + np.abs(partners.shift))
        error += np.abs(partners.gain) * partners.gather(self.sizes[partners.layer])
        error += np.abs(partners.slope) * partners.gather(source.magnitude)
        error = layer.rounding * (error + np.abs(partners.offset) + np.abs(paired[:, 0])) + TINY
        paired[:, 0] += _OUTWARDS * (error + partners.mismatch[0] * y.magnitude)
        paired[:, 0] += _OUTWARDS * partners.mismatch[1]
        paired = np.concatenate([paired, np.ones_like(paired[:, :1])], axis=1)
        planes = np.concatenate([alone.planes, np.zeros_like(alone.planes)], axis=1)
        planes[:, :, 0] = np.where(
            follows, _relaxed_layer(paired, shared, wanted, None).best, planes[:, :, 0]
        )
        heights = heights.copy()
        preferred = np.where(thickness < _WORTH_PREFERRING * apart, 0.0, apart)
        level = heights[0].min(axis=0) / 2 + heights[1].max(axis=0) / 2
        heights[:, 0] = np.where(follows, level + _OUTWARDS[:, 0] * preferred, heights[:, 0])
        is_close = follows & (gap.magnitude < _SMALL_GAP * (z.high - z.low))
        planes, heights = np.where(is_close, paired, planes), np.where(is_close, shared, heights)
        return _relaxed_layer(planes, heights, alone.bent | follows, follows)

    def substitute_best(self, index: int, coefficients: Floats) -> tuple[Floats, list[Floats]]:
        return substitute_planes(self.layers[index].best, coefficients)

    def maximum(
        self, forms: LinearForms, substitution: Substitution | None = None
    ) -> tuple[Floats, dict[int, Floats]]:
        """Upper bounds on the forms, and the coefficients that each layer's preactivations, and
        the inputs, came to have.
        """
        on_values, on_sums = dict(forms.on_values), dict(forms.on_sums)
        top = forms.constant + self._rounding_of(forms)
        for index in range(max([*on_values, *on_sums]), INPUT, -1):
            layer = self.joint.layers[index]
            if (coefficients := on_values.pop(index, None)) is not None:
                slopes = [coefficients]
                if index in self.layers:
                    constant, slopes = (substitution or self.substitute_best)(index, coefficients)
                    top = top + constant
                _add(on_sums, index, slopes[0])
                if layer.partners is not None and len(slopes) > 1:
                    top = top + _pass_on(layer.partners, slopes[1], slopes[2], on_values, on_sums)
            if (row := on_sums.get(index)) is not None:
                top = top + row @ layer.bias + np.vecdot(np.abs(row), self.noise[index][:, None])
                for source, block in layer.weights.items():
                    _add(on_values, source, passed := times(row, block))
                    if (noise := self.read_noise.get((index, source))) is not None:
                        top = top + np.vecdot(np.abs(passed), noise[:, None])
        if (row := on_values.get(INPUT)) is not None:
            low, high = self.values[INPUT]
            radius = high / 2 - low / 2 + self.joint.input_rounding * self.sizes[INPUT] + TINY
            top = top + np.vecdot(row, (low / 2 + high / 2)[:, None])
            top, on_sums[INPUT] = top + np.vecdot(np.abs(row), radius[:, None]), row
        return np.where(np.isfinite(top), top, np.inf), on_sums

    def _rounding_of(self, forms: LinearForms) -> Floats:
        """What adding to the forms' own terms can lose, and what underflow can."""
        total = TINY * self.largest[:, None] + self.joint.input_rounding * np.abs(forms.constant)
        sizes = [self.sizes[k] for k in forms.on_values]
        sizes += [self.sums(k).magnitude for k in forms.on_sums]
        for (k, row), size in zip(
            (*forms.on_values.items(), *forms.on_sums.items()), sizes, strict=True
        ):
            total = total + self.joint.layers[k].rounding * np.vecdot(np.abs(row), size[:, None])
        return total


_OUTWARDS = np.array([1.0, -1.0])[:, None, None, None]


def _pass_on(
    partners: Partners,
    on_expected: Floats,
    followed: Floats,
    on_values: dict[int, Floats],
    on_sums: dict[int, Floats],
) -> Floats | float:
    """Hand the partners their share, and return the constant that this leaves."""
    _add(on_values, partners.layer, partners.scatter(followed * partners.gain))
    row = on_expected * partners.scale
    if partners.is_proportional:
        _add(on_sums, partners.layer, partners.scatter(row))
        return 0.0
    _add(on_sums, partners.layer, partners.scatter(row + followed * partners.slope))
    return on_expected @ partners.shift + followed @ partners.offset


def _add(totals: dict[int, Floats], key: int, term: Floats) -> None:
    totals[key] = totals[key] + term if key in totals else term
