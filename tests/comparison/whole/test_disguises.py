"""One function, written in two ways, is EQUIVALENT."""

import numpy as np
import pytest

import netident as ni
from netident.model import InputPort, elementwise, layers
from netident.model.dense import DenseModel
from tests.support.programs import (
    BATCH,
    Written,
    linear,
    mlp,
    mlp_tensors,
    moved,
    tensors_of,
)
from tests.support.verdicts import assert_equivalent

SEEDS = pytest.mark.parametrize("seed", range(3))


@SEEDS
def test_shuffled_and_rescaled_neurons_are_equivalent(seed):
    tensors = mlp_tensors(seed)
    found = assert_equivalent(mlp(tensors), mlp(moved(tensors, "fc1", "fc2", seed)), rng=seed)
    assert "randomised test" in found.message.splitlines()[0]
    assert found.sensitivity < 1e-4
    assert {shapes["x"][0] for shapes in found.shapes} == {1, 2}


@SEEDS
def test_split_flipped_and_unread_neurons_are_equivalent(seed):
    w = mlp_tensors(seed)
    extra = np.random.default_rng(seed).normal(size=(6, 1)).astype(np.float32)
    wider = w | {
        "fc1.weight": np.hstack([w["fc1.weight"], 3 * w["fc1.weight"][:, :1], extra]),
        "fc1.bias": np.hstack([w["fc1.bias"], 3 * w["fc1.bias"][:1], np.float32(1)]),
        "fc2.weight": -np.vstack(
            [
                w["fc2.weight"][:1] / 4,
                w["fc2.weight"][1:],
                w["fc2.weight"][:1] / 4,
                0 * w["fc2.weight"][:1],
            ]
        ),
        "fc2.bias": -w["fc2.bias"],
        "fc3.weight": -w["fc3.weight"],
    }
    assert_equivalent(mlp(w), mlp(wider), rng=seed)
    assert_equivalent(mlp(wider), mlp(w), rng=seed)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (elementwise.silu, lambda b, x: x * (b.unit("tanh", x * -0.5) * -0.5 + 0.5)),
        (elementwise.relu, lambda b, x: x + b.unit("relu", -x)),
        (
            elementwise.hard_sigmoid,
            lambda b, x: elementwise.minimum(b, elementwise.relu(b, x + 3), 6) / 6,
        ),
        (
            lambda b, x: elementwise.leaky_relu(b, x, 0.1),
            lambda b, x: b.where(elementwise.greater(b, 0, x), x * 0.1, x),
        ),
        (
            lambda b, x: b.softmax(x),
            lambda b, x: (e := b.unit("exp", x - b.max(x, -1, True))) / b.sum(e, -1, True),
        ),
        (
            lambda b, x: b.softmax(x * 3),
            lambda b, x: b.softmax((x - b.max(x, None, True)) * 3),
        ),
        (
            lambda b, x: x / b.power(x * x + 1, 0.5),
            lambda b, x: x * b.power(x * x * 4 + 4, -0.5) * 2,
        ),
    ],
)
def test_two_spellings_of_one_function_are_equivalent(first, second):
    assert_equivalent(mlp(mlp_tensors(), first), mlp(mlp_tensors(), second))


def test_attention_over_equal_rows_is_that_row():
    def attended(b, x):
        return b.reshape(b.softmax(b.reshape(x, (-1, 1, 6))) @ np.full((6, 1), 0.3), (-1, 1))

    constant = mlp(mlp_tensors(), extra=lambda b, x: 0.3)
    assert_equivalent(mlp(mlp_tensors(), extra=attended), constant)


def test_units_may_lie_along_any_axis_and_in_any_grouping():
    tensors = tensors_of({"conv": (6, 3, 3, 3), "mix": (6, 4)}, 0)

    def first(b, w, x):
        hidden = elementwise.relu(b, layers.conv(b, x, w["conv"]))
        return {"y": b.moveaxis(hidden, 1, -1) @ w["mix"]}

    def second(b, w, x):
        halves = (b.slice(w["conv"], 0, *ends) for ends in [(2, 6), (0, 2)])
        turned = (b.transpose(layers.conv(b, x, half), (3, 2, 0, 1)) for half in halves)
        hidden = b.concat([elementwise.relu(b, each) for each in turned][::-1], -1)
        return {"y": b.transpose(hidden, (2, 1, 0, 3)) @ w["mix"]}

    ports = [InputPort("x", (BATCH, 3, 6, 7), "float32")]
    assert_equivalent(Written(first, tensors, ports), Written(second, tensors, ports))


@pytest.mark.parametrize(
    "activation", ["relu", "leaky_relu(0.2)", "sigmoid", "gelu", "elu", "isru", "clipped_relu"]
)
def test_a_network_is_a_whole_model(activation):
    w = mlp_tensors()
    matrices, biases = ([w[f"fc{k}.{x}"].T for k in (1, 2, 3)] for x in ("weight", "bias"))
    network = ni.Network.from_layers(matrices, biases, activation, head="softmax")
    assert_equivalent(DenseModel(network), DenseModel(network))


def test_wide_layers_are_matched():
    tensors = tensors_of(
        {"fc1.weight": (6, 9000), "fc1.bias": (9000,), "fc2.weight": (9000, 2), "fc2.bias": (2,)}, 0
    )

    def forward(b, w, x):
        return {"y": linear(b, w, "fc2", elementwise.relu(b, linear(b, w, "fc1", x)))}

    ports = [InputPort("x", (3, 6), "float32")]
    assert_equivalent(
        Written(forward, tensors, ports), Written(forward, moved(tensors, "fc1", "fc2"), ports)
    )
