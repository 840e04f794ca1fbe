"""Read rough neurons from lines, fit them all at once, and look again where the fit is worst."""

from collections.abc import Generator, Iterator
from dataclasses import replace

import numpy as np

from netident.arrays import Floats
from netident.recovery.candidate import Candidate
from netident.recovery.lines import CurvedError, Pieces
from netident.recovery.noisy.offsets import settle_offsets
from netident.recovery.noisy.point_fit import MOST_WEIGHTS, MOST_WORST, PointFit
from netident.recovery.noisy.reading import explained, merged, read_kinks
from netident.recovery.noisy.scanning import ScanLine, scan
from netident.recovery.noisy.site_fit import AT_NOISE, SiteFit
from netident.recovery.noisy.subspace import Subspace
from netident.recovery.noisy.value_fit import ValueFit
from netident.recovery.noisy.wedges import resolve_wedges
from netident.recovery.search import Search
from netident.recovery.shallow.audit import Audit, audit
from netident.recovery.shallow.kinks import DEEPER, NOT_STRAIGHT, choose_line, record_line
from netident.recovery.shallow.neurons import Neurons

_FURTHEST = 1e3
"""Rounding to four decimals is then as fine as float32, and the biases still show."""
_FEW_INPUTS = 12
"""Up to here no cell is wide, so points serve better than Jacobians."""
_MOST_LINES, _FEW_KINKS = 8, 40
"""Lines before the first fit, and kinks up to which one line will do."""
_ROUNDS, _ROUNDS_IN_BOX, _IDLE_ROUNDS = 20, 60, 4
"""Limits on the fits. In a box, neurons turn up a few at a time."""
_USABLE = 0.3
"""The relative error up to which a reading is worth a place in the fit."""
_GOOD = 0.02
"""And below which it is not read again."""
_FAR_OFF = 100.0
"""A misfit of this many times the noise comes from a neuron that a plain line can show."""
_REPAIRS = 2
"""Of wedges, between two fits. The first may resolve only two neurons of three."""
_MOST_CULPRITS = 32
"""Gaps on more hyperplanes than this come from a poor fit, and not from wedges."""
_SETBACK = 10.0
"""A mended layer has not been fitted yet, so its gaps may be this much larger than before."""
_SPOT_CHECKS = 100
"""They cost little beside the Jacobians on all inputs, which a wrong neuron would waste."""
_SEEN_ALONE = 0.1
"""A neuron with a smaller bound on its relative error is certainly there."""
_MANY_OUTPUTS = 64
"""From here on, the fit finds a missing neuron more cheaply than a line does."""
_LEAST_GAIN = 1.3
"""Off the best misfit, for a round to count. Fresh sites alone move it by less."""
_DEEPER_SHARE, _LEAST_CROSSED = 0.25, 4
"""One layer shows most known neurons again on a new line. A deeper network shows few."""
_FIXED_NOISE = 8.0
"""Noise that is this many times its growth comes from rounding to decimals."""
_LEFT_TO_FIT, _LEFT_TO_LINES = 0.1, 0.01
"""A line that adds less than this share of neurons is the last: with many outputs, and with few."""
_LOCAL_MISFIT = 30
"""A fit's errors are nearly straight along a line, so one part in this many counts as noise
there."""
_VALUE_GOALS = 1 / 30, 1 / 200
"""Misfits over the tolerance. The worst gap that the audit sees is about ten times the misfit."""
_DISTANT = 30.0
"""In random layers, failures set in where hyperplanes lie this far from the origin."""


class _DeeperError(Exception):
    """Later lines contradict the first ones."""


def noisy_candidates(search: Search) -> Iterator[Candidate]:
    """Ever better ReLU networks with a linear skip, until a few rounds change nothing."""
    try:
        furthest = yield from _candidates(search)
    except CurvedError:
        search.reason = NOT_STRAIGHT
    except _DeeperError:
        search.reason = DEEPER
    else:
        cause = "Some of its neurons are too faint or too crowded"
        if furthest > _DISTANT:
            cause = (
                f"Kinks were read {furthest:,.0f} times as far out as ordinary inputs. Neurons "
                "with far-off biases, or parallel ones that nearly cancel, leave too few digits"
            )
        search.reason = f"{cause} for noise of {search.noise:.0e}."


def _candidates(search: Search) -> Generator[Candidate, None, float]:
    """Returns the distance of the furthest hyperplane that was read."""
    # Noise that does not grow with the inputs, as from printing, is left behind by going far.
    reach = np.clip(search.noise / max(search.noise_growth, 1e-300), 1, _FURTHEST)
    layer = _NoisyLayer(
        search, float(reach) if search.box is None and reach > _FIXED_NOISE else 1.0
    )
    line = layer.line(None)
    pieces = scan(search, line)
    # Most kinks lie within a few units of the origin, unless the biases call for a wider view.
    if search.box is None and (typical := np.median([*np.abs(pieces.kinks), 0])) > 4:
        layer = _NoisyLayer(search, layer.reach * min(float(typical), _FURTHEST))
        pieces = scan(search, line := layer.line(None))
    record_line(search, pieces)
    # A dimension for each neuron leaves wide cells, and a few to spare are for those still unseen.
    size = 4 + len(pieces.kinks)
    if search.box is None and search.minus is None and 3 * size < search.n_inputs:
        inside = Subspace.around(search, line, size)
        origin, direction = inside.contract(np.array(line[:2]))
        narrow = _NoisyLayer(inside, layer.reach)
        narrow.gather(replace(pieces, origin=origin, direction=direction))
        for _ in narrow.rounds():
            if narrow.fit.misfit < AT_NOISE and narrow.is_roughly_right():
                break
        layer.furthest = narrow.furthest
        if len(narrow.neurons):
            layer.neurons, layer.rest = inside.lift(narrow.neurons, layer.reach)
            yield from layer.candidate()
    else:
        layer.gather(pieces)
        yield from layer.candidates_from_values()
    for _ in layer.rounds():
        yield from layer.candidate()
    return layer.furthest


class _NoisyLayer:
    """Attributes:
    reach: The radius at which lines and sites are placed.
    rest: The affine part, (n_outputs, n_inputs + 1).
    furthest: The greatest offset of a clear reading, whether or not the fit has kept it.
    """

    def __init__(self, search: Search, reach: float) -> None:
        self.search, self.reach = search, reach
        self.neurons = Neurons.none(search.n_inputs, search.n_outputs)
        self.rest = np.zeros((search.n_outputs, search.n_inputs + 1))
        self.fit: PointFit | SiteFit = SiteFit(search, reach)
        self.failures, self.furthest = np.zeros((0, search.n_inputs)), 0.0
        self._seen_again: list[bool] = []

    def line(self, through: Floats | None) -> ScanLine:
        origin, direction, _, length = choose_line(self.search, through)
        reach = self.reach if through is None else 1.0
        return ScanLine(reach * origin[0], reach * direction[0], length)

    def gather(self, pieces: Pieces) -> None:
        """Read lines until they add little. Each hides some kinks, but not the same ones."""
        search = self.search
        # A line in a box misses many hyperplanes altogether.
        most, patience = (_MOST_LINES, 1) if search.box is None else (4 * _MOST_LINES, 4)
        little = _LEFT_TO_FIT if search.n_outputs >= _MANY_OUTPUTS else _LEFT_TO_LINES
        self._read(search, pieces)
        # On a line with few kinks, all clearly seen, two have hardly coincided.
        clear = np.sum(self.neurons.relative_errors < _GOOD) == len(pieces.kinks) <= _FEW_KINKS
        for _ in range(1, 0 if clear and search.box is None else most):
            known = len(self.neurons)
            self._read(search, scan(search, self.line(None)), test=True)
            patience -= len(self.neurons) - known <= little * known
            if not patience:
                break
        limit = MOST_WEIGHTS if search.n_inputs <= _FEW_INPUTS else MOST_WEIGHTS // 8
        if len(self.neurons) * (search.n_inputs + 1) <= limit:
            self.fit = PointFit(search, self.reach)

    def _read(self, view: Search, pieces: Pieces, *, test: bool = False) -> None:
        good = self.neurons[self.neurons.relative_errors < _GOOD]
        known, confirmed = explained(pieces, good)
        if test:
            ends = good.heights(pieces.at(pieces.samples[[0, -1]]))
            crossed = ends[0] * ends[1] < 0
            # In a deeper network the size of a neuron's kink changes from place to place.
            self._seen_again += confirmed[crossed].tolist()
            seen = self._seen_again
            if len(seen) >= _LEAST_CROSSED and np.mean(seen) < _DEEPER_SHARE:
                raise _DeeperError
        if (wanted := pieces.single & ~known).any():
            found = read_kinks(view, pieces, wanted)
            self.neurons = merged(self.neurons, found[found.relative_errors < _USABLE])
            clear = found[found.relative_errors < _USABLE / 2]
            self.furthest = np.abs(clear.offsets).max(initial=self.furthest)
        self.search.best = self.neurons.with_rest(self.rest)
        self.search.progress(f"Found {len(self.neurons)} neurons")

    def candidates_from_values(self) -> Iterator[Candidate]:
        """Where outputs are many. If it fails, the rounds go on from the best that it found."""
        search = self.search
        if not isinstance(self.fit, SiteFit) or not ValueFit.suits(search, self.neurons):
            return
        fit = ValueFit(search, self.neurons)
        for goal in search.tolerance * np.array(_VALUE_GOALS):
            self.neurons, self.rest = fit.refine(goal)
            search.best = self.neurons.with_rest(self.rest)
            if fit.misfit < search.tolerance:
                yield from self._audited()
            if fit.misfit > goal:
                return

    def rounds(self) -> Iterator[None]:
        """Pauses after each fit that is close."""
        search, best, most, idle = self.search, np.inf, 0, 0
        for _ in range(_ROUNDS if search.box is None else _ROUNDS_IN_BOX):
            read = self.neurons
            self.neurons, self.rest = self.fit.refine(read)
            search.best = self.neurons.with_rest(self.rest)
            misfit = self.fit.misfit
            search.progress(f"Fitted {len(self.neurons)} neurons to {misfit:.1f} times the noise")
            idle = 0 if misfit < best / _LEAST_GAIN or len(self.neurons) > most else idle + 1
            best, most = min(best, misfit), max(most, len(self.neurons))
            self.failures = self.failures[:0]
            if misfit * search.noise < search.tolerance:
                yield
            if idle >= _IDLE_ROUNDS:
                return
            # Where a strong neuron is missing, a fit to points bends the others towards it.
            raw = misfit > _FAR_OFF and idle % 2 == 0
            if raw and isinstance(self.fit, PointFit):
                self.neurons = read
            self._look_again(raw=raw, stalled=idle > 0)

    def _look_again(self, *, raw: bool, stalled: bool) -> None:
        search, fitted, misfit = self.search, self.neurons, self.fit.misfit
        if isinstance(self.fit, PointFit):
            self.fit.add(self.failures[:MOST_WORST])
        # More sites are the cheaper cure for a slight excess, and with many outputs for any.
        sites_suffice = misfit < AT_NOISE or search.n_outputs >= _MANY_OUTPUTS
        if isinstance(self.fit, SiteFit) and search.box is None and sites_suffice and not stalled:
            return
        others = search.rng.permutation(self.fit.worst[1:])
        suspects = np.vstack([self.failures[:2], self.fit.worst[:1], others])[
            : 3 if search.box is None else 6
        ]
        # What the fit leaves has far fewer kinks than the function, so faint ones stand clear.
        view = search.residual(fitted.with_rest(self.rest), search.noise * misfit / _LOCAL_MISFIT)
        for line in [self.line(point) for point in suspects] or [self.line(None)]:
            if raw:
                self._read(search, scan(search, line))
                continue
            pieces = scan(view, line)
            heights = np.abs(fitted.heights(pieces.at(pieces.kinks)))
            rates = np.abs(fitted.normals @ line.direction)
            elsewhere = (heights > np.outer(pieces.kink_errors, rates) / 4).all(axis=1)
            self._read(view, replace(pieces, single=pieces.single & elsewhere))

    def is_roughly_right(self) -> bool:
        """A fit to sites can pass over the few that show a wrong neuron. Fresh points do not."""
        search = self.search
        neurons, rest = settle_offsets(search, self.neurons, self.rest, self.reach)
        points = search.sample(_SPOT_CHECKS)
        gaps = neurons.with_rest(rest)(points) - search(points)
        return bool(np.abs(gaps).max() < search.tolerance)

    def candidate(self) -> Iterator[Candidate]:
        if isinstance(self.fit, SiteFit):
            self.neurons, self.rest = settle_offsets(
                self.search, self.neurons, self.rest, self.reach
            )
        yield from self._audited()

    def _audited(self) -> Iterator[Candidate]:
        """The present network, unless it is off on its own hyperplanes and that is not mended."""
        search = self.search
        found = audit(search, self.neurons, self.neurons.with_rest(self.rest))
        for _ in range(_REPAIRS):
            if not 0 < len(found.culprits) <= _MOST_CULPRITS or not (mended := self._mend(found)):
                break
            found = mended
        search.best, self.failures = self.neurons.with_rest(self.rest), found.failures
        if not len(self.failures):
            separate = self.neurons.are_distinct() and bool((found.bounds < _SEEN_ALONE).all())
            yield Candidate(search.best, separate, (found.bounds,), audited=True)
            self.failures = search.failures if search.failures is not None else self.failures

    def _mend(self, before: Audit) -> Audit | None:
        """Resolve the wedges that an audit points to, and keep the result unless it is worse."""
        search = self.search
        search.progress("Measuring nearly parallel neurons apart")
        if not (resolved := resolve_wedges(search, self.neurons, self.rest, before.culprits)):
            return None
        neurons, rest, inside = resolved
        after = audit(search, neurons, neurons.with_rest(rest))
        if after.excess > _SETBACK * max(before.excess, 1.0):
            return None
        self.neurons, self.rest = neurons, rest
        if isinstance(self.fit, PointFit):
            self.fit.add(inside)
        return after
