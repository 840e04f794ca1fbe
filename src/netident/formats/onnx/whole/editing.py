"""A copy of an ONNX model with other numbers in some of its tensors."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data

from netident.files import atomic_path, unused_name
from netident.formats.onnx.contents import named_tensors, read_proto
from netident.formats.onnx.whole.stored import Store
from netident.model import Weight

_PAGE = 4096
"""Runtimes map external tensors that start on a page. Those that did still do, and no others are
padded, since that would make the file larger."""
_DATA_FIELDS = "float_data", "int32_data", "int64_data", "double_data", "uint64_data", "raw_data"


def saved_weights(proto: onnx.ModelProto, weights: Sequence[Weight]) -> list[Weight]:
    """Those that are one dense tensor of the file, as it is stored."""
    tensors = list(named_tensors(proto.graph))
    counts = Counter(name for name, _ in tensors) + Counter(weight.name for weight in weights)
    types = {name: x.data_type for name, x in tensors if name and counts[name] == 2}
    code_of = onnx.helper.np_dtype_to_tensor_dtype
    return [x for x in weights if x.name in types and types[x.name] == code_of(x.read().dtype)]


class EditedOnnx:
    """
    Attributes:
        proto: Without the numbers of the tensors that the original keeps in external files.
    """

    def __init__(
        self,
        source: Path | onnx.ModelProto,
        arrays: Mapping[str, np.ndarray],
        proto: onnx.ModelProto | None = None,
    ) -> None:
        """
        Args:
            proto: A copy of the source whose graph was edited. It is taken over.
        """
        self.proto = proto or read_proto(source)
        store = Store(source if isinstance(source, Path) else None)
        self._external: list[np.ndarray] = []
        self._offsets: list[int] = []
        self._end = 0
        for name, tensor in named_tensors(self.proto):
            if uses_external_data(tensor):
                self._external.append(arrays[name] if name in arrays else store.array(tensor))
                old = next((int(x.value) for x in tensor.external_data if x.key == "offset"), 0)
                self._offsets.append(
                    self._end + (-self._end % _PAGE if old and not old % _PAGE else 0)
                )
                self._end = self._offsets[-1] + self._external[-1].nbytes
            elif name in arrays:
                _fill(tensor, arrays[name])
            if name in arrays:
                tensor.dims[:] = arrays[name].shape

    @property
    def has_external_data(self) -> bool:
        return bool(self._external)

    @property
    def size(self) -> int:
        """In bytes, external data included."""
        return int(self.proto.ByteSize()) + self._end

    def _copy(self) -> tuple[onnx.ModelProto, list[tuple[onnx.TensorProto, np.ndarray]]]:
        proto = read_proto(self.proto)
        external = (tensor for _, tensor in named_tensors(proto) if uses_external_data(tensor))
        return proto, list(zip(external, self._external, strict=True))

    def in_memory(self) -> onnx.ModelProto:
        """As `onnx.load` would give it."""
        proto, external = self._copy()
        for tensor, array in external:
            _fill(tensor, array)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        return proto

    def save(self, path: Path) -> None:
        """External data gets a name that is free, since another model may read any that is not."""
        proto, external = self._copy() if self._external else (self.proto, [])
        data = unused_name(path.with_name(f"{path.name}.data"))
        with atomic_path(path) as scratch:
            if external:
                with atomic_path(data) as blob, blob.open("wb") as file:
                    for (tensor, array), offset in zip(external, self._offsets, strict=True):
                        file.write(bytes(offset - file.tell()))
                        entries = {"location": data.name, "offset": file.tell()}
                        entries["length"] = file.write(numpy_helper.from_array(array).raw_data)
                        tensor.ClearField("external_data")
                        for key, value in entries.items():
                            tensor.external_data.add(key=key, value=str(value))
            scratch.write_bytes(proto.SerializeToString())


def _fill(tensor: onnx.TensorProto, array: np.ndarray) -> None:
    for field in _DATA_FIELDS:
        tensor.ClearField(field)
    tensor.raw_data = numpy_helper.from_array(array).raw_data
