"""Probes, their verification, and twins."""

from functools import partial

import numpy as np

import netident as ni
from benchmarks.harness import Case, command
from netident.network.parameters import flatten, unflatten
from netident.probing import Outcome, load_probes, twin_pair
from tests.support.networks import random_network

SEED = 2027
WIDE, SMALL = (784, 128, 1), (10, 10, 1)
DEEP = (10, *[32] * 100, 1)


def name(layout):
    return "-".join(map(str, layout))


def build(layout, activation, design, folder):
    network = random_network(layout, activation, SEED)

    def job():
        probes = ni.probes(network, design=design)
        return {"points": probes.size}

    return job


def build_from_shell(layout, folder):
    ni.save(random_network(layout, rng=SEED), folder / "model.onnx")
    return command("probes", folder / "model.onnx", "-o", folder / "model.probes")


def saved_probes(layout, folder):
    network = random_network(layout, rng=SEED)
    ni.probes(network).save(folder / "model.probes")
    return network


def verify_function(layout, dtype, folder):
    network = saved_probes(layout, folder)
    hidden, offsets, readout, constant = (
        part.astype(dtype) for x in network.layers for part in (*x.weights.values(), x.bias)
    )

    def copy(rows):
        return (
            np.maximum(rows.astype(dtype, copy=False) @ hidden.T + offsets, 0) @ readout.T
            + constant
        )

    def job():
        result = ni.verify(load_probes(folder / "model.probes"), copy)
        assert result.passed, result

    return job


def verify_from_shell(layout, flags, folder):
    ni.save(saved_probes(layout, folder), folder / "copy.onnx", dtype="float32")
    return command("verify", folder / "model.probes", folder / "copy.onnx", *flags)


def verify_table_from_shell(layout, folder):
    outputs = ni.probes(saved_probes(layout, folder)).outputs
    np.savetxt(folder / "outputs.csv", outputs.astype(np.float32), "%.9g")
    return command("verify", folder / "model.probes", folder / "outputs.csv")


def tiny_changes(layout, activation, folder):
    network, rng = random_network(layout, activation, SEED), np.random.default_rng(SEED)
    probes = ni.probes(network)

    def job():
        missed = 0
        for index in rng.integers(network.n_parameters, size=1000):
            weights = flatten(network)
            weights[index] *= 1 + rng.choice([-1e-6, 1e-6])
            missed += ni.verify(probes, unflatten(network, weights)).outcome is not Outcome.FAILED
        return {"missed": missed}

    return job


def sample_inputs(count, n_inputs):
    return np.random.default_rng(SEED).normal(size=(count, n_inputs))


def find_twin(layout, activation, count, folder):
    network, points = random_network(layout, activation, SEED), sample_inputs(count, layout[0])

    def job():
        found = ni.twin(network, points)
        assert found.network is not None, found
        return {"gap": found.gap, "agreement": found.agreement}

    return job


def search_for_twin(layout, count, folder):
    network, points = random_network(layout, rng=SEED), sample_inputs(count, layout[0])

    def job():
        result = ni.twin(network, points)
        assert result.network is not None or result.locally_unique, result

    return job


def twin_from_shell(layout, count, folder):
    ni.save(random_network(layout, rng=SEED), folder / "model.onnx")
    np.savetxt(folder / "tests.csv", sample_inputs(count, layout[0]), delimiter=",")
    return command("twin", folder / "model.onnx", folder / "tests.csv", "-o", folder / "twin.onnx")


def find_pair(count, folder):
    points = sample_inputs(count, 64)
    return lambda: {"gap": float(twin_pair(points, 32).gap)}


def cases():
    second, verifying = {"seconds": 1}, {"seconds": 3, "megabytes": 500}
    for layout, activation, design, targets in [
        (SMALL, "relu", "lines", {}),
        (WIDE, "relu", "lines", {**second, "points": 202_530}),
        (WIDE, "relu", "compact", {**second, "points": 101_394}),
        (WIDE, "relu", "paper", {}),
        (SMALL, "tanh", "universal", {}),
        ((64, 32, 1), "tanh", "random", {}),
        ((80, 40, 20, 1), "relu", "boundaries", {}),
        ((8000, 128, 1), "relu", "lines", {"seconds": 6, "megabytes": 400}),
    ]:
        prepare = partial(build, layout, activation, design)
        yield Case(f"probes {name(layout)} {activation}, {design}", prepare, targets)
    deep = partial(build, DEEP, "relu", "boundaries")
    yield Case("probes, 100 ReLU layers of 32", deep, {"seconds": 25}, repeats=1, slow=True)
    for layout in (SMALL, WIDE):
        yield Case(f"netident probes {name(layout)}", partial(build_from_shell, layout))
        yield Case(
            f"netident verify {name(layout)}, file",
            partial(verify_from_shell, layout, ()),
            verifying,
        )
    for dtype in ("float64", "float32"):
        yield Case(
            f"verify {name(WIDE)}, {dtype} function",
            partial(verify_function, WIDE, dtype),
            verifying,
        )
    in_runtime = partial(verify_from_shell, WIDE, ("--runtime", "onnxruntime"))
    yield Case(f"netident verify {name(WIDE)}, onnxruntime", in_runtime, verifying)
    yield Case(
        f"netident verify {name(WIDE)}, CSV", partial(verify_table_from_shell, WIDE), verifying
    )
    for layout, activation in [
        ((64, 32, 1), "relu"),
        ((64, 32, 1), "tanh"),
        ((10, 20, 20, 1), "relu"),
        (WIDE, "relu"),
    ]:
        yield Case(
            f"1,000 changes of 1e-6, {name(layout)} {activation}",
            partial(tiny_changes, layout, activation),
            {"missed": 0},
            repeats=1,
            slow=layout == WIDE,
        )
    for layout, activation, count, targets in [
        (SMALL, "relu", 100, {}),
        ((64, 32, 1), "relu", 2000, {"seconds": 5}),
        ((64, 32, 1), "tanh", 2000, {}),
        ((784, 128, 10), "relu", 500, {}),
        ((784, 128, 10), "relu", 1500, {}),
    ]:
        prepare = partial(find_twin, layout, activation, count)
        yield Case(
            f"twin {name(layout)} {activation}, {count:,} points", prepare, targets, repeats=1
        )
    for title, layout in [("100 ReLU layers of 32", DEEP), ("20-32-5000 relu", (20, 32, 5000))]:
        prepare = partial(search_for_twin, layout, 200)
        yield Case(f"twin, {title}, 200 points", prepare, {"seconds": 5}, repeats=1)
    from_shell = partial(twin_from_shell, (64, 32, 1), 2000)
    yield Case("netident twin 64-32-1, 2,000 points", from_shell, {"seconds": 5}, repeats=1)
    yield Case("twin pair, 10,000 points", partial(find_pair, 10_000))
