"""The identifiable activation through the rest of the library."""

import pickle
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import netident as ni
from netident import graph
from tests.support.disguises import shuffle, split
from tests.support.graphs import zero_network
from tests.support.networks import random_network

SIGMA = ni.identifiable_activation("clipped_relu", epsilon=0.01)
OWN = ni.identifiable_activation(np.tanh, epsilon=0.05, slopes=(0, 1), limits=(-1, 1))
NETWORK = random_network((3, 5, 4, 2), SIGMA)
X = np.random.default_rng(0).normal(size=(20, 3))


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".onnx"])
def test_saving_and_loading(suffix, tmp_path):
    path = tmp_path / f"model{suffix}"
    ni.save(NETWORK, path)
    np.testing.assert_array_equal(ni.load(path)(X), NETWORK(X))
    assert ni.load(path).layers[0].activation == SIGMA
    with pytest.raises(ni.InputError, match="function of your own"):
        ni.save(random_network((3, 2, 1), OWN), path)
    assert ni.load(path).widths == NETWORK.widths


@pytest.mark.parametrize("name", ["clipped_relu", "sigmoid", "arctan", "soft_clipping(5)"])
def test_onnxruntime_computes_the_same_sum(name, tmp_path):
    network = random_network((3, 5, 2), ni.identifiable_activation(name, epsilon=0.05))
    ni.save(network, tmp_path / "model.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": X})
    np.testing.assert_allclose(found, network(X), atol=1e-13)


def test_a_network_on_an_own_function_is_pickled_faithfully():
    network = random_network((3, 2, 1), OWN)
    copy = pickle.loads(pickle.dumps(network))
    np.testing.assert_array_equal(copy(X), network(X))
    assert graph.isomorphism(network, copy)


def test_reduce_and_inspect_cite_the_theorem():
    reduction = ni.reduce(split(NETWORK))
    assert reduction.network.widths == NETWORK.widths
    assert ni.reduce(NETWORK).minimal
    assert "Theorems 3 and 4" in str(ni.inspect(NETWORK))


def test_compare_proves_both_verdicts():
    assert ni.compare(NETWORK, shuffle(NETWORK)).verdict is ni.Verdict.EQUIVALENT
    zero = ni.Network.from_layers([[[0.0]]], None, [])
    assert ni.compare(zero_network(SIGMA), zero).verdict is ni.Verdict.DIFFERENT


def test_compare_cites_theorem_3_where_no_float_shows_the_difference():
    first, second, last = NETWORK.layers
    a, b = (
        replace(NETWORK, layers=(first, replace(second, bias=[bias, *second.bias[1:]]), last))
        for bias in (50, 60)
    )
    np.testing.assert_allclose(a(X), b(X), atol=1e-15)
    result = ni.compare(a, b, timeout=0.5)
    assert result.verdict is not ni.Verdict.EQUIVALENT
    assert "Theorem" in str(result)


def test_two_own_functions_are_never_taken_for_one():
    other = ni.identifiable_activation(
        lambda x: np.tanh(x - 1), epsilon=0.05, slopes=(0, 1), limits=(-1, 1)
    )
    a, b = (random_network((3, 2, 1), sigma) for sigma in (OWN, other))
    assert ni.compare(a, b).verdict is ni.Verdict.DIFFERENT
    assert graph.amalgam(a, b).network.widths == (2, 2)


def test_the_torch_module_is_differentiable():
    torch = pytest.importorskip("torch")
    module, x = ni.to_torch(NETWORK), torch.tensor(X[:3], requires_grad=True)
    np.testing.assert_allclose(module(x).detach(), NETWORK(X[:3]), atol=1e-14)
    assert torch.autograd.gradcheck(module, x)
    assert torch.autograd.gradgradcheck(module, x, atol=1e-3)
    assert graph.isomorphism(ni.from_torch(module), NETWORK)


def test_the_training_example_loses_no_accuracy():
    pytest.importorskip("torch")
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "train_identifiable.py")
    original, identifiable = example["main"](seed=1, epochs=10)
    assert identifiable > 0.9
    assert abs(identifiable - original) < 0.015
