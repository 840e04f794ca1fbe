"""Making sure that a graph does at every size of its free axes what it does at the size tried.

A slice of the first five rows, or a convolution with a wide dilation, looks harmless on two rows.
So steps along a free axis are judged by their settings, and a free size may only serve as a shape.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from netident.errors import InputError
from netident.formats.onnx.operators import DenseCall, evaluate
from netident.formats.tracing import MixedSamplesError, Signal
from netident.formats.tracing.operations import runs_over_samples

_MOVES = ("Identity", "Gather", "Slice", "Split", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
_SHAPE_INPUTS = {"Reshape": 1, "Expand": 1, "Tile": 1, "Slice": 2, "ConstantOfShape": 0}
_TO_THE_END = 10**9
"""Exporters write this, or the largest integer of 32 or 64 bits, for a slice that has no end."""


class SizeMattersError(InputError):
    def __init__(self) -> None:
        super().__init__("its values depend on the size of the batch.")


class FreeSizes:
    """Watches one run of a graph.

    Attributes:
        needs_another_size: Whether a step may have fitted the size that was tried by chance.
    """

    def __init__(self) -> None:
        self.needs_another_size = False
        self._masks: dict[str, np.ndarray] = {}
        """For a tensor of sizes, which of its entries are free sizes or products of them."""

    def check(self, call: DenseCall) -> None:
        """Before a node runs, refuse it if it picks positions along a free axis."""
        name, x = call.node.operator, call.values[0] if call.values else None
        if name in ("Concat", "Split"):
            axis = call.get("axis", int(name == "Concat"))
            self.needs_another_size |= any(runs_over_samples(x, axis) for x in call.values)
        if not isinstance(x, Signal):
            return
        if any(runs_over_samples(x, axis) for axis in self._axes_picked(call, x)):
            raise MixedSamplesError

    def _axes_picked(self, call: DenseCall, x: Signal) -> Sequence[int]:
        match call.node.operator:
            case "Gather":
                return [call.get("axis", 0)]
            case "ai.onnx.ml.ArrayFeatureExtractor":
                return [-1]
            case "Pad":
                return [axis for axis, pair in enumerate(call.pad_widths()) if any(pair)]
            case "Slice":
                ends = self._masks.get(call.node.inputs[2]) if len(call.values) > 2 else None
                return [
                    axis
                    for k, (axis, start, end, step) in enumerate(call.slices())
                    if (start, step) != (0, 1)
                    or end < (x.shape[axis] if ends is not None and ends.flat[k] else _TO_THE_END)
                ]
        return ()

    def follow(self, call: DenseCall, results: Sequence[Any]) -> None:
        """After a node has run, note where free sizes went."""
        if call.node.operator == "Reshape" and isinstance(result := results[0], Signal):
            fixed = [axis for axis, size in enumerate(call.integers(1, "shape")) if size > 0]
            self.needs_another_size |= any(runs_over_samples(result, axis) for axis in fixed)
        for name, mask in zip(call.node.outputs, self._masks_of(call, results), strict=False):
            if np.any(mask):
                self._masks[name], self.needs_another_size = np.asarray(mask), True

    def _masks_of(self, call: DenseCall, results: Sequence[Any]) -> Sequence[Any]:
        name, inputs = call.node.operator, call.node.inputs
        if name in ("Shape", "Size"):
            free = np.array([runs_over_samples(call.x, axis) for axis in range(call.x.ndim)])
            return [free.any() if name == "Size" else free[call.get("start") : call.get("end")]]
        carried = {k for k, x in enumerate(inputs) if x in self._masks} - {_SHAPE_INPUTS.get(name)}
        if not carried or (name == "CastLike" and carried == {1}):
            return ()
        if any(isinstance(result, Signal) for result in results):
            raise SizeMattersError
        masks = [
            self._masks.get(x, np.zeros(np.shape(value), bool))
            for x, value in zip(inputs, call.values, strict=True)
        ]
        if name in _MOVES and carried == {0}:
            moved = evaluate(replace(call, values=[masks[0], *call.values[1:]]))
            return moved if name == "Split" else [moved]
        match name:
            case "Concat" | "ReduceProd":
                operands = masks if name == "Concat" else [masks[0], *call.values[1:]]
                combined = replace(call.node, operator=name.replace("Prod", "Sum"))
                return [evaluate(replace(call, node=combined, values=operands)) != 0]
            case "Cast" | "CastLike":
                return masks[:1]
            case "Mul":
                return [masks[0] | masks[1]]
            case "Div" if carried == {0} and not (masks[0] * (call.x % call.values[1])).any():
                return [np.broadcast_to(masks[0], results[0].shape)]
            case "Where" if 0 not in carried:
                return [np.where(call.constant(0), *masks[1:])]
            case "Equal" if len(carried) == 1 and (call.values[1 - min(carried)] <= 0).all():
                return ()  # PyTorch looks for -1 among the sizes of an `expand`.
        raise SizeMattersError
