"""Nested and custom Keras layers. The rules are those that Keras 2.15 and 3.16 follow."""

import zipfile

import h5py
import numpy as np
import pytest
from scipy.special import erf

from netident import Verdict, compare
from netident.errors import InputError
from netident.formats import load
from tests.support.keras_files import (
    bounds,
    function,
    layer,
    tensor,
    wrapped,
    write_function,
    write_keras,
)

RNG = np.random.default_rng(0)
A, X = RNG.normal(size=(4, 4)).astype("f4"), RNG.normal(size=(9, 4))


def step(kind, name, *arguments, **config):
    nodes = [{"args": list(arguments), "kwargs": {}}] if arguments else []
    config = {"name": name, "trainable": True, **config}
    return {"class_name": kind, "name": name, "config": config, "inbound_nodes": nodes}


def times(name, source, scale):
    return step("Rescaling", name, source, scale=scale, offset=0)


def nested(name, given, inputs, steps, outputs, shape=(4,)):
    """Inputs and outputs are names, in lists and dictionaries."""

    def ends(item):
        if isinstance(item, str):
            return [item, 0, 0]
        return list(map(ends, item)) if isinstance(item, list) else {k: ends(item[k]) for k in item}

    names = inputs.values() if isinstance(inputs, dict) else inputs
    layers = [step("InputLayer", x, batch_shape=[None, *shape]) for x in names] + steps
    config = {"layers": layers, "input_layers": ends(inputs), "output_layers": ends(outputs)}
    return step("Functional", name, given, **config)


def write(path, *steps, **options):
    layers = [layer("", x["name"], description=x) for x in steps]
    return write_keras(path, [4], layers, **options)


HEADS = [times("three", tensor("i"), 3), times("two", tensor("i"), 2)]


@pytest.mark.parametrize("name", ["model.h5", "model.keras"])
def test_outputs_in_a_dictionary_are_numbered_by_key(name, tmp_path):
    inner = nested("inner", tensor("x"), ["i"], HEADS, {"mu": "two", "logvar": "three"})
    path = write(tmp_path / name, inner, times("of_mu", tensor("inner", 1), 1))
    assert (load(path)(X) == 2 * X).all()
    assert (load(path, until="inner")(X) == np.hstack([3 * X, 2 * X])).all()


def test_outputs_numbered_in_another_order_are_refused(tmp_path):
    inner = nested("inner", tensor("x"), ["i"], HEADS[::-1], {"mu": "two", "logvar": "three"})
    with pytest.raises(InputError, match="OrderedDict"):
        load(write(tmp_path / "m.keras", inner, times("of_mu", tensor("inner", 0), 1)))


def test_the_order_in_which_keys_were_written_does_not_matter(tmp_path):
    steps = times("two", tensor("x"), 2), times("three", tensor("x"), 3)
    outputs = {"mu": ["two", 0, 0], "logvar": ["three", 0, 0]}
    network = load(write(tmp_path / "m.keras", *steps, outputs=outputs))
    assert (network(X) == np.hstack([3 * X, 2 * X])).all()


BY_KEY = {"a": tensor("x"), "z": tensor("five")}


@pytest.mark.parametrize(
    ("inputs", "given"),
    [
        ({"z": "z", "a": "a"}, BY_KEY),
        ({"a": "a", "z": "z"}, dict(reversed(BY_KEY.items()))),
        ({"z": "z", "a": "a"}, {"b": tensor("five"), **BY_KEY}),
        (["z", "a"], BY_KEY),
        ({"z": "z", "a": "a"}, [tensor("x"), tensor("five")]),
    ],
)
def test_inputs_are_matched_by_key(inputs, given, tmp_path):
    difference = step("Subtract", "d", [tensor("z"), tensor("a")])
    inner = nested("inner", given, inputs, [difference], "d")
    path = write(tmp_path / "m.keras", times("five", tensor("x"), 5), inner)
    assert (load(path)(X) == 4 * X).all()


def test_a_sequential_model_hands_on_every_tensor(tmp_path):
    inner = nested("inner", tensor("x"), ["i"], HEADS, ["three", "two"])
    path = write(tmp_path / "m.keras", inner, step("Subtract", "d"), sequential=True)
    assert (load(path)(X) == X).all()


def test_a_nested_model_gets_the_rank_that_it_declares(tmp_path):
    total = step("GlobalAveragePooling1D", "mean", tensor("i"))
    inner = nested("inner", tensor("x"), ["i"], [total], "mean", shape=(4, 1))
    np.testing.assert_allclose(load(write(tmp_path / "m.keras", inner))(X)[:, 0], X.mean(axis=1))


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.parametrize(
    "custom",
    [
        step("Mine", "mine", tensor("first")) | {"module": None},
        step("Flatten", "mine", tensor("first")) | {"module": None},
        step("Flatten", "mine", tensor("first")) | {"module": "keras_cv.layers"},
        step("Mine", "mine", tensor("first")) | {"config": {}},
    ],
)
def test_a_custom_layer_is_called_that(custom, sequential, tmp_path):
    described = {k: x for k, x in custom.items() if not (sequential and k == "name")}
    layers = [layer("Flatten", "first", "x"), layer("", "mine", description=described)]
    path = write_keras(tmp_path / "m.keras", [4], layers, sequential=sequential)
    with pytest.raises(InputError, match=r"is a custom layer.*--until"):
        load(path)
    assert (load(path, until="first")(X) == X).all()


def op(name, *arguments, **options):
    return function(name, "x", *arguments, **options)


LEAKY = np.maximum(X, X / 4)


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        (op("ReLU", negative_slope=0.0, max_value=None, threshold=0.0), np.maximum(X, 0)),
        (op("ReLU", negative_slope=0.25, max_value=None, threshold=0.0), LEAKY),
        (op("ReLU", negative_slope=0.25, max_value=0.5, threshold=0.0), np.minimum(LEAKY, 0.5)),
        (op("Celu", alpha=2.0), np.where(X > 0, X, 2 * np.expm1(X / 2))),
        (op("HardSigmoid"), np.clip(X / 6 + 0.5, 0, 1)),
        (op("LogSigmoid"), -np.logaddexp(0, -X)),
        (op("Absolute"), abs(X)),
        (op("Minimum", 0.25), np.minimum(X, 0.25)),
        (op("Clip", x_min=-0.5, x_max=1.0), np.clip(X, -0.5, 1)),
        (op("Split", indices_or_sections=[1, 3], axis=1), X[:, :1]),
        (wrapped("split", ["x", 0, 0, {"num_or_size_splits": [-1, 1], "axis": 1}]), X[:, :3]),
        (wrapped("linalg.matmul", ["x", 0, 0, {"b": A.tolist()}]), X @ A),
        (wrapped("stack", [["x", 0, 0, {"axis": -1}]] * 2), np.repeat(X, 2, axis=1)),
    ],
)
def test_functions_between_layers(description, expected, tmp_path):
    network = load(write_function(tmp_path / "m.keras", description))
    np.testing.assert_allclose(network(X), expected, atol=1e-14)


@pytest.mark.parametrize(
    ("description", "message"),
    [
        (op("GetItem", bounds(0, 5)), "mixes the samples"),
        (op("Reshape", newshape=[2, -1]), "mixes the samples"),
        (op("ReLU", threshold=0.5), "jumps"),
        (step("Flatten", "f", tensor("x"), dtype="int32"), "int32"),
        (step("Softmax", "f") | {"inbound_nodes": [[["x", 0, 0, {"mask": [[1, 0]]}]]]}, "mask"),
    ],
)
def test_what_would_be_read_as_something_else_is_refused(description, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(write_function(tmp_path / "m.keras", description))


def test_the_gelu_of_keras_ops_is_the_approximate_one(tmp_path):
    def read(activation):
        layers = [layer("Activation", "a", "x", activation=activation)]
        return load(write_keras(tmp_path / "m.keras", [4], layers))(X)

    of_ops = read({"module": "keras.ops", "class_name": "function", "config": "gelu"})
    inner = np.sqrt(2 / np.pi) * (X + 0.044715 * X**3)
    np.testing.assert_allclose(of_ops, X * (1 + np.tanh(inner)) / 2, atol=1e-14)
    np.testing.assert_allclose(read("gelu"), X * (1 + erf(X / 2**0.5)) / 2, atol=1e-14)


WINDOW = {"pool_size": [3], "strides": [2]}


@pytest.mark.parametrize(
    ("kind", "config", "expected"),
    [
        ("AveragePooling1D", {**WINDOW, "padding": "valid"}, [2, 3]),
        ("AveragePooling1D", {**WINDOW, "padding": "same"}, [2, 3, 5, 6]),
        (
            "AveragePooling1D",
            {**WINDOW, "padding": "same", "data_format": "channels_first"},
            [0.5, 2.5, 4.5, 6.5],
        ),
        ("GlobalAveragePooling1D", {}, [3, 4]),
        ("GlobalAveragePooling1D", {"data_format": "channels_first"}, [0.5, 2.5, 4.5, 6.5]),
        ("ZeroPadding1D", {"padding": [1, 0]}, [0, 0, *range(8)]),
        ("Cropping1D", {"cropping": [1, 2]}, [2, 3]),
    ],
)
def test_pooling_padding_and_cropping(kind, config, expected, tmp_path):
    network = load(write_keras(tmp_path / "m.keras", [4, 2], [layer(kind, "p", "x", **config)]))
    assert network(np.arange(8.0)) == pytest.approx(expected)


def test_statistics_must_match_the_channels(tmp_path):
    norm = layer("BatchNormalization", "n", "x", weights=[np.ones(1)] * 4, axis=-1, epsilon=1e-3)
    with pytest.raises(InputError, match="statistics for 1 channel"):
        load(write_keras(tmp_path / "m.keras", [4], [norm]))


def test_mixed_precision_counts_as_rounding(tmp_path):
    def read(dtype):
        dense = layer("Dense", "d", "x", weights=[A], use_bias=False, dtype=dtype)
        return load(write_keras(tmp_path / "m.keras", [4], [dense]))

    full, mixed = read("float32"), read("mixed_float16")
    assert (mixed.output.weights[-1] == A.T.astype("f2")).all()
    assert compare(full, mixed).verdict is Verdict.EQUIVALENT


def test_a_small_file_cannot_unpack_to_gigabytes(tmp_path):
    flat = [layer("Flatten", "f", "x")]
    paths = [write_keras(tmp_path / name, [4], flat) for name in ("unwritten.h5", "zipped.keras")]
    with h5py.File(paths[0], "a") as file:
        file.create_dataset("zeros", (2**27,), "f8")
    with zipfile.ZipFile(paths[1], "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("config.json", b" " * 2**25)
    for path in (*paths, write_keras(tmp_path / "wide.keras", [2**23], flat)):
        with pytest.raises(InputError, match=r"past the limit of [\d,]+ for so small a file"):
            load(path)
