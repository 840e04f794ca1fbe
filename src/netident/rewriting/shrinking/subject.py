"""The model that `inspect` or `reduce` is given, and whether it is best read as dense layers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netident import formats
from netident.errors import InputError
from netident.formats.examples import tidied
from netident.formats.failures import reading
from netident.formats.offsets import has_folded_offset
from netident.network import Network
from netident.parallel import Progress
from netident.routing.sides import Reader, Side

if TYPE_CHECKING:
    import onnx

    from netident.rewriting.editable import Editable


@dataclass(frozen=True, eq=False)
class Subject:
    side: Side
    example: Any

    @staticmethod
    def of(source: Any, example: Any, read: Reader = formats.load, name: str = "") -> Subject:
        label = name or (
            "the ONNX model" if hasattr(source, "ir_version") else type(source).__name__
        )
        return Subject(Side.of(source, read, label), None if example is None else tidied(example))

    @property
    def can_be_rewritten(self) -> bool:
        side = self.side
        return side.kind in ("module", "onnx") or (
            side.kind == "folder" and side.is_more_than_a_chain
        )

    def open(self, progress: Progress) -> Editable:
        from netident.rewriting.editable import open_editable

        progress(f"Opening {self.side.name}")
        return open_editable(self.side, self.example)

    @cached_property
    def network(self) -> Network:
        if self.side.kind == "module":
            return self.side.module_as_network(self.example, None)
        if self.side.kind == "state":
            raise InputError(
                "A state dict does not say how its tensors are wired. Pass the module."
            )
        return self.side.network

    @cached_property
    def _proto(self) -> onnx.ModelProto | None:
        if self.side.kind != "onnx":
            return None
        from netident.formats.onnx.contents import read_proto

        with reading(Path(self.side.name)):
            return read_proto(self.side.source)

    @cached_property
    def stored_parameters(self) -> int | None:
        """What the model really holds, if reading it as dense layers may change that."""
        if self.side.kind == "module":
            return sum(x.numel() for x in self.side.source.parameters())
        if self._proto is None:
            return None
        from netident.formats.onnx.contents import stored_parameters

        return stored_parameters(self._proto)

    @property
    def is_stored_in_16_bits(self) -> bool:
        """Of a file of tensors. Its first matrix tells."""
        with formats.open_tensors(self.side.source) as stored:
            first = next((name for name, shape in stored.shapes.items() if len(shape) == 2), None)
            return first is not None and stored.whole(first).itemsize == 2

    @property
    def is_unrolled(self) -> bool:
        """Whether its dense layers have more weights than it stores, as a convolution's do."""
        blocks = (x for layer in self.network.layers for x in layer.weights.values())
        return (
            self.stored_parameters is not None
            and sum(x.size for x in blocks) > self.stored_parameters
        )

    @cached_property
    def is_more_than_dense(self) -> bool:
        if self._proto is None:
            return self.can_be_rewritten and self.side.kind != "onnx"
        # Unrolling these can take gigabytes, only to show that it should not be done.
        if any(map(_slides, self._proto.graph.node)):
            return True
        return not self.has_a_network or self.is_unrolled

    @cached_property
    def has_a_network(self) -> bool:
        try:
            return not self.network.is_quantised
        except InputError:
            return False

    @property
    def keeps_its_form_as_network(self) -> bool:
        """Whether writing its dense layers gives back its own architecture and types."""
        if self.is_more_than_dense or self._proto is None:
            return not self.is_more_than_dense
        from netident.formats.onnx.contents import stored_types

        has_norm = any(x.op_type == "BatchNormalization" for x in self._proto.graph.node)
        types = stored_types(self._proto)
        is_widened = bool(types & {"float16", "bfloat16"}) or (
            "double" not in types and has_folded_offset(self.network)
        )
        return not (has_norm or is_widened)


def _slides(node: onnx.NodeProto) -> bool:
    """Some exporters spell a dense layer as a convolution, but never with padding or pooling."""
    is_padded = any(x.name == "pads" and any(x.ints) for x in node.attribute)
    return node.op_type in ("MaxPool", "AveragePool") or ("Conv" in node.op_type and is_padded)
