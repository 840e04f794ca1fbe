"""The final check alone, on candidates that are wrong where random points do not fall."""

import numpy as np
import pytest

import netident as ni
from netident.network import Box
from netident.oracle import Oracle
from netident.recovery.check import Check
from netident.recovery.corners import into_box
from netident.recovery.hinges import Hinges
from netident.recovery.search import Search
from tests.support.networks import random_graph, random_network


def passes(candidate, function, *, bounded=False, seed=0):
    ones = np.ones(candidate.n_inputs)
    box = Box(-ones, ones) if bounded else None
    with Oracle(function, len(ones)) as oracle:
        search = Search(
            oracle=oracle,
            rng=np.random.default_rng(seed),
            progress=print,
            centre=0 * ones,
            input_scale=ones,
            output_scale=np.ones(candidate.n_outputs),
            box=box,
            limits=box,
            noise=1e-15,
            noise_growth=1e-15,
        )
        return Check(search, bounded=bounded).run(candidate)


def many_inputs(size, rng, *, bounded):
    normal = rng.normal(size=(300_000, size))
    if bounded:
        return np.clip(normal, -1, 1)
    return normal * 10 ** rng.uniform(-0.5, 2, (len(normal), 1))


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize("layout", [(3, 8, 8, 1), (5, 8, 8, 8, 1)])
@pytest.mark.parametrize("seed", range(2))
def test_a_neuron_that_is_on_at_3_inputs_in_300_000_is_noticed(layout, bounded, seed):
    candidate, rng = random_network(layout, rng=seed), np.random.default_rng(seed)
    last, mixture = len(layout) - 3, rng.normal(size=8)

    def height(inputs):
        read = candidate.trace(inputs)[1][last]
        return read @ mixture / (1 + read.sum(axis=1))

    threshold = np.unique(height(many_inputs(layout[0], rng, bounded=bounded)))[-4]

    def function(inputs):
        read = candidate.trace(inputs)[1][last]
        neuron = read @ (mixture - threshold) - threshold
        return candidate(inputs)[:, 0] + np.maximum(neuron, 0)

    assert passes(candidate, candidate, bounded=bounded)
    assert not passes(candidate, function, bounded=bounded)


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize("shares", [(0.5, 0.5), (2.0, -1.0)])
@pytest.mark.parametrize("layer", range(2))
def test_two_nearly_parallel_neurons_do_not_pass_for_one(layer, shares, bounded):
    candidate, rng = random_network((6, 7, 7, 1), rng=layer), np.random.default_rng(0)
    heights = candidate.trace(rng.uniform(-1, 1, (500, 6)))[0][layer]
    neuron = np.argmin(np.abs(np.mean(heights > 0, axis=0) - 0.5))
    weights = [x.weights[k - 1] for k, x in enumerate(candidate.layers)]
    biases = [x.bias for x in candidate.layers]
    # The pair gives the same as the neuron, except between their surfaces.
    order, apart = [*range(7), neuron], 3e-5 * np.array([shares[1], -shares[0]])
    weights[layer], biases[layer] = weights[layer][order], biases[layer][order]
    biases[layer][[neuron, -1]] += apart
    weights[layer + 1] = weights[layer + 1][:, order]
    weights[layer + 1][:, [neuron, -1]] *= shares
    truth, inputs = ni.Network.from_layers(weights, biases, "relu"), rng.normal(size=(200, 6))
    assert np.median(np.abs(truth(inputs) - candidate(inputs))) < 1e-14
    assert not passes(candidate, truth, bounded=bounded)


@pytest.mark.parametrize("seed", range(3))
def test_a_weight_that_matters_in_a_thin_wedge_only_is_noticed(seed):
    rng = np.random.default_rng(seed)
    first = np.linalg.qr(rng.normal(size=(6, 6)))[0]

    def network(weight):
        # With a positive weight, the last neuron is on where h0 is 100 times the sum of the others.
        second = np.vstack([np.eye(6)[1:] - 0.3, [weight, -1, -1, -1, -1, -1]])
        first_layer = np.vstack([first[0], first[1:3], -first[1:3], first[3]])
        return ni.Network.from_layers(
            [first_layer, second, np.ones((1, 6))], [None, -np.ones(6), None], "relu"
        )

    inputs = rng.normal(size=(100_000, 6)) * 1000
    assert np.mean(network(0.01)(inputs) != network(-1.0)(inputs)) < 1e-4
    assert not passes(network(-1.0), network(0.01), seed=seed)
    assert not passes(network(0.01), network(0.02), seed=seed)


@pytest.mark.parametrize("layout", [(14, 6, 1), (12, 6, 6, 1)])
def test_a_neuron_in_one_corner_of_a_box_is_recovered(layout):
    size, rng = layout[0], np.random.default_rng(0)
    network, corner = random_network(layout, bias=0.2), rng.choice([-1.0, 1.0], size)

    def function(inputs):
        return network(inputs)[:, 0] + np.maximum(inputs @ corner - (size - 0.5), 0)

    result = ni.recover(function, size, box=(-1, 1))
    near = corner * rng.uniform(0.95, 1, (100, size))
    assert result.success
    assert result.network(near)[:, 0] == pytest.approx(function(near), abs=1e-7)
    assert f"all {2**size:,} corners" in result.message


@pytest.mark.parametrize(("size", "budget"), [(20, None), (16, 30_000)])
def test_corners_that_were_not_all_asked_are_outside_the_verdict(size, budget):
    result = ni.recover(random_network((size, 6, 1)), size, box=(-1, 1), max_queries=budget)
    assert result.success
    assert "Not excluded: a neuron that acts at under 1 in" in result.message


def spread_towards_corners(size, seed):
    """One layer whose planes lie anywhere from the centre of the box to near a corner."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(12, size))
    biases = -np.linspace(0.05, 0.95, 12) * np.abs(rows).sum(axis=1)
    return ni.Network.from_layers([rows, rng.normal(size=(1, 12))], [biases, None], "relu"), rows


@pytest.mark.parametrize("seed", range(2))
def test_rare_neurons_call_for_every_corner(seed):
    network, rows = spread_towards_corners(18, seed)
    result = ni.recover(network, 18, box=(-1, 1))
    assert result.success
    assert result.network(np.sign(rows)) == pytest.approx(network(np.sign(rows)), abs=1e-7)


@pytest.mark.parametrize(
    ("size", "budget", "cause"), [(40, None, "probably unseen"), (18, 30_000, "max_queries")]
)
def test_rare_neurons_are_no_success_while_corners_are_left(size, budget, cause):
    network, _ = spread_towards_corners(size, 0)
    result = ni.recover(network, size, box=(-1, 1), max_queries=budget)
    assert not result.success
    assert cause in result.message
    assert result.network.widths[0] >= 6


@pytest.mark.parametrize("activation", ["relu", "leaky_relu(0.2)"])
def test_the_flat_form_has_the_values_and_the_slopes_of_the_network(activation):
    network = random_graph((4, 5, 6, 3, 2), activation)
    points = np.random.default_rng(0).normal(size=(20, 4))
    hinges, outputs = Hinges.of(network)
    values, features = hinges.evaluate(points)
    assert values == pytest.approx(np.hstack(network.trace(points)[0][:-1]))
    assert features @ outputs.T == pytest.approx(network(points))
    moved = np.column_stack([points + 1e-7, np.ones(20)])
    local = np.sum(hinges.gradients(values, outputs[0]) * moved, axis=1)
    assert local == pytest.approx(network(points + 1e-7)[:, 0], abs=1e-12)
    local = np.einsum("nkd,nd->nk", hinges.pieces(values), moved)
    assert local == pytest.approx(hinges.evaluate(points + 1e-7)[0], abs=1e-12)


@pytest.mark.parametrize("activation", ["relu", "leaky_relu(0.1)"])
def test_far_points_are_brought_into_the_box_with_their_first_layer_in_proportion(activation):
    network = random_network((60, 8, 5, 1), activation, rng=0)
    far = 1000 * np.random.default_rng(0).normal(size=(200, 60))
    near = into_box(network, far)
    wanted, got = (network.trace(x)[1][0] for x in (far, near))
    lengths = np.linalg.norm(wanted, axis=1) * np.linalg.norm(got, axis=1)
    assert np.abs(near).max() <= 1
    assert np.quantile(np.sum(wanted * got, axis=1) / (lengths + 1e-300), 0.1) > 0.999
    assert np.median(np.linalg.norm(got, axis=1)) > 1


@pytest.mark.parametrize("more", [0, 24])
def test_a_neuron_behind_a_quiet_layer_is_not_missed_among_many_inputs(shared, more):
    """TaxiNet's third layer has one that acts far from all corners of its pixel range."""
    layers = ni.load(shared / "models" / "taxinet_conv.onnx").layers
    weights = [layer.weights[k - 1] for k, layer in enumerate(layers)]
    biases = [layer.bias for layer in layers]
    rng, first = np.random.default_rng(0), weights[0] / 2
    biases[0] = np.append(biases[0] + first.sum(axis=1), np.zeros(more))
    weights[0] = np.vstack([first, first.std() * rng.normal(size=(more, 128))])
    weights[1] = np.hstack([weights[1], 0.002 * rng.normal(size=(8, more))])
    weights[3], biases[3] = weights[3][:1], biases[3][:1]
    truth = ni.Network.from_layers(weights, biases, "relu")
    weights[2], biases[2], weights[3] = weights[2][1:], biases[2][1:], weights[3][:, 1:]
    assert not passes(ni.Network.from_layers(weights, biases, "relu"), truth, bounded=True)


@pytest.mark.parametrize("seed", range(2))
def test_an_open_weight_of_a_skip_is_not_missed(seed):
    """A third-layer neuron is on in one tiny island on the far side of a first-layer neuron."""
    truth = random_network((10, 8, 8, 8, 8, 1), rng=910024)
    first, second, third, *rest = truth.layers
    # Less 0.28 relu(-z), which is relu(z) - z, the island is gone and nothing else changes.
    skip = np.zeros((8, 8))
    skip[0, 2] = -0.28
    weights = {**third.weights, 0: skip, -1: -skip @ first.weights[-1]}
    quieter = ni.Layer(third.name, weights, third.bias - skip @ first.bias, "relu")
    candidate = ni.Network(10, (first, second, quieter, *rest))
    points = np.clip(3 * np.random.default_rng(seed).normal(size=(20_000, 10)), -1, 1)
    assert candidate(points) == pytest.approx(truth(points), abs=1e-12)
    assert not passes(candidate, truth, bounded=True, seed=seed)


def test_a_later_neuron_in_one_patch_of_a_box_does_not_pass_for_an_earlier_one():
    """It bends near this edge, where a first-layer neuron has just come on."""
    truth = random_network((10, 8, 8, 8, 8, 1), rng=920018)
    edge = np.tile([0.0, 1, -1, -1, 1, -1, -1, 1, -1, 1], (200, 1))
    edge[:, 0] = np.linspace(0.5, 0.65, 200)
    result = ni.recover(truth, 10, box=(-1, 1), max_queries=100_000)
    assert not result.success or result.network(edge) == pytest.approx(truth(edge), abs=1e-8)


def lowest_point(network, rng):
    """Of the first output in the box, by random descent from many starts."""
    points = rng.uniform(-1, 1, (300, network.n_inputs))
    for stride in np.geomspace(0.5, 0.005, 600):
        moved = np.clip(points + stride * rng.normal(size=points.shape), -1, 1)
        points = np.where(network(moved)[:, :1] < network(points)[:, :1], moved, points)
    return points[np.argmin(network(points)[:, 0])]


@pytest.mark.parametrize("seed", range(4))
def test_a_skip_does_not_pass_for_a_neuron_that_is_off_in_one_pocket_of_a_box(seed):
    rng = np.random.default_rng(seed)
    first, second, third, output = random_network((12, 20, 20, 20, 3), rng=seed).layers
    row, outgoing = rng.normal(0.5, size=(1, 20)), rng.normal(size=(3, 1))
    neuron = ni.Network(12, (first, second, ni.Layer(third.name, {1: row}, np.zeros(1), "linear")))
    lowest, usual = neuron(lowest_point(neuron, rng)[None]), neuron(rng.uniform(-1, 1, (999, 12)))
    threshold = lowest + 0.02 * usual.std()
    skipping = ni.Layer(output.name, {**output.weights, 1: outgoing @ row}, output.bias, "linear")
    candidate = ni.Network(12, (first, second, third, skipping))

    def function(inputs):
        return candidate(inputs) + np.maximum(threshold - neuron(inputs), 0) @ outgoing.T

    assert not passes(candidate, function, bounded=True, seed=seed)
