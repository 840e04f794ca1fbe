"""A first layer's biases, from the poles of the second layer.

Far out where two hyperplanes cross, the outputs are a sum of terms `v * tanh(a + w * t + m * u)`,
in which t and u are the values of those two neurons. As a function of t, each term has a pole at
`(i * pi / 2 - a - m * u) / w`. So the real part of a pole is the second neuron's own value, free of
all later weights, and shows its bias. The imaginary part must stay where it is, which tests both
the measurement and that the pole is a second-layer neuron's.

A pole can be read where its `w` is large and no other is as near. So t comes from a few *carriers*,
the neurons with the largest outgoing weights, and the sites are searched for.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from netident.arrays import Floats, Ints
from netident.recovery.deep_smooth.far_layer import LONGEST_STEP, SATURATED, FarLayer, interpolation
from netident.recovery.deep_smooth.normals import unit_rows
from netident.recovery.deep_smooth.poles import ORDERS, Poles, nearest_poles
from netident.recovery.heads import PLAIN, possible_heads
from netident.recovery.search import Search, radii

_NODES = chebyshev.chebpts1(ORDERS)
_TO_ORDERS = interpolation(_NODES)
_STEPS = chebyshev.chebpts1(7)
"""Values of u. They leave nine real numbers to spare, which give a reading's error."""
_SHAPES = np.c_[np.ones(len(_STEPS)), _STEPS, 1 - _STEPS**2]
"""A pole's path has a place, a speed, and the bend that a wrong bias adds."""
_CARRIERS = 12
"""Each shows a few second-layer neurons, and one of those must read each neuron well."""
_SURVEYED, _GLANCED, _PROMISING = 800, 100, 0.05
"""Random sites for each carrier, fewer to choose an output map, and the share that is kept."""
_JITTER, _TRIES = 0.03, 12
"""Radians around such a site, which is a few cells, and points tried there for a wide cell."""
_SCREENED, _READ = 24, 8
"""Sites looked at for each unit of effort, and the clearest of them, which are read in full."""
_CALIBRATIONS, _CALIBRATION_SITES = 3, 16
"""Newton steps on a carrier's own bias, and the readings for each."""
_TILT_WEIGHT = 0.3
"""Errors tilt a pole's path about three times as much as they bend it."""
_MOST_OUTPUTS = 4
"""More add little to a pole's precision, and much to the time."""
_NO_POLE = 1e30
"""The error of a reading that lost its pole. Unlike infinity, it leaves weights that add up."""
_USELESS = 0.1
"""A reading with a greater error is no better than the first estimate."""
_AVERAGED, _WITNESSES = 20, 5
"""Readings that give a bias, and the best of them, which give its error. Errors at different
sites can be alike, so no credit is taken for the averaging."""


class _Readings(NamedTuple):
    """One row for each site. The two columns are the carrier and the neuron that moves its pole."""

    pairs: Ints
    biases: Floats
    errors: Floats


def _joined(*parts: _Readings) -> _Readings:
    return _Readings(*map(np.concatenate, zip(*parts, strict=True)))


class PoleReader:
    """Improves `layer.biases` in place, one neuron at a time. Sites are in whitened coordinates.

    Attributes:
        anchors: Directions near which a pole stands clear, and `owners` the carrier of each.
        precision: The error of a good reading.
        errors: Of each bias; infinite until it has been read.
    """

    def __init__(self, layer: FarLayer) -> None:
        self.layer, self.rng = layer, layer.search.rng
        self.rows = layer.rates[:, None] * layer.normals @ layer.whitening.T
        self.units = unit_rows(self.rows)
        self.mix = np.linalg.qr(self.rng.normal(size=(layer.search.n_outputs, _MOST_OUTPUTS)))[0]
        self.cells: set[bytes] = set()
        self.errors = np.full(len(self.rows), np.inf)
        smooth = np.flatnonzero(layer.smooth)
        self.carriers = smooth[np.argsort(-layer.sharpness[smooth])[:_CARRIERS]]
        # A final tanh or sigmoid hides the poles, and values alone do not tell if there is one.
        plain = replace(layer.search, head=PLAIN)
        values = plain(plain.horizon * plain.sample(_SURVEYED)) * plain.output_scale
        heads = possible_heads(values, plain.rounding)
        views = [plain, *(replace(plain, head=x) for x in heads)]
        view = min(views, key=lambda x: self._survey(x, _GLANCED)) if heads else plain
        self.precision = self._survey(view, _SURVEYED)
        none = np.zeros((0, 2))
        self.readings = _Readings(none.astype(np.intp), none, none)

    def _survey(self, view: Search, count: int) -> float:
        """Choose the anchors and calibrate their carriers. Returns the precision."""
        self.view, self.carrier_biases = view, self.layer.biases.copy()
        self.owners, self.anchors = self._anchors(self.carriers, count)
        found = [self._calibrate(k, self.anchors[self.owners == k]) for k in np.unique(self.owners)]
        return float(np.sort(_joined(*found).errors[:, 1])[_WITNESSES])

    def _anchors(self, carriers: Ints, count: int) -> tuple[Ints, Floats]:
        """Of `count` random sites for each carrier, those with the clearest poles."""
        sites, errors = [], []
        for carrier in carriers:
            alone = np.full((count, 1), carrier)
            sites.append(self._sites(alone, self.rng.normal(size=(count, self.rows.shape[1]))))
            errors.append(self._poles(alone, sites[-1]).errors[:, 0])
        best = np.argsort(np.concatenate(errors))[: int(_PROMISING * count * len(carriers))]
        return carriers[best // count], unit_rows(np.vstack(sites)[best])

    def _calibrate(self, carrier: int, anchors: Floats) -> _Readings:
        """Newton's method on a carrier's own bias, which levels the paths of its poles."""
        anchors = self.rng.choice(anchors, _CALIBRATION_SITES)
        sites = self._sites(pairs := self._partners(carrier, anchors), anchors)
        for _ in range(_CALIBRATIONS):
            found = self._read(pairs, sites)
            weights = found.errors[:, 0] ** -2.0
            self.carrier_biases[carrier] = np.average(found.biases[:, 0], weights=weights)
        return found

    def _partners(self, carrier: int, anchors: Floats) -> Ints:
        """For each anchor a neuron whose hyperplane is near, and that moves poles far."""
        usable = self.layer.smooth & (np.arange(len(self.rows)) != carrier)
        distances = np.abs(anchors @ self.units.T) / self.layer.sharpness**2
        distances *= self.rng.exponential(size=distances.shape)
        partners = np.where(usable, distances, np.inf).argmin(axis=1)
        return np.c_[np.full(len(anchors), carrier), partners]

    def _sites(self, neurons: Ints, starts: Floats) -> Floats:
        """Near each start, a point on its neurons' hyperplanes that saturates all others."""
        own, biases = self.rows[neurons], np.abs(self.layer.biases)
        duals = np.linalg.pinv(own).swapaxes(1, 2)
        jitter = self.rng.standard_normal((len(starts), _TRIES, starts.shape[1]))
        points = unit_rows(starts)[:, None] + _JITTER * jitter / np.sqrt(starts.shape[1])
        points -= points @ own.swapaxes(1, 2) @ duals
        swings = np.arctanh(_NODES[-1]) + biases[neurons, None]
        reaches = SATURATED + biases + np.sum(swings * np.abs(duals @ self.rows.T), axis=1)
        np.put_along_axis(reaches, neurons, 0.0, axis=1)
        needed = (reaches[:, None] / np.maximum(np.abs(points @ self.rows.T), 1e-15)).max(axis=2)
        # The nearest, since the rounding of a far input shows in full on the edge.
        nearest = np.arange(len(points)), needed.argmin(axis=1)
        return points[nearest] * needed[nearest][:, None]

    def _poles(self, neurons: Ints, sites: Floats, steps: Floats | float = 0.0) -> Poles:
        """Across the first of each site's neurons, while a second takes the values `steps`."""
        duals, points = np.linalg.pinv(self.rows[neurons]).swapaxes(1, 2), sites[:, None]
        if neurons.shape[1] > 1:
            heights = np.arctanh(steps) - self.layer.biases[neurons[:, 1:]]
            points = points + heights[..., None] * duals[:, 1:]
        heights = np.arctanh(_NODES) - self.carrier_biases[neurons[:, :1]]
        points = points[:, :, None] + (heights[..., None] * duals[:, :1])[:, None]
        values = self.view(points.reshape(-1, sites.shape[1]) @ self.layer.whitening) @ self.mix
        return nearest_poles(values.reshape(*points.shape[:3], -1).swapaxes(2, 3) @ _TO_ORDERS)

    def _read(self, pairs: Ints, sites: Floats) -> _Readings:
        paths, errors = self._poles(pairs, sites, _STEPS)
        fitted = paths @ np.linalg.pinv(_SHAPES).T
        places, speeds, bends = fitted.T
        left = np.c_[np.abs(paths - fitted @ _SHAPES.T), bends.imag]
        lengths = np.copysign(np.abs(speeds.real) + 1e-30, speeds.real)
        scatter = np.sqrt(2) * radii(left) / np.abs(lengths) + 1e-15
        scatter[np.isinf(errors).any(axis=1)] = _NO_POLE
        tilts, tilt_errors = speeds.imag / lengths, scatter / _TILT_WEIGHT
        # A wrong bias of the carrier bends the straight line of each pole into a circle.
        levers = 2 * places.imag
        shifts = np.c_[tilts / levers, bends.real / lengths].clip(-LONGEST_STEP, LONGEST_STEP)
        biases = np.c_[self.carrier_biases[pairs[:, 0]], self.layer.biases[pairs[:, 1]]] + shifts
        errors = np.c_[tilt_errors / np.abs(levers), np.hypot(scatter, _TILT_WEIGHT * tilts)]
        return _Readings(pairs, biases, errors)

    def read(self, k: int, effort: int) -> None:
        """Let neuron k move the carriers' poles, at new sites."""
        others = np.flatnonzero(self.owners != k)
        distances = np.abs(self.anchors[others] @ self.units[k])
        distances *= self.rng.exponential(size=len(others))
        chosen = others[np.argsort(distances)[: effort * _SCREENED]]
        pairs = np.c_[self.owners[chosen], np.full(len(chosen), k)]
        sites = self._sites(pairs, self.anchors[chosen])
        if not (fresh := self._in_new_cells(pairs, sites)):
            return
        pairs, sites = pairs[fresh], sites[fresh]
        best = np.argsort(self._poles(pairs, sites).errors[:, 0])[: effort * _READ]
        self.readings = _joined(self.readings, self._read(pairs[best], sites[best]))
        self._average(k)

    def _in_new_cells(self, pairs: Ints, sites: Floats) -> list[int]:
        """Two sites in one cell give the same answers, and must not count as two readings."""
        fresh = []
        for index, (pair, signs) in enumerate(zip(pairs, sites @ self.rows.T > 0, strict=True)):
            cell = pair.tobytes() + np.packbits(np.delete(signs, pair)).tobytes()
            if cell not in self.cells:
                self.cells.add(cell)
                fresh.append(index)
        return fresh

    def _average(self, k: int) -> None:
        """Neuron k's best readings, as a carrier too."""
        pairs, biases, errors = self.readings
        if (own := (pairs == k) & (errors < _USELESS)).any():
            best = np.argsort(errors[own])[:_AVERAGED]
            biases, errors = biases[own][best], errors[own][best]
            self.layer.biases[k] = bias = np.average(biases, weights=errors**-2.0)
            disagreement = max(1.0, float(radii((biases - bias) / errors)))
            self.errors[k] = disagreement * radii(errors[:_WITNESSES])
