"""Running a cut model beside its original, at the example's size and at others.

`compare` keeps a module's images at one size. But what a constant channel adds depends on where
the padding falls, and that changes with the size.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from netident.errors import InputError
from netident.model import Tensors
from netident.network import FLOAT32
from netident.rewriting.editable import Editable, Rewritten

_LARGER = 32
"""Networks halve an image up to five times, so this keeps a size divisible where it must be."""
_SMALLEST = 9
"""Odd, and about the least that a few unpadded layers take."""
_GAP_AT_OTHER_SIZES = 32.0
"""How many times the gap at the example's size, or one rounding, another size may give and need
no comparison of its own."""


class ReferenceRuns:
    """The original's outputs at each size that it takes."""

    def __init__(self, original: Editable, roundoff: float) -> None:
        inputs, run, self._roundoff = original.inputs, original.model.run, roundoff
        self._runs = [(inputs, run(inputs))]
        self._larger: Tensors | None = None
        self._in_training: Tensors | None = None
        if original.training.is_followed:  # Even with the same steps, its code may state a size.
            self._in_training = original.rewritten({}).in_training.run(inputs)
        for turn, choices in enumerate(_other_sizes(inputs)):
            for other in choices:
                with suppress(InputError):
                    self._runs.append((other, run(other)))
                    self._larger = self._larger if turn else other
                    break

    def can_run(self, cut: Rewritten) -> bool:
        """Whether it takes the example, and gives outputs of the right shapes."""
        inputs, outputs = self._runs[0]
        with suppress(InputError), cut.open() as model:
            return math.isfinite(_gap(model.run(inputs), outputs) + self._gap_in_training(cut))
        return False

    def _gap_in_training(self, cut: Rewritten) -> float:
        if self._in_training is None:
            return 0.0
        return _gap(cut.in_training.run(self._runs[0][0]), self._in_training)

    def doubts_about(self, cut: Rewritten) -> list[Tensors] | None:
        """The inputs of other sizes at which outputs alone cannot clear it. None if one refutes it.

        Sixteen bits round by as much as a border may change, so there any gap is a doubt. Only the
        larger input is spared: it costs the most, and its borders count the least.
        """
        refuting = 4 * math.sqrt(self._roundoff)  # A deep model may lose half its digits.
        try:
            if self._gap_in_training(cut) > refuting:
                return None
            with cut.open() as model:
                gaps = []
                for inputs, outputs in self._runs:
                    gaps.append(_gap(model.run(inputs), outputs))
                    if gaps[-1] > refuting:
                        return None
        except InputError:
            return None
        clear = _GAP_AT_OTHER_SIZES * max(gaps[0], self._roundoff)
        is_coarse, others = self._roundoff > FLOAT32.relative, [x for x, _ in self._runs[1:]]
        return [
            inputs
            for inputs, gap in zip(others, gaps[1:], strict=True)
            if gap > clear or (is_coarse and gap > 0 and inputs is not self._larger)
        ]


def _other_sizes(inputs: Tensors) -> Iterator[Iterator[Tensors]]:
    """For larger, odd, smaller and tiny images in turn: such inputs, of which one is enough."""
    changes = (
        [lambda n: n + _LARGER],
        # Each halving of a power of two plus one leaves a remainder.
        [lambda n: n + 1, lambda n: n + 3],
        [lambda n: min(n, _SMALLEST), lambda n: min(n, _LARGER + 1), lambda n: -(-n // 2)],
        # Code may pad an input that is too short for its kernels.
        [lambda n: 1, lambda n: min(n, 3)],
    )
    for choices in changes:
        others = (
            {name: _resized(x, change, channels) for name, x in inputs.items()}
            for change in choices
            for channels in (1, -1)
        )
        yield (own for own in others if any(own[k].shape != x.shape for k, x in inputs.items()))


def _resized(x: np.ndarray, change: Callable[[int], int], channels: int) -> np.ndarray:
    for axis in set(range(1, x.ndim)) - {channels % x.ndim} if x.ndim > 2 else ():
        x = x.take(np.arange(change(x.shape[axis])), axis, mode="wrap")
    return x


def _gap(first: Tensors, second: Tensors) -> float:
    """The largest relative distance of an output. Whole numbers are left to `compare`."""

    def gap(x: np.ndarray, y: np.ndarray) -> float:
        if x.shape != y.shape or y.dtype.kind in "biu":
            return 0.0 if x.shape == y.shape else math.inf
        x, y = (np.nan_to_num(z.astype(np.float64), posinf=0, neginf=0) for z in (x, y))
        return float(np.linalg.norm(x - y) / (np.linalg.norm(y) or 1.0))

    if first.keys() != second.keys():
        return math.inf
    return max(gap(x, second[name]) for name, x in first.items())
