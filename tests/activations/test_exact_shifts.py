from fractions import Fraction

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from netident.activations.identifiable import PI, exact, identifiable_activation, sqrt
from netident.errors import InputError

SIGMA = identifiable_activation("clipped_relu", epsilon=0.1)
SHIFTS = SIGMA.shifts


def test_arithmetic_is_exact():
    assert sqrt(2) * sqrt(6) == 2 * sqrt(3) == sqrt(12)
    assert (1 + sqrt(2)) ** 2 - 2 * sqrt(2) == 3
    assert exact("0.1") == Fraction(1, 10) != exact(0.1)
    assert exact("sqrt(1/2) / pi") == sqrt(2) / (2 * PI)
    assert not sqrt(0)
    assert exact("1e-350") * 10**350 == 1
    assert hash(exact("1/2")) == hash(0.5)


@pytest.mark.parametrize("text", ["1/2 + sqrt(2)", "-3/4*sqrt(5)*pi**-2 - pi", "0"])
def test_text_round_trips(text):
    assert exact(repr(exact(text))) == exact(text)


def test_floats_are_nearest_despite_cancellation():
    with mpmath.workdps(200):
        assert float((sqrt(2) - 1) ** 80) == float((mpmath.sqrt(2) - 1) ** 80)
    assert float(sqrt(2)) == np.sqrt(2)


@pytest.mark.parametrize(
    "text", ["e", "1/0", "1/(1+pi)", "sqrt(-1)", "sqrt(pi)", "2**0.5", "9**9**9", "1 +", "1e999"]
)
def test_what_is_not_exact_is_refused(text):
    with pytest.raises(InputError):
        exact(text)


def test_shifts_stay_exact_where_floats_lose_them():
    assert float(SHIFTS[40]) == 40 * SHIFTS.spacing
    assert SHIFTS[40] - SHIFTS[39] != SHIFTS[41] - SHIFTS[40]
    assert SHIFTS.index(SHIFTS[-(10**12)]) == -(10**12)
    assert float(SHIFTS[40]) not in SHIFTS


def lies_in(point, omega, theta):
    """Membership by brute force, without `Shifts.index`."""
    return any(omega * point + theta == SHIFTS[k] for k in range(-12, 13))


def test_a_witness_exists_when_the_first_2m_minus_2_points_are_covered():
    copies = [(1, 0), *((-1, SHIFTS[k] + SHIFTS[k + 1]) for k in (0, 2, 4))]
    witness = SHIFTS.witness(copies)
    assert (witness.copy, witness.index) == (0, 6)
    assert [lies_in(witness.point, *copy) for copy in copies] == [True, False, False, False]


@given(st.lists(st.tuples(*[st.integers(-2, 2)] * 3), min_size=1, max_size=4))
def test_a_witness_lies_in_exactly_one_copy(draws):
    # Each copy is made to pass through one of the first shifts.
    copies = list({(2 * n + 1, SHIFTS[j] - (2 * n + 1) * SHIFTS[k]): 0 for n, j, k in draws})
    witness = SHIFTS.witness(copies)
    holders = [index for index, copy in enumerate(copies) if lies_in(witness.point, *copy)]
    assert holders == [witness.copy]


@pytest.mark.parametrize("copies", [[], [(2, 0)], [(1, 0.5), (1, "1/2")], [(1.5, 0)]])
def test_copies_outside_the_definition_are_refused(copies):
    with pytest.raises(InputError):
        SHIFTS.witness(copies)


def test_cutting_the_sum_off_creates_a_dependence_among_clone_free_neurons():
    k = np.arange(-2.0, 3)
    c, s, alpha = SIGMA.series.coefficients(k), SHIFTS.rounded(k), SIGMA.series.alpha
    x = np.linspace(-1, 1, 101)[:, None]

    def spread(sigma):
        return np.ptp((sigma(s + x) + sigma(s - x)) @ c)

    assert spread(lambda t: 0.5 + np.tanh(alpha * (t[..., None] - s)) @ c) < 1e-15
    assert spread(SIGMA) > 1e-2
