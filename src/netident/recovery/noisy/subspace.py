"""Few neurons on many inputs: find them in a subspace, and pay for the other inputs once."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np

from netident.arrays import Floats, Ints
from netident.recovery.jacobians import measure_jacobians
from netident.recovery.noisy.scanning import ScanLine
from netident.recovery.noisy.site_fit import Equations, independent_outputs, standard_errors
from netident.recovery.noisy.sites import Sites, clearances, straddling, wide_cells
from netident.recovery.search import Search, radii
from netident.recovery.shallow.neurons import Neurons

_LARGEST_WEIGHT = 6.5
"""Times the root mean square of its row. A larger one costs a Jacobian's second attempt."""
_POOL, _TOP_UPS = 8, 4
"""Wide cells tried for each one used, and rounds of sites for neurons that are still loose."""
_LOOSE = 5
"""Times the usual error of a site."""
_SPARE_SITES, _USABLE_OUTPUTS = 1.08, 0.8
"""A square system would be badly conditioned, so there are more sites, and fewer outputs count."""


@dataclass(kw_only=True)
class Subspace(Search):
    """The function of `point @ basis`. The orthogonal rows of `basis` keep a point's radius."""

    whole: Search
    basis: Floats

    @staticmethod
    def around(whole: Search, line: ScanLine, size: int) -> Subspace:
        spanning = np.vstack([line.origin, line.direction, whole.sample(size - 2)])
        basis = np.linalg.qr(spanning.T)[0].T * np.sqrt(whole.n_inputs / size)
        shared = {field.name: getattr(whole, field.name) for field in fields(Search)}
        return Subspace(**shared, whole=whole, basis=basis)

    @property
    def n_inputs(self) -> int:
        return len(self.basis)

    def to_inputs(self, points: Floats) -> Floats:
        return self.whole.to_inputs(points @ self.basis)

    def contract(self, points: Floats) -> Floats:
        return points @ self.basis.T * (self.n_inputs / self.whole.n_inputs)

    def stepped(self, bases: Floats, steps: Floats) -> Floats:
        moved = bases[:, None] + steps[:, None] * np.eye(self.n_inputs)
        return self(moved.reshape(-1, self.n_inputs)).reshape(*bases.shape, self.n_outputs)

    def lift(self, neurons: Neurons, reach: float) -> tuple[Neurons, Floats]:
        """The same neurons on all inputs, and the affine rest, from Jacobians in wide cells."""
        points, size = self._design(neurons, reach), self.whole.n_inputs
        room = np.minimum(clearances(neurons, points), radii(points) + 1)
        steps = room[:, None] * max(np.sqrt(size) / _LARGEST_WEIGHT, 0.5)
        sites = Sites.of(*measure_jacobians(self.whole, points @ self.basis, steps))
        equations = Equations(neurons.heights(points) > 0, sites.errors)
        factor = equations.factor(neurons.outgoing, 0.0)
        mean = np.tensordot(equations.weights, sites.maps, 1) / equations.weights.sum()
        planes = equations.solve(factor, neurons.outgoing, sites.maps - mean)
        # Within the subspace the first fit knows better.
        planes[:, :-1] += (
            self.contract(np.eye(size)).dot((neurons.normals - planes[:, :-1] @ self.basis.T).T).T
        )
        planes[:, -1] = neurons.offsets
        rest = mean - (neurons.outgoing.T * equations.mean) @ planes
        lengths = np.linalg.norm(planes[:, :-1], axis=1)
        errors = np.hypot(standard_errors(factor) * neurons.sizes, neurons.errors)
        planes, outgoing = planes / lengths[:, None], neurons.outgoing * lengths[:, None]
        return Neurons(
            planes[:, :-1], planes[:, -1], outgoing, errors, neurons.measured_alone
        ), rest

    def _design(self, neurons: Neurons, reach: float) -> Floats:
        """Few sites that tell all neurons apart. Far ones, where the biases matter little."""
        count = 3 + int(
            _SPARE_SITES * len(neurons) / max(_USABLE_OUTPUTS * independent_outputs(neurons), 1)
        )
        pool = wide_cells(self, neurons, _POOL * count, 8 * reach)
        states = np.c_[np.sign(neurons.heights(pool)), np.ones(len(pool))]
        points = pool[_most_informative(states * clearances(neurons, pool)[:, None], count)]
        for _ in range(_TOP_UPS):
            errors = np.hypot(1, radii(points)) / np.maximum(clearances(neurons, points), 1e-12)
            factor = Equations(neurons.heights(points) > 0, errors).factor(neurons.outgoing, 0.0)
            spreads = standard_errors(factor) * neurons.sizes
            # A pair of sites to itself would do about this well.
            loose = np.flatnonzero(spreads > _LOOSE * np.median(errors))
            if not len(loose):
                break
            loose = loose[np.argsort(-spreads[loose])[: 1 + len(loose) // 4]]
            points = np.vstack([points, straddling(self, neurons, loose, reach)])
        return points


def _most_informative(rows: Floats, count: int) -> Ints:
    """Greedily, the rows of a regression that those chosen so far predict worst."""
    rows = rows / np.abs(rows).max()
    # The covariance of the coefficients times each row, starting from a weak prior.
    spread = 10 * rows
    chosen: list[int] = []
    for _ in range(count):
        variances = np.sum(spread * rows, axis=1)
        variances[chosen] = -np.inf
        chosen.append(best := int(variances.argmax()))
        spread = spread - np.outer(spread @ rows[best], spread[best]) / (1 + variances[best])
    return np.array(chosen)
