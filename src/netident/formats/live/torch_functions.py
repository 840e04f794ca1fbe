"""What PyTorch's functions and tensor methods do to signals, under PyTorch's argument names."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from netident.errors import InputError
from netident.formats.tracing import Tracer, Value, operations
from netident.formats.tracing.signal import concatenate, rearrange

_PLAIN = {
    **{name: name for name in ("tanh", "sigmoid", "softsign", "arctan", "relu", "silu")},
    "atan": "arctan",
    "relu6": "clipped_relu(6)",
    "abs": "leaky_relu(-1)",
}
_UNCHANGED = ("contiguous", "clone", "detach", "float", "double")
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "alpha_dropout")


def _sizes(sizes: tuple[Any, ...]) -> list[int]:
    return [int(size) for size in np.ravel(sizes)]


class Functions:
    """Each public method stands for the function of its name.

    Attributes:
        name: That of the innermost module that is running.
    """

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self.name = tracer, ""

    def find(self, name: str) -> Callable[..., Any] | None:
        if name in _PLAIN:
            return lambda input: self.catalogued(input, _PLAIN[name])
        if name in _UNCHANGED:
            return lambda input: input
        if name in _DROPOUTS:
            return self._dropout
        return (
            getattr(self, name, None) if name[0] != "_" and name not in ("find", "name") else None
        )

    def linear(self, input: Value, weight: Any, bias: Any = None) -> Value:
        result = operations.matmul(input, rearrange(weight, np.transpose), self.name)
        return result if bias is None else result + bias

    def matmul(self, input: Value, other: Value) -> Value:
        return operations.matmul(input, other, self.name)

    def addmm(self, input: Value, mat1: Value, mat2: Value) -> Value:
        return self.matmul(mat1, mat2) + input

    def conv1d(
        self,
        x: Value,
        weight: Any,
        bias: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: int,
    ) -> Value:
        rank = weight.ndim - 2
        strides, dilations = (np.broadcast_to(y, rank).tolist() for y in (stride, dilation))
        if padding == "same":
            pads = operations.same_padding(x.shape[2:], weight.shape[2:], strides, dilations)
        else:
            pads = [(n, n) for n in np.broadcast_to(0 if padding == "valid" else padding, rank)]
        result = operations.convolve(
            x, weight, self.name, strides=strides, dilations=dilations, padding=pads, groups=groups
        )
        return result if bias is None else result + operations.per_channel(bias, x.ndim)

    def batch_norm(
        self,
        input: Value,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Value:
        if training:
            raise InputError("it uses the statistics of each batch.")
        given = (
            running_mean,
            running_var,
            1 if weight is None else weight,
            0 if bias is None else bias,
        )
        mean, variance, gain, shift = (operations.per_channel(x, input.ndim) for x in given)
        return operations.normalise(input, mean, variance, eps, gain, shift)

    def _dropout(self, input: Value, p: float = 0.5, training: bool = True) -> Value:
        if training and p:
            raise InputError("it drops values at random even in evaluation mode.")
        return input

    def add(self, input: Value, other: Any, alpha: float = 1) -> Value:
        return input + other * alpha

    def sub(self, input: Value, other: Any, alpha: float = 1) -> Value:
        return input - other * alpha

    def sum(self, input: Value, dim: Any, keepdim: bool = False) -> Value:
        return operations.total(input, _sizes(dim), keep=keepdim, mean=False)

    def mean(self, input: Value, dim: Any, keepdim: bool = False) -> Value:
        return operations.total(input, _sizes(dim), keep=keepdim, mean=True)

    def catalogued(self, input: Value, activation: Any) -> Value:
        return self._tracer.activate(input, activation, self.name)

    def leaky_relu(self, input: Value, negative_slope: float = 0.01) -> Value:
        return self.catalogued(input, f"leaky_relu({float(negative_slope)!r})")

    def prelu(self, input: Value, weight: Any) -> Value:
        slopes = operations.per_channel(weight, input.ndim)
        return operations.parametric_relu(self._tracer, input, slopes, self.name)

    def elu(self, input: Value, alpha: float = 1.0) -> Value:
        return self.catalogued(input, f"elu({float(alpha)!r})")

    def celu(self, input: Value, alpha: float = 1.0) -> Value:
        return operations.celu(self._tracer, input, alpha, self.name)

    def selu(self, input: Value) -> Value:
        return operations.selu(self._tracer, input, self.name)

    def gelu(self, input: Value, approximate: str = "none") -> Value:
        return self.catalogued(input, "gelu" if approximate == "none" else "gelu_tanh")

    def softplus(self, input: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
        if threshold < operations.SOFTPLUS_THRESHOLD:
            raise InputError(f"it jumps at its threshold of {threshold}.")
        return operations.stretched(self._tracer, input, "softplus", beta, self.name)

    def hardtanh(self, input: Value, min_val: float = -1.0, max_val: float = 1.0) -> Value:
        return self.clamp(input, min_val, max_val)

    def hardsigmoid(self, input: Value) -> Value:
        return self.clamp(input / 6 + 0.5, 0, 1)

    def clamp(self, input: Value, min: Any = None, max: Any = None) -> Value:
        low, high = -np.inf if min is None else min, np.inf if max is None else max
        return operations.clip(self._tracer, input, low, high, self.name)

    def softmax(self, input: Value, dim: int | None = None, **_: Any) -> Value:
        return self._tracer.softmax(input, [1 if dim is None else dim], "softmax", self.name)

    def log_softmax(self, input: Value, dim: int | None = None, **_: Any) -> Value:
        return self._tracer.softmax(input, [1 if dim is None else dim], "log_softmax", self.name)

    def reshape(self, input: Value, *shape: Any) -> Value:
        return operations.reshape(input, _sizes(shape))

    def flatten(self, input: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
        shape, end = input.shape, end_dim % input.ndim + 1
        return self.reshape(
            input, *shape[:start_dim], math.prod(shape[start_dim:end]), *shape[end:]
        )

    def unflatten(self, input: Value, dim: int, sizes: Sequence[int]) -> Value:
        return self.reshape(input, *input.shape[:dim], *sizes, *input.shape[dim % input.ndim + 1 :])

    def permute(self, input: Value, *dims: Any) -> Value:
        return rearrange(input, lambda array: array.transpose(_sizes(dims)))

    def transpose(self, input: Value, dim0: int, dim1: int) -> Value:
        return rearrange(input, lambda array: array.swapaxes(dim0, dim1))

    def t(self, input: Value) -> Value:
        return rearrange(input, np.transpose)

    def squeeze(self, input: Value, dim: int | None = None) -> Value:
        if dim is not None and input.shape[dim] != 1:
            return input
        return rearrange(input, lambda array: array.squeeze(dim))

    def unsqueeze(self, input: Value, dim: int) -> Value:
        return rearrange(input, lambda array: np.expand_dims(array, dim))

    def getitem(self, input: Value, index: Any) -> Value:
        return rearrange(input, lambda array: array[index])

    def cat(self, tensors: Sequence[Value], dim: int = 0) -> Value:
        return concatenate(tensors, dim)

    def stack(self, tensors: Sequence[Value], dim: int = 0) -> Value:
        return concatenate([self.unsqueeze(tensor, dim) for tensor in tensors], dim)

    def split(self, input: Value, split_size_or_sections: Any, dim: int = 0) -> list[Value]:
        sizes = split_size_or_sections
        cuts = (
            range(sizes, input.shape[dim], sizes)
            if isinstance(sizes, int)
            else np.cumsum(sizes)[:-1]
        )
        return operations.split(input, list(cuts), dim)

    def chunk(self, input: Value, chunks: int, dim: int = 0) -> list[Value]:
        return self.split(input, -(-input.shape[dim] // chunks), dim)

    mul, neg = staticmethod(operator.mul), staticmethod(operator.neg)
    div = truediv = staticmethod(operator.truediv)
    conv2d = conv3d = conv1d
    mm, view, concat, clip = matmul, reshape, cat, clamp
