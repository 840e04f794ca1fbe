from fractions import Fraction
from itertools import pairwise

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from netident import graph, identifiable_activation
from netident.errors import InputError
from tests.support.graphs import node_values

SIGMA = identifiable_activation("clipped_relu", epsilon=0.1)
WEIGHTS = ["1", "sqrt(2)", "1/2 + sqrt(2)", "-2/3", "pi", "sqrt(8) - pi/5"]
T = np.linspace(-1, 1, 11)[:, None]


def two_levels(first, second, activation=SIGMA, outputs=None):
    edges = [("t", f"a{j}", weight) for j, weight in enumerate(first)]
    for j in range(len(first)):
        edges += [(f"a{j}", f"b{p}", weight) for p, weight in enumerate(second)]
    biases = {f"a{j}": j / 8 for j in range(len(first))}
    return graph.from_edges(edges, activation, biases=biases, outputs=outputs)


def test_the_two_examples_of_the_paper():
    line = graph.rational_basis(["2/5", "-4/5", "3/2"])
    assert (line.rank, line.coordinates) == (1, ((1,), (-2,), (Fraction(15, 4),)))
    plane = graph.rational_basis(WEIGHTS[:3])
    assert (plane.indices, plane.coordinates) == ((0, 1), ((1, 0), (0, 1), (0.5, 1)))
    assert graph.rational_basis([1.0, np.sqrt(2)]).rank == 1


@pytest.mark.parametrize(
    "numbers", [["2/5", "-4/5"], WEIGHTS[:3], WEIGHTS[::-1], ["-1e-9", "1e9*sqrt(3)"]]
)
def test_kronecker_sequences_have_the_three_properties(numbers):
    basis = graph.rational_basis(numbers)
    target = [0.01, -0.02, 0.03][: basis.rank]
    terms = basis.kronecker(target, count=45)
    assert all(abs(a.t) < abs(b.t) for a, b in pairwise(terms))
    assert abs(terms[-1].t) > 1e9
    np.testing.assert_allclose(terms[-1].r, target, atol=1e-3 if "1e9" in numbers[1] else 1e-10)
    with mpmath.workdps(120):
        values = [precise(number) for number in basis.numbers]
        for t, r in terms:
            for value, row in zip(values, basis.coordinates, strict=True):
                parts = zip(row, basis.indices, r, strict=True)
                right = [q.numerator * values[j] * x / q.denominator for q, j, x in parts]
                gap = value * t.numerator / t.denominator - sum(right)
                assert abs(gap - mpmath.nint(gap)) < 1e-15 * (1 + sum(map(abs, right)))


def precise(number):
    return sum(
        mpmath.sqrt(radicand) * mpmath.pi**power * q.numerator / q.denominator
        for (radicand, power), q in number.terms
    )


weight_lists = st.lists(st.sampled_from(WEIGHTS), min_size=1, max_size=4, unique=True)


@given(weight_lists, weight_lists)
def test_feeding_the_node_to_every_new_input_gives_the_network_back(first, second):
    network = two_levels(first, second)
    result = graph.split_input(network)
    assert (result.node == "t") == (graph.rational_basis(first).rank > 1)
    value = T if result.node == "t" else node_values(network, T, [result.node])
    columns = [T if name == "t" else value for name in graph.inputs(result.network)]
    np.testing.assert_allclose(result.network(np.hstack(columns)), network(T), atol=1e-13)
    assert graph.is_non_degenerate(result.network)
    assert graph.clone_pairs(result.network) == []


def test_far_up_the_imaginary_axis_the_network_is_the_split_one_near_the_real_axis():
    network = two_levels(WEIGHTS[:3], ["1"])
    result = graph.split_input(network)
    t, r = result.basis.kronecker([0.01, -0.02], count=6)[-1]
    step = 1j * SIGMA.shifts.period
    far = graph.evaluate_complex(network, [0.11 + step * float(t)])
    near = graph.evaluate_complex(result.network, 0.11 + step * np.array(r))
    assert abs(t) > 100
    np.testing.assert_allclose(far, near, rtol=1e-8)


def test_at_rank_one_only_the_chosen_node_has_a_pole():
    first = ["a0", "a1", "a2"]
    network = two_levels(
        ["2*sqrt(3)", "3*sqrt(3)", "-sqrt(3)"], WEIGHTS[:3], outputs=[*first, "b0"]
    )
    result = graph.split_input(network)
    assert (result.node, result.new_inputs, result.outputs) == ("a1", ("u1", "u2"), (0, 2, 3))
    assert graph.inputs(result.network) == ("t", "u1", "u2")
    assert not graph.is_layered(result.network)
    values = graph.evaluate_complex(network, [result.pole])[:3]
    assert np.isnan(values).tolist() == [False, True, False]
    np.testing.assert_allclose(values[[0, 2]].imag, 0, atol=1e-12)


def test_what_cannot_be_split_is_refused():
    for network, reason in [
        (two_levels([1.0, np.sqrt(2)], [1], "tanh"), "rank 1"),
        (graph.from_edges([("t", "a", 1)], SIGMA), "no children"),
        (graph.from_edges([("s", "a", 1), ("t", "a", 1)], SIGMA), "one input"),
    ]:
        with pytest.raises(InputError, match=reason):
            graph.split_input(network)
    assert graph.split_node(two_levels([1, 2], WEIGHTS, "tanh"), "a0").basis.rank == 3
