"""Small ONNX models from their text form, and onnxruntime as the reference for any model."""

import math

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def write_model(path, ports, body, *, opset=17, dtype=np.float32, rng=0, extra="", **constants):
    """A tuple among the constants is the shape of random weights. Others are taken as given."""
    imports = f'"": {opset}, "ai.onnx.ml": 1, "local": 1, "com.microsoft": 1'
    text = f"<ir_version: 9, opset_import: [{imports}]> model {ports} {{ {body} }} {extra}"
    model = onnx.parser.parse_model(text)
    rng = np.random.default_rng(rng)
    for name, value in constants.items():
        array = rng.normal(size=value) if isinstance(value, tuple) else np.asarray(value)
        array = array.astype(dtype) if array.dtype == np.float64 else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return path


def session(path, optimise=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options)


def run_rows(path, rows, optimise=True):
    """The model on one row at a time, with all inputs and all outputs side by side."""
    runtime, results = session(path, optimise), []
    for row in rows:
        feeds, start = {}, 0
        for port in runtime.get_inputs():
            shape = [size if isinstance(size, int) else 1 for size in port.shape]
            dtype = {"tensor(double)": "f8", "tensor(float)": "f4", "tensor(float16)": "f2"}
            part = row[start : start + math.prod(shape)]
            feeds[port.name] = part.reshape(shape).astype(dtype[port.type])
            start += len(part)
        results.append(np.concatenate([output.ravel() for output in runtime.run(None, feeds)]))
    return np.array(results)


def sample_rows(network, count=12):
    """Inputs that every floating-point type holds exactly."""
    return np.random.default_rng(1).integers(-96, 96, (count, network.n_inputs)) / 32


def assert_matches_runtime(network, path, tolerance=2e-5):
    rows = sample_rows(network)
    expected = run_rows(path, rows)
    scale = max(1, np.abs(expected).max())
    np.testing.assert_allclose(network(rows), expected, rtol=0, atol=tolerance * scale)


def ports_of(path):
    runtime = session(path)
    return [(x.name, x.shape, x.type) for x in (*runtime.get_inputs(), *runtime.get_outputs())]


def save_graph(path, nodes, n_inputs, **tensors):
    """A float32 model from rows `x` to `y`."""
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in (("x", ["n", n_inputs]), ("y", None))
    ]
    weights = [numpy_helper.from_array(array, name) for name, array in tensors.items()]
    graph = helper.make_graph(nodes, "graph", *ends, weights)
    opsets = [helper.make_opsetid("", 20)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path
