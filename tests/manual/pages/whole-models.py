"""A small convolutional model, its optimised export, and a port with another form of GELU."""

import onnx

from tests.support.onnx_models import write_model

PORTS = "(float[n, 3, 16, 16] image) => (float[n, 4] logits)"
BODY = (
    "conv = Conv(image, kernel, bias) {} gelu = Gelu{}(norm) "
    "pool = MaxPool<kernel_shape=[2,2], strides=[2,2]>(gelu) flat = Flatten(pool) "
    "logits = MatMul(flat, head)"
)


def prepare(request):
    stored = {"opset": 20, "kernel": (8, 3, 3, 3), "bias": (8,), "head": (392, 4)}
    norm = "norm = BatchNormalization(conv, gain, shift, shift, variance)"
    stored |= {"gain": (8,), "shift": (8,), "variance": [2.0] * 8}
    write_model("model.onnx", PORTS, BODY.format(norm, ""), **stored)
    write_model("port.onnx", PORTS, BODY.format(norm, '<approximate="tanh">'), **stored)

    model = onnx.load("model.onnx")
    x = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    scale = x["gain"] / (x["variance"] + 1e-5) ** 0.5
    folded = {"kernel": x["kernel"] * scale[:, None, None, None], "head": x["head"]}
    folded["bias"] = (x["bias"] - x["shift"]) * scale + x["shift"]
    write_model("folded.onnx", PORTS, BODY.format("norm = Identity(conv)", ""), opset=20, **folded)
