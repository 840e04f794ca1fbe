"""A free axis is read as the batch only where the graph does the same at every size of it."""

import numpy as np
import pytest

from netident.errors import InputError
from netident.formats import load
from tests.support.onnx_models import session, write_model

CONSTANTS = {
    "K": (2, 2, 3),
    "P": (2, 2, 1),
    "zero": [0],
    "one": [1],
    "two": [2],
    "nine": [9],
    "pair": [0, 1],
    "pads": [0, 0, 0, 0, 0, 7],
    "rows": [2, -1],
    "flat": [1, -1],
    "table": [1.0, 2.0, 3.0],
    "last": [-1],
    "end": [2**63 - 1],
    "lead": [1, 2, -1],
}
WIDE = "Conv<pads=[5,5], dilations=[5]>"
ALONG_TIME = [
    f"y = {WIDE}(x, K)",
    "y = Conv(x, K)",
    "y = Conv<strides=[4]>(x, P)",
    "y = AveragePool<kernel_shape=[3], pads=[1,1]>(x)",
    "y = GlobalAveragePool(x)",
    "y = Slice(x, zero, nine, two)",
    "y = Slice(x, zero, two, two)",
    "y = Gather<axis=2>(x, pair)",
    "p = Pad(x, pads) y = Slice(p, zero, two, two)",
    f"r = Reshape(x, lead) y = {WIDE}(r, K)",
    f"q = Squeeze(x, zero) u = Unsqueeze(q, zero) y = {WIDE}(u, K)",
    "s = Shape(x) t = Gather(s, two) d = Div(t, nine) k = Gather(table, d) y = Mul(x, k)",
    "s = Shape(x) t = Gather(s, two) e = Min(t, nine) y = Slice(x, zero, e, two)",
]


@pytest.mark.parametrize("batch", ["N", "1"])
@pytest.mark.parametrize("body", ALONG_TIME)
def test_a_step_along_a_free_time_axis_is_refused(body, batch, tmp_path):
    ports = f"(float[{batch},2,T] x) => (float[?,?,?] y)"
    with pytest.raises(InputError, match='"x" leaves the size of axis 2 open'):
        load(write_model(tmp_path / "m.onnx", ports, body, **CONSTANTS))


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[N,2] x", "y = Slice(x, zero, nine, zero)"),
        ("float[N,2] x", "y = Reshape(x, rows)"),
        ("float[N,2] x, float[2] c", "m = ReduceMean<axes=[0]>(x) y = Add(m, c)"),
        ("float[N,2,T] x, float[N,2] c", "m = ReduceMean<axes=[2], keepdims=0>(x) y = Add(m, c)"),
    ],
)
def test_other_graphs_that_only_seem_to_work_row_by_row(inputs, body, tmp_path):
    path = write_model(tmp_path / "m.onnx", f"({inputs}) => (float[?,?] y)", body, **CONSTANTS)
    with pytest.raises(InputError, match=r"mixes the samples|open"):
        load(path)


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv(x, P)",
        "y = Slice(x, zero, end, two)",
        "s = Shape(x) t = Gather(s, two) y = Slice(x, zero, t, two)",
        "s = Shape(x) c = Gather(s, one) f = Cast<to=1>(c) y = Div(x, f)",
        "s = Shape(x) z = ConstantOfShape(s) y = Add(x, z)",
        "s = Shape(x) e = Equal(s, last) w = Where(e, one, s) c = Expand(x, w) y = Tanh(c)",
        "s = Shape(x) n = ReduceProd(s) f = Reshape(x, n) t = Tanh(f) y = Reshape(t, s)",
        "c = Concat<axis=0>(x, x) t = Tanh(c) a, b = Split(t) y = Add(a, b)",
    ],
)
def test_steps_that_treat_each_moment_alike_are_read(body, tmp_path):
    ports = "(float[N,2,T] x) => (float[N,2,T] y)"
    path = write_model(tmp_path / "m.onnx", ports, body, **CONSTANTS)
    x = np.random.default_rng(0).normal(size=(4, 2, 11)).astype("f4")
    (expected,) = session(path).run(None, {"x": x})
    found = load(path)(x.transpose(0, 2, 1).reshape(-1, 2))
    np.testing.assert_allclose(found, expected.transpose(0, 2, 1).reshape(-1, 2), atol=1e-5)


def test_an_input_without_a_batch_goes_with_every_sample(tmp_path):
    ports = "(float[N,2] x, float[2] c) => (float[N,2] y)"
    network = load(write_model(tmp_path / "m.onnx", ports, "y = Sub(x, c)"))
    assert network([5.0, 7.0, 1.0, 2.0]).tolist() == [4, 5]
