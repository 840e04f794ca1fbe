"""The identifiable activation and the graph calculus."""

import time
import timeit
from dataclasses import replace
from functools import partial

import numpy as np

import netident as ni
from benchmarks.harness import Case, command, require
from netident import graph
from tests.support.disguises import flip, shuffle, split
from tests.support.networks import random_network

LISTED = (
    *("clipped_relu", "sigmoid", "tanh", "arctan", "softsign"),
    *("isru(2)", "clipped_identity(1.5)", "soft_clipping(8)"),
)
EPSILONS = 10.0 ** -np.arange(1, 7)
SIZES = {
    "small": (5, 50, 50, 50, 5),
    "1M weights": (784, 700, 600, 50),
    "1M weights in 100 layers": (100,) * 101,
}


def fastest(function, *arguments):
    return min(timeit.repeat(partial(function, *arguments), timer=time.process_time, number=1))


def evaluate(epsilon, _):
    x = np.random.default_rng(7).normal(size=1_000_000)
    sigmas = [ni.identifiable_activation(name, epsilon=epsilon) for name in LISTED]
    start = time.perf_counter()
    sigmas[0](x)
    first_call = time.perf_counter() - start

    def job():
        sigmas[0](x)
        return {
            "first call": first_call,
            "times np.tanh, slowest of 8": lambda: (
                max(fastest(sigma, x) for sigma in sigmas) / fastest(np.tanh, x)
            ),
            "gap to the direct sum": lambda: max(
                np.abs(sigma(x[:20_000]) - sigma.series(x[:20_000])).max() for sigma in sigmas
            ),
        }

    return job


def direct_sum(epsilon, _):
    series = ni.identifiable_activation(LISTED[0], epsilon=epsilon).series
    x = np.random.default_rng(7).normal(size=1_000_000)

    def job():
        series(x)

    return job


def errors(_):
    def job():
        sigmas = (ni.identifiable_activation(name, epsilon=e) for name in LISTED for e in EPSILONS)
        return {"error over bound": max(s.measured_error() / s.error_bound for s in sigmas)}

    return job


def siblings(size):
    """Two networks that share all but their last two layers, in different orders."""
    a, other = (random_network(SIZES[size], "tanh", rng) for rng in (7, 8))
    return a, shuffle(replace(a, layers=(*a.layers[:-2], *other.layers[-2:])))


def amalgam(size, _):
    a, b = siblings(size)

    def job():
        result = graph.amalgam(a, b)
        assert result.neurons_before - result.neurons_after == sum(a.widths[:-1])

    return job


def disguised(size, signs=False, clones=0):
    a = split(random_network(SIZES[size], "tanh", 7), count=clones)
    return a, shuffle(flip(a) if signs else a)


def isomorphism(size, _, *, signs=False, clones=0):
    a, b = disguised(size, signs, clones)

    def job():
        assert graph.isomorphism(a, b, signs=signs)

    return job


def networkx_isomorphism(size, _):
    networkx = require("networkx")
    a, b = map(graph.to_networkx, disguised(size))

    def job():
        assert networkx.is_isomorphic(a, b, node_match=dict.__eq__, edge_match=dict.__eq__)

    return job


def anchor(size, _):
    network = random_network(SIZES[size], "tanh", 7)

    def job():
        assert graph.anchor(network, {0: 0.5}).clone_free

    return job


def amalgam_command(size, folder):
    paths = [folder / "a.onnx", folder / "b.onnx"]
    for network, path in zip(siblings(size), paths, strict=True):
        ni.save(network, path)
    return command("amalgam", *paths, "-o", folder / "both.onnx")


def anchor_command(size, folder):
    ni.save(random_network(SIZES[size], "tanh", 7), folder / "model.onnx")
    return command("anchor", folder / "model.onnx", "0=0.5", "-o", folder / "fixed.onnx")


def cases():
    for epsilon in (1e-1, 1e-2, 1e-3, 1e-4, 1e-6):
        yield Case(
            f"activation, 1M values, epsilon {epsilon:g}",
            partial(evaluate, epsilon),
            targets={"times np.tanh, slowest of 8": 20, "gap to the direct sum": 1e-14},
            rivals={"direct sum": partial(direct_sum, epsilon)} if epsilon == 1e-4 else {},
        )
    yield Case(
        "activation, 8 functions, epsilon 0.1 to 1e-06",
        errors,
        targets={"error over bound": 1},
        repeats=1,
    )
    yield Case("activation command", lambda _: command("activation", "clipped_relu"))
    limit = {"seconds": 0.5}
    for size in SIZES:
        rivals = {"NetworkX": partial(networkx_isomorphism, size)} if size == "small" else {}
        yield Case(f"amalgam, {size}", partial(amalgam, size), limit)
        yield Case(f"isomorphism, {size}", partial(isomorphism, size), limit, rivals)
        yield Case(f"anchor, {size}", partial(anchor, size))
    large = "1M weights"
    yield Case(f"isomorphism up to signs, {large}", partial(isomorphism, large, signs=True), limit)
    yield Case(f"isomorphism with clones, {large}", partial(isomorphism, large, clones=20), limit)
    for size in ("small", large):
        yield Case(f"amalgam command, {size}", partial(amalgam_command, size))
        yield Case(f"anchor command, {size}", partial(anchor_command, size))
