"""The gates that switch along half a great circle far from the origin.

Between two switches the outputs are `a + b cos 2t + c sin 2t`. Across the switch of a neuron at
the angle `s` they gain its outgoing weights times `sin(t - s)` times its up value.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.recovery.lines import MAX_SAMPLES, CurvedError
from netident.recovery.search import radii

_GRID, _SKETCH_SIZE, _MAX_ROUNDS = 33, 8, 100
"""First samples; outputs kept, which is enough to tell gates apart; and rounds of halving."""
_SIGMAS = 10.0
"""Wide, since the noise is only a rough estimate and a true switch is far larger."""
_CLOSE_LOOK = 2e-8
"""How far either side of a switch to ask: far above the noise, and below any likely gap."""
_TELLING_OUTPUTS = 4
"""From here on, two neurons in one gap show by their different outgoing weights."""
_NEARLY_LONGEST = 0.7
"""Of its neighbours. Between a half and one, so that equal gaps are halved together."""
_LEAST_GAP = 1e-11
"""Radians. Across a shorter gap, a switch is lost in the rounding."""


class Switches(NamedTuple):
    """The m switches of a circle, and the m + 1 arcs between them.

    Attributes:
        slopes: (m, n_outputs): the jump of the derivative by the angle.
        slope_errors: Their standard deviations.
        levels, level_errors: Each arc's coefficient `a`, and its standard deviation.
    """

    angles: Floats
    slopes: Floats
    slope_errors: Floats
    levels: Floats
    level_errors: Floats


def _weights(nodes: Floats) -> Floats:
    """For each row of angles, `1 / prod(sin(t_i - t_j))` over the other angles of the row."""
    sines = np.sin(nodes[:, :, None] - nodes[:, None]) + np.eye(nodes.shape[1])
    return 1 / sines.prod(axis=2)


def _expansion(nodes: Floats, at: Floats) -> Floats:
    """Shares (3, n, 3) of the values at three nodes in an arc's value, slope and level at `at`."""
    first, second = (at[:, None] - np.roll(nodes, shift, axis=1) for shift in (1, 2))
    terms = np.sin(first) * np.sin(second), np.sin(first + second), np.cos(first - second) / 2
    return np.array(terms) * _weights(nodes)


class _Arcs:
    """The runs of samples that one quadratic explains."""

    def __init__(self, t: Floats, y: Floats, noise: float) -> None:
        self.t, self.y, self.noise = t, y, noise
        windows = np.arange(len(t) - 3)[:, None] + np.arange(4)
        weights = _weights(t[windows])
        weights /= np.linalg.norm(weights, axis=1, keepdims=True)
        clean = radii(np.einsum("nk,nkp->np", weights, y[windows])) <= _SIGMAS * noise
        edges = np.flatnonzero(np.diff(clean, prepend=False, append=False))
        self.first, self.last = edges[::2], edges[1::2] + 2
        # The sample nearest to the middle of each arc.
        middle = np.searchsorted(t, (t[self.first] + t[self.last]) / 2)
        middle -= t[middle] + t[middle - 1] > t[self.first] + t[self.last]
        self.nodes: Ints = np.c_[self.first, middle.clip(self.first + 1, self.last - 1), self.last]

    def jumps(self, at: Floats, y: Floats) -> tuple[Floats, Floats]:
        """The change of value, slope and level between neighbouring arcs, and the noise of each."""
        before, after = (_expansion(self.t[x], at) for x in (self.nodes[:-1], self.nodes[1:]))
        change = np.einsum("dnk,nkp->dnp", after, y[self.nodes[1:]])
        change -= np.einsum("dnk,nkp->dnp", before, y[self.nodes[:-1]])
        return change, self.noise * np.linalg.norm(np.c_[before, after], axis=2)

    def meetings(self) -> tuple[Floats, Bools, Bools]:
        """Where neighbouring arcs meet, whether they do, and whether they do only there."""
        low, high = np.sort([self.t[self.last[:-1]], self.t[self.first[1:]]], axis=0)
        at = (low + high) / 2
        for _ in range(8):
            (value, slope, _), _ = self.jumps(at, self.y)
            step = np.sum(value * slope, axis=1) / np.maximum(np.sum(slope**2, axis=1), 1e-300)
            at = np.clip(at - step, low - _CLOSE_LOOK, high + _CLOSE_LOOK)
        (value, slope, level), noise = self.jumps(at, self.y)
        meet = radii(value) <= 2 * _SIGMAS * noise[0]
        # The difference of two arcs is zero also where the neuron's up value is.
        return at, meet, radii(slope) > 4 * radii(level) * (high - low)

    def next_samples(self) -> Floats:
        t, gaps = self.t, np.diff(self.t)
        starts = np.zeros(len(t) + 1, dtype=np.intp)
        np.add.at(starts, self.first, 1)
        np.add.at(starts, self.last, -1)
        open_gaps, close_looks = np.cumsum(starts)[: len(gaps)] == 0, np.zeros(0)
        if len(self.first) > 1:
            at, meet, only = self.meetings()
            lone = meet & only & (self.first[1:] == self.last[:-1] + 1)
            gap, at = self.last[:-1][lone], at[lone]
            open_gaps[gap] = False
            if self.y.shape[1] < _TELLING_OUTPUTS:
                below, above = at - t[gap] > 2 * _CLOSE_LOOK, t[gap + 1] - at > 2 * _CLOSE_LOOK
                close_looks = np.r_[at[below] - _CLOSE_LOOK, at[above] + _CLOSE_LOOK]
        # Halving the longest gaps first keeps the samples of a narrow arc evenly spread.
        beside = np.r_[0, gaps * open_gaps, 0]
        split = (
            open_gaps
            & (gaps > _NEARLY_LONGEST * np.maximum(beside[:-2], beside[2:]))
            & (gaps > _LEAST_GAP)
        )
        return np.r_[t[:-1][split] + gaps[split] / 2, close_looks]


def scan_circle(
    function: Callable[[Floats], Floats], noise: float, rng: np.random.Generator
) -> Switches:
    """The switches of a `function` of the angle, between 0 and pi.

    Raises:
        CurvedError: If it does not resolve into quadratic arcs that meet.
    """
    t = np.linspace(0, np.pi, _GRID)
    t[1:-1] += rng.uniform(-0.3, 0.3, _GRID - 2) * np.pi / _GRID
    answers = [function(t)]
    size = answers[0].shape[1]
    sketch = np.linalg.qr(rng.standard_normal((size, min(size, _SKETCH_SIZE))))[0]
    y = answers[0] @ sketch
    for _ in range(_MAX_ROUNDS):
        order = np.argsort(t)
        arcs = _Arcs(t[order], y[order], noise)
        if not len(new := arcs.next_samples()):
            break
        # Even 20,000 neurons leave some arcs whole long before this.
        if len(t) + len(new) > (MAX_SAMPLES if len(arcs.first) else MAX_SAMPLES // 8):
            raise CurvedError
        answers.append(function(new))
        t, y = np.r_[t, new], np.r_[y, answers[-1] @ sketch]
    if not len(arcs.first) or len(new):
        raise CurvedError
    values = np.concatenate(answers)[order]
    angles = arcs.meetings()[0]
    shares = _expansion(arcs.t[arcs.nodes], arcs.t[arcs.first])[2]
    levels = np.einsum("nk,nkp->np", shares, values[arcs.nodes])
    jumps, errors = arcs.jumps(angles, values)
    return Switches(angles, jumps[1], errors[1], levels, noise * np.linalg.norm(shares, axis=1))
