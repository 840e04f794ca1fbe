"""An undecided answer is never taken for a no, and a timeout only ever weakens an answer."""

import numpy as np
import pytest

import netident as ni
from netident import graph
from netident.types import Condition, Identifiability
from tests.support.networks import random_network

NETWORK = random_network((3, 4, 4, 2), "tanh")
POINTS = np.random.default_rng(0).normal(size=(200, 3))


@pytest.mark.parametrize(
    "undecided",
    [
        lambda: ni.verify(built := ni.probes(NETWORK), built.outputs[:5]),
        lambda: ni.twin(NETWORK, POINTS),
        lambda: ni.fit(POINTS[:5], POINTS[:5, 0]),
        lambda: ni.recover(NETWORK.__call__, 3, max_queries=5),
        lambda: ni.Lineage(relation=ni.Relation.NO_EVIDENCE, evidence=0.0, reason=""),
        lambda: Identifiability(None, "no theorem applies"),
        lambda: Condition("paper", "name", None),
    ],
)
def test_an_undecided_result_has_no_truth_value(undecided):
    result = undecided()
    with pytest.raises(TypeError, match="neither true nor false"):
        bool(result)


def test_a_decided_result_has_one():
    assert ni.fit(POINTS, POINTS[:, 0], depth=0)
    assert Identifiability(True, "")
    assert not Identifiability(False, "")


def test_an_amalgam_that_runs_out_of_time_has_the_same_outputs():
    whole, cut = (graph.amalgam(NETWORK, NETWORK, timeout=seconds) for seconds in (600, 1e-9))
    assert (whole.timed_out, cut.timed_out) == (False, True)
    assert cut.neurons_after == 2 * whole.neurons_after
    np.testing.assert_allclose(cut.network(POINTS), np.tile(NETWORK(POINTS), 2), atol=1e-14)


def test_a_search_for_an_anchor_that_runs_out_of_time_names_no_obstacle():
    # The first two neurons differ only by a weight on the anchored input that rounding loses.
    weights = [[[1, 0], [1, 1e-30]], [[1, 2]]]
    network, lines = ni.Network.from_layers(weights, [[1, 1], None], "tanh"), []
    result = graph.anchor_clone_free(network, 1, timeout=1e-9, progress=lines.append)
    assert (result.clone_free, result.timed_out, result.obstacle) == (False, True, None)
    assert len(lines) == 1
