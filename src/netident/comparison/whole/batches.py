"""Finding a size of batch at which a model's code takes another path.

A program is traced for one size, so it cannot show that. The runtimes are far cheaper than a
trial, and so they try the many sizes that the code hints at.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Protocol, runtime_checkable

import numpy as np

from netident.comparison.whole.referee import WitnessJudge
from netident.comparison.whole.trials import Pair, seconds
from netident.errors import InputError
from netident.model import Tensors

_ROWS = 3
"""Of the batch that the code is watched on, and that every larger one repeats."""
_SECONDS = 3.0
"""For all the sizes together, as estimated for float64. The runtimes take about a fifth of it."""
_MOST_ROWS = 1 << 14
"""A larger number in the code is seldom a size of batch, and a trial of it takes gigabytes."""
_WIDER_GAP = 8.0
"""Times the gap on the same rows in a small batch. Other kernels round otherwise, but no worse."""


@runtime_checkable
class RunsCode(Protocol):
    def hinted_batches(self, inputs: Tensors) -> Sequence[int]:
        """The sizes that its code may treat apart, ascending. `inputs` are a batch of three."""


def parting_batches(pair: Pair) -> Iterator[int]:
    """The sizes at which the runtimes are further apart than in a small batch."""
    domain, judge = pair.domain, WitnessJudge(pair, None)
    watched = {side: x for side, x in enumerate(pair.models) if isinstance(x, RunsCode)}
    if not watched or not domain.batch_axes:
        return
    rng = np.random.default_rng(pair.seed)
    programs = pair.usual
    per_row = seconds(programs[0]) / max(domain.sizes[x] for x in domain.batch_axes)
    if (most := min(_MOST_ROWS, int(_SECONDS / per_row))) <= _ROWS:
        return
    few = domain.draw({**domain.sizes, **dict.fromkeys(domain.batch_axes, _ROWS)}, rng)

    def gap(rows: int) -> float:
        point = dict(few)
        for x in domain.variables:
            for axis in (k for k, name in enumerate(x.shape) if name in domain.batch_axes):
                point[x.name] = point[x.name].take(np.arange(rows), axis, mode="wrap")
        a, b = judge.native(point)
        is_lone = any((np.isnan(a[name]) != np.isnan(b[name])).any() for name in a)
        return np.inf if is_lone else judge.score([a, b])

    try:
        hints = {n for side, x in watched.items() for n in x.hinted_batches(domain.feed(side, few))}
        sizes = sorted({min(n, most) for n in hints if n > _ROWS})
        roundoff = max(x.arithmetic.relative for x in programs)
        allowed = _WIDER_GAP * max(gap(_ROWS), roundoff) if sizes else 0.0
    except InputError:
        return
    for rows, total in zip(sizes, accumulate(sizes), strict=True):
        if total > most:
            break
        try:
            if gap(rows) > allowed:
                yield rows
        except InputError:  # The trial tells a refused size from outputs of other shapes.
            yield rows
