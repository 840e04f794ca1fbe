import cmath

import numpy as np
import pytest

from netident import graph, identifiable_activation, plot
from netident.errors import InputError
from tests.support.networks import random_graph, random_network

POLE = 0.5j * np.pi
CHAIN = graph.from_edges([("z", "a", 1), ("a", "b", 2)], "tanh", biases={"b": 0.3})


def test_complex_values_continue_the_real_ones():
    network = random_graph((3, 5, 4, 2), "silu")
    x = np.random.default_rng(0).normal(size=(6, 3))
    np.testing.assert_allclose(graph.evaluate_complex(network, x), network(x), atol=1e-14)
    z = 0.2 + 0.9j
    assert graph.evaluate_complex(CHAIN, [z]) == pytest.approx(cmath.tanh(2 * cmath.tanh(z) + 0.3))


def test_the_natural_domain_is_decided_node_by_node():
    edges = [("z", "a", 1), ("z", "b", 2), ("z", "c", -1)]
    edges += [("a", "cancels", 1), ("c", "cancels", 1), ("b", "clear", 1)]
    network = graph.from_edges(edges, "tanh", outputs=["a", "cancels", "clear"])
    assert graph.natural_domain(network, [[POLE], [POLE + 1e-9]]).tolist() == [
        [False, False, True],
        [True, True, True],
    ]
    assert np.isnan(graph.evaluate_complex(network, [POLE])).tolist() == [True, True, False]


def test_first_level_singularities_are_listed_completely():
    network = graph.from_edges([("z", "a", -2), ("z", "b", 1)], "tanh", biases={"a": 1, "b": 9})
    found = graph.singularities(network, 1 + 3j, -1)
    assert (found.complete, found.nodes) == (True, ("a", "a"))
    np.testing.assert_allclose(np.sort(found.points.imag), [np.pi / 4, 3 * np.pi / 4])
    np.testing.assert_allclose(found.points.real, 0.5)


def test_deeper_singularities_match_the_closed_form_and_pile_up():
    found = graph.singularities(CHAIN, -1 + 0.1j, 1 + 3j)
    assert not found.complete
    deep = found.points[found.levels == 2]
    n = np.arange(-20_000, 20_000)
    expected = np.arctanh((1j * np.pi * (n + 0.5) - 0.3) / 2) + 1j * np.pi * (n < 0)
    nearest = np.abs(deep[:, None] - expected).argmin(axis=1)
    np.testing.assert_allclose(deep, expected[nearest], atol=1e-10)
    assert len(set(nearest)) == len(deep)
    assert set(range(-10, 10)) <= set(n[nearest])
    assert np.abs(deep - POLE).min() < 0.01


def test_along_a_line_with_the_identifiable_activation():
    sigma = identifiable_activation("tanh", epsilon=0.5)
    network = random_network((2, 2, 1), sigma)
    origin, direction = np.array([0.1, 0.2]), np.array([3.0, -4.0])
    found = graph.singularities(network, -1, 1 + 4j, origin=origin, direction=direction)
    assert found.complete
    assert len(found.points) > 10
    assert not graph.natural_domain(network, origin + found.points[:, None] * direction).any()


def test_the_picture(tmp_path):
    plot(graph.singularities(CHAIN, -1, 1 + 3j, starts=50), tmp_path / "poles.png")
    assert (tmp_path / "poles.png").stat().st_size > 10_000


def test_refusals():
    for attempt, reason in [
        (lambda: graph.evaluate_complex(random_network((1, 2, 1)), [1j]), "meromorphic"),
        (lambda: graph.evaluate_complex(CHAIN, [1j, 2j]), "shape"),
        (lambda: graph.singularities(random_network((2, 2, 1), "tanh"), 0, 1j), "direction"),
        (lambda: graph.singularities(CHAIN, -1, 1 + 1e12j), "smaller"),
    ]:
        with pytest.raises(InputError, match=reason):
            attempt()
