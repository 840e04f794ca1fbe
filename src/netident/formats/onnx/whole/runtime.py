"""Running ONNX as it is deployed: in onnxruntime, or without it in the reference evaluator."""

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from netident.errors import InputError, import_extra
from netident.formats.onnx.flattening import in_order

Session: TypeAlias = Callable[[Mapping[str, np.ndarray]], dict[str, Any]]

_IR_VERSION = 10
"""Pinned, because onnxruntime lags behind the default of the `onnx` library."""
_MOST_SETTINGS = 64
"""Entries of an input that may give a result's size, as a shape or a list of pads does."""


class ReferenceRunner:
    """ONNX's own evaluator, which is slow and lacks onnxruntime's operators."""

    def __init__(self, source: Path | onnx.ModelProto) -> None:
        from onnx.reference import ReferenceEvaluator

        model = onnx.load(source) if isinstance(source, Path) else source
        self._evaluator = ReferenceEvaluator(in_order(model))

    def __call__(self, feeds: Mapping[str, np.ndarray]) -> dict[str, Any]:
        with np.errstate(all="ignore"):
            results = self._evaluator.run(None, dict(feeds))
        return dict(zip(self._evaluator.output_names, results, strict=True))


def open_runner(source: Path | onnx.ModelProto, *, deployed: bool = False) -> Session:
    """
    Args:
        deployed: With onnxruntime's default settings. Otherwise the graph runs as it is written.

    Raises:
        InputError: If nothing that is installed can run the model.
    """
    refusal = None
    if find_spec("onnxruntime") is not None:
        try:
            return _in_onnxruntime(source, deployed)
        except Exception as error:  # It has an exception class for each status.
            refusal = error
    try:
        return ReferenceRunner(source)
    except Exception as error:
        advice = "" if refusal else ' Install onnxruntime: pip install ".[runtime]"'
        raise InputError(f"it cannot be run ({str(refusal or error)[:300]}).{advice}") from error


def _in_onnxruntime(source: Path | onnx.ModelProto, deployed: bool) -> Session:
    onnxruntime = import_extra("onnxruntime", "runtime")
    options = onnxruntime.SessionOptions()
    if not deployed:  # The optimiser's own rewrites are not what is being compared.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.enable_cpu_mem_arena = 4, deployed
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    model = str(source) if isinstance(source, Path) else source.SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    if any("bfloat16" in x.type for x in (*session.get_inputs(), *session.get_outputs())):
        raise TypeError("onnxruntime does not exchange bfloat16 with NumPy")
    names = [x.name for x in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, dict(feeds)), strict=True))


def of_node(
    node: onnx.NodeProto, like: Mapping[str, np.ndarray], opsets: Mapping[str, int]
) -> Session:
    """For inputs of these types, by the node's names for them."""
    return open_runner(
        _alone(node, [_described(name, x, None) for name, x in like.items()], opsets)
    )


def result_shapes(
    node: onnx.NodeProto, inputs: Mapping[str, np.ndarray], opsets: Mapping[str, int]
) -> list[list[int]]:
    """As far as ONNX can infer them without running the node. An unknown size counts as one."""
    model = _alone(node, [_described(name, x, x.shape) for name, x in inputs.items()], opsets)
    settings = ((name, x) for name, x in inputs.items() if x.size <= _MOST_SETTINGS)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in settings)
    outputs = onnx.shape_inference.infer_shapes(model).graph.output
    return [[axis.dim_value or 1 for axis in x.type.tensor_type.shape.dim] for x in outputs]


def _described(name: str, x: np.ndarray, shape: Sequence[int] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def _alone(
    node: onnx.NodeProto, inputs: list[onnx.ValueInfoProto], opsets: Mapping[str, int]
) -> onnx.ModelProto:
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
    graph = helper.make_graph([node], "node", inputs, outputs)
    return helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)
