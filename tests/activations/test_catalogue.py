import pickle

import mpmath
import numpy as np
import pytest

from netident.activations import NAMES, get_activation
from netident.errors import InputError

VARIANTS = ["leaky_relu(-0.5)", "leaky_relu(2)", "elu(2)", "clipped_relu(6)", "isru(3)"]
GRID = np.linspace(-45, 45, 90_001) + 1e-4 / 3

REFERENCES = {
    "softplus": lambda x: mpmath.log1p(mpmath.exp(x)),
    "silu": lambda x: x / (1 + mpmath.exp(-x)),
    "gelu": lambda x: x * mpmath.ncdf(x),
    "gelu_tanh": lambda x: (
        x / 2 * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + 0.044715 * x**3)))
    ),
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
    "elu": lambda x: x if x > 0 else mpmath.expm1(x),
    "isru(3)": lambda x: x / mpmath.sqrt(1 + 3 * x * x),
    "soft_clipping(1e-6)": lambda x: (
        mpmath.log((1 + mpmath.exp(1e-6 * x)) / (1 + mpmath.exp(1e-6 * (x - 1)))) / 1e-6
    ),
    "soft_clipping(5)": lambda x: (
        mpmath.log((1 + mpmath.exp(5 * x)) / (1 + mpmath.exp(5 * (x - 1)))) / 5
    ),
}


@pytest.fixture(params=[*NAMES, *VARIANTS])
def g(request):
    return get_activation(request.param)


@pytest.mark.parametrize("name", REFERENCES)
def test_values_match_high_precision(name):
    points = [-1e6, -800.0, -20.0, -1.5, -1e-3, 0.0, 0.7, 30.0, 800.0, 1e6]
    with mpmath.workdps(50):
        expected = [float(REFERENCES[name](mpmath.mpf(x))) for x in points]
    np.testing.assert_allclose(get_activation(name)(points), expected, rtol=1e-14, atol=1e-16)


def test_derivatives_match_differences(g):
    for function, derivative in [(g.value, g.derivative), (g.derivative, g.second_derivative)]:
        differences = (function(GRID + 1e-6) - function(GRID - 1e-6)) / 2e-6
        np.testing.assert_allclose(derivative(GRID), differences, atol=1e-7)


def test_stated_shape_holds(g):
    slopes = g.derivative(GRID)
    assert g.slopes[0] <= slopes.min() <= slopes.max() <= g.slopes[1] + 1e-15
    for side, line in zip((-1, 1), g.tails, strict=True):
        far = side * min(g.reach, 1e17)
        assert g(far) == pytest.approx(line.slope * far + line.intercept, abs=3e-16, rel=3e-16)
    if g.valley is not None:
        assert g(g.valley) <= g(g.valley + np.array([-1e-7, 1e-7])).min()
    low, high = g.image(np.array([-2.0]), np.array([0.3]))
    inside = g(np.append(np.linspace(-2, 0.3, 10_001), 0.0))
    np.testing.assert_allclose([low[0], high[0]], [inside.min(), inside.max()], atol=1e-7)


def test_stated_symmetries_hold(g):
    assert g.homogeneous == np.allclose(g(3 * GRID), 3 * g(GRID))
    if mirror := g.reflection:
        expected = mirror.sign * g(GRID) + mirror.slope * GRID + mirror.offset
        np.testing.assert_allclose(g(mirror.pivot - GRID), expected, atol=1e-13)
    if copy := g.rescaling:
        expected = copy.outer * copy.base(copy.inner * GRID + copy.shift) + copy.offset
        np.testing.assert_allclose(g(GRID), expected, atol=1e-14)


def test_spec_and_pickle_round_trip(g):
    assert get_activation(g.spec) == g == pickle.loads(pickle.dumps(g))


@pytest.mark.parametrize("spec", ["rellu", "elu(beta=1)", "elu(-1)", "elu(1e999)", "elu(open)", 3])
def test_bad_activations_are_refused(spec):
    with pytest.raises(InputError, match="activation"):
        get_activation(spec)


def test_the_derivative_is_monotone_between_inflections_and_breakpoints(g):
    cuts = np.searchsorted(GRID, sorted([*g.inflections, *g.breakpoints]))
    for slopes in np.split(g.derivative(GRID), cuts):
        changes = np.diff(slopes)
        assert changes.min() >= -1e-15 or changes.max() <= 1e-15
