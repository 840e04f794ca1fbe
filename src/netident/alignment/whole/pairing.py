"""Which stored tensor of A stands where each of B's does."""

from collections import Counter
from collections.abc import Sequence

from netident.model import Weight

_ENOUGH = 2 / 3
"""The share of each model's tensors that must pair. A new head or a pruned block in every layer
leaves more than this, and half the depth or another width leaves less."""


def pair_weights(ours: Sequence[Weight], theirs: Sequence[Weight]) -> dict[Weight, Weight]:
    """For each of B's weights, A's. Empty if the two are not one architecture.

    Args:
        ours, theirs: Those of A and of B, in running order.
    """
    by_name = max((_by_name(ours, theirs, *n) for n in ((0, 0), (1, 0), (0, 1), (1, 1))), key=len)
    # Exporters number their tensors anew each time.
    if len(by_name) < len(theirs) and [x.shape for x in ours] == [x.shape for x in theirs]:
        return dict(zip(theirs, ours, strict=True))
    return by_name if len(by_name) >= _ENOUGH * max(len(ours), len(theirs)) else {}


def _by_name(
    ours: Sequence[Weight], theirs: Sequence[Weight], our_prefix: int, their_prefix: int
) -> dict[Weight, Weight]:
    """With this many words dropped from the names: a model with a head wraps the one without."""

    def shortened(name: str, prefix: int) -> str:
        rest = name.split(".", prefix)[-1]
        return name if rest in ("weight", "bias") else rest  # Any two heads would have that name.

    def keyed(weights: Sequence[Weight], prefix: int) -> dict[object, Weight]:
        keys = [(shortened(x.name, prefix), x.shape) for x in weights]
        counts = Counter(keys)
        return {key: x for key, x in zip(keys, weights, strict=True) if counts[key] == 1}

    known = keyed(ours, our_prefix)
    return {x: known[key] for key, x in keyed(theirs, their_prefix).items() if key in known}
