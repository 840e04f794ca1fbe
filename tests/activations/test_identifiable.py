import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import mpmath
import numpy as np
import pytest

from netident.activations import get_activation
from netident.activations.identifiable import identifiable_activation
from netident.errors import InputError

LISTED = [
    *("clipped_relu", "sigmoid", "tanh", "arctan", "softsign"),
    *("isru(2)", "clipped_identity(0.7)", "soft_clipping(5)"),
]
EXTREME = ["clipped_relu(6)", "isru(1e4)", "soft_clipping(1e-6)", "soft_clipping(3e3)"]
BUMP = {"slopes": (-0.86, 0.86), "limits": (0, 0)}


def bump(x):
    return np.exp(-np.square(np.clip(x, -40, 40)))


def clipped(x):
    return min(max(x, 0), 1)


def reference(rho, slope_range, epsilon, z, order=0, count=260):
    """The definition, in 40 digits. Terms left of the range are whole steps, which telescope."""
    with mpmath.workdps(40):
        alpha = mpmath.mpf(slope_range * math.log(2) / epsilon)
        beta = mpmath.mpf(epsilon / (2 * slope_range))
        centre = round(z.real / float(beta))
        window = range(centre - count // 2, centre + count // 2)
        total = 0 if order else rho(beta * (window[0] - 0.5))
        for k in {*window, *range(-40, 41)}:
            b = 2 * k if k > 0 else 1 - 2 * k
            rise = rho(beta * (k + 0.5)) - rho(beta * (k - 0.5))
            nudge = (-1 if rise < 0 else 1) * epsilon / 20 * mpmath.mpf(2) ** -b
            tanh = mpmath.tanh(alpha * (z - beta * (k + mpmath.pi**-b)))
            step = [(1 + tanh) / 2, alpha * (1 - tanh**2) / 2, alpha**2 * (tanh**3 - tanh)][order]
            total += (rise * (k in window) + nudge) * step
        return complex(total)


@pytest.mark.parametrize("epsilon", [0.1, 1e-3, 1e-6])
@pytest.mark.parametrize(("name", "rho"), [("clipped_relu", clipped), ("arctan", mpmath.atan)])
def test_values_and_derivatives_match_the_definition(name, rho, epsilon):
    sigma = identifiable_activation(name, epsilon=epsilon)
    alpha = sigma.series.alpha
    for x in (-70.0, -3.3 * epsilon, 0.0, 0.3717, 1 + 0.4 * epsilon):
        value, slope, bend = (reference(rho, 1, epsilon, x, order).real for order in range(3))
        assert sigma.series(x) == pytest.approx(value, abs=6e-16)
        assert sigma(x) == pytest.approx(value, abs=sigma.value_error)
        assert sigma.derivative(x) == pytest.approx(slope, abs=3e-10 + 1e-15 * alpha)
        assert sigma.second_derivative(x) == pytest.approx(bend, abs=1e-15 * alpha**2)


@pytest.mark.parametrize("name", LISTED + EXTREME)
def test_the_error_is_within_the_bound_on_the_whole_line(name):
    rho = get_activation(name)
    for epsilon in 10.0 ** -np.arange(1, 7):
        sigma = identifiable_activation(name, epsilon=epsilon)
        x = np.append(sigma.sample_points()[::23], [-1e300, 1e300])
        assert np.abs(sigma.series(x) - rho(x)).max() <= sigma.error_bound
        assert sigma.error_bound + sigma.value_error < epsilon


@pytest.mark.parametrize("name", LISTED)
@pytest.mark.parametrize("epsilon", [0.03, 7e-4, 1e-5])
def test_the_table_matches_the_direct_sum(name, epsilon):
    sigma = identifiable_activation(name, epsilon=epsilon)
    rng = np.random.default_rng(1)
    x = np.concatenate([rng.normal(size=3000), 1 + 20 * epsilon * rng.normal(size=300)])
    assert np.abs(sigma(x) - sigma.series(x)).max() <= sigma.value_error / 2


def test_the_measured_error_of_the_clipped_relu():
    sigma = identifiable_activation("clipped_relu", epsilon=1e-3)
    assert (sigma.series.alpha, sigma.series.beta) == (pytest.approx(693.147), 0.0005)
    assert sigma.measured_error() == pytest.approx(0.507e-3, rel=1e-3)


def test_values_depend_on_neither_batches_nor_history_nor_threads():
    x = np.random.default_rng(2).normal(size=64)
    at_once, in_turn = (identifiable_activation(bump, epsilon=0.02, **BUMP) for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(at_once(x), list(pool.map(in_turn, x)))


def test_shapes_and_special_values():
    sigma = identifiable_activation("softsign", epsilon=0.01)
    left, right = (tail.intercept for tail in sigma.tails)
    x = [-np.inf, -1.79e308, np.nan, 1.79e308, np.inf]
    np.testing.assert_allclose(sigma(x), [left, left, np.nan, right, right], rtol=1e-15)
    np.testing.assert_allclose(sigma([-0.0, 5e-324, -5e-324]), sigma.series(0.0), atol=1e-15)
    assert sigma(np.zeros((0, 3))).shape == (0, 3)
    grid = np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(sigma(grid.T), sigma(grid).T)


def test_stated_slopes_and_images_hold():
    x = np.linspace(-2, 2, 8001)
    for sigma in (
        identifiable_activation("clipped_identity", epsilon=0.1),
        identifiable_activation(bump, epsilon=0.1, **BUMP),
    ):
        slopes = sigma.series(x, order=1)
        assert sigma.slopes[0] <= slopes.min() <= slopes.max() <= sigma.slopes[1]
        low, high = sigma.image(x[:1], x[-1:])
        assert low[0] <= sigma(x).min() <= sigma(x).max() <= high[0]


def test_the_form_of_the_paper():
    sigma = identifiable_activation("clipped_relu", epsilon=0.1)
    series, k = sigma.series, np.arange(-100.0, 101)
    assert (series.coefficients(k) > 0).all()
    terms = series.coefficients(k) * np.tanh(series.alpha * (0.3 - sigma.shifts.rounded(k)))
    assert series.constant + terms.sum() == pytest.approx(sigma(0.3), abs=1e-14)


def test_complex_values_and_poles():
    sigma = identifiable_activation("clipped_relu", epsilon=0.1)
    period = math.pi / sigma.series.alpha
    for z in (0.3 + 0.1j, -0.02 + 0.2266j, 0.9 - 3j):
        assert sigma(z) == pytest.approx(reference(clipped, 1, 0.1, z), rel=1e-12)
        assert sigma(z + 1j * period) == pytest.approx(sigma(z), rel=1e-11)
    poles = sigma.poles(0.09, 0.21 + 1j * period)
    np.testing.assert_allclose(poles, [float(sigma.shifts[k]) + 0.5j * period for k in (2, 3, 4)])
    assert np.isnan(sigma(poles)).all()
    residues = 1e-9 * sigma(poles + 1e-9) * sigma.series.alpha
    np.testing.assert_allclose(residues, sigma.series.coefficients([2, 3, 4]), rtol=1e-5)
    with pytest.raises(InputError, match="smaller"):
        sigma.poles(-1e9, 1e9 + 1j)


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "silu", "gelu", "identity"])
def test_catalogue_continuations_extend_the_real_functions(name):
    g, x = get_activation(name), np.linspace(-5, 5, 41)
    np.testing.assert_allclose(g(x + 0j), g(x), atol=1e-14)
    z = x + 0.7j
    differences = (g(z + 1e-6j) - g(z - 1e-6j)) / 2e-6j
    np.testing.assert_allclose(g.continuation.derivative(z), differences, atol=1e-8)
    if poles := g.continuation.poles:
        assert np.abs(g(poles.nearest(z) + 1e-9)).min() > 1e8


def test_a_function_that_is_not_meromorphic_takes_no_complex_arguments():
    with pytest.raises(InputError, match="real arguments only"):
        get_activation("relu")(1j)


def test_an_own_function_that_rises_and_falls():
    sigma = identifiable_activation(bump, epsilon=0.01, **BUMP)
    assert sigma.measured_error() <= sigma.error_bound < 0.01
    for x in (-0.8, 0.003, 1.5):
        expected = reference(lambda t: mpmath.exp(-t * t), 1.72, 0.01, x).real
        assert sigma(x) == pytest.approx(expected, abs=sigma.value_error)


def test_the_value_error_covers_an_own_function_that_is_steep_far_away():
    sigma = identifiable_activation(
        lambda x: np.tanh(x - 1000), epsilon=0.01, slopes=(0, 1), limits=(-1, 1)
    )
    for x in (999.3, 1000.01, 1000.4):
        expected = reference(lambda t: mpmath.tanh(t - 1000), 1, 0.01, x).real
        assert sigma(x) == pytest.approx(expected, abs=sigma.value_error)


def test_the_table_cannot_miss_a_narrow_bump_in_an_own_function():
    def rho(x):
        return np.maximum(0, 2e-3 - np.abs(x - 4.0871))

    sigma = identifiable_activation(rho, epsilon=1e-3, slopes=(-1, 1), limits=(0, 0))
    x = np.linspace(4, 4.25, 2001)
    np.testing.assert_allclose(sigma(x), sigma.series(x), atol=sigma.value_error)


@pytest.mark.parametrize("name", ["tanh", "clipped_relu(6)", "isru"])
def test_spec_and_pickle_round_trip(name):
    sigma = identifiable_activation(name, epsilon=1 / 300)
    assert get_activation(sigma.portable_spec) == sigma == pickle.loads(pickle.dumps(sigma))
    assert sigma != identifiable_activation(name, epsilon=0.00333)
    assert get_activation(f" Identifiable({name}) ") == identifiable_activation(name)


def test_own_functions_are_never_confused_and_never_saved_by_name():
    first = identifiable_activation(bump, **BUMP)
    second = identifiable_activation(lambda x: bump(x - 1), **BUMP)
    assert first != second
    assert first == copy.deepcopy(first) == pickle.loads(pickle.dumps(first))
    assert pickle.loads(pickle.dumps(first))(0.3) == first(0.3)
    for attempt in (lambda: first.portable_spec, lambda: get_activation(first.spec)):
        with pytest.raises(InputError, match="function of your own"):
            attempt()
    custom = replace(get_activation("arctan"), name="mine")
    assert identifiable_activation(custom).target.own


@pytest.mark.parametrize(
    ("rho", "options", "reason"),
    [
        *((name, {}, "unbounded") for name in ("relu", "gelu", "elu", "softplus", "identity")),
        *(("tanh", {"epsilon": e}, "epsilon") for e in (0, -1, np.nan, np.inf, 1e-15, "x", None)),
        ("tanh", {"slopes": (0, 1)}, "known already"),
        (np.tanh, {}, "needs slopes"),
        (np.tanh, {"slopes": (0, 1)}, "needs limits"),
        (np.tanh, {"slopes": (0.1, 1), "limits": (-1, 1)}, "cannot bound"),
        (np.tanh, {"slopes": (0, 0.9), "limits": (-1, 1)}, "outside the stated"),
        (np.tanh, {"slopes": (0, 1), "limits": (0, 1)}, "does not settle"),
        (np.sin, {"slopes": (-1, 1), "limits": (0, 0)}, "does not settle"),
        (np.sign, {"slopes": (0, 1e6), "limits": (-1, 1)}, "jumps"),
        (np.exp, {"slopes": (0, 1), "limits": (0, 1)}, "not finite"),
        (math.tanh, {"slopes": (0, 1), "limits": (-1, 1)}, "vectorize"),
        (lambda x: np.tanh(x, dtype="f4"), {"slopes": (0, 1), "limits": (-1, 1)}, "float64"),
    ],
)
def test_what_lies_outside_the_hypotheses_is_refused(rho, options, reason):
    with pytest.raises(InputError, match=reason):
        identifiable_activation(rho, **options)


@pytest.mark.parametrize(
    "spec", ["identifiable", "identifiable(tanh, eps=1)", "identifiable(relu)"]
)
def test_bad_specs_are_refused(spec):
    with pytest.raises(InputError):
        get_activation(spec)
