"""A few bytes cannot ask for gigabytes."""

import tracemalloc

import numpy as np
import onnx
import pytest

from netident.errors import InputError
from netident.formats import load
from tests.support.onnx_models import assert_matches_runtime, write_model

ROW = "(float[1,1] x) => (float[1,?] y)"
BIG = 2**24 - 8
CONSTANTS = {
    "wide": [1, BIG],
    "medium": [1, 2**17],
    "pads": [0, 0, 0, BIG],
    "o": [[1.0]],
    "row": [1, 2**13],
    "column": [2**13, 1],
    "start": 0.0,
    "step": 1.0,
    "stop": float(BIG),
    "line": [1, 1, 1],
    "K": np.ones((1, 1, 1)),
}
OUTER = "r = ConstantOfShape(row) c = ConstantOfShape(column)"
GRAPHS = [
    "c = ConstantOfShape(wide) y = MatMul(x, c)",
    "c = ConstantOfShape(wide) y = Add(x, c)",
    "c = Range(start, stop, step) y = Mul(x, c)",
    *(f"c = {name}({x}, wide) y = Add(x, c)" for name in ("Expand", "Tile") for x in "ox"),
    *(f"c = Pad({x}, pads) y = Add(x, c)" for x in "ox"),
    *(f"{OUTER} m = {name}(c, r) y = Add(x, m)" for name in ("Add", "MatMul", "Max", "Pow")),
    f"{OUTER} e = Add(x, r) y = Add(e, c)",
    f"r = Reshape(x, line) y = Conv<pads=[0,{BIG}]>(r, K)",
    "c0 = ConstantOfShape(medium) "
    + " ".join(f"c{k + 1} = Neg(c{k})" for k in range(300))
    + " y = Add(x, c300)",
    "c0 = Identity(o) "
    + " ".join(f"c{k + 1} = Concat<axis=1>(c{k}, c{k})" for k in range(24))
    + " y = Add(x, c24)",
]


def assert_refused_in_little_memory(path):
    with pytest.raises(InputError):  # The modules that this imports must not count.
        load(path)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="past the limit"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("body", GRAPHS, ids=lambda body: body[-50:])
def test_large_computed_tensors(body, tmp_path):
    assert_refused_in_little_memory(write_model(tmp_path / "m.onnx", ROW, body, **CONSTANTS))


@pytest.mark.parametrize("shape", [f"1,{BIG}", f"{BIG},1", "N,N,N,N,N,N,N,N,N,N,N,N," * 2 + "1"])
def test_a_large_input(shape, tmp_path):
    ports = f"(float[{shape}] x) => (float[?] y)"
    assert_refused_in_little_memory(write_model(tmp_path / "m.onnx", ports, "y = Relu(x)"))


def test_a_large_product_of_two_thin_matrices(tmp_path):
    body = "c = ConstantOfShape(s) r = Transpose(c) u = MatMul(x, c) y = MatMul(u, r)"
    ports = "(float[1,4000] x) => (float[1,4000] y)"
    assert_refused_in_little_memory(write_model(tmp_path / "m.onnx", ports, body, s=[4000, 1]))


def test_weights_beside_the_file_count_towards_its_size(tmp_path):
    ports, body = "(float[N,700] x) => (float[N,700] y)", "n = Neg(A) y = MatMul(x, n)"
    path = write_model(tmp_path / "m.onnx", ports, body, A=(700, 700))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    assert path.stat().st_size < 500
    assert_matches_runtime(load(path), path)


def test_a_small_kernel_may_still_unroll_into_a_large_layer(tmp_path):
    ports = "(float[N,1,28,28] x) => (float[N,8,1,1] y)"
    body = "c = Conv(x, K) r = Relu(c) y = GlobalAveragePool(r)"
    path = write_model(tmp_path / "m.onnx", ports, body, K=(8, 1, 3, 3))
    assert_matches_runtime(load(path), path)


HUGE = {
    "square": [20_000, 20_000],
    "start": 0.0,
    "step": 1.0,
    "stop": 4e8,
    "by": [1.0, 4e8],
    "two": [0.0, 1.0],
}


@pytest.mark.parametrize(
    "body",
    [
        "c = ConstantOfShape(square) s = ReduceSum(c) y = Add(x, s)",
        "c = Range(start, stop, step) s = ReduceSum(c) y = Add(x, s)",
        "c = Expand(x, square) e = Exp(c) y = ReduceSum(e)",
        'c = Resize(x, "", by) y = ReduceSum(c)',
        "c = OneHot(x, stop, two) y = ReduceSum(c)",
    ],
)
@pytest.mark.parametrize(
    "command", ["compare {0} {0}", "compare {0} {0} --data {1}", "inspect {0}", "align {0} {0}"]
)
def test_a_whole_model_has_such_limits_too(body, command, cli, tmp_path):
    path = write_model(tmp_path / "m.onnx", ROW, body, **HUGE)
    np.save(tmp_path / "x.npy", np.ones((2, 1), np.float32))
    run = cli(*command.format(path, tmp_path / "x.npy").split())
    assert run.code == 2
    assert "past the limit" in run.err
