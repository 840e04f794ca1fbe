"""The options of a comparison of whole models."""

import numpy as np
import pytest

from netident.comparison.whole import compare_whole
from netident.errors import InputError
from tests.support.programs import (
    cast,
    changed,
    encoder,
    encoder_tensors,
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
