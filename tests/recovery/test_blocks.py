"""Residual and gated blocks."""

import json

import numpy as np
import onnxruntime
import pytest
from scipy.special import expit

import netident as ni
from netident.cli.app import main
from tests.support.networks import random_block, random_network
from tests.support.oracles import black_box, misidentified, relative_error

BLOCK = random_block((8, 12, 8))


@pytest.mark.parametrize("activation", ["relu", "leaky_relu(0.1)", "gelu", "tanh"])
def test_a_residual_block_comes_back_as_its_neurons_and_a_skip(activation):
    branch = random_network((8, 12, 8), activation)
    result = ni.recover(lambda x: x + branch(x), 8)
    assert result.success
    assert result.network.widths == (12,)
    assert (result.network.output.weights[-1] == np.eye(8)).all()
    assert "residual block" in result.message
    assert relative_error(result.network, lambda x: x + branch(x)) < 1e-7
    assert result.identified[0].all()
    assert not misidentified(result, branch)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_a_residual_block_in_float32(activation):
    branch = black_box(random_network((8, 12, 8), activation), np.float32)
    result = ni.recover(lambda x: x.astype(np.float32) + branch(x).astype(np.float32), 8)
    assert repr(result.network) == f"8-12-8 ({activation}, with skips)"


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize(
    ("layout", "options"),
    [((16, 40, 16), {"bias": 0}), ((8, 12, 8), {"residual": True}), ((10, 6, 1), {})],
)
def test_gated_blocks(activation, layout, options):
    block = random_block(layout, activation, rng=1, **options)
    result = ni.recover(block, layout[0])
    assert result.success
    assert repr(result.network) == repr(block)
    assert relative_error(result.network, block) < 1e-7
    assert result.identified[0].all()
    assert not misidentified(result, block)


def test_a_torch_block_is_recovered_in_float64_and_says_so_in_float32():
    torch = pytest.importorskip("torch")

    class SwiGLU(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = torch.nn.Linear(6, 10), torch.nn.Linear(6, 10)
            self.down = torch.nn.Linear(10, 6)

        def forward(self, x):
            return self.down(torch.nn.functional.silu(self.gate(x)) * self.up(x))

    torch.manual_seed(0)
    module = SwiGLU()
    assert "module.double()" in ni.recover(module, 6).message
    result = ni.recover(module.double(), 6)
    assert repr(result.network) == "6-10-6 (gated silu)"
    assert relative_error(result.network, lambda x: module(torch.tensor(x)).detach().numpy()) < 1e-7


@pytest.mark.parametrize(
    "function",
    [
        lambda x: BLOCK(x) + x[:, :1] * x[:, 1:2],
        lambda x: BLOCK(x) + 1e-3 * np.tanh(x),
        lambda x: BLOCK(np.maximum(x, 0.1 * x)),
        lambda x: x * np.linalg.norm(x, axis=1, keepdims=True),
    ],
)
def test_what_only_grows_like_a_block_is_no_success(function):
    result = ni.recover(function, 8)
    assert result.status is ni.Status.NO_FIT
    assert not any(marks.any() for marks in result.identified)


@pytest.mark.parametrize(("dtype", "error"), [(None, 1e-13), ("float32", 1e-4)])
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_a_saved_block_runs_in_onnxruntime(tmp_path, activation, dtype, error):
    block = random_block((5, 7, 5), activation, residual=True)
    ni.save(block, tmp_path / "block.onnx", dtype=dtype)
    session = onnxruntime.InferenceSession(tmp_path / "block.onnx")
    points = np.random.default_rng(0).normal(size=(50, 5)).astype(dtype)
    assert np.abs(session.run(None, {"input": points})[0] - block(points)).max() < error


def test_a_block_that_npz_cannot_hold_is_kept_as_onnx(tmp_path, capsys):
    arguments = [f"{__file__}:BLOCK", "--inputs", "8", "--json", "-o", str(tmp_path / "block.npz")]
    assert main(["recover", *arguments, "--plot", str(tmp_path / "line.png")]) == 2
    report = json.loads(capsys.readouterr().out)
    assert (report["success"], report["gated"]) == (True, True)
    assert report["kept"] == [str(tmp_path / "block.onnx")]


def test_compare_takes_a_block_and_its_file(tmp_path):
    found = ni.recover(BLOCK, 8).network
    ni.save(found, tmp_path / "found.onnx")
    assert ni.compare(found, tmp_path / "found.onnx").verdict is ni.Verdict.EQUIVALENT
    assert ni.compare(found, random_block((8, 12, 8), rng=1)).verdict is ni.Verdict.DIFFERENT


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
def test_a_recovered_block_saved_in_float32_is_equivalent_to_its_original(tmp_path, activation):
    block, path = random_block((8, 12, 8), activation, residual=True), tmp_path / "found.onnx"
    ni.save(ni.recover(block, 8).network, path, dtype="float32")
    assert ni.compare(block, path).verdict is ni.Verdict.EQUIVALENT
    bias = block.up.bias + 1e-4 * np.eye(12)[3]
    changed = ni.GatedBlock(block.gate, ni.Layer("up", block.up.weights, bias), block.down)
    assert ni.compare(changed, path).verdict is ni.Verdict.DIFFERENT


def test_mismatched_layers_are_refused():
    with pytest.raises(ni.InputError, match="shape"):
        ni.GatedBlock(BLOCK.gate, random_block((8, 11, 8)).up, BLOCK.down)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("width", "bias"), [(3, 0.0), (12, 0.0), (20, 1e-6), (20, 1e-2)])
def test_a_narrow_gated_block_or_one_with_small_biases(width, bias, seed):
    rng = np.random.default_rng(seed)
    gate, up, down = rng.normal(size=(3, width, 12)) / 12**0.5
    shifts, lifts = bias * rng.normal(size=(2, width))

    def block(x):
        heights = x @ gate.T + shifts
        return (heights * expit(heights) * (x @ up.T + lifts)) @ down

    result = ni.recover(block, 12)
    assert result.success
    assert relative_error(result.network, block) < 1e-6
