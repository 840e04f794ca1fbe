"""`verify` of model files, whose tensors each have a rounding of their own."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import netident as ni
from tests.support.networks import random_network


def arrays(network):
    weights = [layer.weights[index - 1] for index, layer in enumerate(network.layers)]
    return weights, [layer.bias for layer in network.layers]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("layout", "activation"),
    [((4, 16, 2), "relu"), ((3, 8, 8, 2), "relu"), ((3, 8, 1), "tanh"), ((3, 6, 6, 1), "gelu")],
)
def test_a_rounded_copy_never_fails(layout, activation, dtype, seed):
    network = random_network(layout, activation, seed)
    copy = ni.Network.from_layers(
        *([x.astype(dtype) for x in side] for side in arrays(network)), activation
    )
    result = ni.verify(ni.probes(network), copy)
    assert result.outside == 0
    assert result.passed or dtype is not np.float16


def test_one_coarse_tensor_loosens_no_other():
    (first, last), (bias, _) = (
        [np.float32(x) for x in side] for side in arrays(random_network((4, 16, 2)))
    )
    probes = ni.probes(ni.Network.from_layers([first, last], [bias, [1.001, 2]], "relu"))
    biases = [bias, np.array([1.001, 2]).astype(np.float16)]
    assert ni.verify(probes, ni.Network.from_layers([first, last], biases, "relu"))
    moved = ni.Network.from_layers([first * np.float32(1.003), last], biases, "relu")
    assert ni.verify(probes, moved).outcome == "failed"


def test_fixed_decimals_pass(tmp_path):
    network = random_network((2, 25, 1))
    rows = [row for w, b in zip(*arrays(network), strict=True) for row in (*w, *b[:, None])]
    lines = ["2,2,1,25", "2,25,1", *"00000", *(",".join(f"{x:.4f}" for x in row) for row in rows)]
    (tmp_path / "a.nnet").write_text("\n".join(lines) + "\n")
    assert ni.verify(ni.probes(network), ni.load(tmp_path / "a.nnet"))


def test_a_file_that_overflows_on_the_probes_does_not_pass(tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 20]>
        g (float[n, 1] x) => (float[n, 1] y) <float[1, 2] A = {1, -2}, float[2, 1] B = {1, 3}> {
            half = Cast<to = 10>(x) back = Cast<to = 1>(half)
            z = MatMul(back, A) h = Relu(z) y = MatMul(h, B)
        }"""
    )
    onnx.save(model, tmp_path / "a.onnx")
    copy = ni.load(tmp_path / "a.onnx")
    original = ni.Network.from_layers([[[1], [-2]], [[1, 3]]], None, "relu")
    wide, narrow = (ni.verify(ni.probes(original, box=(-x, x)), copy) for x in (1e6, 1))
    assert (wide.outcome, "overflows" in wide.message) == ("undecided", True)
    assert (narrow.outcome, "to float16" in narrow.message) == ("passed", True)
