from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import netident as ni
from netident.oracle import BudgetSpent, Oracle
from netident.oracle.counting import BATCH_NUMBERS
from tests.support.networks import random_network
from tests.support.oracles import Recorder

POINTS = np.arange(12.0).reshape(4, 3)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
        (lambda x: np.log(x - 1), "NaN"),
        (lambda x: x.sum(), "one row per input"),
        (lambda x: x.T, "one row per input"),
        (lambda x: None, "real numbers"),
        (lambda x: x * 1j, "real numbers"),
        (lambda x: ["a"] * len(x), "real numbers"),
    ],
)
def test_a_misbehaving_function_is_named(function, cause):
    with pytest.raises(ni.OracleError, match=cause):
        Oracle(function, 3)(POINTS)


def test_a_change_of_shape_is_noticed():
    oracle = Oracle(lambda x: x[:, : len(x)], 3)
    oracle(POINTS[:2])
    with pytest.raises(ni.OracleError, match="changed shape"):
        oracle(POINTS)


def test_a_function_may_overwrite_its_input_and_reuse_its_output():
    buffer = np.empty(4)

    def function(x):
        x *= 2
        return np.sum(x, axis=1, out=buffer)

    oracle, points = Oracle(function, 3), POINTS.copy()
    first = oracle(points)
    oracle(points + 1)
    assert (points == POINTS).all()
    assert first.ravel().tolist() == [6, 24, 42, 60]


def test_batches_are_bounded_and_a_refused_request_asks_nothing():
    function = Recorder(lambda x: x[:, 0])
    oracle = Oracle(function, 1000, max_queries=2500)
    oracle(np.zeros((2000, 1000)))
    with pytest.raises(BudgetSpent):
        oracle(np.zeros((501, 1000)))
    assert max(batch.size for batch in function.batches) <= BATCH_NUMBERS
    assert oracle.queries == len(function.rows) == 2000


def test_results_do_not_depend_on_the_number_of_workers():
    network, found = random_network((10, 8, 2)), []
    for workers in (1, 5):
        with ThreadPoolExecutor(workers) as executor:
            found.append(ni.recover(network, 10, executor=executor).network)
    assert (found[0].output.weights[0] == found[1].output.weights[0]).all()
