"""A model's stored tensors, with external data left mapped in its file."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from netident.errors import InputError
from netident.formats.onnx.tensors import AnyTensorProto, TensorReader
from netident.model import Weight


class Store:
    """Gives the same `Weight` for a tensor every time."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._found: dict[str, Weight | np.ndarray] = {}
        self._files: dict[Path, np.ndarray] = {}

    @property
    def weights(self) -> list[Weight]:
        return [x for x in self._found.values() if isinstance(x, Weight)]

    def get(self, key: str, name: str, tensor: AnyTensorProto) -> Weight | np.ndarray:
        """Scalars, shapes and indices come as plain numbers."""
        if key not in self._found:
            array = self.array(tensor)
            is_quantised = array.itemsize == 1 and array.ndim > 1 and array.dtype.kind != "b"
            is_weight = array.size > 1 and (array.dtype.kind not in "biuOU" or is_quantised)
            self._found[key] = Weight.of(name, array) if is_weight else array
        return self._found[key]

    def array(self, tensor: AnyTensorProto) -> np.ndarray:
        folder = Path() if self._path is None else self._path.parent
        if not isinstance(tensor, onnx.TensorProto) or not uses_external_data(tensor):
            return TensorReader(folder).array(tensor)
        if self._path is None:
            raise InputError(f'the tensor "{tensor.name}" lies in a file. Give the model\'s path.')
        dtype, count = helper.tensor_dtype_to_np_dtype(tensor.data_type), math.prod(tensor.dims)
        if any(bits in dtype.name for bits in ("int4", "int2", "float4", "float6")):  # Packed.
            return TensorReader(folder).array(tensor)
        info = ExternalDataInfo(tensor)
        file, start = (folder / info.location).resolve(), info.offset or 0
        # A hub's cache links the model and its data into one other folder.
        if not any(map(file.is_relative_to, (folder.resolve(), self._path.resolve().parent))):
            raise InputError(f'the tensor "{tensor.name}" lies outside the model\'s folder.')
        if not file.is_file() or file.stat().st_size < start + count * dtype.itemsize:
            raise InputError(
                f'the tensor "{tensor.name}" lies in {info.location}, which is missing or cut '
                "short. Put that file, whole, beside the model."
            )
        if file not in self._files:
            self._files[file] = np.asarray(np.memmap(file, np.uint8, "r"))
        data = self._files[file][start : start + count * dtype.itemsize]
        return data.view(dtype).reshape(tuple(tensor.dims))
