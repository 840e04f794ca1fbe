"""The numbers in an ONNX graph that state sizes, after channels are taken out of its tensors."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from itertools import count, pairwise
from typing import TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from netident.arrays import Bools
from netident.formats.onnx.whole.stored import Store

KeptIndices: TypeAlias = Callable[[str], list[Bools] | None]
"""For a tensor's name, which indices stay along each of its axes. None if that is not known."""

_PASSING = {"Identity": 0, "Cast": 0, "Unsqueeze": 0, "Reshape": 0, "Where": 2}
"""The input through which a list of sizes passes. Exporters use `Where` to replace each -1."""
_ENTRYWISE = "Add", "Sub", "Mul", "Div", "Where"
_COUNTS = {"Conv": "group", "ConvTranspose": "group", "GroupNormalization": "num_groups"}
_HEADS = ("num_heads", "q_num_heads", "kv_num_heads")


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (x for node in graph.node for x in node.attribute):
        for inner in (*[attribute.g] * attribute.HasField("g"), *attribute.graphs):
            yield from _graphs(inner)


def _uses(graph: onnx.GraphProto) -> Counter[str]:
    graphs = list(_graphs(graph))
    read = Counter(name for own in graphs for node in own.node for name in node.input)
    return read + Counter(x.name for own in graphs for x in own.output)


class _Names:
    """Short names that the graph does not have yet."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._taken = set(_uses(graph))
        for own in _graphs(graph):
            self._taken.update(x.name for x in (*own.initializer, *own.input))
            self._taken.update(name for node in own.node for name in (node.name, *node.output))

    def like(self, name: str) -> str:
        found = next(x for x in (f"{name}_{k}" for k in count(1)) if x not in self._taken)
        self._taken.add(found)
        return found


def unshare_vectors(graph: onnx.GraphProto) -> dict[str, str]:
    """Give each reader of a stored vector a copy of its own, and return each copy's original.

    Exporters store equal tensors once, such as zero biases, though they belong to other channels.
    """
    listed = {x.name for x in graph.input} | {x.name for x in graph.output}
    vectors = {
        x.name: x
        for x in graph.initializer
        if sum(n > 1 for n in x.dims) == 1 and _is_real(x) and x.name not in listed
    }
    uses, plain = _uses(graph), Counter(name for node in graph.node for name in node.input)
    aliases = {
        node.output[0]: node.input[0]
        for node in graph.node
        if node.op_type == "Identity" and node.input[0] in vectors
        if uses[node.output[0]] == plain[node.output[0]]
    }
    _drop(graph, set(aliases))
    names, copies, seen = _Names(graph), {}, set()
    for node in graph.node:
        for place, given in enumerate(node.input):
            if (name := aliases.get(given, given)) in vectors and (name in seen or given != name):
                copy = graph.initializer.add()
                copy.CopyFrom(vectors[name])
                copy.name = node.input[place] = given if given not in seen else names.like(given)
                copies[copy.name] = name
            seen.add(given)
    return copies


def share_again(
    graph: onnx.GraphProto, copies: Mapping[str, str], arrays: Mapping[str, np.ndarray]
) -> None:
    """Undo `unshare_vectors` for the copies that are still equal, given the new `arrays`."""
    firsts: dict[tuple[str, bytes | None], str] = {}
    replaced = {}
    for name, original in ({x: x for x in copies.values()} | dict(copies)).items():
        content = arrays[name].tobytes() if name in arrays else None
        if (first := firsts.setdefault((original, content), name)) != name:
            replaced[name] = first
    for node in graph.node:
        node.input[:] = [replaced.get(name, name) for name in node.input]
    used = _uses(graph)
    _drop(graph, {name for name in (*copies, *copies.values()) if not used[name]})


def _is_real(tensor: onnx.TensorProto) -> bool:
    return "float" in helper.tensor_dtype_to_np_dtype(tensor.data_type).name


def _drop(graph: onnx.GraphProto, names: set[str]) -> None:
    for field in (graph.initializer, graph.value_info, graph.input):
        for place in reversed(range(len(field))):
            if field[place].name in names:
                del field[place]
    for place in reversed(range(len(graph.node))):
        if graph.node[place].output and set(graph.node[place].output) <= names:
            del graph.node[place]


def forget_shapes(graph: onnx.GraphProto, names: Container[str]) -> None:
    """Drop what the graph records of these tensors, which a runtime then infers."""
    for place in reversed(range(len(graph.value_info))):
        if graph.value_info[place].name in names:
            del graph.value_info[place]


def resize(graph: onnx.GraphProto, kept: KeptIndices, store: Store) -> None:
    """Update shapes, slices, group counts and recorded sizes, but not the stored tensors."""
    _Resizing(graph, kept, store).run()


class _Resizing:
    def __init__(self, graph: onnx.GraphProto, kept: KeptIndices, store: Store) -> None:
        self._graph, self._kept, self._store = graph, kept, store
        self._names, self._before = _Names(graph), _uses(graph)
        self._makers = {name: node for node in graph.node for name in node.output}
        self._stored = {x.name: x for x in graph.initializer}
        self._added: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self._made: dict[tuple[str, tuple[tuple[int, int], ...]], str] = {}
        self._reader = ""

    def run(self) -> None:
        graph = self._graph
        for node in graph.node:
            self._reader = node.output[0] if node.output else ""
            source, result = (self._kept(x[0]) if x else None for x in (node.input, node.output))
            if source is None or result is None or all(x.all() for x in (*source, *result)):
                continue
            if node.op_type in ("Reshape", "Expand"):
                sizes = {k - len(result): int(x.sum()) for k, x in enumerate(result) if not x.all()}
                self._set_input(node, 1, sizes)
            elif node.op_type == "Split":
                self._split(node)
            elif node.op_type == "Slice":
                self._slice(node, source)
            elif node.op_type in _ENTRYWISE:
                self._refill(node, result)
            else:
                self._counts(node, source)
        if self._added:
            nodes = [x for node in graph.node for x in (*self._added[node.output[0]], node)]
            graph.ClearField("node")
            graph.node.extend(nodes)
        self._drop_orphans()
        for info in (*graph.value_info, *graph.input):
            masks = self._kept(info.name) or ()
            for axis, mask in zip(info.type.tensor_type.shape.dim, masks, strict=False):
                if not mask.all():
                    axis.dim_value = int(mask.sum())

    def _drop_orphans(self) -> None:
        while orphans := set(self._before) - set(uses := _uses(self._graph)):
            _drop(self._graph, orphans)
            self._before = uses

    def _refill(self, node: onnx.NodeProto, result: list[Bools]) -> None:
        """An operand that is filled with one number, as T5's zero bias is, states its shape."""
        for place, name in enumerate(node.input):
            if (maker := self._makers.get(name)) is None or maker.op_type != "ConstantOfShape":
                continue
            sizes = {k - len(result): int(x.sum()) for k, x in enumerate(result) if not x.all()}
            shape = self._with_sizes(maker.input[0], sizes, any_sign=False)
            node.input[place] = self._copy(maker, [shape])

    def _split(self, node: onnx.NodeProto) -> None:
        axis = next((x.i for x in node.attribute if x.name == "axis"), 0)
        parts = [self._kept(name) for name in node.output]
        sizes = {k - len(parts): int(x[axis].sum()) for k, x in enumerate(parts) if x is not None}
        self._set_input(node, 1, sizes)
        for attribute in (x for x in node.attribute if x.name == "split"):
            for place, size in sizes.items():
                attribute.ints[place] = size

    def _slice(self, node: onnx.NodeProto, masks: list[Bools]) -> None:
        given = [self._numbers(x) if x else None for x in (*node.input, "", "", "")[1:4]]
        for place, ends in enumerate(given[:2], start=1):
            if ends is not None:
                axes = range(len(ends)) if given[2] is None else given[2].tolist()
                moved = {
                    k - len(ends): int(masks[axis][:n].sum() if n >= 0 else -masks[axis][n:].sum())
                    for k, (axis, n) in enumerate(zip(axes, ends.tolist(), strict=True))
                    if not masks[axis].all()
                }
                self._set_input(node, place, moved, any_sign=True)

    def _counts(self, node: onnx.NodeProto, masks: list[Bools]) -> None:
        """A group or a head goes with all of its channels."""
        for attribute in node.attribute:
            if attribute.name == _COUNTS.get(node.op_type):
                own = masks[1]
            elif attribute.name in _HEADS and attribute.i:
                keys = self._kept(node.input[1]) if attribute.name == "kv_num_heads" else None
                own = (keys or masks)[-1 if len(masks) == 3 else 1]
            else:
                continue
            edges = np.linspace(0, len(own), attribute.i + 1).astype(int)
            attribute.i = sum(bool(own[start:stop].any()) for start, stop in pairwise(edges))

    def _numbers(self, name: str) -> np.ndarray | None:
        if name in self._stored:
            return self._store.array(self._stored[name])
        if (node := self._makers.get(name)) is not None and node.op_type == "Constant":
            value = helper.get_attribute_value(node.attribute[0])
            return (
                self._store.array(value) if isinstance(value, onnx.TensorProto) else np.array(value)
            )
        return None

    def _length(self, name: str) -> int | None:
        """Of a list of sizes, where its spelling shows that."""
        if (numbers := self._numbers(name)) is not None:
            return numbers.size
        if (node := self._makers.get(name)) is None:
            return None
        if node.op_type == "Shape":
            ends = {x.name: x.i for x in node.attribute}
            masks = self._kept(node.input[0])
            return (masks and len(masks[ends.get("start") : ends.get("end")])) or None
        if node.op_type == "Slice":
            start, stop = (self._numbers(x) for x in node.input[1:3])
            if start is None or stop is None or (whole := self._length(node.input[0])) is None:
                return None
            return len(range(whole)[start.item() : stop.item()])
        return 1 if node.op_type in ("Unsqueeze", "Reshape") else None

    def _set_input(
        self, node: onnx.NodeProto, place: int, sizes: Mapping[int, int], *, any_sign: bool = False
    ) -> None:
        if place < len(node.input) and sizes:
            node.input[place] = self._with_sizes(node.input[place], sizes, any_sign)

    def _with_sizes(self, name: str, sizes: Mapping[int, int], any_sign: bool) -> str:
        """The name of a list like this one, with other entries at these places from its end.

        Entries that are computed from a tensor's shape, or left to be inferred, adapt unaided.
        """
        key = name, tuple(sizes.items())
        if key not in self._made:
            self._made[key] = name
            if (numbers := self._numbers(name)) is not None:
                new = numbers.copy()
                for place, size in sizes.items():
                    if -place <= new.size and (any_sign or new.flat[place] > 1):
                        new.flat[place] = size
                if (new != numbers).any():
                    self._made[key] = self._constant(name, new)
            elif (node := self._makers.get(name)) is not None:
                self._made[key] = self._recomputed(node, sizes, any_sign)
        return self._made[key]

    def _recomputed(self, node: onnx.NodeProto, sizes: Mapping[int, int], any_sign: bool) -> str:
        inputs = list(node.input)
        if (place := _PASSING.get(node.op_type)) is not None:
            inputs[place] = self._with_sizes(inputs[place], sizes, any_sign)
        elif node.op_type == "Concat":
            after = 0
            for place in reversed(range(len(inputs))):
                if (length := self._length(inputs[place])) is None:
                    break
                if own := {k + after: n for k, n in sizes.items() if -length <= k + after < 0}:
                    inputs[place] = self._with_sizes(inputs[place], own, any_sign)
                after += length
        return self._copy(node, inputs)

    def _copy(self, node: onnx.NodeProto, inputs: list[str]) -> str:
        """The output of this node on other inputs. Other readers may still need the old one."""
        if inputs == list(node.input):
            return node.output[0]
        copy = helper.make_node(node.op_type, inputs, [self._names.like("size")])
        copy.attribute.extend(node.attribute)
        self._added[self._reader].append(copy)
        return copy.output[0]

    def _constant(self, old: str, numbers: np.ndarray) -> str:
        name = self._names.like("size")
        if old in self._stored and old not in {x.name for x in self._graph.input}:
            self._graph.initializer.append(numpy_helper.from_array(numbers, name))
        else:
            value = numpy_helper.from_array(numbers)
            self._added[self._reader].append(helper.make_node("Constant", [], [name], value=value))
        return name
