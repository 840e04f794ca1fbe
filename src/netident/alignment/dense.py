"""`align`: rearrange one network to sit closest to another, with its function unchanged."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from netident.alignment.arrangement import (
    Arrangement,
    differences,
    relative_distance,
    squared_distance,
)
from netident.alignment.assignment import (
    Moves,
    balance,
    fit_scales,
    match_forward,
    move_to_best,
    search,
)
from netident.alignment.correlation import Correlations
from netident.arrays import Floats, Ints
from netident.display import Drawable, one_line
from netident.errors import InputError, MismatchError
from netident.network import Network
from netident.network.conditioning import Conditioning
from netident.network.moves import PADDING

MAX_WIDTH = 16_384
"""Assignment weighs every pair of neurons in a layer: 2 GB of scores at this width."""

_MILD_EXPONENT = 20
"""Scales within this power of two take no usable network near the limits of float32."""
_MAX_WEIGHT = 1e60
"""Scores multiply four weights, and must stay within float64."""
_COPY = 1e-6
"""Below this distance there is nothing left for a longer search to find."""
_NEAR_COPY = 1e-3
"""Balancing stops at steps of 2e-4, so below this distance its own error would show."""
_QUICK_WIDTH, _QUICK_WORK = 4096, 1 << 34
"""Neurons in a layer, and multiplications in all, that take about a second."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Alignment(Drawable):
    """Network B, rearranged to sit closest to A.

    Attributes:
        network: Computes B's function, up to float64 rounding.
        reference, original: A, and B as it was.
        distance: `|A - B| / sqrt(|A|^2 + |B|^2)` over all weights, with the symmetries taken out
            of both. 0 for a copy, and 0.5 to 1 for independent training runs.
        largest_difference: Between a weight or bias of A and its partner in `network`.
        partners: Per hidden layer and neuron of A, its partner's index in B, or -1.
        scales: Likewise, the factor on the partner's preactivation; negative for a flip.
        differences: Likewise, the largest difference in incoming weights and bias; NaN if alone.
        orders: `partners`, followed by the neurons of B that have none.
    """

    picture = "alignment"

    network: Network
    reference: Network
    original: Network
    distance: float
    largest_difference: float
    partners: tuple[Ints, ...]
    scales: tuple[Floats, ...]
    differences: tuple[Floats, ...]
    orders: tuple[Ints, ...] = field(repr=False)

    @property
    def matched(self) -> int:
        """How many hidden neurons of A have a partner."""
        return sum(int((partners != PADDING).sum()) for partners in self.partners)

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        lines = [
            f"Paired {self.matched} of A's {sum(self.reference.widths)} hidden neurons.",
            f"distance                   {self.distance:.3g} (0 for a copy, near 1 if unrelated)",
            f"largest weight difference  {self.largest_difference:.3g}",
        ]
        for layer, partners, scales in zip(
            self.reference.hidden, self.partners, self.scales, strict=True
        ):
            paired = partners != PADDING
            moved = paired & (partners != np.arange(len(partners)))
            lines.append(
                f"{one_line(layer.name)}: {paired.sum()} paired, {moved.sum()} moved, "
                f"{(scales < 0).sum()} flipped, "
                f"{(np.abs(np.abs(scales) - 1) > _COPY).sum()} rescaled"
            )
        return lines


def check_interfaces(a: Network, b: Network) -> None:
    """Refuse two things that are not networks with the same numbers of inputs and outputs."""
    for network in (a, b):
        if not isinstance(network, Network):
            raise InputError(
                f"Expected a Network, not a {type(network).__name__}. Read files with "
                "netident.load, and live models with from_torch or from_sklearn."
            )
    if (a.n_inputs, a.n_outputs) != (b.n_inputs, b.n_outputs):
        raise MismatchError(
            f"A maps {a.n_inputs} inputs to {a.n_outputs} outputs, but B maps {b.n_inputs} to "
            f"{b.n_outputs}. Select corresponding parts with --layers or --until."
        )


def _check_layouts(a: Network, b: Network) -> None:
    if len(a.layers) != len(b.layers):
        raise InputError(
            f"A is {a.short_layout} and B is {b.short_layout}. "
            "Aligning pairs layer with layer, so both need "
            "the same depth."
        )
    if max(a.widths + b.widths, default=0) > MAX_WIDTH:
        raise InputError(f"Layers of over {MAX_WIDTH:,} neurons cannot be aligned. Use compare.")
    if max(np.abs(w).max(initial=0.0) for n in (a, b) for w in _arrays(n)) > _MAX_WEIGHT:
        raise InputError(f"Weights over {_MAX_WEIGHT:g} overflow when aligned. Use compare.")


def _arrays(network: Network) -> list[Floats]:
    return [array for layer in network.layers for array in (layer.bias, *layer.weights.values())]


def align(
    a: Network,
    b: Network,
    *,
    flip: bool = True,
    rescale: bool = True,
    pad: bool = False,
    correlations: Sequence[Floats] | None = None,
    deadline: float = math.inf,
) -> Alignment:
    """Reorder, flip and rescale the hidden neurons of `b` to sit closest to those of `a`.

    The networks need the same depth, but may differ in width and be merely similar. Neurons of
    `b` without a partner come last in their layer. A ReLU-like neuron is flipped only onto a near
    copy, because its linear remainder needs a skip connection.

    Args:
        correlations: For each hidden layer, of A's neurons with B's. They then decide the order.
    """
    check_alignable(a, b)
    moves = Moves(flip, rescale)
    ours, theirs = _drafts(a, b, moves)
    if correlations is not None:
        best, distance = _by_scores(ours, theirs, correlations, moves)
    else:
        best = match_forward(ours, theirs, moves)
        if (distance := relative_distance(ours, best)) > _COPY:
            best, distance = _search(ours, theirs, best, moves, deadline)
    alignment = conclude(a, b, best.origins, best.scales, distance, pad=pad)
    if _may_round_worse(alignment) and not Conditioning(b).accepts(alignment.network):
        # Reordering alone always works, and flips are the likelier cause.
        again = partial(align, a, b, pad=pad, correlations=correlations, deadline=deadline)
        return again(flip=False, rescale=rescale and flip)
    return alignment


def check_alignable(a: Network, b: Network) -> None:
    check_interfaces(a, b)
    for network in (a, b):
        network.require_unquantised("align")
    _check_layouts(a, b)


def correlate_neurons(a: Network, b: Network, batches: Iterable[Floats]) -> list[Floats]:
    """For each hidden layer, A's neurons against B's on these rows."""
    sums = [Correlations() for _ in a.hidden]
    for rows in batches:
        ours, theirs = (network.trace(rows)[1] for network in (a, b))
        for layer, own in enumerate(sums):
            own.add(ours[layer].T, theirs[layer].T)
    return [own.matrix for own in sums]


def _by_scores(
    ours: Arrangement, theirs: Arrangement, scores: Sequence[Floats], moves: Moves
) -> tuple[Arrangement, float]:
    level, best = balance(ours, moves), balance(theirs, moves).copy()
    for layer, own in enumerate(scores):
        padding = [(0, len(best.origins[layer]) - n) for n in own.shape]
        move_to_best(best, layer, np.pad(own, padding), moves)
    distance = relative_distance(level, best)
    if moves.rescale:
        best = fit_scales(ours, _rescaled(best, [1 / x for x in level.scales]), moves)
    return best, distance


def _may_round_worse(alignment: Alignment) -> bool:
    """A flipped ReLU-like neuron cancels against its skip, and an extreme scale can overflow."""
    return any(
        (layer.activation.is_kink and (scales < 0).any())
        or (np.abs(np.frexp(scales)[1]) > _MILD_EXPONENT).any()
        for layer, scales in zip(alignment.original.hidden, alignment.scales, strict=True)
    )


def align_quickly(a: Network, b: Network) -> Alignment | None:
    """`align` by incoming weights alone, which is enough for a rounded or fine-tuned copy.

    None if `align` would refuse, or if weighing every pair of neurons would not be quick.
    """
    work = sum(x.width * block.size for x in a.hidden for block in x.weights.values())
    is_wide = max(a.widths + b.widths, default=0) > _QUICK_WIDTH or work > _QUICK_WORK
    if is_wide:
        return None
    try:
        _check_layouts(a, b)
    except InputError:
        return None
    moves = Moves(flip=True, rescale=True)
    ours, theirs = _drafts(a, b, moves)
    with np.errstate(all="ignore"):
        best = match_forward(ours, theirs, moves)
        return conclude(a, b, best.origins, best.scales, relative_distance(ours, best), pad=False)


def _drafts(a: Network, b: Network, moves: Moves) -> tuple[Arrangement, Arrangement]:
    widths = list(map(max, a.widths, b.widths))
    arrangements = Arrangement(a, widths), Arrangement(b, widths)
    for arrangement in arrangements if moves.flip else ():
        arrangement.centre()
    return arrangements


def _search(
    ours: Arrangement, theirs: Arrangement, forward: Arrangement, moves: Moves, deadline: float
) -> tuple[Arrangement, float]:
    """The closest arrangement found, and its distance once A's own scales are taken out."""
    level = balance(ours, moves)
    best = search(level, balance(forward, moves), balance(theirs, moves), moves, deadline)
    distance = relative_distance(level, best)
    if any((scales != 1).any() for scales in level.scales):
        # Balancing is too coarse to measure a near copy.
        if (near := relative_distance(level, _rescaled(forward, level.scales))) < _NEAR_COPY:
            distance = min(distance, near)
        best = _rescaled(best, [1 / scales for scales in level.scales])
        best = fit_scales(ours, search(ours, best, theirs, moves, deadline), moves)
    return min(best, forward, key=partial(squared_distance, ours)), distance


def _rescaled(arrangement: Arrangement, scales: list[Floats]) -> Arrangement:
    arrangement = arrangement.copy()
    for layer, factors in enumerate(scales):
        if arrangement.network.layers[layer].activation.homogeneous:
            arrangement.rescale(layer, factors)
    return arrangement


def conclude(
    a: Network,
    b: Network,
    orders: Sequence[Ints],
    factors: Sequence[Floats],
    distance: float,
    *,
    pad: bool,
) -> Alignment:
    """Apply the moves once to B's own weights, so that no rounding piles up."""
    moved = Arrangement(b, b.widths)
    for layer, (origins, scales) in enumerate(zip(orders, factors, strict=True)):
        moved.reorder(layer, origins)
        moved.flip(layer, (scales < 0) & (origins != PADDING))
        if (np.abs(scales) != 1).any():
            moved.rescale(layer, np.where(origins != PADDING, np.abs(scales), 1.0))
    gaps = _paired_differences(Arrangement(a, list(map(len, orders))), moved)

    def of_a(arrays: list[np.ndarray]) -> tuple[np.ndarray, ...]:
        return tuple(array[:width] for array, width in zip(arrays, a.widths, strict=False))

    partners, applied = of_a(moved.origins), of_a(moved.scales)
    for layer in range(len(a.hidden)):
        if not pad and not (present := moved.present(layer)).all():
            moved.reorder(layer, np.flatnonzero(present))
    return Alignment(
        network=moved.as_network(),
        reference=a,
        original=b,
        distance=distance,
        largest_difference=float(np.nanmax(np.concatenate([[0.0], *gaps]))),
        partners=partners,
        scales=applied,
        orders=tuple(orders),
        differences=of_a(gaps),
    )


def _paired_differences(a: Arrangement, b: Arrangement) -> list[Floats]:
    """Per layer and neuron, the largest difference on the values that both networks have."""
    gaps = []
    for layer in range(len(a.tensors)):
        largest = np.zeros(len(a.present(layer)))
        for source, block in differences(a, b, layer).items():
            shared = a.present(source) & b.present(source)
            largest = np.maximum(largest, np.abs(block).max(axis=1, initial=0.0, where=shared))
        gaps.append(np.where(a.present(layer) & b.present(layer), largest, np.nan))
    return gaps
