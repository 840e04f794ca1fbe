"""Where onnxruntime's fused operators depart from what a quantised file says, and by how much.

Its versions differ and it can be switched off, so these are errors that a bound must allow for,
and no part of the function.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from netident.arrays import Floats
from netident.formats.onnx.compounds import MICROSOFT
from netident.formats.onnx.integer_sums import END, WIDEST_SPAN, IntegerSum, reach_of
from netident.formats.onnx.levels import dequantised
from netident.formats.onnx.nodes import OnnxNode
from netident.formats.onnx.operators.quantised import Levels
from netident.formats.tracing import Signal
from netident.formats.tracing.affine import as_floats
from netident.formats.tracing.runtime_errors import HALF_A_LEVEL
from netident.formats.tracing.table import AffineRows, dense

_Errors: TypeAlias = Callable[[Signal, Mapping[str, Any]], AffineRows]
"""From a node's result and the tensors so far: weights on magnitudes, which bound its error."""

_QUANTISE = {"QuantizeLinear", f"{MICROSOFT}QuantizeLinear"}
_DEQUANTISE = {"DequantizeLinear", f"{MICROSOFT}DequantizeLinear"}
_PRODUCTS = {"Gemm", "MatMul", "Conv"}
_FUSED_BIAS = {f"{MICROSOFT}QGemm": 6, "QLinearConv": 8, f"{MICROSOFT}QLinearConv": 8}
"""Products that come fused, and the place of their bias among the inputs."""
_FOLDED = {"Add", "Mul", "BatchNormalization"}
"""With constants, these are first folded into the product before them."""
_PASSED = {"Identity", "Dropout", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice"}
"""These are removed, or a quantiser is moved across them."""
_CLIPS = {"Relu", "Clip"}
"""These become part of the quantiser after them."""
_WRAPPED = 5
"""Times a bias that takes half of int32: itself, and twice as much each for the products and for
the sum that the runtime makes of both."""


class Fusions:
    """Of the nodes of one graph, which are in running order."""

    def __init__(self, nodes: Sequence[OnnxNode], inputs: Set[str]) -> None:
        self._producers = {name: node for node in nodes for name in node.outputs}
        self._varying = set(inputs)
        for node in nodes:
            if node.operator != "Shape" and not self._varying.isdisjoint(node.inputs):
                self._varying.update(filter(None, node.outputs))
        self._errors: dict[OnnxNode, list[_Errors]] = defaultdict(list)
        for node in nodes:
            for place, errors in self._ending_at(node):
                self._errors[place].append(errors)

    def applied(self, node: OnnxNode, result: Any, values: Mapping[str, Any]) -> Any:
        """The node's result, with what fusing can add to it."""
        if isinstance(result, Signal):
            for errors in self._errors.get(node, ()):
                result = replace(result, table=result.table.run_with(errors(result, values)))
        return result

    def _ending_at(self, node: OnnxNode) -> Iterator[tuple[OnnxNode, _Errors]]:
        if node.operator in _DEQUANTISE and (own := self._before(node, _QUANTISE, _PASSED)):
            earlier = self._before(own, _DEQUANTISE, _PASSED | _CLIPS)
            if earlier and self._before(earlier, _QUANTISE, _PASSED):
                yield node, partial(_of_merging, earlier, own)
        if (place := _FUSED_BIAS.get(node.operator)) and any(node.inputs[place : place + 1]):
            yield node, partial(_of_fused_sums, node)
        is_biased = node.operator in _PRODUCTS and len(node.inputs) > 2
        product = self._before(node, {"MatMul"}, _PASSED) if node.operator == "Add" else None
        product = node if is_biased else product
        if product and (given := self._before(product, _DEQUANTISE, _PASSED)):
            yield node, partial(self._of_fusing_sums, given, product, node)
        if node.operator not in _QUANTISE:
            return
        last = self._before(node, _PRODUCTS | _FOLDED, _PASSED | _CLIPS)
        chain = [last]
        while chain[-1] is not None and chain[-1].operator in _FOLDED:
            chain.append(self._before(chain[-1], _PRODUCTS | _FOLDED, _PASSED))
        if (
            last
            and (product := chain[-1])
            and (given := self._before(product, _DEQUANTISE, _PASSED))
        ):
            yield last, partial(self._of_quantising, given, product, last)

    def _before(self, node: OnnxNode, wanted: Set[str], passed: Set[str]) -> OnnxNode | None:
        """The node of a wanted kind that gives this one its only computed input."""
        while True:
            names = [name for name in node.inputs if name in self._varying]
            if len(names) != 1 or (found := self._producers.get(names[0])) is None:
                return None
            if (node := found).operator not in passed:
                return node if node.operator in wanted else None

    def _dequantiser(self, name: str) -> OnnxNode | None:
        node = self._producers.get(name)
        if node is not None and node.operator in _PASSED:
            return self._dequantiser(node.inputs[0])
        return node if node is not None and node.operator in _DEQUANTISE else None

    def _of_fusing_sums(
        self,
        given: OnnxNode,
        product: OnnxNode,
        last: OnnxNode,
        result: Signal,
        values: Mapping[str, Any],
    ) -> AffineRows:
        """A product of 8-bit levels with a bias of 32-bit levels becomes one integer sum."""
        name, no_error = last.inputs[-1], AffineRows.zeros(len(result.table))
        name = last.inputs[0] if name in self._varying else name
        weights, bias = self._dequantiser(product.inputs[1]), self._dequantiser(name)
        if weights is None or bias is None or not self._varying.isdisjoint([name, *weights.inputs]):
            return no_error
        levels = values[bias.inputs[0]]
        is_narrow = values[weights.inputs[0]].dtype.itemsize == 1
        if levels.dtype != np.int32 or not is_narrow or not (input_step := _step(given, values)):
            return no_error
        reach = reach_of(as_floats(values[product.inputs[1]]), _weights_axis(product), input_step)
        steps, levels, real = (
            as_floats(x).ravel() for x in (values[weights.inputs[1]], levels, values[name])
        )
        if not {steps.size, levels.size, real.size} <= {1, reach.size}:
            return no_error  # Scales by block, or a bias by position. Neither is fused.
        sums = IntegerSum(input_step * steps, reach, levels, real)
        return _by_channel(sums.error, product, result)

    def _of_quantising(
        self,
        given: OnnxNode,
        product: OnnxNode,
        last: OnnxNode,
        result: Signal,
        values: Mapping[str, Any],
    ) -> AffineRows:
        """Between two quantisers, real weights are rounded to 8 bits, and real biases to the
        product of the weights' step and the input's. So it is for a layer that was left out when
        the model was quantised.
        """
        rows, weights = result.table.table, product.inputs[product.inputs[0] in self._varying]
        gain, terms = max(1.0, abs(product.attributes.get("alpha", 1.0))), {}
        if (stored := self._dequantiser(weights)) is not None:
            half_step = gain * _step(stored, values) / 2
            finest = float(np.abs(values[stored.inputs[1]]).min())
        else:
            sizes = {source: np.abs(dense(term)) for source, term in rows.terms.items()}
            largest = max(x.max() for x in [gain * np.abs(values[weights]), *sizes.values()])
            half_step = HALF_A_LEVEL * float(largest)
            terms = {source: np.minimum(x, half_step) for source, x in sizes.items()}
            finest = min(x.max() for x in [np.abs(values[weights]), *sizes.values()]) / WIDEST_SPAN
        biases = product.inputs[2:] if last is product else last.inputs
        is_real = any(x and x not in self._varying and not self._dequantiser(x) for x in biases)
        input_step, bias = _step(given, values) * (is_real or bool(terms)), np.abs(rows.offset)
        # A bias that takes half of int32 may be cut off there, and the sum may wrap around.
        may_wrap = (bias > END / 2 * finest * input_step) & (input_step > 0)
        error = np.where(may_wrap, _WRAPPED * bias, np.minimum(bias, half_step * input_step))
        return AffineRows(terms, error)


def _of_fused_sums(node: OnnxNode, result: Signal, values: Mapping[str, Any]) -> AffineRows:
    """Behind the node's own rounding, any error may grow by a step."""
    place = _FUSED_BIAS[node.operator]
    levels, scales, zeros, bias = (values[x] for x in (*node.inputs[3:6], node.inputs[place]))
    if isinstance(levels, Signal) or isinstance(bias, Signal):
        return AffineRows.zeros(len(result.table))
    input_step = _step(node, values) * abs(node.attributes.get("alpha", 1.0))
    axis, steps = _weights_axis(node), input_step * as_floats(scales).ravel()
    weights = dequantised(levels, scales, 0 if zeros is None else zeros, {"axis": axis})
    reach, bias = reach_of(as_floats(weights), axis, input_step), as_floats(bias)
    error = IntegerSum(steps, reach, bias, steps * bias).error
    error = error + (error > 0) * (result.step if isinstance(result, Levels) else 0.0)
    return _by_channel(error.reshape(-1, reach.size).max(axis=0), node, result)


def _weights_axis(product: OnnxNode) -> int:
    """The one that runs over the result's channels."""
    return 0 if "Conv" in product.operator or product.attributes.get("transB") else -1


def _by_channel(errors: Floats, product: OnnxNode, result: Signal) -> AffineRows:
    is_first = "Conv" in product.operator and not product.attributes.get("channels_last")
    rows = np.moveaxis(result.rows, 1 if is_first else -1, -1)
    found = np.zeros(len(result.table))
    # After a reshape the channels may lie anywhere.
    by_entry = errors if rows.shape[-1] == len(errors) else errors.max()
    np.maximum.at(found, rows.ravel(), np.broadcast_to(by_entry, rows.shape).ravel())
    return AffineRows({}, found)


def _of_merging(
    first: OnnxNode, second: OnnxNode, result: Signal, values: Mapping[str, Any]
) -> AffineRows:
    """Two quantisers in a row become one, with no longer a step than either. Each of the three is
    within half a step of the same clip.
    """
    grids = [
        [np.ravel(values[x]).tolist() for x in node.inputs[1:] if x] for node in (first, second)
    ]
    steps = _step(first, values), _step(second, values)
    error = (sum(steps) + min(steps)) / 2 * (grids[0] != grids[1])
    return AffineRows({}, np.full(len(result.table), error))


def _step(node: OnnxNode, values: Mapping[str, Any]) -> float:
    """The longest. Zero for a dynamic one, which is never fused in these ways."""
    scale = values[node.inputs[1]]
    return 0.0 if isinstance(scale, Signal) else float(np.abs(scale).max())
