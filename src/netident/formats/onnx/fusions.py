"""Where onnxruntime's optimiser rounds more than a quantised file says, and by how much.

Its versions differ and it can be switched off, so these are errors that a bound must allow for,
and no part of the function.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from netident.formats.onnx.compounds import MICROSOFT
from netident.formats.onnx.nodes import OnnxNode
from netident.formats.tracing import Signal
from netident.formats.tracing.runtime_errors import HALF_A_LEVEL
from netident.formats.tracing.table import AffineRows, dense

_Errors: TypeAlias = Callable[[AffineRows, Mapping[str, Any]], AffineRows]
"""From a node's result and the tensors so far: weights on magnitudes, which bound its error."""

_QUANTISE = {"QuantizeLinear", f"{MICROSOFT}QuantizeLinear"}
_DEQUANTISE = {"DequantizeLinear", f"{MICROSOFT}DequantizeLinear"}
_PRODUCTS = {"Gemm", "MatMul", "Conv"}
_FOLDED = {"Add", "Mul", "BatchNormalization"}
"""With constants, these are first folded into the product before them."""
_PASSED = {"Identity", "Dropout", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice"}
"""These are removed, or a quantiser is moved across them."""
_CLIPS = {"Relu", "Clip"}
"""These become part of the quantiser after them."""


class Fusions:
    """Of the nodes of one graph, which are in running order."""

    def __init__(self, nodes: Sequence[OnnxNode], inputs: Set[str]) -> None:
        self._producers = {name: node for node in nodes for name in node.outputs}
        self._varying = set(inputs)
        for node in nodes:
            if node.operator != "Shape" and not self._varying.isdisjoint(node.inputs):
                self._varying.update(filter(None, node.outputs))
        self._errors = dict(pair for node in nodes for pair in self._ending_at(node))

    def applied(self, node: OnnxNode, result: Any, values: Mapping[str, Any]) -> Any:
        """The node's result, with what fusing can add to it."""
        if node not in self._errors or type(result) is not Signal:
            return result
        errors = self._errors[node](result.table.table, values)
        return replace(result, table=result.table.run_with(errors))

    def _ending_at(self, node: OnnxNode) -> Iterator[tuple[OnnxNode, _Errors]]:
        if node.operator in _DEQUANTISE and (own := self._before(node, _QUANTISE, _PASSED)):
            earlier = self._before(own, _DEQUANTISE, _PASSED | _CLIPS)
            if earlier and self._before(earlier, _QUANTISE, _PASSED):
                yield node, partial(_of_merging, earlier, own)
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

    def _of_quantising(
        self,
        given: OnnxNode,
        product: OnnxNode,
        last: OnnxNode,
        rows: AffineRows,
        values: Mapping[str, Any],
    ) -> AffineRows:
        """Between two quantisers, real weights are rounded to 8 bits, and real biases to the
        product of the weights' step and the input's. So it is for a layer that was left out when
        the model was quantised.
        """
        weights = product.inputs[product.inputs[0] in self._varying]
        gain, terms = max(1.0, abs(product.attributes.get("alpha", 1.0))), {}
        if (stored := self._dequantiser(weights)) is not None:
            half_step = gain * _step(stored, values) / 2
        else:
            sizes = {source: np.abs(dense(term)) for source, term in rows.terms.items()}
            largest = max(x.max() for x in [gain * np.abs(values[weights]), *sizes.values()])
            half_step = HALF_A_LEVEL * float(largest)
            terms = {source: np.minimum(x, half_step) for source, x in sizes.items()}
        biases = product.inputs[2:] if last is product else last.inputs
        is_real = any(x and x not in self._varying and not self._dequantiser(x) for x in biases)
        error = half_step * _step(given, values) * (is_real or bool(terms))
        return AffineRows(terms, np.minimum(np.abs(rows.offset), error))


def _of_merging(
    first: OnnxNode, second: OnnxNode, rows: AffineRows, values: Mapping[str, Any]
) -> AffineRows:
    """Two quantisers in a row become one, with no longer a step than either. Each of the three is
    within half a step of the same clip.
    """
    grids = [
        [np.ravel(values[x]).tolist() for x in node.inputs[1:] if x] for node in (first, second)
    ]
    steps = _step(first, values), _step(second, values)
    error = (sum(steps) + min(steps)) / 2 * (grids[0] != grids[1])
    return AffineRows({}, np.full(len(rows), error))


def _step(node: OnnxNode, values: Mapping[str, Any]) -> float:
    """The longest. Zero for a dynamic one, which is never fused in these ways."""
    scale = values[node.inputs[1]]
    return 0.0 if isinstance(scale, Signal) else float(np.abs(scale).max())
