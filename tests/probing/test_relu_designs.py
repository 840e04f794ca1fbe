import importlib.util
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from netident.errors import InputError
from netident.network import INPUT, Layer, Network
from netident.numerics.exact import as_fractions
from netident.probing import Outcome, Strength, is_feasible, probes, twin, verify
from tests.support.networks import random_network
from tests.support.rivals import find_rival

PARALLEL = Network.from_layers([[[1, 0], [1, 0]], [[1, 1]]], [[0, -2], None], "relu")
CROSS = Network.from_layers([[[1, 1], [1, -1]], [[1, 1]]], None, "relu")


def exact_heights(network, points):
    layer = network.layers[0]
    return as_fractions(points) @ as_fractions(layer.weights[INPUT]).T + as_fractions(layer.bias)


def lines_of(part):
    return part.whole().points().reshape(part.shape)


def assert_collinear(line, direction):
    steps, direction = as_fractions(line[1:]) - as_fractions(line[0]), as_fractions(direction)
    pivot = np.abs(direction).argmax()
    assert (steps * direction[pivot] == steps[:, [pivot]] * direction).all()


@pytest.mark.parametrize(
    ("layout", "design", "size"),
    [
        ((784, 128, 1), None, 202_530),
        ((784, 128, 1), "compact", 101_394),
        ((10, 10, 1), "compact", 132),
        ((10, 10, 1), "paper", 2200),
        ((1, 5, 1), None, 12),
        ((1, 5, 1), "compact", 12),
        ((1, 1, 1), "paper", 4),
    ],
)
def test_sizes(layout, design, size):
    result = probes(random_network(layout), design=design)
    assert (len(result), result.outputs.shape) == (size, (size, 1))
    assert (result.strength, result.rival_width) == (Strength.PROVED, layout[1])


@given(st.integers(1, 5), st.integers(1, 7), st.integers(0, 999), st.integers(-20, 20))
def test_the_default_design_meets_its_hypotheses_exactly(d, m, seed, exponent):
    network = random_network((d, m, 2), "leaky_relu", seed, bias=10.0 ** (exponent / 5))
    assert_hypotheses(network, probes(network, rng=seed))


@pytest.mark.parametrize("layout", [(1, 3, 1), (3, 6, 2), (20, 10, 1)])
@pytest.mark.parametrize("box", [(-1, 1), (-100, 255), (-0.7, 0.9)])
def test_the_default_design_meets_them_inside_a_box(layout, box):
    network = random_network(layout, rng=1, bias=0.03)
    result = probes(network, box=box)
    assert box[0] <= result.points.min() < result.points.max() <= box[1]
    assert_hypotheses(network, result)


def test_a_box_that_misses_a_hyperplane_gets_no_theorem():
    result = probes(PARALLEL, box=(-1, 1))
    assert (result.strength, np.abs(result.points).max() <= 1) == (Strength.LOCAL, True)
    assert "inside the box" in result.guarantee


def assert_hypotheses(network, result):
    (m,) = network.widths
    assert result.strength is Strength.PROVED
    assert result.dtype == "float64" or (result.points.astype(np.float32) == result.points).all()
    (base,), *around = map(lines_of, result.geometry.parts[:2])
    direction = result.geometry.parts[0].directions[0]
    heights = exact_heights(network, base)
    assert heights.all()
    patterns = heights > 0
    assert (np.diff(patterns, axis=0).sum(axis=1) == [0, 1] * m + [0]).all()
    assert_collinear(base, direction)
    for line in [line for part in around for line in part]:
        assert_collinear(line, direction)
        assert exact_heights(network, line).all()
        assert ((exact_heights(network, line) > 0) == patterns[1:-1]).all()


@given(st.integers(2, 4), st.integers(1, 5), st.integers(0, 999), st.booleans())
def test_the_compact_design_meets_its_hypotheses_exactly(d, m, seed, whole):
    network = random_network((d, m, 1), "relu", seed)
    if whole:
        weights = [np.round(64 * x.weights[i - 1]) + 0.5 for i, x in enumerate(network.layers)]
        network = Network.from_layers(weights, [np.arange(m), None], "relu")
    base, around = probes(network, design="compact", rng=seed).geometry.parts
    assert (
        as_fractions(np.asarray(around.origins)).sum(axis=0) == d * as_fractions(base.origins.base)
    ).all()
    speeds = as_fractions(network.layers[0].weights[INPUT]) @ as_fractions(base.directions[0])
    crossings = np.sort(-exact_heights(network, np.asarray(around.origins)) / speeds, axis=1)
    offsets = as_fractions(around.offsets)
    leads = crossings - offsets[:, :-1]
    assert leads.min() > 0
    assert (offsets[:, -1] > crossings[:, -1]).all()
    assert m == 1 or d * leads.max() <= np.diff(crossings, axis=1).min()
    for line, steps in zip(lines_of(around), offsets, strict=True):
        values = np.maximum(exact_heights(network, line), 0) @ as_fractions(
            network.output.weights[0][0]
        )
        for slope in np.diff(values) / np.diff(steps):
            assert Fraction(slope).denominator.bit_count() > 1


@pytest.mark.parametrize("layout", [(2, 2, 1), (3, 2, 1), (2, 4, 2), (3, 1, 1)])
def test_the_papers_lines_pass_its_own_rank_tests(layout):
    network = random_network(layout)
    (part,) = probes(network, design="paper").geometry.parts
    directions = part.directions[:]
    assert is_feasible(network, part.origins.repeat(len(directions), axis=0), directions)
    for line, direction in zip(lines_of(part), directions, strict=True):
        assert_collinear(line, direction)
        switches = np.diff(exact_heights(network, line) > 0, axis=0).sum(axis=1)
        assert (switches == [0, 1] * layout[1] + [0]).all()


@pytest.mark.parametrize(
    ("origins", "directions", "fault"),
    [
        ([[0, 1], [0, 2], [0, 3], [0, 4]], [[1, 0]] * 4, "do not span"),
        ([[0, 1], [0, 2], [0, 3], [4, 0]], [[1, 0], [1, 0], [1, 1], [0, 1]], "parallel"),
        ([[0, 1], [0, 2], [0, 3], [1, 0]], [[1, 0], [1, 0], [1, 0], [0, 1]], "coincide"),
    ],
)
def test_infeasible_lines_are_refused(origins, directions, fault):
    assert not is_feasible(CROSS, origins, directions)
    with pytest.raises(InputError, match=fault):
        probes(CROSS, design="paper", lines=(origins, directions))


def test_collinear_crossings_are_infeasible():
    network = Network.from_layers([[[1, 0, 0]], [[1]]], None, "relu")
    directions = [[1, 0, 0], [1, 1, 0], [1, 0, 1]]
    assert not is_feasible(network, [[0, 0, 0], [0, 1, 1], [0, 2, 2]], directions)
    assert is_feasible(network, [[0, 0, 0], [0, 1, 1], [0, 2, 3]], directions)


def test_lines_whose_points_would_round_are_refused():
    origins, directions = [[0, 0.1], [0, 2], [0, 3], [5, 0]], [[1, 0]] * 3 + [[0, 1]]
    with pytest.raises(InputError, match="exactly collinear"):
        probes(CROSS, design="paper", lines=(origins, directions))


def rebuild(points, values, width):
    """A ReLU layer and an affine term, from the default design's points and values alone."""
    d, first = points.shape[1], 2 * width + 2
    direction = points[first - 1] - points[0]
    offsets = points @ direction / (direction @ direction)
    slopes = np.diff(values[:first])[::2] / np.diff(offsets[:first])[::2]
    starts = [1, *range(first, first + 2 * width * d, 2 * width)]
    before = np.add.outer(starts, 2 * np.arange(width))
    rises, runs = values[before + 1] - values[before], offsets[before + 1] - offsets[before]
    leads = (rises - slopes[1:] * runs) / (slopes[:-1] - slopes[1:])
    kinks = points[before] + leads[..., None] * direction
    lifted = np.concatenate([kinks, np.ones((d + 1, width, 1))], axis=2)
    planes = np.linalg.svd(lifted.swapaxes(0, 1))[2][:, -1]

    def features(inputs):
        affine = np.column_stack([inputs, np.ones(len(inputs))])
        return np.hstack([np.maximum(affine @ planes.T, 0), affine])

    readout = np.linalg.lstsq(features(points), values)[0]
    return lambda inputs: features(inputs) @ readout


@pytest.mark.parametrize("activation", ["relu", "leaky_relu(0.2)"])
@pytest.mark.parametrize("layout", [(2, 3, 1), (12, 8, 1), (4, 15, 1)])
def test_a_network_is_rebuilt_from_its_probe_values(layout, activation):
    network = random_network(layout, activation, 3)
    result = probes(network)
    rebuilt = rebuild(result.points, result.outputs[:, 0], layout[1])
    inputs = 5 * np.random.default_rng(0).normal(size=(500, layout[0]))
    np.testing.assert_allclose(rebuilt(inputs), network(inputs)[:, 0], atol=1e-7)


@pytest.mark.parametrize("design", ["lines", "compact"])
@pytest.mark.parametrize(
    "network",
    [PARALLEL, random_network((2, 2, 1)), random_network((2, 1, 1)), random_network((1, 3, 1))],
    ids=str,
)
def test_no_rival_fits(network, design):
    parts = probes(network, design=design).geometry.parts[:2]
    points = np.vstack([part.whole().points() for part in parts])
    assert find_rival(network, points, network.widths[0]) is None


@pytest.mark.parametrize("design", ["lines", "compact"])
def test_no_rival_fits_the_points_in_a_box(design):
    points = probes(PARALLEL, design=design, box=([-0.5, 0], [2.5, 1])).points
    assert find_rival(PARALLEL, points, 2) is None


@pytest.mark.parametrize("design", ["lines", "compact"])
def test_dropping_the_last_line_lets_a_rival_in(design):
    base, around = map(lines_of, probes(PARALLEL, design=design).geometry.parts[:2])
    assert find_rival(PARALLEL, np.vstack([base[0], around[0]]), 2) is not None


def test_a_wider_rival_passes_as_the_guarantee_says():
    network = random_network((3, 4, 1))
    result = probes(network)
    found = twin(network, result.points)
    assert found.locally_unique
    assert found.wider.gap > 0.1
    verification = verify(result, found.wider.network)
    assert verification.outcome is Outcome.PASSED
    assert "more neurons can pass any finite set" in str(verification)


@pytest.mark.parametrize(
    ("rows", "outgoing", "kinks"),
    [
        ([[1, 2, 3], [-1, -2, -3]], [1, 1], 1),
        ([[1, 2, 3], [-3, -6, -9], [0, 1, 0]], [3, -1, 1], 1),
        ([[1, 2, 3], [3, 6, 9]], [1, 1], 1),
        ([[1, 2, 3], [2, 1, 0]], [1, 0], 1),
        ([[0, 0, 3], [2, 1, 0]], [1, 1], 1),
        ([[1, 2, 3], [-1, -2, -3]], [1, -1], 0),
    ],
)
def test_with_a_spare_neuron_no_finite_set_exists(rows, outgoing, kinks):
    rows = np.array(rows)
    network = Network.from_layers([rows[:, :2], [outgoing]], [rows[:, 2], None], "relu")
    result = probes(network)
    assert result.rival_width == kinks
    assert "no finite set can pin it down" in result.guarantee
    assert twin(network, result.points).network.widths == network.widths


def test_hyperplanes_that_floats_cannot_separate_get_no_theorem():
    row = np.array([0.1, 0.7])
    network = Network.from_layers([[row, 3 * row], [[1, 1]]], [[0.3, 3 * 0.3], None], "relu")
    result = probes(network)
    assert result.strength is Strength.LOCAL
    assert "nearly coincide" in result.guarantee
    with pytest.raises(InputError, match="nearly coincide"):
        probes(network, design="lines")


def test_a_softmax_hides_a_kink_that_all_logits_share():
    weights = [[[1, 0], [0, 1]], [[1, 2], [1, 3]]]
    assert probes(Network.from_layers(weights, None, "relu")).rival_width == 2
    assert probes(Network.from_layers(weights, None, "relu", head="softmax")).rival_width == 1


def test_clipped_neurons_skips_and_output_activations():
    assert probes(random_network((3, 4, 1), "clipped_relu(6)")).rival_width == 8
    hidden, output = random_network((3, 4, 2)).layers
    reads = {**output.weights, INPUT: np.ones((2, 3))}
    for activation, strength in [("sigmoid", "proved"), ("relu", "local"), ("gelu", "local")]:
        network = Network(3, (hidden, Layer("out", reads, output.bias, activation)))
        assert probes(network).strength == strength


def test_inputs_of_very_different_sizes_stay_on_float32_points():
    hidden, output = random_network((4, 6, 1)).layers
    weights = [hidden.weights[INPUT] * [1e-3, 1, 1e2, 0], output.weights[0]]
    result = probes(Network.from_layers(weights, [hidden.bias, None], "relu"))
    assert (result.strength, result.dtype) == (Strength.PROVED, "float32")


@pytest.mark.parametrize("distance", [1e-45, 1e6, 1e45])
def test_the_stated_type_holds_the_points_at_any_distance(distance):
    hidden, output = random_network((2, 4, 1)).layers
    weights = [hidden.weights[INPUT], output.weights[0]]
    result = probes(Network.from_layers(weights, [distance * hidden.bias, None], "relu"))
    assert (result.points.astype(result.dtype) == result.points).all()
    assert verify(result, result.network(result.points))


def test_batches_are_the_points_in_order():
    result = probes(random_network((150, 50, 1)))
    edges = np.cumsum([0, *map(len, result.batches())])
    assert len(edges) > 3
    for batch, (start, stop) in zip(result.batches(), pairwise(edges), strict=True):
        np.testing.assert_allclose(result.network(batch), result.outputs[start:stop], atol=1e-11)


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (random_network((1, 2, 1)), {"design": "paper"}, "all lines in one input coincide"),
        (random_network((2, 2, 2, 1)), {"design": "lines"}, "one hidden layer"),
        (CROSS, {"design": "random"}, "analytic"),
        (CROSS, {"design": "universal"}, "tanh or sigmoid"),
        (CROSS, {"design": "small"}, "is one of"),
        (CROSS, {"design": "paper", "box": (0, 1)}, "takes no box"),
        (PARALLEL, {"design": "lines", "box": (-1, 1)}, "inside the box"),
        (CROSS, {"rng": -1}, "seed"),
        ("model.onnx", {}, "takes a Network"),
    ],
)
def test_designs_that_do_not_apply_say_why(network, options, message):
    with pytest.raises(InputError, match=message):
        probes(network, **options)


def test_figure_1(tmp_path):
    pytest.importorskip("matplotlib")
    spec = importlib.util.spec_from_file_location(
        "figure_1", Path(__file__).parents[2] / "examples" / "figure_1.py"
    )
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    result, kinks = example.main(tmp_path / "figure.png")
    assert (len(result), len(kinks)) == (24, 8)
    np.testing.assert_allclose(np.abs(kinks[:, 0]), np.abs(kinks[:, 1]))
    assert (tmp_path / "figure.png").stat().st_size > 10_000
