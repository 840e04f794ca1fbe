import zipfile

import h5py
import numpy as np
import pytest
from scipy.signal import correlate
from scipy.special import softmax

from netident.errors import InputError
from netident.formats import load
from netident.formats.precision import weight_arrays
from tests.support.keras_files import (
    bounds,
    function,
    layer,
    wrapped,
    write_function,
    write_keras,
    write_named_weights,
)

RNG = np.random.default_rng(0)
A, B, C = (RNG.normal(size=shape).astype("f4") for shape in [(4, 4), (8, 3), (4, 2)])
GAIN, SHIFT, MEAN, VARIANCE = RNG.uniform(0.5, 2, (4, 4)).astype("f4")
X = RNG.normal(size=(9, 4))

both_layouts = pytest.mark.parametrize("name", ["model.h5", "model.keras"])


@both_layouts
def test_a_functional_model_with_skips(name, tmp_path):
    statistics = [GAIN, SHIFT, MEAN, VARIANCE]
    layers = [
        layer("Flatten", "flat", "x"),
        layer("Dense", "first", "flat", weights=[A, SHIFT], activation="linear"),
        layer("BatchNormalization", "norm", "first", weights=statistics, axis=[1], epsilon=1e-3),
        layer("LeakyReLU", "leak", "norm", alpha=float(np.float32(0.3))),
        layer("Dropout", "drop", "leak", rate=0.5),
        layer("Subtract", "skip", "drop", "flat"),
        layer("Concatenate", "both", "skip", "first", axis=-1),
        layer("Dense", "last", "both", weights=[B], use_bias=False, activation="softmax"),
    ]
    path = write_keras(tmp_path / name, [2, 2], layers)
    first = X @ A + SHIFT
    z = (first - MEAN) / np.sqrt(VARIANCE.astype(float) + 1e-3) * GAIN + SHIFT
    expected = softmax(np.hstack([np.maximum(z, 0.3 * z) - X, first]) @ B, axis=1)
    network = load(path)
    np.testing.assert_allclose(network(X), expected, atol=1e-13)
    assert [x.name for x in network.layers] == ["first", "last"]
    assert network.precision.name == "float32, folded"
    np.testing.assert_allclose(load(path, until="norm")(X), z, atol=1e-13)


@both_layouts
def test_a_long_sequential_model_keeps_its_order(name, tmp_path):
    layers = [
        layer("Dense", f"d{k}", weights=[A / k, SHIFT], activation="tanh") for k in range(1, 13)
    ]
    expected = X
    for k in range(1, 13):
        expected = np.tanh(expected @ (A / k) + SHIFT)
    network = load(write_keras(tmp_path / name, [4], layers, sequential=True))
    np.testing.assert_allclose(network(X), expected, atol=1e-13)


def test_a_convolution_has_its_channels_last(tmp_path):
    kernel, settings = (
        A.reshape(2, 2, 4),
        {"strides": [1], "dilation_rate": [1], "padding": "valid"},
    )
    layers = [layer("Conv1D", "conv", weights=[kernel, SHIFT], **settings)]
    network = load(write_keras(tmp_path / "model.keras", [3, 2], layers, sequential=True))
    x = np.arange(6.0).reshape(3, 2)
    expected = np.hstack([correlate(x, kernel[..., k], "valid") for k in range(4)]) + SHIFT
    np.testing.assert_allclose(network(x.ravel()), expected.ravel(), atol=1e-6)


def test_numbers_that_keras_wraps(tmp_path):
    cap, zero = ({"class_name": "__numpy__", "config": {"value": x}} for x in (6.0, 0.0))
    relu = layer("ReLU", "r", "x", max_value=cap, negative_slope=zero, threshold=zero)
    assert (
        str(load(write_keras(tmp_path / "model.keras", [4], [relu])))
        == "4-4 (clipped_relu(cap=6.0))"
    )


def test_weights_alone_take_an_activation(tmp_path):
    layers = [layer("Dense", "z", weights=[A, SHIFT]), layer("Dense", "a", weights=[C, SHIFT[:2]])]
    write_keras(tmp_path / "new.weights.h5", [4], layers, sequential=True)
    with h5py.File(tmp_path / "old.h5", "w") as file:
        write_named_weights(file, layers)
    for name in ("new.weights.h5", "old.h5"):
        with pytest.raises(InputError, match="--activation"):
            load(tmp_path / name)
        found = load(tmp_path / name, activation="tanh")(X)
        np.testing.assert_allclose(found, np.tanh(X @ A + SHIFT) @ C + SHIFT[:2], atol=1e-13)
    write_keras(tmp_path / "skip.weights.h5", [4], [*layers, layer("Add", "sum")], sequential=True)
    with pytest.raises(InputError, match="Save the whole model"):
        load(tmp_path / "skip.weights.h5", activation="tanh")


@both_layouts
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        # No layer comes before it, so `--until` could not help.
        (layer("Lambda", "odd", "x", function="..."), r"\(Lambda\)(?!.*--until)"),
        (layer("Multiply", "odd", "x", "x"), "multiplies two computed values"),
        (layer("Activation", "odd", "x", activation="mish"), "mish"),
        (layer("Concatenate", "odd", "x", "x", axis=0), "mixes the samples"),
        (layer("Dense", "odd", "x", weights=[A, SHIFT, GAIN]), "Quantised"),
        (layer("Dense", "odd", "x", weights=[A * np.nan, SHIFT]), "'odd' contain NaN"),
    ],
)
def test_other_layers_are_refused(name, odd, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(write_keras(tmp_path / name, [4], [odd]))


def test_weights_in_another_file_are_not_read(tmp_path):
    path = write_keras(tmp_path / "model.h5", [4], [layer("Dense", "d", "x", weights=[A, SHIFT])])
    (tmp_path / "private").write_bytes(bytes(16))
    with h5py.File(path, "a") as file:
        del file["model_weights/d/d/bias:0"]
        outside = [(str(tmp_path / "private"), 0, 16)]
        file.create_dataset("model_weights/d/d/bias:0", (4,), "f4", external=outside)
    with pytest.raises(InputError, match="refers to another file"):
        load(path)


def test_the_reference_models(shared):
    models = shared / "models"
    keras, exported = (load(models / f"mnist_sigmoid.{suffix}") for suffix in ("h5", "onnx"))
    assert all(map(np.array_equal, weight_arrays(keras), weight_arrays(exported)))
    # Outputs of Keras 3.16 itself.
    assert load(models / "omlt_131_sigmoid.keras")([0.5]) == pytest.approx([0.48349488], rel=1e-5)
    assert load(models / "omlt_big.keras")([0.5]) == pytest.approx([7.747038e-05], rel=1e-5)
    found = load(models / "mlperf_ad01_bn.h5")(np.linspace(-40, 0, 640))[::300]
    assert found == pytest.approx([-47.96593, -22.853838, -13.958698], rel=1e-5)


@both_layouts
@pytest.mark.parametrize(
    ("description", "expected"),
    [
        (function("Average", "x", axis=1), X.mean(axis=1, keepdims=True)),
        (function("Subtract", 1, "x"), 1 - X),
        (function("LeakyRelu", "x", negative_slope=0.5), np.maximum(X, X / 2)),
        (function("Reshape", "x", newshape=[-1, 2, 2]), X),
        (function("GetItem", "x", [{"class_name": "__ellipsis__"}, 2]), X[:, 2:3]),
        (wrapped("nn.relu", ["x", 0, 0, {"name": None}]), np.maximum(X, 0)),
        (wrapped("nn.softmax", ["x", 0, 0, {}]), softmax(X, axis=1)),
        (wrapped("math.truediv", ["x", 0, 0, {"y": [1, 2, 3, 4]}]), X / [1, 2, 3, 4]),
        (wrapped("math.subtract", ["_CONSTANT_VALUE", -1, 3, {"y": ["x", 0, 0]}]), 3 - X),
        (wrapped("concat", [["x", 0, 0, {"axis": -1}]] * 2), np.hstack([X, X])),
        (
            wrapped("__operators__.getitem", ["x", 0, 0, {"slice_spec": [bounds(), bounds(1, 3)]}]),
            X[:, 1:3],
        ),
    ],
)
def test_functions_outside_layers(name, description, expected, tmp_path):
    network = load(write_function(tmp_path / name, description))
    np.testing.assert_allclose(network(X), expected, atol=1e-14)


@pytest.mark.parametrize(
    "description",
    [
        function("Average", "x", axis=None),
        function("Softmax", "x", axis=None),
        function("Sin", "x"),
        wrapped("nn.silu", ["x", 0, 0, {"beta": 2.0}]),
        wrapped("keras.backend.relu", ["x", 0, 0, {}]),
    ],
)
def test_other_functions_are_refused(description, tmp_path):
    with pytest.raises(InputError, match='layer "f"'):
        load(write_function(tmp_path / "model.h5", description))


def test_keras_2_names_no_nested_model_in_its_paths(tmp_path):
    settings = {"units": len(SHIFT), "activation": "linear", "use_bias": True}
    nested = {"class_name": "Dense", "config": {"name": "d", **settings}}
    for name in ("inner", "outer"):
        nested = {"class_name": "Sequential", "config": {"name": name, "layers": [nested]}}
    path = write_keras(
        tmp_path / "m.h5", [4], [layer("", "outer", description=nested)], sequential=True
    )
    with h5py.File(path, "a") as file:
        group = file["model_weights/outer"]
        group.attrs["weight_names"] = ["d/kernel:0", "d/bias:0"]
        group["d/kernel:0"], group["d/bias:0"] = A, SHIFT
    np.testing.assert_allclose(load(path)(X), X @ A + SHIFT, atol=1e-14)


def test_a_layer_saved_elsewhere_does_not_take_the_next_ones_weights(tmp_path):
    layers = [layer("Dense", name, weights=[A, SHIFT]) for name in ("shared", "own")]
    path = write_keras(tmp_path / "model.keras", [4], layers, sequential=True)
    only_one = write_keras(tmp_path / "own.weights.h5", [4], layers[1:], sequential=True)
    with zipfile.ZipFile(path) as archive:
        config = archive.read("config.json")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("config.json", config)
        archive.write(only_one, "model.weights.h5")
    with pytest.raises(InputError, match="shared with a nested model"):
        load(path, until="shared")


@pytest.mark.parametrize(
    ("kind", "config", "trait"),
    [
        ("Flatten", {"scale": 2}, 'has a setting "scale"'),
        ("Softmax", {}, 'lacks the setting "axis"'),
        ("Identity", {"autocast": True}, 'has a setting "autocast"'),
    ],
)
def test_a_custom_layer_with_the_name_of_a_built_in_one(kind, config, trait, tmp_path):
    path = write_keras(tmp_path / "m.h5", [4], [layer(kind, "own", "x", **config)])
    with pytest.raises(InputError, match=f"{trait}, unlike Keras's {kind}"):
        load(path)
