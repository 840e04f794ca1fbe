import numpy as np
import pytest

import netident as ni
from tests.support.onnx_models import write_model
from tests.support.quantising import quantise, with_plain_opsets


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
def test_a_copy_that_was_calibrated_on_other_inputs_is_related(form, tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).uniform(0, 0.1, (64, 30)).astype(np.float32)
    monkeypatch.setattr("tests.support.quantising.inputs_for", lambda *_: pixels)
    body = "one = MatMul(x, W) r = Relu(one) two = MatMul(r, U) s = Relu(two) y = MatMul(s, V)"
    ports = "(float[n, 30] x) => (float[n, 4] y)"
    path = write_model(tmp_path / "m.onnx", ports, body, W=(30, 20), U=(20, 20), V=(20, 4))
    lineage = ni.align(path, quantise(with_plain_opsets(path), form)).lineage
    assert [layer.source for layer in lineage.layers[:2]] == ["one", "two"]
    assert lineage.layers[1].distance < 0.1


def test_dynamic_quantisers_are_no_layers(tmp_path):
    body = "one = MatMul(x, W) r = Tanh(one) two = MatMul(r, U) s = Tanh(two) y = MatMul(s, V)"
    ports = "(float[n, 64] x) => (float[n, 4] y)"
    path = write_model(tmp_path / "m.onnx", ports, body, W=(64, 48), U=(48, 48), V=(48, 4))
    lineage = ni.align(path, quantise(with_plain_opsets(path), "dynamic")).lineage
    *hidden, _ = lineage.layers
    assert [layer.source for layer in hidden] == ["one", "two"]
