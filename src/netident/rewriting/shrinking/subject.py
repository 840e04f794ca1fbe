"""The model that `inspect` or `reduce` is given, and whether it is best read as dense layers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from netident import formats
from netident.errors import InputError
from netident.formats.checkpoint.tensors import TORCH_SUFFIXES
from netident.formats.dispatch import KERAS_SUFFIXES
from netident.formats.examples import tidied
from netident.formats.failures import reading
from netident.formats.offsets import has_folded_offset
from netident.network import Network
from netident.parallel import Progress
from netident.rewriting.shrinking.storage import widest_type
from netident.routing.sides import ReadNetwork, Side, with_advice

if TYPE_CHECKING:
    import onnx

    from netident.rewriting.editable import Editable

_DENSE_FORMATS = (".safetensors", ".npz", ".nnet")


@dataclass(frozen=True, eq=False)
class Subject:
    """
    Attributes:
        activation, layers, until: The options of `load` that `side` is read with.
    """

    side: Side
    example: Any
    activation: Any = None
    layers: str | None = None
    until: str | None = None

    @staticmethod
    def of(source: Any, example: Any, read: ReadNetwork = formats.load, name: str = "") -> Subject:
        label = name or (
            "the ONNX model" if hasattr(source, "ir_version") else type(source).__name__
        )
        return Subject(Side.of(source, read, label), None if example is None else tidied(example))

    @property
    def is_part(self) -> bool:
        return self.layers is not None or self.until is not None

    @property
    def can_be_rewritten(self) -> bool:
        side = self.side
        return side.kind in ("module", "onnx") or (
            side.kind == "folder" and side.is_more_than_a_chain
        )

    @property
    def is_keras(self) -> bool:
        return self.side.kind == "file" and self.side.source.suffix.lower() in KERAS_SUFFIXES

    def open(self, progress: Progress) -> Editable | None:
        """None for what is only ever a network: our own files, .nnet, and shards."""
        from netident.rewriting.editable import open_editable
        from netident.rewriting.stored import open_stored

        progress(f"Opening {self.side.name}")
        if self.can_be_rewritten:
            return open_editable(self.side, self.example)
        try:
            stored = open_stored(self.side, activation=self.activation, layers=self.layers)
            if stored is not None:  # This shows whether each of its layers can be rewritten.
                stored.model.lower({"input": np.zeros((1, self.network.n_inputs))})
            return stored
        except InputError as error:
            # Reading only a part, as the reader suggests, gives no file of the same kind.
            cause = error.__cause__ if "--until" in str(error) else None
            raise with_advice(
                self.side, cause if isinstance(cause, InputError) else error, "reduce"
            ) from error

    @cached_property
    def network(self) -> Network:
        if self.side.kind == "module":
            return self.side.module_as_network(self.example, None)
        if self.side.kind == "state":
            raise InputError(
                "A state dict does not say how its tensors are wired. Pass the module."
            )
        try:
            return self.side.network
        except InputError as error:
            if self.side.kind not in ("weights", "folder") or not self.side.is_more_than_a_chain:
                raise
            raise InputError(
                f"{error} For the whole model, load these weights into its torch module and pass "
                "that, as file.py:name on the command line."
            ) from error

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
        if self.is_keras:
            from netident.formats.keras.reader import open_keras

            return sum(
                x.size for x in open_keras(self.side.source).contents.tensors.values() if x.ndim
            )
        if self._proto is None:
            return None
        from netident.formats.onnx.contents import stored_parameters

        return stored_parameters(self._proto)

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

    def is_cut_in_place(self, suffix: str | None) -> bool:
        """For an output of this suffix: unless its dense layers are asked for, or would be written
        in the same form.
        """
        side = self.side
        if self.is_keras:
            return suffix in KERAS_SUFFIXES and self.until is None
        if side.kind == "weights" and side.source.is_file():
            own = side.source.suffix.lower()
            if own in TORCH_SUFFIXES and suffix in TORCH_SUFFIXES:
                return True
            # Our own files fold BatchNorm, and hold no 16-bit numbers.
            is_entire = not any(scope.left_out for scope in self.network.scope)
            would_change = "+" in (self.layers or "") or widest_type(side.source) == 2
            return is_entire and would_change and suffix in (None, own)
        is_converted = side.kind == "onnx" and suffix in _DENSE_FORMATS and self.has_a_network
        return not (self.is_part or is_converted or self._keeps_its_form_as_network)

    @property
    def _keeps_its_form_as_network(self) -> bool:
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
