"""One piecewise-linear layer: read a line, then repair from what is left unexplained."""

from collections.abc import Iterator

import numpy as np

from netident.arrays import Bools, Floats
from netident.network import Network
from netident.recovery.jacobians import Jacobians
from netident.recovery.lines import CurvedError, Pieces, find_kinks
from netident.recovery.search import Search, radii
from netident.recovery.shallow.candidate import Candidate
from netident.recovery.shallow.jumps import read_line
from netident.recovery.shallow.pairs import measure_again
from netident.recovery.shallow.neurons import Neurons, worth_measuring_again

_MAX_ROUNDS = 12
_MAX_ROUNDS_IN_BOX = 400
"""A line in a box misses many hyperplanes, and the last ones turn up one at a time."""
_MAX_IDLE_ROUNDS = 3


def kink_candidates(search: Search) -> Iterator[Candidate]:
    """Ever better ReLU networks with a linear skip, until a few rounds change nothing."""
    try:
        yield from _Rounds(search)
    except CurvedError:
        search.reason = "Along a line it does not resolve into straight pieces."


class _Rounds:
    def __init__(self, search: Search) -> None:
        self.search = search
        nothing = np.zeros(0)
        self.neurons = Neurons(
            np.zeros((0, search.n_inputs)), nothing, np.zeros((0, search.n_outputs)), nothing
        )
        (self.at_origin,) = search(np.zeros((1, search.n_inputs)))
        self.anchor: Jacobians | None = None
        self.fresh = np.zeros(0, dtype=bool)
        """Neurons that have not yet been measured alone."""

    def __iter__(self) -> Iterator[Candidate]:
        search, network, idle = self.search, None, 0
        for _ in range(_MAX_ROUNDS if search.box is None else _MAX_ROUNDS_IN_BOX):
            known = len(self.neurons)
            suspects = self._read_new_line(network)
            if known >= 4 and suspects.sum() > 0.6 * known:
                search.reason = "Its kinks do not lie on flat hyperplanes: is it a deeper network?"
                return
            search.best = self._network()
            search.progress(f"Found {len(self.neurons)} neurons")
            self._sharpen(suspects, strict=network is not None and len(self.neurons) == known)
            network = search.best = self._network()
            idle = idle + 1 if len(self.neurons) <= known else 0
            yield Candidate(network, bool((self.neurons.sizes > 10 * self.neurons.errors).all()))
            if idle >= _MAX_IDLE_ROUNDS:
                break
        search.reason = "Its kinks do not add up to one hidden layer: is it a deeper network?"

    def _network(self) -> Network:
        assert self.anchor is not None
        return self.neurons.network(self.anchor, self.at_origin)

    def _offer_anchor(self, offered: Jacobians) -> None:
        """Keep the Jacobian that tells the most about the affine part near the origin."""
        if self.anchor is not None:
            offered = Jacobians(*map(np.concatenate, zip(self.anchor, offered, strict=True)))
        best = np.argmin(offered.errors * np.hypot(1, radii(offered.points)), keepdims=True)
        self.anchor = Jacobians(*(part[best] for part in offered))

    def _read_new_line(self, network: Network | None) -> Bools:
        """Add the neurons of a new line, and return which known ones it contradicts."""
        search = view = self.search
        if network is not None and self.anchor is not None:
            view = search.residual(
                network, np.hypot(self.neurons.total_error, self.anchor.errors[0])
            )
        (pieces,) = find_kinks(view, *_choose_line(search), grid=9 if network is None else 33)
        on_known, suspects = _coincidences(pieces, self.neurons)
        wanted = pieces.single & ~on_known
        if network is None or wanted.any():
            found, jacobians = read_line(view, pieces, wanted)
            if network is None:
                self._offer_anchor(jacobians)
            self.neurons += found
            self.fresh = np.append(self.fresh, np.ones(len(found), dtype=bool))
        return np.append(suspects, np.zeros(len(self.neurons) - len(suspects), dtype=bool))

    def _sharpen(self, suspects: Bools, *, strict: bool) -> None:
        search, neurons = self.search, self.neurons
        errors = np.where(self.fresh | strict, neurons.errors, 0.0)
        chosen = worth_measuring_again(search, errors, 2 * search.n_inputs, strict=strict)
        chosen |= suspects | (self.fresh & (neurons.sizes < 30 * neurons.errors))
        if not chosen.any():
            return
        search.progress(f"Measuring {chosen.sum()} of {len(neurons)} neurons again")
        again, jacobians = measure_again(search, neurons, np.flatnonzero(chosen))
        self._offer_anchor(jacobians)
        before = neurons[chosen]
        replaced = (again.errors < before.errors) | (again.errors < before.sizes / 30) & (
            suspects[chosen] | (np.abs(again.sizes - before.sizes) > before.sizes / 2)
        )
        result = before[~replaced & ~suspects[chosen]] + again[replaced]
        result = result[result.sizes > 4 * result.errors]
        self.neurons = neurons[~chosen] + result
        self.fresh = np.append(self.fresh[~chosen], np.zeros(len(result), dtype=bool))


def _choose_line(search: Search) -> tuple[Floats, Floats, float, float]:
    """A random line, through the last candidate's failure where that helps."""
    origin, direction = search.sample(2)[:, None]
    failure = search.failure
    if search.box is None:
        if failure is not None and 0.3 < radii(failure) < 100:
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
        crossings = -(neurons.normals @ pieces.origin + neurons.offsets)
        crossings /= neurons.normals @ pieces.direction
    blur = pieces.kink_errors[:, None]
    low = np.where(pieces.single, pieces.kinks, pieces.ends[:-1])[:, None] - blur
    high = np.where(pieces.single, pieces.kinks, pieces.starts[1:])[:, None] + blur
    hits = (low <= crossings) & (crossings <= high)
    return hits.any(axis=1), hits.any(axis=0)
