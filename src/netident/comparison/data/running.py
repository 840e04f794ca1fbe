"""Running one model on rows of data, in calls of a size that it takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np

from netident.arrays import Bools
from netident.comparison.data.feeding import Feed, plan_feeds
from netident.errors import InputError, TooLargeError
from netident.formats.data import Data, Rows, count_rows, join_rows, take_rows
from netident.model import FreeAxis, InputPort, Model, Program, Tensors
from netident.model.dense import DenseModel
from netident.model.program import Shape, kind_of
from netident.model.quantisation import is_dynamic_quantiser, is_quantiser
from netident.network import Port

_LARGEST_TENSOR = 1 << 21
"""Entries, over all rows of a call: 8 MB in float32. A runtime holds a few such at a time."""
_MOST_ROWS = 4096
"""In a call. Beyond this, the overhead of a call no longer counts."""
_PROBED_ROWS = 3
"""Statistics over a batch of two can be symmetric, and so hide that rows are mixed."""
_MASK = "attention_mask"


class Runner:
    """
    Attributes:
        rows_per_call: None where it makes no difference.
        mixes_rows: Whether a row's outputs depend on the other rows of its call.
    """

    def __init__(self, model: Model, data: Data, other: Runner | None = None) -> None:
        self.model, self._first = model, data.first
        self._input_shapes, self._output_shapes = _shapes_in_file(model)
        ports = [InputPort(k, (FreeAxis("rows"), *x), "float64") for k, x in self._input_shapes]
        self.feeds: Sequence[Feed] = plan_feeds(
            model.name, ports or model.inputs, data, other.feeds if other else ()
        )
        sizes = {feed.fixed_rows for feed in self.feeds} - {None}
        if len(sizes) > 1:
            raise InputError(f"The inputs of {model.name} take different numbers of rows.")
        self.fixed_rows = self.rows_per_call = sizes.pop() if sizes else None
        self.mixes_rows = False

    def inputs(self, rows: Rows) -> Tensors:
        """For one call. Where its size is fixed, the last row fills it up."""
        spare = (self.fixed_rows or 0) - count_rows(rows)
        rows = join_rows([rows, *[take_rows(rows, slice(-1, None))] * spare]) if spare > 0 else rows
        found = {x.port.name: x.of(rows) if x.is_batched else x.of(rows)[0] for x in self.feeds}
        if self._input_shapes:
            return {"input": np.hstack([x.reshape(len(x), -1) for x in found.values()])}
        return found

    def padding(self, rows: Rows) -> Bools | None:
        """By row and position, for a model that takes an attention mask."""
        masks = (x for x in self.feeds if x.port.name == _MASK and len(x.shape) == 1)
        return next((mask.of(rows) == 0 for mask in masks), None)

    @cached_property
    def program(self) -> Program | None:
        """For the first row. A model that cannot be followed can still be run."""
        try:
            return self.model.lower(self.inputs(self._first))
        except TooLargeError:
            raise
        except InputError:
            return None

    def program_for(self, rows: Rows) -> Program:
        is_reusable = self.fixed_rows is not None or count_rows(rows) == 1
        if is_reusable and self.program is not None and not self.program.guards:
            return self.program
        return self.model.lower(self.inputs(rows))

    @property
    def affordable_rows(self) -> int:
        if self.program is None:
            return 1
        largest = max(math.prod(x.shape) for x in self.program.nodes if x.varies)
        return min(_MOST_ROWS, max(1, _LARGEST_TENSOR * (self.fixed_rows or 1) // largest))

    @property
    def is_quantised(self) -> bool:
        return self.program is not None and any(map(is_quantiser, self.program.nodes))

    def settle_calls(self, data: Data, batch: int | None) -> None:
        """By default, a model whose rows affect each other gets one at a time, so that no result
        depends on the order of the data.
        """
        nodes = self.program.nodes if self.program else ()
        is_dynamic = any(map(is_dynamic_quantiser, nodes))
        if self.fixed_rows is not None:
            self.mixes_rows = is_dynamic and self.fixed_rows > 1
            return
        self.mixes_rows = is_dynamic or self._is_seen_to_mix(next(data.batches(_PROBED_ROWS)))
        self.rows_per_call = batch or (1 if self.mixes_rows else None)

    def _is_seen_to_mix(self, rows: Rows) -> bool:
        alone = self._call(take_rows(rows, slice(-1, None)))
        try:
            together = take_rows(self._call(rows), slice(-1, None))
        except InputError:  # It takes one row only, or some output has no axis for rows.
            return True
        # Another size of batch sums in another order, which may cost half the digits.
        share = math.sqrt(self.program.arithmetic.relative) if self.program else 0.0
        for name, x in alone.items():
            x, y = (np.nan_to_num(z.astype(np.float64)) for z in (x, together[name]))
            if x.shape != y.shape or (np.abs(x - y) > share * np.abs(x).max(initial=0)).any():
                return True
        return False

    def __call__(self, rows: Rows) -> Rows:
        """The outputs, each with an axis for rows."""
        length = count_rows(rows)
        step = self.rows_per_call or length
        parts = [self._call(take_rows(rows, slice(k, k + step))) for k in range(0, length, step)]
        try:
            return join_rows(parts)
        except ValueError as error:
            raise InputError(
                f"The outputs of {self.model.name} change their shapes from row to row. Compare "
                "the models up to a tensor that has a fixed shape."
            ) from error

    def _call(self, rows: Rows) -> Rows:
        length, outputs = count_rows(rows), self.model.run(self.inputs(rows))
        if self._output_shapes:
            ends = list(accumulate(math.prod(shape) for _, shape in self._output_shapes))
            parts = zip(self._output_shapes, np.hsplit(outputs["output"], ends[:-1]), strict=True)
            return {name: x.reshape(length, *shape) for (name, shape), x in parts}
        called, found = self.fixed_rows or length, {}
        for name, x in outputs.items():
            if x.shape[:1] != (called,) and called > 1:
                raise InputError(
                    f"The output {name} of {self.model.name} has the shape {list(x.shape)} for "
                    f"{called} rows, so it cannot be told apart by row."
                )
            found[name] = x[:length] if x.shape[:1] == (called,) else x[None]
        return found


_Shapes = list[tuple[str, Shape]]


def _shapes_in_file(model: Model) -> tuple[_Shapes, _Shapes]:
    """A network takes and gives flat rows, but the user's data and the other model may not."""
    if not isinstance(model, DenseModel) or (signature := model.network.signature) is None:
        return [], []

    def of_one_row(ports: Sequence[Port], total: int) -> _Shapes:
        for start in (1, 0):  # The first axis is the batch, unless the sizes say otherwise.
            shapes = [tuple(n for n in x.shape[start:] if isinstance(n, int)) for x in ports]
            if sum(map(math.prod, shapes)) == total:
                return list(zip((x.name for x in ports), shapes, strict=True))
        return []

    network = model.network
    return (
        of_one_row(signature.inputs, network.n_inputs),
        of_one_row(signature.outputs, network.n_outputs),
    )


def is_real(x: np.ndarray) -> bool:
    return kind_of(x.dtype) == "float"
