"""Bounding a quantised network of few inputs at each of their levels."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netident as ni
from netident.activations import Grid, get_activation, quantiser
from netident.comparison.classes import ClassRule
from netident.comparison.mapping.resemblance import pair_on_box
from netident.network import Layer, Network, as_box
from netident.network.relaxation.levels import QuantisedChain
from tests.support.arbitrary import seeds
from tests.support.networks import random_network
from tests.support.onnx_models import session, write_model

ACTIVATIONS = st.sampled_from(["relu", "tanh", "gelu", "leaky_relu(-1)"])


def rounding_everything(network, rng):
    """Inputs are scaled first, and a bias is added between two roundings. Some grids saturate."""

    def rounding():
        low, high = rng.integers(20, 128, 2).tolist()
        return quantiser(Grid(float(rng.choice([0.02, 0.05, 2.0**-4])), -low, high))

    def elementwise(gains, bias, activation):
        return np.diag(gains + np.zeros(len(bias))), bias, activation

    gains, shifts = rng.uniform(0.5, 2, network.n_inputs), rng.normal(size=network.n_inputs) / 4
    parts = [elementwise(gains, shifts, rounding())]
    parts += [elementwise(1 / gains, -shifts / gains, get_activation("identity"))]
    for layer in network.layers:
        zeros = np.zeros(layer.width)
        parts += [(*layer.weights.values(), zeros, rounding())]
        parts += [elementwise(1, layer.bias, layer.activation), elementwise(1, zeros, rounding())]
    layers = [Layer(f"q{k}", {k - 1: w}, b, g) for k, (w, b, g) in enumerate(parts)]
    return Network(network.n_inputs, layers)


def any_pair(seed, activation, width=12):
    rng = np.random.default_rng(seed)
    a = random_network((int(rng.integers(1, 4)), width, width, 3), activation, rng)
    return a, rounding_everything(a, rng), rng


@settings(max_examples=20, deadline=None)
@given(seeds, ACTIVATIONS, st.sampled_from([12, 100]))
def test_the_outputs_at_each_level_are_enclosed(seed, activation, width):
    _, b, rng = any_pair(seed, activation, width)
    points = 2 * rng.normal(size=(2000, b.n_inputs))
    levels = np.rint(b.trace(points)[1][0] / b.layers[0].activation.grid.step)
    for splits_ties in (False, True):
        low, high = QuantisedChain.of(b).outputs(levels, splits_ties=splits_ties)
        assert ((low <= b(points)) & (b(points) <= high)).all()


@settings(max_examples=20, deadline=None)
@given(seeds, ACTIVATIONS, st.sampled_from([0.02, 0.3, 4.0]))
def test_no_gap_or_disputed_lead_is_above_its_bound(seed, activation, radius):
    a, b, rng = any_pair(seed, activation)
    box = as_box(np.add.outer([-radius, radius], rng.normal(size=a.n_inputs)), a.n_inputs)
    sign = rng.choice([1, -1])
    for claim in ({"atol": 0.0}, {"rule": ClassRule(lowest=bool(sign < 0))}):
        proof = pair_on_box(a, b, box, rng, **claim)
        rounds = list(itertools.islice(proof.rounds(a, b, math.inf), 4))
        points = box.clip(np.vstack([box.sample(5000, rng), *(x.suspects for x in rounds)]))
        ours, theirs = sign * a(points), sign * b(points)
        leads = np.diff(np.sort(ours))[:, -1][ours.argmax(axis=1) != theirs.argmax(axis=1)]
        worst = np.abs(ours - theirs).max() if "atol" in claim else leads.max(initial=-np.inf)
        assert worst <= rounds[-1].bound


def test_a_box_alone_spends_only_a_moment_on_cells(monkeypatch):
    rng, counts, outputs = np.random.default_rng(0), [], QuantisedChain.outputs
    a = random_network((5, 30, 30, 30, 30, 3), "relu", rng)

    def counted(chain, levels, **options):
        counts.append(len(levels))
        return outputs(chain, levels, **options)

    monkeypatch.setattr(QuantisedChain, "outputs", counted)
    found = ni.compare(a, rounding_everything(a, rng), box=(-0.3, 0.3), timeout=0)
    assert found.gap <= found.bound < math.inf
    assert 0 < sum(counts) < 1_000_000


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
def test_the_bound_comes_near_the_gap_in_onnxruntime(form, tmp_path):
    """With every rounding taken to go the worst way, it would be five times as large."""
    quantising = pytest.importorskip("tests.support.quantising")
    first, second, last = random_network((2, 128, 128, 2), "tanh", 0).layers
    numbers = {
        k: np.float32(*x.weights.values()).T
        for k, x in zip("WUV", (first, second, last), strict=True)
    }
    body = "h = MatMul(x, W) r = Tanh(h) g = MatMul(r, U) s = Tanh(g) y = MatMul(s, V)"
    a = write_model(tmp_path / "a.onnx", "(float[n, 2] x) => (float[n, 2] y)", body, **numbers)
    b = quantising.quantise(quantising.with_plain_opsets(a), form)
    points = np.random.default_rng(0).uniform(-0.5, 0.5, (20_000, 2)).astype(np.float32)
    ours, theirs = (session(x).run(None, {"x": points})[0] for x in (a, b))
    gap = np.abs(ours - theirs).max()
    found = ni.compare(a, b, box=(-0.5, 0.5), atol=2 * gap, timeout=600)
    assert gap <= found.bound <= 2 * gap
    lead = np.ptp(ours, axis=1)[ours.argmax(axis=1) != theirs.argmax(axis=1)].max()
    found = ni.compare(a, b, box=(-0.5, 0.5), same_class=True, margin=2 * lead, timeout=600)
    assert lead <= found.margin < 2 * lead
