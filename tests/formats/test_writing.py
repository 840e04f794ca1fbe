"""What we write runs elsewhere, and reads back as it was."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from netident.activations import NAMES, get_activation
from netident.activations.identifiable import identifiable_activation
from netident.errors import InputError
from netident.formats import load, save
from netident.formats.precision import rounded, weight_arrays
from netident.network import FLOAT32, INPUT, Layer, Network, Port, Precision, Signature
from tests.support.networks import random_graph, random_network
from tests.support.onnx_models import ports_of, run_rows, sample_rows, session

SPECS = [
    *NAMES,
    *("leaky_relu(0.1)", "leaky_relu(3)", "leaky_relu(-1)", "elu(0.3)", "clipped_relu(0.7)"),
    *("isru(2.5)", "soft_clipping(8)", "soft_clipping(1e-6)"),
    *("identifiable(clipped_relu, epsilon=0.001)", "identifiable(arctan, epsilon=0.1)"),
]


def assert_identical(a, b):
    def outline(network):
        return [(x.name, x.activation, list(x.weights)) for x in network.layers], network.head

    assert outline(a) == outline(b)
    assert all(map(np.array_equal, weight_arrays(a), weight_arrays(b)))
    assert a.precision == b.precision


@pytest.mark.parametrize("spec", SPECS)
def test_each_activation_keeps_float64_accuracy_in_onnxruntime(spec, tmp_path):
    save(Network.from_layers([[[1.0]]], None, [spec]), tmp_path / "model.onnx")
    sizes = np.concatenate([np.linspace(0, 45, 2001), np.geomspace(1e-30, 1e60, 300)])
    x = np.concatenate([sizes, -sizes])[:, None]
    (y,) = session(tmp_path / "model.onnx").run(None, {"input": x})
    activation = get_activation(spec)
    np.testing.assert_allclose(y, activation(x), rtol=1e-15, atol=1e-15 + activation.value_error)


@pytest.mark.parametrize("spec", [spec for spec in SPECS if spec != "identity"])
@pytest.mark.parametrize(("dtype", "head"), [(None, "softmax"), ("float32", "log_softmax")])
def test_onnx_with_skips_and_a_head_runs_and_reads_back(spec, dtype, head, tmp_path):
    network = replace(random_graph((3, 5, 4, 2), spec, skip_chance=1), head=head)
    path, rows = tmp_path / "model.onnx", sample_rows(network)
    save(network, path, dtype=dtype)
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_allclose(run_rows(path, rows), network(rows), atol=2e-5 if dtype else 1e-13)
    assert_identical(load(path), rounded(network, dtype))


def test_a_function_is_judged_by_its_body_and_not_its_name(tmp_path):
    save(random_network((2, 3, 1), "softsign"), tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    constant = model.functions[0].node[0].attribute[0].t
    constant.CopyFrom(onnx.numpy_helper.from_array(np.array(1 + 1e-9), constant.name))
    onnx.save(model, tmp_path / "model.onnx")
    network = load(tmp_path / "model.onnx")
    rows = sample_rows(network)
    np.testing.assert_allclose(network(rows), run_rows(tmp_path / "model.onnx", rows), atol=1e-14)


def test_float32_ports_keep_weights_that_float32_cannot_hold(tmp_path):
    ports = Signature((Port("x", (1, 3, 1), "float32"),), (Port("y", (1, 2), "float32"),))
    network, path = replace(random_network((3, 5, 2)), signature=ports), tmp_path / "model.onnx"
    save(network, path)
    assert ports_of(path) == [("x", [1, 3, 1], "tensor(float)"), ("y", [1, 2], "tensor(float)")]
    assert_identical(load(path), network)
    rows = sample_rows(network)
    assert (run_rows(path, rows) == network(rows).astype(np.float32)).all()

    save(rounded(network, "float32"), path)
    assert "Cast" not in {node.op_type for node in onnx.load(path).graph.node}


def test_ports_that_no_longer_fit_give_way_to_rows(tmp_path):
    ports = Signature((Port("x", (1, 6), "float32"),), (Port("y", (1, 2), "float32"),))
    save(replace(random_network((3, 2)), signature=ports), tmp_path / "model.onnx")
    assert ports_of(tmp_path / "model.onnx")[0] == ("input", ["batch", 3], "tensor(double)")


AWKWARD = Network(
    2,
    (
        Layer("input", {INPUT: np.zeros((0, 2))}, [], "relu"),
        Layer("a/b\0é", {}, [0.5, -1.0], "tanh"),
        Layer("a/b\0é", {INPUT: np.ones((1, 2))}, [1e-300], "gelu"),
        Layer("", {0: np.zeros((1, 0)), 1: [[2.0, 3.0]], 2: [[1e300]]}, [1.0]),
    ),
    precision=Precision.of_digits(7),
    signature=Signature((Port("x", (None, 2), "float64"),), (Port("y", ("n", 1), "float64"),)),
)


def test_empty_constant_and_oddly_named_layers_run_in_onnxruntime(tmp_path):
    save(AWKWARD, tmp_path / "model.onnx")
    rows = sample_rows(AWKWARD)
    np.testing.assert_allclose(run_rows(tmp_path / "model.onnx", rows), AWKWARD(rows), rtol=1e-9)


@pytest.mark.parametrize("name", ["model.npz", "model.safetensors", "MODEL.NPZ"])
def test_our_tensor_files_hold_any_network_exactly(name, tmp_path):
    @given(st.lists(st.integers(1, 4), min_size=2, max_size=5), st.sampled_from(SPECS))
    def round_trips(layout, spec):
        network = replace(random_graph(layout, spec), head="softmax")
        save(network, tmp_path / name)
        assert_identical(load(tmp_path / name), network)

    round_trips()
    save(AWKWARD, tmp_path / name)
    assert_identical(load(tmp_path / name), AWKWARD)
    assert load(tmp_path / name).signature == AWKWARD.signature
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_float32_rounds_and_says_so(tmp_path):
    network = random_network((3, 4, 2))
    save(network, tmp_path / "model.npz", dtype="float32")
    with np.load(tmp_path / "model.npz") as arrays:
        assert (arrays["fc1.weight"] == network.layers[0].weights[INPUT].astype("f4")).all()
    assert load(tmp_path / "model.npz").precision == FLOAT32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade netident"),
        ({"precision": {"name": "x", "relative": 1, "absolute": 0}}, "impossible precision"),
    ],
)
def test_a_description_is_checked(change, message, tmp_path):
    save(random_network((3, 2)), tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as file:
        arrays = dict(file)
    arrays["netident"] = json.dumps(json.loads(arrays["netident"].item()) | change)
    np.savez(tmp_path / "model.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "model.npz")


def test_a_refused_write_leaves_the_old_file(tmp_path):
    own = identifiable_activation(np.tanh, slopes=(0, 1), limits=(-1, 1))
    for network, name, dtype, message in [
        (AWKWARD, "a.onnx", "float32", "too large for float32"),
        (AWKWARD, "a.nnet", None, "only a chain of ReLU layers"),
        (AWKWARD, "a.h5", None, "ending in .onnx"),
        (AWKWARD, "a.npz", "int8", "dtype"),
        (random_network((2, 2, 1), own), "a.onnx", None, "function of your own"),
        (random_network((2, 2, 1), own), "a.npz", None, "function of your own"),
    ]:
        (tmp_path / name).write_text("old")
        with pytest.raises(InputError, match=message):
            save(network, tmp_path / name, dtype=dtype)
        assert (tmp_path / name).read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 4
