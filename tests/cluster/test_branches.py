"""The branches of a box, bounded by other workers."""

import math
from itertools import islice

import numpy as np
import pytest

import netident as ni
from netident.comparison.mapping.resemblance import pair_on_box
from netident.network import as_box
from tests.support.networks import random_network
from tests.support.pairs import quantised


@pytest.mark.parametrize(("inputs", "radius"), [(2, 2.0), (24, 0.3)], ids=["inputs", "neurons"])
def test_workers_prove_what_takes_several_cuts(inputs, radius, executor):
    a = random_network((inputs, 12, 12, 3), rng=0)
    b = quantised(a, bits=6)
    box, rng = as_box((-radius, radius), a.n_inputs), np.random.default_rng(0)
    rounds = pair_on_box(a, b, box, rng, atol=0.0).rounds(a, b, math.inf)
    atol = min(x.bound for x in islice(rounds, 6))
    points = box.clip(2 * box.sample(20_000, rng))
    found = ni.compare(a, b, box=box, atol=1.02 * atol, timeout=600, executor=executor)
    assert found.verdict is ni.Verdict.EQUIVALENT
    assert np.abs(a(points) - b(points)).max() <= found.bound <= 1.02 * atol


def test_the_command_proves_and_replays_on_a_cluster(cli, scheduler, tmp_path):
    a = random_network((2, 12, 12, 3), rng=1)
    files = [tmp_path / "a.onnx", tmp_path / "b.onnx"]
    for network, path in zip((a, quantised(a, bits=6)), files, strict=True):
        ni.save(network, path)
    asked = ["compare", *files, "--box=-9:9", "--same-class", "--timeout", "600", *scheduler]
    assert cli(*asked).code == 1
    assert cli(*asked, "--margin", "2", "--proof", tmp_path / "p.json").code == 0
    assert cli(*asked, "--margin", "2", "--replay", tmp_path / "p.json").code == 0
