"""Deep networks whose function could be taken for that of other neurons."""

from itertools import pairwise

import numpy as np
import pytest

from netident.activations import get_activation
from netident.network import Network
from netident.recovery import recover
from netident.recovery.check import Check
from netident.recovery.deep_relu.signs import Readers, orient
from tests.support.deep import wrongly_identified
from tests.support.networks import random_network


@pytest.mark.parametrize("seed", range(2))
def test_a_result_with_skips_everywhere_keeps_its_identified_neurons(monkeypatch, seed):
    monkeypatch.setattr("netident.recovery.deep_relu.finishing.PLAIN_REJECTIONS", 0)
    truth = random_network((12, 10, 8, 2), rng=seed)
    result = recover(truth, 12)
    assert result.success
    assert not result.network.is_chain
    assert result.identified[1].sum() >= 6
    assert not wrongly_identified(result, truth)


@pytest.mark.parametrize("seed", range(2))
def test_a_later_neuron_that_is_flat_is_not_identified_as_an_earlier_one(seed):
    """In the box it cuts off one corner, where no first-layer neuron switches."""
    rng = np.random.default_rng(seed)
    first = np.eye(4) + 0.1 * rng.random((4, 4))
    second, offsets = np.vstack([np.ones(4), np.eye(4)]), np.append(-3.4, np.ones(4))
    # The third layer's surfaces run into that corner, through four neurons that are always on.
    mixing = rng.normal(size=(3, 4))
    third = np.column_stack([np.ones(3), mixing - mixing.mean(axis=1, keepdims=True)])
    weights = [first / first.sum(axis=1, keepdims=True), second, third, rng.normal(size=(2, 3))]
    truth = Network.from_layers(weights, [None, offsets, None, None], "relu")
    result = recover(truth, 4, box=(-1, 1))
    assert result.success
    assert not wrongly_identified(result, truth, (-1, 1))
    assert result.identified[0].sum() == 4


@pytest.mark.parametrize("layout", [(1, 6, 6, 1), (4, 1, 7, 5, 2), (6, 9, 1, 5, 1)], ids=str)
@pytest.mark.parametrize("seed", range(2))
def test_kinks_behind_a_single_value_are_not_identified_as_one_layer(layout, seed):
    truth = random_network(layout, "leaky_relu(0.1)", rng=seed)
    result = recover(truth, layout[0], max_queries=30_000)
    assert result.success
    assert not wrongly_identified(result, truth)


def test_kinks_of_one_input_are_identified_when_the_depth_is_given():
    result = recover(random_network((1, 5, 1), rng=0), 1, depth=1)
    assert result.identified[0].sum() >= 4


def test_a_weight_that_was_only_filled_in_is_not_identified():
    """A third-layer neuron is on for 99% of inputs, and fits the function with other weights."""
    truth = random_network((10, 8, 8, 8, 8, 1), rng=920_018)
    result = recover(truth, 10, max_queries=60_000)
    assert result.identified[0].all()
    assert not wrongly_identified(result, truth)


@pytest.mark.parametrize("seed", [123, 336, 339, 405])
def test_a_last_layer_that_folds_into_the_one_before_spoils_no_mark(seed):
    rng = np.random.default_rng(seed)
    inputs, hidden = rng.choice([4, 8, 16]), rng.integers(4, 7, rng.integers(3, 5))
    sizes, box = [inputs, *hidden, rng.choice([1, 1, 3])], [None, None, (-1, 1)][rng.integers(3)]
    weights = [rng.normal(size=(b, a)) * (2 / a) ** 0.5 for a, b in pairwise(sizes)]
    biases = [rng.normal(size=b) * rng.choice([0.1, 0.5]) for b in sizes[1:]]
    truth = Network.from_layers(weights, biases, "relu")
    result = recover(truth, truth.n_inputs, box=box)
    assert result.identified[0].all()
    assert not wrongly_identified(result, truth, box)


@pytest.mark.parametrize("seed", range(3))
def test_readers_of_a_layer_that_may_lack_a_neuron_are_not_identified_after_a_failure(seed):
    """One first-layer neuron cuts off a single corner of 1,024, which only the check finds."""
    first, second, last = random_network((10, 6, 5, 2), rng=seed).layers
    rows, bias = np.vstack([first.weights[-1], np.ones(10)]), np.append(first.bias, -9.0)
    weights = [rows, np.column_stack([second.weights[0], np.ones(5)]), last.weights[1]]
    truth = Network.from_layers(weights, [bias, second.bias, None], "relu")
    for budget in (3000, 5000, 7000):
        result = recover(truth, 10, box=(-1, 1), depth=2, max_queries=budget)
        assert not result.success
        assert not wrongly_identified(result, truth, (-1, 1))
    assert result.identified[0].sum() >= 5


@pytest.mark.parametrize("seed", range(5))
def test_one_coarse_equation_makes_none_of_many_signs_sure(seed):
    # One reader on one line, where thousands of patterns of signs fit as well as the true one.
    rng = np.random.default_rng(seed)
    preactivations, outgoing = rng.normal(size=(1, 18)), rng.normal(size=(18, 1))
    remainders = preactivations * rng.choice([-1.0, 1.0], 18) @ outgoing
    readers = Readers(preactivations, outgoing, remainders)
    assert not orient([readers], get_activation("relu"), 2e-7).sure.any()


def test_rejections_for_lost_digits_do_not_bring_skips(monkeypatch):
    run, rejections = Check.run, iter(range(2))

    def fussy(check, candidate):
        if next(rejections, None) is None:
            return run(check, candidate)
        check.search.failures = check.search.sample(2)
        return False

    monkeypatch.setattr(Check, "run", fussy)
    result = recover(random_network((12, 10, 8, 2)), 12)
    assert result.success
    assert result.network.is_chain
