"""The numbers that a model stores: dense or sparse, in the file or beside it."""

import math
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data

from netident.errors import InputError
from netident.formats.limits import MAX_UNPACKED, MAX_WEIGHTS, check_size, count_bytes

AnyTensorProto: TypeAlias = onnx.TensorProto | onnx.SparseTensorProto


def initializers(graph: onnx.GraphProto) -> dict[str, AnyTensorProto]:
    found: dict[str, AnyTensorProto] = {}
    for tensor in (*graph.initializer, *graph.sparse_initializer):
        name = tensor.name if isinstance(tensor, onnx.TensorProto) else tensor.values.name
        if found.setdefault(name, tensor) is not tensor and found[name] != tensor:
            raise InputError(f'the tensor "{name}" is defined twice.')
    return found


class TensorReader:
    """Turns stored tensors into arrays, and holds their total size to the limit."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._numbers, self._unpacked = folder, 0, 0

    def array(self, tensor: AnyTensorProto) -> np.ndarray:
        if isinstance(tensor, onnx.SparseTensorProto):
            return self._from_sparse(tensor)
        self._count(tensor)
        if not uses_external_data(tensor):
            return numpy_helper.to_array(tensor)
        try:
            array = numpy_helper.to_array(tensor, str(self._folder))
        except Exception as error:
            raise InputError(
                f'the tensor "{tensor.name}" lies in a separate data file, which cannot be read '
                f"({error}). Put that file, whole and not as a link, beside the model."
            ) from error
        count_bytes(array.nbytes)
        return array

    def _count(self, tensor: AnyTensorProto) -> None:
        self._numbers += abs(math.prod(tensor.dims))
        # As a plain number, the limit does not shrink with the file: the data may lie beside it.
        check_size([self._numbers], int(MAX_WEIGHTS), "the model's weights")

    def _from_sparse(self, tensor: onnx.SparseTensorProto) -> np.ndarray:
        values, indices = self.array(tensor.values), self.array(tensor.indices)
        what = f'the sparse tensor "{tensor.values.name}"'
        self._unpacked += abs(math.prod(tensor.dims))
        check_size([self._unpacked], MAX_UNPACKED, f"filled in, the weights up to {what}")
        self._count(tensor)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        # An index is a position in the flattened tensor, or a row of coordinates.
        target = dense if indices.ndim == 2 else dense.reshape(-1)
        try:
            places = np.ravel_multi_index(tuple(np.atleast_2d(indices.T)), target.shape)
        except (ValueError, TypeError) as error:
            raise InputError(f"{what} has indices that do not fit its shape.") from error
        if values.shape != np.unique(places).shape or values.shape != places.shape:
            raise InputError(f"{what} does not have one index of its own for each value.")
        dense.reshape(-1)[places] = values
        return dense
