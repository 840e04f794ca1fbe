"""Operators that slide a window over their input."""

from collections.abc import Sequence
from typing import Any

from netident.errors import InputError
from netident.formats.onnx.operators.call import DenseCall, handles
from netident.formats.tracing import Traced, operations


def _window(call: DenseCall, taps: Sequence[int]) -> dict[str, Any]:
    strides, dilations = call.window_steps(len(taps))
    padding = call.window_padding(call.shape[2:], taps)
    if call.get("auto_pad", "").startswith("SAME"):
        _check_same_is_clear(call, taps, strides, dilations)
    return {"strides": strides, "dilations": dilations, "padding": padding}


def _check_same_is_clear(
    call: DenseCall, taps: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> None:
    """Where long strides leave entries unread, onnxruntime may share them between both ends,
    and TensorFlow leaves them last. onnxruntime also pads a pool as if it had no dilation."""
    for size, count, stride, gap in zip(call.x.shape[2:], taps, strides, dilations, strict=True):
        unread = (size - 1) % stride - (count - 1) * gap
        dilated_pool = call.node.operator != "Conv" and gap > 1
        if unread > (0 if call.get("ceil_mode") else 1) or dilated_pool:
            raise InputError("runtimes disagree on its auto_pad. Export it with explicit pads.")


@handles("Conv")
def _conv(call: DenseCall) -> Traced:
    kernel, bias = call.constant(1), call.constant(2)
    taps = kernel.shape[2:]
    if tuple(call.get("kernel_shape", taps)) != taps:
        raise ValueError(f"kernel_shape is {call.get('kernel_shape')}, and the kernel {taps}")
    if bias is not None and bias.shape != kernel.shape[:1]:
        raise ValueError(f"{len(kernel)} filters have biases of shape {bias.shape}")
    result = operations.convolve(
        call.x, kernel, call.layer_name, groups=call.get("group", 1), **_window(call, taps)
    )
    return result if bias is None else result + operations.per_channel(bias, result.ndim)


@handles("AveragePool")
def _average_pool(call: DenseCall) -> Traced:
    taps = call.get("kernel_shape")
    settings = {**_window(call, taps), "count_padding": bool(call.get("count_include_pad"))}
    result = operations.average_pool(call.x, taps, **settings, ceil=bool(call.get("ceil_mode")))
    # With VALID the specification keeps no overhanging window, and onnxruntime does.
    doubtful = call.get("ceil_mode") and call.get("auto_pad") == "VALID"
    if doubtful and result.shape != operations.average_pool(call.x, taps, **settings).shape:
        raise InputError("runtimes disagree on ceil_mode with auto_pad=VALID.")
    return result
