"""The options of a comparison of whole models."""

import numpy as np
import pytest

from netident.comparison.whole import compare_whole
from netident.errors import InputError
from netident.model import InputPort, elementwise
from tests.support.programs import (
    BATCH,
    Written,
    cast,
    changed,
    encoder,
    encoder_tensors,
    linear,
    mlp,
    mlp_tensors,
    moved,
)
from tests.support.verdicts import assert_different, assert_equivalent


def test_exact_and_atol_change_what_counts():
    a, b = mlp(mlp_tensors()), mlp(cast(mlp_tensors(), np.float16))
    assert_different(a, b, exact=True)
    assert_different(a, b, atol=1e-6)
    assert "No bound is proved" in assert_equivalent(a, b, atol=1).message.splitlines()[0]
    assert_equivalent(a, mlp(moved(mlp_tensors(), "fc1", "fc2", scaled=False)), exact=True)


def test_a_device_gives_the_same_verdicts():
    pytest.importorskip("torch")
    tensors = encoder_tensors()
    assert_equivalent(encoder(tensors), encoder(tensors), device="cpu")
    assert_different(encoder(tensors), encoder(changed(tensors, "up.bias", 0, 1)), device="cpu")
    with pytest.raises(InputError, match="device"):
        compare_whole(encoder(tensors), encoder(tensors), device="nowhere")


def test_exact_tells_apart_the_copies_of_a_neuron_that_only_rounding_separates():
    w = mlp_tensors()
    scales = np.linspace(0.3, 3, 12, dtype=np.float32)
    w["fc1.weight"][:, :12] = w["fc1.weight"][:, :1] * scales
    w["fc1.bias"][:12] = w["fc1.bias"][0] * scales
    assert_equivalent(mlp(w), mlp(moved(w, "fc1", "fc2", scaled=False)), exact=True)


@pytest.mark.parametrize(
    ("mean", "deviation", "tensor"),
    [(0, 1e-9, "fc1.weight"), (0, 1e9, "fc1.bias"), (1e9, 100, "fc1.bias")],
)
def test_the_size_of_the_example_hides_no_change(mean, deviation, tensor):
    w, x = mlp_tensors(), np.random.default_rng(0).normal(mean, deviation, (2, 6))
    example, other = {"x": x.astype(np.float32)}, mlp(changed(w, tensor, 0, 0.5))
    assert_different(mlp(w), other, example=example)
    copy = mlp(moved(w, "fc1", "fc2", scaled=False))
    assert not assert_equivalent(mlp(w), copy, example=example).proof.holds_for(mlp(w), other)


@pytest.mark.parametrize("given", [False, True])
def test_a_feature_in_large_units_hides_no_change(given):
    w, units = mlp_tensors(), np.float32([1, 1, 1e9, 1, 1, 1])
    w["fc1.weight"] /= units[:, None]
    example = {"x": np.float32([[1], [-1]]) * units} if given else None
    assert_different(mlp(w), mlp(changed(w, "fc1.weight", 2, 1e-9)), example=example)
    assert_equivalent(mlp(w), mlp(moved(w, "fc1", "fc2")), example=example)


@pytest.mark.parametrize("given", [False, True])
def test_nor_does_it_behind_an_activation_of_the_inputs(given):
    def forward(b, w, x):
        return {"y": b.unit("tanh", linear(b, w, "fc1", elementwise.relu(b, x)))}

    w, units = mlp_tensors(), np.float32([1, 1, 1e9, 1, 1, 1])
    w["fc1.weight"] /= units[:, None]
    ports = [InputPort("x", (BATCH, 6), "float32")]
    a, b = (Written(forward, x, ports) for x in (w, changed(w, "fc1.weight", 2, 1e-9)))
    assert_different(a, b, example={"x": np.float32([[1], [2]]) * units} if given else None)
