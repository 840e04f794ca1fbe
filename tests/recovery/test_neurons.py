import numpy as np
import pytest

from netident.recovery.shallow.neurons import Neurons


@pytest.mark.parametrize(
    ("second_row", "second_point", "distinct"),
    [([-2, 1e-9], [1, 0], False), ([1, 0], [1.001, 0], True), ([1, 1e-3], [1, 0], True)],
)
def test_two_neurons_on_one_hyperplane_are_not_distinct(second_row, second_point, distinct):
    points, rows = np.array([[1.0, 0], second_point]), np.array([[1.0, 0], second_row])
    neurons = Neurons.through(points, rows, np.array([[1.0], [-0.5]]), np.full(2, 1e-9))
    assert neurons.are_distinct() == distinct
