"""ONNX files as whole models, against the specification's own cases and against onnxruntime."""

import re
import warnings

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

from netident.comparison import Verdict
from netident.comparison.whole import compare_whole
from netident.errors import InputError
from netident.formats.onnx.compounds import COMPOUNDS
from netident.formats.onnx.whole import OnnxModel
from netident.formats.onnx.whole.call import RULES
from netident.model import Op, interpret

onnxruntime = pytest.importorskip("onnxruntime")

# Infinities, NaN, empty sets, indices out of range, training, and types without arithmetic.
NOT_REAL_FUNCTIONS = re.compile(
    "isinf|isnan|nan_|special|edge_cases|l2normalization_axis_0|empty_set|out_of_range|training|FLOAT8|"
    "dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)
# The oldest onnx that we allow aligns these to a fractional size. Later ones use the real size.
CORRECTED_SINCE = re.compile("resize_downsample_scales_(linear|cubic)_align_corners")
# An exact tie that float32 breaks, and the step of a tensor of zeros, which cancels.
LEFT_TO_THE_RUNTIME = "test_dynamicquantizelinear", "test_dynamicquantizelinear_zero_input"


def case_agrees_with_runtime(case):
    given, expected = case.data_sets[0]
    runtime = onnxruntime.InferenceSession(case.model.SerializeToString())
    feeds = {port.name: x for port, x in zip(runtime.get_inputs(), given, strict=True)}
    return np.allclose(runtime.run(None, feeds)[0], expected[0], 1e-3)


def test_the_specifications_cases():
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case import node

        cases = node.collect_testcases(None)
    known, seen, wrong = {*RULES, *COMPOUNDS, "Constant", "If", "Loop", "Scan"}, set(), []
    for case in cases:
        given, expected = case.data_sets[0]
        operators = {x.op_type for x in case.model.graph.node}
        is_plain = all(
            isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fiub"
            for x in (*given, *expected)
        )
        if not (is_plain and given and operators <= known) or NOT_REAL_FUNCTIONS.search(case.name):
            continue
        if case.name in LEFT_TO_THE_RUNTIME:
            continue
        if CORRECTED_SINCE.search(case.name) and not case_agrees_with_runtime(case):
            continue
        try:
            model = OnnxModel(case.model)
            inputs = {
                port.name: np.asarray(x) for port, x in zip(model.inputs, given, strict=False)
            }
            program = model.lower(inputs)
        except InputError:
            continue
        if any(x.op is Op.OPAQUE for x in program.nodes):
            continue
        seen |= operators
        for found, right in zip(interpret(program, inputs).values(), expected, strict=True):
            rtol = 2e-2 if right.dtype == np.float16 else 1e-3
            if found.shape != right.shape or not np.allclose(found, right, rtol, rtol / 10, True):
                wrong.append(case.name)
    assert not wrong
    assert len(seen) > 110


def parsed(body, signature="float[N,4] x", extra="", **tensors):
    text = '<ir_version: 10, opset_import: ["": 18, "own": 1]>'
    text += f"g ({signature}) => (float[N,4] y) {{{body}}}{extra}"
    model = onnx.parser.parse_model(text)
    rng = np.random.default_rng(0)
    for name, shape in {"w": (4, 4), **tensors}.items():
        model.graph.initializer.append(
            numpy_helper.from_array(rng.normal(size=shape).astype("f4"), name)
        )
    return model


def verdict(a, b):
    return compare_whole(OnnxModel(a), OnnxModel(b)).verdict


PLAIN = "h = MatMul(x, w) y = Relu(h)"


def test_functions_and_loops_are_seen_into():
    function = (
        '<domain: "own", opset_import: ["": 18]> Layer (a, b) => (c) {h = MatMul(a, b) c = Relu(h)}'
    )
    assert (
        verdict(parsed(PLAIN), parsed("y = own.Layer(x, w)", extra=function)) is Verdict.EQUIVALENT
    )
    loop = """n = Constant<value_int=2>() y = Loop(n, , x)
        <body = b (int64 i, bool go, float[N,4] v)
        => (bool on, float[N,4] u) {on = Identity(go) h = MatMul(v, w) u = Relu(h)}>"""
    twice = "h = MatMul(x, w) r = Relu(h) k = MatMul(r, w) y = Relu(k)"
    assert verdict(parsed(twice), parsed(loop)) is Verdict.EQUIVALENT


def test_a_branch_that_no_sample_takes_is_found():
    branch = """h = MatMul(x, w) top = ReduceMax<keepdims=0>(x) far = Constant<value_float=500.0>()
        c = Greater(top, far) y = If(c) <then_branch = t () => (float[N,4] p) {p = Neg(h)},
        else_branch = e () => (float[N,4] q) {q = Relu(h)}>"""
    assert verdict(parsed(PLAIN), parsed(branch)) is Verdict.DIFFERENT
    assert verdict(parsed(branch), parsed(branch)) is Verdict.EQUIVALENT


def test_an_operator_without_a_rule_is_run_and_sampled():
    a, b = (parsed(f"h = MatMul(x, w) y = Shrink<lambd={x}>(h)") for x in (0.5, 0.7))
    assert "Shrink" not in RULES
    assert verdict(a, a) is Verdict.EQUIVALENT
    assert verdict(a, b) is Verdict.DIFFERENT


def test_external_data_stays_mapped_and_inside_its_folder(tmp_path):
    path = tmp_path / "model" / "a.onnx"
    path.parent.mkdir()
    onnx.save(parsed(PLAIN), path, save_as_external_data=True, location="data", size_threshold=0)
    assert not OnnxModel(path).weights[0].read().flags.owndata
    assert verdict(path, parsed(PLAIN)) is Verdict.EQUIVALENT
    (path.parent / "data").rename(tmp_path / "data")
    with pytest.raises(InputError, match="missing or cut short"):
        OnnxModel(path)
    (path.parent / "data").symlink_to(tmp_path / "data")
    with pytest.raises(InputError, match="outside"):
        OnnxModel(path)


def test_shapes_that_do_not_fit_name_the_node():
    with pytest.raises(InputError, match=r"MatMul.*does not fit"):
        verdict(parsed(PLAIN), parsed(PLAIN, w=(5, 4)))


def optimised(path, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = f"{path}.{level}.onnx", 4
    onnxruntime.InferenceSession(str(path), options)
    return options.optimized_model_filepath


def assert_seen_through(path, copy):
    assert any(x.domain.startswith("com.microsoft") for x in onnx.load(copy).graph.node)
    found = compare_whole(OnnxModel(path), OnnxModel(copy))
    assert found.verdict is Verdict.EQUIVALENT, found


@pytest.mark.parametrize("level", ["ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL"])
@pytest.mark.parametrize("name", ["resnet", "bert"])
def test_onnxruntimes_optimised_graphs(name, level, tmp_path):
    pytest.importorskip("transformers")
    from tests.support.whole.disguises import exported
    from tests.support.whole.zoo import ZOO

    sizes = {"embedding_size": 32, "hidden_sizes": [32, 48]} if name == "resnet" else {}
    path = exported(ZOO[name].build(**sizes), ZOO[name].example(), tmp_path / "a.onnx")
    assert_seen_through(path, optimised(path, level))


FUSED = {
    "Attention": (
        {"num_heads": 2},
        [(2, 5, 8), (8, 24), (24,), np.array([[1, 1, 0, 1, 0]] * 2, "i4")],
    ),
    "Attention ": (
        {"num_heads": 2, "unidirectional": 1},
        [(2, 5, 8), (8, 24), (24,), np.array([3, 5], "i4")],
    ),
    "MultiHeadAttention": ({"num_heads": 2}, [(2, 5, 8), (2, 3, 8), (2, 3, 8), (24,)]),
    "SkipLayerNormalization": ({"epsilon": 0.1}, [(2, 5, 8), (2, 5, 8), (8,), (8,), (8,)]),
    "SkipSimplifiedLayerNormalization": ({"epsilon": 0.1}, [(2, 5, 8), (2, 5, 8), (8,), (8,)]),
    "EmbedLayerNormalization": (
        {"epsilon": 0.1},
        [
            np.array([[4, 0, 2]], "i4"),
            np.array([[0, 1, 1]], "i4"),
            (5, 8),
            (6, 8),
            (2, 8),
            (8,),
            (8,),
        ],
    ),
    "FusedMatMul": ({"alpha": 0.3, "transB": 1}, [(2, 5, 8), (2, 3, 8)]),
    "FusedGemm": ({"activation": "LeakyRelu", "activation_alpha": 0.2}, [(5, 8), (8, 3), (3,)]),
    "FusedConv": (
        {"activation": "Clip", "activation_params": [0.0, 2.0]},
        [(1, 2, 5, 5), (3, 2, 2, 2)],
    ),
    "RotaryEmbedding": ({"interleaved": 1}, [(1, 3, 8), np.array([[0, 4, 2]]), (6, 2), (6, 2)]),
    "BiasGelu": ({}, [(2, 8), (8,)]),
    "FastGelu": ({}, [(2, 8), (8,)]),
    "QuickGelu": ({"alpha": 1.5}, [(2, 8)]),
}


@pytest.mark.parametrize("operator", FUSED)
def test_onnxruntimes_own_operators(operator):
    helper, rng, (attributes, given) = onnx.helper, np.random.default_rng(0), FUSED[operator]
    inputs = {
        f"x{k}": rng.normal(size=x).astype("f4") if isinstance(x, tuple) else x
        for k, x in enumerate(given)
    }
    outputs = ["y", "lengths"] if operator.startswith("Embed") else ["y"]
    node = helper.make_node(operator.strip(), inputs, outputs, domain="com.microsoft", **attributes)
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    graph = helper.make_graph([node], "g", ports, [helper.make_empty_tensor_value_info("y")])
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    model = OnnxModel(helper.make_model(graph, opset_imports=opsets, ir_version=10))
    program = model.lower(inputs)
    assert all(x.op is not Op.OPAQUE for x in program.nodes)
    np.testing.assert_allclose(interpret(program, inputs)["y"], model.run(inputs)["y"], atol=1e-4)
