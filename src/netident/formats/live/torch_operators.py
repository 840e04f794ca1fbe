"""What PyTorch's ATen operators do to signals. Arguments come as in each operator's schema."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from netident.errors import InputError
from netident.formats.tracing import NotAffineError, Signal, Traced, Tracer, operations
from netident.formats.tracing.signal import as_floats, concatenate, rearrange

MOVING = {
    *("clone", "copy", "_to_copy", "cat", "stack", "flip", "roll", "repeat", "tril", "triu"),
    *("index", "_unsafe_index", "index_select", "gather", "take", "index_put", "index_copy"),
    *("where", "masked_fill", "fill", "zero", "constant_pad_nd", "im2col", "channel_shuffle"),
    *("pixel_shuffle", "pixel_unshuffle"),
    *(
        f"{kind}{rank}d"
        for kind in ("reflection_pad", "replication_pad", "upsample_nearest")
        for rank in (1, 2, 3)
    ),
}
"""Operators that only move, copy or overwrite entries. PyTorch itself says where each goes."""

_PLAIN = {
    **{name: name for name in ("tanh", "sigmoid", "relu", "silu")},
    "atan": "arctan",
    "abs": "leaky_relu(-1)",
}
_SYNONYMS = {
    **dict.fromkeys(("mm", "mv", "dot"), "matmul"),
    **dict.fromkeys(("addmv", "baddbmm"), "addmm"),
    **dict.fromkeys(("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"), "adaptive_average_pool"),
    **dict.fromkeys(("cudnn_batch_norm", "miopen_batch_norm"), "native_batch_norm"),
    "bmm": "matmul",
    "clamp_min": "maximum",
    "clamp_max": "minimum",
    "_prelu_kernel": "parametric_relu",
    "_softmax": "softmax",
    "_log_softmax": "log_softmax",
}


class Operators:
    """Each public method stands for the operator of its name, and gives its first result.

    Attributes:
        name: That of the innermost module that is running.
        softplus_threshold: The lowest at which a softplus switches to the identity.
    """

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self.name = tracer, ""
        self.softplus_threshold = math.inf

    def find(self, name: str) -> Callable[..., Traced] | None:
        if name in _PLAIN:
            return lambda x: self._activate(x, _PLAIN[name])
        name = _SYNONYMS.get(name, name)
        return getattr(self, name) if name[0] != "_" and name in vars(Operators) else None

    def _activate(self, x: Traced, activation: str) -> Traced:
        return self._tracer.activate(x, activation, self.name)

    def matmul(self, a: Traced, b: Traced) -> Traced:
        if min(a.ndim, b.ndim) < 3:
            return operations.matmul(a, b, self.name)
        # A stack of equal matrices is one matrix that PyTorch spread over the batch.
        a, b = (x if isinstance(x, Signal) or (x != x[:1]).any() else x[:1] for x in (a, b))
        return operations.matmul(a, b, self.name)

    def addmm(
        self, bias: Traced, a: Traced, b: Traced, beta: float = 1, alpha: float = 1
    ) -> Traced:
        product = _times(self.matmul(a, b), alpha)
        return product + _times(bias, beta) if beta else product

    def convolution(
        self,
        x: Traced,
        kernel: Traced,
        bias: Traced | None,
        stride: list[int],
        padding: list[int],
        dilation: list[int],
        transposed: bool,
        _output_padding: list[int],
        groups: int,
    ) -> Traced:
        if transposed or isinstance(kernel, Signal):
            raise InputError("only a plain convolution with a stored kernel can be read.")
        strides, pads, gaps = (_per_axis(y, kernel.ndim - 2) for y in (stride, padding, dilation))
        result = operations.convolve(
            x,
            kernel,
            self.name,
            strides=strides,
            dilations=gaps,
            padding=[(n, n) for n in pads],
            groups=groups,
        )
        return result if bias is None else result + operations.per_channel(bias, x.ndim)

    def native_batch_norm(
        self,
        x: Traced,
        weight: Any,
        bias: Any,
        mean: Any,
        variance: Any,
        training: bool,
        _momentum: float,
        eps: float,
    ) -> Traced:
        if training:
            raise InputError("it uses the statistics of each batch.")
        given = mean, variance, 1 if weight is None else weight, 0 if bias is None else bias
        mean, variance, gain, shift = (operations.per_channel(y, x.ndim) for y in given)
        return operations.normalise(x, mean, variance, eps, gain, shift)

    def avg_pool2d(self, *arguments: Any) -> Traced:
        return self._average_pool(2, *arguments)

    def avg_pool3d(self, *arguments: Any) -> Traced:
        return self._average_pool(3, *arguments)

    def _average_pool(
        self,
        rank: int,
        x: Traced,
        kernel: list[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Traced:
        if divisor_override is not None:
            raise InputError("a divisor_override cannot be read.")
        result = operations.average_pool(
            operations.reshape(x, (1, -1, *x.shape[-rank:])),
            _per_axis(kernel, rank),
            strides=_per_axis(stride or kernel, rank),
            padding=[(n, n) for n in _per_axis(padding, rank)],
            count_padding=count_include_pad,
            ceil=ceil_mode,
        )
        return operations.reshape(result, (*x.shape[:-rank], *result.shape[2:]))

    def adaptive_average_pool(self, x: Traced, sizes: list[int]) -> Traced:
        for axis, count in enumerate(sizes, x.ndim - len(sizes)):
            moved, size, means = operations.move_axis(x, axis, -1), x.shape[axis], []
            for k in range(count):
                window = np.s_[..., k * size // count : math.ceil((k + 1) * size / count)]
                means.append(self.mean(rearrange(moved, itemgetter(window)), [-1], True))
            x = operations.move_axis(concatenate(means, -1), -1, axis)
        return x

    def add(self, a: Traced, b: Any, alpha: float = 1) -> Traced:
        return a + _times(b, alpha)

    def sub(self, a: Traced, b: Any, alpha: float = 1) -> Traced:
        return a - _times(b, alpha)

    def rsub(self, a: Traced, b: Any, alpha: float = 1) -> Traced:
        return b - _times(a, alpha)

    def mul(self, a: Traced, b: Any) -> Traced:
        return a * b

    def div(self, a: Traced, b: Any, rounding_mode: str | None = None) -> Traced:
        if rounding_mode is not None:
            raise InputError("it rounds to whole numbers.")
        return a / b

    def neg(self, x: Traced) -> Traced:
        return -x

    def sum(self, x: Traced, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Traced:
        return operations.total(x, axes or range(x.ndim), keep=keepdim, mean=False)

    def mean(self, x: Traced, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Traced:
        return operations.total(x, axes or range(x.ndim), keep=keepdim, mean=True)

    def leaky_relu(self, x: Traced, slope: float = 0.01) -> Traced:
        return self._activate(x, f"leaky_relu({float(slope)!r})")

    def parametric_relu(self, x: Traced, slopes: Traced) -> Traced:
        if isinstance(slopes, Signal):
            raise NotAffineError("its slopes are computed values.")
        return operations.parametric_relu(self._tracer, x, slopes, self.name)

    def elu(self, x: Traced, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Traced:
        if input_scale != 1:
            raise InputError("an ELU with an input scale cannot be read.")
        return _times(self._activate(x, f"elu({float(alpha)!r})"), scale)

    def celu(self, x: Traced, alpha: float = 1.0) -> Traced:
        return operations.celu(self._tracer, x, alpha, self.name)

    def gelu(self, x: Traced, approximate: str = "none") -> Traced:
        return self._activate(x, "gelu" if approximate == "none" else "gelu_tanh")

    def softplus(self, x: Traced, beta: float = 1.0, threshold: float = 20.0) -> Traced:
        if threshold < operations.SOFTPLUS_THRESHOLD:
            raise InputError(f"it jumps at its threshold of {threshold}.")
        self.softplus_threshold = min(self.softplus_threshold, threshold)
        return operations.stretched(self._tracer, x, "softplus", beta, self.name)

    def log_sigmoid_forward(self, x: Traced) -> Traced:
        return -self._activate(-x, "softplus")

    def hardtanh(self, x: Traced, low: float = -1.0, high: float = 1.0) -> Traced:
        return self.clamp(x, low, high)

    def hardsigmoid(self, x: Traced) -> Traced:
        return self.clamp(x / 6 + 0.5, 0, 1)

    def clamp(self, x: Traced, low: Any = None, high: Any = None) -> Traced:
        if isinstance(low, Signal) or isinstance(high, Signal):
            x = x if low is None else self.maximum(x, low)
            return x if high is None else self.minimum(x, high)
        low, high = -np.inf if low is None else low, np.inf if high is None else high
        return operations.clip(self._tracer, x, low, high, self.name)

    def maximum(self, a: Traced, b: Any) -> Traced:
        return operations.maximum(self._tracer, a, _as_value(b), self.name)

    def minimum(self, a: Traced, b: Any) -> Traced:
        return -self.maximum(-a, -b)

    def softmax(self, x: Traced, axis: int, _widens: bool) -> Traced:
        return self._tracer.softmax(x, [axis], "softmax", self.name)

    def log_softmax(self, x: Traced, axis: int, _widens: bool) -> Traced:
        return self._tracer.softmax(x, [axis], "log_softmax", self.name)

    def log(self, x: Traced) -> Traced:
        return self._tracer.log_of_softmax(x)


def _as_value(x: Any) -> Traced:
    return x if isinstance(x, Signal | np.ndarray) else as_floats(x)


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else (x if isinstance(x, Signal) else as_floats(x)) * factor


def _per_axis(sizes: Sequence[int], rank: int) -> list[int]:
    return np.broadcast_to(sizes, rank).tolist()
