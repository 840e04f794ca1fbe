from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

import netident as ni
from netident.plots.layers import short_names
from tests.support.disguises import plant_removable, shuffle
from tests.support.networks import random_network

NAME = "<script>&\x1b[2J$\\frac{$"


def named(network):
    layers = [ni.Layer(NAME + x.name, x.weights, x.bias, x.activation) for x in network.layers]
    return replace(network, layers=layers)


A, B = (named(random_network((2, 4, 1), rng=seed)) for seed in range(2))
WIDE = named(random_network((8, 40, 20, 1)))

RESULTS = {
    "network": lambda: A,
    "inspection": lambda: ni.inspect(A),
    "comparison": lambda: ni.compare(A, B),
    "alignment": lambda: ni.align(A, B),
    "wide network": lambda: WIDE,
    "wide inspection": lambda: ni.inspect(plant_removable(WIDE)),
    "wide comparison": lambda: ni.compare(WIDE, shuffle(WIDE)),
    "lineage": lambda: ni.align(WIDE, WIDE).lineage,
    "wide alignment": lambda: ni.align(WIDE, shuffle(WIDE)),
    "lineage alone": lambda: ni.align(WIDE, named(random_network((8, 30, 1)))),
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


def texts(result):
    figure = ni.plot(result)
    assert len(figure.findobj()) < 2000
    return [x.get_text() for x in (*figure.legends[0].texts, *figure.axes[0].texts)]


def test_one_neuron_in_thousands_shows_in_the_summary_by_layer():
    network = random_network((10, 5000, 2))
    (first, second), (b1, b2) = (
        [np.array(*x.weights.values()) for x in network.layers],
        [x.bias for x in network.layers],
    )
    second[:, 7] = 0
    dead = ni.Network.from_layers([first, second], [b1, b2], "relu")
    assert texts(ni.inspect(dead)) == ["dead (1)", "other (4,999)", "1 of 5,000"]
    first[9] += 1
    changed = ni.Network.from_layers([first, second], [b1, b2], "relu")
    assert "no partner (2)" in texts(ni.compare(dead, changed))


def test_a_picture_of_probes_says_how_many_boundaries_it_leaves_out():
    axes = ni.plot(ni.probes(random_network((2, 400, 1)))).axes[0]
    assert any(" of " in text.get_text() for text in axes.get_legend().texts)


def test_equal_layers_are_counted_in_the_title():
    figure = ni.plot(random_network((3, *[20] * 50, 200, 1)))
    assert figure.get_suptitle() == "3-20×50-200-1 (relu)"


def test_long_names_keep_the_numbers_that_tell_them_apart():
    names = [f"resnet.encoder.stages.{k}.layers.1.layer.0.convolution" for k in range(2)]
    assert short_names(names) == [
        "0.layers.1.layer.0.convolution",
        "1.layers.1.layer.0.convolution",
    ]


def test_a_picture_needs_a_known_file_type(tmp_path):
    with pytest.raises(ni.InputError, match=r"\.png"):
        ni.plot(A, tmp_path / "picture.doc")


def test_a_whole_model_is_drawn_by_its_layers_before_and_after_reducing():
    torch = pytest.importorskip("torch")
    nn, example = torch.nn, torch.ones(1, 3, 6, 6)
    module = nn.Sequential(nn.Conv2d(3, 12, 3), nn.ReLU(), nn.Conv2d(12, 2, 3))
    module[2].weight.data[:, :5] = 0
    assert {"dead (5)", "5 of 12"} <= set(texts(ni.inspect(module, example=example)))
    assert {"removed (5)", "5 of 12"} <= set(texts(ni.reduce(module, example=example)))
