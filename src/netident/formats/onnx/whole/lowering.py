"""Walking an ONNX graph at given input shapes, through its subgraphs, into a program."""

import hashlib
import math
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx

from netident.errors import InputError
from netident.formats.limits import MAX_MADE, MAX_MADE_CONSTANTS, MAX_NESTING, MAX_STEPS, check_size
from netident.formats.onnx.compounds import COMPOUNDS, Compound, UnsupportedError
from netident.formats.onnx.nodes import OnnxNode, needed_for, operator_of, producers_of, value_of
from netident.formats.onnx.opsets import check_version
from netident.formats.onnx.tensors import initializers
from netident.formats.onnx.whole import fused, movement, quantised, runtime  # noqa: F401 (rules)
from netident.formats.onnx.whole.arithmetic import target_type
from netident.formats.onnx.whole.call import RULES, Call, Held, Typed
from netident.formats.onnx.whole.stored import Store
from netident.model import Builder, Value, Weight
from netident.model.program import kind_of

_LARGEST_WHOLE = 2.0**62
"""The end of an open slice is the largest int64, which float64 rounds out of range."""


Bindings: TypeAlias = MutableMapping[str, Typed]


class SortedGraph:
    """The nodes that a graph's outputs need, in order, and its stored tensors."""

    def __init__(
        self, proto: onnx.GraphProto, nodes: Sequence[onnx.NodeProto], store: Store, key: str = ""
    ) -> None:
        check_size([key.count("/")], MAX_NESTING, "the nesting of its subgraphs")
        self.stored = {x: store.get(f"{key}:{x}", x, t) for x, t in initializers(proto).items()}
        self.inputs = [x.name for x in proto.input if key or x.name not in self.stored]
        self.outputs = [x.name for x in proto.output]
        self.protos: dict[OnnxNode, onnx.NodeProto] = {}
        for number, own in enumerate(nodes):
            attributes = {x.name: _attribute(x, store, f"{key}/{number}") for x in own.attribute}
            if operator_of(own) == "Constant":
                ((kind, value),) = attributes.items()
                if kind.endswith("value"):
                    tensor = onnx.helper.get_attribute_value(own.attribute[0])
                    value = store.get(f"{key}/{number}", own.name or own.output[0], tensor)
                else:
                    value = np.array(value, np.float32 if "float" in kind else None)
                self.stored[own.output[0]] = value
                continue
            inner = (x for x in attributes.values() if isinstance(x, SortedGraph))
            reads = *own.input, *dict.fromkeys(name for x in inner for name in x.captured)
            self.protos[
                OnnxNode(operator_of(own), own.name, reads, tuple(own.output), attributes)
            ] = own
        given = dict.fromkeys([*self.inputs, *self.stored])
        producers = producers_of(list(self.protos), given)
        self.nodes = needed_for(self.outputs, producers)
        read = [*self.outputs, *(name for node in self.protos for name in node.inputs)]
        self.captured: list[str] = [
            x for x in dict.fromkeys(read) if x and x not in producers and x not in given
        ]


def _attribute(proto: onnx.AttributeProto, store: Store, key: str) -> Any:
    value = value_of(proto)
    if isinstance(value, onnx.GraphProto):
        return SortedGraph(value, value.node, store, f"{key}.{proto.name}")
    if isinstance(value, onnx.TensorProto) and list(value.dims) in ([], [1]):
        return store.array(value)
    return value


def _result_type(call: Call, x: Value) -> np.dtype:
    if call.operator.startswith("Cast"):
        return target_type(call)
    if call.operator == "ConstantOfShape":
        return call.get("value", np.zeros(1, np.float32)).dtype
    is_index = call.operator in ("ArgMax", "ArgMin", "TopK") and x.kind == "int"
    fitting = (t for t in call.types if t is not None and kind_of(t) == x.kind and not is_index)
    return next(fitting, np.dtype({"bool": "?", "int": "int64", "float": "float32"}[x.kind]))


class Lowering:
    def __init__(self, b: Builder, opsets: dict[str, int], runners: dict[object, Any]) -> None:
        """
        Args:
            runners: Kept between calls, for the operators that have no rule.
        """
        self.b, self.opsets, self.runners = b, opsets, runners
        self._constants = 0

    def walk(
        self, graph: SortedGraph, inputs: Sequence[Typed], outer: Mapping[str, Typed]
    ) -> list[Typed]:
        scope: Bindings = ChainMap(dict(zip(graph.inputs, inputs, strict=False)), outer)  # type: ignore[arg-type]
        for name, stored in graph.stored.items():
            if isinstance(stored, Weight):
                self.b.name = name
                scope[name] = Typed(self.b.weight(stored), stored.read().dtype)
            else:
                scope[name] = Typed(stored, stored.dtype)
        for node in graph.nodes:
            try:
                results = self._node(node, graph.protos[node], scope)
            except InputError:
                raise
            except (ValueError, LookupError, TypeError, ArithmeticError, AttributeError) as error:
                raise InputError(f"{node} does not fit its inputs: {error}.") from error
            scope.update(zip(node.outputs, results, strict=False))
        return [scope[name] for name in graph.outputs]

    def _node(self, node: OnnxNode, proto: onnx.NodeProto, scope: Bindings) -> list[Typed]:
        self.b.name = node.name or node.outputs[0]
        given = [scope[name] if name else Typed(None, None) for name in proto.input]
        if node.operator == "If":
            return self._branch(node, given[0], scope)
        if node.operator == "Loop":
            return self._loop(node.attributes["body"], given, scope)
        if node.operator == "Scan" and self.opsets[""] > 8:
            return self._scan(node.attributes, given, scope)
        try:
            if not self._is_known_version(node):
                raise UnsupportedError
            return self._apply(node.operator, given, node.attributes, node.outputs)
        except UnsupportedError:
            return self._opaque(node, proto, scope)

    def _apply(
        self,
        operator: str,
        given: Sequence[Typed],
        attributes: Mapping[str, Any],
        outputs: Sequence[str] = (),
    ) -> list[Typed]:
        held, types = [x.held for x in given], [x.dtype for x in given]
        call = Call(self.b, operator, self.opsets[""], held, types, attributes, outputs)
        call.require(all(x is None or x.kind not in "OUc" for x in types))
        if operator in COMPOUNDS:
            inputs = [None if x.held is None else x for x in given]
            found = COMPOUNDS[operator](Compound(inputs, attributes, self._part, call.numbers))
        else:
            call.require(operator in RULES)
            found = RULES[operator](call)
        is_literal = all(x is None or isinstance(x, np.ndarray) for x in held)
        results = found if type(found) is tuple else (found,)
        call.require(not any(outputs[len(results) :]))
        return [self._typed(call, x, is_literal) for x in results]

    def _part(self, operator: str, /, *inputs: Any, **attributes: Any) -> Any:
        """One of the operators that make up a compound one."""
        given = [x if isinstance(x, Typed) else Typed(x, getattr(x, "dtype", None)) for x in inputs]
        first, *others = self._apply(operator, given, attributes)
        return (first, *others) if others else first

    def _is_known_version(self, node: OnnxNode) -> bool:
        try:
            check_version(node, self.opsets)
        except InputError:
            return False
        return True

    def _typed(self, call: Call, x: "Held | Typed", is_literal: bool) -> Typed:
        x, dtype = x if isinstance(x, Typed) else (x, None)
        if isinstance(x, Value | np.ndarray):
            check_size(x.shape, MAX_MADE, f'the result of "{self.b.name}"')
            self._constants += math.prod(x.shape) * is_literal
            check_size([self._constants], MAX_MADE_CONSTANTS, "the constants that it computes")
        if not isinstance(x, Value):
            types = (each for each in call.types if each is not None)
            return Typed(x, x.dtype if isinstance(x, np.ndarray) else next(types, None))
        dtype = _result_type(call, x) if dtype is None else dtype
        if not is_literal:
            return Typed(x, dtype)
        # Rounded as the runtime rounds it: which bucket a position falls in can depend on that.
        numbers = self.b.at_example(x)
        if x.kind == "int":
            numbers = np.clip(np.rint(numbers), -_LARGEST_WHOLE, _LARGEST_WHOLE).astype(np.int64)
        return Typed(np.asarray(numbers).astype(dtype), dtype)

    def _branch(self, node: OnnxNode, condition: Typed, scope: Bindings) -> list[Typed]:
        b, test = self.b, self._value(condition)
        branches = node.attributes["then_branch"], node.attributes["else_branch"]
        if test.varies:
            # With both branches in the program, one run covers both.
            try:
                pairs = list(zip(*(self.walk(x, [], scope) for x in branches), strict=True))
                values = [[*map(self._value, pair)] for pair in pairs]
            except (InputError, TypeError, ValueError):
                values = []
            b.name = node.name or node.outputs[0]
            if values and all(x.shape == y.shape for x, y in values):
                chosen = (b.where(b.reshape(test, ()), x, y) for x, y in values)
                return [Typed(x, pair[0].dtype) for x, pair in zip(chosen, pairs, strict=True)]
        return self.walk(branches[0 if b.guard(test).item() else 1], [], scope)

    def _loop(self, body: SortedGraph, given: Sequence[Typed], scope: Bindings) -> list[Typed]:
        b, (limit, going, *carried) = self.b, given
        count = np.inf if limit.held is None else b.guard(self._value(limit)).item()
        if not (is_tested := going.held is not None):
            going = Typed(np.array(True), np.dtype(bool))
        turns: list[list[Typed]] = []
        while len(turns) < count and (not is_tested or b.guard(self._value(going)).item()):
            check_size([len(turns)], MAX_STEPS, "the number of turns of a loop")
            turn = Typed(np.array(len(turns)), np.dtype("int64"))
            going, *results = self.walk(body, [turn, going, *carried], scope)
            carried, scanned = results[: len(carried)], results[len(carried) :]
            turns.append(scanned)
        return [*carried, *(self._stacked(parts) for parts in zip(*turns, strict=True))]

    def _stacked(self, parts: Sequence[Typed], axis: int = 0) -> Typed:
        b = self.b
        stacked = b.concat([b.reshape(x, (1, *x.shape)) for x in map(self._value, parts)], 0)
        return Typed(b.moveaxis(stacked, 0, axis), parts[0].dtype)

    def _scan(
        self, settings: Mapping[str, Any], given: Sequence[Typed], scope: Bindings
    ) -> list[Typed]:
        count = len(given) - settings["num_scan_inputs"]
        carried, scanned, turns = list(given[:count]), given[count:], []

        def setting(name: str, place: int) -> int:
            return settings[name][place] if name in settings else 0

        axes = [setting("scan_input_axes", k) for k in range(len(scanned))]
        for turn in range(self._value(scanned[0]).shape[axes[0]]):
            places = [
                ~turn if setting("scan_input_directions", k) else turn for k in range(len(axes))
            ]
            parts = [
                Typed(self.b.take(self._value(x), place, axis), x.dtype)
                for x, place, axis in zip(scanned, places, axes, strict=True)
            ]
            results = self.walk(settings["body"], [*carried, *parts], scope)
            carried = results[:count]
            turns.append(results[count:])
        for k, column in enumerate(zip(*turns, strict=True)):
            step = -1 if setting("scan_output_directions", k) else 1
            carried.append(self._stacked(column[::step], setting("scan_output_axes", k)))
        return carried

    def _value(self, x: Typed) -> Value:
        if x.held is None or isinstance(x.held, list):
            raise TypeError("a tensor of numbers is needed")
        return self.b.value(x.held)

    def _opaque(self, node: OnnxNode, proto: onnx.NodeProto, scope: Bindings) -> list[Typed]:
        """Run it alone, in its own types."""
        b, given = self.b, {name: scope[name] for name in node.inputs if name}
        if any(isinstance(x.held, list) for x in given.values()):
            raise InputError(f"{node} takes a sequence, which netident cannot follow there.")
        values = {x: held for x, (held, _) in given.items() if isinstance(held, Value)}
        fixed = {x: held for x, (held, _) in given.items() if isinstance(held, np.ndarray)}
        first = fixed | {x: b.at_example(v).astype(given[x].dtype) for x, v in values.items()}
        for shape in runtime.result_shapes(proto, first, self.opsets):
            check_size(shape, MAX_MADE, f'the result of "{b.name}"')
        if node not in self.runners:
            self.runners[node] = runtime.of_node(proto, first, self.opsets)
        runner = self.runners[node]
        try:
            results = runner(first)
        except Exception as error:
            raise InputError(f"{node} cannot be run: {str(error)[:300]}") from error
        settings = hashlib.sha256(str([bool(x) for x in proto.input]).encode())
        for attribute in sorted(proto.attribute, key=lambda x: x.name):
            settings.update(attribute.SerializeToString(deterministic=True))
        for x in fixed.values():
            settings.update(str(x.tolist()).encode())

        def result(number: int, name: str) -> Typed:
            sample = results.get(name)
            if not isinstance(sample, np.ndarray | np.generic) or sample.dtype.kind in "OUc":
                return Typed(None, None)
            if not values:
                return Typed(np.asarray(sample), sample.dtype)

            def function(*arrays: np.ndarray) -> np.ndarray:
                feeds = {
                    x: np.asarray(v).astype(given[x].dtype)
                    for x, v in zip(values, arrays, strict=True)
                }
                try:
                    return np.asarray(runner(fixed | feeds)[name]).reshape(sample.shape)
                except Exception:  # At other values it fails, or gives another shape.
                    return np.full(sample.shape, np.nan)

            label = f"{node.operator} (result {number}, settings {settings.hexdigest()[:16]})"
            made = b.opaque(
                label, function, [*values.values()], sample.shape, kind_of(sample.dtype)
            )
            return Typed(made, sample.dtype)

        return [result(*pair) for pair in enumerate(node.outputs)]
