"""Cutting ONNX graphs, whose shapes, slices and attributes state sizes."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from netident.arrays import Bools
from netident.formats.footprint import onnx_files
from netident.formats.onnx.contents import read_proto, stored_parameters
from netident.formats.onnx.whole import OnnxModel, resizing
from netident.formats.onnx.whole.editing import EditedOnnx
from netident.formats.onnx.whole.stored import Store
from netident.model import Op
from netident.rewriting.editable import Editable, Rewritten, editable_of, rewritten_onnx
from netident.rewriting.shrinking.cutting import Arrays, Counts, Cutter


class OnnxCutter(Cutter):
    refusal = "the graph fixes their number, or computes with it"

    def __init__(self, editable: Editable, rng: np.random.Generator) -> None:
        side, model = editable.side, editable.model
        assert isinstance(model, OnnxModel)
        self._proto = read_proto(model.proto)
        if side.path is None:
            self._size = self._proto.ByteSize()
        else:
            self._size = sum(
                x.stat().st_size for x in onnx_files(side.path, model.proto) if x.is_file()
            )
        self._parameters = stored_parameters(self._proto)
        self._copies, prepared = resizing.unshare_vectors(self._proto.graph), editable
        if self._copies:
            model = OnnxModel(side.source, side.name, equal=self._proto)
            prepared = editable_of(replace(side, source=self._proto), model, None)
            prepared.example = editable.example
        program, self._nodes = model.lower_all(prepared.inputs)
        super().__init__(editable, prepared, program, rng)
        self._edited = WeakKeyDictionary[Rewritten, tuple[int, int]]()

    def cut(self, arrays: Arrays, counts: Counts) -> Rewritten:
        def kept(name: str) -> list[Bools] | None:
            return self.channels.kept(self._nodes[name], counts) if name in self._nodes else None

        proto, side = read_proto(self._proto), self.original.side
        named: dict[str, Any] = {x.name: new.astype(x.read().dtype) for x, new in arrays.items()}
        resizing.resize(proto.graph, kept, Store(side.path))
        # What reads only a tensor's shape, as a test for NaN does here, is not linked to it.
        nodes = self.channels.program.nodes
        filled = {
            name
            for name, k in self._nodes.items()
            if nodes[k].op is Op.BROADCAST and not nodes[k].varies
        }
        resizing.forget_shapes(proto.graph, filled)
        resizing.share_again(proto.graph, self._copies, named)
        edited = EditedOnnx(side.source, named, proto)
        result = rewritten_onnx(self.original, edited)
        self._edited[result] = edited.size, stored_parameters(edited.proto)
        return result

    def parameters(self, cut: Rewritten | None) -> int:
        return self._parameters if cut is None else self._edited[cut][1]

    def is_larger(self, cut: Rewritten) -> bool:
        return self._edited[cut][0] > self._size
