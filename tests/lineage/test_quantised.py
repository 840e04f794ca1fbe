import netident as ni
from tests.support.onnx_models import write_model
from tests.support.quantising import quantise, with_plain_opsets


def test_dynamic_quantisers_are_no_layers(tmp_path):
    body = "one = MatMul(x, W) r = Tanh(one) two = MatMul(r, U) s = Tanh(two) y = MatMul(s, V)"
    ports = "(float[n, 64] x) => (float[n, 4] y)"
    path = write_model(tmp_path / "m.onnx", ports, body, W=(64, 48), U=(48, 48), V=(48, 4))
    lineage = ni.align(path, quantise(with_plain_opsets(path), "dynamic")).lineage
    *hidden, _ = lineage.layers
    assert [layer.source for layer in hidden] == ["one", "two"]
