"""One piecewise-linear layer: read a line, then repair from what is left unexplained."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from netident.arrays import Bools, Floats
from netident.network import Network
from netident.network.outcome import QueriedLine
from netident.recovery.candidate import Candidate
from netident.recovery.heads import PLAIN
from netident.recovery.jacobians import Jacobians
from netident.recovery.lines import CurvedError, Pieces, find_kinks
from netident.recovery.search import Search, radii
from netident.recovery.shallow.audit import SIGMAS, audit
from netident.recovery.shallow.jumps import read_line
from netident.recovery.shallow.neurons import Neurons, worth_measuring_again
from netident.recovery.shallow.pairs import measure_again

NOT_STRAIGHT = "Along a line it does not resolve into straight pieces."
DEEPER = "Its kinks do not add up to one hidden layer: is it a deeper network?"
_UNSETTLED = "Some of its kinks could not be measured: are they very close, or is it deeper?"

_MAX_ROUNDS = 12
"""Each round leaves a small share of the neurons that the one before left."""
_MAX_ROUNDS_IN_BOX = 400
"""A line in a box misses many hyperplanes, and the last ones turn up one at a time."""
_MAX_IDLE_ROUNDS = 3
"""Lines without a new neuron. One or two can be bad luck."""
_MOST_PER_KINK = 6
"""A line in a box crosses about half of one layer. Far more neurons are pieces of deeper ones."""
_MAX_CLEAR_LINES = 8
"""Each is short, so one may miss a faint neuron."""
_MOST_CONTRADICTED = 0.6
"""A line that contradicts more of the known neurons than this points to a deeper network."""
_FEW_KINKS, _SAMPLES_PER_KINK = 40, 15
"""With more kinks, float32 leaves some piece too narrow to read. A clean kink takes 7 samples."""
_MOST_GRID = 4096
"""A given width saves rounds of halving, and a wrong one must not cost more than this."""
_ROUGH = 0.1
"""A neuron whose error is this share of its size cannot be steered around."""
_ROOM_FOR_LINES = 0.8
"""Neurons for each input. With more, few directions run parallel to them all."""
_CONVINCING = 30
"""A second reading that is right to one part in this many overrules the first."""
_REAL = 0.25
"""A neuron that is no larger than four times its error, measured alone, is not there."""
_NEAREST, _FURTHEST = 0.3, 100
"""Radii of a failure that a line is laid through. Others show on any line, with more digits."""


def kink_candidates(search: Search) -> Iterator[Candidate]:
    """Ever better ReLU networks with a linear skip, until a few rounds change nothing."""
    try:
        grid = max(9, min(search.width or 0, _MOST_GRID))
        yield from _Rounds(search, *find_kinks(search, *choose_line(search, None), grid=grid))
    except CurvedError:
        search.reason = NOT_STRAIGHT


def one_line_candidate(search: Search) -> Iterator[Candidate]:
    """In float32, a line with few kinks is often enough, at half the queries of a fit."""
    with suppress(CurvedError):
        line = choose_line(search, None)
        (pieces,) = find_kinks(search, *line, max_samples=_SAMPLES_PER_KINK * _FEW_KINKS)
        if len(pieces.kinks) <= _FEW_KINKS and pieces.single.all():
            rounds = _Rounds(search, pieces)
            rounds.read_clear_lines()
            yield from rounds.candidate(first=True, strict=False)


class _Rounds:
    anchor: Jacobians
    """The Jacobian that tells the most about the affine part near the origin."""

    def __init__(self, search: Search, pieces: Pieces) -> None:
        self.search = search
        (self.at_origin,) = search(np.zeros((1, search.n_inputs)))
        record_line(search, pieces)
        self.most = _MOST_PER_KINK * (len(pieces.kinks) + 10)
        search.progress(f"Measuring the {len(pieces.kinks)} kinks of a line")
        self._keep(*read_line(search, pieces, pieces.single, self._keep))

    def _keep(self, neurons: Neurons, jacobians: Jacobians) -> None:
        self.neurons, self.anchor = neurons, _most_telling(jacobians)
        self.search.best = self._network()

    def __iter__(self) -> Iterator[Candidate]:
        search, known, idle = self.search, -1, 0
        peak = since_peak = suspected = 0
        suspects = np.zeros(len(self.neurons), dtype=bool)
        for _ in range(_MAX_ROUNDS if search.box is None else _MAX_ROUNDS_IN_BOX):
            if suspects.any():
                self._measure_alone(suspects, suspected=True)
            yield from self.candidate(first=known < 0, strict=len(self.neurons) == known)
            idle = idle + 1 if len(self.neurons) <= known else 0
            known = len(self.neurons)
            # In a deeper network neurons come and go, without ever adding up to more.
            peak, since_peak = max(peak, known), 0 if known > peak else since_peak + 1
            if idle >= _MAX_IDLE_ROUNDS or since_peak >= 2 * _MAX_IDLE_ROUNDS:
                break
            suspects = self._read_residual(self._network())
            contradicted = known >= 4 and suspects.sum() > _MOST_CONTRADICTED * known
            # A line in a box crosses only some hyperplanes, so there the contradictions add up.
            suspected += int(suspects.sum())
            if contradicted or (
                search.box is not None and (known > self.most or suspected > peak + 4)
            ):
                search.reason = DEEPER
                return
        search.reason = _UNSETTLED

    def candidate(self, *, first: bool, strict: bool) -> Iterator[Candidate]:
        """The neurons so far, with the worst measured again, unless they fail the audit."""
        search = self.search
        self._sharpen(strict=strict)
        search.best = self._network()
        # One whole line in float64 shows every neuron apart. Other readings may take two for one.
        whole_line = first and search.exact
        distinct = whole_line or self.neurons.are_distinct()
        separate = distinct and bool((self.neurons.relative_errors < _ROUGH).all())
        bounds, failures = SIGMAS * self.neurons.relative_errors, np.zeros(0)
        if not whole_line or search.box is not None:
            bounds, failures, *_ = audit(search, self.neurons, search.best)
        if len(failures):
            search.failure = failures[0]
        else:
            yield Candidate(search.best, separate, (bounds,) * distinct, audited=True)

    def _network(self) -> Network:
        return self.neurons.network(self.anchor, self.at_origin)

    def _read_residual(self, network: Network) -> Bools:
        """Add the neurons that a new line shows, and return which ones it contradicts."""
        imprecision = float(np.hypot(self.neurons.total_error, self.anchor.errors[0]))
        view = self.search.residual(network, imprecision)
        (pieces,) = find_kinks(view, *choose_line(self.search, self.search.failure), grid=33)
        on_known, suspects = _coincidences(pieces, self.neurons)
        wanted = pieces.single & ~on_known
        if wanted.any() and suspects.sum() <= _MOST_CONTRADICTED * len(suspects):
            self.neurons = self.neurons.joined(read_line(view, pieces, wanted)[0])
            self.search.best = self._network()
            self.search.progress(f"Found {len(self.neurons)} neurons")
        return np.append(suspects, np.zeros(len(self.neurons) - len(suspects), dtype=bool))

    def read_clear_lines(self) -> None:
        """Read lines that run parallel to every well-known hyperplane.

        Only the faint, rough and missing neurons switch there, so their pieces are wide, and the
        errors of the known neurons do not show as they would in a residual.
        """
        search, idle = self.search, 0
        for _ in range(
            _MAX_CLEAR_LINES if len(self.neurons) < _ROOM_FOR_LINES * search.n_inputs else 0
        ):
            good = self.neurons[self.neurons.relative_errors < _ROUGH]
            origin, direction = search.sample(2)
            heights = good.heights(origin)
            moves = np.column_stack(
                [np.sign(heights) * np.maximum(2 - np.abs(heights), 0), -good.normals @ direction]
            )
            to_origin, to_direction = np.linalg.lstsq(good.normals, moves, rcond=1e-3)[0].T
            length = 1 / max(2 * good.relative_errors.max(initial=0), 1e-3)
            line = (origin + to_origin)[None], (direction + to_direction)[None], -length, length
            (pieces,) = find_kinks(search, *line, grid=17)
            self.neurons = good
            if len(pieces.kinks):
                self.neurons = good.joined(read_line(search, pieces, pieces.single)[0])
            # The line is short, so one that adds nothing may just have missed.
            idle += np.sum(self.neurons.relative_errors < _ROUGH) == len(good)
            if idle == 3:
                return

    def _sharpen(self, *, strict: bool) -> None:
        # The rough ones go first, since they get in the way of the others.
        for _ in range(3):
            if (rough := self.neurons.relative_errors > _ROUGH / 3).any():
                self._measure_alone(rough)
        neurons = self.neurons
        errors = np.where(neurons.measured_alone, 0.0, neurons.errors)
        if strict and neurons.measured_alone.any():
            usual = np.median(neurons.errors[neurons.measured_alone])
            errors = np.where(neurons.errors > 3 * usual, neurons.errors, errors)
        cost = 2 * self.search.n_inputs
        if (chosen := worth_measuring_again(self.search, errors, cost, strict=strict)).any():
            self._measure_alone(chosen)

    def _measure_alone(self, chosen: Bools, *, suspected: bool = False) -> None:
        search, before = self.search, self.neurons[chosen]
        search.progress(f"Measuring {len(before)} of {len(self.neurons)} neurons again")
        again, jacobians = measure_again(search, self.neurons, np.flatnonzero(chosen))
        self.anchor = _most_telling(self.anchor, jacobians)
        disagrees = suspected | (np.abs(again.sizes - before.sizes) > before.sizes / 2)
        replaced = (again.errors < before.errors) | disagrees & (
            again.errors < before.sizes / _CONVINCING
        )
        result = before[~replaced & (not suspected)] + again[replaced]
        result = replace(result, measured_alone=np.ones(len(result), dtype=bool))
        self.neurons = self.neurons[~chosen].joined(result[result.relative_errors < _REAL])


def _most_telling(*offered: Jacobians) -> Jacobians:
    joined = Jacobians(*map(np.concatenate, zip(*offered, strict=True)))
    best = np.argmin(joined.errors * np.hypot(1, radii(joined.points)), keepdims=True)
    return Jacobians(*(part[best] for part in joined))


def record_line(search: Search, pieces: Pieces) -> None:
    if search.head is PLAIN and search.minus is None:
        ends = search.to_inputs(pieces.origin), pieces.direction * search.input_scale
        search.line = QueriedLine(*ends, pieces.samples, pieces.values * search.output_scale[0])


def choose_line(search: Search, failure: Floats | None) -> tuple[Floats, Floats, float, float]:
    """A random line, through the last candidate's failure where that helps."""
    origin, direction = search.sample(2)[:, None]
    if search.box is None:
        if failure is not None and _NEAREST < radii(failure) < _FURTHEST:
            origin, direction = failure[None], direction * radii(failure)
        length = min(1e12, 1 / search.noise)
        return origin, direction, -length, length
    start = np.sign(origin) if failure is None else search.box.clip(failure[None])
    # Nearly opposite, to cross most hyperplanes, but not through the centre, where many meet.
    end = search.box.clip(direction - 0.8 * np.sign(start))
    return (start + end) / 2, (end - start) / 2, -1.0, 1.0


def _coincidences(pieces: Pieces, neurons: Neurons) -> tuple[Bools, Bools]:
    """Which kinks of the residual lie on a known hyperplane, and which hyperplanes those are."""
    with np.errstate(divide="ignore", invalid="ignore"):
        crossings = -neurons.heights(pieces.origin) / (neurons.normals @ pieces.direction)
    blur = pieces.kink_errors[:, None]
    low = np.where(pieces.single, pieces.kinks, pieces.ends[:-1])[:, None] - blur
    high = np.where(pieces.single, pieces.kinks, pieces.starts[1:])[:, None] + blur
    hits = (low <= crossings) & (crossings <= high)
    # A kink so blurred that it covers many hyperplanes accuses none of them.
    hits &= hits.sum(axis=1, keepdims=True) <= 2
    return hits.sum(axis=1) > 0, hits.sum(axis=0) > 0
