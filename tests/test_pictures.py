from dataclasses import replace
from xml.etree import ElementTree

import pytest

import netident as ni
from tests.support.networks import random_network

NAME = "<script>&\x1b[2J$\\frac{$"


def named(network):
    layers = [ni.Layer(NAME + x.name, x.weights, x.bias, x.activation) for x in network.layers]
    return replace(network, layers=layers)


A, B = (named(random_network((2, 4, 1), rng=seed)) for seed in range(2))

RESULTS = {
    "network": lambda: A,
    "inspection": lambda: ni.inspect(A),
    "comparison": lambda: ni.compare(A, B),
    "alignment": lambda: ni.align(A, B),
    "probes": lambda: ni.probes(A),
    "recovery": lambda: ni.recover(A, 2),
    "failed recovery": lambda: ni.recover(A, 2, max_queries=0),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_names_from_a_file_stay_text_in_a_notebook(kind):
    svg = RESULTS[kind]()._repr_svg_()
    assert not [node for node in ElementTree.fromstring(svg).iter() if "script" in node.tag]
    assert "\x1b" not in svg


def test_names_from_a_file_stay_text_in_the_terminal(cli, tmp_path):
    ni.save(A, tmp_path / "named.npz")
    run = cli("inspect", tmp_path / "named.npz")
    assert "<script>&\\x1b[2J" in run.out
    assert "\x1b" not in run.out


def test_a_picture_needs_a_known_file_type(tmp_path):
    with pytest.raises(ni.InputError, match=r"\.png"):
        ni.plot(A, tmp_path / "picture.doc")
