"""Float models, and their copies as onnxruntime's quantiser writes them."""

import logging
import warnings

import numpy as np
import onnx
from onnxruntime import quantization

from tests.support.onnx_models import write_model

BODIES = {
    "gemm": (
        "(float[n, 6] x) => (float[n, 4] y)",
        "h = Gemm<transB=1>(x, W, b) r = Relu(h) y = Gemm<alpha=0.5>(r, V, c)",
        {"W": (12, 6), "b": (12,), "V": (12, 4), "c": (4,)},
    ),
    "matmul": (
        "(float[n, 6] x) => (float[n, 4] y)",
        "p = MatMul(x, W) h = Add(p, b) r = Sigmoid(h) q = MatMul(r, U) l = LeakyRelu(q) "
        "s = Add(l, r) m = Mul(s, b) z = MatMul(m, V) y = Softmax(z)",
        {"W": (6, 9), "b": (9,), "U": (9, 9), "V": (9, 4)},
    ),
    "conv": (
        "(float[n, 2, 5, 5] x) => (float[n, 3] y)",
        "h = Conv<pads=[1,1,1,1]>(x, K, b) r = Relu(h) "
        "p = AveragePool<kernel_shape=[3,3]>(r) g = Conv(p, L) t = Tanh(g) "
        "j = Concat<axis=1>(t, p) a = GlobalAveragePool(j) f = Flatten(a) y = MatMul(f, V)",
        {"K": (4, 2, 3, 3), "b": (4,), "L": (3, 4, 1, 1), "V": (7, 3)},
    ),
    "pooled": (
        "(float[n, 2, 6, 6] x) => (float[n, 3] y)",
        "h = Conv(x, K, b) r = Relu(h) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r) "
        "f = Flatten(p) y = MatMul(f, V)",
        {"K": (4, 2, 3, 3), "b": (4,), "V": (16, 3)},
    ),
}
FORMS = "qdq", "qoperator", "dynamic"


def float_model(path, kind="gemm", rng=0):
    ports, body, weights = BODIES[kind]
    return with_plain_opsets(write_model(path, ports, body, rng=rng, **weights))


def with_plain_opsets(path):
    """And with named nodes. The quantiser needs both."""
    model = onnx.load(path)
    for node in model.graph.node:
        node.name = node.output[0]
    used = {"", *(node.domain for node in model.graph.node)}
    for unused in [x for x in model.opset_import if x.domain not in used]:
        model.opset_import.remove(unused)
    onnx.save(model, path)
    return path


def inputs_for(path, count, rng=0):
    sizes = [x.dim_value for x in onnx.load(path).graph.input[0].type.tensor_type.shape.dim[1:]]
    return np.random.default_rng(rng).normal(size=(count, *sizes)).astype(np.float32)


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, rows):
        self.batches = iter([{"x": rows}])

    def get_next(self):
        return next(self.batches, None)


def quantise(path, form, *, activations="QUInt8", weights="QInt8", **options):
    """By default with weights of 7 bits, whose products no processor saturates."""
    target = path.with_name(f"{path.stem}-{form}.onnx")
    options = {"weight_type": quantization.QuantType[weights], "reduce_range": True, **options}
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            if form == "dynamic":
                quantization.quantize_dynamic(path, target, **options)
            else:
                quantization.quantize_static(
                    path,
                    target,
                    _Calibration(inputs_for(path, 64)),
                    quant_format=quantization.QuantFormat["QDQ" if form == "qdq" else "QOperator"],
                    activation_type=quantization.QuantType[activations],
                    **options,
                )
    finally:
        logging.disable(logging.NOTSET)
    return target
