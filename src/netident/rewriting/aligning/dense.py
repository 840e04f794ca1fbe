"""Aligning two dense networks, and carrying the result over to B's own tensors.

A `Network` has its BatchNorms folded away, so its order and scales are applied to B's coupled
axes instead. Whatever comes of that is read back, and must be the aligned network.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from netident import comparison
from netident.alignment import dense
from netident.alignment.arrangement import Arrangement, relative_distance
from netident.alignment.dense import Alignment
from netident.arrays import BATCH_ELEMENTS, Floats
from netident.comparison import Comparison, Verdict
from netident.comparison.data.running import Runner
from netident.lineage import Lineage
from netident.model import Weight
from netident.model.coupling import Coupling, Group, Scaling
from netident.model.dense import DenseModel
from netident.network import Network
from netident.network.arithmetic import is_coarse
from netident.network.moves import PADDING, tensors_of
from netident.rewriting.aligning.options import AlignOptions
from netident.rewriting.aligning.result import DenseAlignment, unproved
from netident.rewriting.editable import Editable, Edits, Rewritten

_ROUNDINGS = 64
"""How far, in units of its rounding, what is read back may lie from the aligned network. Folding
a BatchNorm rounds a few times, and a neuron in the wrong place is off by far more."""


class DenseAligner:
    def __init__(
        self, a: Network, b: Network, trace: Callable[[], Lineage], options: AlignOptions
    ) -> None:
        self._a, self._b, self._trace, self._options = a, b, trace, options
        self._correlations = None
        if options.data is not None:
            runner = Runner(DenseModel(b, "B"), options.data)
            batches = options.batches(max(1, BATCH_ELEMENTS // (b.n_inputs + sum(b.widths))))
            rows = (runner.inputs(x)["input"] for x in batches)
            self._correlations = dense.correlate_neurons(a, b, rows)
        self._found: dict[tuple[bool, bool], Alignment] = {}
        self._notes: tuple[str, ...] = ()

    def _alignments(self, *, rescale: bool = True) -> Iterator[Alignment]:
        """With all the moves that are allowed, and then with fewer and fewer."""
        options = self._options
        flip, rescale = options.moves.flip, options.moves.rescale and rescale
        for moves in dict.fromkeys([(flip, rescale), (False, rescale), (False, False)]):
            if moves not in self._found:
                options.progress("Matching the neurons")
                self._found[moves] = dense.align(
                    self._a,
                    self._b,
                    flip=moves[0],
                    rescale=moves[1],
                    pad=options.pad,
                    correlations=self._correlations,
                    deadline=options.deadline,
                )
                self._notes = options.notes_on_time()
            yield self._found[moves]

    def _checked(self, network: Network) -> Comparison:
        self._options.progress("Checking the result against B")
        return comparison.compare(self._b, network)

    def as_network(self, *notes: str, obstacle: str | None = None) -> DenseAlignment:
        for found in self._alignments():
            if (check := self._checked(found.network)).verdict is Verdict.EQUIVALENT:
                break
        else:
            obstacle = unproved(check)
        notes = *self._notes, *notes
        return DenseAlignment.of(
            found, _trace=self._trace, check=check, notes=notes, obstacle=obstacle
        )

    def in_own_format(
        self, editable: Editable, groups: Sequence[Group], read_back: Callable[[Rewritten], Network]
    ) -> DenseAlignment | None:
        """None if B's tensors cannot hold any of the arrangements."""
        precision = self._b.precision
        # Rescaling in 16 bits would round every weight again.
        is_fine = not any(
            is_coarse(x.precision) for x in editable.coupling.blocks if len(x.shape) > 1
        )
        for alignment in self._alignments(rescale=is_fine):
            for found, edits in _candidates(alignment, editable.coupling, groups):
                network = read_back(rewritten := editable.rewritten(edits))
                if _distance(network, found.network) > _ROUNDINGS * precision.relative:
                    continue
                check = self._checked(network)
                if check.verdict is Verdict.EQUIVALENT and rewritten.failure_in_training() is None:
                    return DenseAlignment.of(
                        found,
                        _trace=self._trace,
                        _rewritten=rewritten,
                        check=check,
                        notes=(*self._notes, *editable.training.notes),
                    )
        return None


def hidden_groups(coupling: Coupling, network: Network) -> list[Group] | None:
    """The group of each hidden layer, if each has one to itself."""
    groups = sorted((x for x in coupling.groups if x.units), key=lambda x: x.units[0])
    fits = [x.shape for x in groups if x.pinned is None] == [(n,) for n in network.widths]
    return groups if fits and len(groups) == len(network.widths) else None


def _distance(first: Network, second: Network) -> float:
    if first.widths != second.widths:
        return np.inf
    return relative_distance(*(Arrangement(x, x.widths) for x in (first, second)))


def _candidates(
    found: Alignment, coupling: Coupling, groups: Sequence[Group]
) -> Iterator[tuple[Alignment, Edits]]:
    """Edits of the stored tensors, each with the alignment that it should amount to."""
    pairs = zip(found.scales, found.orders, strict=True)
    # Rescaling a neuron that has no partner is of no use.
    scales = [np.r_[own, np.ones(len(order) - len(own))] for own, order in pairs]
    if (edits := _on_axes(found, scales, coupling, groups)) is not None:
        yield _with_scales(found, scales), edits
        return
    if (edits := _as_they_are(found, list(coupling.blocks))) is not None:
        yield found, edits
    # A BatchNorm after the activation holds statistics of the scale, so that has to stay.
    for layer, group in enumerate(groups):
        if _scaling(group, is_sign=False) is None:
            scales[layer] = np.sign(scales[layer])
    if (edits := _on_axes(found, scales, coupling, groups)) is not None:
        yield _with_scales(found, scales), edits


def _with_scales(found: Alignment, scales: Sequence[Floats]) -> Alignment:
    conclude = partial(dense.conclude, found.reference, found.original, found.orders)
    return conclude(scales, found.distance, pad=False)


def _scaling(group: Group, *, is_sign: bool) -> Scaling | None:
    """One that multiplies the activation's argument: the scale nearest to it, or the sign that
    changes most. Negating only a norm's gain would put zero between A's and B's.
    """
    own = [x for x in group.scalings[::-1] if x.is_sign == is_sign and x.units.get(group.units[0])]
    return max(own, key=lambda x: is_sign and x.size, default=None)


def _on_axes(
    found: Alignment, scales: Sequence[Floats], coupling: Coupling, groups: Sequence[Group]
) -> Edits | None:
    orders, factors = {}, {}
    for group, order, signed in zip(groups, found.orders, scales, strict=True):
        is_present = order != PADDING
        orders[group] = order[is_present]
        for is_sign, numbers in ((True, np.sign(signed)), (False, np.abs(signed))):
            if (numbers[is_present] != 1).any():
                if (scaling := _scaling(group, is_sign=is_sign)) is None:
                    return None
                factors[scaling] = numbers[is_present] ** (1 / scaling.units[group.units[0]])
    return coupling.rescaled(factors, coupling.selected(orders))


def _as_they_are(found: Alignment, weights: Sequence[Weight]) -> Edits | None:
    """Where B stores the network's own matrices, they can take any result, such as the biases
    that flipping a sigmoid changes.
    """
    edits: dict[Weight, Floats] = {}
    for before, after in zip(*map(tensors_of, (found.original, found.network)), strict=True):
        for source, old in before.items():
            new = after.get(source, np.zeros_like(old))
            if np.array_equal(old, new):
                continue
            homes = [
                (weight, y.reshape(weight.shape))
                for weight in weights
                for x, y in ((old, new), (old.T, new.T))
                if weight not in edits and np.array_equal(weight.read().squeeze(), x.squeeze())
            ]
            if not homes:
                return None
            edits.update(homes[:1])
    return edits
