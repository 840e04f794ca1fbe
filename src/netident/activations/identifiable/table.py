"""A piecewise polynomial copy of a costly function, built where it is first needed."""

import threading

import numpy as np
from numpy.polynomial import polynomial

from netident.activations.activation import Elementwise
from netident.arrays import CACHE_ELEMENTS, Bools, Floats, Ints, row_batches

_DEGREE = 5
"""Each degree costs a pass over the points, and a lower one takes more pieces."""
_MAX_PIECES = 1 << 11
"""In a sector. This bounds the table; pieces that still fail call the function itself."""
_OFFSET_BITS = 48
"""What a float has left after its sign, its exponent and four more bits."""
_OFFSET_MASK = (1 << _OFFSET_BITS) - 1
_N_SECTORS = 1 << (64 - _OFFSET_BITS)

# More nodes than coefficients, so that the residual of a fit tests it. Both ends are nodes.
_NODES = (1 - np.cos(np.linspace(0, np.pi, 2 * _DEGREE + 1))) / 2
_POWERS = polynomial.polyvander(_NODES, _DEGREE)
_FIT = np.linalg.pinv(_POWERS)
_PER_OFFSET = 2.0 ** (-_OFFSET_BITS * np.arange(_DEGREE + 1))


class PolynomialTable:
    """Evaluates `function` from polynomials that were checked against it.

    The leading bits of a float (sign, exponent and four more) name its sector, so sectors cover
    the whole line and shrink towards zero. Each is cut into equal pieces, as many as its
    polynomials need. Where no polynomial passes the check, `function` itself is called. The
    value at a point depends neither on the points beside it nor on earlier calls.

    Args:
        tolerance: The largest residual that a piece may have at its nodes.
        max_width: From the function's steepness on a piece, the greatest width at which the
            nodes cannot miss a feature. It is greatest where the function is flat.
    """

    def __init__(self, function: Elementwise, tolerance: float, max_width: Elementwise) -> None:
        self._function = function
        self._tolerance = tolerance
        self._max_width = max_width
        self._lock = threading.Lock()
        # A sector without pieces points at column 0, whose NaN sends its points elsewhere.
        self._columns = np.full((_DEGREE + 1, 1), np.nan)
        self._n_columns = 1
        self._starts = np.zeros(_N_SECTORS, dtype=np.int64)
        self._counts = np.zeros(_N_SECTORS, dtype=np.int64)
        self._built = np.zeros(_N_SECTORS, dtype=bool)

    def __call__(self, x: Floats) -> Floats:
        points = np.asarray(x, dtype=np.float64).ravel()
        with self._lock:
            values = self._look_up(points)
            missing = np.flatnonzero(np.isnan(values))
            if self._build(_sectors(points[missing])):
                values[missing] = self._look_up(points[missing])
                missing = missing[np.isnan(values[missing])]
        if len(missing):
            values[missing] = self._function(points[missing])
        return values.reshape(np.shape(x))[()]

    def _look_up(self, points: Floats) -> Floats:
        values = np.empty_like(points)
        *lower, leading = self._columns
        for batch in row_batches(len(points), 8, CACHE_ELEMENTS):
            sectors = _sectors(points[batch])
            position = points[batch].view(np.int64) & _OFFSET_MASK
            position *= self._counts.take(sectors, mode="wrap")
            pieces = self._starts.take(sectors, mode="wrap")
            pieces += position >> _OFFSET_BITS
            position &= _OFFSET_MASK
            offset = position.astype(np.float64)
            total = leading.take(pieces, mode="wrap", out=values[batch])
            for coefficients in reversed(lower):
                total *= offset
                total += coefficients.take(pieces, mode="wrap")
        return values

    def _build(self, sectors: Ints) -> bool:
        """Fit those of `sectors` that are new, and say whether there were any."""
        sectors = sectors[~self._built[sectors]]
        if not len(sectors):
            return False
        fresh = pending = np.flatnonzero(np.bincount(sectors))
        for count in 1 << np.arange(_MAX_PIECES.bit_length()):
            with np.errstate(all="ignore"):  # The last sectors hold infinity and NaN.
                widths = (_first_float(pending + 1) - _first_float(pending)) / count
            (narrow,) = np.nonzero(np.abs(widths) < self._max_width(np.zeros(1)))
            done = np.zeros(len(pending), dtype=bool)
            for batch in row_batches(len(narrow), count * len(_NODES)):
                chosen = narrow[batch]
                done[chosen] = self._fit(pending[chosen], widths[chosen], count)
            pending = pending[~done]
        self._built[fresh] = True
        return True

    def _fit(self, sectors: Ints, widths: Floats, count: int) -> Bools:
        """Cut each sector into `count` pieces. Keep, and mark, those that need no finer cut."""
        positions = np.arange(count)[:, None] + _NODES
        nodes = _first_float(sectors)[:, None, None] + widths[:, None, None] * positions
        values = self._function(nodes)
        rises = values - values[..., :1]
        # Unlike a BLAS product, einsum gives each piece the same bits in any batch.
        coefficients = np.einsum("spn,cn->spc", rises, _FIT)
        residuals = rises - np.einsum("spc,nc->spn", coefficients, _POWERS)
        lengths = np.abs(widths)[:, None]
        passed = np.abs(residuals).max(axis=2) <= self._tolerance
        with np.errstate(over="ignore"):
            passed &= lengths < self._max_width(np.ptp(values, axis=2) / lengths)
        coefficients[..., 0] += np.where(passed, values[..., 0], np.nan)
        done = passed.all(axis=1) | (count == _MAX_PIECES)
        start = self._append((coefficients[done] * _PER_OFFSET).reshape(-1, _DEGREE + 1).T)
        self._starts[sectors[done]] = start + count * np.arange(done.sum())
        self._counts[sectors[done]] = count
        return done

    def _append(self, columns: Floats) -> int:
        start, stop = self._n_columns, self._n_columns + columns.shape[1]
        if stop > self._columns.shape[1]:
            self._columns = np.pad(self._columns, ((0, 0), (0, stop)))
        self._columns[:, start:stop] = columns
        self._n_columns = stop
        return start


def _sectors(points: Floats) -> Ints:
    return (points.view(np.uint64) >> _OFFSET_BITS).view(np.int64)


def _first_float(sectors: Ints) -> Floats:
    """The float of least magnitude in each sector."""
    return (sectors.astype(np.uint64) << _OFFSET_BITS).view(np.float64)
