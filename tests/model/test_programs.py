"""The primitives and the compound operations, against NumPy and finite differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from netident.activations import NAMES, get_activation
from netident.model import Builder, Interpreter, elementwise, indexing, interpret, layers
from netident.model.axes import channel_axes
from netident.model.gradients import gradient
from netident.model.ranges import ranges
from netident.model.weights import Weight, share_precisions

RNG = np.random.default_rng(0)
KERNEL = RNG.normal(size=(4, 2, 2, 3))


def program_of(function, x):
    b = Builder()
    return b.finish({"y": function(b, b.input("x", x.shape, x.dtype))})


def value_of(function, x):
    return interpret(program_of(function, x), {"x": x})["y"]


@pytest.mark.parametrize("name", NAMES)
def test_each_activation_of_the_catalogue_keeps_its_values(name):
    activation, x = get_activation(name), np.linspace(-9, 9, 181)
    found = value_of(lambda b, x: elementwise.activate(b, x, activation), x)
    np.testing.assert_allclose(found, activation(x), atol=1e-12)


@given(st.lists(st.tuples(*[st.none() | st.integers(-3, 3)] * 2), min_size=1, max_size=3))
def test_clips_combine_to_the_same_values(bounds):
    def clipped(b, x):
        for low, high in bounds:
            x = elementwise.clip(b, x, low, high)
        return x

    expected = x = np.linspace(-5, 5, 41)
    for low, high in bounds:
        expected = np.clip(expected, low, high)
    np.testing.assert_allclose(value_of(clipped, x), expected, atol=1e-12)


@pytest.mark.parametrize("divisor", [-49, -7, -1, 1, 3, 49, 1000])
def test_whole_division_is_exact(divisor):
    x = np.arange(-5000, 5000)
    assert (value_of(lambda b, x: elementwise.divide_whole(b, x, divisor), x) == x // divisor).all()
    found = value_of(lambda b, x: elementwise.remainder(b, x, divisor, "trunc"), x)
    assert (found == np.fmod(x, divisor)).all()


@pytest.mark.parametrize("equation", ["abc,abd->acd", "...c,...c", "abb,acd->dc", "abc,dec"])
def test_einsum_agrees_with_numpy(equation):
    x = RNG.normal(size=(2, 3, 3))
    found = value_of(lambda b, x: indexing.einsum(b, equation, [x, x * x]), x)
    np.testing.assert_allclose(found, np.einsum(equation, x, x * x))


@pytest.mark.parametrize(
    "function",
    [
        lambda b, x: layers.conv(
            b, x, b.value(KERNEL), strides=[2, 1], pads=[(1, 0), (2, 2)], dilations=[1, 2]
        ),
        lambda b, x: layers.conv_transpose(b, x, b.value(KERNEL), strides=[2, 2], groups=2),
        lambda b, x: layers.max_pool(b, x, layers.window((2, 2), (2, 2), None), ceil=True),
        lambda b, x: layers.attention(b, x, x * 2, elementwise.gelu(b, x), causal=0),
        lambda b, x: layers.group_norm(b, x, 2, 1e-5),
        lambda b, x: b.softmax(b.cumsum(b.concat([x, b.take(x, [1, 1], 1)], 1), 2), 1, log=True),
    ],
)
def test_gradients_agree_with_finite_differences(function):
    x, direction = RNG.normal(size=(2, 1, 4, 5, 5))
    program = program_of(function, x)
    interpreter, end = Interpreter(program), program.outputs["y"]
    values = interpreter.run({"x": x[None]}, program.ancestors([end]))
    seed = RNG.normal(size=values[end].shape)
    ahead, behind = (value_of(function, x + step * direction) for step in (1e-6, -1e-6))
    slope = np.vdot(gradient(interpreter, values, end, seed)["x"], direction)
    assert slope == pytest.approx(np.vdot(seed, ahead - behind) / 2e-6, rel=1e-5)


@given(st.integers(0, 2**31))
def test_ranges_hold_every_value(seed):
    def function(b, x):
        kept = elementwise.logical_not(b, elementwise.equal(b, x, 1))
        counted = b.cumsum(kept, 0) * kept - 2 * x
        return b.where(elementwise.greater(b, counted, 0), elementwise.relu(b, x - 2), -counted)

    x = np.random.default_rng(seed).integers(-2, 5, 6)
    program = program_of(function, x)
    bounds = ranges(program, {"x": (np.full((1, 6), -2.0), np.full((1, 6), 4.0))})
    values = Interpreter(program).run({"x": x[None]}, bounds)
    assert program.outputs["y"] in bounds
    assert all(
        ((low <= values[k]) & (values[k] <= high)).all() for k, (low, high) in bounds.items()
    )


def test_channels_are_followed_through_an_axis_that_also_holds_positions():
    def heads(b, x):
        fused = b.reshape(x @ b.weight(Weight.of("w", RNG.normal(size=(4, 24)))), (5, 3, 8))
        return b.slice(b.reshape(b.moveaxis(fused, 1, 0), (15, 2, 4)), 0, 5, 10)

    program = program_of(heads, np.zeros((5, 4)))
    assert channel_axes(program)[program.outputs["y"]] == {1, 2}


def test_a_widened_model_shows_its_precision_in_small_tensors_too():
    sizes = [(30, 30), (2,)]
    weights = [Weight.of("", RNG.normal(size=n).astype("f2").astype("f4")) for n in sizes]
    weights.append(Weight.of("", RNG.normal(size=2).astype("f4")))
    share_precisions(weights)
    assert [x.precision.name for x in weights] == ["float16", "float16", "float32"]
